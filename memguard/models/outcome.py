"""Judge one trace: its figures on the card and in RAM, its verdict, or why it has none."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from memguard.forecast.hollow import need
from memguard.forecast.hollow.cards import Card
from memguard.forecast.hollow.loops import UNBOUNDED
from memguard.forecast.hollow.need import Events, Need
from memguard.forecast.hollow.trace import GROW_WITH_THE_BATCH, LOADING, Kind, Log, Mark, Trace
from memguard.models.job import Job
from memguard.models.target import Target

_BY_SEVERITY = ("fits", "tight", "too_big")


@dataclass(frozen=True)
class Outcome:
    job: Job
    target: Target
    card: Card | None
    trace: Trace

    @cached_property
    def has_figures(self) -> bool:
        trace, stop = self.trace, self.trace.stop
        holds_a_model = trace.facts.has_run_a_model or trace.facts.loaded_bytes > 0 or bool(trace.gpu.kinds)
        # What fails before its model has run would be forecast at the size of its weights.
        return holds_a_model and (stop is None or (not stop.spoils and trace.facts.has_run_a_model))

    @property
    def reason(self) -> str:
        """Returns why there are no figures, or only those of a part, as a clause."""
        if (stop := self.trace.stop) is None:
            return "" if self.has_figures else f"the {self.job.noun} loads and runs no torch model"
        subject = f"line {stop.line}" if stop.line else f"the {self.job.noun}"
        if self.card is None and ("CUDA" in stop.reason or "NVIDIA" in stop.reason):
            return f'{subject} asks for a GPU, and this machine has none. Name a card, such as "T4"'
        return f"{subject} {stop.reason}"

    @cached_property
    def gpu(self) -> Need | None:
        if not self.has_figures or self.card is None or not self.trace.gpu.kinds:
            return None
        return self._on_card(list(self.trace.gpu.events()), self.card)

    @cached_property
    def ram(self) -> Need | None:
        return self._in_ram(list(self.trace.host.events())) if self.has_figures else None

    def _on_card(self, events: Events, card: Card) -> Need:
        return need.on_card(events, card, need.doubt(self.trace))

    def _in_ram(self, events: Events) -> Need:
        return need.in_ram(events, self.trace, self.target.free_ram, need.doubt(self.trace))

    @property
    def is_gpu_binding(self) -> bool:
        """Tells whether the verdict is the card's. It is the RAM's where that is worse, or where no GPU is used."""
        if self.gpu is None or self.ram is None:
            return False
        is_ram_worse = _BY_SEVERITY.index(self.ram.verdict) > _BY_SEVERITY.index(self.gpu.verdict)
        return self.target.is_elsewhere or not is_ram_worse

    @property
    def binding(self) -> Need | None:
        return self.gpu if self.is_gpu_binding else self.ram

    @property
    def log(self) -> Log:
        return self.trace.gpu if self.is_gpu_binding else self.trace.host

    @property
    def is_whole(self) -> bool:
        stop = self.trace.stop
        has_ended = stop is None or (not stop.is_nested and self.job.only_reports_from(stop.line))
        return has_ended and need.doubt(self.trace) < UNBOUNDED

    @property
    def verdict(self) -> str:
        if self.binding is None:
            return "unknown"
        return self.binding.verdict if self.is_whole or self.binding.verdict == "too_big" else "unknown"

    @property
    def peak(self) -> Mark:
        mark = None if self.binding is None else self.binding.peaks.mark
        return Mark(LOADING) if mark is None else self.trace.marks[mark]

    @cached_property
    def at_peak(self) -> dict[Kind, int]:
        """Returns the bytes of each kind when the most is allocated."""
        live: dict[int, int] = {}
        for block, size in self.log.events(0, self.binding.peaks.position + 1 if self.binding else 0):
            if block >= 0:
                live[block] = size
        held = dict.fromkeys(Kind, 0)
        for block, size in live.items():
            held[Kind(self.log.kinds[block])] += size
        return held

    @property
    def is_too_big_without_a_batch(self) -> bool:
        fixed = sum(size for kind, size in self.at_peak.items() if kind not in GROW_WITH_THE_BATCH)
        return self.binding is not None and fixed > self.binding.room

    def guess_largest_batch(self, rows: int, most: int) -> int:
        """Scales the activations of this trace, whose batches had `rows`. Only another trace can confirm it."""
        assert self.binding is not None

        def fits(size: int) -> bool:
            scaled = self.log.rescaled(rows, size)
            if self.is_gpu_binding and self.card:
                return self._on_card(scaled, self.card).verdict == "fits"
            return self._in_ram(scaled).verdict == "fits"

        a_row = sum(self.at_peak[kind] for kind in GROW_WITH_THE_BATCH) / rows
        spare = self.binding.room - self.binding.peaks.allocated
        good, bad = 0, min(max(int(rows + spare / max(a_row, 1)), 0), most) + 1
        while bad - good > max(1, good // 64):
            middle = most if bad > most and not good else (good + bad) // 2
            good, bad = (middle, bad) if fits(middle) else (good, middle)
        return good
