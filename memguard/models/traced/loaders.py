"""Make each DataLoader give its costliest batch, and end once the memory is steady."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from memguard.core.units import count_text
from memguard.forecast.hollow import batches
from memguard.forecast.hollow.loops import Loop
from memguard.forecast.hollow.patches import wrap
from memguard.forecast.hollow.recorder import Recorder
from memguard.forecast.hollow.trace import EVALUATION, GATHERING
from memguard.models.job import Resize
from memguard.models.traced import rows

_SAMPLED_BATCHES = 8  # for the share of padding
_BATCHES_WITHOUT_A_MODEL = 3  # after which the loader is taken to feed something else
UNSEEN_ROWS = 0.25  # by which the range widens


@dataclass(frozen=True)
class _Worst:
    batch: Any
    typical: Any  # a batch of about the mean size, if that is less
    count: int  # of batches in one pass
    prefetched: int  # bytes that the loader's workers would hold


class Loaders:
    def __init__(self, recorder: Recorder, resize: Resize, scratch: Path) -> None:
        self._recorder, self._resize, self._scratch = recorder, resize, scratch
        self._numbers = itertools.count()
        self.is_driven = False  # by a Trainer, which ends its own loop
        self.most_batches: int | None = None

        @wrap(DataLoader, "__iter__")
        def _(original: Any, loader: Any) -> Iterator[Any]:
            held = vars(loader).setdefault(
                "prefetched_batches", loader.num_workers * (loader.prefetch_factor or 0)
            )
            vars(loader).update(
                num_workers=0, persistent_workers=False, pin_memory=False, prefetch_factor=None, timeout=0
            )
            size = self._batch_size(loader)
            if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
                if size != loader.batch_size:
                    loader.batch_sampler.batch_size = size
                return self._stream(original(loader), _length(loader), self.is_driven)
            if "worst" not in vars(loader):
                with recorder.mode.unrecorded():
                    loader.worst = self._find_worst(loader, size, held)
            return self._repeat(loader, original, self.is_driven)

    def _batch_size(self, loader: Any) -> int | None:
        facts, resize = self._recorder.facts, self._resize
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        if not facts.trains:  # so the loader that counts is the one that feeds the first backward pass
            facts.has_loader, facts.batch_size = True, size
            facts.most_rows = _length(loader.dataset)
        is_meant = size == resize.written_rows and not (resize.trains and self._recorder.stage == EVALUATION)
        return resize.rows if resize.rows and is_meant else size

    def _find_worst(self, loader: Any, size: int | None, held: int) -> _Worst | None:
        dataset, facts = loader.dataset, self._recorder.facts
        if not _length(dataset):
            return None
        sizes, scanned = rows.scan(dataset, self._scratch / f"rows-{next(self._numbers)}-{len(dataset)}.npz")
        if scanned < len(dataset):
            note = f"Only {scanned:,} of {count_text(len(dataset), 'row')} were read in time. A longer one would need more."
            self._recorder.trace.notes[note] = UNSEEN_ROWS
        order = rows.batches_of(loader.batch_sampler, size)
        if not order:
            return None
        is_plain = isinstance(loader.batch_sampler, BatchSampler)
        sampler = loader.batch_sampler.sampler if is_plain else None
        is_shuffled = "Random" in type(sampler).__name__
        fetch = _MapDatasetFetcher(dataset, True, loader.collate_fn, False).fetch
        batch = fetch(rows.costliest(sizes, order, is_shuffled=is_shuffled))
        if not facts.trains and batches.padding([batch]) is not None:
            step = math.ceil(len(order) / _SAMPLED_BATCHES)
            facts.padding = batches.padding([fetch(each.tolist()) for each in order[::step]])
            facts.can_trim = batches.can_trim(batch)
        usual = rows.typical(sizes, order)
        typical = None if usual is None else fetch(usual)
        return _Worst(
            batch, typical, len(order), held * sum(tensor.nbytes for tensor in batches.tensors_in(batch))
        )

    def _repeat(self, loader: Any, original: Any, is_driven: bool) -> Iterator[Any]:
        worst, activity, host = loader.worst, self._recorder.activity, self._recorder.trace.host
        if worst is None:
            return
        total = min(worst.count, self.most_batches or worst.count)
        prefetched = host.allocate(worst.prefetched) if worst.prefetched else -1
        loop, batch, working = Loop(activity, total), worst.batch, [0, 0]
        # A Trainer's evaluation pads all that it gathers to the longest batch.
        typical = None if self._recorder.stage == EVALUATION else worst.typical
        try:
            for turn in range(total):
                feeds_a_model = is_driven or loop.has_run_a_model
                if turn == _BATCHES_WITHOUT_A_MODEL and batch is worst.batch and not feeds_a_model:
                    yield from itertools.islice(original(loader), turn, None)
                    return
                activity.batches += 1
                yield batches.changed(batch, torch.clone)
                if not is_driven and loop.is_steady_after_a_turn():
                    loop.carry_to_the_end(total - turn - 1)
                    break
                if typical is not None and batch is worst.batch and loop.grows:
                    # What is kept adds up over ordinary batches, and the worst may come on top of it all.
                    loop, batch, working = Loop(activity, total - turn - 1), typical, loop.working_memory()
            for log, size in zip((activity.trace.gpu, host), working):
                log.borrow(size)
        finally:
            host.release(prefetched)
        if not is_driven and not self._recorder.facts.trains:
            self._recorder.mark(GATHERING)

    def _stream(self, items: Iterator[Any], total: int | None, is_driven: bool) -> Iterator[Any]:
        """A stream's rows cannot be chosen, so it is read ahead for a while, and the largest batch comes first."""
        activity, deadline = self._recorder.activity, time.monotonic() + rows.SCAN_SECONDS
        first: list[Any] = []
        worst, count = None, 0
        with self._recorder.mode.unrecorded():
            for count, batch in enumerate(items, 1):
                if count <= _SAMPLED_BATCHES:
                    first.append(batch)
                if worst is None or _elements(batch) > _elements(worst):
                    worst = batch
                if time.monotonic() > deadline:
                    note = f"Only the first {count:,} batches of a stream were read. A longer row would need more."
                    self._recorder.trace.notes[note] = UNSEEN_ROWS
                    break
            else:
                total = count
        if not self._recorder.facts.trains:
            self._recorder.facts.padding = batches.padding(first)
        loop = Loop(activity, total)
        # A pipeline's batches say where each input ends, so a short stream keeps its order.
        keeps_order = total == len(first) and not is_driven
        for batch in first if keeps_order else itertools.repeat(worst, total or 2**62):
            activity.batches += 1
            yield batches.changed(batch, torch.clone)
            if not is_driven and total != len(first) and loop.is_steady_after_a_turn():
                loop.carry_to_the_end(None if total is None else total - loop.turns)
                return
            if loop.turns > count and not loop.has_run_a_model:
                return


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in batches.tensors_in(batch))
