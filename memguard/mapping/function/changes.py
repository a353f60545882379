"""Notice which of a function's variables it has changed, tell a model's set-up from state, and undo a trial call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from memguard.core.errors import MemGuardError
from memguard.core.machine import cuda
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.digest import capture_function
from memguard.mapping.function.snapshot import Snapshot
from memguard.mapping.function.variables import Captured, Look

_WITH_GPU = Look(read_gpu=True)


class ChangeWatch:
    """Compares each look at the variables with the first."""

    def __init__(self, look: Callable[[], Captured]) -> None:
        self._look = look
        self.latest = look()
        self._before = dict(self.latest.digests)
        self._changed: dict[str, str] = {}

    def forgive(self, labels: Collection[str]) -> None:
        """Compares these with the latest look from now on, and likewise the variables that they have brought."""
        for label, digest in self.latest.digests.items() if labels else ():
            if label in labels or label not in self._before:
                self._before[label] = digest
                self._changed.pop(label, None)

    def changes(self) -> dict[str, str]:
        """Returns all changes so far, as names by label. A value that has come back was still changed."""
        self.latest = now = self._look()
        self._changed.update({label: now.variables[label].name for label in now.changed_since(self._before)})
        return dict(self._changed)


class SetUp:
    """Tells state from a model's set-up: loading it, moving it, `eval()`, or hooks. It is made before the first call."""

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
        """Returns the changed variables whose change lies wholly inside models. A value from a row never does."""
        if not (self._before and (labels := list(labels))):
            return ()
        now = capture_function(self._call, self._look)
        return tuple(
            label
            for label in labels
            if now.digests.get(label) == self._before.get(label, "") and not now.variables[label].is_generator
        )


class Undo:
    """Undoes trial calls in the kernel. It is made before the first."""

    def __init__(self, call: MapCall) -> None:
        self._call, self._before = call, capture_function(call, _WITH_GPU)
        self._snapshot = Snapshot(self._before.variables)

    def _changed(self, kept: Collection[str]) -> list[str]:
        if cuda.is_spoiled():
            return []
        changed = capture_function(self._call, _WITH_GPU).changed_since(self._before.digests)
        return [label for label in changed if label not in kept]

    def restore(self, kept: Collection[str] = ()) -> None:
        """Puts every variable back to what it held, but for those whose labels are `kept`."""
        if labels := self._changed(kept):
            self._snapshot.restore(labels)
            if stuck := self._changed(kept):
                raise MemGuardError(
                    f"A trial call changed {self._before.variables[stuck[0]].name}, and that could not be undone. "
                    "Make it afresh, and use probe=False (--no-probe)."
                )
