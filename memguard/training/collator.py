"""`memguard.collator`: pad each training batch to its own longest row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.core.errors import MemGuardError
from memguard.core.libraries import is_instance
from memguard.core.options import is_count

IGNORED_LABEL = -100  # torch's losses skip it
_MOST_LISTED = 4  # shapes in a message: enough to show the odd one
_AUDIO_INPUTS = ("input_values", "input_features", "audio")


def collator(
    preprocessor: Any = None,
    *,
    pad_values: Mapping[str, float] | None = None,
    pad_to_multiple_of: int | None = None,
) -> Collator:
    """Make a `collate_fn`, or a `Trainer`'s `data_collator`, that turns rows into padded torch tensors.

    preprocessor: the tokenizer, feature extractor or processor whose pad values and sides to use.
    pad_values: a value for any column. Otherwise labels get -100, and the rest 0.
    """
    require_torch()
    tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
    extractor = getattr(preprocessor, "feature_extractor", preprocessor)
    has_tokens, has_audio = hasattr(tokenizer, "pad_token_id"), hasattr(extractor, "padding_value")
    if preprocessor is not None and not (
        has_tokens or has_audio or hasattr(preprocessor, "model_input_names")
    ):
        raise MemGuardError(
            f"The preprocessor is a {type(preprocessor).__name__}. Pass a tokenizer, extractor or processor."
        )
    if pad_to_multiple_of is not None and not is_count(pad_to_multiple_of, 1):
        raise MemGuardError(f"pad_to_multiple_of is {pad_to_multiple_of!r}. Use a whole number, such as 8.")
    values: dict[str, float | None] = {"special_tokens_mask": 1}
    if has_tokens:
        values.update(input_ids=tokenizer.pad_token_id, token_type_ids=tokenizer.pad_token_type_id)
    if has_audio:
        values.update(dict.fromkeys(_AUDIO_INPUTS, extractor.padding_value))
    masked = {
        "input_ids": not has_tokens or "attention_mask" in tokenizer.model_input_names,
        # Some speech models were trained with no mask, and do worse with one.
        "input_values": not has_audio or bool(extractor.return_attention_mask),
    }
    on_the_left = {
        "input_ids": has_tokens and tokenizer.padding_side == "left",
        "input_values": has_audio and extractor.padding_side == "left",
    }
    return Collator(
        {**values, **(pad_values or {})},
        tuple(name for name in masked if masked[name]),
        tuple(name for name in on_the_left if on_the_left[name]),
        pad_to_multiple_of or 1,
    )


def require_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise MemGuardError(
            "Training batches are torch tensors. Install it with: pip install torch"
        ) from None
    return torch


@dataclass(frozen=True)
class Collator:
    """A collator turns a list of rows into padded tensors. It holds no tokenizer, so it pickles cheaply."""

    _pad_values: Mapping[str, float | None]
    _masked: tuple[str, ...]  # inputs that get an attention mask, if the rows have none
    _on_the_left: tuple[str, ...]
    _multiple: int

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        torch = require_torch()
        if not rows or not isinstance(rows[0], Mapping) or any(row.keys() != rows[0].keys() for row in rows):
            raise MemGuardError("A batch must be a list of rows, each a dict with the same keys.")
        batch: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
        arrays = {name: found for name, values in batch.items() if (found := _as_arrays(name, values))}
        main = next((name for name in self._masked if name in arrays and arrays[name][0].ndim == 1), None)
        if main is not None and "attention_mask" not in batch:
            arrays["attention_mask"] = [np.ones(len(array), np.int8) for array in arrays[main]]
        inputs = [
            (name, _shapes(arrays[name])) for name in arrays if name.endswith(("input_ids", "input_values"))
        ]
        for name, values in arrays.items():
            followed = _followed_input(name, values, inputs)
            padded = self._padded(name, values, bool(followed), followed.endswith(self._on_the_left))
            batch[name] = torch.from_numpy(padded)
        if "label" in batch and "labels" not in batch:  # the name that transformers' models take
            batch["labels"] = batch.pop("label")
        return batch

    def _padded(self, name: str, arrays: list[Any], in_step: bool, on_the_left: bool) -> Any:
        kinds = {array.dtype.kind for array in arrays if array.size} or {"i"}
        whole = np.bool_ if kinds == {"b"} else np.int64
        kind = np.float32 if "f" in kinds else whole  # as in the torch format of datasets
        shapes = {array.shape for array in arrays}
        if len(shapes) == 1 and not (in_step and arrays[0].ndim):
            return np.stack(arrays, dtype=kind, casting="unsafe")
        if len({array.ndim for array in arrays if array.size}) > 1:
            raise MemGuardError(
                f"The rows of {name!r} have different numbers of axes: {sorted(shapes)[:_MOST_LISTED]}."
            )
        axes = max(map(len, shapes))
        lengths = zip(*(shape for shape in shapes if len(shape) == axes))
        shape = [
            self._rounded(max(sizes)) if len(set(sizes)) > 1 or (in_step and axis == axes - 1) else sizes[0]
            for axis, sizes in enumerate(lengths)
        ]
        batch = np.full((len(arrays), *shape), self._pad_value(name), kind)
        for row, array in zip(batch, arrays):
            if array.size:
                place = [slice(0, size) for size in array.shape]
                place[-1] = slice(shape[-1] - array.shape[-1], None) if on_the_left else place[-1]
                row[tuple(place)] = array
        return batch

    def _rounded(self, length: int) -> int:
        return -(-length // self._multiple) * self._multiple

    def _pad_value(self, name: str) -> float:
        key = "input_ids" if name not in self._pad_values and name.endswith("input_ids") else name
        default = IGNORED_LABEL if name.endswith(("label", "labels", "label_ids")) else 0
        if (value := self._pad_values.get(key, default)) is None:
            raise MemGuardError(
                f"The tokenizer has no pad token for {name!r}. Set tokenizer.pad_token = tokenizer.eos_token "
                "before making the collator, or give pad_values."
            )
        return value


def _followed_input(name: str, arrays: list[Any], inputs: list[tuple[str, list[tuple[int, ...]]]]) -> str:
    """Name the input with which a mask, or a label for each token, has to stay in step, if there is one."""
    if arrays[0].dtype.kind == "f" and arrays[0].size and "input" not in name:
        return ""  # such floats are targets, whose shape matches by chance
    return next((other for other, shapes in inputs if shapes == _shapes(arrays)), "")


def _shapes(arrays: list[Any]) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays]


def _as_arrays(name: str, values: list[Any]) -> list[Any] | None:
    """Return None for a column that is not numbers, which passes through as a list."""
    given = [value for value in values if value is not None]
    arrays = [_as_array(value) for value in given]
    if not arrays or any(array is None for array in arrays):
        return None
    if len(given) < len(values):
        raise MemGuardError(
            f"A row has None for {name!r}, which no tensor can hold. Filter such rows out, or fill them."
        )
    return arrays


def _as_array(value: Any) -> Any:
    if type(value) is not np.ndarray:
        if is_instance(value, "torch", "Tensor"):
            value = value.detach().cpu()
            return (value.float() if value.is_floating_point() else value).numpy()
        if hasattr(value, "get_all_samples") or (isinstance(value, dict) and "array" in value):
            return _as_array(value["array"])  # decoded audio
        if is_instance(value, "PIL.Image", "Image"):
            return np.atleast_3d(value).transpose(2, 0, 1)  # channels first, as in the torch format
        try:
            value = np.asarray(value)
        except ValueError:
            return None  # lists of uneven lists have no one shape
    return value if value.dtype.kind in "biuf" else None
