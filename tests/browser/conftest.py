import os

import pytest
from playwright.sync_api import expect

from tests.browser.lab import CHROMIUM

expect.set_options(timeout=60_000)


@pytest.fixture(autouse=True, scope="session")
def _chromium():
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH: make system")
