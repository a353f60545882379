import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.lab import open_lab

WIDGETS_7 = Path(__file__).parents[2] / ".venv-widgets7"  # make test-browser fills it
MARKUP = "<img src=x onerror=document.title=1>$x$"
SETUP = f"""%load_ext memguard
import time, numpy as np
from datasets import Dataset, DatasetDict
data = Dataset.from_dict({{"n": list(range(2400))}})
named = DatasetDict({{{MARKUP!r}: data}})
def slow(row):
    time.sleep(0.008)
    if row["n"] == 2300: raise ValueError({MARKUP!r})
    return {{"v": row["n"] * 2}}
def hungry(batch):
    return {{"v": np.ones((len(batch["n"]), 250_000)).sum(1)}}
"""
CELLS = [
    SETUP,
    "%%memguard --on-error skip\nout = named.map(slow, writer_batch_size=20)",
    "%%memguard profile --memory-limit 2GB\nout = data.map(hungry, batched=True, batch_size=None)",
    "%memguard status",
]


def rows_done(output):
    return int(re.search(r"([\d,]+) of 2,400", output.inner_text())[1].replace(",", ""))


@pytest.mark.parametrize("widgets", ["8", "7"])
def test_a_notebook_from_its_first_run_to_its_export(tmp_path, widgets):
    older = (
        {"PYTHONPATH": str(WIDGETS_7), "JUPYTER_PATH": str(WIDGETS_7 / "share/jupyter")}
        if widgets == "7"
        else {}
    )
    with open_lab(tmp_path, width=600, **older) as lab:
        lab.create("a.ipynb", [f"{SETUP}import ipywidgets; ipywidgets.__version__", *CELLS[1:]])
        expect(lab.run(0)).to_contain_text(f"'{widgets}.")

        run = lab.run(1, wait=False)
        expect(run).to_contain_text(re.compile(r"rows/s · .* left"))
        earlier = rows_done(run)
        while rows_done(run) < max(earlier + 200, 700):
            lab.page.wait_for_timeout(100)
        expect(run.locator("svg polyline")).to_be_visible()
        expect(run).to_contain_text(f"{MARKUP}: ")
        lab.command("notebook:interrupt-kernel")
        expect(run).to_contain_text("Interrupted. Run the same call again")
        expect(lab.cell(1).locator(".jp-InputPrompt")).to_have_text("[2]:")
        lab.run(1)
        expect(run).to_contain_text(
            re.compile(r"Done: 2,400 rows in and 2,399 out.*rows reused; 1 row skipped")
        )

        controls = lab.run(2).locator(".widget-vbox")
        expect(controls).to_contain_text("✕ Too big")
        slider = controls.locator(".noUi-handle, .ui-slider-handle").first
        slider.press("Home")
        expect(controls).to_contain_text("✓ Fits")
        slider.press("End")
        expect(controls).to_contain_text("✕ Too big")
        expect(controls.locator("pre")).to_contain_text("batch_size=None")
        controls.locator(".noUi-handle, .ui-slider-handle").last.press("End")
        expect(controls).to_contain_text("✓ Fits")
        expect(lab.run(3)).to_contain_text("Allowed")

        too_wide = "[...document.querySelectorAll('.memguard')].filter(e => e.scrollWidth > e.clientWidth + 1).length"
        assert lab.page.evaluate(too_wide) == 0
        assert (
            lab.page.locator(
                "img[src=x], .memguard iframe, .memguard script, .memguard mjx-container"
            ).count()
            == 0
        )

        lab.command("docmanager:save")
        lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        lab.open("a.ipynb")
        expect(lab.cell(1)).to_contain_text("Done: 2,400 rows")
        expect(lab.cell(2)).to_contain_text(re.compile("Too big as written.*whole-dataset-batch", re.DOTALL))
        lab.cell(2).get_by_text("Where the memory goes").click()
        expect(lab.cell(2).get_by_alt_text("Peak extra RAM against batch_size")).to_be_visible()
        expect(lab.cell(2).get_by_text("2,400 (all rows)")).to_be_visible()
        assert "jupyter.widget-view" not in (tmp_path / "a.ipynb").read_text()
        assert lab.foreign_requests == []

    export = [
        sys.executable,
        "-m",
        "nbconvert",
        "--to=html",
        "--template=basic",
        "--stdout",
        tmp_path / "a.ipynb",
    ]
    html = subprocess.check_output(export, text=True)
    assert all(
        words in html for words in ("Done: 2,400 rows", "whole-dataset-batch", "data:image/png", "(all rows)")
    )
