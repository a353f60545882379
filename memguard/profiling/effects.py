"""In a probe: what the calls so far have done to the function's variables, and how much of it was set-up."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from memguard.call import MapCall
from memguard.calling.host import Host, capture_function
from memguard.calling.inspection import rounding_of
from memguard.calling.set_up import SetUp
from memguard.machine import cuda
from memguard.records.policy import Terms
from memguard.records.traits import Traits
from memguard.sandbox import descriptors
from memguard.usercode.captured import Captured, Look
from memguard.usercode.changes import Change, ChangeWatch


@dataclass(frozen=True)
class Effects:
    """What the probes so far have done to the function's variables."""

    changes: list[Change]
    unseen: list[str]  # those that can no longer be seen into
    set_up: tuple[str, ...] = ()
    weights: int = 0  # which a first call may have loaded
    rounding: float = 0
    modes: tuple[bool, ...] = ()


class WatchedHost(Host):
    def __init__(self, call: MapCall, traits: Traits, terms: Terms, folder: Path) -> None:
        super().__init__(call, watched=True, strict=not terms.named_workers, traits=traits)
        self._folder, self._in_kernel = folder, traits.uses_cuda
        self._look = Look(read_gpu=traits.on_gpu, skip=() if self._in_kernel else tuple(traits.heavy))
        self._rounding = traits.rounding

    def begin(self, cursor: memoryview) -> None:
        super().begin(cursor)
        self._watch = ChangeWatch(self._capture, may_remake=not self._in_kernel)
        self._set_up: SetUp | None = SetUp(self.call, self._look, self._watch.first)
        self._set_up_labels: tuple[str, ...] = ()

    def _capture(self) -> Captured:
        return capture_function(self.call, self._look)

    def changes(self) -> Effects:
        with self.guard(self._folder):
            changes = self._watch.changes()
        latest = self._watch.latest
        self._rounding = max(self._rounding, rounding_of(latest))
        unseen = self._watch.newly_unseen() + descriptors.moved()
        modes = tuple(layer.training for layer in self._watch.first.layers if self._set_up_labels)
        return Effects(changes, unseen, self._set_up_labels, latest.weights, self._rounding, modes)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """After this process's first call, what that did to its models is no longer a change."""
        with self.guard(self._folder):
            yield
        if cuda.is_spoiled():
            raise RuntimeError("a CUDA error, which it did not pass on")
        if self._set_up is not None:
            set_up, self._set_up = self._set_up, None
            if set_up.is_possible:
                with self.guard(self._folder):
                    self._set_up_labels = tuple(each.label for each in set_up.among(self._watch.changes()))
                self._watch.forgive(self._set_up_labels)
