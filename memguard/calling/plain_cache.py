"""Use what plain `datasets` has already cached for this call, once a few rows agree with it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from memguard.call import MapCall, Split
from memguard.calling.compare import compare_tables
from memguard.calling.host import Host
from memguard.calling.plain import Caller
from memguard.log import log
from memguard.records.failure import Cause, Failure
from memguard.records.policy import Policy
from memguard.records.profile import Dependence
from memguard.records.traits import Traits
from memguard.sandbox.workers import Workers, request
from memguard.tables import files, internals
from memguard.units import MB

_CHECKED_ROWS = 3  # at each place
_HASHED_IN_KERNEL = 50 * MB  # datasets pickles all that the function captures, at twice its size


def cached_splits(
    call: MapCall, numbers: list[int], traits: Traits, policy: Policy, helper: Callable[[Any], Workers]
) -> tuple[dict[int, Dataset], bool]:
    """Those of `numbers` that it holds, and whether their rows were checked."""
    numbers = [number for number in numbers if _cache_files(call, number)]
    if not numbers or not policy.reuses:
        return {}, False
    found, checked, server = {}, True, _Checker(call, traits.rounding)
    with closing(helper(server)) as workers:
        for number in numbers:
            if (cached := _look_up(server, workers, traits, number)) is None:
                continue
            may_check = not policy.once and not policy.in_kernel
            asked = request(_Checker.agrees, number, internals.unformatted(cached))
            agrees = workers.call(asked).value if may_check else None
            log.debug("datasets has cached split %d; its rows agree: %s", number, agrees)
            unchecked = agrees is None or (isinstance(agrees, Failure) and agrees.cause is Cause.OUTSIDE)
            if agrees is True or unchecked:
                found[number], checked = cached, checked and not unchecked
    return found, checked


def cached_since(
    call: MapCall, traits: Traits, helper: Callable[[Any], Workers], number: int, time: float
) -> Dataset | None:
    """What plain `datasets` has made of this split since then, whose rows may be fresher."""
    newer = set()
    for file in _cache_files(call, number):
        with suppress(OSError):  # another process may be cleaning up
            newer |= {file} if file.stat().st_mtime > time else set()
    if not newer:
        return None
    with closing(helper(server := _Checker(call, traits.rounding))) as workers:
        cached = _look_up(server, workers, traits, number)
    return None if cached is None or newer.isdisjoint(_files_of(cached)) else cached


def _look_up(server: _Checker, workers: Workers, traits: Traits, number: int) -> Dataset | None:
    is_light = sum(traits.captured.values()) < _HASHED_IN_KERNEL
    found = server.look_up(number) if is_light else workers.call(request(_Checker.look_up, number)).value
    return found if isinstance(found, Dataset) else None


def _files_of(dataset: Dataset) -> list[Path]:
    return [Path(file["filename"]) for file in dataset.cache_files]


def _cache_files(call: MapCall, number: int) -> set[Path]:
    """Those that could hold its result for this split."""
    own = _files_of(call.splits[number].dataset)
    if not own or call.auto_batch or call.arguments.get("with_split"):
        return set()
    return set(own[0].parent.glob("cache-*.arrow")) - set(own)


class _Checker(Host):
    def __init__(self, call: MapCall, rounding: float) -> None:
        super().__init__(call, watched=True)
        self._rounding = rounding

    def look_up(self, number: int) -> Dataset | None:
        split = self.call.splits[number]
        return internals.if_cached(lambda: self.call.run_plain(split, self.call.arguments["num_proc"]))

    def agrees(self, number: int, cached: Dataset) -> bool:
        """Its first rows, and those of the middle and the end where each row is known to be its own."""
        split, call = self.call.splits[number], self.call
        first = range(min(_CHECKED_ROWS, len(split.shards[0])))
        if call.batched:  # a few rows may differ for their batch alone
            return self._is_same(split, first, cached) or self._is_same(split, split.window_at(0), cached)
        starts = np.unique(np.linspace(0, split.rows - len(first), 3).astype(int)).tolist()
        return all(self._is_same(split, range(start, start + len(first)), cached) for start in starts)

    @staticmethod
    def _kept_places(cached: Dataset) -> Any:
        places = internals.stored_places(cached)
        return np.arange(len(cached)) if places is None else places

    def _is_same(self, split: Split, rows: range, cached: Dataset) -> bool:
        with tempfile.TemporaryDirectory(prefix="memguard-") as folder, self.guard(Path(folder)):
            caller = Caller(self.call, split, self.cursor)
            output = caller.run(
                rows, len(rows), Path(folder), cached.features if self.call.kind == "map" else None
            )
            if self.call.kind == "filter":
                kept = np.isin(split.places(rows.start, rows.stop), self._kept_places(cached))
                return output.kept == [row for row, is_kept in zip(rows, kept) if is_kept]
            if output.dataset is None or not len(output.dataset):
                return False
            stop = min(rows.start + len(output.dataset), len(cached))
            stored = list(files.windows(cached, rows.start, stop, len(output.dataset)))
            now = [output.dataset.data.table]
            return compare_tables(stored, now, self._rounding, stored)[0] in (
                Dependence.NONE,
                Dependence.PADDING,
            )
