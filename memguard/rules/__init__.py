"""Diagnoses, one a file. Each is a pure function from the evidence to a finding, or to None."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from types import ModuleType

from memguard.log import log
from memguard.records.fixes import Advice
from memguard.rules._evidence import WRONG_RESULT, Evidence

__all__ = ["WRONG_RESULT", "Evidence", "all_rules", "diagnose"]


@functools.cache
def all_rules() -> dict[str, ModuleType]:
    """By stable name, which is the file's."""
    files = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {name.replace("_", "-"): importlib.import_module(f"{__name__}.{name}") for name in files}


def diagnose(evidence: Evidence) -> dict[str, Advice]:
    """By rule, the most costly first."""
    if not evidence.call.rows:
        return {}
    found = [(name, advice) for name in all_rules() if (advice := _check(name, evidence))]
    found.sort(key=lambda item: item[1].cost, reverse=True)
    return dict(found)


def _check(name: str, evidence: Evidence) -> Advice | None:
    try:
        return all_rules()[name].check(evidence)
    except Exception:  # a diagnosis is never worth the run
        log.debug("the rule %s failed", name, exc_info=True)
        return None
