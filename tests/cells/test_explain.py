"""The card of an out-of-memory error, in a real kernel with no torch."""

import re
import subprocess
import sys

import pytest

from benchmarks import explain
from benchmarks.explain import Case
from memguard.cells.explain import rules
from memguard.core.units import parse_size
from tests.cells.explained import CASES, assert_explained, chosen, start_kernel

MERGE = next(case for case in CASES if case.cause == "merge-on-repeated-keys")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with start_kernel("data", folder := tmp_path_factory.mktemp("explain")) as kernel:
        kernel.folder = folder
        yield kernel


def attempt(kernel, cell, *before):
    return explain.attempt(kernel, Case("", before=[*MERGE.before, *before], cell=cell))


@pytest.mark.parametrize("case", chosen("data"), ids=lambda case: case.title)
def test_a_cell_gets_its_cause_and_its_rewrite_gives_the_stated_result(kernel, case):
    if re.search("sklearn|scipy", "".join(case.before)):
        pytest.importorskip("sklearn")
    assert_explained(kernel, case)


def test_each_rule_has_a_file_a_near_miss_and_a_row_in_the_manual():
    files = {path.stem.replace("_", "-") for path in rules.FOLDER.glob("[a-z]*.py")}
    assert files == set(rules.ORDER) == {rule for case in CASES for rule in case.near.split()}
    manual = (rules.FOLDER.parents[3] / "docs" / "errors.md").read_text()
    assert rules.table() in manual


def test_with_no_rule_there_are_facts_that_add_up_and_no_advice(kernel):
    cell = "def double(text):\n    return double(text + text)\ndouble('a')"
    shown = attempt(kernel, cell, "kept = np.ones(5_000_000)").shown
    used, *shares = (
        parse_size(size, "") for size in re.findall(r"^(?:RAM:)? +([\d.]+ .B) ", shown, re.MULTILINE)
    )
    assert sum(shares) == pytest.approx(used, rel=0.02)
    assert "40 MB  kept (ndarray)" in shown
    assert "text in double (str)" in shown
    assert "Fix" not in shown


def test_the_proof_changes_no_variable_and_no_file(kernel):
    explain.prepare(kernel, MERGE)
    execution = kernel.run("joined = orders.merge(events, on='customer')\njoined.to_csv('joined.csv')")
    assert "as far as line 2, which writes to" in execution.text
    assert not (kernel.folder / "joined.csv").exists()
    assert kernel.value("'joined' in globals()") is False


def test_a_rewrite_that_fails_its_proof_is_not_offered(kernel):
    outcome = attempt(kernel, "joined = orders.merge(events, on='customer')\nassert len(joined) > 10**6")
    assert (outcome.rule, outcome.rewrite) == ("merge-on-repeated-keys", None)


def test_a_proof_that_runs_out_of_time_leaves_the_cell_marked_untested(kernel):
    kernel.must_run("_proof.SECONDS = 1")
    try:
        explain.prepare(kernel, MERGE)
        kernel.must_run("import time; kernel_pid = os.getpid()")
        text = kernel.run(
            "time.sleep(60 * (os.getpid() != kernel_pid))\norders.merge(events, on='customer')"
        ).text
    finally:
        kernel.must_run("_proof.SECONDS = 120")
    assert "Untested: " in text
    assert kernel.value("_memguard.last_report().findings[0].proven") is False


def test_the_rewrite_keeps_magics_and_says_what_runs_twice(kernel):
    cell = "%config Completer.greedy = False\norders['amount'] *= 2\njoined = orders.merge(events, on='customer')"
    outcome = attempt(kernel, f"%%memguard\n{cell}")
    assert outcome.rewrite == cell.replace("(events", "(events.drop_duplicates('customer')")
    assert "`orders['amount']` was changed before the error, and pasting changes it again" in outcome.shown


def test_the_card_shows_a_column_name_as_text(kernel):
    explain.prepare(
        kernel, Case("", before=["df = pd.DataFrame({'<b>id': [f'T{n}' for n in range(30_000)], 'c': 'x'})"])
    )
    (card,) = kernel.run("pd.get_dummies(df)").of_type("display_data")
    assert "&lt;b&gt;id" in card["data"]["text/html"]
    assert "<b>" not in card["data"]["text/html"]


