"""Keep a sealed child that traces one job, as often as it is asked to."""

from __future__ import annotations

import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from memguard.core.log import log
from memguard.core.process.child import start_method
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.core.process.workers import request
from memguard.core.units import GB, duration_text
from memguard.forecast.hollow.forked import read_trace
from memguard.forecast.hollow.trace import Stop, Trace
from memguard.models import hub
from memguard.models.job import Job, Variant
from memguard.models.packing import PackedJob, pack
from memguard.models.server import Server
from memguard.models.target import Target

_LEAST_RAM = 2 * GB  # which a trace may take, however small the limit that it is asked about


class Session:
    def __init__(self, job: Job, target: Target, in_background: tuple[PackedJob, int] | None = None) -> None:
        """A session `in_background` works at idle priority, on the job as it was packed, within that much RAM."""
        self.job, self.target, self._is_in_background = job, target, in_background is not None
        self._packed: PackedJob | None
        self._packed, self._room = in_background or (None, max(target.free_ram, _LEAST_RAM))
        self.cancelled = threading.Event()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._pool: Pool | None = None

    def keep_to_limit(self) -> None:
        """Lets a trace take only the RAM that is free under the target's limit."""
        self._room = self.target.free_ram

    def _open(self) -> tuple[Pool, Path]:
        if self._pool is None or self._scratch is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True)
            scratch = Path(self._scratch.name)
            # A fork of a process that has used CUDA can neither read its tensors nor run a backward pass.
            if self._packed is None and (self.target.has_gpu_here or start_method() != "fork"):
                self._packed = pack(self.job)
            server = Server(self._packed or self.job, self.target, scratch, self._is_in_background)
            setup = Setup(
                1,
                sealed=True,
                folders=(scratch,),
                may_import=True,
                only_libraries=True,
                fresh=self._packed is not None,
            )
            self._pool = Pool(server, setup, Meter(Meter(None).baseline + self._room), _log_output)
        return self._pool, Path(self._scratch.name)

    def trace(self, variant: Variant, seconds: float) -> Trace:
        if not hasattr(os, "fork"):
            return Trace(stop=Stop("cannot be traced on Windows, except under WSL"))
        pool, scratch = self._open()
        path, deadline, fetcher = scratch / "trace", time.monotonic() + seconds, hub.Fetcher(scratch)
        path.unlink(missing_ok=True)
        pool.submit(variant, request(Server.trace, variant, path))
        try:
            while True:
                with nullcontext() if self._is_in_background else _imports_draw_nothing():
                    fetcher.answer()
                    if replies := pool.ready():
                        break
                if time.monotonic() > deadline or self.cancelled.is_set():
                    return Trace(stop=Stop(f"was still running after {duration_text(seconds)}"))
        finally:
            if pool.busy:
                pool.reset()
        failure = replies[0].value
        trace = read_trace(path) or Trace(stop=Stop("gave no trace"))
        if isinstance(failure, Failure):
            # The seal ended it, and the file has what was seen when its models last came to rest.
            is_effect = failure.cause is Cause.NOT_PURE and trace.stop is not None and not trace.stop.spoils
            trace.stop = Stop(failure.detail, spoils=not is_effect)
        if trace.stop is not None and fetcher.problem:
            trace.stop = replace(trace.stop, reason=fetcher.problem)
        return trace

    def close(self) -> None:
        if self._pool is not None and self._scratch is not None:
            self._pool.close()
            self._scratch.cleanup()
        self._pool = self._scratch = None


@contextmanager
def _imports_draw_nothing() -> Iterator[None]:
    """The kernel finishes an import that the seal has stopped, and some, such as rich's, draw a random number."""
    modules, state = len(sys.modules), random.getstate()
    try:
        yield
    finally:
        if len(sys.modules) != modules:
            random.setstate(state)


def _log_output(text: str) -> None:
    if text:
        log.debug("the preflight printed: %s", text)
