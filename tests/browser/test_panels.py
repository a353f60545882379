import re
import subprocess
import sys

from playwright.sync_api import expect

from tests.browser.lab import open_lab

MARKUP = "<img src=x onerror=document.title=1>$x$"
SETUP = f"""%load_ext memguard
import time, numpy as np
from unittest.mock import patch
from datasets import Dataset, DatasetDict
# The slow job then takes ten seconds on any machine, which leaves time to interrupt it.
patch("memguard.mapping.plan.planner.Planner._workers", return_value=2).start()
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


def check_the_sliders(output):
    controls = output.locator(".memguard-sliders")
    expect(controls).to_contain_text("✕ Too big")
    size, limit = controls.get_by_label("batch_size"), controls.get_by_label("memory limit")
    size.fill("0")
    expect(controls).to_contain_text("✓ Fits")
    size.fill(size.get_attribute("max"))
    expect(controls).to_contain_text("✕ Too big")
    expect(controls.locator("pre")).to_contain_text("batch_size=None")
    limit.fill(limit.get_attribute("max"))
    expect(controls).to_contain_text("✓ Fits")


def test_a_notebook_from_its_first_run_to_its_export(tmp_path):
    with open_lab(tmp_path, width=600) as lab:
        lab.create("a.ipynb", CELLS)
        lab.run(0)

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

        expect(lab.run(3)).to_contain_text("Allowed")
        check_the_sliders(lab.run(2))  # last, so that the notebook is saved right after a profile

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
        expect(lab.cell(2).get_by_text("2,400 (all rows)").first).to_be_visible()
        check_the_sliders(lab.cell(2))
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
