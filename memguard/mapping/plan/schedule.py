"""What a plan may use, and what it has chosen."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import Policy, Terms
from memguard.mapping.function.traits import Traits

USUAL_SIZE_SHARE = 0.8  # where no row is long enough to measure it by
_RESULT_SHARE = 0.1  # of the free RAM: several such results leave room for the work that follows


@dataclass(frozen=True)
class Node:
    """What one machine of a Ray cluster offers."""

    cpus: int
    memory: int
    gpus: int
    gpu_room: int | None = None  # free on the fullest of them


@dataclass(frozen=True)
class Claim:
    """What one Ray worker asks for."""

    cpus: int
    gpus: int
    loaded: int  # bytes, before any row
    room: int  # for the work itself, which a meter on the node enforces
    most_room: int  # if it had the largest node to itself

    @property
    def memory(self) -> int:
        return self.loaded + self.room


@dataclass(frozen=True)
class Budget:
    ram: int
    gpu: int | None
    terms: Terms = field(default_factory=Terms)
    named_gpu: int | None = None  # the user's own limit, which also holds on a cluster's devices

    def keeps_in_ram(self, result_bytes: float) -> bool:
        return result_bytes <= _RESULT_SHARE * self.ram


class Obstacle(enum.Enum):
    """What does not fit, whatever we may choose."""

    ROW = enum.auto()
    BATCH = enum.auto()


@dataclass(frozen=True)
class Schedule:
    """A run's starting choices. `Plan` is their public view, and `Pace` what becomes of them."""

    batch_size: int
    written_batch_size: int
    workers: int
    threads: int
    traits: Traits
    policy: Policy
    dependence: Dependence
    regroups_freely: bool
    disk_is_ram: bool
    learns_batch_size: bool = False
    seconds_per_row: float | None = None
    bytes_per_row: float = 0
    leak: float = 0  # what all workers together are allowed to build up
    rows_per_worker: float | None = None
    light_batch_size: int = 1  # the size that it would choose, were it free to
    better_batch_size: int | None = None  # where the caller's own size was kept
    sort_by: str | None = None  # the column by whose size the rows are batched
    density: dict[int, tuple[float, ...]] = field(default_factory=dict)
    size_share: float = USUAL_SIZE_SHARE  # of an average row's time, which follows its size
    max_batch_size: int = 0  # to which a run on a GPU may grow its batches; 0 where it may not
    claim: Claim | None = None  # for workers on Ray
    keeps_rows: bool = False  # in every probe, as many came out as went in
    result_in_ram: bool = True  # wherever plain datasets would keep it there
    obstacle: Obstacle | None = None

    def keeps_batches(self, batch_size: int) -> bool:
        return batch_size >= self.written_batch_size

    def pads_less(self, batched: bool) -> bool:
        return batched and self.dependence is Dependence.PADDING and not self.keeps_batches(self.batch_size)
