"""Hold what probes and workers share: the call, and the checks on what its function does."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
from multiprocess.reduction import ForkingPickler

from memguard.core.arrow import internals
from memguard.core.errors import NotTheSame
from memguard.core.objects import models
from memguard.core.process import audit_hook, imports, seal, transcript
from memguard.core.process.failure import Failure
from memguard.core.process.reasons import NotPure, Reason, Why
from memguard.core.units import MB
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.callbacks import Traps
from memguard.mapping.function.digest import capture_function
from memguard.mapping.function.variables import Variable, generators

_LARGEST_SETTING = 16 * MB  # each is pickled in the kernel


def as_sent_by_datasets(call: MapCall) -> MapCall:
    """Sends the call through dill, as datasets does even for a fork. Objects count on that to drop connections."""
    transforms = [split.dataset.format["format_kwargs"] for split in call.splits]
    sent = ForkingPickler.dumps((call.function, call.arguments["fn_kwargs"], transforms))
    function, keywords, transforms = ForkingPickler.loads(sent)
    splits = tuple(
        replace(split, dataset=internals.formatted_as(split.dataset, split.dataset, transform))
        for split, transform in zip(call.splits, transforms)
    )
    return replace(
        call, function=function, arguments={**call.arguments, "fn_kwargs": keywords}, splits=splits
    )


class Host:
    """Serves requests that call the function. It is made in the kernel, and `begin` then runs wherever the work does."""

    def __init__(
        self,
        call: MapCall,
        *,
        folders: Collection[Path],
        strict: bool = True,
        unreached: Collection[int] = (),
    ) -> None:
        """It writes its own files in `folders`. `strict` is for `Travelled`, and `unreached` for `Traps`."""
        self.call, self._folders, self._strict = call, folders, strict
        self._unreached = unreached
        self._generators = {variable.label: variable.get() for variable in generators()}
        self._from_kernel: Travelled | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Adds what a fresh interpreter needs. A fork is never pickled."""
        return {**vars(self), "_from_kernel": Travelled(self.call, strict=self._strict)}

    def begin(self, cursor: memoryview) -> None:
        self.cursor = cursor
        self._other_threads = transcript.other_threads()
        self._traps = Traps(self._unreached, self._other_threads)
        if self._from_kernel is not None:
            self._from_kernel.arrive(self.call)
        # A new interpreter seeds these afresh, and Python reseeds `random` in every fork.
        for variable in generators() if seal.in_child else ():
            if variable.label in self._generators:
                variable.set(self._generators[variable.label])

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Surrounds each trial call, and raises `NotPure` for what the seal cannot see, or where there is none."""
        hook = (
            nullcontext()
            if seal.is_on
            else audit_hook.watching(self._folders, self._other_threads, stops=True)
        )
        with seal.refusing_cuda(), models.without_idle_draws(), hook, self._traps.set():
            yield
        if seal.is_on and (left := imports.left_by_the_function()):
            raise NotPure(Reason(Why.FILE, f"a temporary file, {left[0]}"))


def _is_code(variable: Variable) -> bool:
    """Returns whether it holds code, which arrives with cells of its own where it shared them, and so another digest."""
    return isinstance(variable.get(), FunctionType | staticmethod | classmethod | property)


class Travelled:
    """This records what the kernel's variables held.

    Pickle sends a module by name, so its settings would stay behind.
    """

    def __init__(self, call: MapCall, *, strict: bool) -> None:
        """With `strict`, what pickle does send by value must also arrive unchanged."""
        found = capture_function(call)
        self._digests = {
            label: found.digests[label]
            for label, variable in found.variables.items()
            if (variable.is_imported or (strict and not _is_code(variable))) and not variable.is_generator
        }
        self._values: dict[str, bytes] = {}
        for label, variable in found.variables.items():
            if variable.is_imported and found.sizes[variable.name] < _LARGEST_SETTING:
                with suppress(Exception):
                    self._values[label] = cloudpickle.dumps(variable.get())

    def arrive(self, call: MapCall) -> None:
        """Makes the imported modules here hold the same, or raises."""
        tried: set[str] = set()
        while differing := (found := capture_function(call)).changed_since(self._digests):
            # One at a time, since a new value may bring variables of its own.
            label = next((label for label in differing if label in self._values.keys() - tried), differing[0])
            if label in tried or label not in self._values:
                raise NotTheSame(found.variables[label].name)
            tried.add(label)
            found.variables[label].set(pickle.loads(self._values[label]))


def failing_rows(
    rows: Sequence[int], attempt: Callable[[list[int]], Failure | None]
) -> Iterator[tuple[int, Failure]]:
    """Halves the rows until single ones fail, the earliest first. `attempt` gives None for an innocent group."""
    middle = (len(rows) + 1) // 2
    for half in (list(rows[:middle]), list(rows[middle:])):
        if half and (failure := attempt(half)) is not None:
            if len(half) == 1:
                yield half[0], failure
            else:
                yield from failing_rows(half, attempt)
