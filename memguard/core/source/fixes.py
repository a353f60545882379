"""Describe a fix as edits to the user's own code, with the way in which it may change the output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

GUARDED_CODE = ContextVar("guarded_code", default="your cell")  # a line magic sees only its own statement


class Spot(NamedTuple):
    """A spot is where a piece of code is, as `ast` counts."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int


NOWHERE = Spot("", 0, 0, 0, 0)  # for a call whose text is given apart


class Wrap(NamedTuple):
    """A wrap is code to put on each side of an expression."""

    before: str = ""
    after: str = ""

    def around(self, code: str) -> str:
        return f"{self.before}{code}{self.after}"


@dataclass(frozen=True)
class CallEdit:
    """Changes to the text of one call. Those of several fixes are merged."""

    spot: Spot
    keywords: Mapping[str, str | None] = field(default_factory=dict)  # None takes one out
    defaults: Mapping[str, str] = field(default_factory=dict)  # only where nothing else sets them
    first: tuple[Wrap, ...] = ()  # around its input, from the inside out
    new_first: str | None = None  # in place of its input
    owner: tuple[Wrap, ...] = ()  # around the object whose method it is
    whole: tuple[Wrap, ...] = ()
    instead: tuple[str, Wrap | str] | None = None  # another method, with its arguments or a wrap of the input
    parameters: tuple[str, ...] = ()  # the names of its positional arguments
    as_method: tuple[str, Wrap] | None = None  # makes `f(data, ...)` that method of the wrapped `data`


@dataclass(frozen=True)
class Swap:
    """A swap is other text for one expression or statement. With none, the statement goes."""

    spot: Spot
    text: str


@dataclass(frozen=True)
class Correction:
    """A correction is what a preprocessor should have been given, worked out apart from the edit to be proven."""

    spot: Spot
    keywords: Mapping[str, Any] = field(default_factory=dict)
    clip: Callable[[Any, int | None], Any] | None = None  # of one clip, and of its true rate
    is_batch: bool = False


@dataclass(frozen=True)
class Difference:
    """This says how the output may differ from that of the call as written. By default it may not."""

    padding: bool = False
    alone: bool = False  # each row comes out as it would in a batch of its own
    float_width: bool = False
    types: bool = False
    corrections: tuple[Correction, ...] = ()
    columns: tuple[str, ...] = ()  # whose values change outright
    values: bool = False  # all of them may, so only the count of rows is compared
    rows: bool = False  # even that may change
    same_data: bool = False  # the comparison is with the old call on the fix's own rows
    mends: bool = False  # the call as written may give no output at all


@dataclass(frozen=True)
class Fix:
    """A fix is one way to cure a finding, as edits and never as text, so that several can be joined and run."""

    why: str  # a sentence, which also states any difference
    difference: Difference = Difference()
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of the map
    written: Mapping[str, str] = field(default_factory=dict)  # code for those whose repr will not do
    function: Wrap | None = None
    data: Wrap | None = None
    result: Wrap | None = None
    instead: tuple[str, Wrap | str] | None = None
    edits: tuple[CallEdit | Swap, ...] = ()  # anywhere but in the map's own arguments
    helpers: tuple[str, ...] = ()  # imports and definitions
    settings: tuple[str, ...] = ()  # statements that go just before the map
    apart: bool = False  # it drops or reorders rows, or needs care later, so it is no part of the rewrite
    unprovable: str = ""  # why it is never run

    @property
    def names_columns(self) -> bool:
        """Tell whether it may be wrong for another dataset, since it names columns of this one."""
        return bool(
            self.data or self.instead or {"features", "remove_columns", "input_columns"} & set(self.arguments)
        )

    @property
    def only_sets_arguments(self) -> bool:
        return not (self.function or self.data or self.result or self.instead or self.edits or self.settings)


@dataclass(frozen=True)
class Advice:
    """Advice is a rule's answer, which becomes a `Finding`."""

    message: str
    words: str  # what to do, for when there is no code to show
    cost: float  # for ordering: the share of the free RAM, or of the time, that it wastes
    fixes: tuple[Fix, ...] = ()  # the best first; proof takes the first that holds


@dataclass(frozen=True)
class Rewrite:
    """A rewrite is a cell to paste, with every fix that was proven."""

    cell: str
    diff: str
    proof: str  # what was checked, and the gain
    rules: tuple[str, ...]  # whose fixes it holds
    replaces: str = field(default_factory=GUARDED_CODE.get)

    @property
    def title(self) -> str:
        return f"To paste in place of {self.replaces}"
