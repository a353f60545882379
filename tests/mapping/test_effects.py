"""Functions that keep state, draw random numbers, await or reach outside."""

import asyncio
import io
import itertools
import logging
import logging.handlers
import os
import random
import socket
import subprocess
import sys

import numpy as np
import pytest
from datasets import DatasetDict

import memguard
from tests.helpers import assert_same, column, limit, numbers, saved, sentences


def test_a_seen_set_is_filled_in_order_across_splits_and_left_in_the_notebook():
    seen, calls = set(), 0
    alias = seen

    def first_time(row):
        nonlocal calls
        calls += 1
        new = row["text"] not in seen
        seen.add(row["text"])
        return new

    data = DatasetDict(train=sentences(15), test=sentences(40))
    ours = memguard.filter(data, first_time, batch_size=4)
    left = (set(alias), calls)
    seen.clear()
    assert_same(ours, data.filter(first_time))
    assert left == (seen, 55)


class Vocabulary:
    def __init__(self):
        self.processes = set()
        self.ids, self.counts, self.generator = {}, np.zeros(3), np.random.default_rng(5)

    def __call__(self, row):
        self.processes.add(os.getpid())
        self.counts[row["n"] % 3] += 1
        return {"id": self.ids.setdefault(row["text"], len(self.ids)), "noise": self.generator.random()}


def test_an_object_with_state_ends_as_map_leaves_it_and_is_not_resumed(tmp_path):
    data, ours, plain = saved(sentences(40), tmp_path / "data"), Vocabulary(), Vocabulary()
    counts = ours.counts
    assert_same(memguard.map(data, ours, writer_batch_size=6), data.map(plain))
    assert (ours.ids, counts.tolist()) == (plain.ids, plain.counts.tolist())
    assert ours.generator.random() == plain.generator.random()
    assert ours.processes == {os.getpid()}
    again = Vocabulary()
    memguard.map(data, again, writer_batch_size=6, load_from_cache_file=False)
    assert (memguard.last_run().resumed_rows, again.ids) == (0, plain.ids)


def test_state_that_only_a_late_row_touches_is_not_lost(blind_probes, small_chunks):
    marks = []

    def function(row):
        if row["n"] in (31, 52):
            marks.append(row["n"])
        return {"marks": len(marks)}

    ours = memguard.map(numbers(80), function, writer_batch_size=5)
    assert marks == [31, 52]
    assert column(ours, "marks") == [0] * 31 + [1] * 21 + [2] * 28


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: (n for n in range(99))], ids=["count", "generator"]
)
def test_an_iterator_is_advanced_once_a_row(make):
    source = make()
    ours = memguard.map(numbers(20), lambda row: {"id": next(source)}, writer_batch_size=6)
    assert (column(ours, "id"), next(source)) == (list(range(20)), 20)


@pytest.mark.parametrize("module", [random, np.random], ids=["random", "numpy"])
@pytest.mark.parametrize("batched", [False, True])
def test_seeded_augmentation_matches_and_leaves_the_generator_advanced(module, batched):
    def augment(rows):
        return {"noise": [module.random() for _ in rows["n"]] if batched else module.random()}

    module.seed(7)
    plain, after = numbers(40).map(augment, batched=batched, batch_size=6), module.random()
    module.seed(7)
    assert_same(memguard.map(numbers(40), augment, batched=batched, batch_size=6, writer_batch_size=6), plain)
    assert module.random() == after


def test_a_dict_is_state_whatever_its_name(small_chunks):
    word_cache = {}
    memguard.map(sentences(60), lambda row: {"v": word_cache.setdefault(row["text"], 1)}, writer_batch_size=5)
    assert (len(word_cache), memguard.last_run().report.plan.num_proc) == (23, 1)


def test_a_so_called_cache_that_numbers_its_keys_is_state():
    cache = {}
    ours = memguard.map(
        sentences(40), lambda r: {"id": cache.setdefault(r["text"], len(cache))}, writer_batch_size=4
    )
    assert column(ours, "id") == [n % 23 for n in range(40)]
    assert len(cache) == 23


