"""Undo trial calls in the kernel, which is where a model on a GPU has to be called."""

from __future__ import annotations

from collections.abc import Collection

from memguard.core.errors import MemGuardError
from memguard.core.machine import cuda
from memguard.mapping.call.host import capture_function
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.captured import Look
from memguard.mapping.function.snapshot import Snapshot

_LOOK = Look(read_gpu=True)


class Undo:
    """Made before the first trial call."""

    def __init__(self, call: MapCall) -> None:
        self._call, self._before = call, capture_function(call, _LOOK)
        self._snapshot = Snapshot(self._before.variables)

    def _changed(self, kept: Collection[str]) -> list[str]:
        if cuda.is_spoiled():
            return []
        changed = capture_function(self._call, _LOOK).changed_since(self._before.digests)
        return [label for label in changed if label not in kept]

    def restore(self, kept: Collection[str] = ()) -> None:
        """Every variable goes back to what it held, but for those whose labels are `kept`."""
        if labels := self._changed(kept):
            self._snapshot.restore(labels)
            if stuck := self._changed(kept):
                raise MemGuardError(
                    f"A trial call changed {self._before.variables[stuck[0]].name}, and that could not be undone. "
                    "Make it afresh, and use probe=False (--no-probe)."
                )
