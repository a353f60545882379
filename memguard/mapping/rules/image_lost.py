"""An image inside a chat message is stored without its pixels.

`datasets` 5 stores a message's parts as JSON where their keys differ. `on_mixed_types=None` at least keeps the bytes.

Fix: keep images in their own column, and add them in the collator.
"""

from __future__ import annotations

import pyarrow as pa

from memguard.core.source.fixes import Advice, Difference, Fix
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence


def check(evidence: Evidence) -> Advice | None:
    call, observed = evidence.call, evidence.profile.observed
    if observed.stored is None:
        return None
    stored = observed.stored.features
    buried = dict.fromkeys(name for returned in observed.returned for name in returned.buried_images)
    lost = tuple(
        name for name in buried if name in stored and not _holds_bytes(stored.arrow_schema.field(name).type)
    )
    if not lost:
        return None
    names = ", ".join(map(repr, lost))
    why = "Each image is stored as a dict with its bytes, and every part of a message gets the same keys."
    fix = Fix(why, Difference(columns=lost), {"on_mixed_types": None})
    return Advice(
        f"The images inside {names} were stored without their pixels, as JSON.",
        "Keep the images in a column of their own, and put them into the messages in your collator.",
        WRONG_RESULT,
        (fix,) if "on_mixed_types" in call.arguments else (),
    )


def _holds_bytes(kind: pa.DataType) -> bool:
    """Returns whether the type has the field that holds an image's bytes. One that is a file has a path beside it."""
    fields = [kind.field(number) for number in range(kind.num_fields)]
    return any(field.name == "bytes" or _holds_bytes(field.type) for field in fields)
