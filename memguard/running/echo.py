"""Rows that are called again print again. The user should read each line once."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

_MOST_REMEMBERED = 10_000  # writes; the cell shows far fewer


class EchoFilter:
    """Stands in for `sys.stdout`. After `rewind`, it drops each write that repeats the first try's."""

    def __init__(self, *, is_muted: bool) -> None:
        self._stream, self._is_muted = sys.stdout, is_muted
        self._written: deque[str] = deque()
        self._is_repeating = False

    def rewind(self) -> None:
        self._is_repeating = True

    def write(self, text: str) -> int:
        if self._is_muted:
            return len(text)
        if not self._is_repeating:
            if len(self._written) < _MOST_REMEMBERED:
                self._written.append(text)
        elif self._written and self._written.popleft() == text:
            return len(text)
        else:
            self._written.clear()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
