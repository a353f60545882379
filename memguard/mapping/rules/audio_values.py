"""Audio holds NaN, or integers that were never scaled.

One NaN spoils every feature of its clip. Extractors expect samples between -1 and 1.

Fix: clean or scale the samples, which corrects the features.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from memguard.core.source.fixes import Advice
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence
from memguard.mapping.rules._fixes import for_each_clip

_LOUDEST = 16  # resampling and gain can pass 1, but not by this much
_INT16_PEAK, _INT32_PEAK = 2**15, 2**31


_CLEAN = """def without_nan(clip):
    return np.nan_to_num(clip, posinf=0, neginf=0)"""
_SCALE = """def scale_clip(clip):
    return np.asarray(clip, np.float32) / {}"""


def _zeroed(clip: Any, _rate: int | None) -> Any:
    return np.where(np.isfinite(clip), clip, 0)


def _scaled(scale: int, clip: Any, _rate: int | None) -> Any:
    """Clips that are floats already must stay as they are."""
    return np.divide(clip, scale, dtype=np.float32) if (np.mod(clip, 1) == 0).all() else clip


def check(evidence: Evidence) -> Advice | None:
    for seen, clips in evidence.clips():
        right: Callable[[Any, int | None], Any]
        if clips.has_nan:
            what = "holds NaN or infinity, which spreads to all its features"
            why, helper, right = "Such samples become zero.", _CLEAN, _zeroed
        elif clips.peak > _LOUDEST and not seen.settings["do_normalize"]:
            scale = _INT16_PEAK if clips.peak <= _INT16_PEAK else _INT32_PEAK
            what = f"is {clips.dtype} with values up to {clips.peak:,.0f}, where -1 to 1 is expected"
            why, helper, right = (
                f"Samples are divided by {scale:,}.",
                _SCALE.format(scale),
                partial(_scaled, scale),
            )
        else:
            continue
        return Advice(
            f"{evidence.where(seen)} gets audio that {what}.",
            "Hand it finite samples between -1 and 1.",
            WRONG_RESULT,
            for_each_clip(seen, why, helper, right, is_batch=clips.is_batch),
        )
    return None
