"""What each release left on users' disks, opened by today's code. Its write.py made the files."""

import json
import pickle
import shutil
from contextlib import closing
from pathlib import Path

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value, concatenate_datasets, load_from_disk
from IPython import InteractiveShell
from traitlets.config import Config

import memguard
from memguard.core.guard import crash_log
from memguard.core.store.store import Store
from memguard.mapping.reporting import reused
from memguard.mapping.summary.card import report_of
from tests.helpers import assert_same, column, limit, numbers, saved

RELEASED = Path(__file__).with_name("released") / "v0_1_0"
SECOND = RELEASED.with_name("v0_2_0")
SECOND_ROWS = {"text": ["word " * n for n in range(6)], "length": [0, 5, 10, 15, 20, 25]}
KEYS = json.loads((RELEASED / "keys.json").read_text())
INPUT = {"n": Value("int64"), "label": ClassLabel(names=["even", "odd"])}


@pytest.fixture
def old_store(store):
    return shutil.copytree(RELEASED / "store", store)


def stored_chunks(folder, key):
    with closing(Store(folder).open(key, resume=True, reuse_finished=True)) as attempt:
        return sorted(attempt.stored, key=lambda chunk: chunk.start)


def joined(chunks):
    return concatenate_datasets([Dataset.from_file(str(chunk.file)) for chunk in chunks])


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("v1/*/run-*/*") if path.is_file()}


def triple(row):
    return {"v": row["n"] * 3}


@pytest.mark.parametrize(
    ("run", "stop", "batch_size", "skipped", "name", "kind", "value"),
    [
        ("finished", 12, 4, {}, "v", "int64", lambda n: n * 2),
        ("unfinished", 4, 4, {}, "square", "int64", lambda n: n * n),
        ("skipped", 6, 1000, {3: "raised ValueError: a bad row"}, "text", "string", "row {}".format),
    ],
    ids=["finished", "unfinished", "skipped"],
)
def test_every_record_of_a_map_reads_with_its_rows(
    old_store, run, stop, batch_size, skipped, name, kind, value
):
    records = list(old_store.glob(f"v1/{KEYS[run]}/run-*/part-*.json"))
    chunks = stored_chunks(old_store, KEYS[run])
    assert len(chunks) == len(records)
    assert [n for chunk in chunks for n in range(chunk.start, chunk.stop)] == list(range(stop))
    assert {row: error for chunk in chunks for row, error in chunk.skipped.items()} == skipped
    features = Features({**INPUT, name: Value(kind)})
    for chunk in chunks:
        kept = [n for n in range(chunk.start, chunk.stop) if n not in skipped]
        assert (chunk.rows, chunk.batch_size, chunk.features) == (len(kept), batch_size, features)
        assert (chunk.returned_none, chunk.widened, chunk.borrowed) == (False, False, ())
        assert joined([chunk]).to_list() == [{"n": n, "label": n % 2, name: value(n)} for n in kept]


def test_a_filters_record_reads_with_its_indices(old_store):
    (chunk,) = stored_chunks(old_store, KEYS["filter"])
    assert (chunk.start, chunk.stop, chunk.rows, chunk.features) == (0, 12, 4, None)
    source = old_store.parent / "source"
    Dataset.from_dict({"n": list(range(10, 22))}).save_to_disk(str(source))
    kept = Dataset.from_file(str(next(source.glob("*.arrow"))), indices_filename=str(chunk.file))
    assert column(kept, "n") == [12, 15, 18, 21]


def test_the_result_of_a_load_reads(old_store):
    (file,) = old_store.glob(f"v1/{KEYS['load']}/run-*/rows.arrow")
    assert Dataset.from_file(str(file)).to_dict() == {"text": ["one", "two", "três"]}


def test_new_work_leaves_the_old_runs_and_clean_removes_those_not_in_use(old_store):
    before = contents(old_store)
    assert column(memguard.map(memguard.load({"n": [1, 2]}), triple), "v") == [3, 6]
    assert before.items() <= contents(old_store).items()

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    memguard.load_ipython_extension(shell)
    live = joined(stored_chunks(old_store, KEYS["finished"]))
    shell.run_line_magic("memguard", "clean --all")
    assert {path.parents[1].name for path in before if path.exists()} == {KEYS["finished"]}
    assert column(live, "v") == list(range(0, 24, 2))
    del live
    shell.run_line_magic("memguard", "clean --all")
    assert [path for path in before if path.exists()] == []


def test_an_output_folder_opens_and_takes_a_new_result(tmp_path):
    folder = shutil.copytree(RELEASED / "dataset", tmp_path / "moved")
    old = load_from_disk(str(folder))
    assert old.to_dict() == {"n": [0, 1, 2, 3, 4, 5], "v": [0, 2, 4, 6, 8, 10]}
    assert (old.format["type"], old.split) == ("numpy", "train")
    assert old.features == Features(n=Value("int64"), v=Value("int64"))
    memguard.map(numbers(2), triple, output=folder)
    assert load_from_disk(str(folder)).to_dict() == {"n": [0, 1], "v": [0, 3]}


