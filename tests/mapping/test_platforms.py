"""Whole maps against stand-ins for Windows' files and for libraries that hold a GPU."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from datasets import IterableDataset

import memguard
from memguard.core.process.meter import Meter
from memguard.mapping.function import listed
from memguard.mapping.stream import run, segments
from tests.helpers import column, numbers, saved

# The first process that computes takes most of the card, and no other can after that.
JAX = """
import contextlib, os

class XlaRuntimeError(RuntimeError):
    pass

def double(numbers):
    with contextlib.suppress(FileNotFoundError):
        os.open("/dev/nvidia-stand-in", os.O_RDWR)
    if os.getpid() != {kernel}:
        raise XlaRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    return [2 * n for n in numbers]
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_jax_runs_in_the_kernel_that_holds_the_card(install, monkeypatch, no_small_jobs, method):
    if "jax" in sys.modules:
        pytest.skip("the real JAX is loaded")
    monkeypatch.setenv("MEMGUARD_START_METHOD", method)
    jax = install("jax.py", JAX.format(kernel=os.getpid()))

    def function(batch):
        return {"m": jax.double(batch["n"]), "size": [len(batch["n"])] * len(batch["n"])}

    ours = memguard.map(numbers(40), function, batched=True, batch_size=20)
    assert (column(ours, "m"), column(ours, "size")) == (list(range(0, 80, 2)), [20] * 40)
    assert memguard.last_report().verdict not in ("fails", "too_big")


@pytest.mark.parametrize(
    ("first", "words", "arguments"),
    [
        (0, "cudaErrorInitializationError: initialization error", {}),
        (0, "CUDA initialized before forking", {"on_error": "skip"}),
        (21, "CUDA failure 3: initialization error", {"on_error": "skip"}),
        (21, "CUDA driver initialization failed", {"on_error": "skip", "batched": True, "batch_size": 4}),
        (21, "the device is lost", {}),
    ],
)
def test_a_fork_may_be_refused_cuda_in_any_words(install, monkeypatch, blind_probes, first, words, arguments):
    monkeypatch.setattr(listed, "_LISTED", listed._LISTED | {"runtime"})
    source = f"import os\ndef start():\n    if os.getpid() != {os.getpid()}: raise RuntimeError({words!r})"
    runtime = install("runtime.py", source)

    def function(rows):
        if np.max(rows["n"]) >= first:
            runtime.start()
        return {"m": rows["n"]}

    assert column(memguard.map(numbers(30), function, **arguments), "m") == list(range(30))
    assert memguard.last_report().verdict != "fails"


def test_a_worker_sees_the_gpus_as_the_user_named_them(monkeypatch):
    """Some releases of vLLM take only numbers there."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")

    def function(row, rank):
        return {"cards": os.environ["CUDA_VISIBLE_DEVICES"]}

    assert column(memguard.map(numbers(2), function, with_rank=True, num_proc=2), "cards") == ["1,0"] * 2


def is_in_use(path):
    opened = []
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            opened.append(os.readlink(f"/proc/self/fd/{number}"))
    return path in opened or (path.endswith(".arrow") and f"{path}\n" in Path("/proc/self/maps").read_text())


@pytest.fixture
def windows(monkeypatch):
    """The kernel can neither delete nor rename a file that it has open or mapped."""
    kernel = os.getpid()

    def refusing(real):
        def change(path, *more, **options):
            folder = options.get("dir_fd")
            whole = os.path.join("" if folder is None else os.readlink(f"/proc/self/fd/{folder}"), path)
            if os.getpid() == kernel and is_in_use(whole):
                raise PermissionError(13, "The file is being used by another process", whole)
            return real(path, *more, **options)

        return change

    for name in ("unlink", "remove", "replace", "rename"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    # Python 3.10's pathlib binds these at its import.
    monkeypatch.setattr(Path, "replace", lambda old, new: os.replace(old, new) or Path(new))
    monkeypatch.setattr(Path, "unlink", refusing(Path.unlink))


def scratch_files(store):
    return [file for file in store.rglob("*.arrow") if "scratch-" in str(file)]


@pytest.fixture
def segments_on_disk(monkeypatch, without_torch):
    monkeypatch.setattr(run, "HEAD_ROWS", 10)
    monkeypatch.setattr(segments.Segments, "limits", lambda self: (10, 1e9, 1e9))
    monkeypatch.setattr(segments.Segments, "ram_for_input", 0)


def mapped_stream(rows, **arguments):
    stream = IterableDataset.from_generator(lambda: ({"n": n} for n in range(rows)))
    return column(memguard.map(stream, lambda row: {"m": row["n"]}, **arguments), "m")


def test_a_streams_segments_do_not_pile_up_on_windows(windows, segments_on_disk, store, monkeypatch):
    counts, note = [], segments.Segments.note
    monkeypatch.setattr(
        segments.Segments, "note", lambda *given: counts.append(len(scratch_files(store))) or note(*given)
    )
    assert mapped_stream(50, probe=False) == list(range(50))
    assert counts[4] <= counts[1], counts


def test_a_streams_stored_rows_are_checked_and_reused_on_windows(windows, segments_on_disk):
    assert [mapped_stream(10), mapped_stream(10)] == [list(range(10))] * 2
    assert memguard.last_run().resumed_rows == 10


@pytest.mark.parametrize(("probe", "output"), [(True, None), (False, "out")])
def test_a_map_on_windows_leaves_no_scratch_file(windows, store, tmp_path, small_chunks, probe, output):
    data = saved(numbers(30), tmp_path / "data")
    arguments = {"probe": probe, "writer_batch_size": 10, "output": output and tmp_path / output}
    assert column(memguard.map(data, lambda row: {"m": row["n"]}, **arguments), "m") == list(range(30))
    assert scratch_files(tmp_path) == []


@pytest.mark.parametrize(("num_proc", "is_shared"), [(None, True), (2, False)])
def test_a_slow_import_is_done_once_in_the_kernel_where_plain_map_would_do_it_there(
    install, monkeypatch, num_proc, is_shared
):
    seconds = 30 if is_shared else 0.5
    install(
        "slow_to_load.py", f"import os, time\ntime.sleep(0 if os.getpid() == {os.getpid()} else {seconds})"
    )
    library = install("lazy_library.py", "def double(n):\n    import slow_to_load\n    return 2 * n")
    del sys.modules["slow_to_load"]
    monkeypatch.setattr(listed, "_LISTED", listed._LISTED | {"lazy_library"})
    monkeypatch.setattr(Meter, "is_near", False)
    ours = memguard.map(numbers(40), lambda row: {"v": library.double(row["n"])}, num_proc=num_proc)
    assert column(ours, "v") == list(range(0, 80, 2))
    assert ("slow_to_load" in sys.modules) == is_shared
