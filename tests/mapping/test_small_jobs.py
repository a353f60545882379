"""A job's first rows are done for real, so a small one needs no probe and says one line."""

import math
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from datasets import Dataset, DatasetDict
from threadpoolctl import ThreadpoolController

import memguard
from memguard.core import clock
from memguard.core.machine import cpus, memory
from memguard.core.process import cleanup
from memguard.core.process.child import Child
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.core.process.workers import request
from memguard.mapping.plan.planner import Planner
from memguard.mapping.profile.profiler import Profiler
from memguard.mapping.run import first_rows
from memguard.mapping.run.stored_work import StoredWork
from tests.fake_clock import FakeClock
from tests.helpers import MB, afresh, assert_same, column, exists, limit, notes, numbers, once, saved
from tests.mapping.faults import fill

TIME_LIMIT = first_rows.FirstRows._time_limit  # which the fixture `unhurried` replaces
USUAL, LONGEST = first_rows._USUAL_SECONDS, first_rows._LONGEST_SECONDS


@pytest.fixture
def given_up_halfway(monkeypatch):
    """The first rows end once they have stored a chunk, and the probes start."""
    monkeypatch.setattr(first_rows, "_TASK_SECONDS", 0)
    monkeypatch.setattr(
        first_rows.FirstRows, "_time_limit", lambda self, pool: 0 if self._row_seconds else 100
    )


@pytest.fixture
def no_probes(monkeypatch):
    monkeypatch.setattr(Profiler, "profile", None)


def test_a_few_slow_rows_go_to_the_processes_that_the_call_names_with_no_probe(monkeypatch):
    monkeypatch.setattr(Profiler, "profile", None)
    monkeypatch.setattr(first_rows.FirstRows, "_time_limit", TIME_LIMIT)
    monkeypatch.setattr(first_rows, "_USUAL_SECONDS", -1)
    ours = memguard.map(numbers(12), lambda row: {"v": row["n"] * 2}, num_proc=3)
    assert column(ours, "v") == list(range(0, 24, 2))
    assert memguard.last_report().plan.num_proc == 3
    assert "too few and slow" in memguard.last_report().as_written.unmeasured["seconds"]


@pytest.mark.parametrize("batched", [False, True])
def test_a_small_job_calls_each_row_once_in_a_child_and_says_one_line(no_probes, capsys, batched):
    def function(rows):
        print(np.size(rows["n"]))
        np.ones(25 * MB, np.uint8)  # so few rows alone may need no new page
        return {"v": rows["n"]}

    data = DatasetDict(train=numbers(30), test=numbers(5))
    ours = memguard.map(data, function, batched=batched, batch_size=8)
    shown, run = capsys.readouterr(), memguard.last_run()
    assert sum(map(int, shown.out.split())) == 35
    assert [line[:27] for line in shown.err.splitlines()] == ["memguard: Done: 35 rows in "]
    assert (run.report.verdict, run.report.as_written.extra_ram.expected > 0) == ("fits", True)
    assert_same(ours, data.map(function, batched=batched, batch_size=8))


def measured_ram(size):
    memguard.map(numbers(2), lambda row: {"v": len(np.ones(size, np.uint8))})
    return memguard.last_report().as_written.extra_ram.expected


def test_a_small_jobs_peak_is_seen_though_it_falls_between_polls(no_probes, monkeypatch):
    monkeypatch.setattr("memguard.core.process.pool._PROBE_POLL_SECONDS", 1)
    assert measured_ram(80 * MB) == pytest.approx(80 * MB, rel=0.4)


def test_a_small_jobs_peak_is_seen_though_the_kernel_holds_free_memory_at_the_top_of_an_arena(no_probes):
    def on_a_thread_with_its_own_arena():
        np.ones(30 * MB, np.uint8)  # after which malloc keeps up to twice that
        assert len([np.ones(7 * MB, np.uint8) for _ in range(7)]) == 7
        return measured_ram(25 * MB)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(on_a_thread_with_its_own_arena).result() == pytest.approx(25 * MB, rel=0.4)


@pytest.mark.parametrize("is_pure", [True, False])
def test_a_small_jobs_forecast_counts_each_process_that_the_call_names(monkeypatch, is_pure):
    monkeypatch.setattr(first_rows.FirstRows, "_has_few_rows_each", False)
    draw = float if is_pure else random.random
    memguard.map(numbers(6), lambda row: {"v": len(np.ones(60 * MB, np.uint8)) + draw()}, num_proc=3)
    written = memguard.last_report().as_written
    assert written.breakdown["working memory"] == pytest.approx(180 * MB, rel=0.4)
    assert written.extra_ram.expected > written.breakdown["working memory"] > written.extra_ram.low


