"""State that comes back from a worker must not overwrite what another thread did meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from datasets import Dataset

import memguard
from memguard.sandbox.pool import Pool

ROWS = Dataset.from_dict({"x": list(range(20))})


@contextmanager
def meanwhile(monkeypatch, moment, action):
    """Runs `action` on another thread, each time that the kernel has made that request of a child."""
    real, times = Pool.call, []

    def call(pool, request, *arguments, **keywords):
        reply = real(pool, request, *arguments, **keywords)
        if moment in repr(request):
            times.append(len(times))
            thread = threading.Thread(target=action, args=(f"other {times[-1]}",))
            thread.start()
            thread.join()
        return reply

    monkeypatch.setattr(Pool, "call", call)
    yield times
    assert times


@pytest.mark.parametrize("moment", ["pack_state", "rehearse_state"])
@pytest.mark.parametrize("kind", [list, set, dict])
def test_both_the_function_and_another_thread_keep_their_entries(monkeypatch, moment, kind):
    seen = kind()

    def add(key):
        seen.append(key) if kind is list else seen.update({key: 1})

    def note(row):
        add(row["x"])
        return {"y": row["x"] + 1}

    with meanwhile(monkeypatch, moment, add) as times:
        result = memguard.map(ROWS, note)
    assert result["y"] == list(range(1, 21))
    assert sorted(map(str, seen)) == sorted([*map(str, range(20)), *(f"other {time}" for time in times)])
    assert "another thread changes too" in str(memguard.last_run().report)


def test_a_function_that_is_called_once_a_row_warns_and_overwrites_nothing(monkeypatch):
    seen = []
    warned = pytest.warns(UserWarning, match="could not be carried back")
    with meanwhile(monkeypatch, "pack_state", seen.append) as times, warned:
        memguard.map(ROWS, lambda row: seen.append(row["x"]), probe=False)
    assert seen == [f"other {time}" for time in times]


def test_another_thread_s_work_on_other_variables_costs_no_protection(monkeypatch):
    seen, beside = [], []

    def note(row):
        seen.append(row["x"])
        return {"y": beside is None}

    with meanwhile(monkeypatch, "pack_state", beside.append) as times:
        memguard.map(ROWS, note)
    assert (seen, len(beside)) == (list(range(20)), len(times))
    assert "another thread" not in str(memguard.last_run().report)


def test_maps_on_two_threads_count_into_one_dict(monkeypatch):
    counts, real, waited = {}, Pool.call, threading.local()
    both_have_counted = threading.Barrier(2, timeout=60)

    def call(pool, request, *arguments, **keywords):
        if "pack_state" in repr(request) and not vars(waited):
            waited.once = both_have_counted.wait()
        return real(pool, request, *arguments, **keywords)

    def count(name):
        memguard.map(ROWS, lambda _: counts.update({name: counts.get(name, 0) + 1}))

    monkeypatch.setattr(Pool, "call", call)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(count, ["train", "test"]))
    assert counts == {"train": 20, "test": 20}
