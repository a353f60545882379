"""Choose again the devices that earlier cells chose while there was no GPU."""

from __future__ import annotations

import ast
from contextlib import suppress
from typing import Any

import torch

from memguard.core.source.syntax import all_names, calls_in, last_name, names_bound
from memguard.core.source.text import cells, source_of

_ASKING = {"is_available", "is_built", "device", "device_count", "get_device_name", "print"}


def choose_again(namespace: dict[str, Any]) -> None:
    """With `device` left as the CPU, what a cell sends there would not be counted on the card."""
    latest: dict[str, ast.stmt] = {}
    for statement in (each for cell in cells() for each in source_of(cell).tree.body):
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            for name in sorted(names_bound(statement)):
                latest.pop(name, None)  # so that the order is that of the latest assignments
                latest[name] = statement
    chosen: set[str] = set()
    for name, statement in latest.items():
        if name in namespace and _chooses_a_device(statement, chosen):
            with suppress(Exception):  # what it reads may be gone
                names = {"torch": torch, **namespace}
                exec(compile(ast.Module([statement], []), "<device>", "exec"), names)
                namespace[name] = names[name]
                chosen.add(name)


def _chooses_a_device(statement: ast.stmt, chosen: set[str]) -> bool:
    """Tell whether it only asks for a GPU, itself or through a flag such as `use_cuda`."""
    if any(last_name(call) not in _ASKING for call in calls_in(statement)):
        return False
    text = ast.unparse(statement)
    reads_a_flag = "'cuda" in text and not chosen.isdisjoint(all_names(statement))
    return "cuda.is_available" in text or reads_a_flag
