"""Rows that take too long, forks that hang, and a kernel that is too busy to watch."""

import asyncio
import multiprocessing
import os
import re
import signal
import threading

import numpy as np
import psutil
import pytest

import memguard
from memguard.core import clock
from memguard.core.machine import memory
from memguard.core.monitor import proc
from memguard.core.process import pool
from memguard.core.process.meter import Meter
from memguard.mapping.call.invoke import Function
from memguard.mapping.run import progress
from memguard.mapping.run.context import Context
from tests.helpers import MB, column, exists, limit, notes, numbers, wait_until
from tests.mapping.faults import slow_down_near

pytestmark = pytest.mark.usefixtures("pure_faults", "quick_stall_checks")


def time_only(late, monkeypatch):
    """Gives every other row a minute, so that no pause of the machine makes one of them late too."""
    real = Function._with_extras

    def with_extras(self, inputs, rows):
        asked = vars(self).setdefault("asked", self._timeout)
        self._timeout = asked if late in (rows if self._batched else [rows]) else 60
        return real(self, inputs, rows)

    monkeypatch.setattr(Function, "_with_extras", with_extras)


def spin():
    re.match(r"(a+)+$", "a" * 60 + "b")


def swallow():
    try:
        spin()
    except BaseException:
        return


def deaf():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    spin()


@pytest.mark.parametrize(
    ("hang", "arguments"),
    [
        (spin, {}),
        (swallow, {}),
        (deaf, {}),
        (spin, {"batched": True, "batch_size": 4}),
        (spin, {"probe": False}),
        (spin, {"probe": False, "engine": "kernel"}),
    ],
)
def test_row_timeout_leaves_out_the_late_row(hang, arguments, blind_probes, monkeypatch):
    def function(rows):
        if np.isin(21, rows["n"]):
            hang()
        return {"v": rows["n"]}

    time_only(21, monkeypatch)
    ours = memguard.map(numbers(30), function, row_timeout=0.1, on_error="skip", **arguments)
    assert column(ours, "v") == [n for n in range(30) if n != 21]
    assert "row_timeout" in memguard.last_run().skipped[0].error


@pytest.mark.parametrize("late", [0, 21], ids=["in a probe", "in the run"])
def test_row_timeout_raises_and_names_the_row(late, blind_probes, monkeypatch):
    async def function(row):
        await asyncio.sleep(1000 * (row["n"] == late))
        return {"v": 1}

    time_only(late, monkeypatch)
    with pytest.raises(TimeoutError, match=f"On row {late}, the function took longer than the 0.1 s"):
        memguard.map(numbers(30), function, row_timeout=0.1)


def test_waiting_for_a_semaphore_is_no_part_of_an_async_rows_time(monkeypatch):
    gate, now = asyncio.Semaphore(1), [0.0]
    monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda self: now[0])

    async def function(row):
        async with gate:
            now[0] += 0.05
            await asyncio.sleep(0)
        return {"v": 1}

    assert len(memguard.map(numbers(400), function, row_timeout=1, probe=False)) == 400
    assert now[0] == pytest.approx(20)


@pytest.mark.parametrize("seconds", [0, -1, "soon", True, float("nan"), float("inf")])
def test_a_bad_row_timeout_is_named(seconds):
    with pytest.raises(memguard.MemGuardError, match="row_timeout is"):
        memguard.map(numbers(3), dict, row_timeout=seconds)


def test_a_row_that_runs_far_longer_than_the_others_is_named(blind_probes, monkeypatch, tmp_path, capsys):
    named, notice = tmp_path / "named", Context.notice

    def noticing(self, text):
        notice(self, text)
        if "row 21" in text:
            named.touch()

    monkeypatch.setattr(progress, "_LATEST_NAMED", 0.2)
    monkeypatch.setattr(Context, "notice", noticing)
    memguard.map(numbers(30), lambda row: wait_until(lambda: row["n"] != 21 or exists(named)))
    assert "spent over 0.2 s on row 21" in capsys.readouterr().err


@pytest.mark.parametrize("first", [0, 21], ids=["in a probe", "in the run"])
def test_a_lock_that_another_thread_holds_at_the_fork_is_not_the_functions_fault(
    first, monkeypatch, blind_probes
):
    lock, fork = threading.Lock(), os.fork

    def fork_while_held():
        lock.acquire()
        if pid := fork():
            lock.release()
        return pid

    def function(row):
        if row["n"] >= first:
            with lock:
                pass
        return {"v": row["n"]}

    monkeypatch.setattr(os, "fork", fork_while_held)
    assert column(memguard.map(numbers(30), function), "v") == list(range(30))
    assert any("hangs in a worker" in note for note in notes())


def test_a_library_that_hangs_only_in_a_fork_runs_as_written(monkeypatch, blind_probes):
    kernel = os.getpid()

    def function(row):
        if row["n"] == 21 and os.getpid() != kernel:
            threading.Event().wait()
        return {"v": row["n"]}

    assert column(memguard.map(numbers(30), function), "v") == list(range(30))
    assert any("hangs in a worker" in note for note in notes())


def fill(record, ceiling):
    blocks = []
    for count in range(80):
        blocks.append(np.ones(5 * MB, np.uint8))
        os.pwrite(record, b"x", count)
        slow_down_near(ceiling)


@pytest.mark.parametrize("grandchild", [False, True])
def test_the_limit_holds_while_the_kernel_is_busy(grandchild, tmp_path, monkeypatch):
    record, real, ceiling = tmp_path / "blocks", pool.Pool._poll, limit(300)

    def is_frozen(child):
        return psutil.Process(child.pid).status() == psutil.STATUS_STOPPED

    def poll_late(self, timeout, **more):
        if record.exists():  # the kernel is then busy for as long as the worker runs
            wait_until(lambda: all(map(is_frozen, self._working())))
        real(self, timeout, **more)

    def function(row):
        if row["n"] == 21:
            fd = os.open(record, os.O_WRONLY | os.O_CREAT)
            if grandchild:
                (
                    process := multiprocessing.get_context("fork").Process(target=fill, args=(fd, ceiling))
                ).start()
                process.join()
            else:
                fill(fd, ceiling)

    monkeypatch.setattr(pool.Pool, "_poll", poll_late)
    with pytest.raises(MemoryError, match="row 21"):
        memguard.map(numbers(30), function, memory_limit=ceiling, probe=False, engine="workers")
    assert 20 < record.stat().st_size < 300 / 5 * 1.15


def test_the_meter_reads_exactly_only_now_and_then(monkeypatch):
    now, readings = [0.0], []
    monkeypatch.setattr(clock, "now", lambda: now[0])
    monkeypatch.setattr(memory, "tree_pids", lambda: [os.getpid()])
    monkeypatch.setattr(memory, "resident", lambda pid: 100 * MB)
    monkeypatch.setattr(
        proc, "exact", lambda pid: readings.append(now[0]) or proc.MemoryReading(100 * MB, 100 * MB)
    )
    meter = Meter(200 * MB)
    for step in range(1, 13):
        now[0] = step / 10 + 0.01
        assert not meter.is_over()
    assert readings == pytest.approx([0, 0.51, 1.01], abs=0.11)
    monkeypatch.setattr(memory, "resident", lambda pid: 190 * MB)
    assert meter.is_over()
