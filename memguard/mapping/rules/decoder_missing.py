"""An Audio column cannot be decoded, because a library is missing.

`datasets` 4 and later need torchcodec, with FFmpeg and a matching torch.

Fix: install FFmpeg and a torchcodec that matches torch, or decode with soundfile, which does not resample.
"""

from __future__ import annotations

from datasets import Audio

from memguard.core.process.failure import Cause
from memguard.core.source.fixes import Advice, Difference, Fix, Wrap
from memguard.mapping.rules._evidence import FAILURE, Evidence

_LIBRARIES = ("torchcodec", "soundfile", "librosa", "FFmpeg")
_WITH_AUDIO = """def with_soundfile(function, column):
    def decode(value):
        if isinstance(value, list):
            return [decode(each) for each in value]
        array, rate = soundfile.read(io.BytesIO(value["bytes"]) if value["bytes"] else value["path"], dtype="float32")
        return {"array": array if array.ndim == 1 else array.mean(axis=1), "sampling_rate": rate}

    return lambda rows, *args, **kwargs: function({**rows, column: decode(rows[column])}, *args, **kwargs)"""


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
    fix = Fix(
        "soundfile decodes the clips, and does not resample them. The result holds them undecoded.",
        Difference(mends=True),
        function=Wrap("with_soundfile(", f", {column!r})"),
        data=Wrap(after=f".cast_column({column!r}, datasets.Audio(decode=False))"),
        helpers=("import io", "import datasets", "import soundfile", _WITH_AUDIO),
    )
    return Advice(
        f"Column {column!r} cannot be decoded: datasets needs {library} for it, and that does not load here.",
        "Install FFmpeg, and the torchcodec release that matches your torch.",
        FAILURE,
        # A rate that the column names is a promise to resample, which soundfile would break.
        () if evidence.source_features()[column].sampling_rate else (fix,),
    )
