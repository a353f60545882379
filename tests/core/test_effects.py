"""Functions that keep state, draw random numbers, await or reach outside."""

import asyncio
import itertools
import logging
import os
import random
import socket
import subprocess
import sys

import numpy as np
import pytest
from datasets import DatasetDict

import memguard
from tests.helpers import assert_same, column, numbers, saved, sentences

pytestmark = pytest.mark.usefixtures("small_chunks")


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
    assert os.getpid() not in ours.processes
    again = Vocabulary()
    memguard.map(data, again, writer_batch_size=6)
    assert (memguard.last_run().resumed_rows, again.ids) == (0, plain.ids)


def test_state_that_only_a_late_row_touches_is_not_lost(blind_probes):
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
def test_state_that_cannot_be_carried_back_runs_in_the_kernel_with_a_label(make, capsys):
    source = make()
    ours = memguard.map(numbers(20), lambda row: {"id": next(source)}, writer_batch_size=6)
    assert (column(ours, "id"), next(source)) == (list(range(20)), 20)
    assert "Unprotected" in capsys.readouterr().err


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


def test_a_dict_is_state_whatever_its_name():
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
        return memguard.filter(mapped, odd, engine=engine)

    assert column(asyncio.run(cell()), "v") == list(range(2, 60, 4))


@pytest.mark.parametrize("first", [0, 25], ids=["every row", "late rows"])
def test_a_function_that_appends_to_a_file_does_so_once_a_row(tmp_path, blind_probes, first):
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
