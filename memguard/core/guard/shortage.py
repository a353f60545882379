"""Record what was seen when memory ran short, and put it into words."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from memguard.core.guard.frames import Place
from memguard.core.guard.unfinished import Unfinished
from memguard.core.objects.variables import largest_variables
from memguard.core.units import MB, size_text

_NEARLY_ALL = 0.75
IF_ONLY_RESERVED = (
    "If it only reserves that memory and never fills it, give a higher --memory-limit or use %memguard off."
)
_NOTABLE = 20 * MB  # of growth; with less, the cause is what the kernel held before
_LONGEST_COMMAND = 80


class Stop(MemoryError):
    """This is raised in the guarded code. Where it ends that code, an error with the full account replaces it."""


class RetryStop(Stop, RuntimeError):
    """This is the stop for accelerate's batch size search.

    accelerate tries a smaller batch only after a RuntimeError that says " out of memory.".
    """


@dataclass
class Shortage:
    """The figures are those of the moment at which memory ran short."""

    subject: str  # "cell", "script" or "call"
    used: int
    baseline: int
    limit: int
    places: list[Place]
    is_refusal: bool = False
    asked: int = 0  # where a refusal says so
    was_growing: bool = False
    child: str = ""  # a process that was ended, and what it held
    others: str = ""
    unfinished: Unfinished = field(default_factory=Unfinished)
    went_on_to: int | None = None  # the line before which it was stopped, if that came later; 0 for the end
    was_swallowed: bool = False
    has_cancelled_tasks: bool = False
    has_known_cause: bool = False  # a rule has named it, with its own next step

    def cause(self) -> str:
        left, grown = max(self.limit - self.used, 0), self.used - self.baseline
        limit = f"a limit of {size_text(self.limit)}"
        if self.child:
            return f"{self.child}, which brought the kernel and its children to {size_text(self.used)} under {limit}."
        if self.asked > left:
            return f"This line asked for {size_text(self.asked)} at once, when {size_text(left)} was free under {limit}."
        if self.asked > max(grown, _NOTABLE):
            if self.asked < _NEARLY_ALL * left:  # the rest was unfilled, or went when the call failed
                return (
                    f"This line asked for {size_text(self.asked)} at once, which with what it had already "
                    f"reserved would have passed {limit}."
                )
            return (
                f"This line asked for {size_text(self.asked)} at once, which is nearly all of the "
                f"{size_text(left)} that was free under {limit}."
            )
        room = f"with {size_text(left)} left under {limit}"
        if self.used > self.limit:
            room = f"{size_text(self.used - self.limit)} past {limit}"
        if grown < _NOTABLE and self.is_refusal and self.used < self.limit:
            return (
                f"This line asked for more than it could get, when {size_text(left)} was free under {limit}."
            )
        if grown < _NOTABLE:
            return f"The kernel held {size_text(self.used)}, {room}."
        taken = f"The {self.subject} had taken {size_text(grown)}"
        if self.is_refusal and not self.asked:
            return f"{taken}, {room}, and asked for more than it could get."
        if self.was_growing or self.is_refusal:
            return f"{taken} and was still growing, {room}."
        return f"{taken}, {room}."

    def text(self, used_now: int, explanation: str) -> str:
        what = f"ended that process and stopped the {self.subject}" if self.child else "stopped it"
        if self.went_on_to:
            what = f"{what} before line {self.went_on_to}"
        elif self.went_on_to is not None:
            what = "ended that process" if self.child else f"could not stop the {self.subject} before its end"
        free = size_text(self.limit - used_now) if used_now < self.limit else "nothing"
        lines = [f"{self.cause()} memguard {what}, and {free} is free now."]
        if self.was_swallowed:
            lines.append(
                "A handler that would have gone on was not run. Only one that names MemoryError may do that."
            )
        if self.has_cancelled_tasks:
            lines.append("Its threads went on taking memory, so their queued tasks were cancelled.")
        lines += self.unfinished.sentences()
        if self.others:
            lines.append(self.others)
        if explanation:
            lines.append(explanation)
        may_be_large = self.asked > _NOTABLE or not (self.asked or self.was_growing)
        if self.is_refusal and may_be_large and not self.has_known_cause:
            lines.append(IF_ONLY_RESERVED)
        return "\n".join(lines)


# Reads the errors' frames and frees them. It returns the cause, for the end of the stop's message.
Explain = Callable[[Shortage, Sequence[BaseException]], str]


def child_text(pid: int, command: list[str], size: int) -> str:
    if not command:
        return f"Worker process {pid} had taken {size_text(size)}"
    words = " ".join([os.path.basename(command[0]), *command[1:]])
    if len(words) > _LONGEST_COMMAND:
        words = f"{words[:_LONGEST_COMMAND]}..."
    return f"Process {pid} ({words}) had taken {size_text(size)}"


def largest_text(namespace: Mapping[str, Any], frames: Iterable[FrameType] = ()) -> str:
    local = {
        f"{name} in {frame.f_code.co_name}": value
        for frame in frames
        if frame.f_locals is not frame.f_globals
        for name, value in frame.f_locals.items()
    }
    found = largest_variables({**namespace, **local})
    return ", ".join(f"{name} ({kind}, {size_text(size)})" for name, kind, size in found)
