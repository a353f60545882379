"""Audio reaches an extractor at the wrong sampling rate, or at one that nothing checks.

Extractors do not resample. Saying `sampling_rate=16000` over 44.1 kHz samples passes their check, and
the model hears slowed speech.

Fix: resample first. The features change, to the right ones.
"""

from __future__ import annotations

from datasets import Audio

from memguard.records.observations import Clips, Seen
from memguard.rules._evidence import FAILURE, WRONG_RESULT, Advice, Evidence, replace_call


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
                _resampling(evidence, seen, clips, wrong, wanted),
                WRONG_RESULT if claimed in (None, wanted) else FAILURE,
            )
        if wanted and claimed is None and not seen.source_rates:
            unchecked = Advice(
                f"{evidence.where(seen)} is not told the audio's rate, and assumes {wanted:,} Hz unchecked.",
                replace_call(seen, "Put the audio's real rate here.", sampling_rate=wanted),
                0.0,
            )
    return unchecked


def _resampling(evidence: Evidence, seen: Seen, clips: Clips, real: int, wanted: int) -> str:
    features = evidence.call.splits[seen.split].dataset.features
    for name, feature in features.items():
        if isinstance(feature, Audio) and feature.decode:
            data = f"{evidence.call.code['data']}.cast_column({name!r}, Audio(sampling_rate={wanted}))"
            return f"from datasets import Audio\n{evidence.rewritten(data=data)}"
    one = f"resample_poly(%s, {wanted}, {real})"
    first = f"[{one % 'clip'} for clip in {{}}]" if clips.is_batch else one % "{}"
    return "from scipy.signal import resample_poly\n" + replace_call(
        seen, "Resample first.", first, sampling_rate=wanted
    )
