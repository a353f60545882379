"""Images or audio are decoded for a function that never reads them.

A per-row `filter`, and any call on a formatted dataset, decodes every column.

Fix: `input_columns`. No value changes.
"""

from __future__ import annotations

from datasets import Audio, Image

from memguard.core.source.fixes import Advice, Fix, Wrap
from memguard.core.source.text import source_of
from memguard.core.units import duration_text
from memguard.mapping.rules._evidence import Evidence
from memguard.mapping.rules._fixes import UNSEEN_PATHS

_ON_COLUMNS = """def on_columns(function, names):
    return lambda *values, **kwargs: function(dict(zip(names, values)), *values[len(names) :], **kwargs)"""


def check(evidence: Evidence) -> Advice | None:
    call, observed = evidence.call, evidence.profile.observed
    dataset = call.splits[0].dataset
    if not observed.read or dataset.format["type"] == "custom":
        return None
    media = [
        name
        for name, feature in dataset.features.items()
        if isinstance(feature, Audio | Image) and feature.decode
    ]
    unused = [name for name in media if name not in observed.read]
    lost = evidence.seconds - observed.seconds / observed.rows * call.rows
    if not unused or not evidence.is_slow(lost):
        return None
    # A rare branch may read any of the others.
    names = [name for name in dataset.column_names if name not in unused]
    fix = Fix(
        f"The function no longer gets {', '.join(map(repr, unused))}.",
        arguments={"input_columns": names},
        function=Wrap("on_columns(", f", {names!r})"),
        helpers=(_ON_COLUMNS,),
        unprovable=UNSEEN_PATHS if evidence.has_branches and _mentions(evidence, unused) else "",
    )
    return Advice(
        f"About {duration_text(lost)} goes to decoding {', '.join(map(repr, unused))}, while the function reads "
        f"only {', '.join(map(repr, sorted(observed.read)))}.",
        "Name the columns that it reads in input_columns.",
        lost / evidence.seconds,
        (fix,),
    )


def _mentions(evidence: Evidence, columns: list[str]) -> bool:
    texts = [source_of(line.file).text for line in evidence.profile.lines if line.file]
    return not texts or any(
        f"{mark}{name}{mark}" in text for text in texts for name in columns for mark in "'\""
    )
