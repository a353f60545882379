"""Audio holds NaN, or integers that were never scaled.

One NaN makes every feature of its clip NaN. Extractors expect samples between -1 and 1, so raw int16
shifts every log-mel value.

Fix: clean or scale the samples. The features change, to the right ones.
"""

from __future__ import annotations

from memguard.rules._evidence import WRONG_RESULT, Advice, Evidence, replace_call

_LOUDEST = 16  # resampling and gain can pass 1, but not by this much
_INT16_PEAK, _INT32_PEAK = 2**15, 2**31


def check(evidence: Evidence) -> Advice | None:
    for seen, clips in evidence.clips():
        if clips.has_nan:
            what, why, one = (
                "holds NaN or infinity, which spreads to all its features",
                "Zero them.",
                "np.nan_to_num(%s, posinf=0, neginf=0)",
            )
        elif clips.peak > _LOUDEST and not seen.settings["do_normalize"]:
            scale = _INT16_PEAK if clips.peak <= _INT16_PEAK else _INT32_PEAK
            what = f"is {clips.dtype} with values up to {clips.peak:,.0f}, where -1 to 1 is expected"
            why, one = "Scale the integers.", f"np.asarray(%s, np.float32) / {scale}"
        else:
            continue
        first = f"[{one % 'clip'} for clip in {{}}]" if clips.is_batch else one % "{}"
        return Advice(
            f"{evidence.where(seen)} gets audio that {what}.", replace_call(seen, why, first), WRONG_RESULT
        )
    return None
