"""Each public name, argument, magic, option, variable and attribute of version 0.1.0, in use.

Later versions may add to these, and take none away. tests/training/ml/test_public_training.py has those that need torch.
"""

import inspect
import json
import os
import re
import sys
import wave

import numpy as np
import pytest
from datasets import Dataset, DatasetDict, Value, load_from_disk
from IPython import InteractiveShell
from IPython.core.error import UsageError
from traitlets.config import Config

import memguard
from memguard.mapping.rules import all_rules

pytestmark = pytest.mark.filterwarnings("ignore:memguard")

NAMES = "MemGuardError Report collator filter last_run load load_ipython_extension loader map profile"
RULES = """arrow-overflow audio-truncated audio-values batch-dependent channels-as-batch cuda-in-fork
decoder-missing disk-full gpu-batch gradients-enabled mask-covers-padding memory-leak needless-decoding
outlier-row output-in-memory padding-waste python-list-blowup removed-argument sampling-rate scattered-reads
shape-blowup thread-oversubscription too-many-workers unbatched-tokenizer unbounded-max-length
unstable-fingerprint whole-dataset-batch writer-buffer"""
LIMITS = "data, function=None, *args, memory_limit=None, gpu_memory_limit=None"
RUN = f"{LIMITS}, output=None, on_error='raise', engine='auto', probe=True, **kwargs"
SIGNATURES = {
    "map": RUN,
    "filter": RUN,
    "profile": f"{LIMITS}, **kwargs",
    "last_run": "",
    "load": "source, *, format=None, encoding=None, delimiter=None, header=None, skip_lines=None, quotes=None, "
    "keep_blank_lines=False, names=None, types=None, sampling_rate=None",
    "collator": "preprocessor=None, *, pad_values=None, pad_to_multiple_of=None",
    "loader": "dataset, batch_size, shuffle=False, *, seed=None, group_by_length=False, columns=None, "
    "collate_fn=None, **options",
    "load_ipython_extension": "ipython",
}


def test_the_names_added_since():
    first, second = (
        memguard.map(numbers(4), f, on_error="skip") and memguard.last_run() for f in (fails_at_2, double)
    )
    assert memguard.runs()[-2:] == [first, second]
    assert (first.skipped[0].values, first.skipped[0].source_row) == ("n=2", None)
    assert {"field", "media_folder"} <= inspect.signature(memguard.load).parameters.keys()
    assert {"row_timeout", "storage_options"} <= inspect.signature(memguard.filter).parameters.keys()
    report = memguard.profile(numbers(4), double)
    assert (memguard.last_report().plan, report.rewrite, bool(report.lines)) == (report.plan, None, True)


def numbers(count):
    return Dataset.from_dict({"n": list(range(count))})


def double(row):
    return {"v": row["n"] * 2}


def where(row):
    return {"pid": os.getpid()}


def fails_at_2(row):
    return {"v": 1 / (row["n"] - 2)}


@pytest.fixture
def shell():
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.reset()
    memguard.load_ipython_extension(shell)
    shell.user_ns.update(data=numbers(4), double=double, where=where, fails_at_2=fails_at_2)
    return shell


