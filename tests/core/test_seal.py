"""A trial call has no effect on the world, however the function makes that effect."""

import ctypes
import importlib
import logging
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import memguard
from memguard.core.process import seal
from tests.helpers import column, numbers

needs_a_seal = pytest.mark.skipif(not seal.is_possible(), reason="this system cannot seal a process")


def append(folder, n):
    with open(folder / "old", "a") as file:
        file.write(f"{n} ")


def natively(folder, n):
    libc = ctypes.CDLL(None)
    libc.close(libc.creat(bytes(folder / f"native {n}"), 0o600))


def to_sqlite(folder, n):
    connection = sqlite3.connect(folder / "rows.db")
    connection.execute(f"create table t{n} (n)")
    connection.close()


EFFECTS = {
    "append": append,
    "truncate": lambda folder, n: os.truncate(folder / "old", 0),
    "rename": lambda folder, n: os.replace(folder / "old", folder / "new"),
    "remove": lambda folder, n: (folder / "old").unlink(),
    "chmod": lambda folder, n: (folder / "old").chmod(0o400),
    "touch": lambda folder, n: os.utime(folder / "old", (0, 0)),
    "link": lambda folder, n: (folder / f"link {n}").symlink_to("old"),
    "mkdir": lambda folder, n: (folder / str(n)).mkdir(),
    "copy": lambda folder, n: shutil.copy(folder / "old", folder / str(n)),
    "numpy": lambda folder, n: np.save(folder / str(n), n),
    "parquet": lambda folder, n: pq.write_to_dataset(pa.table({"n": [n]}), folder / "export"),
    "libc": natively,
    "sqlite": to_sqlite,
    "program": lambda folder, n: subprocess.run(["touch", folder / str(n)], check=True),
}


def contents(folder):
    return {
        path: (path.stat().st_mode, path.stat().st_mtime_ns, path.stat().st_size)
        for path in folder.rglob("*")
    }


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "old").write_text("kept ")
    return tmp_path / "files"


@needs_a_seal
@pytest.mark.parametrize("name", EFFECTS)
def test_a_profile_changes_no_file_even_if_the_function_swallows_errors(name, folder):
    effect, before = EFFECTS[name], contents(folder)

    def function(row):
        try:
            effect(folder, row["n"])
        except BaseException:
            return {"v": -1}
        return {"v": 1}

    report = memguard.profile(numbers(20), function)
    assert contents(folder) == before
    assert report.verdict == "unknown"


@pytest.mark.parametrize("is_sealed", [pytest.param(True, marks=needs_a_seal), False])
@pytest.mark.parametrize("first", [0, 25], ids=["every row", "late rows"])
def test_a_native_writer_writes_each_row_once(
    is_sealed, first, folder, blind_probes, monkeypatch, small_chunks
):
    if not is_sealed:
        monkeypatch.setattr(seal, "library", lambda: None)

    def export(row):
        if row["n"] >= first:
            pq.write_to_dataset(pa.table({"n": [row["n"]]}), folder / "export")

    memguard.map(numbers(40), export, writer_batch_size=4)
    assert sorted(pq.read_table(folder / "export")["n"].to_pylist()) == list(range(first, 40))


@pytest.mark.parametrize("name", ["append", "libc", "sqlite"])
def test_without_a_seal_each_effect_still_happens_once(name, folder, monkeypatch):
    monkeypatch.setattr(seal, "library", lambda: None)
    effect = EFFECTS[name]
    memguard.map(numbers(12), lambda row: effect(folder, row["n"]), writer_batch_size=4)
    if name == "append":
        assert (folder / "old").read_text().split() == ["kept", *map(str, range(12))]
    assert len(contents(folder)) == {"append": 1, "libc": 13, "sqlite": 2}[name]


def test_without_a_seal_a_listed_function_is_still_tuned(monkeypatch, small_chunks):
    monkeypatch.setattr(seal, "library", lambda: None)
    ours = memguard.map(numbers(40), lambda row: {"v": np.sqrt(row["n"] ** 2)}, writer_batch_size=4)
    assert (column(ours, "v"), memguard.last_run().report.plan.num_proc) == (list(range(40)), 2)


def test_no_datagram_leaves_a_trial_call():
    with socket.socket(type=socket.SOCK_DGRAM) as server, socket.socket(type=socket.SOCK_DGRAM) as client:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        address = server.getsockname()
        memguard.map(numbers(9), lambda row: {"v": client.sendto(bytes([row["n"]]), address)})
        assert [server.recv(1)[0] for _ in range(9)] == list(range(9))
        with pytest.raises(BlockingIOError):
            server.recv(1)


@needs_a_seal
def test_no_signal_leaves_a_trial_call():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        memguard.profile(numbers(9), partial(lambda pid, row: os.kill(pid, 9), other.pid))
        other.communicate(b"\n")
    assert other.returncode == 0


def test_what_a_pure_function_says_is_shown_once_and_in_order(capsys, small_chunks):
    memguard.map(numbers(300), lambda row: print("row", row["n"]), writer_batch_size=10)
    assert memguard.last_run().report.plan.num_proc == 2
    assert capsys.readouterr().out.splitlines() == [f"row {n}" for n in range(300)]


def test_a_helper_that_is_first_imported_inside_the_function_writes_once(folder, monkeypatch):
    (folder / "noisy_helper.py").write_text(
        f"open({str(folder / 'old')!r}, 'a').write('imported ')\nSCALE = 2"
    )
    monkeypatch.syspath_prepend(folder)
    importlib.invalidate_caches()

    def scale(row):
        import noisy_helper

        return {"v": row["n"] * noisy_helper.SCALE}

    ours = memguard.map(numbers(20), scale, writer_batch_size=4)
    del sys.modules["noisy_helper"]
    assert (column(ours, "v"), (folder / "old").read_text()) == (list(range(0, 40, 2)), "kept imported ")


def test_a_file_that_stands_for_stdout_gets_its_buffer_once(folder):
    usual, sys.stdout = sys.stdout, open(folder / "printed", "w")  # noqa: SIM115
    try:
        sys.stdout.buffer.write(b"once")
        memguard.map(numbers(20), lambda row: {"v": 1})
        sys.stdout.close()
    finally:
        sys.stdout = usual
    assert (folder / "printed").read_text() == "once"


def test_a_log_file_gets_each_row_once_and_stops_no_probe(folder, small_chunks):
    logger, handler = logging.getLogger("sealed rows"), logging.FileHandler(folder / "log")
    logger.addHandler(handler)
    memguard.map(numbers(40), lambda row: logger.warning(row["n"]), writer_batch_size=4)
    logger.removeHandler(handler)
    handler.close()
    assert (folder / "log").read_text().split() == list(map(str, range(40)))
    assert memguard.last_run().report.plan.num_proc == 2


def test_a_log_record_keeps_its_values_and_meets_the_notebooks_own_filter():
    logger, records = logging.getLogger("filtered rows"), []
    logger.addFilter(keep := lambda record: records.append((record.msg, record.tags)))
    memguard.map(
        numbers(20), lambda row: logger.warning({"n": row["n"]}, extra={"tags": [1]}), writer_batch_size=4
    )
    logger.removeFilter(keep)
    assert records == [({"n": n}, [1]) for n in range(20)]
