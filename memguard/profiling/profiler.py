"""Decide where a function can be probed, if at all, and probe it there."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

from memguard.call import MapCall
from memguard.calling.host import capture_function
from memguard.calling.inspection import note_set_up
from memguard.calling.plain import Caller
from memguard.errors import MemGuardError, disk_full_error
from memguard.log import log
from memguard.machine import Machine, cuda
from memguard.options import Options
from memguard.profiling.bench import Bench
from memguard.profiling.observer import with_records
from memguard.profiling.probe_client import Abort, Prober
from memguard.profiling.probe_server import SEEN_FILE, Probe
from memguard.profiling.steps import Steps
from memguard.profiling.tracing import fatal_line
from memguard.records.effort import Effort
from memguard.records.events import Listener
from memguard.records.failure import Cause
from memguard.records.policy import Terms, policy_for
from memguard.records.profile import Profile, unprotected
from memguard.records.traits import Reason, Traits, Why
from memguard.sandbox import native
from memguard.sandbox.inline import Inline
from memguard.sandbox.pool import Pool
from memguard.sandbox.serve import Setup
from memguard.sandbox.watchdog import Watchdog
from memguard.units import MB
from memguard.usercode.captured import Look
from memguard.usercode.state import StateTracker

_INTERPRETER = 400 * MB  # with datasets and torch imported; never more than the kernel itself holds
_LOADING_SECONDS = 600.0  # for a first call that fetches a large model, or compiles one
_SENT_COPIES = 3  # of what is pickled: one in the kernel, and two in the process that loads it


@dataclass
class Profiler:
    call: MapCall
    options: Options
    terms: Terms
    machine: Machine
    watchdog: Watchdog
    display: Listener
    effort: Effort
    meanwhile: Callable[[], None]  # called every few milliseconds

    def profile(self, traits: Traits) -> Profile:
        """Each attempt that has to be given up adds to the traits, and so the next is made elsewhere."""
        if not self.call.rows:
            return Profile(traits, unmeasured="no row reaches the function")
        began, rows_called = time.monotonic(), 0
        with tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True) as folder:
            while True:
                found = self._attempt(traits, Path(folder))
                rows_called += found.rows_called
                if found.worst or found.unmeasured:
                    break
                log.debug("probing again, for %s", found.traits)
                traits = found.traits
            observed = with_records(found.observed, Path(folder, SEEN_FILE))
        return replace(
            found,
            observed=observed,
            rows_called=rows_called,
            before_run=self.effort is not Effort.THOROUGH,
            seconds=time.monotonic() - began,
        )

    def _attempt(self, traits: Traits, folder: Path) -> Profile:
        policy = policy_for(traits, self.terms)
        if (
            not traits.uses_cuda
            and policy.fresh
            and not policy.once
            and not self._has_room_for_interpreter(traits)
        ):
            traits = traits.with_reason(Reason(Why.NO_ROOM))
        if traits.starts_cuda and policy_for(traits, self.terms).in_kernel:
            traits = traits.with_reason(Reason(Why.CUDA))
        if traits.uses_cuda:
            # Only a GPU is worth unprotected probes: where they can be undone, and the kernel is allowed.
            can_undo = not (traits.iterators or traits.trains)
            possible = can_undo and not (self.terms.named_workers and policy.in_kernel)
        else:
            possible = traits.homebound is None
        traits = replace(traits, probed=traits.probed and possible)
        if (why := policy_for(traits, self.terms).why_once) is not None:
            return Profile(traits, unmeasured=f"the function {why}")
        probe = Probe(self.call, traits, self.terms, folder, self.options.skip_errors)
        if not traits.uses_cuda:
            setup = Setup(1, guarded=True, fresh=policy.fresh)
            with closing(Pool(probe, setup, self.watchdog, lambda _: None)) as pool:
                pool.meanwhile = self.meanwhile
                return self._unless_ours(self._probe(pool, traits, folder))
        self.display.notice(unprotected(Reason(Why.CUDA)))
        kept: list[str] = []
        with self._undone(kept), open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            inline = Inline(probe, self.watchdog, lambda _: None, Caller.is_async(self.call), frees_gpu=True)
            with closing(inline):
                found = self._probe(inline, traits, folder)
            # All or nothing: one first call may set a flag and change a model, and must do both again, or neither.
            kept += found.traits.set_up if found.worst and not (found.traits.state or found.failure) else ()
        if kept and self.effort in (Effort.BEFORE_RUN, Effort.BEFORE_RESUME):
            note_set_up(self.call, self.options, traits.key)
        return found if kept else replace(found, traits=replace(found.traits, set_up=()))

    def _unless_ours(self, found: Profile) -> Profile:
        """A fresh interpreter lacks what the notebook set inside libraries. The kernel's own rows will tell."""
        raised = found.is_fatal and found.failure and found.failure.failure.cause is Cause.EXCEPTION
        if raised and self.terms.only_kernel and self.effort is not Effort.THOROUGH:
            return Profile(found.traits, unmeasured="the function raised an error in a fresh interpreter")
        return found

    def _has_room_for_interpreter(self, traits: Traits) -> bool:
        sent = sum(traits.captured.values()) + sum(split.bytes_in_ram for split in self.call.splits)
        return min(_INTERPRETER, self.machine.kernel_ram) + _SENT_COPIES * sent < self.watchdog.headroom

    def _probe(self, pool: Pool | Inline, traits: Traits, folder: Path) -> Profile:
        prober = Prober(self.call, pool, self.options.skip_errors, self.terms)
        if traits.on_gpu:
            prober.first_call_seconds = _LOADING_SECONDS
        found = Profile(traits, kernel_threads=native.current_threads())
        steps = Steps(Bench(prober, found, self.options, self.machine, self.watchdog, self.effort))
        try:
            steps.run(self.display.stage)
            found = steps.found
        except Abort as abort:
            failure, found = abort.failure, steps.found
            if failure.cause is Cause.DISK_FULL:
                raise disk_full_error() from None
            if failure.reason is not None and found.traits.with_reason(failure.reason) != found.traits:
                found = Profile(found.traits.with_reason(failure.reason))
            elif failure.cause is Cause.STALL and isinstance(pool, Pool) and pool.forks:
                found = Profile(replace(found.traits, hangs_in_fork=True))
            else:
                found = replace(found, worst=(), unmeasured=f"in a probe, the function {failure.detail}")
                found = replace(found, lines=fatal_line(prober, folder, self.watchdog.headroom), traced=1)
        return replace(
            found,
            failure=prober.failure if found.worst or found.unmeasured else None,
            rows_called=prober.rows_called,
        )

    @contextmanager
    def _undone(self, kept: list[str]) -> Iterator[None]:
        """But for the labels that are in `kept` by then."""
        look = Look(read_gpu=True)
        before = capture_function(self.call, look)
        undo = StateTracker(before.variables).snapshot()

        def changed() -> list[str]:
            labels = (
                [] if cuda.is_spoiled() else capture_function(self.call, look).changed_since(before.digests)
            )
            return [label for label in labels if label not in kept]

        try:
            yield
        finally:
            undo(labels := changed())
        if stuck := labels and changed():
            raise MemGuardError(
                f"Probing changed {before.variables[stuck[0]].name}, and that could not be undone. "
                "Make it afresh, and use probe=False (--no-probe)."
            )
