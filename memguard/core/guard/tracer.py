"""Hear of each line that the running frames reach. It slows them, so it is on only while a stop is on its way."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from memguard.core.guard.frames import is_users, stack_of


class Tracer:
    """`listener(frame, event, argument)` may raise. New frames are followed if they are the user's own."""

    def __init__(self, listener: Callable[[FrameType, str, Any], None]) -> None:
        self._listener = listener
        self._usual: Any = None
        self._is_on = False
        self._renewal: weakref.ref[Any] | None = None

    def follow(self, frames: Iterable[FrameType]) -> None:
        if not self._is_on:
            self._is_on, self._usual = True, sys.gettrace()
        for frame in frames:
            frame.f_trace = functools.partial(self._on_event)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if self._is_on:
            self._is_on, self._renewal = False, None
            sys.settrace(self._usual)

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        return functools.partial(self._on_event) if is_users(frame) else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._is_on:
            return
        try:
            self._listener(frame, event, argument)
        except BaseException:
            # Python ends tracing after an error here, and then drops this frame's function. That is our cue.
            self._renewal = weakref.ref(frame.f_trace, self._renew)
            raise

    def _renew(self, _gone: object) -> None:
        if self._is_on:
            self.follow(stack_of(sys._getframe(1))[0])
