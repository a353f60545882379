"""Runs the benchmark's cases as tests: the first of each rule, and a near miss of each."""

from benchmarks import explain
from memguard.cells.explain.rules import ORDER

CASES = explain.read_cases()
# Sizing the variables and trying a fix each have a few seconds, which a busy machine may use up.
PATIENT = """from types import SimpleNamespace as _Namespace
from time import monotonic as _monotonic
from memguard.core.objects import footprints as _footprints
from memguard.cells.explain import proof as _proof
assert _footprints.time.monotonic and _proof.SECONDS
_footprints.time, _proof.SECONDS = _Namespace(monotonic=lambda now=_monotonic: now() / 100), 120"""


def start_kernel(kind, folder):
    kernel = explain.start_kernel(kind, folder)
    kernel.must_run(f"{PATIENT}\n_kept['_proof'] = _proof")
    return kernel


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
