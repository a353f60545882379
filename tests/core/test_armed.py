"""The guard around one call, with no notebook."""

import contextlib
import fcntl
import gc
import io
import os
import resource
import signal
import sys
import threading
import time
import traceback
import types

import numpy as np
import pytest
from PIL import Image, ImageFile

from memguard.core.guard import guard
from memguard.core.guard.armed import armed
from memguard.core.monitor.page import CHECK
from tests.helpers import limit, numbers


def state():
    inits = [vars(kind)["__init__"] for kind in (MemoryError, RuntimeError)]
    cap = resource.getrlimit(resource.RLIMIT_DATA)
    patched = threading.Thread.start, ImageFile._save
    return inits, cap, list(sys.meta_path), patched, sys.gettrace(), signal.getsignal(CHECK)


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    before = state()
    yield
    assert state() == before


def test_an_interrupt_at_any_step_of_an_exemption_leaves_the_cap_working(monkeypatch):
    flock, countdown = fcntl.flock, [0]

    def interrupted(*arguments):
        flock(*arguments)
        countdown[0] -= 1
        if not countdown[0]:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(fcntl, "flock", interrupted)
    with guard.guarding_memory(detached=False) as kept:
        for step in (1, 2, 3, 4):
            with pytest.raises(KeyboardInterrupt), armed(limit(150)):
                countdown[0] = step
                with kept.uncapped():
                    pass
        with armed(limit(150)):
            (abandoned := kept.uncapped()).__enter__()
        with pytest.raises(MemoryError, match="asked for 800 MB"), armed(limit(150)):
            np.empty(10**8)
        with armed(limit(2000)):
            assert len(np.empty(10**8))
        abandoned.__exit__(None, None, None)


def test_a_codec_that_has_room_leaves_the_cap_in_force(monkeypatch):
    file = io.BytesIO()
    Image.init()  # importing its plugins is exempt too
    with armed(limit(300)):
        monkeypatch.setattr(guard.MemoryGuard, "uncapped", None)
        Image.new("RGB", (2000, 1500), "red").save(file, "JPEG", progressive=True)
        assert Image.open(file).getpixel((0, 0))[0] > 250


def grow(_row):
    held = [time.sleep(0.002) or np.ones(250_000) for _ in range(400)]
    return {"v": len(held)}


def swallow(row):
    try:
        return {"v": len(np.ones(10**8 if row["n"] == 2 else 1))}
    except Exception:
        return {"v": 0}


@pytest.mark.parametrize(("function", "words"), [(grow, "had taken"), (swallow, "asked for 800 MB")])
def test_a_map_is_stopped_in_the_users_function(function, words):
    with pytest.raises(MemoryError, match=words) as stopped, armed(limit(150), function):
        numbers(4).map(function)
    assert function.__name__ in [entry.name for entry in traceback.extract_tb(stopped.value.__traceback__)]


def test_a_process_of_num_proc_is_ended():
    with pytest.raises(MemoryError, match=r"Worker process \d+ had taken"), armed(limit(250)):
        numbers(2).map(grow, num_proc=2)


def test_any_other_error_passes_untouched():
    mine = MemoryError("my pool is full")
    for error in (KeyError("key"), mine):
        with pytest.raises(type(error)) as raised, armed(limit(150)):
            raise error
        assert raised.value is error


def test_an_inner_limit_holds_inside_a_pause_and_the_outer_one_comes_back():
    with armed(limit(400), np):
        with guard.paused():
            with pytest.raises(MemoryError), armed(limit(150)):
                np.ones(250 * 10**6, "u1")
            assert len(np.empty(10**9, "u1"))
        assert len(np.empty(250 * 10**6, "u1"))
        with pytest.raises(MemoryError):
            np.empty(10**9, "u1")


def test_a_stop_that_is_acknowledged_has_arrived_on_any_thread():
    def try_it():
        try:
            np.ones(10**8)
        except Exception as error:
            guard.acknowledge(error)

    # Only a library's broad handler is let run.
    try_it.__code__ = try_it.__code__.replace(co_filename="site-packages/library.py")
    with armed(limit(150), np):
        try_it()
        (thread := threading.Thread(target=try_it)).start()
        thread.join()
        assert len(np.ones(10**6))


def test_a_module_of_the_users_may_be_named_as_a_library_is(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", types.ModuleType("duckdb"))
    with pytest.raises(MemoryError, match="asked for 800 MB"), armed(limit(150), np):
        np.ones(10**8)


def test_a_refusal_is_not_swallowed_from_a_library_that_the_block_imports(monkeypatch, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "duckdb.py").write_text(
        "class OutOfMemoryException(Exception): pass\n"
        "def sql(): (_ for _ in ()).throw(OutOfMemoryException('(bad allocation)'))"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "duckdb", None)
    del sys.modules["duckdb"]
    with pytest.raises(MemoryError), armed(limit(150), np):
        import duckdb

        with contextlib.suppress(Exception):
            duckdb.sql()


def test_a_guard_that_has_closed_keeps_no_descriptor_for_a_sealed_fork_to_free():
    before = set(open_files())
    with armed(limit(150)):
        pass
    gc.collect()
    assert not [file for file in set(open_files()) - before if "/memguard-" in file]


def open_files():
    return [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
