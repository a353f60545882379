"""In a probe: what the calls so far have done to the function's variables, and how much of it was set-up."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from memguard.core.machine import cuda
from memguard.mapping.call.host import Host, capture_function
from memguard.mapping.call.inspection import rounding_of
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.call.set_up import SetUp
from memguard.mapping.function.captured import Captured, Look
from memguard.mapping.function.changes import ChangeWatch
from memguard.mapping.function.policy import Terms
from memguard.mapping.function.traits import Traits


@dataclass(frozen=True)
class Effects:
    """What the probes so far have done to the function's variables."""

    changes: dict[str, str]  # names by label
    set_up: tuple[str, ...] = ()
    weights: int = 0  # which a first call may have loaded
    rounding: float = 0


class WatchedHost(Host):
    def __init__(self, call: MapCall, traits: Traits, terms: Terms, folder: Path) -> None:
        super().__init__(call, folders=(folder,), strict=not terms.named_workers)
        self._folder, self._in_kernel = folder, traits.uses_cuda
        self._look = Look(read_gpu=traits.on_gpu, skip=() if self._in_kernel else traits.heavy)
        self._rounding = traits.rounding

    def begin(self, cursor: memoryview) -> None:
        super().begin(cursor)
        self._watch = ChangeWatch(self._capture)
        self._set_up: SetUp | None = SetUp(self.call, self._look, self._watch.latest)
        self._set_up_labels: tuple[str, ...] = ()

    def _capture(self) -> Captured:
        return capture_function(self.call, self._look)

    def changes(self) -> Effects:
        changes, latest = self._watch.changes(), self._watch.latest
        self._rounding = max(self._rounding, rounding_of(latest))
        return Effects(changes, self._set_up_labels, latest.weights, self._rounding)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """After this process's first call, what that did to its models is no longer a change."""
        with self.guard():
            yield
        if cuda.is_spoiled():
            raise RuntimeError("a CUDA error, which it did not pass on")
        if self._set_up is not None:
            set_up, self._set_up = self._set_up, None
            if set_up.is_possible:
                self._set_up_labels = set_up.among(self._watch.changes())
                self._watch.forgive(self._set_up_labels)
