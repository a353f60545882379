import json
import subprocess
import sys
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

import memguard
from memguard.core.libraries import is_library_file
from tests.helpers import assert_same, numbers


def double(row):
    return {"v": row["n"] * 2}


def test_importing_and_loading_pull_in_nothing_heavy_and_patch_nothing():
    script = """
import sys, datasets
plain = datasets.Dataset.map
import memguard
assert "IPython" not in sys.modules
from IPython import InteractiveShell
InteractiveShell.instance().run_line_magic("load_ext", "memguard")
print([name for name in ("torch", "transformers", "matplotlib") if name in sys.modules], datasets.Dataset.map is plain)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] True\n"


def test_a_report_is_plain_json_and_says_why_a_figure_is_missing():
    report = memguard.profile(numbers(50), double)
    plain = json.loads(json.dumps(report.to_dict()))
    assert isinstance(report, memguard.Report)
    assert (plain["format_version"], plain["verdict"]) == (1, "fits")
    assert report.tuned.extra_ram.low <= report.tuned.extra_ram.expected <= report.tuned.extra_ram.high
    assert report.as_written.gpu is None
    assert "no CUDA" in report.as_written.unmeasured["gpu"]
    assert "called the function on" in repr(report)


def test_a_terminal_gets_the_report_a_bar_and_the_outcome():
    script = """
import datasets, memguard, time
memguard.map(datasets.Dataset.from_dict({'n': range(300)}), lambda row: time.sleep(0.02))
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert shown.stdout == ""
    assert all(
        words in shown.stderr for words in ("Fits as written", "Plan:", "100%|", "RAM ", "Done: 300 rows")
    )


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"memory_limt": "1GB"}, TypeError, "Did you mean 'memory_limit'"),
        ({"batchsize": 3}, TypeError, "Did you mean 'batch_size'"),
        ({"memory_limit": "lots"}, memguard.MemGuardError, "'lots', which is not a size"),
        ({"memory_limit": "10MB"}, memguard.MemGuardError, "already uses"),
        ({"on_error": "ignore"}, memguard.MemGuardError, "raise, skip"),
        ({"engine": "spark"}, memguard.MemGuardError, "engine is 'spark'"),
        ({"batch_size": "big"}, memguard.MemGuardError, "batch_size is 'big'"),
        ({"output": "nowhere://bucket"}, memguard.MemGuardError, "Protocol not known"),
        ({"output": Path("s3://bucket")}, memguard.MemGuardError, "lost a slash"),
        ({"output": "out", "storage_options": {"key": "k"}}, memguard.MemGuardError, "goes with a URL"),
        ({"num_proc": -1}, ValueError, "num_proc"),
        ({"remove_columns": ["nope"]}, ValueError, "not in the dataset"),
        ({"input_columns": "nope"}, ValueError, "not in the dataset"),
        ({"keep_in_memory": True, "cache_file_name": "a/b.arrow"}, ValueError, "exclude each other"),
    ],
)
def test_bad_arguments_get_one_clear_message(arguments, kind, words):
    with pytest.raises(kind, match=words):
        memguard.map(numbers(5), double, **arguments)


def test_the_limit_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("MEMGUARD_MEMORY_LIMIT", "plenty")
    with pytest.raises(memguard.MemGuardError, match="MEMGUARD_MEMORY_LIMIT is 'plenty'"):
        memguard.map(numbers(5), double)


@pytest.mark.parametrize("data", [None, 3])
def test_what_is_no_dataset_is_named(data):
    with pytest.raises(memguard.MemGuardError, match="The data is a"):
        memguard.map(data, double)


def test_a_missing_column_and_a_bad_return_are_datasets_own_errors():
    with pytest.raises(KeyError, match="txet"):
        memguard.map(numbers(5), lambda row: row["txet"])
    with pytest.raises(TypeError, match="returns a `dict` of types"):
        memguard.map(numbers(5), lambda batch: {"v": tuple(batch["n"])}, batched=True)


@pytest.mark.parametrize("data", [Dataset.from_dict({"n": [], "m": []}), numbers(3, m=[1, 2, 3]).select([])])
def test_empty_data_gives_what_map_gives(data):
    assert_same(memguard.map(data, double, remove_columns="m"), data.map(double, remove_columns="m"))
    assert len(memguard.filter(data, double)) == 0
    assert memguard.profile(data, double).verdict == "unknown"
    assert memguard.map(DatasetDict(), double) == {}


def test_no_function_is_the_identity():
    assert_same(memguard.map(numbers(5, m=[1] * 5), remove_columns="m"), numbers(5))


def test_a_package_installed_into_any_folder_is_a_library_and_its_neighbour_is_not(tmp_path, monkeypatch):
    (tmp_path / "tool-1.dist-info").mkdir()
    (tmp_path / "tool-1.dist-info/RECORD").write_text("tool/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_library_file(str(tmp_path / "tool/__init__.py"))
    assert not is_library_file(str(tmp_path / "helpers.py"))
