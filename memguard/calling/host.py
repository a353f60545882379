"""What probes and workers share: the call, and the checks on what its function does."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from memguard.call import MapCall
from memguard.errors import NotTheSame
from memguard.records.traits import Reason, Traits
from memguard.sandbox import cuda_start, side_effects
from memguard.units import MB
from memguard.usercode import models
from memguard.usercode.captured import Captured, Look
from memguard.usercode.digest import capture
from memguard.usercode.variables import Variable, generators

_LARGEST_SETTING = 16 * MB  # each is pickled in the kernel


def capture_function(call: MapCall, look: Look = Look()) -> Captured:
    roots: dict[str, object] = {"the function": call.function, "fn_kwargs": call.arguments["fn_kwargs"]}
    for number, split in enumerate(call.splits):
        roots["the transform" + "'" * number] = split.dataset.format["format_kwargs"]
    return capture(roots, look)


class Host:
    """Made in the kernel. `begin` and every request then run wherever the work does."""

    def __init__(
        self,
        call: MapCall,
        *,
        watched: bool,
        stops: bool = True,
        strict: bool = True,
        traits: Traits = Traits(),
    ) -> None:
        """`watched`: whether to notice the function reaching outside; `stops`: whether to prevent it too."""
        self.call = call
        self._watched, self._stops, self._strict = watched, stops, strict
        # A row that is called only once cannot be stopped for a better plan.
        self._may_start_cuda = traits.on_gpu or not watched
        self._keeps_every_draw = bool(traits.state) or not watched
        self._generators = {variable.label: variable.get() for variable in generators()}
        self._from_kernel: Travelled | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A fork is never pickled, so this is for a fresh interpreter."""
        return {**vars(self), "_from_kernel": Travelled(self.call, strict=self._strict)}

    def begin(self, cursor: memoryview) -> None:
        self.cursor = cursor
        others = [thread for thread in threading.enumerate() if not thread.name.startswith("memguard")]
        self._other_threads = {thread.ident for thread in others} - {threading.get_ident()}
        if self._from_kernel is not None:
            self._from_kernel.arrive(self.call)
        # A new interpreter seeds these afresh, and Python reseeds `random` in every fork.
        for variable in generators():
            if variable.label in self._generators:
                variable.set(self._generators[variable.label])

    @contextmanager
    def guard(self, folder: Path) -> Iterator[list[Reason]]:
        """Gives what the function has done to the world so far."""
        draws = nullcontext() if self._keeps_every_draw else models.without_idle_draws()
        with cuda_start.watching(may_start=self._may_start_cuda), draws:
            if self._watched:
                with side_effects.kept_inside([str(folder)], self._other_threads, stops=self._stops) as seen:
                    yield seen
            else:
                yield []


def _is_code(variable: Variable) -> bool:
    """It arrives whole, but with cells of its own where it shared them, which changes its digest."""
    return isinstance(variable.get(), FunctionType | staticmethod | classmethod | property)


class Travelled:
    """What the kernel's variables held. Pickle sends a module by name, so its settings would stay behind."""

    def __init__(self, call: MapCall, *, strict: bool) -> None:
        """With `strict`, what pickle does send by value must also arrive unchanged."""
        found = capture_function(call)
        self._digests = {
            label: found.digests[label]
            for label, variable in found.variables.items()
            if (variable.is_imported or (strict and not _is_code(variable)))
            and not (variable.is_generator or variable.made_by)
        }
        self._values: dict[str, bytes] = {}
        for label, variable in found.variables.items():
            if variable.is_imported and found.sizes[variable.name] < _LARGEST_SETTING:
                with suppress(Exception):
                    self._values[label] = cloudpickle.dumps(variable.get())

    def arrive(self, call: MapCall) -> None:
        """Make the imported modules here hold the same, or raise."""
        tried: set[str] = set()
        while differing := (found := capture_function(call)).changed_since(self._digests):
            # One at a time, since a new value may bring variables of its own.
            label = next((label for label in differing if label in self._values.keys() - tried), differing[0])
            if label in tried or label not in self._values:
                raise NotTheSame(found.variables[label].name)
            tried.add(label)
            found.variables[label].set(pickle.loads(self._values[label]))
