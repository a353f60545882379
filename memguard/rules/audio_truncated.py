"""Clips are longer than the extractor's window, and are cut.

Whisper keeps the first 30 s. The transcript stays whole, so the model is taught words that it never
hears.

Fix: split long clips together with their transcripts, or leave them out.
"""

from __future__ import annotations

from memguard.rules._evidence import WRONG_RESULT, Advice, Evidence


def check(evidence: Evidence) -> Advice | None:
    for seen, clips in sorted(evidence.clips(), key=lambda pair: -max(pair[1].lengths)):
        window, rate = (
            seen.arguments.get("max_length") or seen.settings["n_samples"],
            seen.settings["sampling_rate"],
        )
        cuts = seen.arguments.get("truncation", bool(seen.settings["n_samples"]))
        # Where the caller asks for truncation by name, it is no surprise.
        if cuts and window and "truncation" not in seen.arguments and max(clips.lengths) > window:
            return Advice(
                f"{evidence.where(seen)} gets a clip of {max(clips.lengths) / rate:.1f} s and keeps its first "
                f"{window / rate:.0f} s. Any transcript stays whole.",
                f"# Split clips over {window / rate:.0f} s together with their transcripts, or filter them out first.",
                WRONG_RESULT,
            )
    return None
