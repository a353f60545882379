"""Describe what a plan may use, and what it has chosen."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from memguard.core.errors import DoesNotFit, MemGuardError
from memguard.core.machine import Machine
from memguard.core.options import Options
from memguard.core.units import MB, size_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import Policy, Terms, Traits
from memguard.mapping.profile.measurements import Profile

USUAL_SIZE_SHARE = 0.8  # where no row is long enough to measure it by
_RESULT_SHARE = 0.1  # of the free RAM: several such results leave room for the work that follows
_SMALLEST_HEADROOM = 30 * MB  # what an idle worker takes


@dataclass(frozen=True)
class Node:
    """A node is what one machine of a Ray cluster offers."""

    cpus: int
    memory: int
    gpus: int
    gpu_room: int | None = None  # free on the fullest of them


@dataclass(frozen=True)
class Claim:
    """A claim is what one Ray worker asks for."""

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
    """A budget is what one call may use of this machine."""

    ram: int
    gpu: int | None
    terms: Terms = field(default_factory=Terms)
    named_gpu: int | None = None  # the user's own limit, which also holds on a cluster's devices

    def keeps_in_ram(self, result_bytes: float) -> bool:
        return result_bytes <= _RESULT_SHARE * self.ram


def check_room(machine: Machine, limit: int | None) -> None:
    """Raises if not even an idle worker would fit."""
    used = size_text(machine.kernel_ram)
    if limit is not None and machine.free_ram(limit, imagined=True) < _SMALLEST_HEADROOM:
        raise MemGuardError(
            f"The memory limit is {size_text(limit)}, but this process already uses {used}. "
            "The limit covers the kernel and its workers together: raise it, or delete large variables."
        )
    if machine.free_ram(None) < _SMALLEST_HEADROOM:
        raise DoesNotFit(
            f"No RAM is free; this process uses {used}. Delete large variables, or end other programs."
        )


def budget_for(
    profile: Profile, machine: Machine, options: Options, terms: Terms, *, imagined: bool
) -> Budget:
    gpu_limits = [options.gpu_memory_limit, *(device.room for device in profile.devices[:1])]
    return Budget(
        ram=machine.free_ram(options.memory_limit, imagined=imagined),
        gpu=min((limit for limit in gpu_limits if limit), default=None),
        terms=terms,
        named_gpu=options.gpu_memory_limit,
    )


class Obstacle(enum.Enum):
    """An obstacle is what does not fit, whatever we may choose."""

    ROW = enum.auto()  # one row alone
    BATCH = enum.auto()  # the call's own batch, where a smaller one could change the result


class Regrouping(enum.Enum):
    """This says whether rows may go in other batches than those of the call as written."""

    FORBIDDEN = enum.auto()
    ALLOWED = enum.auto()
    LEARNED = enum.auto()  # allowed; and nothing was probed, so the size starts small and grows


@dataclass(frozen=True)
class Estimates:
    """Estimates are what a run expects of its rows, until its own tasks correct that. By default, nothing is known."""

    seconds_per_row: float | None = None
    bytes_per_row: float = 0
    keeps_rows: bool = False  # in every probe, as many came out as went in
    density: dict[int, tuple[float, ...]] = field(default_factory=dict)  # as in `Sizes`
    size_share: float = USUAL_SIZE_SHARE  # of an average row's time, which follows its size
    leak: float = 0  # what all workers together are allowed to build up
    rows_per_worker: float | None = None  # after which one that leaks is replaced


@dataclass(frozen=True)
class Schedule:
    """A schedule holds a run's starting choices. `Plan` is their public view, and `Pace` what becomes of them."""

    batch_size: int
    written_batch_size: int
    workers: int
    threads: int
    traits: Traits
    policy: Policy
    dependence: Dependence
    regrouping: Regrouping
    estimates: Estimates = field(default_factory=Estimates)
    sort_by: str | None = None  # the column by whose size the rows are batched
    max_batch_size: int = 0  # to which a run on a GPU may grow its batches; 0 where it may not
    claim: Claim | None = None  # for workers on Ray
    result_in_ram: bool = True  # wherever plain datasets would keep it there
    obstacle: Obstacle | None = None

    @property
    def regroups_freely(self) -> bool:
        return self.regrouping is not Regrouping.FORBIDDEN

    @property
    def learns_batch_size(self) -> bool:
        return self.regrouping is Regrouping.LEARNED

    def keeps_batches(self, batch_size: int) -> bool:
        return batch_size >= self.written_batch_size

    def pads_less(self, batched: bool) -> bool:
        return batched and self.dependence is Dependence.PADDING and not self.keeps_batches(self.batch_size)


class Weights:
    """Counts a stretch of long rows as more rows, so that no worker is left alone with it."""

    def __init__(self, rows: int, density: Sequence[float], size_share: float) -> None:
        weights = 1 - size_share + size_share * np.array(density or [1.0])
        self._edges = np.linspace(0, rows, len(weights) + 1)
        self._totals = np.concatenate([[0], np.cumsum(weights * np.diff(self._edges))])

    def between(self, start: int, stop: int) -> float:
        return float(np.diff(np.interp([start, stop], self._edges, self._totals))[0])

    def rows_for(self, start: int, weight: int) -> int:
        """Returns how many rows from `start` have that weight.

        It is never more than `weight` rows, since a row's output need not follow its size.
        """
        end = np.interp(self.between(0, start) + weight, self._totals, self._edges)
        return weight if end == self._edges[-1] else min(round(float(end)) - start, weight)
