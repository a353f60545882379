"""Faults cost a worker, never the kernel or the finished rows."""

import ctypes
import mmap
import os
import re
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from datasets import DatasetDict

import memguard
from memguard.core import clock
from memguard.core.machine import memory
from tests.helpers import MB, assert_same, column, exists, limit, numbers, once, sentences
from tests.mapping.faults import FAULTS, deadlock, failing_on, fill, message, slow_down_near

pytestmark = pytest.mark.usefixtures("pure_faults")

READ_AND_WRITE, PRIVATE_AND_ANONYMOUS = (
    mmap.PROT_READ | mmap.PROT_WRITE,
    mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS,
)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("batched", [False, True])
def test_a_row_that_always_fails_is_named(blind_probes, name, batched):
    fault, kind, words = FAULTS[name]
    function = failing_on({37}, fault, batched)
    with pytest.raises(kind) as raised:
        memguard.map(numbers(64), function, batched=batched, batch_size=16, memory_limit=limit(200))
    assert re.search(words, message(raised.value))


@pytest.mark.parametrize("name", FAULTS)
def test_a_call_that_always_fails_stores_nothing(store, name):
    fault, kind, _ = FAULTS[name]
    with pytest.raises(kind):
        memguard.map(numbers(20), lambda row: fault(), memory_limit=limit(200))
    assert not list(store.rglob("part-*"))
    verdict = memguard.profile(numbers(20), lambda row: fault(), memory_limit=limit(200)).verdict
    assert verdict == ("too_big" if name == "endless growth" else "fails")


def test_the_users_exception_keeps_its_type_arguments_cause_and_traceback():
    class Awkward(Exception):
        def __init__(self, code, *, hint):
            super().__init__(f"code {code}")
            self.hint, self.lock = hint, threading.Lock()

    def helper(n):
        try:
            return {12: None}[n] if n == 21 else n
        except KeyError as error:
            raise Awkward(7, hint="look") from error

    data = DatasetDict(train=numbers(9), test=numbers(30))
    with pytest.raises(Awkward, match="code 7") as raised:
        memguard.map(data, lambda row: {"v": helper(row["n"])})
    assert raised.value.hint == "look"
    assert isinstance(raised.value.__cause__, KeyError)
    assert "row 21 of split 'test'" in message(raised.value)
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][-2:] == ["<lambda>", "helper"]


@pytest.mark.parametrize("batched", [False, True])
def test_a_killed_worker_is_replaced(blind_probes, tmp_path, batched, capsys):
    flag = str(tmp_path / "flag")
    function = failing_on({37}, lambda: once(flag) and os.kill(os.getpid(), signal.SIGKILL), batched)
    assert column(memguard.map(numbers(64), function, batched=batched, batch_size=8), "v") == list(range(64))
    assert "Replaced a worker that ended its process with SIGKILL" in capsys.readouterr().err


def test_a_row_is_not_blamed_for_a_run_of_kills_from_outside(blind_probes, tmp_path):
    flags = [str(tmp_path / f"flag-{n}") for n in range(4)]
    function = failing_on({37}, lambda: any(map(once, flags)) and os.kill(os.getpid(), signal.SIGKILL), False)
    assert column(memguard.map(numbers(64), function), "v") == list(range(64))
    assert all(map(exists, flags))


def test_a_probe_that_is_killed_twice_still_measures(tmp_path):
    flags = [str(tmp_path / f"flag-{n}") for n in range(2)]
    function = failing_on({0}, lambda: any(map(once, flags)) and os.kill(os.getpid(), signal.SIGKILL), False)
    assert memguard.profile(numbers(64), function).verdict == "fits"
    assert all(map(exists, flags))


def test_a_deadlocked_worker_is_replaced(blind_probes, tmp_path, capsys, quick_stall_checks):
    flag = str(tmp_path / "flag")
    function = failing_on({37}, lambda: once(flag) and deadlock(), batched=False)
    assert column(memguard.map(numbers(64), function), "v") == list(range(64))
    assert "deadlocked" in capsys.readouterr().err


def test_a_slow_row_is_not_a_stall(quick_stall_checks):

    def function(row):
        until = time.monotonic() + 0.7 * (row["n"] in (20, 30))
        while time.monotonic() < until:
            time.sleep(0.7 * (row["n"] == 20))
        return {"worker": os.getpid()}

    assert len(set(memguard.map(numbers(40), function, probe=False, engine="workers")["worker"])) == 1


def hungry_late(output, room):
    def function(batch):
        fill(1 + 15 * sum(n >= 64 for n in batch["n"]), room)
        return output(batch["n"])

    return function


