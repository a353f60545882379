"""The magics, in a real IPython shell."""

import gc
import re

import pytest
from datasets import Dataset, DatasetDict
from IPython import InteractiveShell
from IPython.core.error import UsageError
from traitlets.config import Config

import memguard
from tests.helpers import column, numbers

PLAIN = (Dataset.map, Dataset.filter, DatasetDict.map, DatasetDict.filter)


@pytest.fixture
def shell():
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.reset()
    shell.run_line_magic("load_ext", "memguard")
    shell.user_ns.update(data=numbers(20), double=lambda row: {"v": row["n"] * 2}, DatasetDict=DatasetDict)
    yield shell
    assert (Dataset.map, Dataset.filter, DatasetDict.map, DatasetDict.filter) == PLAIN


def test_every_call_in_a_cell_is_guarded_helpers_included(shell, capsys):
    shell.run_cell("def helper(d): return d.filter(lambda row: row['v'] > 30)")
    value = shell.run_cell(
        "%%memguard\nout = helper(DatasetDict(a=data, b=data).map(double))\nlen(out['b'])"
    ).result
    assert (value, column(shell.user_ns["out"]["a"], "v")) == (4, [32, 34, 36, 38])
    assert capsys.readouterr().err.count("Done: 40 rows") == 2


def test_a_semicolon_silences_the_value(shell):
    assert shell.run_cell_magic("memguard", "", "data.map(double);  # quiet\n") is None


def test_the_line_form_keeps_braces_quotes_and_local_names(shell):
    shell.run_cell(
        "def f(mine):\n"
        "    out = %memguard run --memory-limit '8 GB' mine.map(lambda r: {'v': \"$data  {data} --x\"})\n"
        "    return out"
    )
    assert shell.user_ns["f"](numbers(2))[0]["v"] == "$data  {data} --x"


def test_profile_binds_nothing_and_lists_what_it_did_not_reach(shell, capsys):
    body = "before = 1\nout = data.map(double)\nafter = 2\nkept = out.filter(bool)\n"
    shell.run_cell_magic("memguard", "profile", body)
    shown = capsys.readouterr()
    assert {"before", "out", "after", "kept"} & set(shell.user_ns) == {"before"}
    assert "Fits as written" in shown.err
    assert shown.out.endswith("Not reached:\n  line 5: out.filter(...)\n")


def test_profile_is_not_swallowed_by_the_cells_own_handler(shell):
    shell.run_line_magic("memguard", "profile out = data.map(double)")
    shell.run_cell_magic("memguard", "profile", "try:\n out = data.map(double)\nexcept Exception:\n out = 1")
    assert "out" not in shell.user_ns


def test_a_cell_with_no_map_is_told_so(shell, capsys):
    shell.run_cell_magic("memguard", "", "x = 1")
    assert "called no Dataset.map" in capsys.readouterr().out


def test_datasets_own_nested_threaded_and_streaming_calls_pass_through(shell, capsys, without_torch):
    body = """
from concurrent.futures import ThreadPoolExecutor
encoded = data.class_encode_column("n")
with ThreadPoolExecutor() as pool:
    threaded = pool.submit(lambda: data.map(double)).result()
stream = data.to_iterable_dataset().map(double)
nested = data.select([0]).map(lambda row: {"inner": len(data.map(double))})
"""
    shell.run_cell_magic("memguard", "", body)
    shown = capsys.readouterr()
    assert shown.err.count("Done:") == 1
    assert "streaming dataset" in shown.out
    assert "memguard.map(" in shown.out
    assert (shell.user_ns["nested"][0]["inner"], next(iter(shell.user_ns["stream"]))["v"]) == (20, 0)


@pytest.mark.parametrize(
    "ending", ["raise KeyboardInterrupt", "1 / 0", "data.map(lambda row: 1 / 0)", "x = ("]
)
def test_map_is_itself_again_however_the_cell_ends(shell, ending):
    with pytest.raises((KeyboardInterrupt, ZeroDivisionError, SyntaxError)):
        shell.run_cell_magic("memguard", "", ending)


def test_options_reach_the_run(shell, tmp_path):
    line = f'--batch-size 6 --on-error=skip --no-probe --output "{tmp_path}/my out"'
    out = shell.run_cell_magic(
        "memguard", line, "data.map(lambda b: {'size': [len(b['n'])] * len(b['n'])}, batched=True)"
    )
    assert column(out, "size") == [6] * 18 + [2] * 2
    assert (memguard.last_run().report.verdict, (tmp_path / "my out" / "state.json").exists()) == (
        "unknown",
        True,
    )


def test_one_output_folder_cannot_silently_take_two_results(shell, tmp_path):
    shell.run_cell_magic("memguard", f"--output {tmp_path}/chain", "data.map(double).filter(bool)")
    with pytest.raises(UsageError, match="holds one result"):
        shell.run_cell_magic(
            "memguard", f"--output {tmp_path}/two", "a = data.map(double)\nb = data.map(double)"
        )


@pytest.mark.parametrize(
    ("line", "body", "words"),
    [
        ("--memory-limt 2GB", "1", "Did you mean --memory-limit"),
        ("--memory-limit lots", "1", "'lots', which is not a size"),
        ("--memory-limit 12 gigs", "1", "'gigs' is not a command"),
        ("--memory-limit", "1", "expected one argument"),
        ("--memory-limit 10MB", "data.map(double)", "already uses"),
        ("--batch-size 0", "1", "neither"),
        ("--on-error ignore", "1", "invalid choice"),
        ("profil", "1", "Did you mean profile"),
        ("status", "1", "takes no cell"),
        ("", "await x", "cannot await"),
        ("stauts", None, "Did you mean status"),
        ("run", None, "no statement"),
    ],
)
def test_a_bad_first_line_gets_one_clear_message(shell, line, body, words):
    with pytest.raises(UsageError, match=words):
        shell.run_line_magic("memguard", line) if body is None else shell.run_cell_magic(
            "memguard", line, body
        )


def test_help_lists_every_option(shell):
    help_text = shell.object_inspect("%%memguard")["docstring"]
    assert all(word in help_text for word in ("--memory-limit", "--no-probe", "%memguard status"))


def test_status_and_clean_show_and_free_our_disk_use(shell, capsys):
    memguard.load({"n": [1, 2]})
    gc.collect()
    for command in ("status", "clean", "status"):
        shell.run_line_magic("memguard", command)
    before, after = capsys.readouterr().out.split("Removed 1 stored run")
    assert all(word in before for word in ("RAM", "CPUs", "GPUs", "Disk"))
    assert re.search(r"Chunks  [1-9]", before)
    assert "Chunks  0 bytes" in after


def test_clean_keeps_work_that_can_be_resumed_unless_told_all(shell, capsys, store):
    for name, files in {"unfinished": ["part-0.json"], "done": ["part-0.json", "finished"]}.items():
        (folder := store / "v1" / name / "run-1").mkdir(parents=True)
        for file in files:
            (folder / file).write_text("x" * 1000)
    shell.run_line_magic("memguard", "clean")
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Removed 1 stored run (2.0 KB).",
        "Kept 1 stored run (1.0 KB) that can be resumed. %memguard clean --all deletes such work too.",
    ]
    assert [run.parent.name for run in store.glob("v1/*/run-*")] == ["unfinished"]
    shell.run_line_magic("memguard", "clean --all")
    assert list(store.glob("v1/*/run-*")) == []
