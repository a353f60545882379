"""Notice a sealed child starting CUDA. Its failure is an ordinary error, which functions and libraries swallow."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memguard.core.machine import cuda
from memguard.core.patching import replaced
from memguard.core.process import descriptors
from memguard.core.process.audit_hook import NotPure
from memguard.core.process.reasons import Reason, Why


@contextmanager
def watching() -> Iterator[None]:
    module: Any = sys.modules.get("torch.cuda")
    if not descriptors.in_child or module is None:
        yield
        if descriptors.in_child and cuda.started():  # it imported torch itself
            raise NotPure(Reason(Why.STARTS_CUDA))
        return
    seen: list[Reason] = []

    def lazy_init() -> None:  # torch's C++ looks it up by name
        seen.append(Reason(Why.FORK_REFUSED if module._is_in_bad_fork() else Why.STARTS_CUDA))
        raise NotPure(seen[0])

    try:
        with replaced(module, "_lazy_init", lazy_init):
            yield
    finally:
        if seen:
            raise NotPure(seen[0])
