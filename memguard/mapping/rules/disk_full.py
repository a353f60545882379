"""The result is larger than the free disk.

A map copies every column that it keeps, changed or not. A transform stores nothing, but its columns are not in
`column_names`, and a later `with_format` or `set_format` drops it.

Fix: free some disk, store a narrower type, or use `with_transform`.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Difference, Fix, Wrap
from memguard.core.units import size_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.rules._evidence import FAILURE, Evidence

_ON_THE_FLY = """def on_the_fly(function, batched, remove):
    def transform(batch):
        if batched:
            made = function(dict(batch))
        else:
            rows = [function(dict(zip(batch, values))) for values in zip(*batch.values())]
            made = {name: [row[name] for row in rows] for name in rows[0]}
        return {name: values for name, values in {**batch, **made}.items() if name not in remove}

    return transform"""
_NOT_FOR_A_TRANSFORM = ("with_indices", "with_rank", "with_split", "input_columns", "fn_kwargs", "features")


def check(evidence: Evidence) -> Advice | None:
    call, disk = evidence.call, evidence.machine.disk
    needed = max(
        (found.disk.expected for found in (evidence.written, evidence.tuned) if found.disk), default=0
    )
    if needed <= disk.free:
        return None
    return Advice(
        f"The result needs {size_text(needed)} of disk; {size_text(disk.free)} is free under {disk.path}.",
        "Compute the rows as they are read, with with_transform; store a narrower type, such as uint8 pixels or "
        "float16; free old results with %memguard clean; or name a larger disk with --output.",
        FAILURE,
        _lazily(evidence) if call.site is None or call.site.is_whole_statement else (),
    )


def _lazily(evidence: Evidence) -> tuple[Fix, ...]:
    call, profile = evidence.call, evidence.profile
    is_plain = all(map(call.is_simple, call.splits)) and not any(
        map(call.arguments.get, _NOT_FOR_A_TRANSFORM)
    )
    if not is_plain or profile.dependence is not Dependence.NONE or profile.traits.state:
        return ()
    wrap = Wrap("on_the_fly(", f", batched={call.batched}, remove={call.columns('remove_columns') or []!r})")
    why = (
        "Nothing is stored: whole rows are computed as they are read. A later set_format or with_format would drop "
        "the transform, and column_names stays that of the input."
    )
    return (Fix(why, Difference(float_width=True), instead=("with_transform", wrap), helpers=(_ON_THE_FLY,)),)
