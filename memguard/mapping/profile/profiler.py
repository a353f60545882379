"""Decide where a function can be probed, if at all, and probe it there."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from memguard.core import clock
from memguard.core.errors import disk_full_error
from memguard.core.machine import Machine, memory
from memguard.core.options import Options
from memguard.core.process import native, transcript
from memguard.core.process.child import start_method
from memguard.core.process.failure import Cause
from memguard.core.process.inline import Inline
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.serve import Setup
from memguard.core.units import MB
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.call.plain import in_the_kernel
from memguard.mapping.function.changes import Undo
from memguard.mapping.function.inspection import keep_key
from memguard.mapping.function.policy import Terms, Traits, why_not_probed
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.profile.observer import with_records
from memguard.mapping.profile.probe_client import Abort, Prober
from memguard.mapping.profile.probe_server import SEEN_FILE, Probe
from memguard.mapping.profile.session import Effort, Session
from memguard.mapping.profile.steps import Steps, fatal_line
from memguard.report.progress import Listener

_INTERPRETER = 400 * MB  # with datasets and torch imported; never more than the kernel itself holds
_LOADING_SECONDS = 600.0  # for a first call that fetches a large model, or compiles one
_DOUBTED_SECONDS = 5.0  # an unlisted library may wait for ever in a fork, and the run needs no forecast
_SENT_COPIES = 3  # of what is pickled: one in the kernel, and two in the process that loads it


@dataclass
class Profiler:
    """Profiles one call: in a sealed child, or in the kernel for a model on a GPU."""

    call: MapCall
    options: Options
    terms: Terms
    machine: Machine
    meter: Meter
    display: Listener
    effort: Effort
    guard: Callable[[], AbstractContextManager[None]] = nullcontext  # holds the kernel itself to the limit
    time_limit: float | None = None  # for a call that has been profiled before

    def profile(self, traits: Traits) -> Profile:
        if not self.call.rows:
            return Profile(traits, unmeasured="no row reaches the function")
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True) as folder:
            found = self._attempt(traits, Path(folder))
            if found.traits.uses_cuda and not traits.uses_cuda:  # it starts CUDA, which only the kernel may
                found = self._attempt(found.traits, Path(folder))
            observed = with_records(found.observed, Path(folder, SEEN_FILE))
        return replace(
            found,
            observed=observed,
            before_run=self.effort is Effort.BEFORE_RUN,
            seconds=time.monotonic() - began,
            elapsed=clock.now() - self.meter.began,
            peak=max(self.meter.peak - self.meter.baseline, 0),
            kernel_growth=max(memory.resident(os.getpid()) - self.meter.own_baseline, 0),
        )

    @property
    def _is_asked_for(self) -> bool:
        """Returns whether the user asked to profile this very call."""
        return self.effort is Effort.PROFILE and self.time_limit is None

    def _attempt(self, traits: Traits, folder: Path) -> Profile:
        is_fresh = self.terms.only_kernel or start_method() != "fork"
        if is_fresh and not traits.uses_cuda and not self._has_room_for_interpreter(traits):
            traits = traits.with_reason(Reason(Why.NO_ROOM))
        if why := why_not_probed(traits, self.terms, is_asked_for=self._is_asked_for):
            return Profile(traits, unmeasured=f"the function {why}")
        probe = Probe(self.call, traits, self.terms, folder, self.options.skip_errors)
        if traits.uses_cuda:
            return self._in_the_kernel(probe, traits, folder)
        setup = Setup(1, sealed=True, folders=(folder,), may_import=not traits.doubts, fresh=is_fresh)
        setup = replace(setup, shared_imports=traits.shared_imports)
        with closing(Pool(probe, setup, self.meter, lambda _: None)) as pool:
            return self._unless_ours(self._probe(pool, traits, folder))

    def _in_the_kernel(self, probe: Probe, traits: Traits, folder: Path) -> Profile:
        """Probes in the kernel.

        CUDA cannot cross a fork, so these probes run between a snapshot of the variables and its restoring.
        """
        undo = Undo(self.call)
        kept: tuple[str, ...] = ()
        try:
            inline = in_the_kernel(probe, self.meter, frees_gpu=True)
            with closing(inline), self.guard(), transcript.muted():
                found = self._probe(inline, traits, folder)
            # All or nothing: one first call may set a flag and change a model, and must do both again, or neither.
            kept = found.traits.set_up if found.worst and not (found.traits.state or found.failure) else ()
        finally:
            undo.restore(kept)
        if kept and self.effort is Effort.BEFORE_RUN:
            keep_key(self.call, self.options, traits.key)
        return found if kept else replace(found, traits=replace(found.traits, set_up=()))

    def _unless_ours(self, found: Profile) -> Profile:
        """Drops a failure that may be the seal's doing: a library that is not listed may fail for that alone."""
        failed = found.failure
        if failed is None or failed.tolerated or failed.failure.cause.is_shortage or not found.traits.doubts:
            return found
        return replace(
            found, failure=None, worst=(), unmeasured=f"in a probe, the function {failed.failure.detail}"
        )

    def _has_room_for_interpreter(self, traits: Traits) -> bool:
        sent = sum(traits.captured.values()) + sum(split.bytes_in_ram for split in self.call.splits)
        return min(_INTERPRETER, self.machine.kernel_ram) + _SENT_COPIES * sent < self.meter.headroom

    def _probe(self, pool: Pool | Inline, traits: Traits, folder: Path) -> Profile:
        prober = Prober(self.call, pool, self.options.skip_errors, self.terms)
        if traits.on_gpu:
            prober.first_call_seconds = _LOADING_SECONDS
        elif traits.doubts and not self._is_asked_for:
            prober.longest_call = _DOUBTED_SECONDS
        found = Profile(traits, kernel_threads=native.current_threads())
        steps = Steps(
            Session(prober, found, self.options, self.machine, self.meter, self.effort, self.time_limit)
        )
        try:
            steps.run(self.display.stage)
            found = steps.found
        except Abort as abort:
            failure, found = abort.failure, steps.found
            if failure.cause is Cause.DISK_FULL:
                raise disk_full_error() from None
            hangs = failure.cause is Cause.STALL and isinstance(pool, Pool)
            reason = Reason(Why.HANGS) if hangs else failure.reason
            if reason:
                found = Profile(found.traits.with_reason(reason), unmeasured=f"the function {reason}")
                prober.failure = None
            else:
                found = replace(found, worst=(), unmeasured=f"in a probe, the function {failure.detail}")
                found = replace(found, lines=fatal_line(prober, folder, self.meter.headroom), traced=1)
        return replace(
            found, failure=prober.failure, rows_called=prober.rows_called, crowding=prober.crowding
        )