@pytest.mark.parametrize("step", ["find_holders", "find_cause", "draft_of", "keep"])
def test_a_fault_in_explaining_leaves_the_error_and_frees_its_frames(kernel, step):
    explain.prepare(kernel, MERGE)
    kernel.must_run(
        f"import weakref, memguard.cells.explain.explainer as module; usual = module.{step}; module.{step} = None\n"
        "def join():\n    global mark\n    local = np.ones(9); mark = weakref.ref(local)\n"
        "    return orders.merge(events, on='customer')"
    )
    try:
        execution = kernel.run("join()")
    finally:
        kernel.must_run(f"module.{step} = usual")
    assert execution.error == "MemoryError"
    assert "This line asked for" in execution.text
    assert kernel.value("mark() is None")


def test_free_releases_outputs_and_tracebacks_but_no_variable(kernel):
    explain.prepare(
        kernel, Case("", before=["np.ones(5_000_000)", "mine = np.ones(4_000_000)\nmine", "_ = _7 = [1]"])
    )
    kernel.run("def fail():\n    local = np.ones(6_000_000)\n    return 1 / 0\nfail()")
    status = kernel.must_run("%memguard status").text
    assert re.search(
        r"48 MB  an earlier error's traceback\n +40 MB  IPython's Out\[\d+\].*\n +32 MB  mine", status
    )
    assert parse_size(re.search(r"Freed (.*) of RAM", kernel.must_run("%memguard free").text)[1], "") > 80e6
    assert kernel.value("(len(mine), _, _7, Out)") == (4_000_000, [1], [1], {})


def test_a_script_gets_the_same_as_text_after_its_traceback(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import numpy as np\nflat = np.ones(30_000)\nprint(flat.reshape(-1, 1)[:9].size)\ncolumn = flat[:, None]\n"
        "gap = column - flat\n"
    )
    command = [sys.executable, "-m", "memguard", "--memory-limit", "1GB", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "9\n")
    traceback, card = done.stderr.split("\nmemguard: Out of RAM")
    assert "MemoryError" in traceback
    assert "Cause (broadcast)" in card
    assert "+ gap = column.squeeze(-1) - flat" in card


def test_a_rewrite_says_that_it_adds_to_an_earlier_list_again(kernel):
    cell = "for turn in range(2):\n    counts.append(turn)\n    joined = orders.merge(events, on='customer')"
    assert "`counts` keeps what was added before the error" in attempt(kernel, cell, "counts = []").shown
    assert "keeps what was added" not in attempt(kernel, f"counts = []\n{cell}").shown


def test_a_list_that_goes_with_its_function_leaves_room_for_the_proof(kernel):
    loop = "for n in range(30):\n        kept.append(np.ones((1200, 1200))[:2])"
    outcome = attempt(kernel, f"def corners():\n    kept = []\n    {loop}\ncorners()")
    assert (outcome.rule, outcome.is_proven) == ("growing-list", True), outcome.shown


def test_a_while_loop_may_never_end(kernel):
    outcome = attempt(kernel, "pages = []\nwhile True:\n    pages.append(np.ones(500_000))")
    assert "Check that the `while` on line 2 ever ends." in outcome.shown


def test_an_array_has_one_size_though_numpy_rounds_it(kernel):
    shown = attempt(kernel, "table = np.ones((16_000, 16_000))").shown  # NumPy says 1.91 GiB, or 2.051 GB
    assert "2.0 GB was asked for" in shown and "takes 2.0 GB" in shown


@pytest.mark.parametrize(
    ("cell", "rule", "may_only_reserve"),
    [
        ("orders.merge(events, on='customer')", "merge-on-repeated-keys", False),
        ("np.ones((9000, 9000))", "huge-array", False),
        ("np.zeros((9000, 9000))", "huge-array", True),
        ("bytes(600_000_000)", None, True),
    ],
)
def test_only_a_request_that_may_stay_unfilled_is_told_to_raise_the_limit(
    kernel, cell, rule, may_only_reserve
):
    explain.prepare(kernel, MERGE)
    (error,) = kernel.run(cell).of_type("error")
    assert kernel.value("[each.rule for each in _memguard.last_report().findings]") == (
        [rule] if rule else []
    )
    assert ("If it only reserves" in error["evalue"]) == may_only_reserve
