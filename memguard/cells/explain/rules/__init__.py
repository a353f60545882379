"""Each file here is one cause of running out of memory. Its `check` takes the scene, and returns a `Cause` or None."""

from __future__ import annotations

import importlib
import traceback
from pathlib import Path
from types import ModuleType

from memguard.cells.explain.editing import Cause
from memguard.cells.explain.scene import Scene
from memguard.core.log import log

FOLDER = Path(__file__).parent
# The first that applies is the cause. Memory that was taken before the failed line comes before that line's own,
# since any request may be the last straw, and a specific rule comes before a general one.
ORDER = """
    gpu-taken gpu-fragmented built-again kept-graphs gathered-logits growing-list kept-by-hook
    held-by-ipython model-too-large training-state generate-cache long-row gradients-on training-batch
    inference-batch whole-corpus merge-on-repeated-keys one-hot dense-from-sparse all-pairs broadcast
    file-read-whole huge-array
""".split()


def rule(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


def table() -> str:
    """Returns the table in docs/errors.md, which a test keeps up to date."""
    rows = [f"| `{name}` | {rule(name).__doc__} |" for name in ORDER]
    return "\n".join(["| Rule | Cause |", "|---|---|", *rows])


def find_cause(scene: Scene) -> tuple[str, Cause] | None:
    for name in ORDER:
        try:
            if cause := rule(name).check(scene):
                return name, cause
        except Exception:  # a later rule may rely on this one having declined, so none gets a turn
            log.debug("the rule %s failed: %s", name, traceback.format_exc(chain=False))
            break
    return None