def test_an_output_folder_of_splits_opens_and_takes_a_new_result(tmp_path):
    def values():
        return [(name, split.to_dict()) for name, split in load_from_disk(str(folder)).items()]

    folder = shutil.copytree(RELEASED / "dataset_dict", tmp_path / "moved")
    assert values() == [
        ("train", {"n": [0, 1, 2, 3], "v": [0, 2, 4, 6]}),
        ("test", {"n": [4, 5], "v": [8, 10]}),
    ]
    memguard.map(DatasetDict(train=numbers(2), test=numbers(1)), triple, output=folder)
    assert values() == [("train", {"n": [0, 1], "v": [0, 3]}), ("test", {"n": [0], "v": [0]})]


def json_types(value, path=""):
    """Each place in the value, with the JSON type that is there."""
    yield path, "number" if type(value) in (int, float) else type(value).__name__
    if isinstance(value, list):
        for item in value:
            yield from json_types(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            # A breakdown's keys are labels for people, and depend on what was measured.
            yield from json_types(item, f"{path}.{'*' if path.endswith('breakdown') else key}")


def test_a_report_has_every_released_key_with_its_type(untimed_probes):
    def hungry(batch):
        return {"v": [len(block) for block in [b"x" * (10**6 + n) for n in batch["n"]]]}

    released = json.loads((RELEASED / "report.json").read_text())
    report = memguard.profile(numbers(2000), hungry, batched=True, batch_size=None, memory_limit=limit(800))
    today = json.loads(json.dumps(report.to_dict()))
    for plain in (released, today):  # None where one process is as quick, which the machine decides
        arguments = plain["plan"]["map_arguments"]
        arguments["num_proc"] = arguments["num_proc"] or 1
    for name in (
        "cache_file_name",
        "new_fingerprint",
        "load_from_cache_file",
    ):  # these went with a named file
        released["plan"]["map_arguments"].pop(name, None)
    assert set(json_types(released)) - set(json_types(today)) == set()
    assert today["format_version"] == released["format_version"]


def test_a_store_with_borrowed_columns_opens_with_its_report(store):
    shutil.copytree(SECOND / "store", store)
    (key,) = (folder.name for folder in store.glob("v1/*"))
    (chunk,) = stored_chunks(store, key)
    assert (chunk.borrowed, list(chunk.features)) == (("text",), ["text", "length"])
    assert joined([chunk]).to_dict() == {"length": SECOND_ROWS["length"]}

    report = report_of(reused(Store(store).summary(key)["report"], True)).to_dict()
    released = json.loads((SECOND / "report.json").read_text())
    assert {**report, "notes": []} == {**released, "notes": [], "torch_peak": None}


@pytest.mark.parametrize("has_output", [False, True])
@pytest.mark.parametrize(
    "damage",
    [None, "text", {}, {"format_version": 2}, {"tuned": {"extra_ram": "much"}}, {"changes": [7]}],
    ids=str,
)
def test_a_stored_report_that_cannot_be_read_costs_only_the_report(store, tmp_path, has_output, damage):
    data, output = saved(numbers(5), tmp_path / "data"), tmp_path / "output" if has_output else None
    first = memguard.map(data, triple, output=output)
    (file,) = output.rglob("finished") if has_output else store.glob("v1/results/*.json")
    fields = json.loads(file.read_text())
    summary = fields if has_output else fields["summary"]
    assert memguard.last_report().to_dict().keys() <= summary["report"].keys()
    summary["report"] = {**summary["report"], **damage} if damage and isinstance(damage, dict) else damage
    file.write_text(json.dumps(fields))
    assert_same(memguard.map(data, triple, output=output), first, may_share_files=True)
    assert (memguard.last_run().resumed_rows, memguard.last_report().verdict) == (5, "unknown")


def test_a_pickled_result_with_borrowed_columns_opens(monkeypatch):
    real = datasets.table._memory_mapped_arrow_table_from_file
    monkeypatch.setattr(
        datasets.table,
        "_memory_mapped_arrow_table_from_file",
        lambda file: real(file.replace("/tmp/memguard-0.2.0", str(SECOND))),
    )
    if not hasattr(datasets, "Json"):
        pytest.skip("datasets 5.2 wrote the pickle, and older releases cannot read it")
    assert pickle.loads((SECOND / "result.pickle").read_bytes()).to_dict() == SECOND_ROWS


def test_the_second_releases_output_folder_opens_and_takes_a_new_result(tmp_path):
    folder = shutil.copytree(SECOND / "output", tmp_path / "moved")
    old = load_from_disk(str(folder))
    assert (old["train"].to_dict(), column(old["test"], "length")) == (SECOND_ROWS, [20, 25])
    memguard.map(DatasetDict(train=numbers(2), test=numbers(1)), triple, output=folder)
    assert load_from_disk(str(folder))["train"].to_dict() == {"n": [0, 1], "v": [0, 3]}


def test_a_crash_log_is_told_once(store):
    shutil.copytree(SECOND / "logbook", crash_log._home() / "dead")
    (account,) = crash_log.accounts()
    assert all(figure in account for figure in ("104 MB", "3.1 GB", "24 GB", "2026-12-30"))
    assert list(crash_log.accounts()) == []
