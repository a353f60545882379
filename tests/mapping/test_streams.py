"""A mapped stream on disk has the rows that iterating the stream's own map gives."""

import asyncio
import datetime
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import (
    Array2D,
    ClassLabel,
    Dataset,
    DatasetDict,
    Features,
    Image,
    IterableDataset,
    IterableDatasetDict,
    Value,
    interleave_datasets,
    load_dataset,
    load_from_disk,
)

import memguard
from memguard.core import clock
from memguard.core.process.pool import Pool
from memguard.mapping.stream import reader, run, segments, source
from tests.helpers import column, exists, limit, notes, numbers

pytestmark = pytest.mark.usefixtures("without_torch")
ROWS = 60


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(run, "HEAD_ROWS", 10)
    monkeypatch.setattr(reader, "_STEP_ROWS", 4)
    monkeypatch.setattr(reader, "_STEP_SECONDS", 1e9)
    monkeypatch.setattr(segments.Segments, "limits", lambda self: (25, 1e9, 1e9))


def table():
    features = Features(
        n=Value("int32"), text=Value("string"), score=Value("float32"), label=ClassLabel(names=["no", "yes"])
    )
    rows = [{"n": n, "text": f"{n:03}", "score": n / 7, "label": n % 2} for n in range(ROWS)]
    return Dataset.from_list(rows, features=features)


def typed():
    return table().to_iterable_dataset(num_shards=3)


def generated(make=lambda n: {"n": n}, rows=ROWS, **options):
    return IterableDataset.from_generator(lambda: map(make, range(rows)), **options)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if hasattr(value, "convert"):
        return np.asarray(value).tolist()
    return value.tolist() if hasattr(value, "tolist") else value


def assert_rows(ours, stream):
    expected = plain(list(stream))
    assert type(ours) is Dataset
    assert ours.cache_files
    assert plain(list(ours)) == expected
    assert not expected or ours.column_names == list(expected[0])


def in_place(row):
    row["lost"] = 1
    row["items"].append(0)
    return {"seen": json.dumps(row)}


async def doubled(row):
    await asyncio.sleep(0)
    return {"m": 2 * row["n"]}


def changed_row(row):
    row["text"] = int(row["text"])
    return row


