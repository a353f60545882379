"""What profiling found: plain data, which is all that planning and the rules see."""

from __future__ import annotations

from dataclasses import dataclass, field

from memguard.core.process.failure import Failure
from memguard.forecast.batch_size_search import Point
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.traits import Traits
from memguard.mapping.profile.observations import Observations
from memguard.report.parts import Line


@dataclass(frozen=True)
class Sizes:
    """Decoded bytes a row, in the columns that the function reads."""

    column: str  # the largest of those columns
    boxed: bool  # whether its numbers arrive as Python objects
    mean: float
    median: float
    longest: float
    longest_row: int
    longest_split: int
    coverage: float  # the share of rows that were measured
    mean_longest: dict[int, float]  # by batch size: the mean, over batches, of their longest row
    heaviest_mean: dict[int, float]  # by batch size: the mean row of the heaviest batch
    percentiles: tuple[float, ...] = ()  # 0 to 100
    density: dict[int, tuple[float, ...]] = field(
        default_factory=dict
    )  # by split: each stretch's mean, over `mean`


@dataclass(frozen=True)
class Device:
    """A GPU, as it was once the function had warmed up."""

    index: int
    name: str
    held: int  # weights, and whatever else stays there
    room: int  # for those and a batch together


@dataclass(frozen=True)
class Series:
    """Growing replicas of one real batch, each with that batch's longest row."""

    rows: int  # in the real batch
    mean: float
    longest: float
    points: tuple[Point, ...]


@dataclass(frozen=True)
class Span:
    """Rows that the run itself has done, and their time."""

    split: int
    start: int
    stop: int
    seconds: float


@dataclass(frozen=True)
class RowFailure:
    split: int
    start: int
    stop: int
    failure: Failure
    tolerated: bool = False  # on_error="skip" will leave it out
    lengths: dict[str, int] = field(default_factory=dict)  # of its lists, by column


@dataclass(frozen=True)
class Profile:
    traits: Traits
    dependence: Dependence = Dependence.UNKNOWN
    dependent_columns: tuple[str, ...] = ()  # where the dependence showed, if it kept the rows
    checked_rows: int = 0  # those whose outputs were compared between batches
    sizes: Sizes | None = None
    worst: tuple[Series, ...] = ()  # the batches that could set the peak
    typical: Series | None = None  # a batch whose longest row is of the usual length
    plain: tuple[Point, ...] = ()  # equal samples of ordinary rows, one after another
    lone: Point | None = None  # one ordinary row, which nothing can pad
    alike: Point | None = None  # for a model: rows of about the mean size, as sorting would batch them
    one_by_one: Point | None = (
        None  # ordinary rows in batches or writes of one, with its figures for each row
    )
    many_batches: Point | None = None  # very quick ones in one call, also with its figures for each row
    fast_row_seconds: float | None = None  # of an ordinary row on the run's fast path, for a quick function
    long_runs: tuple[Point, ...] = ()  # the same, over many batches, for a function with state
    tensors: Series | None = None  # live tensor bytes in `gpu_allocated`, counted on the CPU
    devices: tuple[Device, ...] = ()  # those that the probes used, with the one that sets the batch first
    worker_overhead: float = 0  # a child's own cost: copied pages, or a whole interpreter
    start_seconds: float = 0  # for a child to start, and to read the function
    warm_up_seconds: float = 0
    kernel_threads: int = 1
    thread_speedup: float | None = None  # of the kernel's thread setting, over one thread
    threaded: bool = True  # until a probe shows that it starts no threads
    lines: tuple[Line, ...] = ()  # as measured, on `traced` rows
    traced: int = 0
    lines_alone: tuple[Line, ...] = ()  # on one row
    telling_rows: tuple[tuple[int, int], ...] = ()  # split and row: the shortest, longest, hollow and others
    observed: Observations = field(default_factory=Observations)
    first_rows: tuple[Span, ...] = ()  # done beside the probes, once the function had warmed up
    rows_done: int = 0  # all that were done by then
    whole_run: Point | None = None  # for a job so small that it ended before any probe
    cut_short: bool = False  # time ran out before the costliest batch had grown much
    failure: RowFailure | None = None
    unmeasured: str | None = None  # why there are no points
    is_reused: bool = False  # datasets' own cache has the result
    before_run: bool = False
    rows_called: int = 0
    seconds: float = 0

    @property
    def is_fatal(self) -> bool:
        return self.failure is not None and not self.failure.tolerated


def why_the_size_is_kept(dependence: Dependence) -> str:
    verb = "may depend" if dependence is Dependence.UNKNOWN else "depends"
    return f"A row's output {verb} on its batch, so memguard does not change the size for you."
