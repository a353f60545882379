"""Hold what profiling found as plain data, which is all that planning and the rules see."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from memguard.core.process.failure import Failure
from memguard.core.source.fixes import Spot
from memguard.forecast.batch_size_search import Point
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import Traits
from memguard.report.report import Line


@dataclass(frozen=True)
class Measurement(Point):
    """A measurement is one probe of a map: a single batch or write buffer.

    Its `gpu_allocated` is that of the device that sets the batch, or an estimate made on the CPU.
    """

    seconds: float
    output: float  # bytes written
    kept: float = 0  # growth that was still there afterwards
    in_function: float = 0  # the peak before anything was written
    before_write: float | None = None  # in use after a per-row map's last call, with the results that wait
    carried: float = 0  # the part of the peak that the batch before had left, which our workers let go of
    earlier_rows: int = 0  # rows that the same process had already been through
    mean: float = 0  # the sizes of its rows
    longest: float = 0
    largest_offset: float = 0  # in any Arrow array that it wrote
    # By GPU: the peaks of allocated and of reserved memory.
    devices: dict[int, tuple[int, int]] = field(default_factory=dict)
    model_input: tuple[int, ...] = ()  # the shape of the first tensor that reached a model
    function_share: float = 1  # of `seconds`; the rest is datasets' own
    keeps_rows: bool = True  # as many came out as went in
    # The bytes of each column that came out as it went in.
    untouched: dict[str, float] = field(default_factory=dict)
    waiting: float = 0  # the share of the function's time in which it neither used a CPU nor queued for one


@dataclass(frozen=True)
class Sizes:
    """Sizes are the decoded bytes of a row, in the columns that the function reads."""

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
    # By split: the mean of each stretch of rows, over `mean`.
    density: dict[int, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Device:
    """A device is a GPU, as it was once the function had warmed up."""

    index: int
    name: str
    held: int  # weights, and whatever else stays there
    room: int  # for those and a batch together


@dataclass(frozen=True)
class Series:
    """A series measures growing replicas of one real batch, each with that batch's longest row."""

    rows: int  # in the real batch
    mean: float
    longest: float
    points: tuple[Measurement, ...]


@dataclass(frozen=True)
class RowFailure:
    """This names the first rows on which the function failed."""

    split: int
    start: int
    stop: int
    failure: Failure
    tolerated: bool = False  # on_error="skip" will leave it out
    lengths: dict[str, int] = field(default_factory=dict)  # of its lists, by column


@dataclass(frozen=True)
class Clips:
    """This describes audio as an extractor would read it."""

    shape: tuple[int, ...]  # of the input as a whole; only the count, where clips differ in length
    lengths: tuple[int, ...]  # of the first clips
    is_batch: bool
    is_array: bool  # one array, as against a list that the user built
    dtype: str
    peak: float
    has_nan: bool
    padded_by_hand: bool


@dataclass(frozen=True)
class Seen:
    """This records one call of a tokenizer, an extractor or a model."""

    kind: str  # "text", "audio", "image" or "model"
    owner: str  # its class
    place: str  # "line 4 (prepare)"
    code: str  # the user's call
    split: int
    row: int  # the first of those being mapped
    arguments: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the preprocessor's own
    clips: Clips | None = None
    spot: Spot | None = None  # of `code`, where its source is known
    characters: float = 0  # in its average text
    source_rates: dict[int | None, int] = field(default_factory=dict)  # the rows' true rates, by frames
    # Known only if the call returned:
    width: int = 0  # of its longest sequence
    padding: float = 0  # the share that its mask leaves out
    seconds: float = 0


@dataclass(frozen=True)
class Column:
    """This describes a column of flat sequences that came out all of one length."""

    name: str
    width: int
    item_bytes: int
    padding: float  # the share that lies in constant tails
    mask_covers_it: bool


@dataclass(frozen=True)
class Returned:
    """This describes what one call of the function handed back, before datasets stored it."""

    split: int
    rows: int  # that it was given
    lengths: dict[str, int]  # of each column, in a batched map
    widths: dict[str, int]  # the longest row of each column of flat lists
    floats: tuple[str, ...]  # the columns that hold them
    images: dict[str, str]  # column, and its images' mode
    buried_images: tuple[str, ...]  # columns that hold one inside a dict