CALLS = {
    "new values are not forced into old types": (
        typed,
        lambda row: {"score": row["score"] / 3, "n": str(row["n"]), "label": np.float64(0.5)},
        {},
    ),
    "the row itself": (typed, changed_row, {"remove_columns": "n"}),
    "batches and indices cross shards": (
        typed,
        lambda n, at: {"first": [at[0]] * len(n), "size": [len(n)] * len(n)},
        {"batched": True, "batch_size": 7, "with_indices": True, "input_columns": "n"},
    ),
    "fewer rows, and no last batch": (
        typed,
        lambda batch, by: {"n": [by * sum(batch["n"])]},
        {
            "batched": True,
            "batch_size": 8,
            "drop_last_batch": True,
            "remove_columns": ["n", "text", "score", "label"],
            "fn_kwargs": {"by": 2},
        },
    ),
    "arrays and tuples stay what they are": (
        lambda: generated(lambda n: {"x": np.arange(3) + n, "pair": (n, 1)}),
        lambda row: {"x": row["x"] * 2, "kind": type(row["pair"]).__name__},
        {},
    ),
    "a generator's floats are not rounded": (
        lambda: generated(lambda n: {"x": n / 10}, features=Features(x=Value("float32"))),
        lambda row: {"y": row["x"]},
        {},
    ),
    "changes in place": (lambda: generated(lambda n: {"items": [n]}), in_place, {}),
    "types widen": (
        generated,
        lambda row: {"late": None if row["n"] < 40 else "x", "half": 1 if row["n"] < 55 else 0.5},
        {},
    ),
    "shuffled": (lambda: typed().shuffle(seed=1, buffer_size=16).skip(3).take(50), lambda row: {"m": 1}, {}),
    "after lazy steps": (
        lambda: interleave_datasets([typed().filter(lambda row: row["n"] % 3), typed()]).map(changed_row),
        doubled,
        {},
    ),
    "formatted": (
        lambda: typed().select_columns("n").with_format("numpy"),
        lambda batch: {"m": batch["n"] * 2},
        {"batched": True, "batch_size": 5},
    ),
    "digits stay text, and floats stay exact": (
        lambda: generated(lambda n: {"sparse": {"small": 1.2e-12, "third": 1 / 3} if n > 30 else None}),
        lambda row: {"digits": "7"},
        {},
    ),
    "no rows": (lambda: typed().take(0), doubled, {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_map_gives_the_streams_own_rows(name):
    make, function, arguments = CALLS[name]
    assert_rows(memguard.map(make(), function, **arguments), make().map(function, **arguments))


def test_a_filter_gives_the_streams_own_rows_and_features():
    def late(batch, at):
        return [index > 30 and n % 2 for index, n in zip(at, batch["n"])]

    arguments = {"batched": True, "batch_size": 6, "with_indices": True}
    kept = memguard.filter(typed(), late, **arguments)
    assert_rows(kept, typed().filter(late, **arguments))
    assert kept.features == table().features
    assert memguard.filter(typed(), lambda row: False).features == table().features


def test_a_filter_may_drop_what_no_column_can_hold():
    stream = generated(lambda n: {"n": n if n % 9 else {"broken"}})
    assert column(memguard.filter(stream, lambda row: isinstance(row["n"], int)), "n") == [
        n for n in range(ROWS) if n % 9
    ]


def test_untouched_columns_keep_their_types_and_their_bytes(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    pillow.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8, 3), "u1")).save(tmp_path / "a.jpg")
    when = pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns"))
    data = Dataset.from_dict(
        {
            "image": [str(tmp_path / "a.jpg")] * 2,
            "other": [str(tmp_path / "a.jpg")] * 2,
            "hash": pa.array([2**64 - 1, 0], pa.uint64()),
            "when": when,
            "day": [datetime.date(2020, 1, 1), None],
            "grid": [[[1, 2]]] * 2,
        }
    )
    data = data.cast_column("image", Image()).cast_column("other", Image())
    data = data.cast_column("grid", Array2D((1, 2), "int16"))

    def shrink(row):
        row["other"].thumbnail((4, 4))
        return {"width": row["image"].width}

    ours = memguard.map(data.to_iterable_dataset(), shrink)
    assert ours.features == {**data.features, "width": Value("int64")}
    for name in ("image", "hash", "when", "day"):
        assert ours.data.table[name].equals(data.data.table[name])
    assert plain(ours[0]["other"]) == plain(next(iter(data.to_iterable_dataset().map(shrink)))["other"])


def test_named_features_are_those_of_the_result():
    features = Features(n=Value("int8"), sign=ClassLabel(names=["even", "odd"]), absent=Value("string"))
    ours = memguard.map(generated(), lambda row: {"sign": ["even", "odd"][row["n"] % 2]}, features=features)
    assert ours.features == features
    assert ours[3] == {"n": 3, "sign": 1, "absent": None}


def test_a_dict_of_streams_opens_from_its_folder(tmp_path):
    streams = IterableDatasetDict(test=typed().take(3), train=typed())
    ours = memguard.map(streams, doubled, output=tmp_path / "out")
    for result in (ours, load_from_disk(str(tmp_path / "out"))):
        assert isinstance(result, DatasetDict)
        for name in streams:
            assert_rows(result[name], streams[name].map(doubled))


def test_state_and_random_numbers_pass_from_segment_to_segment():
    seen = []

    def draw(row):
        seen.append(row["n"])
        return {"count": len(seen), "draw": random.random(), "late": row["n"] if row["n"] > 15 else None}

    random.seed(1)
    ours = memguard.map(generated(), draw)
    assert seen == list(range(ROWS))
    seen.clear()
    random.seed(1)
    assert_rows(ours, generated().map(draw))


def test_state_that_cannot_be_seen_is_not_lost_with_a_worker():
    def count(row):
        libc = __import__("ctypes").CDLL(None)
        if not row["n"]:
            libc.srand(1)
        return {"draw": libc.rand()}

    assert_rows(memguard.map(generated(), count), generated().map(count))


def test_rows_are_named_by_their_place_in_the_stream(pure_faults):
    def picky(row):
        if row["n"] == 41:
            os.abort()
        return {"m": 1 // (row["n"] - 33)}

    with pytest.raises(ZeroDivisionError) as raised:
        memguard.map(generated(rows=40), picky)
    assert "row 33" in raised.value.__notes__[0]
    ours = memguard.map(typed(), picky, on_error="skip")
    assert column(ours, "n") == [n for n in range(ROWS) if n not in (33, 41)]
    assert [each.row for each in memguard.last_run().skipped] == [33, 41]


def test_a_late_row_cannot_pass_the_limit():
    with pytest.raises(MemoryError, match="row 50"):
        memguard.map(
            generated(),
            lambda row: {"m": len(b"x" * (10**9 if row["n"] == 50 else 1))},
            memory_limit=limit(300),
        )


def test_a_profile_reads_only_the_first_rows_and_says_so(untimed_probes):
    report = memguard.profile(generated(rows=10**12), lambda row: clock.spend(1) or {"m": len(b"x" * 10**8)})
    assert 0.8e8 < report.as_written.extra_ram.expected < 1.3e8
    assert "first 10 rows" in report.to_dict()["summary"]
    assert report.tuned.seconds is None
    assert "length" in report.tuned.unmeasured["seconds"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batched": True, "batch_size": None}, "whole stream"),
        ({"with_rank": True}, "with_rank"),
        ({"batched": True, "batch_size": "ten"}, "batch_size"),
        ({"function": lambda row: None}, "needs a dict"),
        ({"function": lambda row: {"m": "x" if row["n"] >= 50 else [1]}}, "Column 'm'"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(arguments, cause):
    with pytest.raises((memguard.MemGuardError, TypeError), match=cause):
        memguard.map(generated(), **arguments)


def test_load_keeps_a_streams_rows_and_features():
    declared = generated(lambda n: table()[n], rows=5, features=table().features)
    streams = IterableDatasetDict(
        tables=typed(), rows=declared, none=typed().take(0), bare=typed().map(changed_row)
    )
    for name, loaded in memguard.load(streams).items():
        assert_rows(loaded, streams[name])
        assert name == "bare" or loaded.features == table().features


@pytest.mark.parametrize("late", ["7", b"7", ["7"]])
@pytest.mark.parametrize("since", [3, 18, 50])
def test_a_value_is_never_forced_into_the_type_of_earlier_rows(late, since):
    early = 7 if late == "7" else "7"
    with pytest.raises((memguard.MemGuardError, pa.ArrowException)):
        memguard.map(generated(lambda n: {"m": late if n >= since else early}), writer_batch_size=6)


def test_keys_that_only_some_rows_have_are_none_in_the_others():
    stream = generated(
        lambda n: {"meta": {"a": 1 / 3} if n < 40 else {"b": n}, **({"rare": n} if n == 31 else {})}
    )
    for kept in (memguard.filter(stream, lambda row: True), memguard.map(stream, batched=True, batch_size=4)):
        assert column(kept, "rare") == [31 if n == 31 else None for n in range(ROWS)]
        assert (kept[0]["meta"], kept[50]["meta"]) == ({"a": 1 / 3, "b": None}, {"a": None, "b": 50})


def test_json_columns_read_back_as_written():
    features = Features(content=getattr(datasets, "Json", lambda: pytest.skip("this datasets has no Json"))())
    stream = generated(lambda n: {"content": "42" if n % 2 else [{"text": "a"}]}, rows=4)
    assert_rows(ours := memguard.map(stream, features=features), stream)
    again = ours.to_iterable_dataset().filter(lambda row: True)
    assert_rows(memguard.load(again), stream)
    assert_rows(memguard.filter(again, lambda row: True), stream)


def test_load_begins_where_the_stream_stands():
    stream = typed().shuffle(seed=1, buffer_size=9)
    stream.set_epoch(3)
    assert_rows(memguard.load(stream), stream)
    rows = iter(stream := typed())
    assert [next(rows)["n"] for _ in range(25)][-1] == 24
    stream.load_state_dict(stream.state_dict())
    assert column(memguard.load(stream), "n") == list(range(25, ROWS))


def test_load_keeps_images_as_the_stream_gives_them(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    pillow.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8, 3), "u1")).save(tmp_path / "a.jpg")
    data = Dataset.from_dict({"image": [str(tmp_path / "a.jpg")]}).cast_column("image", Image())
    for features in (None, data.features):
        stream = data.to_iterable_dataset().map(
            lambda row: row["image"].thumbnail((4, 4)) or row, features=features
        )
        assert_rows(memguard.load(stream), stream)


def test_a_bad_shard_is_skipped_but_a_bad_function_is_not():
    assert len(memguard.map(generated(), lambda row: {"m": 1 / (row["n"] // 25 - 1)}, on_error="skip")) == 35
    assert memguard.last_run().skipped[0].values == "{'n': 25}"
    with pytest.raises(memguard.MemGuardError, match="58 of 60 rows failed"):
        memguard.map(generated(), lambda row: {"m": 1 / (row["n"] < 2)}, on_error="skip")


class Files:
    """A stream of ten files, and a function that fails on a late row until it is mended."""

    def __init__(self, folder):
        self.folder, broken = folder, str(folder / "broken")
        os.mkdir(broken)
        for number in range(10):
            self.write(number, 1)

        def function(row, index):
            if index == 130 and exists(broken):
                raise KeyError("not yet")
            return {"m": row["n"] * row["by"] + index}

        self.function = function

    def write(self, number, by):
        rows = (json.dumps({"n": 15 * number + n, "by": by}) for n in range(15))
        (self.folder / f"{number}.jsonl").write_text("\n".join(rows))

    def stream(self):
        found = [str(self.folder / f"{number}.jsonl") for number in range(10)]
        return load_dataset("json", data_files=found, split="train", streaming=True)

    def stop_and_resume(self, step=lambda stream: stream, between=lambda: None):
        with pytest.raises(KeyError):
            memguard.map(step(self.stream()), self.function, with_indices=True)
        os.rmdir(self.folder / "broken")
        between()
        return self.check(step)

    def check(self, step=lambda stream: stream):
        ours = memguard.map(step(self.stream()), self.function, with_indices=True)
        assert_rows(ours, step(self.stream()).map(self.function, with_indices=True))
        return memguard.last_run().resumed_rows


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    return Files(tmp_path)


def test_a_stopped_stream_resumes_from_its_own_state(files, capsys):
    assert files.stop_and_resume() == 125
    assert "from the stream's own state" in capsys.readouterr().err


def test_a_shuffled_stream_is_read_again_and_loses_no_row(files, capsys):
    assert files.stop_and_resume(lambda stream: stream.shuffle(seed=0, buffer_size=20)) == 125
    assert "the stream is read again" in capsys.readouterr().err


def test_rows_that_were_edited_meanwhile_are_done_again(files):
    assert files.stop_and_resume(between=lambda: files.write(4, 2)) == 100
    files.write(7, 3)
    assert files.check() == 125


def test_a_file_that_a_generator_opens_by_itself_is_watched(files):
    folder = str(files.folder)

    def rows():
        texts = [Path(folder, f"{number}.jsonl").read_text() for number in range(10)]
        yield from map(json.loads, "\n".join(texts).splitlines())

    files.stream = lambda: IterableDataset.from_generator(rows)
    assert files.stop_and_resume(between=lambda: files.write(4, 2)) == 100


def test_so_is_one_that_it_opens_in_a_thread(files):
    folder = str(files.folder)

    def rows():
        with ThreadPoolExecutor(2) as pool:
            for text in pool.map(Path.read_text, [Path(folder, f"{number}.jsonl") for number in range(10)]):
                yield from map(json.loads, text.splitlines())

    files.stream = lambda: IterableDataset.from_generator(rows)
    assert files.stop_and_resume(between=lambda: files.write(4, 2)) == 100


def without_repeats():
    seen = set()
    rows = ({"n": n if n < 140 else n - 80, "by": 1} for n in range(170))
    stream = Dataset.from_list(list(rows)).to_iterable_dataset()
    return stream.filter(lambda row: row["n"] not in seen and not seen.add(row["n"]))


def draining():
    waiting = list(range(150))

    def rows():
        while waiting:
            yield {"n": waiting.pop(0), "by": 1}

    return IterableDataset.from_generator(rows)


@pytest.mark.parametrize("make", [without_repeats, draining])
def test_a_stream_that_changes_as_it_is_read_makes_no_jump(files, make):
    files.stream = make
    assert files.stop_and_resume() == 125


def test_a_used_up_stream_is_not_read_a_second_time():
    def count(row):
        libc = __import__("ctypes").CDLL(None)
        if not row["n"]:
            libc.srand(1)
        return {"draw": libc.rand()}

    assert_rows(memguard.map(draining(), count), draining().map(count))


@pytest.mark.parametrize("at", [1, 25, 40])
@pytest.mark.parametrize("first", [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)], ids=str)
def test_dates_and_times_of_two_kinds_are_not_made_one(first, at):
    later = datetime.datetime(2020, 1, 1, 5, 30, tzinfo=datetime.timezone(datetime.timedelta(hours=9)))
    with pytest.raises(memguard.MemGuardError, match="one type"):
        memguard.map(generated(), lambda row: {"when": first if row["n"] < at else later})


def test_a_state_that_leads_to_other_rows_is_not_trusted(files, monkeypatch, capsys):
    def rows(shards):
        for n in (15 * shard + at for shard in shards for at in range(15)):
            yield {"n": n, "by": int(os.environ.get("LATE", 1)) if n > 110 else 1}

    files.stream = lambda: IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(10))}).take(
        150
    )
    monkeypatch.setattr(source.Identity, "now", lambda self: "the same")
    assert files.stop_and_resume(between=lambda: monkeypatch.setenv("LATE", "2")) == 100
    assert "the stream is read again" in capsys.readouterr().err


def test_stored_rows_that_no_longer_agree_are_not_reused(tmp_path):
    (factor := tmp_path / "factor").write_text("2")
    for _ in range(2):
        ours = memguard.map(generated(), lambda row: {"m": row["n"] * int(factor.read_text())})
        factor.write_text("3")
    assert column(ours, "m") == [3 * n for n in range(ROWS)]
    assert memguard.last_run().resumed_rows == 0


def test_a_function_that_reaches_outside_is_called_once_a_row(tmp_path):
    def note(row):
        with open(tmp_path / "calls", "a") as calls:
            print(row["n"], file=calls)
        return {"late": None if row["n"] < 13 else "x"}

    for _ in range(2):
        assert column(memguard.map(generated(), note), "late") == [None] * 13 + ["x"] * (ROWS - 13)
    assert (tmp_path / "calls").read_text().split() == list(map(str, range(ROWS)))
    assert any("once a row" in text for text in notes())


def test_a_longer_stream_does_not_reuse_a_ragged_last_batch():
    def sizes(batch):
        return {"size": [len(batch["n"])] * len(batch["n"])}

    for rows in (30, 45):
        stream = numbers(rows).to_iterable_dataset()
        assert_rows(
            memguard.map(stream, sizes, batched=True, batch_size=8),
            stream.map(sizes, batched=True, batch_size=8),
        )
    assert memguard.last_run().resumed_rows == 24


def test_a_plain_generator_resumes_from_its_own_state(files, capsys):
    def rows(shards):
        yield from ({"n": 15 * shard + at, "by": 1} for shard in shards for at in range(15))

    files.stream = lambda: IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(10))})
    assert files.stop_and_resume() == 125
    assert "from the stream's own state" in capsys.readouterr().err


