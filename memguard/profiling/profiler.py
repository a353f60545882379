"""Decide where a function can be probed, if at all, and probe it there."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from memguard.call import MapCall
from memguard.calling.host import capture_function
from memguard.calling.plain import Caller
from memguard.errors import MemGuardError, disk_full_error
from memguard.machine import Machine, cuda
from memguard.options import Options
from memguard.profiling.observer import read_seen
from memguard.profiling.probe_client import Abort, Prober
from memguard.profiling.probe_server import SEEN_FILE, Inspection, Probe
from memguard.profiling.steps import Steps
from memguard.records.events import Listener
from memguard.records.failure import Cause, Failure
from memguard.records.policy import policy_for
from memguard.records.profile import Profile, unprotected
from memguard.records.traits import Reason, Traits, Why
from memguard.sandbox import native
from memguard.sandbox.inline import Inline
from memguard.sandbox.pool import Pool
from memguard.sandbox.serve import Setup
from memguard.sandbox.watchdog import Watchdog
from memguard.sandbox.workers import request
from memguard.usercode.state import StateTracker


def profile_call(
    call: MapCall,
    options: Options,
    machine: Machine,
    watchdog: Watchdog,
    display: Listener,
    refuse: Callable[[Traits], None],
    *,
    thorough: bool,
) -> Profile:
    """With `thorough` off, a short job gets a short profile. `refuse` may forbid probes in the kernel."""
    if not call.rows:
        return Profile(Traits(), unmeasured="no row reaches the function")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True) as folder:
        profiler = _Profiler(call, options, machine, watchdog, display, Path(folder), thorough)
        if reason := profiler.in_child():
            refuse(Traits().with_reason(reason))
            profiler.in_kernel(reason)
        observed = replace(profiler.found.observed, calls=read_seen(Path(folder, SEEN_FILE)))
    return replace(profiler.found, observed=observed, seconds=time.monotonic() - began)


class _Profiler:
    def __init__(
        self,
        call: MapCall,
        options: Options,
        machine: Machine,
        watchdog: Watchdog,
        display: Listener,
        folder: Path,
        thorough: bool,
    ) -> None:
        self._call, self._options, self._machine = call, options, machine
        self._watchdog, self._display, self._folder = watchdog, display, folder
        self._thorough = thorough
        self.found = Profile(Traits(), kernel_threads=native.current_threads())

    def _note(self, **figures: Any) -> None:
        self.found = replace(self.found, **figures)

    def _note_traits(self, **traits: Any) -> None:
        self._note(traits=replace(self.found.traits, **traits))

    def in_child(self) -> Reason | None:
        """Returns why the function needs the kernel, if it does."""
        probe = Probe(self._call, self._folder, self._options.skip_errors, in_kernel=False)
        with closing(Pool(probe, Setup(1, guarded=True), self._watchdog, lambda _: None)) as pool:
            prober = Prober(self._call, pool, self._options.skip_errors)
            try:
                inspection = self._inspect(prober)
                if inspection.on_gpu:
                    return Reason(Why.CUDA)
                if not self._stays_unprobed():
                    self._probe(prober)
            except Abort as abort:
                if abort.failure.cause is Cause.NEEDS_KERNEL:
                    return abort.failure.reason
                self._aborted(abort.failure)
            finally:
                self._note(failure=prober.failure, rows_called=prober.rows_called)
        return None

    def in_kernel(self, reason: Reason) -> None:
        self.found = Profile(Traits().with_reason(reason), rows_called=self.found.rows_called)
        probe = Probe(self._call, self._folder, self._options.skip_errors, in_kernel=True)
        prober = Prober(
            self._call,
            Inline(probe, self._watchdog, lambda _: None, Caller.is_async(self._call)),
            self._options.skip_errors,
        )
        inspection = self._inspect(prober)
        # Only a GPU is worth unprotected probes, and only where they can be undone.
        self._note_traits(probed=self._options.probe and reason.why is Why.CUDA and not inspection.iterators)
        if self._stays_unprobed():
            return
        self._display.notice(unprotected(reason))
        with self._undone(), open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            try:
                self._probe(prober)
            except Abort as abort:
                self._aborted(abort.failure)
            finally:
                self._note(failure=prober.failure, rows_called=self.found.rows_called + prober.rows_called)
                cuda.release()

    @contextmanager
    def _undone(self) -> Iterator[None]:
        before = capture_function(self._call, read_gpu=True)
        tracker = StateTracker(before.variables)
        snapshot = tracker.snapshot()
        try:
            yield
        finally:
            if capture_function(self._call, read_gpu=True).changed_since(before.digests):
                tracker.restore(snapshot)
        if stuck := capture_function(self._call, read_gpu=True).changed_since(before.digests):
            raise MemGuardError(
                f"Probing changed {before.variables[stuck[0]].name}, and that could not be undone. "
                "Make it afresh, and use probe=False (--no-probe)."
            )

    def _inspect(self, prober: Prober) -> Inspection:
        self._display.stage("Reading the function")
        found = prober.ask(request(Probe.inspect), timeout=None)
        if isinstance(found, Failure):
            found = Inspection("", ("the function",), (), (), {}, 0, False, False)
        self._note_traits(
            key=found.key,
            opaque=found.opaque,
            handles=found.handles,
            iterators=found.iterators,
            probed=self._options.probe,
            captured=found.sizes,
            weights=found.weights,
            trains=found.trains,
        )
        return found

    def _stays_unprobed(self) -> bool:
        policy = policy_for(self.found.traits)
        if policy.once:
            unmeasured = f"the function {policy.why_once}"
            self.found = Profile(self.found.traits, sizes=self.found.sizes, unmeasured=unmeasured)
        return policy.once

    def _aborted(self, failure: Failure) -> None:
        if failure.cause is Cause.DISK_FULL:
            raise disk_full_error()
        if failure.cause is Cause.OUTSIDE:
            self._note_traits(outside=failure.reason)
            self._stays_unprobed()
        else:
            self._note(worst=(), unmeasured=f"in a probe, the function {failure.detail}")

    def _probe(self, prober: Prober) -> None:
        steps = Steps(prober, self.found, self._options, self._machine, self._watchdog, self._thorough)
        try:
            steps.run(self._display.stage)
        finally:
            self.found = steps.found
