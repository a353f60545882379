"""Describe what a run on hollow tensors records: each allocation and free, in order, and what was going on."""

from __future__ import annotations

import enum
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

# An event is a block's number and its size, which is 0 for a free. These take the number's place in other events.
MARK, EMPTY_CACHE, RESET_PEAKS = -1, -2, -3

FORWARD, BACKWARD, OPTIMIZER = "the forward pass", "the backward pass", "the optimizer's step"
LOADING, EVALUATION, GENERATION, GATHERING = "loading", "evaluation", "generation", "gathering the results"


class Untraceable(BaseException):
    """This ends a trace that could only give a wrong figure. It is no Exception, so that no library swallows it."""

    def __init__(self, reason: str, *, spoils: bool = True) -> None:
        """`spoils` is False where what was seen before it still holds."""
        super().__init__(reason)
        self.spoils = spoils


class Kind(enum.IntEnum):
    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3
    LOGITS = 4
    OTHER = 5  # cuBLAS's workspaces, and what the kernel's other tensors hold


GROW_WITH_THE_BATCH = (Kind.ACTIVATIONS, Kind.LOGITS)


class Log:
    """A log holds the events of one device."""

    def __init__(self) -> None:
        self.numbers = array("q")
        self.kinds = bytearray()  # of each block
        self.live: dict[int, int] = {}
        self.held = 0
        self.squares: set[int] = set()  # blocks whose last two axes are as long as the input
        self.kept: set[int] = set()  # blocks that stand for what a loop gathers, however it is batched
        self.joined: set[int] = set()  # blocks that a concatenation made outside any model
        # The blocks of a loop's untraced turns, by the traced block that they are freed with.
        self.followers: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return len(self.numbers) // 2

    def events(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        numbers = iter(self.numbers[2 * start : None if stop is None else 2 * stop])
        return zip(numbers, numbers)

    def add(self, event: int, value: int = 0) -> None:
        self.numbers.extend((event, value))

    def allocate(self, size: int, kind: int = Kind.ACTIVATIONS) -> int:
        block = len(self.kinds)
        self.kinds.append(kind)
        self.live[block] = size
        self.held += size
        self.numbers.extend((block, size))
        return block

    def release(self, block: int) -> None:
        """Frees one block, and leaves its followers."""
        if size := self.live.pop(block, 0):
            self.held -= size
            self.numbers.extend((block, 0))

    def free(self, block: int) -> None:
        self.release(block)
        for follower in self.followers.pop(block, ()):
            self.free(follower)

    def borrow(self, *sizes: int, kind: int = Kind.ACTIVATIONS) -> None:
        """Records temporaries that live only for a moment."""
        for block in [self.allocate(size, kind) for size in sizes if size > 0]:
            self.release(block)

    def is_of_the_input(self, block: int) -> bool:
        return self.kinds[block] in GROW_WITH_THE_BATCH

    def grows_with_the_batch(self, block: int) -> bool:
        return self.is_of_the_input(block) and block not in self.kept

    def rescaled(self, rows: int, new_rows: int) -> list[tuple[int, int]]:
        """Returns the events, as if each batch had `new_rows`. It is a guess that holds best near `rows`."""
        events = []
        for block, size in self.events():
            grows = block >= 0 and self.grows_with_the_batch(block)
            events.append((block, math.ceil(size * new_rows / rows) if grows else size))
        return events

    def counted(self, block: int) -> int:
        return self.live.get(block, 0) + sum(map(self.counted, self.followers.get(block, ())))


@dataclass(frozen=True)
class Mark:
    phase: str
    step: int = 0  # a forward pass shares its number with the backward pass and the update that follow it
    shape: tuple[int, ...] = ()  # of the model's input


@dataclass(frozen=True)
class Stop:
    """A stop says why a trace ended before the code did."""

    reason: str  # reads on from "it": "writes to model.pt"
    line: int = 0
    spoils: bool = True  # whether a model was at work, so that what was seen is no forecast of anything
    is_nested: bool = False  # whether it came inside a function that the line calls


@dataclass
class Facts:
    """These are what the report and the fixes need to know about the job."""

    has_run_a_model: bool = False
    trains: bool = False
    graph_line: int = 0  # where a model first ran with gradients on
    has_loader: bool = False
    batch_size: int | None = None
    most_rows: int | None = None  # that a batch could have
    length: int | None = None  # of the longest batch, in tokens
    new_tokens: int = 0
    holds_scores: bool = False  # whether its attention makes the whole matrix of scores
    longest_allowed: int | None = None
    padding: float | None = None  # the share of the input that its mask hides
    can_trim: bool = False  # whether cutting off the padding would leave the loss as it is
    checkpointing: str = ""  # what the model calls it, if it has it and it is off
    is_float32: bool = False
    is_quantized: bool = False
    has_adapters: bool = False
    depends_on_architecture: bool = False  # whether an older or a newer card would take another path
    loaded_bytes: int = 0  # of weights that were read into RAM
    # Of a Trainer.
    has_trainer: bool = False
    accumulation: int = 1
    is_accumulation_neutral: bool = False
    is_mixed_precision: bool = False
    eval_batch_size: int | None = None
    gathers_logits: bool = False


@dataclass
class Trace:
    gpu: Log = field(default_factory=Log)
    host: Log = field(default_factory=Log)
    marks: list[Mark] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)
    notes: dict[str, float] = field(default_factory=dict)  # each with the share by which it widens the range
    real_ram: int = 0  # what the process really took, for imports, data and small tensors
    real_ram_peak: int = 0
    stop: Stop | None = None
