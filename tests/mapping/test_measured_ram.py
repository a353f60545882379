"""The RAM that a map is said to take is its own, and our run adds little to it."""

import sys
import time

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset, Value

import memguard
from memguard.core.arrow import headers
from memguard.core.patching import after_imports
from memguard.mapping.profile import symptoms
from tests.helpers import MB, afresh, assert_same, column, limit, numbers, saved


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("mapped") / "large.npy", np.ones(300 * MB, np.uint8))
    yield str(path)
    path.unlink()


@pytest.mark.parametrize("way", ["first rows", "probes", "kernel"])
def test_a_file_that_the_function_maps_and_unmaps_is_no_ram(request, large_file, way):
    seen = []

    def read(row):
        values = np.load(large_file, mmap_mode="r")
        total = int(values[::4096].sum())
        time.sleep(0.12)  # longer than any poll
        if way == "kernel":
            seen.append(total)
        return {"v": total}

    if way != "first rows":
        request.getfixturevalue("no_small_jobs")
    ours = memguard.map(numbers(3), read, memory_limit=limit(200))
    assert column(ours, "v") == [73_243] * 3
    assert len(seen) == (3 if way == "kernel" else 0)
    assert memguard.last_run().extra_ram < 100 * MB
    assert memguard.last_report().verdict == "fits"


def test_one_rows_spike_is_not_blamed_on_the_writer(untimed_probes):
    def spike(row):
        return {"v": len(np.ones(80 * MB if row["n"] % 8 == 5 else 1, np.uint8))}

    breakdown = memguard.profile(numbers(40), spike).as_written.breakdown
    assert breakdown["working memory"] > 50 * MB
    assert breakdown.get("writer buffer", 0) < 20 * MB


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    rows = numbers(100, blob=[bytes([1 + n]) * 2 * MB for n in range(100)])
    return saved(rows, tmp_path_factory.mktemp("blobs"))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_per_row_map_holds_few_heavy_rows_at_once(blobs, is_shuffled):
    def first_byte(row):
        return {"v": row["blob"][0]}

    data = blobs.shuffle(0) if is_shuffled else blobs
    ours = memguard.map(data, first_byte, remove_columns="blob", load_from_cache_file=False)
    assert memguard.last_run().extra_ram < 150 * MB
    assert_same(ours, afresh(data.map, first_byte, remove_columns="blob"))


def test_a_heavy_column_that_is_read_and_kept_comes_out_whole(blobs):
    def first_byte(row):
        return {"v": row["blob"][0]}

    data = blobs.select([7, 3, 9, 1, 8, 0, 5])
    assert_same(memguard.map(data, first_byte), afresh(data.map, first_byte))


def test_timing_a_shuffled_read_fetches_few_heavy_rows(blobs, monkeypatch):
    fetched, fetch = [], Dataset.__getitem__
    shuffled = blobs.shuffle(0)
    monkeypatch.setattr(Dataset, "__getitem__", lambda *given: fetched.append(fetch(*given)) or fetched[-1])
    symptoms.gather_seconds(shuffled)
    assert 0 < sum(table.nbytes for table in fetched) < 20 * MB


def test_sizing_a_column_of_bytes_imports_no_decoder_that_needs_torch(monkeypatch):
    asked = []
    monkeypatch.delitem(sys.modules, "torchcodec", raising=False)
    monkeypatch.delitem(sys.modules, "torchcodec.decoders", raising=False)
    with after_imports(asked.append, lambda name: None):
        assert headers.media_reader(Value("binary"), pa.chunked_array([[b"no media"]])) is None
    assert "torchcodec" not in asked
