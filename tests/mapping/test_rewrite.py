"""The cell to paste, its proof and the costliest lines, in a real IPython shell."""

import os
import re
import textwrap
import time
from html import escape

import numpy as np
import pytest
from datasets import Dataset, DatasetDict, arrow_dataset

import memguard
from memguard.core import clock
from memguard.core.process import pool
from memguard.core.source.fixes import Advice, Fix
from memguard.core.units import duration_text
from memguard.mapping import planning
from memguard.mapping.profile import session
from memguard.mapping.rules import floats_cast_back
from memguard.mapping.run import first_rows, pace
from memguard.mapping.summary import wording
from memguard.notebook import magics, panel
from memguard.report.report import Forecast, Range
from tests.fake_clock import FakeClock
from tests.helpers import MB, column, limit, numbers
from tests.notebook.test_magics import shell  # noqa: F401

WIDEN = """def widen(batch):
    ids = np.array(batch['n'])
    wide = ids[:, None] + np.zeros(60_000)
    return {'v': wide.max(1)}"""
HALVE = "lambda row: {'n': float(row['n'])}"


@pytest.fixture
def run(shell, monkeypatch, untimed_probes):  # noqa: F811
    monkeypatch.setattr(planning, "_SHORTEST_PROOF", 90.0)  # a busy machine must not leave a fix untested
    shell.user_ns.update(np=np, many=numbers(3000), memguard=memguard)

    def run(cell):
        shell.run_cell(cell, store_history=True).raise_error()
        return memguard.last_report()

    run.names = shell.user_ns
    return run


@pytest.fixture
def rough_probes(untimed_probes, monkeypatch):
    """These are quicker, and enough where no figure is asserted."""
    monkeypatch.setattr(session, "_MOST_SEARCH_RAM", 40 * MB)


@pytest.mark.parametrize("with_split", [False, True])
def test_a_fix_for_several_splits_is_proven_without_hashing_the_function(
    run, rough_probes, monkeypatch, with_split
):
    kernel, update = os.getpid(), arrow_dataset.update_fingerprint

    def only_in_the_kernel(fingerprint, transform, arguments):
        assert os.getpid() == kernel or "function" not in arguments
        return update(fingerprint, transform, arguments)

    monkeypatch.setattr(arrow_dataset, "update_fingerprint", only_in_the_kernel)
    run.names.update(splits=DatasetDict(train=numbers(1500), test=numbers(20)))
    run(WIDEN.replace("(batch):", f"(batch, *names):\n    assert len(names) == {with_split:d}"))
    call = f"out = splits.map(widen, batched=True, batch_size=None, with_split={with_split})"
    report = run(f"%%memguard profile --memory-limit {limit(300)}\n{call}")
    assert [finding.proven for finding in report.findings] == [True]


def test_the_rewrite_is_the_users_cell_with_only_the_fix_changed(run):
    run(WIDEN)
    cell = """# mine
out = (
    many.shuffle(seed=1).select(range(1500))
    .map(widen, batched=True, batch_size=None)  # all
)
n = len(out)"""
    report = run(f"%%memguard profile --memory-limit {limit(300)}\n{cell}")
    assert re.sub(r"batch_size=\d+", "batch_size=None", report.rewrite) == cell
    assert [(finding.rule, finding.proven) for finding in report.findings] == [("whole-dataset-batch", True)]
    assert re.search(r"RAM from 7\d\d MB to", report.findings[0].fix)
    assert "many.shuffle(seed=1).select(range(1500))" in report.plan.code
    costliest = report.lines[0]
    assert (costliest.line, costliest.code) == (3, "wide = ids[:, None] + np.zeros(60_000)")
    assert costliest.ram == pytest.approx(1500 * 60_000 * 8, rel=0.2)
    assert {"decoding the input", "writing the result"} < {line.code for line in report.lines}
    assert report.to_dict()["rewrite"] == report.rewrite
    run(report.rewrite)
    assert column(run.names["out"], "v") == column(numbers(3000).shuffle(seed=1), "n")[:1500]


def test_a_run_keeps_its_result_as_written_and_joins_the_fixes_of_its_calls(run):
    report = run(f"%%memguard\na = data.map({HALVE})\nb = data.select([1]).map({HALVE})")
    assert (run.names["a"][1]["n"].__class__, report.findings[0].proven) == (int, True)
    run(report.rewrite)
    assert [repr(run.names[name][-1]["n"]) for name in "ab"] == ["19.0", "1.0"]


