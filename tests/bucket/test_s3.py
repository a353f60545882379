"""Against a real S3-compatible server."""

import itertools
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import fsspec
import nbformat
import pytest
from datasets import IterableDataset, load_dataset, load_from_disk

import memguard
from benchmarks import streams
from benchmarks.bucket import SECRET
from benchmarks.kernel import Kernel
from memguard.core.store import transfers
from memguard.mapping.stream import segments
from notebooks.execute import execute, shown
from tests.helpers import column, numbers, wait_until

CELL = """
import itertools, os, time
import memguard
from datasets import IterableDataset
from memguard.mapping.stream import segments

def limits(self, counts=itertools.count()):
    if next(counts) == 4 and os.environ.get("AWAITS_ITS_END"):
        time.sleep(600)
    return 600, 1e9, 1e9
segments.Segments.limits = limits

def rows(shards):
    yield from ({"n": 100 * shard + n} for shard in shards for n in range(100))

stream = IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(40))})
result = memguard.map(stream, lambda row: {"m": 2 * row["n"]}, output="s3://bucket/killed")
print("reused", memguard.last_run().resumed_rows)
"""


def records(server, name):
    found = fsspec.filesystem("s3", skip_instance_cache=True, **server.options).find(f"bucket/{name}/chunks")
    return sum(path.endswith(".json") for path in found)


def when(condition, action):
    """The condition is looked at rarely, since each look makes a client."""
    thread = threading.Thread(
        target=lambda: (wait_until(lambda: time.sleep(0.3) or condition(), 120), action())
    )
    thread.start()
    return thread


def test_a_stream_ten_times_the_limit_goes_to_the_bucket(server, tmp_path):
    figures = streams.measure(tmp_path, limit=400 * 10**6, kept_share=0.1)
    assert figures.is_equal
    assert figures.read >= 10 * figures.limit >= 10 * figures.ram
    assert figures.disk <= 1.2 * figures.result


def test_a_killed_kernel_resumes_with_its_disk_wiped(server, tmp_path, store):
    with Kernel(tmp_path, AWAITS_ITS_END="1") as kernel:
        killer = when(lambda: records(server, "killed") >= 3, lambda: os.kill(kernel.pid, signal.SIGKILL))
        assert kernel.run(CELL).died
        killer.join()
    with pytest.raises(FileNotFoundError):
        load_from_disk("s3://bucket/killed", storage_options=server.options)
    shutil.rmtree(store)
    with Kernel(tmp_path) as kernel:
        text = kernel.run(CELL).text
    assert "from the stream's own state" in text
    assert int(text.rpartition("reused ")[2]) > 0
    fsspec.filesystem("s3", **server.options).invalidate_cache()
    result = load_from_disk("s3://bucket/killed", storage_options=server.options)
    assert column(result, "m") == list(range(0, 8000, 2))


@pytest.mark.parametrize("comes_back", ["during the run", "afterwards"])
def test_nothing_is_lost_when_the_server_stops(server, monkeypatch, tmp_path, comes_back):
    name, restart, counts = comes_back.split()[0], threading.Thread(target=server.start), itertools.count()

    def limits(self):
        if next(counts) == 5:  # halfway
            server.stop()
            if name == "during":
                restart.start()
        return 10, 1e9, 1e9

    monkeypatch.setattr(segments.Segments, "limits", limits)

    def called(row):
        with open(tmp_path / "calls", "a") as calls:
            print(row["n"], file=calls)
        return {"m": 2 * row["n"]}

    def run():
        stream = IterableDataset.from_generator(lambda: ({"n": n} for n in range(100)))
        memguard.map(stream, called, output=f"s3://bucket/{name}", storage_options=server.options)

    generator = random.getstate()
    with monkeypatch.context() as patch:
        patch.setattr(transfers, "STALL_SECONDS", 2)
        if name == "during":
            run()
        else:
            patch.setattr(transfers, "RETRY_SECONDS", 0)
            with pytest.raises(memguard.MemGuardError, match="finished rows are kept"):
                run()
    if name == "during":
        restart.join()
    else:
        server.start()
        run()
    assert (tmp_path / "calls").read_text().split() == list(map(str, range(100)))
    assert random.getstate() == generator
    result = load_from_disk(f"s3://bucket/{name}", storage_options=server.options)
    assert column(result, "m") == list(range(0, 200, 2))


@pytest.mark.parametrize(
    ("url", "secret"), [("s3://bucket/keys", "wrong-secret"), ("s3://absent/keys", SECRET)]
)
def test_a_wrong_key_or_bucket_is_reported_before_any_work(server, url, secret):
    with pytest.raises(memguard.MemGuardError, match=f"Could not .* {url}: ") as raised:
        memguard.map(
            numbers(3), lambda row: 1 / 0, output=url, storage_options={**server.options, "secret": secret}
        )
    assert secret not in str(raised.value)
    assert not (server.folder / "absent").exists()


def test_story_d_goes_from_voice_files_to_the_bucket_to_training(server, monkeypatch, tmp_path):
    monkeypatch.setenv("CUBES_URL", "s3://bucket/cubes")
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/story_d_large_tensor_file.ipynb", 4)
    notebook.cells = [cell for cell in notebook.cells if cell.id.startswith("voices")]
    nbformat.write(notebook, tmp_path / "voices.ipynb")
    text = "\n".join(map(shown, execute(tmp_path / "voices.ipynb").cells))
    first, last = (float(line.split()[-1]) for line in text.splitlines() if line.startswith("epoch"))
    assert last < first
    assert len(load_from_disk("s3://bucket/cubes", storage_options=server.options)) == 200


def test_a_function_and_its_stream_may_read_from_the_bucket_too(server):
    options = dict(server.options)
    files = fsspec.filesystem("s3", **options)
    files.pipe_file("bucket/in/rows.jsonl", b'{"n": 1}\n{"n": 2}')
    stream = load_dataset(
        "json", data_files="s3://bucket/in/rows.jsonl", storage_options=options, streaming=True
    )
    memguard.map(
        stream["train"],
        lambda row: {"size": len(files.cat_file("bucket/in/rows.jsonl"))},
        output="s3://bucket/both",
        storage_options=options,
    )
    assert load_from_disk("s3://bucket/both", storage_options=server.options)[:] == {
        "n": [1, 2],
        "size": [17, 17],
    }