def test_an_unforeseen_heavy_batch_is_retried_smaller_within_the_limit(blind_probes):
    function = hungry_late(lambda ns: {"v": ns}, room := limit(300))
    ours = memguard.map(numbers(128), function, batched=True, batch_size=32, memory_limit=room)
    assert column(ours, "v") == list(range(128))
    assert memguard.last_run().extra_ram < 300 * MB + room / 10
    assert any("made smaller" in change for change in memguard.last_run().report.changes)


def test_an_unforeseen_heavy_batch_is_not_regrouped_if_rows_depend_on_it(blind_probes):
    function = hungry_late(lambda ns: {"v": [sum(ns)] * len(ns)}, room := limit(350))
    with pytest.raises(memguard.MemGuardError, match=r"rows 64 to 95.*batch_size=16 fits"):
        memguard.map(numbers(96), function, batched=True, batch_size=32, memory_limit=room)


def test_an_unforeseen_heavy_padded_batch_is_made_smaller_with_a_warning(blind_probes):
    def pad(ns):
        return {"v": [[1] * (n % 5) + [0] * (max(m % 5 for m in ns) - n % 5 + 1) for n in ns]}

    room = limit(350)
    with pytest.warns(UserWarning, match="less padding"):
        ours = memguard.map(
            numbers(96), hungry_late(pad, room), batched=True, batch_size=32, memory_limit=room
        )
    assert [sum(row) for row in ours["v"]] == [n % 5 for n in range(96)]


def fresh_pages(size):
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    return call(None, ctypes.c_size_t(size), READ_AND_WRITE, PRIVATE_AND_ANONYMOUS, -1, ctypes.c_long(0))


def leak_natively(size):
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    ctypes.memset(malloc(size), 1, size)


def test_a_leak_is_seen_though_the_kernel_holds_free_memory_at_the_top_of_an_arena(untimed_probes):
    def on_a_thread_with_its_own_arena():
        np.ones(30 * MB, np.uint8)  # after which malloc keeps up to twice that
        assert len([np.ones(7 * MB, np.uint8) for _ in range(7)]) == 7
        return memguard.profile(numbers(400), lambda row: {"v": leak_natively(2 * MB) or 1})

    with ThreadPoolExecutor(1) as pool:
        breakdown = pool.submit(on_a_thread_with_its_own_arena).result().as_written.breakdown
    assert breakdown["leak"] == pytest.approx(800 * MB, rel=0.1)


def test_a_leaking_worker_is_recycled(untimed_probes):
    room = limit(300)

    def function(row):
        # Not from malloc, whose free memory in this long-lived process a fork fills with no growth to see.
        ctypes.memset(fresh_pages(2 * MB), 1, 2 * MB)
        clock.spend(0.002)
        slow_down_near(room)
        return {"v": row["n"]}

    assert column(memguard.map(numbers(400), function, memory_limit=room), "v") == list(range(400))
    assert memguard.last_run().report.verdict == "too_big"
    assert memguard.last_run().extra_ram < 330 * MB


def test_state_that_grows_past_the_limit_is_forecast_and_stopped_with_its_rows_so_far(untimed_probes):
    history, room = [], limit(300)

    def function(row):
        history.append(np.ones(250_000))
        clock.spend(0.002)
        slow_down_near(room)
        return {"v": row["n"]}

    with pytest.raises(MemoryError, match="history"):
        memguard.map(numbers(600), function, memory_limit=room)
    assert memguard.last_report().verdict == "too_big"
    assert 50 < len(history) < 160


def test_memory_taken_by_another_program_shrinks_the_run(
    blind_probes, small_chunks, tmp_path, monkeypatch, capsys
):
    flag, ceiling = str(tmp_path / "flag"), limit(900)
    monkeypatch.setattr(
        memory.Allowance, "spare", lambda _: ceiling - memory.tree_use() - 650 * MB * exists(flag)
    )

    def function(batch):
        if 64 in batch["n"]:
            once(flag)
        fill(10 * len(batch["n"]), ceiling - 650 * MB * exists(flag))
        return {"v": batch["n"]}

    assert column(memguard.map(numbers(160), function, batched=True, batch_size=32), "v") == list(range(160))
    assert "Another program took memory" in capsys.readouterr().err


def test_pages_copied_from_the_kernel_count_against_the_limit(blind_probes):
    shared = np.ones(300 * MB // 8)

    def function(row):
        if row["n"] == 20:
            shared[:] *= 1
            time.sleep(20)  # until it is stopped

    with pytest.raises(MemoryError, match="row 20"):
        memguard.map(numbers(30), function, memory_limit=limit(200), engine="workers")


def test_an_overflow_of_arrow_offsets_is_retried_smaller(blind_probes):
    def function(batch):
        if len(batch["n"]) > 8:
            raise OverflowError("Try to reduce writer_batch_size to have batches smaller than 2GB.")
        return {"v": batch["n"]}

    assert_same(memguard.map(sentences(64), function, batched=True), sentences(64).add_column("v", range(64)))