@pytest.mark.parametrize(
    ("rows", "done", "batched", "expected"),
    [
        (3000, 2000, False, LONGEST),
        (3000, 200, False, USUAL),
        (3000, 5, False, 0),
        (3000, 0, False, USUAL),
        (500, 0, True, LONGEST),
        (4, 0, False, math.inf),
    ],
    ids=["on course", "longer", "plainly long", "no row yet", "a first batch", "fewer rows than probes"],
)
@pytest.mark.parametrize("slower", [1, 20], ids=["quiet", "busy"])
def test_the_first_rows_go_on_while_the_job_may_end_sooner_than_its_probes(
    monkeypatch, rows, done, batched, expected, slower
):
    now = [0.0]
    monkeypatch.setattr(first_rows, "time", SimpleNamespace(monotonic=lambda: slower * now[0]))
    pool = SimpleNamespace(seconds_queued=lambda: (slower - 1) * now[0])
    context = SimpleNamespace(traits=None, call=SimpleNamespace(batched=batched, processes=1))
    done_rows = SimpleNamespace(split=SimpleNamespace(rows=rows), done=0)
    trial = first_rows.FirstRows(context, SimpleNamespace(done_by_split=[done_rows], ready={}))
    for now[0], in_flight in ((0.1, min(done, 1)), (0.25, done)):
        pool.rows_in_flight = lambda count=in_flight: count
        found = TIME_LIMIT(trial, pool)
    assert found == expected


@pytest.mark.parametrize("result", [None, {"v": None}])
def test_rows_that_leave_the_fast_path_print_once(no_probes, capsys, result):
    memguard.map(numbers(4), lambda row: print("row", row["n"]) or result)
    assert capsys.readouterr().out == "row 0\nrow 1\nrow 2\nrow 3\n"


def test_what_a_function_printed_before_it_failed_is_shown(capsys):
    with pytest.raises(ZeroDivisionError):
        memguard.map(numbers(6), lambda row: print("row", row["n"]) or {"v": 1 / (2 - row["n"])})
    assert capsys.readouterr().out.startswith("row 0\nrow 1\nrow 2\n")


def test_an_interrupt_in_the_first_rows_stops_the_call_and_shows_what_they_printed(monkeypatch, capsys):
    def time_limit(self, pool):
        if self._row_seconds:
            raise KeyboardInterrupt
        return 100

    monkeypatch.setattr(first_rows, "_TASK_SECONDS", 0)
    monkeypatch.setattr(first_rows.FirstRows, "_time_limit", time_limit)
    with pytest.raises(KeyboardInterrupt):
        memguard.map(numbers(300), lambda row: print("row", row["n"]) or {"v": 1})
    printed = capsys.readouterr().out.splitlines()
    assert printed == [f"row {n}" for n in range(max(len(printed), 1))]


def test_a_finished_map_that_returns_nothing_runs_again(tmp_path):
    data, marks = saved(numbers(5), tmp_path / "data"), tmp_path / "marks"

    def export(row):
        with marks.open("a") as file:
            file.write("x")

    for count in (5, 10):
        memguard.map(data, export)
        assert marks.read_text() == "x" * count


def test_a_small_job_with_state_runs_as_written():
    seen = []
    ours = memguard.map(numbers(30), lambda row: seen.append(row["n"]) or {"v": len(seen)})
    assert (column(ours, "v"), seen) == (list(range(1, 31)), list(range(30)))


def test_a_small_job_that_skips_a_row_fails_as_written(no_probes):
    assert len(memguard.map(numbers(9), lambda row: {"v": 1 / row["n"]}, on_error="skip")) == 8
    assert memguard.last_run().report.verdict == "fails"


def test_first_rows_that_take_much_memory_give_way_to_a_profile(untimed_probes):
    room = limit(300)

    def function(batch):
        fill(2 * len(batch["n"]), room)
        return {"v": batch["n"]}

    assert len(memguard.map(numbers(400), function, batched=True, memory_limit=room)) == 400
    assert (memguard.last_run().report.verdict, memguard.last_run().extra_ram < 300 * MB) == ("too_big", True)


@pytest.mark.parametrize("batched", [False, True])
def test_first_rows_that_are_given_up_leave_no_row_and_no_print_behind(given_up_halfway, capsys, batched):
    def function(rows):
        for n in np.atleast_1d(rows["n"]):
            print("row", n)
        return {"v": rows["n"]}

    data = DatasetDict(a=numbers(20), b=numbers(50).select(range(20, 50)))
    ours = memguard.map(data, function, batched=batched, batch_size=8)
    assert capsys.readouterr().out.splitlines() == [f"row {n}" for n in range(50)]
    assert memguard.last_run().resumed_rows == 0
    assert any(note.startswith("Profiling took") for note in notes())
    assert_same(ours, data.map(function, batched=batched, batch_size=8))


