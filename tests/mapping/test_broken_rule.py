"""A diagnosis is never worth the run."""

import logging

import memguard
from memguard.core.source.fixes import Advice
from memguard.mapping.rules import arrow_overflow, writer_buffer
from tests.helpers import assert_same, numbers


def test_a_rule_that_raises_is_logged_and_stops_neither_the_run_nor_later_rules(monkeypatch, caplog):
    error = ZeroDivisionError()

    def broken(evidence):
        raise error

    def double(row):
        return {"v": 2 * row["n"]}

    monkeypatch.setattr(arrow_overflow, "check", broken)
    monkeypatch.setattr(writer_buffer, "check", lambda evidence: Advice("Found.", "# Fix it.", 1))
    caplog.set_level(logging.DEBUG, "memguard")

    assert_same(memguard.map(numbers(20), double), numbers(20).map(double))
    assert [finding.rule for finding in memguard.last_run().report.findings] == ["writer-buffer"]
    [record] = [record for record in caplog.records if record.exc_info]
    assert (record.name, record.levelno, record.exc_info[1]) == ("memguard", logging.DEBUG, error)
    assert "arrow-overflow" in record.getMessage()
