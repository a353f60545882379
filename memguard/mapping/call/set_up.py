"""Tell a model's set-up on the first call from state: loading it, moving it, `eval()`, or hooks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from memguard.mapping.call.host import capture_function
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.captured import Captured, Look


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

    def among(self, labels: Iterable[str]) -> tuple[str, ...]:
        """Of the changed variables, those whose change lies wholly inside models. A value from a row never does."""
        if not (self._before and (labels := list(labels))):
            return ()
        now = capture_function(self._call, self._look)
        return tuple(
            label
            for label in labels
            if now.digests.get(label) == self._before.get(label, "") and not now.variables[label].is_generator
        )
