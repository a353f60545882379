"""Who holds how much, without torch."""

import ctypes
import mmap
import weakref
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset

from memguard.core.objects import footprints
from memguard.core.objects.footprints import RAM, Sizer, footprint
from memguard.core.objects.variables import largest_variables
from tests.helpers import MB, saved


@pytest.fixture(autouse=True)
def no_time_passes(monkeypatch):
    monkeypatch.setattr(footprints, "time", SimpleNamespace(monotonic=lambda: 0.0))


def sizes(**namespace):
    return {name: round(size / MB) for name, _, size in largest_variables(namespace)}


def untouched(zeros):
    """Gives its pages back, since malloc clears them by hand in a hole that an earlier test has left."""
    start = ctypes.c_void_p(zeros.ctypes.data + -zeros.ctypes.data % mmap.PAGESIZE)
    size = ctypes.c_size_t((zeros.nbytes // mmap.PAGESIZE - 1) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED) == 0
    return zeros


def test_shared_storage_counts_once_and_for_its_owner():
    table = np.ones((10_000, 250))
    assert sizes(head=table[:5], rows=list(table), table=table, frame=pd.DataFrame(table, copy=False)) == {
        "rows": 20
    }
    assert sizes(head=table[:5], table=table, alias=table) == {"table": 20}
    assert footprint(table[:5]) == 10_000


def test_a_long_list_is_estimated_and_a_slice_of_it_is_not_counted_again():
    texts = [f"{n:0{n % 400}}" + "x" * 200 for n in range(100_000)]
    found = sizes(texts=texts, train=texts[:90_000], same=[texts[0]] * 100_000)
    assert found == {"texts": pytest.approx(46, abs=2)}


def test_what_takes_no_ram_counts_for_nothing(tmp_path):
    rows = Dataset.from_dict({"text": ["word " * 200] * 5000})
    np.save(tmp_path / "table.npy", np.ones(10**6))
    mapped = np.load(tmp_path / "table.npy", mmap_mode="r")
    zeros = untouched(np.zeros(10**7))
    assert sizes(rows=rows, on_disk=saved(rows, tmp_path / "rows"), mapped=mapped, zeros=zeros) == {"rows": 5}


def test_objects_closures_and_generators_are_followed_without_running_their_code():
    calls = []

    class Noisy(list):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

        __sizeof__ = __len__ = __iter__ = __getitem__ = __eq__ = __bool__ = lambda *_: calls.append("dunder")

    class Holder:
        __slots__ = ("inner",)
        __sizeof__ = __getattr__ = lambda *_: calls.append("dunder")

    holder, kept = Holder(), np.ones(250_000)
    holder.inner = Noisy([np.ones(500_000)] * 9)
    rows = (row for row in [np.ones(750_000)])
    assert sizes(holder=holder, function=lambda: kept, rows=rows) == {"holder": 4, "function": 2, "rows": 6}
    assert calls == []


def test_it_stops_at_its_deadline_and_keeps_nothing_alive():
    table = np.ones(10**6)
    mark = weakref.ref(table)
    assert Sizer(-1).add(table).at(RAM) == 0
    assert Sizer().add(table).at(RAM) == 8 * MB
    del table
    assert mark() is None
