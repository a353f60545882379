"""Much of what is stored or computed is padding.

Rows are padded to a fixed length, or to the longest of a large batch. Training pads each small batch
anyway, so stored padding costs disk and time for nothing. A model run on such a batch computes it all.

Fix: store rows unpadded and pad in a collator; or, for a model, sort by length. Stored rows become
ragged, and sorting changes their order.
"""

from __future__ import annotations

from memguard.planning.breakdown import PADDING
from memguard.rules._evidence import WITHOUT_PADDING, Advice, Evidence, replace_call
from memguard.units import MB, duration_text, size_text
from memguard.usercode.quote import DROP, callee

_WASTEFUL = 1 / 3  # of the values; less is not worth making rows ragged, or sorting them
_WORTH_SAVING = 100 * MB  # of disk
_DISK_AGAINST_RAM = 1 / 4  # a wasted byte on disk ranks below one in RAM
_MOSTLY_PADDING = 0.5  # of the worst batch seen, which overstates the others
_SURELY_SAVED = 1 / 4  # of the time that the padding seems to take, for the same reason
_SORTED_BATCH = 32  # rows: few enough to be of like length, and enough to keep a model busy
_COLLATOR = """# Then pad each training batch to its own longest row. This is a collate_fn, or a Trainer's data_collator:
import memguard
pad_batch = memguard.collator({})"""


def check(evidence: Evidence) -> Advice | None:
    return _stored(evidence) or _computed(evidence)


def _stored(evidence: Evidence) -> Advice | None:
    call, costs, observed = evidence.call, evidence.costs, evidence.profile.observed
    column = max(
        observed.columns, key=lambda column: column.width * column.item_bytes * column.padding, default=None
    )
    if costs is None or column is None or column.padding < _WASTEFUL:
        return None
    wasted = column.padding * column.width * column.item_bytes * call.rows
    in_ram = evidence.written.breakdown.get(PADDING, 0)
    if wasted < _WORTH_SAVING and not evidence.matters(in_ram):
        return None
    fix = f"# Return {column.name!r} unpadded."
    seen = max(
        (seen for seen in observed.calls if seen.kind != "model"), key=lambda seen: seen.width, default=None
    )
    if seen is not None:
        by_hand = any(clips.padded_by_hand for _, clips in evidence.clips())
        first = WITHOUT_PADDING if by_hand else "{}"
        fix = replace_call(seen, "Store rows unpadded.", first, padding=False, return_tensors=DROP)
    preprocessor = callee(seen.code) if seen is not None and seen.code else ""
    filler = int(column.filler) if float(column.filler).is_integer() else column.filler
    pads = preprocessor if preprocessor.isidentifier() else f"pad_values={ {column.name: filler} }"
    return Advice(
        f"{size_text(wasted)} of the result is padding: {column.name} is padded to "
        f"({call.window if call.batched else 1}, {column.width}), and {column.padding:.0%} of that is filler.",
        f"{fix}\n{_COLLATOR.format(pads)}",
        evidence.ram_share(max(in_ram, _DISK_AGAINST_RAM * wasted)),
    )


def _computed(evidence: Evidence) -> Advice | None:
    call, sizes = evidence.call, evidence.profile.sizes
    seen = max(evidence.seen("text"), key=lambda seen: seen.padding, default=None)
    if seen is None or sizes is None or not evidence.profile.traits.weights or call.is_dict:
        return None
    # Rows that are already sorted share their batches with rows of their own length.
    ragged = sizes.mean < (1 - _WASTEFUL) * sizes.mean_longest[call.window]
    lost = evidence.seconds * seen.padding
    if not ragged or seen.padding < _MOSTLY_PADDING or not evidence.is_slow(_SURELY_SAVED * lost):
        return None
    data, size = call.code["data"], min(call.window, _SORTED_BATCH)
    return Advice(
        f"About {duration_text(lost)} goes to padding: {evidence.where(seen)} pads a "
        f"batch to {seen.width:,} tokens, and {seen.padding:.0%} of what the model computes is filler.",
        "import numpy as np\n"
        f"order = np.argsort([len(value) for value in {data}[{sizes.column!r}]])  # like lengths together\n"
        f"{evidence.rewritten(data=f'{data}.select(order)', batch_size=size)}\n"
        "result = result.select(np.argsort(order))  # back in the first order",
        seen.padding,
    )
