"""Choose again the devices that earlier cells chose while there was no GPU."""

from __future__ import annotations

import ast
from contextlib import suppress
from typing import Any

import torch

from memguard.core.source.text import cells, source_of
from memguard.models.job import name_called

_ASKING = {"is_available", "is_built", "device", "device_count", "get_device_name", "print"}


def choose_again(namespace: dict[str, Any]) -> None:
    """With `device` left as the CPU, what a cell sends there would not be counted on the card."""
    latest: dict[str, ast.stmt] = {}
    for statement in (each for cell in cells() for each in source_of(cell).tree.body):
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            for name in _names_set(statement):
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


def _names_set(statement: ast.stmt) -> list[str]:
    return [
        node.id
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


def _chooses_a_device(statement: ast.stmt, chosen: set[str]) -> bool:
    """Tell whether it only asks for a GPU, itself or through a flag such as `use_cuda`."""
    nodes = list(ast.walk(statement))
    if any(isinstance(node, ast.Call) and name_called(node) not in _ASKING for node in nodes):
        return False
    text = ast.unparse(statement)
    reads_a_flag = "'cuda" in text and any(isinstance(node, ast.Name) and node.id in chosen for node in nodes)
    return "cuda.is_available" in text or reads_a_flag
