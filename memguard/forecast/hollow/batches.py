"""Read and resize a batch: any nest of mappings and sequences with tensors in it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from memguard.forecast.hollow.tensors import is_hollow

_MAIN_INPUTS = ("input_features", "input_values", "pixel_values", "input_ids", "inputs_embeds", "inputs")
_IGNORED_LABEL = -100


def _named(batch: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(batch, torch.Tensor):
        yield name, batch
    elif isinstance(batch, Mapping):
        for key, value in batch.items():
            yield from _named(value, str(key))
    elif isinstance(batch, list | tuple):
        for value in batch:
            yield from _named(value, name)


def tensors_in(batch: Any) -> list[Any]:
    return [tensor for _, tensor in _named(batch)]


def changed(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a copy, with `change` applied to each tensor."""
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, MutableMapping):
        made = copy.copy(batch)
        for key, value in batch.items():
            made[key] = changed(value, change)
        return made
    if isinstance(batch, list | tuple):
        values = [changed(value, change) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    return batch


def _main_input(batch: Any) -> Any:
    found = list(_named(batch))
    by_name = dict(found)
    return next((by_name[name] for name in _MAIN_INPUTS if name in by_name), found[0][1] if found else None)


def shape_of(batch: Any) -> tuple[int, ...]:
    return () if (main := _main_input(batch)) is None else tuple(main.shape)


def length_of(batch: Any) -> int | None:
    """Returns the tokens in a row, if the input is text."""
    main = _main_input(batch)
    return main.shape[1] if main is not None and main.ndim == 2 and not main.is_floating_point() else None


def resized(batch: Any, rows: int) -> Any:
    """Repeats rows, or leaves some out."""
    shape = shape_of(batch)

    def resize(tensor: Any) -> Any:
        is_by_row = len(shape) > 1 and tensor.shape[:1] == shape[:1]
        return tensor[torch.arange(rows) % len(tensor)] if is_by_row else tensor

    return changed(batch, resize)


def padding(batches: Sequence[Any]) -> float | None:
    """Returns the share of the input that the attention mask hides."""
    masks = [dict(_named(batch)).get("attention_mask") for batch in batches]
    known = [mask for mask in masks if mask is not None and mask.ndim == 2 and not is_hollow(mask)]
    total = sum(mask.numel() for mask in known)
    return 1 - sum(int(mask.count_nonzero()) for mask in known) / total if total else None


def can_trim(batch: Any) -> bool:
    """Tells whether a batch of text ends in columns that are all padding, and that no loss reads."""
    found = dict(_named(batch))
    mask, labels = found.get("attention_mask"), found.get("labels")
    if not isinstance(batch, Mapping) or mask is None or length_of(batch) is None or is_hollow(mask):
        return False
    is_by_token = labels is not None and labels.shape == mask.shape
    if is_by_token and bool((found["labels"][mask == 0] != _IGNORED_LABEL).any()):
        return False
    return not bool(mask[:, -1].any())
