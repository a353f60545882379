"""Images are decoded, and then encoded again as PNG.

A converted or resized image has no file behind it. As PNG it takes many times a JPEG's disk, and most of the time.

Fix: `cast_column` with `Image(mode=...)` for a change of mode. Otherwise use `with_transform`, or return JPEG bytes.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Fix
from memguard.core.units import MB, duration_text, size_text
from memguard.mapping.rules._evidence import Evidence
from memguard.report.report import WRITING

_FAR_LARGER = 2  # times
_WORTH_SAVING = 100 * MB


def check(evidence: Evidence) -> Advice | None:
    call, observed = evidence.call, evidence.profile.observed
    modes = {name: mode for returned in observed.returned for name, mode in returned.images.items()}
    for name, (before, after) in observed.stored.growth.items() if observed.stored else ():
        seconds = evidence.seconds_in(WRITING)
        matters = (after - before) * call.rows > _WORTH_SAVING or evidence.is_slow(seconds)
        if name in modes and after > _FAR_LARGER * before and matters:
            fix = Fix(
                "The images are converted as they are read, and nothing is stored.",
                instead=("cast_column", f"{name!r}, datasets.Image(mode={modes[name]!r})"),
                helpers=("import datasets",),
            )
            return Advice(
                f"{size_text(after * call.rows)} goes to encoding {name!r} again, as PNG: {size_text(before)} an image "
                f"becomes {size_text(after)}, and writing takes {duration_text(seconds)}.",
                "Change the images as they are read, with with_transform, or return JPEG bytes.",
                seconds / (evidence.seconds or 1),
                (fix,) if _only_converts(evidence) else (),
            )
    return None


def _only_converts(evidence: Evidence) -> bool:
    """Returns whether the function only converts an image.

    The fix does away with the function, so that must do nothing else, not even on a rare row.
    """
    code = getattr(evidence.call.function, "__code__", None)
    return code is not None and set(code.co_names) == {"convert"} and not evidence.has_branches