def test_a_line_magics_rewrite_replaces_only_its_line(run):
    report = run(f"before = 1\n%memguard run out = data.map({HALVE})")
    assert "before" not in report.rewrite
    assert "To paste in place of the %memguard line." in repr(report)
    assert "To paste in place of your cell." in repr(run(f"memguard.map(data, {HALVE})"))


@pytest.mark.parametrize("second", ["data.select([1]).map(", "memguard.map(data.select([1]), "])
def test_every_card_of_a_cell_offers_the_one_cell_with_all_its_fixes(run, monkeypatch, second):
    shown = {}
    monkeypatch.setattr(magics, "default_display", panel.Panel)
    monkeypatch.setattr(memguard.api, "default_display", panel.Panel)
    monkeypatch.setattr(panel._Output, "show", lambda self, text, html: shown.update({self: (text, html)}))
    report = run(f"%%memguard\na = data.map({HALVE})\nb = {second}{HALVE})")
    cards = [card for card in shown.values() if card[0]]
    assert (len(cards), report.rewrite.count("features=")) == (2, 2)
    for text, html in cards:
        assert textwrap.indent(report.rewrite, " " * 6) in text
        assert escape(report.rewrite) in html


@pytest.mark.parametrize(
    "cell",
    [
        f"before = 1\n%time out = data.map({HALVE})\nafter = before + 1",
        f"if data:\n    %time out = data.select([0, 1]).map({HALVE})\nafter = 2",
        f"%%time\n\nbefore = 1\nout = data.map(\n    {HALVE}\n)\nafter = before + 1",
        f"out = %time data.map({HALVE})\nafter = 2",
        f"é = {{}}\nif data:\n    é['a=b']=%time data.map({HALVE})\nout, after = é['a=b'], 2",
        f"out = %time  data.select_columns(['n', ]).map({HALVE},  desc= 'a b')\nafter = 2",
        f"%%time\nif data:\n    %pwd\nout = data.map({HALVE})\n!true\nafter = 2",
    ],
    ids=[
        "line",
        "indented",
        "cell",
        "assigned",
        "assigned to an item",
        "spaces that IPython changes",
        "magics inside",
    ],
)
def test_a_map_under_time_gets_its_whole_cell_with_the_magic(run, cell):
    run("%memguard on")
    try:
        rewrite = run(cell).rewrite
    finally:
        run("%memguard off")
    assert re.search(".*%time", cell)[0] in rewrite and "get_ipython" not in rewrite
    del run.names["after"]
    run(rewrite)
    assert (repr(run.names["out"][1]["n"]), run.names["after"]) == ("1.0", 2)


@pytest.mark.parametrize(
    "before",
    [
        "data = data.rename_column('n', 'm')\nrows = data",
        "splits['a'] = splits['a'].rename_column('n', 'm')\nrows = splits['a']",
        "rows = splits.pop('a').rename_column('n', 'm')\ndel data",
        "names.remove('n')\nsizes.pop('n')\nseen.remove(1)\nrows = data.rename_column('n', 'm')",
        "%time data = data.rename_column('n', 'm')\nrows = data",
        "%%time\ndata = data.rename_column('n', 'm')\nrows = data",
        "if not names:\n    data = None\nrows = data = data.rename_column('n', 'm')",
        "def rename():\n    splits['a'] = splits['a'].rename_column('n', 'm')\nrename()\nrows = splits['a']",
        "rename_data()\nrows = data",
        "rows = job.data = job.data.rename_column('n', 'm')",
        "rows = tasks[0]['a'] = tasks[0]['a'].rename_column('n', 'm')",
    ],
)
def test_a_profiles_rewrite_runs_although_the_statements_before_the_map_have_run(run, before, capsys):
    run("splits, rows = DatasetDict(a=data), None")
    run("names, sizes, seen = ['n', np.ones(2)], {'n': np.ones(2)}, {1}")
    run("class Job: pass\njob, tasks = Job(), [DatasetDict(a=data)]\njob.data = data")
    run("def rename_data():\n    global data\n    data = data.rename_column('n', 'm')")
    report = run(f"%%memguard profile\n{before}\nout = rows.map(lambda row: {{'m': float(row['m'])}})")
    assert "put back" in capsys.readouterr().out
    assert run.names["rows"].column_names == ["m"]  # which the cell only binds
    run(report.rewrite)
    assert repr(run.names["out"][1]["m"]) == "1.0"


@pytest.mark.parametrize("argument", ["desc=f'Part {len(part)}'", "remove_columns=part.column_names"])
def test_a_map_in_a_loop_gets_its_cell_although_an_argument_beside_the_function_varies(run, argument):
    run(WIDEN)
    cell = f"for part in [many]:\n    out = part.map(widen, batched=True, batch_size=None, {argument})"
    report = run(f"%%memguard profile --memory-limit {limit(300)}\n{cell}")
    assert re.sub(r"batch_size=\d+", "batch_size=None", report.rewrite) == cell != report.rewrite