def test_the_names_and_the_rules():
    assert set(NAMES.split()) <= set(memguard.__all__) <= set(dir(memguard))
    assert set(RULES.split()) <= set(all_rules())
    assert re.match(r"\d+\.\d+\.\d+", memguard.__version__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_only_gains_optional_keywords(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    today = inspect.signature(getattr(memguard, name)).parameters
    for one in released.values():
        assert (today[one.name].kind, today[one.name].default) == (one.kind, one.default), one.name
    positional = [one.name for one in released.values() if one.kind <= one.VAR_POSITIONAL]
    assert list(today)[: len(positional)] == positional
    assert [one.name for one in today.values() if one.name not in released and one.default is one.empty] == []


def test_map_with_every_option_and_the_run_that_it_leaves(tmp_path):
    out = memguard.map(
        DatasetDict(train=numbers(4)),
        lambda row, index, scale: {"v": scale / (index - 2)},
        True,  # with_indices, as in datasets
        fn_kwargs={"scale": 2},
        memory_limit="64GiB",
        gpu_memory_limit=10**9,
        output=tmp_path / "out",
        on_error="skip",
        engine="workers",
        probe=True,
    )
    expected = {"n": [0, 1, 3], "v": [-1, -2, 2]}
    assert out["train"].to_dict() == load_from_disk(str(tmp_path / "out"))["train"].to_dict() == expected
    run = memguard.last_run()
    assert isinstance(run.report, memguard.Report)
    assert (run.extra_ram >= 0, run.seconds > 0, run.resumed_rows) == (True, True, 0)
    assert [(one.row, "ZeroDivisionError" in one.error, one.split) for one in run.skipped] == [
        (2, True, "train")
    ]


def test_filter_with_every_option(tmp_path):
    seen = []
    out = memguard.filter(
        data=["a", "bb", "", "dddd"],
        function=lambda row: seen.append(row["text"]) or 2 / len(row["text"]) <= 1,
        memory_limit=64 * 10**9,
        gpu_memory_limit="1GB",
        output=str(tmp_path / "out"),
        on_error="skip",
        engine="kernel",
        probe=False,
    )
    assert out[:] == load_from_disk(str(tmp_path / "out"))[:] == {"text": ["bb", "dddd"]}
    assert seen == ["a", "bb", "", "dddd"]
    assert [(one.row, one.split) for one in memguard.last_run().skipped] == [(2, None)]


def test_a_second_run_resumes_from_the_named_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMGUARD_CACHE_DIR", str(tmp_path / "named"))
    data = memguard.load({"n": [1, 2]})
    for resumed in (0, 2):
        out = memguard.map(data, double, batch_size="auto", on_error="raise", engine="auto")
        assert (out[:]["v"], memguard.last_run().resumed_rows) == ([2, 4], resumed)
    assert list((tmp_path / "named").glob("v1/results/*.json"))


def test_every_attribute_of_a_report(untimed_probes):
    def hungry(batch):
        return {"v": [len(block) for block in [b"x" * (10**6 + n) for n in batch["n"]]]}

    report = memguard.profile(
        numbers(20_000), hungry, batched=True, batch_size=None, memory_limit="4GB", gpu_memory_limit="1GB"
    )
    assert report.verdict == "too_big"
    for forecast in (report.as_written, report.tuned):
        for figure in (forecast.extra_ram, forecast.disk, forecast.seconds):
            assert 0 <= figure.low <= figure.expected <= figure.high
        assert (forecast.gpu, type(forecast.unmeasured["gpu"])) == (None, str)
        assert sum(forecast.breakdown.values()) == pytest.approx(forecast.extra_ram.expected, rel=0.01)
    plan = report.plan
    assert plan.batch_size < 20_000
    assert min(plan.num_proc, plan.threads, plan.writer_batch_size or 1) >= 1
    assert f"batch_size={plan.batch_size}" in plan.code
    assert numbers(1).map(hungry, **{"batched": True, **plan.map_arguments()})[0]["v"] == 10**6
    (finding,) = (one for one in report.findings if one.rule == "whole-dataset-batch")
    assert finding.message in repr(report)
    assert "batch_size" in finding.fix
    assert finding.rule in report._repr_html_()
    assert {type(change) for change in report.changes} == {str}
    plain = json.loads(json.dumps(report.to_dict()))
    assert (plain["format_version"], plain["verdict"], plain["changes"]) == (
        1,
        "too_big",
        list(report.changes),
    )
    assert (type(plain["summary"]), type(plain["notes"]), plain["free_ram"] < 4e9) == (str, list, True)


def test_the_errors():
    with pytest.raises(memguard.MemGuardError) as caught:
        memguard.map(numbers(2), lambda row: {"v": np.ones(2**45)})
    assert isinstance(caught.value, MemoryError)
    assert isinstance(caught.value.report, memguard.Report)
    with pytest.raises(memguard.MemGuardError) as caught:
        memguard.map(numbers(2), double, on_error="ignore")
    assert caught.value.report is None
    with pytest.raises(ZeroDivisionError):
        memguard.map(numbers(4), fails_at_2)
    assert memguard.profile(numbers(4), lambda row: 1 / 0).verdict == "fails"


def test_the_ray_engine_asks_for_ray(monkeypatch):
    """tests/ray runs it on a cluster."""
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(memguard.MemGuardError, match="pip install"):
        memguard.map(numbers(2), double, engine="ray")


def test_the_default_limit_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("MEMGUARD_MEMORY_LIMIT", "10MB")
    with pytest.raises(memguard.MemGuardError, match=r"limit is 10\.0 MB"):
        memguard.map(numbers(2), double)


@pytest.mark.parametrize("method", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
def test_the_start_method_comes_from_the_environment(monkeypatch, method):
    def inherits(row):
        import sys

        return {"inherited": hasattr(sys, "set_by_the_kernel")}

    monkeypatch.setenv("MEMGUARD_START_METHOD", method)
    monkeypatch.setattr(sys, "set_by_the_kernel", True, raising=False)
    assert memguard.map(numbers(1), inherits, engine="workers")[0]["inherited"] == (method == "fork")


def test_load_with_every_option(tmp_path):
    path = tmp_path / "table.dat"
    path.write_bytes('a title\n1:"да\n2:нет\n'.encode("cp1251"))
    table = memguard.load(
        path,
        format="csv",
        encoding="cp1251",
        delimiter=":",
        header=False,
        skip_lines=1,
        quotes=False,
        names=["id", "word"],
        types={"id": "string", "word": Value("large_string")},
    )
    assert table.to_dict() == {"id": ["1", "2"], "word": ['"да', "нет"]}
    assert table.features["word"] == Value("large_string")
    path.write_text("a\n\nb\n")
    assert memguard.load(source=path, format="text", keep_blank_lines=True)[:] == {"text": ["a", "", "b"]}
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
    assert memguard.load(f"{tmp_path}/*.wav", sampling_rate=4000).features["audio"].sampling_rate == 4000
    path.write_text('{"value": 1}\n')
    Dataset.from_dict({"value": [1]}).to_parquet(tmp_path / "parquet")
    with (tmp_path / "npy").open("wb") as file:
        np.save(file, [1])
    for source, kind in ((path, "jsonl"), (tmp_path / "parquet", "parquet"), (tmp_path / "npy", "npy")):
        assert memguard.load(source, format=kind)[:] == {"value": [1]}


def test_the_cell_magic_with_every_flag(shell, tmp_path):
    line = (
        f"run --memory-limit 64GB --gpu-memory-limit 1GiB --batch-size 3 --output '{tmp_path}/out' "
        "--on-error raise --engine kernel --no-probe"
    )
    body = "import os\ndata.map(lambda b: {'v': [[len(b['n']), os.getpid()]] * len(b['n'])}, batched=True)"
    out = shell.run_cell_magic("memguard", line, body)
    expected = [[size, os.getpid()] for size in (3, 3, 3, 1)]
    assert out[:]["v"] == load_from_disk(str(tmp_path / "out"))[:]["v"] == expected
    assert memguard.last_run().report.verdict == "unknown"
    out = shell.run_cell_magic("memguard", "--on-error skip --batch-size auto", "data.map(fails_at_2)")
    assert out[:]["n"] == [0, 1, 3]
    with pytest.raises(UsageError, match=r"limit is 10\.0 MB"):
        shell.run_cell_magic("memguard", "--memory-limit 10MB", "data.map(double)")


def test_the_line_magic_runs_and_both_forms_profile(shell, capsys):
    shell.run_line_magic("load_ext", "memguard")
    assert shell.run_line_magic("memguard", "run --engine workers data.map(where)")[0]["pid"] != os.getpid()
    capsys.readouterr()
    shell.run_line_magic("memguard", "profile out = data.map(double)")
    shell.run_cell_magic(
        "memguard", "profile --engine auto", "first = 1\nout = data.filter(double)\nlast = 1"
    )
    assert {"first", "out", "last"} & set(shell.user_ns) == {"first"}
    assert capsys.readouterr().err.count("Fits as written") == 2


def test_status_and_clean(shell, store, capsys, monkeypatch):
    monkeypatch.setenv("RUNPOD_CPU_COUNT", "1")
    shell.run_line_magic("memguard", "status")
    assert re.search(r"CPUs\s+1 allowed", capsys.readouterr().out)
    memguard.load(["a"])
    assert len(list(store.rglob("*.arrow"))) == 1
    shell.run_line_magic("memguard", "clean")
    assert list(store.rglob("*.arrow")) == []
