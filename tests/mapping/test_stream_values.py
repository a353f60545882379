"""A value that Arrow or datasets would alter on its way to disk is kept whole, or refused."""

import datetime
import decimal
import itertools

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset, Features, Image, IterableDataset, Value

import memguard
from memguard import MemGuardError
from memguard.core.arrow import lazy_rows
from memguard.core.arrow.stream_values import Storable
from memguard.loading import python_objects
from memguard.loading.reading import Reading

pytestmark = pytest.mark.usefixtures("without_torch")
NANOSECONDS = [pd.Timestamp(1700000000123456789), pd.Timestamp(1700000000000000000)]
VALUES = [
    *(3, -1, 2**53 + 1, 0.1, True, decimal.Decimal("1.5"), "a", b"a"),
    *(np.True_, np.float16(0.75), np.float32(0.1), np.uint8(200), np.int8(-3), np.uint64(2**63 + 1)),
    *(datetime.date(2020, 1, 1), datetime.time(5), datetime.timedelta(1), pd.Timedelta(5), *NANOSECONDS),
    *(datetime.datetime(2020, 1, 1, 5), datetime.datetime(2020, 1, 1, 5, tzinfo=datetime.timezone.utc)),
]
FORMS = {
    "alone": lambda value: value,
    "in a list": lambda value: [value],
    "in an array": lambda value: np.array([value]) if isinstance(value, np.generic) else [value],
}


def stream_of(values, **options):
    return IterableDataset.from_generator(lambda: ({"v": value} for value in values), **options)


def as_a_map_writes(values):
    return pa.array(lazy_rows.typed_sequence(Storable(for_a_map=True).of_each(values, None, "v")))


def as_load_writes(values):
    return pa.concat_tables(python_objects.read_rows([{"v": value} for value in values], Reading()))["v"]


def plain(value):
    if isinstance(value, list | np.ndarray):
        return list(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def both_ways(stream):
    return [memguard.load(stream), memguard.map(stream, lambda row: {"v": row["v"]})]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("write", [as_a_map_writes, as_load_writes])
def test_no_value_is_altered_by_its_neighbour(write, form):
    for one, other in itertools.product(VALUES, VALUES):
        values = [FORMS[form](one), FORMS[form](other)]
        try:
            written = write(values)
        except (MemGuardError, pa.ArrowException, OverflowError):
            assert one is not other
        else:
            assert plain(written.to_pylist()) == plain(values)


@pytest.mark.parametrize("values", [[[0], np.full(2, 0.75, "float16")], [datetime.date(2020, 1, 1), -1]])
def test_such_a_mixture_is_refused_by_its_name(values):
    with pytest.raises(MemGuardError, match=r"v.* is sometimes .* and sometimes"):
        memguard.map(stream_of(values))


@pytest.mark.parametrize(
    ("values", "kind"), [(NANOSECONDS, None), (NANOSECONDS, "timestamp[ns]"), ([2**64 - 1, 3], "uint64")]
)
def test_nanoseconds_and_hashes_are_kept(values, kind):
    if kind == "uint64" and int(datasets.__version__.split(".")[0]) < 5:
        pytest.skip("the stream itself overflows in this datasets")
    stream = stream_of([*values, None], features=kind and Features(v=Value(kind)))
    for result in both_ways(stream):
        assert list(result) == list(stream)


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no Json")
def test_json_inside_a_list_is_read_from_a_stream_and_from_shuffled_rows():
    chats = [[{"content": "hello"}], [{"content": [{"text": "a"}]}]]
    stream = stream_of(chats, features=Features(v=datasets.List({"content": datasets.Json()})))
    for result in both_ways(stream):
        assert [row["v"] for row in result] == chats
    assert [row["v"] for row in memguard.map(result.select([1, 0]), lambda row: {"n": 1})] == chats[::-1]
    assert len(memguard.filter(stream, lambda row: False)) == 0


def test_a_streams_image_mode_does_not_undo_the_functions_conversion():
    pillow = pytest.importorskip("PIL.Image")
    stream = Dataset.from_dict({"v": [pillow.new("RGB", (4, 4))]}).to_iterable_dataset()
    stream = stream.cast_column("v", Image(mode="RGB"))

    def grey(row):
        return {"v": row["v"].convert("L")}

    with pytest.raises(MemGuardError, match="features="):
        memguard.map(stream, grey)
    assert memguard.map(stream, grey, features=Features(v=Image()))[0]["v"].mode == "L"
