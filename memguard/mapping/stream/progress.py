"""Show the segments' runs as one, of unknown length."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace

from memguard.core.errors import DoesNotFit
from memguard.core.process.meter import Meter
from memguard.core.store.chunk import Chunk
from memguard.core.units import size_text
from memguard.report.progress import Listener, Progress, SplitProgress

_TICK_SECONDS = 0.1


class StreamProgress(Listener):
    """Adds each segment's progress to that of the segments before it."""

    def __init__(self, display: Listener, names: Iterable[str | None]) -> None:
        super().__init__()
        self._display = display
        self._splits = {name: SplitProgress(name, 0, is_open=True) for name in names}
        self._began = self._split_began = self._ticked_at = time.monotonic()
        self._current = next(iter(self._splits.values()))
        self._meter: Meter | None = None
        self._written = 0

    def begin(self, name: str | None, meter: Meter) -> None:
        self._current, self._meter, self._split_began = self._splits[name], meter, time.monotonic()
        self._current.done = self._current.resumed = self._current.total = 0

    def count(self, chunk: Chunk, resumed_rows: int) -> None:
        self._current.done = self._current.total = chunk.stop
        self._current.resumed = resumed_rows
        self._written += chunk.size

    def end(self) -> None:
        self._current.is_open = False
        self._show_without_workers()
        self._meter = None

    def while_reading(self) -> None:
        if self._meter is not None and time.monotonic() - self._ticked_at > _TICK_SECONDS:
            if self._meter.is_over():
                raise DoesNotFit(
                    f"Reading the stream has taken the kernel to {size_text(self._meter.used)}, of "
                    f"{size_text(self._meter.limit)}. A shuffle's buffer or a file's row groups may be too large."
                )
            self._show_without_workers()

    def _show_without_workers(self) -> None:
        if (meter := self._meter) is not None:
            self.progress(Progress([], 0, meter.baseline, meter.used, meter.peak, meter.limit))

    def progress(self, progress: Progress) -> None:
        self._ticked_at = now = time.monotonic()
        current = self._current
        current.seconds = now - self._split_began
        live = replace(current, done=current.done + progress.done, total=current.total + progress.total)
        splits = [live if split is current else replace(split) for split in self._splits.values()]
        self._display.progress(
            replace(
                progress, splits=splits, seconds=now - self._began, written=self._written + progress.written
            )
        )

    def notice(self, text: str) -> None:
        self._display.notice(text)

    def write(self, text: str) -> None:
        self._display.write(text)
