import logging

import numpy as np
import pytest
import transformers
from datasets import Image
from datasets.formatting.formatting import PythonArrowExtractor
from datasets.table import Table

from memguard.mapping import rules
from memguard.mapping.call.plain import Caller
from memguard.mapping.function import listed
from memguard.mapping.profile import line_costs, probe_client, profiler, session
from tests import fake_clock
from tests.helpers import MB


@pytest.fixture(autouse=True)
def short_profiles(monkeypatch):
    """A profile gets the time that a short run gives its own, but a first call may take long to compile."""
    monkeypatch.setattr(session, "LONGEST_BUDGET", 0.5)
    monkeypatch.setattr(probe_client, "CALL_SECONDS", 240)
    monkeypatch.setattr(profiler, "_DOUBTED_SECONDS", 240)


@pytest.fixture
def fake(monkeypatch):
    """Only these charges take time, so the probes and the findings are the same on any machine.

    A test may set `row_seconds` to what its function's rows cost.
    """
    fake = fake_clock.FakeClock(monkeypatch)
    fake.row_seconds = 0.0005
    fake.charge(Caller, "_call_function", lambda caller, inputs, rows: fake.row_seconds * np.size(rows))
    fake.charge(transformers.PreTrainedTokenizerBase, "__call__", 0.004)
    fake.charge(Image, "decode_example", 0.01)
    fake.charge(Table, "fast_gather", lambda table, rows: 0.001 * len(rows))
    for name in ("extract_row", "extract_column", "extract_batch"):
        fake.charge(PythonArrowExtractor, name, lambda extractor, table: table.nbytes * 0.05 / MB)
    # The charges are part of the libraries, and no lines or callbacks of the user's.
    is_library = line_costs.is_library_file
    monkeypatch.setattr(
        line_costs,
        "is_library_file",
        lambda path: path in (__file__, fake_clock.__file__) or is_library(path),
    )
    monkeypatch.setattr(listed, "_LISTED", listed._LISTED | {__name__})
    monkeypatch.setattr(session, "_MOST_SEARCH_RAM", 100 * MB)  # filling more takes real time
    return fake


@pytest.fixture(autouse=True)
def no_rule_raises(caplog):
    """A rule that raises is only logged, which would pass for a rule that found nothing."""
    caplog.set_level(logging.DEBUG, "memguard")
    yield
    for record in caplog.get_records("call"):
        if record.pathname == rules.__file__ and record.exc_info:
            raise record.exc_info[1]
