"""Tell a model's set-up on the first call from state: loading it, moving it, `eval()`, or hooks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from memguard.call import MapCall
from memguard.calling.host import capture_function
from memguard.usercode.captured import Captured, Look
from memguard.usercode.changes import Change


class SetUp:
    """Made before the first call."""

    def __init__(self, call: MapCall, look: Look, first: Captured) -> None:
        self._call, self._look, self._before = call, replace(look, past_models=frozenset()), {}
        if first.weights or first.can_keep:
            found = capture_function(call, self._look)
            # The set must not be empty, which would count every model as known.
            self._look = replace(look, past_models=frozenset({0, *found.models}))
            self._before = found.digests

    @property
    def is_possible(self) -> bool:
        return bool(self._before)

    def among(self, changes: Sequence[Change]) -> list[Change]:
        """Those that lie wholly inside models. A value that is kept from a row is never one of them."""
        if not changes:
            return []
        now = capture_function(self._call, self._look)
        return [
            change
            for change in changes
            if now.digests.get(change.label) == self._before.get(change.label, "")
            and not now.variables[change.label].is_generator
        ]
