"""Hold a block of code under the memory limit, whether or not a guarded cell is running it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from memguard.core.guard.guard import guarding_memory
from memguard.core.guard.reach import Reach
from memguard.core.guard.shown_error import ending_in_its_stop


@contextmanager
def armed(limit: int | None, function: object = None) -> Iterator[None]:
    """Leave the block with a MemoryError if it, or a process that it starts, would pass the limit.

    With no `limit`, that of the guarded cell holds. Outside a cell, `function` tells which libraries the block can
    reach; without it, any that is imported. It does nothing off the main thread or outside Linux.
    """
    with guarding_memory(detached=False) as guard:
        if guard is None:
            yield
            return
        namespace = getattr(sys.modules.get("__main__"), "__dict__", {})
        with (
            guard.holding("call", limit or guard.asked_limit, namespace, guard.reach_of(function)) as block,
            ending_in_its_stop(guard, block),
        ):
            yield


@contextmanager
def armed_source(
    subject: str, source: str, limit: int | None, namespace: Mapping[str, Any], **facts: Any
) -> Iterator[None]:
    """The same for a cell or a script, whose source tells what it can reach. `facts` go into the logbook."""
    with guarding_memory() as guard:
        if guard is None:
            yield
            return
        with (
            guard.holding(subject, limit, namespace, Reach(source, namespace), **facts) as block,
            ending_in_its_stop(guard, block),
        ):
            yield
