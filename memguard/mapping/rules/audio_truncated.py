"""Clips are longer than the extractor takes, and are cut.

Whisper keeps the first 30 s but the whole transcript, so it is taught words that it never hears.

Fix: split long clips with their transcripts, or leave them out.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence


def check(evidence: Evidence) -> Advice | None:
    for seen, clips in sorted(evidence.clips(), key=lambda pair: -max(pair[1].lengths)):
        kept = seen.arguments.get("max_length") or seen.settings["n_samples"]
        rate = seen.settings["sampling_rate"]
        cuts = seen.arguments.get("truncation", bool(seen.settings["n_samples"]))
        # Where the caller asks for truncation by name, it is no surprise.
        if cuts and kept and "truncation" not in seen.arguments and max(clips.lengths) > kept:
            return Advice(
                f"{evidence.where(seen)} gets a clip of {max(clips.lengths) / rate:.1f} s and keeps its first "
                f"{kept / rate:.0f} s. Any transcript stays whole.",
                f"Split clips over {kept / rate:.0f} s together with their transcripts, or filter them out first.",
                WRONG_RESULT,
            )
    return None
