"""The kernel speaks one protocol to whatever does its work: children, the kernel itself, or Ray."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

from memguard.core.process.failure import Failure

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Request(Generic[Result]):
    """A request is a method of the server's class, which crosses to another process by its name."""

    method: Callable[..., Result]
    arguments: tuple[Any, ...]

    def answer(self, server: object) -> Result:
        return getattr(server, self.method.__name__)(*self.arguments)  # a subclass may have its own


def request(
    method: Callable[Concatenate[Any, Arguments], Result],
    *arguments: Arguments.args,
    **named: Arguments.kwargs,
) -> Request[Result]:
    assert not named
    return Request(method, arguments)


@dataclass(frozen=True)
class Reply(Generic[Result]):
    ticket: Any
    value: Result | Failure
    seconds: float
    peak: int = 0  # the worker's highest growth during the request
    kept: int = 0  # its growth afterwards
    worker: Any = None  # a Child, or a Ray actor


class LongCall(NamedTuple):
    seconds: float
    start: int
    stop: int


class Workers(Protocol):
    """Every submitted request gets one reply, whatever becomes of its worker."""

    patience: float | None  # how long a worker may idle

    @property
    def busy(self) -> int: ...

    @property
    def size(self) -> int: ...

    def rows_in_flight(self) -> int: ...

    def longest_call(self) -> LongCall | None: ...

    def submit(self, ticket: object, request: Request[Any], unlike: Any = None) -> None:
        """Prefer another worker than `unlike`, if one is idle."""

    def call(self, request: Request[Result]) -> Reply[Result]: ...

    def wait(self) -> list[Reply[Any]]: ...

    def halt(self, seconds: float) -> list[Reply[Any]]:
        """Have the busy workers hand back the rows that they have finished, and wait that long for them."""

    def retire(self, worker: Any) -> None: ...

    def retire_idle(self, keep: int = 0) -> None: ...

    def close(self) -> None: ...