def test_a_card_gives_no_figure_of_zero(run):
    text = repr(run("%%memguard profile\ndata.map(lambda row: None)"))
    assert text.count("no disk") == 2 and not re.search(r"\b0\.0 s| 0 bytes", text)
    assert "nothing to tune" in repr(run("%%memguard profile\ndata.select([]).map(double)"))


@pytest.mark.parametrize(("seconds", "expected"), [(1.71, "400 MB"), (3, "400 MB and 3.0 s")])
def test_the_advice_of_a_smaller_batch_compares_only_times_that_differ(seconds, expected):
    small, large = (
        Forecast(extra_ram=Range(ram, ram, ram), seconds=Range(took, took, took))
        for ram, took in ((400 * MB, seconds), (900 * MB, 1.7))
    )
    assert wording._compared_figures(small, large)[0] == expected


@pytest.mark.parametrize("function", ["map", "filter", "profile"])
def test_a_call_through_the_api_has_its_cells_limit(run, rough_probes, function):
    call = f"%%memguard --memory-limit {limit(300)}\nmemguard.{function}(data, lambda row: row"
    assert run(f"{call})").to_dict()["free_ram"] < 400 * MB
    own = f"memory_limit={limit(700)!r}, load_from_cache_file=False"
    assert run(f"{call}, {own})").to_dict()["free_ram"] > 400 * MB


def test_a_smaller_batch_is_not_tried_as_the_cure_for_values_that_depend_on_it(run, rough_probes):
    run(WIDEN.replace("wide.max(1)", "wide.max(1) - ids.min()"))
    cell = f"%%memguard profile --memory-limit {limit(300)}\nout = many.map(widen, batched=True)"
    fixes = {finding.rule: finding.fix for finding in run(cell).findings}
    assert "over the whole dataset" in fixes["batch-dependent"] and "batch_size=" in fixes["large-batch"]


def test_a_call_is_named_by_its_desc(run, capsys):
    run("%%memguard\na = data.map(double, desc='Doubling')\nb = data.filter(bool)")
    assert "memguard: Doubling: Done: 20 rows" in capsys.readouterr().err
    assert [each.name for each in memguard.runs()[-2:]] == ["Doubling", "filter(bool), line 3"]


def test_a_card_gives_one_time(run, monkeypatch, no_small_jobs):
    shown = []
    monkeypatch.setattr(magics, "default_display", panel.Panel)
    monkeypatch.setattr(panel._Output, "show", lambda self, text, html: shown.append(html))
    run("%%memguard\nout = many.map(double)")
    seconds, bars = duration_text(memguard.last_run().seconds), shown[-1].partition(">Time<")[2]
    assert f"rows in {seconds}" in shown[-1]
    assert re.search(r">Actual<.*?>([\d.]+ s)<", bars)[1] == seconds


def test_a_small_jobs_card_counts_its_whole_run(run, monkeypatch):
    """Its worker may have ended before the kernel's meter has looked."""
    monkeypatch.setattr(first_rows.FirstRows, "_time_limit", lambda self, pool: 60)
    monkeypatch.setattr(pool.Pool, "growth", lambda self: 70 * MB)
    report, done = run("%%memguard\nout = data.map(double)"), memguard.last_run()
    assert done.extra_ram >= report.tuned.extra_ram.expected >= 70 * MB
    assert report.tuned.seconds.expected == done.seconds > report.as_written.seconds.expected


def test_a_forecast_that_the_run_has_corrected_says_so(run, monkeypatch, no_small_jobs, capsys):
    monkeypatch.setattr(pace.Eta, "note", lambda self, *_: setattr(self, "ends_at", time.monotonic()))
    run("%%memguard\nout = many.map(double)")
    assert re.search(r"\(forecast: .* s after the first chunks, ", capsys.readouterr().err)


def test_a_fix_that_changes_the_rows_is_not_shown_as_code(run, monkeypatch):
    batching = Advice("Slow.", "Batch it.", 1, (Fix("Batches.", arguments={"batched": True}),))
    monkeypatch.setattr(floats_cast_back, "check", lambda evidence: batching)
    run.names["lists"] = Dataset.from_dict({"x": [[1, 2, 3]] * 50})
    report = run("%%memguard profile\nout = lists.map(lambda row: {'x': row['x'][:2]})")
    (finding,) = report.findings
    assert (report.rewrite, finding.proven) == (None, False)
    assert "failed: it gave 2 rows in place of 50" in finding.fix
    assert all(line.startswith("#") for line in finding.fix.splitlines())


