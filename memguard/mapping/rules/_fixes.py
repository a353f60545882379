"""Build the fixes that several rules share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard.core.source.fixes import CallEdit, Correction, Difference, Fix, Wrap
from memguard.core.source.origins import before_padding
from memguard.mapping.profile.measurements import Seen
from memguard.mapping.rules._evidence import Evidence

UNSEEN_PATHS = "the function has branches that a few rows may not take"
NUMPY = "import numpy as np"
_UNFORMATTED: dict[str, Any] = {"type": None, "format_kwargs": {}, "output_all_columns": False}


def with_keywords(seen: Seen, why: str, difference: Difference, **keywords: Any) -> tuple[Fix, ...]:
    """Sets a preprocessor's keywords, of which None takes one out. Its output for those is the reference."""
    if seen.spot is None:
        return ()
    edit = CallEdit(
        seen.spot, {name: None if value is None else repr(value) for name, value in keywords.items()}
    )
    return (Fix(why, replace(difference, corrections=(Correction(seen.spot, keywords),)), edits=(edit,)),)


def for_each_clip(
    seen: Seen, why: str, helper: str, right: Callable[[Any, int | None], Any], *, is_batch: bool
) -> tuple[Fix, ...]:
    """Passes each clip through the function that `helper` defines. `right` is what that should come to."""
    if seen.spot is None:
        return ()
    name = helper.removeprefix("def ").partition("(")[0]
    wrap = Wrap(f"[{name}(clip) for clip in ", "]") if is_batch else Wrap(f"{name}(", ")")
    difference = Difference(corrections=(Correction(seen.spot, clip=right, is_batch=is_batch),), mends=True)
    return (Fix(why, difference, edits=(CallEdit(seen.spot, first=(wrap,)),), helpers=(NUMPY, helper)),)


def without_hand_padding(seen: Seen, why: str, **keywords: str | None) -> tuple[Fix, ...]:
    """Hands the extractor the clips as they were before padding, or else with their zeros taken off again."""
    if seen.spot is None:
        return ()
    edit = CallEdit(seen.spot, keywords, defaults={"padding": '"longest"'})
    difference = Difference(padding=True, alone=True, mends=True)
    trimming = Wrap('[np.trim_zeros(np.asarray(clip), "b") for clip in ', "]")
    trimmed = Fix(
        f"{why} Zeros at the end of a clip are taken off, its own too.",
        difference,
        edits=(replace(edit, first=(trimming,)),),
        helpers=(NUMPY,),
    )
    if (found := before_padding(seen.spot)) is None:
        return (trimmed,)
    return Fix(why, difference, edits=(replace(edit, new_first=found[0]), *found[1])), trimmed


def as_arrays(evidence: Evidence) -> tuple[Fix, ...]:
    """Hands the function arrays. datasets narrows float64 to float32 on the way, unless it is told not to."""
    sizes, call = evidence.profile.sizes, evidence.call
    if sizes is None or any(
        split.dataset.format != _UNFORMATTED | {"columns": split.dataset.column_names}
        for split in call.splits
    ):
        return ()
    is_double = "float64" in repr(evidence.source_features()[sizes.column])
    dtype = ', dtype="float64"' if is_double else ""
    narrower = "" if is_double else " Floats that it computes may be float32."
    return (
        Fix(
            f"The function gets {sizes.column!r} as arrays.{narrower}",
            Difference(float_width=not is_double),
            data=Wrap(after=f'.with_format("numpy", [{sizes.column!r}], output_all_columns=True{dtype})'),
            result=Wrap(after=".with_format(None)"),
            unprovable=UNSEEN_PATHS if evidence.has_branches else "",
        ),
    )
