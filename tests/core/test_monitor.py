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
from memguard.core.monitor.page import PAGE_BYTES
from tests.helpers import MB, is_running, limit, wait_until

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


@pytest.mark.parametrize(("answers", "slack"), [(True, 400 * MB), (False, 100 * MB)])
def test_a_native_loop_is_left_little_to_fill_if_the_next_poll_is_late(monkeypatch, tmp_path, answers, slack):
    from memguard.core.monitor.kernel_watch import KernelWatch

    (tmp_path / "page").write_bytes(bytes(PAGE_BYTES))
    watch = KernelWatch(os.getpid(), os.open(tmp_path / "page", os.O_RDWR), os.open(os.devnull, os.O_WRONLY))
    page, caps = watch._page, []
    page.soft, page.hard, page.cap_at, page.slack, page.usual_cap = 900 * MB, 950 * MB, 950 * MB, 400 * MB, -1
    with closing(watch), monkeypatch.context() as patches:
        patches.setattr(os, "kill", lambda *_: None)
        patches.setattr("resource.prlimit", lambda _pid, _kind, new=(-1, -1): caps.append(new[0]) or new)
        patches.setattr("memguard.core.monitor.kernel_watch._RISE_SECONDS", 0)
        for used in range(100 * MB, 901 * MB, 100 * MB):
            patches.setattr(proc, "resident_and_mapped", lambda _, used=used: (used, used))
            page.changes += answers
            watch.poll()
    assert caps[-1] == 900 * MB + slack
