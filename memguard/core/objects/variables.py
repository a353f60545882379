"""List the user's variables in a notebook, without IPython's own, and find the largest."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from memguard.core.libraries import is_instance
from memguard.core.objects.footprints import RAM, Sizer
from memguard.core.units import MB

_LISTING_SECONDS = 0.3
_MOST_LISTED = 5  # the few largest are the ones worth deleting
_IPYTHONS_NAME = re.compile(r"In|Out|_[iod]h|_i+\d*|exit|quit|get_ipython|__\w+__")
_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")

Sized = tuple[str, str, int]  # a variable's name, its type and its RAM


def is_output_name(name: str, namespace: Mapping[str, Any]) -> bool:
    """Tells whether IPython bound this name, such as `_` or `_12`, to a cell's output."""
    outputs = namespace.get("_oh")
    if not _OUTPUT_NAME.fullmatch(name) or type(outputs) is not dict:
        return False
    return any(namespace[name] is output for output in outputs.values())


def variables_in(namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Lists the user's variables in the order for sizing: a model before its optimizer, an array before its views."""
    named = [
        (name, value)
        for name, value in list(namespace.items())
        if type(name) is str and not _IPYTHONS_NAME.fullmatch(name) and not is_output_name(name, namespace)
    ]
    return sorted(named, key=lambda item: _sizing_order(item[1]))


def _sizing_order(value: Any) -> int:
    if is_instance(value, "torch.nn", "Module"):
        return 0
    if is_instance(value, "torch.optim", "Optimizer"):
        return 1
    return 3 if _is_a_view(value) else 2


def _is_a_view(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.base is not None
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and value._is_view()


def largest_variables(namespace: Mapping[str, Any]) -> list[Sized]:
    sizer = Sizer(_LISTING_SECONDS)
    return largest_of(
        (name, type(value).__name__, sizer.add(value).at(RAM)) for name, value in variables_in(namespace)
    )


def largest_of(variables: Iterable[Sized]) -> list[Sized]:
    return sorted((each for each in variables if each[2] >= MB), key=lambda each: -each[2])[:_MOST_LISTED]
