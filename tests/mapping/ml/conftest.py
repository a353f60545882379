import logging

import pytest

from memguard.mapping import rules
from memguard.mapping.profile import session


@pytest.fixture(autouse=True)
def short_profiles(monkeypatch):
    """A profile gets the time that a short run gives its own."""
    monkeypatch.setattr(session, "LONGEST_BUDGET", 0.5)


@pytest.fixture(autouse=True)
def no_rule_raises(caplog):
    """A rule that raises is only logged, which would pass for a rule that found nothing."""
    caplog.set_level(logging.DEBUG, "memguard")
    yield
    for record in caplog.get_records("call"):
        if record.pathname == rules.__file__ and record.exc_info:
            raise record.exc_info[1]