def test_an_interrupt_while_a_pool_closes_leaves_no_process(monkeypatch):
    pool, wait = Pool(Multiplier(), Setup(1, sealed=False), Meter(None), print), Child.wait
    pool.call(request(Multiplier.multiply))
    monkeypatch.setattr(Child, "wait", lambda child: signal.raise_signal(signal.SIGINT) or wait(child))
    with pytest.raises(KeyboardInterrupt):
        pool.close()
    assert pool.size == 0


def test_slow_rows_that_nothing_foretold_are_shared_between_the_workers(blind_probes, monkeypatch, capsys):
    def function(row):
        if row["n"] >= 1940:
            time.sleep(0.04)
            print(os.getpid())
        return {"v": 1}

    monkeypatch.setattr(Planner, "_most_workers", lambda *_: 2)
    assert len(memguard.map(numbers(2000), function)) == 2000
    shares = Counter(capsys.readouterr().out.splitlines())
    assert sorted(count > 5 for pid, count in shares.items() if pid.isdigit()) == [True, True]


@pytest.mark.parametrize("kind", ["map", "filter"])
def test_a_finished_run_still_answers_once_datasets_has_cached_the_same_rows(tmp_path, kind):
    def function(row):
        return {"v": 1} if kind == "map" else row["n"] % 2

    data = saved(numbers(9), tmp_path / "data")
    first = getattr(memguard, kind)(data, function)
    time.sleep(0.02)
    getattr(data, kind)(function)
    assert getattr(memguard, kind)(data, function).cache_files == first.cache_files


@pytest.mark.parametrize("kind", ["map", "filter"])
@pytest.mark.parametrize("plain_is_later", [False, True])
def test_the_later_of_a_finished_run_and_datasets_cache_answers(tmp_path, plain_is_later, kind):
    edited, data = str(tmp_path / "edited"), saved(numbers(9), tmp_path / "data")

    def function(row):
        return {"v": exists(edited)} if kind == "map" else row["n"] % 2 == exists(edited)

    first, second = (getattr(memguard, kind), getattr(Dataset, kind))[:: 1 if plain_is_later else -1]
    first(data, function)
    once(edited)
    time.sleep(0.02)  # file times move in ticks
    later = second(data, function, load_from_cache_file=False)
    time.sleep(0.02)
    data.map(lambda row: {"other": 1})
    assert_same(getattr(memguard, kind)(data, function), later, may_share_files=True)
    assert memguard.last_run().resumed_rows == 9


@pytest.mark.parametrize("kind", ["map", "filter"])
@pytest.mark.parametrize("arguments", [{}, {"batched": True, "batch_size": 7}, {"num_proc": 2}], ids=str)
def test_datasets_own_cache_is_used_unless_its_rows_are_stale(tmp_path, kind, arguments):
    edited = str(tmp_path / "edited")

    def function(rows):
        value = ((np.array(rows["n"]) + exists(edited)) % 2).tolist()
        return {"v": value} if kind == "map" else value

    data = saved(numbers(40), tmp_path / "data")
    plain = getattr(data, kind)(function, **arguments)
    ours = getattr(memguard, kind)(data, function, **arguments)
    assert_same(ours, plain, may_share_files=True)
    assert (ours.cache_files, memguard.last_run().resumed_rows) == (plain.cache_files, 40)
    data = saved(numbers(40), tmp_path / "again")
    getattr(data, kind)(function, **arguments)
    once(edited)
    fresh = getattr(memguard, kind)(data, function, **arguments)
    assert_same(fresh, afresh(getattr(data, kind), function, **arguments))


def test_a_cached_function_that_reaches_outside_is_not_called_to_check_it(tmp_path):
    log = str(tmp_path / "log")

    def function(row):
        with open(log, "a") as file:
            return {"v": file.write("x")}

    data = saved(numbers(5), tmp_path / "data")
    assert_same(data.map(function), memguard.map(data, function), may_share_files=True)
    assert (tmp_path / "log").read_text() == "xxxxx"
    assert "no row was computed again" in notes()[0]


@pytest.mark.parametrize("waits", [False, True])
def test_a_function_that_waits_gets_more_workers_than_cores(monkeypatch, waits):
    monkeypatch.setenv("RUNPOD_CPU_COUNT", "1")
    FakeClock(monkeypatch)
    monkeypatch.setattr(cpus.Waits, "seconds", lambda self: math.inf if waits else 0)
    workers = memguard.profile(numbers(5000), lambda row: clock.spend(0.05)).plan.num_proc
    assert workers > 4 if waits else workers == 1


