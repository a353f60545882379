"""Each file here holds one diagnosis. Each is a pure function from the evidence to advice, or to None.

To add one:

1. Add `my_rule.py`, whose finding is then `my-rule`; `large_batch.py` is a short model. The first and last paragraphs
   of its docstring go into the manual, as the cause and the fix.
2. Write `check(evidence) -> Advice | None`, with the best fix first. `_evidence.py` and `profile/measurements.py` have
   the facts; record a new one in `profile/observer.py` or `symptoms.py`. An exception in `check` is only logged, at
   DEBUG on the "memguard" logger.
3. If it cannot apply to a stream, name it in `_OF_DATASET_MAP`.
4. Add a `Case` to `tests/mapping/ml/test_rules.py`, with `has_code=False` if the advice is only words. Its
   clock is fake, so `clock.spend(seconds)` makes a line slow. Run it with `pytest -k my-rule` on that file.
5. Run `python -m memguard.mapping.rules._reference`, which writes docs/rules.md.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from dataclasses import replace
from types import ModuleType

from memguard.core.log import log
from memguard.core.source.fixes import Advice
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence

__all__ = ["WRONG_RESULT", "Evidence", "all_rules", "diagnose"]


# These rules are about how Dataset.map reads, writes and forks, none of which a stream does.
_OF_DATASET_MAP = frozenset(
    "arrow-overflow cuda-in-fork disk-full floats-cast-back image-lost images-encoded-again needless-decoding "
    "output-in-memory rows-lost scattered-reads slow-lists state-in-processes too-many-workers unstable-fingerprint "
    "whole-dataset-batch writer-buffer".split()
)


@functools.cache
def all_rules() -> dict[str, ModuleType]:
    """Returns the rules by their public names, which are their files'."""
    files = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {name.replace("_", "-"): importlib.import_module(f"{__name__}.{name}") for name in files}


def diagnose(evidence: Evidence) -> dict[str, Advice]:
    """Returns the advice of each rule that has any, the most costly first."""
    if not evidence.call.rows:
        return {}
    found = [(name, advice) for name in all_rules() if (advice := _check(name, evidence))]
    if evidence.call.stream is not None:  # the fixes are edits to a call of Dataset.map
        found = [(name, replace(advice, fixes=())) for name, advice in found if name not in _OF_DATASET_MAP]
    found.sort(key=lambda item: item[1].cost, reverse=True)
    return dict(found)


def _check(name: str, evidence: Evidence) -> Advice | None:
    try:
        return all_rules()[name].check(evidence)
    except Exception:  # a diagnosis is never worth the run
        log.debug("the rule %s failed", name, exc_info=True)
        return None
