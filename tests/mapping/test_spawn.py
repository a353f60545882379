"""The path for macOS and Windows, forced here."""

import ctypes
import os

import numpy as np
import pytest

import memguard
from tests.helpers import assert_same, column, numbers, saved, sentences


@pytest.fixture(autouse=True)
def _spawn(monkeypatch):
    monkeypatch.setenv("MEMGUARD_START_METHOD", "spawn")


def test_a_closure_is_mapped_in_a_new_interpreter_and_resumed(tmp_path):
    factor, data = 3, saved(sentences(40), tmp_path / "data")

    def function(row):
        return {"v": row["n"] * factor, "process": os.getpid()}

    assert os.getpid() not in column(memguard.map(data, function), "process")
    assert column(memguard.map(data, function, probe=False), "v") == list(range(0, 120, 3))
    assert memguard.last_run().resumed_rows == 40


def test_a_crash_costs_only_the_child():
    with pytest.raises(memguard.MemGuardError, match="SIGSEGV"):
        memguard.map(numbers(5), lambda row: ctypes.string_at(0), probe=False, engine="workers")


def test_seeded_draws_match_and_advance_the_generator():
    def function(row):
        return {"v": np.random.random()}

    np.random.seed(1)
    plain, after = numbers(9).map(function), np.random.random()
    np.random.seed(1)
    assert_same(memguard.map(numbers(9), function, probe=False), plain)
    assert np.random.random() == after


def test_state_runs_as_written():
    order = []
    memguard.map(numbers(9), lambda row: order.append(row["n"]))
    assert order == list(range(9))


def test_a_function_that_cannot_be_sent_falls_back_to_the_kernel(capsys):
    source = (n for n in range(9))
    assert column(memguard.map(numbers(9), lambda row: {"v": next(source)}), "v") == list(range(9))
    assert "cannot be sent to a new process" in capsys.readouterr().err


def test_what_the_notebook_set_on_a_module_arrives(tmp_path, monkeypatch):
    (tmp_path / "scales_mg.py").write_text(
        "FACTOR = 1\nclass Unit: size = 1\ndef scale(n): return n * FACTOR * Unit.size\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    scales = __import__("scales_mg")
    scales.FACTOR, scales.Unit.size = 10, 2
    ours = memguard.map(numbers(3), lambda row: {"v": scales.scale(row["n"])}, probe=False, engine="workers")
    assert column(ours, "v") == [0, 20, 40]


def test_an_object_that_pickle_changes_stays_in_the_kernel(capsys):
    class Lossy:
        factor = 1

        def __getstate__(self):
            return None

    lossy = Lossy()
    lossy.factor = 10
    assert column(memguard.map(numbers(3), lambda row: {"v": lossy.factor}), "v") == [10] * 3
    assert "finds another value in lossy" in capsys.readouterr().err
