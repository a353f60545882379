"""One row asks for an array of an impossible shape.

No batch size helps. A Whisper extractor with `feature_size=1` pads both axes of a clip, and asks for 779 GiB. The
finding says what each axis is.

Fix: correct the setting or the broadcast.
"""

from __future__ import annotations

import re

from memguard.core.process.failure import Cause
from memguard.core.source.fixes import Advice, CallEdit, Difference, Fix
from memguard.core.source.origins import latest_call_with
from memguard.core.units import size_text
from memguard.mapping.rules._evidence import FAILURE, Evidence

_SHAPE = re.compile(r"allocate ([\d.]+ \w+) for an array with shape \(([\d, ]+)\)")
_BYTES = re.compile(r"[Tt]ried to allocate ([\d.]+ \w+)")


def check(evidence: Evidence) -> Advice | None:
    failure, failed = evidence.failure, evidence.profile.failure
    if failure is None or failed is None or not failure.cause.is_shortage:
        return None
    match = _SHAPE.search(failure.error_text) or _BYTES.search(failure.error_text)
    if match is None:
        return None
    memory = "GPU memory" if failure.cause is Cause.GPU_MEMORY else "host RAM (not GPU memory)"
    size = size_text(int(match[1].split()[0])) if match[1].endswith("bytes") else match[1].replace(". ", " ")
    row = evidence.call.splits[failed.split].describe(failed.start, failed.stop)
    message = f"{row[0].upper()}{row[1:]} alone asks for {size} of {memory}"
    fixes: tuple[Fix, ...] = ()
    words = "Print the shapes that go into that line. An (n, 1) array with an (n,) one broadcasts to (n, n)."
    if failure.place:
        message += f", on {failure.place}"
    if match.re is _SHAPE:
        shape = tuple(int(axis) for axis in re.findall(r"\d+", match[2]))
        meanings = _meanings(evidence)
        axes = [f"{axis:,} is {meanings.get(axis, 'of unknown origin')}" for axis in dict.fromkeys(shape)]
        message += f", for shape {shape}: {'; '.join(axes)}"
    for seen, _ in evidence.clips():
        if seen.settings["feature_size"] == 1 and seen.settings["n_samples"]:
            message += f". {seen.owner} has feature_size=1, which makes it pad both axes"
            words = "feature_size is the number of mel bins: 80, or 128 for large-v3."
            if seen.spot and (spot := latest_call_with("feature_size", 1, seen.spot.file)):
                fixes = (Fix(words, Difference(mends=True), edits=(CallEdit(spot, {"feature_size": "80"}),)),)
    return Advice(f"{message}. No batch size helps.", words, FAILURE + 1, fixes)


def _meanings(evidence: Evidence) -> dict[int, str]:
    meanings = {1: "a single entry", evidence.call.rows: "the number of rows"}
    if evidence.profile.failure is not None:
        meanings.update(
            {n: f"the length of that row's {name!r}" for name, n in evidence.profile.failure.lengths.items()}
        )
    for seen, clips in evidence.clips():
        length = max(clips.lengths)
        meanings[length] = "the clip's length in samples"
        if padded := seen.settings["n_samples"]:
            meanings[padded] = (
                f"the {padded // seen.settings['sampling_rate']} s that every clip is padded to"
            )
            meanings[padded - length + 1] = (
                f"one channel, padded by the same {padded - length:,} samples as the clip"
            )
    return meanings
