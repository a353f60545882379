"""Audio reaches an extractor at the wrong sampling rate, or at an unchecked one.

Extractors do not resample: `sampling_rate=16000` over 44.1 kHz samples passes their check.

Fix: resample first, which corrects the features.
"""

from __future__ import annotations

import importlib.util
from functools import partial
from typing import Any

from datasets import Audio

from memguard.core.source.fixes import Advice, CallEdit, Correction, Difference, Fix, Wrap
from memguard.core.source.origins import RATE_NAMES, rate_expressions
from memguard.mapping.profile.measurements import Clips, Seen
from memguard.mapping.rules._evidence import FAILURE, WRONG_RESULT, Evidence

_RESAMPLE = """def resample_clip(clip, rate):
    return clip if rate == {0} else scipy_signal.resample_poly(clip, {0}, int(rate))"""
_RESAMPLE_EACH = """def resample_clips(clips, rates):
    pairs = zip(clips, rates, strict=True)
    return [clip if rate == {0} else scipy_signal.resample_poly(clip, {0}, int(rate)) for clip, rate in pairs]"""


def check(evidence: Evidence) -> Advice | None:
    unchecked = None
    for seen, clips in evidence.clips():
        wanted, claimed = seen.settings["sampling_rate"], seen.arguments.get("sampling_rate")
        # A clip that still has its source's length was not resampled.
        real = [seen.source_rates[length] for length in clips.lengths if length in seen.source_rates]
        wrong = next((rate for rate in (*real, claimed) if rate not in (None, wanted)), None)
        if wanted and wrong:
            return Advice(
                f"{evidence.where(seen)} expects {wanted:,} Hz and gets audio at {wrong:,} Hz. It does not resample.",
                f"Resample each clip from its own rate to {wanted:,} Hz first.",
                WRONG_RESULT if claimed in (None, wanted) else FAILURE,
                _resampling(evidence, seen, clips, wanted),
            )
        if wanted and claimed is None and not seen.source_rates:
            unchecked = Advice(
                f"{evidence.where(seen)} is not told the audio's rate, and assumes {wanted:,} Hz unchecked.",
                "Pass the audio's real rate as sampling_rate, so that it is checked.",
                0.0,
            )
    return unchecked


def _resampled(wanted: int, clip: Any, rate: int | None) -> Any:
    signal = importlib.import_module("scipy.signal")
    return clip if rate in (None, wanted) else signal.resample_poly(clip, wanted, rate)


def _resampling(evidence: Evidence, seen: Seen, clips: Clips, wanted: int) -> tuple[Fix, ...]:
    features = evidence.source_features(seen.split)
    why = f"Each clip is resampled from its own rate to {wanted:,} Hz."
    if decoded := [name for name, kind in features.items() if isinstance(kind, Audio) and kind.decode]:
        casts = "".join(f".cast_column({name!r}, datasets.Audio(sampling_rate={wanted}))" for name in decoded)
        difference = Difference(values=True, mends=True)
        return (Fix(why, difference, data=Wrap(after=casts), helpers=("import datasets",)),)
    if seen.spot is None or not importlib.util.find_spec("scipy"):
        return ()
    is_batch = clips.is_batch and evidence.call.batched
    right = Correction(seen.spot, {"sampling_rate": wanted}, partial(_resampled, wanted), is_batch)
    name, helper = ("resample_clips", _RESAMPLE_EACH) if is_batch else ("resample_clip", _RESAMPLE)
    return tuple(
        Fix(
            why,
            Difference(corrections=(right,), mends=True, alone=is_batch, padding=is_batch),
            edits=(
                CallEdit(seen.spot, {"sampling_rate": str(wanted)}, first=(Wrap(f"{name}(", f", {rate})"),)),
            ),
            helpers=("import scipy.signal as scipy_signal", helper.format(wanted)),
        )
        for rate in rate_expressions(seen.spot, [name for name in features if name in RATE_NAMES])
    )