def test_a_function_that_may_be_called_only_once_gets_no_proof(run, monkeypatch, tmp_path):
    advice = Advice("Slow.", "Write less.", 1, (Fix("Less.", arguments={"writer_batch_size": 2}),))
    monkeypatch.setattr(floats_cast_back, "check", lambda evidence: advice)
    run.names["log"] = tmp_path / "log"
    run("def f(row):\n    with open(log, 'a') as file: file.write('x')\n    return row")
    report = run("%%memguard\nout = data.map(f)")
    assert (report.rewrite, report.findings[0].proven, (tmp_path / "log").read_text()) == (
        None,
        False,
        "x" * 20,
    )
    assert report.findings[0].fix.startswith("# Untested, since the function")


def test_a_call_with_no_source_has_a_fix_and_no_rewrite():
    report = eval(f"memguard.profile(numbers(5), {HALVE})")
    assert (report.rewrite, report.findings[0].rule) == (None, "floats-cast-back")


def test_a_line_that_other_calls_share_is_not_rewritten_for_one_of_them(run, rough_probes):
    run(WIDEN + "\ndef apply(rows, function):\n    return rows.map(function, batched=True, batch_size=None)")
    for cell in ("out = apply(many, widen)", f"out = [part.map({HALVE}) for part in (data, many)]"):
        report = run(f"%%memguard profile --memory-limit {limit(300)}\n{cell}")
        assert (report.rewrite, report.findings[0].proven) == (None, True)
        assert "may be wrong for them" in report.findings[0].fix.replace("\n#", "")


def test_a_cap_on_a_batchs_rows_keeps_a_smaller_batch_out_of_the_rewrite(run, rough_probes):
    run(WIDEN + "\ndef best(batch):\n    return {'n': np.sort(widen(batch)['v'])[-100:]}")
    report = run(f"%%memguard profile --memory-limit {limit(300)}\nout = many.map(best, batched=True)")
    assert (report.verdict, report.rewrite) == ("too_big", None)
    assert "batch-dependent" in [finding.rule for finding in report.findings]


LISTS = """class Maker:
    def __init__(self):
        open(made, 'a').write('x')
        self.fill = 0.0
    def __call__(self, row):
        return {'v': np.full(20_000, self.fill).tolist()}"""


def test_an_object_from_another_cell_is_not_made_again(run, tmp_path, rough_probes):
    run.names["made"] = tmp_path / "made"
    for cell in (LISTS, "maker = Maker()\nconfig = {'function': Maker()}", "maker.fill = 2.0"):
        run(cell)
    profile = "%%memguard profile\nout = many.select(range(1000)).map"
    held = run(f"{profile}(config['function'])")
    assert (held.rewrite, all(finding.proven for finding in held.findings)) == (None, True)
    run(run(f"{profile}(maker)").rewrite)
    assert isinstance(run.names["maker"](None)["v"], np.ndarray)
    assert (run.names["out"][0]["v"][0], (tmp_path / "made").read_text()) == (2.0, "xx")


def test_arrays_keep_doubles_whole_and_are_not_proven_past_a_branch(run, rough_probes):
    run.names["times"] = Dataset.from_dict({"x": [1.7e9 + np.arange(20_000.0) + 7]}).select([0] * 300)
    profile = f"%%memguard profile --memory-limit {limit(500)}\n"
    profile += "out = times.map(lambda b: {'x': [%s for x in b['x']]}, batched=True)"
    run(run(profile.replace("%s", "x[:2]")).rewrite)
    assert run.names["out"][0]["x"] == [1_700_000_007, 1_700_000_008]
    report = run(profile.replace("%s", "x[:2] if len(x) else x + [0]"))
    assert not next(finding for finding in report.findings if finding.rule == "python-list-blowup").proven


def test_the_what_ifs_time_and_disk_follow_the_batch_size(monkeypatch):
    def pad(batch):
        clock.spend(0.01 + 0.001 * len(batch["n"]))
        longest = max(map(len, batch["x"]))
        return {"x": [row + [0] * (longest - len(row)) for row in batch["x"]]}

    FakeClock(monkeypatch)
    rows = numbers(5000, x=[[1] * (1 + n * 37 % 200) for n in range(5000)])
    explorer = memguard.profile(rows, pad, batched=True)._view.assessment.explorer
    written, alone = explorer.forecast(1000), explorer.forecast(1)
    assert alone.seconds.expected == pytest.approx(5000 * 0.011, rel=0.2)
    assert alone.disk.expected / written.disk.expected == pytest.approx(0.5, rel=0.15)