def test_a_function_that_needs_its_whole_batch_maps_a_short_stream():
    stream, arguments = generated(rows=16), {"batched": True, "batch_size": 8}

    def place(batch):
        return {"place": list(range(8))}

    assert_rows(memguard.map(stream, place, **arguments), stream.map(place, **arguments))


def test_a_batch_of_uneven_columns_names_remove_columns():
    with pytest.raises(ValueError, match="remove_columns"):
        memguard.map(generated(), lambda batch: {"twice": batch["n"] * 2}, batched=True)


def test_workers_that_are_slow_to_start_serve_every_segment(monkeypatch):
    monkeypatch.setattr(segments, "_SLOW_START_SECONDS", -1)
    monkeypatch.setattr("memguard.mapping.plan.planner.Planner._workers", lambda *_: 1)
    started, start = [], Pool._start
    monkeypatch.setattr(Pool, "_start", lambda pool, lane: started.append(pool._server) or start(pool, lane))
    stream = generated(lambda n: {"n": n, **({"late": n} if n > 40 else {})})

    def function(row, index):
        return {"v": row["n"] + index, "late": row.get("late")}

    assert_rows(memguard.map(stream, function, with_indices=True), stream.map(function, with_indices=True))
    assert [type(server).__name__ for server in started].count("Worker") == 1


@pytest.mark.parametrize("head_rows", [10, ROWS], ids=["after the first rows", "within them"])
def test_a_table_that_the_stream_fills_reaches_kept_workers_with_a_warning(monkeypatch, head_rows):
    monkeypatch.setattr(segments, "_SLOW_START_SECONDS", -1)
    monkeypatch.setattr(run, "HEAD_ROWS", head_rows)
    monkeypatch.setattr("memguard.mapping.run.audit.Auditor.next_check", lambda *_, **__: None)
    names = {}

    def make(n):
        if n >= 30:
            names[n] = n
        return {"n": n}

    with pytest.warns(UserWarning, match="reading the stream changes names") as heard:
        ours = memguard.map(generated(make), lambda row: {"v": names.get(row["n"], -1)}, engine="workers")
    assert column(ours, "v") == [*[-1] * 30, *range(30, ROWS)]
    assert len(heard) == 1
