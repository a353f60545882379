"""Photograph each state of the panels, in both themes.

python -m tests.browser.screenshots FOLDER [WIDTH [STATE ...]]    docs/panel.png is its rescue-Light.png, at a width of 1000
"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.lab import open_lab
from tests.browser.states import NUMBER, SETUP, STATES


def main(target, width="600", *names):
    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), int(width), scale=1.5) as lab:

        def photograph(number, name):
            lab.page.wait_for_timeout(500)
            for theme in ("Dark", "Light"):
                lab.theme(theme)
                lab.cell(number).screenshot(path=f"{target}/{name}-{theme}.png")

        lab.create("a.ipynb", [SETUP, *STATES.values()])
        lab.run(0)
        lab.page.add_style_tag(content=".jp-cell-toolbar {display: none}")
        for name, number in ((name, NUMBER[name]) for name in names or NUMBER):
            is_long = name in ("interrupted", "restarted")
            output = lab.run(number, wait=not is_long)
            if is_long:
                expect(output).to_contain_text("rows/s", timeout=60_000)
                photograph(number, "live")
                lab.command("notebook:interrupt-kernel")
                expect(output).to_contain_text("KeyboardInterrupt", timeout=60_000)
            photograph(number, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
