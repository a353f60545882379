"""An extractor reads the channels of a clip as a batch.

Audio shaped (n, 2) is read as n clips, and Whisper pads each to 30 s. Audio shaped (2, n) is read as two, and `[0]`
keeps only the left channel.

Fix: mix the channels down to mono.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.core.source.fixes import Advice
from memguard.core.source.preprocessors import MOST_CHANNELS
from memguard.core.units import count_text, size_text
from memguard.mapping.rules._evidence import FAILURE, WRONG_RESULT, Evidence
from memguard.mapping.rules._fixes import for_each_clip

_MOST_CLIPS = 100  # a longer first axis, beside so short a second, is a clip's samples
_SAMPLE_BYTES = 4  # float32
_MONO = """def mix_to_mono(clip):
    return np.mean(clip, axis={}) if np.ndim(clip) == 2 else clip"""


def _mixed(clip: Any, _rate: int | None) -> Any:
    """Averages a clip's channels. The channels are the shorter axis, whichever way this clip lies."""
    return np.mean(clip, axis=int(np.argmin(np.shape(clip)))) if np.ndim(clip) == 2 else clip


def check(evidence: Evidence) -> Advice | None:
    for seen, clips in evidence.clips():
        if len(clips.shape) != 2:
            continue
        first, second = clips.shape
        if second <= MOST_CHANNELS and first > _MOST_CLIPS:
            axis, cost, effect = 1, FAILURE, f"reads it as {first:,} clips of {count_text(second, 'sample')}"
            if padded := seen.settings["n_samples"]:
                size = size_text(_SAMPLE_BYTES * first * padded)
                effect += f", each padded to {padded:,}: {size} of host RAM, not GPU memory"
        elif first == 2 and clips.is_array and not evidence.call.batched:
            axis, cost, effect = 0, WRONG_RESULT, "reads it as two clips, so taking [0] keeps one channel"
        else:
            continue
        return Advice(
            f"{evidence.where(seen)} gets audio shaped {clips.shape}, and {effect}.",
            "Mix the channels down to mono.",
            cost,
            for_each_clip(
                seen, "Channels are mixed down to mono.", _MONO.format(axis), _mixed, is_batch=False
            ),
        )
    return None
