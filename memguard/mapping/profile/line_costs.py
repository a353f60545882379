"""Charge a probe's time and memory to the lines of the user's code that spend them.

Memory is the process's own, so native allocations count. It is read at most once a millisecond: a line that
allocates much takes longer than that, and quick lines in a loop share their growth by their time.
"""

from __future__ import annotations

import linecache
import mmap
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from memguard.core import clock
from memguard.core.libraries import is_library_file
from memguard.core.machine import memory
from memguard.core.process.cursor import INSIDE
from memguard.mapping.call.invoke import Function
from memguard.report.report import DECODING, LIBRARY_FUNCTION, WRITING, Line

_READING_SECONDS = 0.001
_PLACE_BYTES = 4096
_CALLS_THE_FUNCTION = Function.__call__.__code__
_LIBRARY_WORK = {f"datasets{os.sep}formatting": DECODING, f"datasets{os.sep}arrow_writer": WRITING}

Place = tuple[str, int]  # a file and a line; or the name of some work, and 0


def _line(place: Place, ram: float, seconds: float) -> Line:
    file, number = place
    if not number:
        return Line("", 0, file, round(ram), seconds)
    return Line(file, number, linecache.getline(file, number).strip(), round(ram), seconds)


def last_line(file: Path, ram: int) -> tuple[Line, ...]:
    """Returns the line that a tracer was on when its process ended."""
    place = file.read_bytes().partition(b"\0")[0].decode() if file.exists() else ""
    name, _, number = place.rpartition(":")
    return (_line((name, int(number)), ram, 0),) if name else ()


class LineTracer:
    """Follows the function under `sys.settrace`, and adds up the cost of each line."""

    def __init__(self, cursor: memoryview, file: Path) -> None:
        """`file` always names the present line, for when the probe does not survive it."""
        self._cursor = cursor
        with file.open("w+b") as opened:
            opened.truncate(_PLACE_BYTES)
            self._shared = mmap.mmap(opened.fileno(), _PLACE_BYTES)
        self._stack: list[Place] = []
        self._kinds: dict[CodeType, str | None] = {}
        self._seconds: dict[Place, float] = defaultdict(float)
        self._ram: dict[Place, int] = Counter()
        self._held: dict[Place, int] = Counter()  # by its earlier turns, in this call of the function
        self._since = self._read_at = 0.0
        self._resident = 0

    @contextmanager
    def tracing(self) -> Iterator[None]:
        self._resident = memory.resident(os.getpid())
        memory.reset_peak()
        usual, self._since = sys.gettrace(), clock.now()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(usual)

    def lines(self) -> tuple[Line, ...]:
        return tuple(_line(place, self._ram[place], seconds) for place, seconds in self._seconds.items())

    def _kind(self, code: CodeType) -> str | None:
        """Returns the name of the work that this code does.

        It is empty for the user's code, and None for a library's that counts for whoever called it.
        """
        if not is_library_file(code.co_filename) and not code.co_filename.startswith("<string>"):
            return ""
        if code is _CALLS_THE_FUNCTION:
            return LIBRARY_FUNCTION
        return next((work for part, work in _LIBRARY_WORK.items() if part in code.co_filename), None)

    def _on_call(self, frame: FrameType, _event: str, _value: Any) -> Any:
        if (code := frame.f_code) not in self._kinds:
            self._kinds[code] = self._kind(code)
        kind = self._kinds[code]
        if kind is None or (kind and self._stack and self._stack[-1] == (kind, 0)):
            return None
        if not kind and not self._stack and not self._cursor[INSIDE]:
            return None  # a transform, or some hook of the user's
        self._charge()
        if kind == LIBRARY_FUNCTION:
            self._held.clear()
        frame.f_trace_lines = not kind
        self._stack.append((kind, 0) if kind else (code.co_filename, frame.f_lineno))
        self._begin()
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _value: Any) -> Any:
        if event in ("line", "return"):
            self._charge()
            self._stack[-1:] = [(frame.f_code.co_filename, frame.f_lineno)] if event == "line" else []
            self._begin()
        return self._on_event

    def _charge(self) -> None:
        seconds = clock.now() - self._since
        place = self._stack[-1] if self._stack else None
        if place is not None:
            self._seconds[place] += seconds
        if time.perf_counter() - self._read_at > _READING_SECONDS:
            peak, now = memory.own_peak(), memory.resident(os.getpid())
            if place is not None:
                self._ram[place] = max(self._ram[place], self._held[place] + max(peak, now) - self._resident)
                self._held[place] = max(self._held[place] + now - self._resident, 0)
            memory.reset_peak()
            self._resident, self._read_at = now, time.perf_counter()

    def _begin(self) -> None:
        if self._stack:
            text = "{}:{}\0".format(*self._stack[-1]).encode()[-_PLACE_BYTES:]
            self._shared[: len(text)] = text
        self._since = clock.now()
