"""Find who holds the memory, in RAM and on each GPU, in accounts that add up to what is in use."""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from memguard.core.machine import cuda, memory
from memguard.core.monitor import proc
from memguard.core.objects.footprints import RAM, Sizer, Usage, Use
from memguard.core.objects.variables import variables_in
from memguard.core.units import MB, size_text
from memguard.report import markup
from memguard.report.markup import AMBER, BLUE, GREY, Bar

_SECONDS = 1.2  # for sizing everything; what is not reached by then stays unexplained
_MOST_NAMED = 5
_NOTABLE_USE = 1 / 10  # of one holder's memory


class Scope(enum.Enum):
    VARIABLE = enum.auto()
    LOCAL = enum.auto()  # a variable of a function of the user's that was running
    CALL = enum.auto()  # what a library or a model was working on
    IPYTHON = enum.auto()  # what `%memguard free` releases


@dataclass(frozen=True)
class Holder:
    """A holder is what one name holds beyond the names before it. It has the value's id, and never the value."""

    name: str
    kind: str
    scope: Scope
    usage: Usage
    identity: int

    def label(self, place: str) -> str:
        uses = [use for use in Use if self.usage.at(place, use) > _NOTABLE_USE * self.usage.at(place)]
        parts = "" if uses == [Use.DATA] else ", ".join(use.value for use in uses)
        details = ": ".join(filter(None, [self.kind, parts]))
        return f"{self.name} ({details})" if details else self.name


def find_holders(
    namespace: Mapping[str, Any], own: Iterable[FrameType] = (), libraries: Iterable[FrameType] = ()
) -> list[Holder]:
    """Sizes the variables, then the frames of the user's functions and of libraries, and last what IPython keeps."""
    sizer = Sizer(_SECONDS)

    def holder(name: str, scope: Scope, value: object, kind: str | None = None) -> Holder:
        return Holder(
            name, type(value).__name__ if kind is None else kind, scope, sizer.add(value), id(value)
        )

    found = [holder(name, Scope.VARIABLE, value) for name, value in variables_in(namespace)]
    for frame in own:
        scope = Scope.CALL if frame.f_code.co_name == "forward" else Scope.LOCAL
        for name, value in variables_in(_locals_of(frame)):
            found.append(holder(f"{name} in {frame.f_code.co_name}", scope, value))
    inner = Usage()
    for frame in libraries:
        for value in _locals_of(frame).values():
            inner.update(sizer.add(value))
    found.append(Holder("the library calls that were running", "", Scope.CALL, inner, 0))
    outputs = namespace.get("_oh")
    for number, value in list(outputs.items()) if type(outputs) is dict else ():
        found.append(holder(f"IPython's Out[{number}]", Scope.IPYTHON, value))
    earlier = (getattr(sys, "last_value", None), getattr(sys, "last_traceback", None))
    found.append(holder("an earlier error's traceback", Scope.IPYTHON, earlier, ""))
    return found


def _locals_of(frame: FrameType) -> Mapping[str, Any]:
    return {} if frame.f_locals is frame.f_globals else frame.f_locals


@dataclass(frozen=True)
class Share:
    label: str
    size: int
    colour: str = GREY


@dataclass(frozen=True)
class Account:
    """An account splits what is in use in one place into shares, which add up to `used`."""

    title: str
    used: int
    limit: int
    shares: tuple[Share, ...]

    @property
    def heading(self) -> str:
        return f"{size_text(self.used)} in use of {size_text(self.limit)}"

    def text(self) -> str:
        rows = [f"  {size_text(share.size):>9}  {share.label}" for share in self.shares]
        return "\n".join([f"{self.title}: {self.heading}", *rows])

    def html(self) -> str:
        bars = [Bar(share.label, share.size, size_text(share.size), share.colour) for share in self.shares]
        return markup.shares(self.title, self.heading, bars, max(self.used, self.limit))


def ram_account(holders: Sequence[Holder], limit: int, peak: int = 0) -> Account:
    """`peak` is what was in use at the error, some of which Python has freed on its way out of the line."""
    now = memory.tree_use()
    own = reading.share if (reading := proc.exact(os.getpid())) else memory.resident(os.getpid())
    own = min(own, now)
    others = [Share("the kernel's child processes", now - own), _temporary(peak - now)]
    used = max(now, peak)
    shares = [*_shares(holders, RAM, own), *others]
    return Account("RAM", used, limit, _balanced(shares, used, "unexplained, with Python and its libraries"))


def gpu_account(holders: Sequence[Holder], use: cuda.CudaUse, peak: int = 0) -> Account:
    """`peak` is what torch had allocated at the error."""
    allocated = min(max(use.allocated, peak), use.reserved)
    shares = [
        *_shares(holders, f"cuda:{use.device}", use.allocated),
        _temporary(allocated - use.allocated),
        Share("torch's cache", use.reserved - allocated, AMBER),
        Share("other processes, and CUDA itself", use.outside),
    ]
    used = use.reserved + use.outside
    return Account(f"GPU {use.device} ({use.name})", used, use.total, _balanced(shares, used, "unexplained"))


def _temporary(size: int) -> Share:
    return Share("temporary values of the failed line", size, BLUE)


def _shares(holders: Sequence[Holder], place: str, most: int) -> list[Share]:
    """Large containers are sampled, so their sizes are scaled down if together they pass what is in use."""
    ranked = sorted(holders, key=lambda holder: -holder.usage.at(place))
    scale = min(most / max(sum(holder.usage.at(place) for holder in holders), 1), 1)
    shares = []
    for holder in ranked[:_MOST_NAMED]:
        colour = AMBER if holder.scope is Scope.IPYTHON else BLUE
        shares.append(Share(holder.label(place), int(scale * holder.usage.at(place)), colour))
    rest = sum(holder.usage.at(place) for holder in ranked[_MOST_NAMED:])
    return [*shares, Share("smaller holders", int(scale * rest), BLUE)]


def _balanced(shares: Sequence[Share], used: int, rest: str) -> tuple[Share, ...]:
    shown = [share for share in shares if share.size >= max(MB, used / 200)]
    left = used - sum(share.size for share in shown)
    return (*shown, Share(rest, left)) if left or not shown else tuple(shown)


def accounts_now(namespace: Mapping[str, Any], limit: int) -> list[Account]:
    holders = find_holders(namespace)
    return [ram_account(holders, limit), *(gpu_account(holders, use) for use in cuda.read_use())]
