"""The monitor's process, which the guard and every pool share."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.meter import descendants
from memguard.core.guard.armed import armed
from memguard.core.monitor import proc
from memguard.core.monitor.client import Monitor, PoolLink
from tests.helpers import is_running, limit, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a monitor")


def monitors():
    return [pid for pid in descendants(os.getpid()) if "monitor.main" in str(psutil.Process(pid).cmdline())]


def test_a_guard_and_two_pools_share_one_process_until_the_last_has_closed():
    with closing(PoolLink()) as first:
        first.has_frozen()
        with armed(limit(500)), closing(PoolLink()) as second:
            second.has_frozen()
            assert (len(monitors()), first.has_ended, second.has_ended) == (1, False, False)
        assert len(monitors()) == 1
    assert monitors() == []


def test_one_that_has_died_is_replaced():
    dead = Monitor.acquire()
    dead.process.kill()
    dead.process.wait()
    with closing(PoolLink()) as link:
        link.has_frozen()
        assert not link.has_ended
    dead.release()


def test_workers_are_frozen_with_no_room_thawed_with_some_and_ended_when_the_kernel_goes():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as worker:
        monitor, link = Monitor.acquire(), PoolLink()
        try:
            link.has_frozen()
            sizes = {worker.pid: proc.resident(worker.pid)}
            link.tell(-(10**9), [worker.pid], sizes, {}, 0)
            assert link.has_frozen()
            wait_until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)
            link.tell(10**9, [worker.pid], sizes, {}, 0)
            wait_until(lambda: psutil.Process(worker.pid).status() != psutil.STATUS_STOPPED)
            link.close()
            wait_until(lambda: not is_running(worker.pid))
        finally:
            worker.kill()
            link.close()
            monitor.release()


def test_it_raises_no_priority_but_its_own():
    def group(pid):
        path = Path(f"/proc/{pid}/autogroup")
        return path.read_text() if path.exists() else ""

    before = group("self")
    with closing(PoolLink()) as link:
        link.has_frozen()
        (pid,) = monitors()
        niceness, its_group = psutil.Process(pid).nice(), group(pid)
    assert group("self") == before
    assert not its_group or its_group.endswith("nice -10\n") == (niceness < psutil.Process().nice())