@dataclass(frozen=True)
class Stored:
    """This describes what datasets made of some rows."""

    features: Any
    rows: int
    growth: dict[str, tuple[float, float]] = field(default_factory=dict)  # an image's bytes, before and after


@dataclass(frozen=True)
class Observations:
    """Observations are what the probes saw pass through the function. Only the rules need it."""

    calls: tuple[Seen, ...] = ()
    returned: tuple[Returned, ...] = ()
    stored: Stored | None = None
    columns: tuple[Column, ...] = ()
    rows: int = 0  # in the sample that gave `columns`
    seconds: float = 0  # spent in the function for them
    read: tuple[str, ...] | None = None  # columns that it looked at, where it was handed them all decoded
    boxed_output: tuple[str, float] | None = None  # a column returned as Python floats, and how many a row
    gather_seconds: float = 0  # a row, for reading through a shuffled index
    unstable: dict[str, str] = field(default_factory=dict)  # variable, and why datasets cannot hash it alike

    def of_kind(self, kind: str) -> list[Seen]:
        return [seen for seen in self.calls if seen.kind == kind]


@dataclass(frozen=True)
class Profile:
    """A profile is all that the probes showed of one call."""

    traits: Traits
    failure: RowFailure | None = None
    unmeasured: str | None = None  # why there are no measurements
    is_reused: bool = False  # datasets' own cache has the result
    has_few_rows: bool = False  # so few that probes would cost more than they could save
    whole_run: Measurement | None = None  # for a job so small that it ended before any probe

    # Whether a row's output depends on its batch.
    dependence: Dependence = Dependence.UNKNOWN
    dependent_columns: tuple[str, ...] = ()  # where the dependence showed, if it kept the rows
    checked_rows: int = 0  # those whose outputs were compared between batches
    telling_rows: tuple[tuple[int, int], ...] = ()  # split and row: the shortest, longest, empty and others

    # Memory.
    sizes: Sizes | None = None
    worst: tuple[Series, ...] = ()  # the batches that could set the peak
    cut_short: bool = False  # the probes ended before the costliest batch had grown much
    long_runs: tuple[Measurement, ...] = ()  # equal runs of many batches, for a function with state
    tensors: Series | None = (
        None  # all that a card would hold in `gpu_allocated`, from a trace on hollow tensors
    )
    devices: tuple[Device, ...] = ()  # those that the probes used, with the one that sets the batch first
    worker_overhead: float = 0  # a child's own cost: copied pages, or a whole interpreter

    # Time.
    plain: tuple[Measurement, ...] = ()  # equal samples of ordinary rows, one after another
    typical: Series | None = None  # a batch whose longest row is of the usual length
    lone: Measurement | None = None  # one ordinary row, which nothing can pad
    alike: Measurement | None = None  # for a model: rows of about the mean size, as sorting would batch them
    one_by_one: Measurement | None = None  # the figures of each row, in batches or writes of one
    long_sample: Measurement | None = None  # the figures of each row, where the others were too short to time
    fast_row_seconds: float | None = None  # of an ordinary row on the run's fast path, for a quick function
    start_seconds: float = 0  # for a child to start, and to read the function
    warm_up_seconds: float = 0
    crowding: float = 0  # the wait for a CPU in each second of work; the times above leave it out
    kernel_threads: int = 1
    thread_speedup: float | None = None  # of the kernel's thread setting, over one thread
    threaded: bool = True  # until a probe shows that it starts no threads

    # For the rules and the report.
    observed: Observations = field(default_factory=Observations)
    lines: tuple[Line, ...] = ()  # as measured, on `traced` rows
    traced: int = 0
    lines_alone: tuple[Line, ...] = ()  # on one row

    # What the profile itself cost.
    before_run: bool = False
    rows_called: int = 0
    # What the call has cost so far, with its first rows and the reading of its function.
    elapsed: float = 0
    peak: float = 0  # of the kernel and its children
    kernel_growth: float = 0  # which stays, such as imports
    seconds: float = 0

    @property
    def is_fatal(self) -> bool:
        return self.failure is not None and not self.failure.tolerated


def why_the_size_is_kept(dependence: Dependence) -> str:
    verb = "may depend" if dependence is Dependence.UNKNOWN else "depends"
    return f"A row's output {verb} on its batch, so memguard does not change the size for you."
