"""A merge pairs every row of a key with every row of the same key on the other side."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.core.source import splices
from memguard.core.source.syntax import argument, last_name
from memguard.core.units import size_text

_MOST_COUNTED = 500_000  # rows of each side; a longer one is sampled
_PLAIN = (
    "string",
    "integer",
    "floating",
    "boolean",
    "mixed-integer-float",
    "bytes",
    "date",
    "datetime",
    "decimal",
)


def check(scene: Scene) -> Cause | None:
    frames = scene.library_frames("pandas.core.reshape.merge", "get_result")
    if not frames:
        return None
    merge = frames[0].local("self")
    sides = merge.orig_left, merge.orig_right
    left = _counts(merge.left_join_keys or _levels(sides[0].index))
    right = _counts(merge.right_join_keys or _levels(sides[1].index))
    if left is None or right is None:
        return None
    pairs = (left * right).dropna()
    rows, longest = int(pairs.sum()), max(map(len, sides))
    width = sum(side.memory_usage(index=False).sum() / len(side) for side in sides) + 16  # with two indexers
    if rows < 2 * longest or not scene.is_large(rows * width):
        return None
    keys = [each for each in merge.right_on or () if isinstance(each, str)]
    call = scene.caller_of(frames[0])
    if scene.library_frames("pandas.core.reshape.merge", "_cross_merge"):
        return Cause(
            f"A cross merge of {len(sides[0]):,} rows with {len(sides[1]):,} makes {rows:,} rows, "
            f"or {size_text(rows * width)}.",
            "Merge on a key, or work through one side in slices.",
        )
    worst = pairs.idxmax()
    on = f" on {', '.join(map(repr, keys))}" if keys else ""
    return Cause(
        f"The merge{on} is many-to-many: both sides have duplicate keys, so {len(sides[0]):,} and {len(sides[1]):,} rows "
        f"become about {rows:,}, or {size_text(rows * width)}. The key {_key_text(worst)} alone is in "
        f"{left[worst]:,.0f} and {right[worst]:,.0f} of them.",
        'Add the missing key, or aggregate or drop the duplicates of one side. validate="many_to_one" checks that.',
        _fixes(call, keys, len(merge.right_join_keys)),
    )


def _levels(index: Any) -> list[Any]:
    return [index.get_level_values(level) for level in range(index.nlevels)]


def _counts(keys: list[Any]) -> Any:
    """Returns None for keys of the user's own classes, since counting them would call their `__hash__`."""
    pandas, step = sys.modules["pandas"], max(len(keys[0]) // _MOST_COUNTED, 1)
    columns = [pandas.Series(each[::step]) for each in keys]
    if any(each.dtype == object and pandas.api.types.infer_dtype(each) not in _PLAIN for each in columns):
        return None
    counts = pandas.concat(columns, axis=1, ignore_index=True).value_counts(dropna=False).astype(float)
    # A key that a sample has once may well be unique.
    return counts.where(counts <= 1, counts * step)


def _key_text(key: tuple[Any, ...]) -> str:
    return ", ".join(repr(each.item() if isinstance(each, np.generic) else each)[:40] for each in key)


def _fixes(call: Site | None, keys: list[str], count: int) -> Iterator[Fix]:
    if call is None or last_name(call.node) != "merge" or not keys or len(keys) != count:
        return
    is_function = call.frame.value(call.node.func) is sys.modules["pandas"].merge
    if right := argument(call.node, int(is_function), "right"):
        subset = keys[0] if count == 1 else keys
        edit = splices.swap(call.at(right), f"{splices.tight(call.at(right))}.drop_duplicates({subset!r})")
        yield Fix(
            "Each row on the left meets only the first row of its key on the right. Check that this is what you mean.",
            [edit],
        )
