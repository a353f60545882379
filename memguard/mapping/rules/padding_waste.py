"""Much of what is stored or computed is padding.

Training pads each batch anyway, so stored padding is wasted. A model in the map computes all of it.

Fix: store rows unpadded, and pad in a collator. For a model, sort by length, which changes the order.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, CallEdit, Difference, Fix, Wrap
from memguard.core.units import MB, duration_text, size_text
from memguard.mapping.plan.costs import PADDING
from memguard.mapping.rules._evidence import Evidence
from memguard.mapping.rules._fixes import NUMPY, without_hand_padding

_WASTEFUL = 1 / 3  # of the values; less is not worth making rows ragged, or sorting them
_WORTH_SAVING = 100 * MB  # of disk
_DISK_AGAINST_RAM = 1 / 4  # a wasted byte on disk ranks below one in RAM
_MOSTLY_PADDING = 0.5  # of the worst batch seen, which overstates the others
_SURELY_SAVED = 1 / 4  # of the time that the padding seems to take, for the same reason
_SORTED_BATCH = 32  # rows: few enough to be of like length, and enough to keep a model busy
_IN_TRAINING = "Pad each training batch with a collator, such as memguard.collator."
_BY_LENGTH = """def by_length(data, column):
    return data.select(np.argsort([len(value) for value in data[column]], kind="stable"))"""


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
    return Advice(
        f"{size_text(wasted)} of the result is padding: {column.name} is padded to "
        f"({call.batch_size if call.batched else 1}, {column.width}), and {column.padding:.0%} of that is filler.",
        f"Return {column.name!r} unpadded. {_IN_TRAINING}",
        evidence.ram_share(max(in_ram, _DISK_AGAINST_RAM * wasted)),
        _unpadded(evidence),
    )


def _unpadded(evidence: Evidence) -> tuple[Fix, ...]:
    why = f"Rows are stored unpadded, so they differ in length. {_IN_TRAINING}"
    if evidence.padded_by_hand is not None:
        return without_hand_padding(evidence.padded_by_hand, why, padding="False", return_tensors=None)
    padding = [
        seen for seen in evidence.profile.observed.calls if seen.spot and seen.arguments.get("padding")
    ]
    spots = dict.fromkeys(seen.spot for seen in padding if seen.spot)
    # A ragged batch makes no tensor, while one row's tensor has an axis that the function may count on.
    choices: list[dict[str, str | None]] = [
        {"padding": "False", "return_tensors": None},
        {"padding": "False"},
    ]
    return tuple(
        Fix(why, Difference(padding=True), edits=tuple(CallEdit(spot, keywords) for spot in spots))
        for keywords in (choices[:1] if evidence.call.batched else choices[::-1])
        if spots
    )


def _computed(evidence: Evidence) -> Advice | None:
    call, sizes = evidence.call, evidence.profile.sizes
    seen = max(evidence.seen("text"), key=lambda seen: seen.padding, default=None)
    if seen is None or sizes is None or not evidence.profile.traits.weights or call.is_dict:
        return None
    # Rows that are already sorted share their batches with rows of their own length.
    ragged = sizes.mean < (1 - _WASTEFUL) * sizes.mean_longest[call.batch_size]
    lost = evidence.seconds * seen.padding
    if not ragged or seen.padding < _MOSTLY_PADDING or not evidence.is_slow(_SURELY_SAVED * lost):
        return None
    fix = Fix(
        "Rows of like length share a batch. They come out from the shortest to the longest.",
        Difference(same_data=True),
        {"batch_size": min(call.batch_size, _SORTED_BATCH)},
        data=Wrap("by_length(", f", {sizes.column!r})"),
        helpers=(NUMPY, _BY_LENGTH),
        apart=True,
    )
    return Advice(
        f"About {duration_text(lost)} goes to padding: {evidence.where(seen)} pads a "
        f"batch to {seen.width:,} tokens, and {seen.padding:.0%} of what the model computes is filler.",
        "Batch rows of like length together, as memguard's own run does.",
        seen.padding,
        (fix,),
    )
