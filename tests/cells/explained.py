"""Runs the benchmark's cases as tests: the first of each rule, and a near miss of each."""

from benchmarks import explain
from memguard.cells.explain.rules import ORDER

CASES = explain.read_cases()


def chosen(kind):
    cases = [next(case for case in CASES if case.cause == rule) for rule in ORDER]
    for rule in ORDER:
        if not any(rule in case.near.split() for case in cases):
            cases.append(next(case for case in CASES if rule in case.near.split()))
    return [case for case in cases if case.kind == kind]


def assert_explained(kernel, case):
    outcome = explain.attempt(kernel, case)
    assert outcome.faults == []
    assert explain.verdict_of(case, outcome) == "true", outcome.shown
    assert outcome.paste_failure == ""
    assert (outcome.rewrite is not None) == bool(case.check), outcome.shown
    return outcome