def test_a_childs_openblas_threads_start_only_once_they_are_needed():
    blas = ThreadpoolController().select(internal_api="openblas").lib_controllers
    if not (blas and all(hasattr(pool.dynlib, "blas_thread_shutdown_") for pool in blas)):
        pytest.skip("this NumPy's BLAS cannot be asked to end its threads")
    with closing(Pool(Multiplier(), Setup(2, sealed=False), Meter(None), print)) as pool:
        assert pool.call(request(Multiplier.multiply)).value == (600**3, True)


class Multiplier:
    def begin(self, cursor):
        pass

    def multiply(self):
        before = psutil.Process().num_threads()
        total = (np.ones((600, 600)) @ np.ones((600, 600))).sum()
        return total, psutil.Process().num_threads() > before


def test_a_small_job_neither_reads_every_page_of_the_kernel_nor_waits_for_its_fork(no_probes, monkeypatch):
    monkeypatch.setattr("memguard.core.process.meter.proc.exact", None)
    monkeypatch.setattr("memguard.core.process.meter._EXACT_SECONDS", 100)
    monkeypatch.setattr("memguard.core.process.meter._NEAR_THE_LIMIT", 0)
    monkeypatch.setattr(memory, "shares_pages", lambda pid: False)  # earlier tests may have left forks
    real, departing = StoredWork.finish, []
    monkeypatch.setattr(
        StoredWork, "finish", lambda *given: (departing.extend(cleanup.dying_pids()), real(*given))
    )
    assert column(memguard.map(numbers(5), lambda row: {"v": 1}), "v") == [1] * 5
    assert len(departing) == 1 and not psutil.pid_exists(departing[0])


def test_a_guarded_script_waits_for_its_own_child_after_a_small_map(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, datasets\ndatasets.Dataset.from_dict({'n': [1]}).map(lambda row: row)\n"
        "pid = os.posix_spawnp('sleep', ['sleep', '0.2'], os.environ)\nassert os.wait() == (pid, 0)"
    )
    subprocess.run([sys.executable, "-m", "memguard", script], check=True)


def test_calls_on_several_threads_each_keep_their_own_run(monkeypatch):
    real, others = StoredWork.finish, [lambda: memguard.map(numbers(3), lambda row: 1 / 0)]

    def finish(*given):
        with ThreadPoolExecutor(1) as pool:
            assert isinstance(pool.submit(others.pop()).exception(), ZeroDivisionError)
        real(*given)

    monkeypatch.setattr(StoredWork, "finish", finish)
    assert len(memguard.map(numbers(5), lambda row: {"v": 1})) == 5
    assert memguard.last_run() is memguard.runs()[-1] and memguard.last_run().report.as_written.disk


@pytest.mark.parametrize("kind", ["map", "filter"])
def test_datasets_own_cache_is_used_under_a_transform_that_pickle_refuses(tmp_path, kind):
    data = saved(numbers(50), tmp_path / "data").with_transform(
        lambda batch: {"n": [n + 1 for n in batch["n"]]}
    )
    function = (lambda row: {"n": 2 * row["n"]}) if kind == "map" else (lambda row: row["n"] % 2)
    plain = getattr(data, kind)(function)
    assert getattr(memguard, kind)(data, function)[:] == plain[:]
    assert memguard.last_run().resumed_rows == 50


def test_pages_shared_with_a_fork_count_once_in_the_first_reading():
    held = np.ones(200 * MB, np.uint8)
    alone = Meter(None).baseline
    with closing(Pool(Multiplier(), Setup(1, sealed=False), Meter(None), print)) as pool:
        pool.call(request(Multiplier.multiply))
        assert Meter(None).baseline == pytest.approx(alone, abs=held.nbytes / 2)


def test_a_fork_that_is_being_taken_apart_hides_none_of_the_kernels_memory(monkeypatch):
    monkeypatch.setattr("memguard.core.process.meter._NEAR_THE_LIMIT", 0)
    held = np.ones(200 * MB, np.uint8)
    pool = Pool(Multiplier(), Setup(1, sealed=False), meter := Meter(None), print)
    pool.call(request(Multiplier.multiply))
    pool.close(in_haste=True)
    assert cleanup.dying_pids()
    meter.refresh()
    assert not cleanup.dying_pids()
    assert meter.used == pytest.approx(meter.baseline, abs=held.nbytes / 4)
