"""Notice a child starting CUDA. A fork's refusal is an ordinary error, which functions and libraries swallow."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memguard.machine import cuda
from memguard.patching import replaced
from memguard.records.traits import Reason, Why
from memguard.sandbox import descriptors


class StartsCuda(BaseException):
    """Not an Exception, so that the function's own `except Exception` lets it pass."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


@contextmanager
def watching(*, may_start: bool) -> Iterator[None]:
    """Raises on a refusal, even a swallowed one. Unless it `may_start`, any start does, to be planned for."""
    module: Any = sys.modules.get("torch.cuda")
    if not descriptors.in_child or module is None:
        yield
        if descriptors.in_child and not may_start and cuda.started():  # it imported torch itself
            raise StartsCuda(Reason(Why.STARTS_CUDA))
        return
    original, seen = module._lazy_init, []

    def lazy_init() -> None:  # torch's C++ looks it up by name
        try:
            original()
        except RuntimeError as error:
            if not cuda.is_fork_refusal(error):
                raise
            seen.append(Reason(Why.FORK_REFUSED))
        else:
            seen.extend([] if may_start else [Reason(Why.STARTS_CUDA)])
        if seen:
            raise StartsCuda(seen[0])

    try:
        with replaced(module, "_lazy_init", lazy_init):
            yield
    finally:
        if seen:
            raise StartsCuda(seen[0])