@pytest.mark.parametrize("engine", ["auto", "kernel"])
def test_async_functions_run_under_a_running_event_loop(engine):
    gate = asyncio.Semaphore(2)

    async def function(row):
        async with gate:
            await asyncio.sleep(0.001 * (row["n"] % 3))
        return {"v": row["n"] * 2}

    async def odd(row):
        return row["n"] % 2

    async def cell():
        mapped = memguard.map(numbers(30), function, writer_batch_size=7, engine=engine)
        return memguard.filter(mapped, odd, engine=engine, probe=engine == "auto")

    assert column(asyncio.run(cell()), "v") == list(range(2, 60, 4))


@pytest.mark.parametrize("first", [0, 25], ids=["every row", "late rows"])
def test_a_function_that_appends_to_a_file_does_so_once_a_row(tmp_path, blind_probes, first, small_chunks):
    log = tmp_path / "log"

    def function(row):
        if row["n"] >= first:
            try:
                with open(log, "a") as file:
                    file.write(f"{row['n']}\n")
            except BaseException:
                return {"v": -1}
        return {"v": row["n"]}

    assert column(memguard.map(numbers(40), function, writer_batch_size=4), "v") == list(range(40))
    assert log.read_text().split() == [str(n) for n in range(first, 40)]


def test_a_function_that_connects_does_so_once_a_row():
    with socket.create_server(("127.0.0.1", 0), backlog=64) as server:
        address = server.getsockname()

        def function(row):
            socket.create_connection(address).close()
            return row

        assert memguard.profile(numbers(12), function).verdict == "unknown"
        memguard.map(numbers(12), function)
        server.setblocking(False)
        for _ in range(12):
            server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_function_that_starts_a_program_is_not_probed(tmp_path):
    def function(row):
        subprocess.run([sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'w')"], check=True)

    report = memguard.profile(numbers(3), function)
    assert report.as_written.extra_ram is None
    assert "starts another program" in report.as_written.unmeasured["extra_ram"]
    assert not (tmp_path / "ran").exists()


def test_an_open_file_and_a_log_handler_get_each_row_once(tmp_path):
    with open(tmp_path / "direct", "w") as file:
        memguard.map(numbers(9), lambda row: {"v": file.write(str(row["n"]))})
    logger, handler = logging.getLogger("rows"), logging.FileHandler(tmp_path / "logged")
    logger.addHandler(handler)
    memguard.map(numbers(9), lambda row: logger.warning(row["n"]))
    logger.removeHandler(handler)
    handler.close()
    assert (
        (tmp_path / "direct").read_text() == "".join((tmp_path / "logged").read_text().split()) == "012345678"
    )


class Strict(logging.Handler):
    def emit(self, record):
        raise ValueError(record.getMessage())


def logs_late(row):
    try:
        if row["n"] >= 17:
            logging.getLogger("late.rows").error("bad", exc_info=KeyError(row["n"]))
    except ValueError:
        return {"v": -1}
    return {"v": row["n"]}


def test_a_handler_that_keeps_records_gets_them_whole(monkeypatch, small_chunks):
    monkeypatch.setattr(
        logging.getLogger("late"), "handlers", [kept := logging.handlers.BufferingHandler(99)]
    )
    memguard.map(numbers(20), logs_late, writer_batch_size=5)
    assert [record.exc_info[1].args for record in kept.buffer] == [(17,), (18,), (19,)]
    assert any("logs to BufferingHandler" in note for note in memguard.last_report().to_dict()["notes"])


def test_named_workers_are_said_to_keep_what_only_a_call_shows_it_to_change(monkeypatch):
    monkeypatch.setattr(logging.getLogger("late"), "handlers", [logging.handlers.BufferingHandler(99)])
    memguard.map(numbers(20), logs_late, engine="workers")
    assert any(
        "BufferingHandler" in each and "worker's copy" in each for each in memguard.last_report().changes
    )


def test_a_handler_that_raises_does_so_in_the_function(monkeypatch):
    monkeypatch.setattr(logging.getLogger("late"), "handlers", [Strict()])
    assert column(memguard.map(numbers(20), logs_late), "v") == [*range(17), -1, -1, -1]


def test_a_function_that_needs_the_kernel_is_refused_where_only_workers_may_run(tmp_path):
    with (
        open(tmp_path / "rows", "w") as file,
        pytest.raises(memguard.MemGuardError, match="cannot run in workers"),
    ):
        memguard.map(numbers(9), lambda row: {"v": file.write("x")}, engine="workers")
    assert not (tmp_path / "rows").read_text()


def test_no_probe_calls_the_function_once_a_row_and_keeps_its_state():
    calls = []
    memguard.map(numbers(50), lambda row: calls.append(row["n"]), probe=False)
    assert calls == list(range(50))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("first", [0, 25], ids=["every row", "late rows"])
def test_the_answers_so_far_are_still_there_after_an_error(error, first, blind_probes, small_chunks):
    answers = {}

    def ask(row):
        if row["n"] == 33:
            raise error
        if row["n"] >= first:
            answers[row["n"]] = "paid for"

    with pytest.raises(error):
        memguard.map(numbers(60), ask, writer_batch_size=5)
    assert list(answers) == list(range(first, 33))


def test_input_is_asked_once_a_row(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\nb\nc\nd\n"))
    assert column(memguard.map(numbers(3), lambda row: {"v": input()}), "v") == ["a", "b", "c"]
    assert input() == "d"


def test_under_num_proc_each_process_has_its_own_state_and_a_finding_says_so():
    seen = set()

    def first_time(row):
        return row["text"] not in seen and not seen.add(row["text"])

    ours = memguard.filter(sentences(80), first_time, num_proc=2)
    assert "state-in-processes" in [finding.rule for finding in memguard.last_run().report.findings]
    assert (len(ours), seen) == (46, set())
    assert_same(ours, sentences(80).filter(first_time, num_proc=2))


def test_a_returned_list_that_is_changed_later_is_written_when_plain_map_writes_it():
    def running(so_far):
        return lambda row: so_far.append(row["n"]) or {"so_far": so_far}

    assert_same(
        memguard.map(numbers(30), running([]), writer_batch_size=7),
        numbers(30).map(running([]), writer_batch_size=7),
    )


def test_a_function_that_runs_as_written_is_stopped_at_the_limit_and_no_row_is_repeated():
    calls = []

    def hungry(row):
        calls.append(row["n"])
        return {"v": np.ones(100_000_000 if row["n"] == 7 else 1).sum()}

    with pytest.raises(MemoryError):
        memguard.map(numbers(20), hungry, memory_limit=limit(200), probe=False)
    assert calls == list(range(8))


def test_a_function_with_state_gets_smaller_batches_only_where_its_rows_cannot_tell(untimed_probes):
    calls = []

    def hungry(batch):
        calls.extend(batch["n"])
        return {"v": np.ones((len(batch["n"]), 125_000)).sum(axis=1)}

    ours = memguard.map(numbers(800), hungry, batched=True, batch_size="auto", memory_limit=limit(250))
    assert (calls, set(ours["v"])) == (list(range(800)), {125_000})


def test_named_workers_refuse_a_function_with_state():
    calls = []
    with pytest.raises(memguard.MemGuardError, match="changes calls"):
        memguard.map(numbers(9), lambda row: calls.append(row["n"]), engine="workers")
    assert calls == []


@pytest.mark.parametrize("num_proc", [None, 2])
def test_the_limit_holds_over_the_programs_that_a_function_starts(num_proc, tmp_path):
    fill = f"""
import time
blocks = []
while len(blocks) < 60:
    blocks.append(b"x" * 10**7)
    open({str(tmp_path / "n")!r}, "a").write("x")
    time.sleep(0.01 if len(blocks) < 30 else 0.4)  # past the limit, a busy machine gets seconds to stop it
"""

    def start(row):
        if row["n"] == 3:
            subprocess.run([sys.executable, "-c", fill])

    with pytest.raises(MemoryError):
        memguard.map(numbers(6), start, num_proc=num_proc, memory_limit=limit(300))
    assert (tmp_path / "n").stat().st_size < 45
