"""The places outside a function where it can keep a value."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from memguard.core.machine import cuda

MISSING = object()


@dataclass(frozen=True)
class Variable:
    name: str  # as the user knows it
    label: str  # the same in every process
    place: object  # equal for two routes to one variable
    get: Callable[[], Any]
    set: Callable[[Any], None]
    is_generator: bool = False
    is_imported: bool = False  # it belongs to a module that a fresh interpreter would import again


def entry(namespace: dict[str, Any], name: str) -> Variable:
    def assign(value: object) -> None:
        namespace[name] = value
        if value is MISSING:
            del namespace[name]

    label = f"{namespace.get('__name__')}.{name}"
    return Variable(
        name,
        label,
        (id(namespace), name),
        lambda: namespace.get(name, MISSING),
        assign,
        is_imported=_is_importable(namespace.get("__name__")),
    )


def _is_importable(module: str | None) -> bool:
    return module != "__main__" and module in sys.modules


def cell(owner: str, name: str, content: CellType) -> Variable:
    def read() -> object:
        try:
            return content.cell_contents
        except ValueError:
            return MISSING

    return Variable(name, f"{owner}:{name}", id(content), read, partial(setattr, content, "cell_contents"))


def attribute(owner: Any, name: str) -> Variable:
    def read() -> object:
        return vars(owner).get(name, MISSING) if isinstance(owner, type) else getattr(owner, name)

    shown = owner.__name__ if name.startswith("__") else f"{owner.__name__}.{name}"
    return Variable(
        shown,
        f"{owner.__qualname__}/{name}",
        (id(owner), name),
        read,
        partial(setattr, owner, name),
        is_imported=_is_importable(owner.__module__) and "<locals>" not in owner.__qualname__,
    )


def constant(name: str, value: object) -> Variable:
    """Something passed to the call itself: it can be changed in place, but not rebound."""
    return Variable(name, name, name, lambda: value, lambda _: None)


def generators() -> list[Variable]:
    sources: list[tuple[str, Any, Any]] = [
        ("random", random.getstate, random.setstate),
        ("numpy.random", np.random.get_state, np.random.set_state),
    ]
    if torch := sys.modules.get("torch"):
        sources.append(("torch.random", torch.get_rng_state, torch.set_rng_state))
    if device := cuda.started():
        sources.append(("torch.cuda.random", device.get_rng_state_all, device.set_rng_state_all))
    return [Variable(name, name, name, get, assign, is_generator=True) for name, get, assign in sources]
