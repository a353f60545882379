"""An Audio column cannot be decoded, because a library is missing.

`datasets` 4 and later decode through torchcodec, which needs FFmpeg's libraries and a matching torch.
The last line of its error often hides that.

Fix: install them, or decode with soundfile instead. soundfile does not resample.
"""

from __future__ import annotations

from datasets import Audio

from memguard.records.failure import Cause
from memguard.rules._evidence import FAILURE, Advice, Evidence

_LIBRARIES = ("torchcodec", "soundfile", "librosa", "FFmpeg")
_FIX = """# Install FFmpeg and the torchcodec release that matches your torch. Or decode with soundfile:
import io, soundfile
from datasets import Audio

def decode(value):
    array, rate = soundfile.read(io.BytesIO(value["bytes"]) if value["bytes"] else value["path"], dtype="float32")
    return {{"array": array if array.ndim == 1 else array.mean(axis=1), "sampling_rate": rate}}

def with_audio(rows, *args, **kwargs):
    return ({function})({{**rows, {column!r}: {decoded}}}, *args, **kwargs)

{call}"""


def check(evidence: Evidence) -> Advice | None:
    call, failure = evidence.call, evidence.failure
    if failure is None or failure.cause is not Cause.EXCEPTION:
        return None
    library = next((name for name in _LIBRARIES if name in failure.error_text), None)
    column = next(
        (n for n, feature in call.splits[0].dataset.features.items() if isinstance(feature, Audio)), None
    )
    if (
        library is None
        or column is None
        or not any(word in failure.error_text for word in ("install", "load", "No module"))
    ):
        return None
    decoded = (
        f"[decode(value) for value in rows[{column!r}]]" if call.batched else f"decode(rows[{column!r}])"
    )
    data = f"{call.code['data']}.cast_column({column!r}, Audio(decode=False))"
    return Advice(
        f"Column {column!r} cannot be decoded: datasets needs {library} for it, and that does not load here.",
        _FIX.format(
            function=call.code["function"],
            column=column,
            decoded=decoded,
            call=evidence.rewritten(data, "with_audio"),
        ),
        FAILURE,
    )
