"""Gather what a rule sees."""

from __future__ import annotations

from dataclasses import dataclass

from datasets import Features

from memguard.core.machine import Machine
from memguard.core.process.failure import Failure
from memguard.core.source.fixes import Difference, Fix
from memguard.core.source.origins import has_branches
from memguard.core.units import MB, count_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.costs import Costs
from memguard.mapping.plan.schedule import Budget, Schedule
from memguard.mapping.profile.measurements import Clips, Profile, Seen
from memguard.report.report import Forecast, Line

WRONG_RESULT = 1000.0  # outranks any waste
FAILURE = 2000.0  # outranks a wrong result
# Waste below these is not worth the reader's attention. The reference page quotes them.
_SLOW_ENOUGH_SECONDS = 5.0
_ALWAYS_MATTERS, _NEVER_MATTERS = 500 * MB, 50 * MB
_SHARE_THAT_MATTERS = 1 / 4  # of the free RAM, between those two


@dataclass(frozen=True)
class Evidence:
    """Evidence is all that is known of a call before it runs, with the judgements that several rules share."""

    call: MapCall
    profile: Profile
    machine: Machine
    budget: Budget
    costs: Costs | None  # None where no probe finished
    written: Forecast  # of the call in plain datasets
    tuned: Forecast  # of the call as memguard would run it
    schedule: Schedule
    light_batch_size: int  # the size that we would choose, were we free to
    # The costliest lines, scaled from `profile.lines` to the real call. A run traces none for a quick, light job.
    lines: tuple[Line, ...]

    def matters(self, size: float) -> bool:
        """Returns whether this much RAM is worth a finding."""
        return size > min(_ALWAYS_MATTERS, max(_SHARE_THAT_MATTERS * self.budget.ram, _NEVER_MATTERS))

    def is_slow(self, seconds: float) -> bool:
        return seconds > _SLOW_ENOUGH_SECONDS

    def ram_share(self, size: float) -> float:
        return size / max(self.budget.ram, 1)

    @property
    def ram(self) -> float:
        return self.written.extra_ram.expected if self.written.extra_ram else 0

    @property
    def seconds(self) -> float:
        return self.written.seconds.expected if self.written.seconds else 0

    @property
    def failure(self) -> Failure | None:
        return self.profile.failure.failure if self.profile.failure else None

    def seen(self, kind: str) -> list[Seen]:
        return self.profile.observed.of_kind(kind)

    def clips(self) -> list[tuple[Seen, Clips]]:
        return [(seen, seen.clips) for seen in self.seen("audio") if seen.clips is not None]

    def where(self, seen: Seen) -> str:
        """Names the call, and the row where it was for one row."""
        text = f"{seen.owner} on {seen.place}"
        if self.call.batched:
            return text
        return f"{text}, for {self.call.splits[seen.split].describe(seen.row, seen.row + 1)},"

    def smaller(self, size: int | None = None) -> tuple[Fix, ...]:
        """Returns a fix that makes the batch or the write smaller, and states the difference that makes."""
        call, dependence = self.call, self.profile.dependence
        size = size or self.light_batch_size
        arguments, why = {call.batch_size_argument: size}, f"Hold {count_text(size, 'row')} at once."
        if size >= call.batch_size:
            return ()
        if not call.batched or dependence is Dependence.NONE or self.padded_by_hand:
            return (Fix(why, arguments=arguments),)
        if dependence is Dependence.PADDING:
            why += " Rows are then padded to the longest of that many."
            return (Fix(why, Difference(padding=True), arguments),)
        why += " The output depends on its batch, so its values and even its rows may change."
        return (Fix(why, Difference(values=True, rows=True), arguments, apart=True),)

    @property
    def padded_by_hand(self) -> Seen | None:
        return next((seen for seen, clips in self.clips() if clips.padded_by_hand), None)

    @property
    def has_branches(self) -> bool:
        """Returns whether a change to what the function is handed may break a path that no probe took."""
        lines = [line for line in self.profile.lines if line.file]
        return not lines or any(has_branches(line.file, line.line) for line in lines)

    def seconds_in(self, work: str) -> float:
        return sum(line.seconds for line in self.lines if line.code == work and not line.file)

    def source_features(self, split: int = 0) -> Features:
        return self.call.splits[split].features

    @property
    def is_one_batch(self) -> bool:
        """Returns whether the call names a batch_size that holds every row."""
        call = self.call
        whole = call.batch_size >= max(len(split.shards[0]) for split in call.splits)
        return call.batched and whole and "batch_size" in call.named and not call.auto_batch
