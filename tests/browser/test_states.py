"""What each state of a panel shows at a glance, in a narrow window."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.lab import open_lab
from tests.browser.states import NUMBER, PATIENT, SETUP, STATES


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with open_lab(tmp_path_factory.mktemp("lab"), width=600) as lab:
        lab.create("a.ipynb", [SETUP, *STATES.values(), PATIENT])
        lab.run(0)
        assert lab.run(len(STATES) + 1).inner_text() == ""
        yield lab


@pytest.fixture
def store():
    """The server outlives each test, and has a store of its own."""


def seen(lab, name, last_words):
    """Only what is not folded away."""
    output = lab.run(NUMBER[name])
    expect(output).to_contain_text(last_words)
    return output.inner_text()


def test_calls_that_are_fine_take_a_line_each_with_their_names_and_rows(lab):
    text = seen(lab, "chain", "map(double), line 2: Done")
    assert re.search(
        r"filter\(keep\), line 2: Done: 3,500 rows in and 3,150 out.*\n.*twice, line 2: Done", text
    )
    assert lab.cell(NUMBER["chain"]).locator(".jp-OutputArea").bounding_box()["height"] < 200


def test_a_skipped_row_is_shown_with_its_error_its_values_and_its_source(lab):
    text = seen(lab, "skip", "[0, 1, 0]")
    assert "Skipped row 1,110 of this call's input, split 'train' (row 1,234 of the table behind it" in text
    assert re.search(r"ValueError: could not convert.*n=1234, text='n/a'", text)


def test_a_function_that_raises_shows_a_failure(lab):
    text = seen(lab, "raises", "Traceback")
    assert "✕ Stopped: ValueError raised on row 1,110 of this call's input (row 1,234 of the table" in text


def test_a_rescue_opens_with_its_outcome_and_has_the_rewrite(lab):
    text = seen(lab, "rescue", "Done: 3,500 rows")
    assert text.index("✓ Done") < text.index("Too big as written") < text.index("+ out = data.map(")
    cell = lab.cell(NUMBER["rescue"])
    cell.get_by_text("The whole cell").click()
    cell.locator("details[open] pre").click()
    selected = lab.page.evaluate("getSelection().toString()")
    assert re.fullmatch(r"out = data.map\(spectrum, batched=True, batch_size=\d+\)\s*", selected)


def test_a_profile_shows_the_costliest_line_and_one_set_of_figures(lab):
    text = seen(lab, "profile", "Try other settings")
    assert re.search(r"2\.\d GB[^\n]*\s*[^\n]*\s*11\s*waves = np.sin", text), text
    sliders = lab.cell(NUMBER["profile"]).locator(".memguard-sliders")
    expect(sliders.locator("[data-slot]").first).to_have_text("3,500 (all rows)")
    expect(sliders.locator("pre")).to_contain_text("batch_size=None")


def test_a_stopped_cell_and_the_help(lab):
    assert "MemoryError: This line asked for 1.1 GB" in seen(lab, "stopped", "memguard stopped it")
    assert "--memory-limit SIZE" in seen(lab, "help", "%memguard on")


def test_a_cell_that_fails_with_a_finding_shows_the_fix_once(lab):
    assert seen(lab, "finding", "Traceback").count("remove_columns=") == 1


def test_an_interrupt_says_when_a_rerun_starts_afresh(lab):
    output = lab.run(NUMBER["interrupted"], wait=False)
    expect(output).to_contain_text("rows/s")
    lab.command("notebook:interrupt-kernel")
    expect(output).to_contain_text("A rerun starts afresh, since the function draws random numbers")
    expect(output).to_contain_text("KeyboardInterrupt")


def test_why_a_function_runs_as_written_is_shown_before_its_rows_run_and_in_the_report(lab):
    (hold := lab.folder / "hold").touch()
    try:
        output = lab.run(NUMBER["fallback"], wait=False)
        expect(output).to_contain_text("Runs as written", use_inner_text=True)
        assert "Done" not in output.inner_text()
    finally:
        hold.unlink()
    expect(output).to_contain_text(
        re.compile("Done: 3,500 rows.*changes file", re.DOTALL), use_inner_text=True
    )


def test_a_gpu_panel(lab):
    text = seen(lab, "gpu", "Done: 3,500 rows")
    assert all(words in text for words in ("GPU: about 51 GB of 14.7 GB", "gpu-batch"))


def test_a_restart_leaves_how_far_the_run_got_and_what_to_do(lab):
    output = lab.run(NUMBER["restarted"], wait=False)
    expect(output).to_contain_text("rows/s")
    hint, left = output.get_by_text("run the cell again"), output.get_by_text(re.compile("rows/s"))
    expect(hint).to_have_css("font-size", "0px")
    os.kill(int((lab.folder / "pid").read_text()), signal.SIGKILL)  # and Jupyter restarts it
    expect(left).to_have_css("font-size", "0px")
    expect(hint).not_to_have_css("font-size", "0px")
    expect(output).to_contain_text(re.compile(r"[\d,]+ of 3,500"))
