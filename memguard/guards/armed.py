"""Hold a block of code under the memory limit, whether or not a guarded cell is running it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from memguard.guards.memory import guard, lifts


@contextmanager
def armed(limit: int | None) -> Iterator[None]:
    """Leave the block with a MemoryError if it, or a process that it starts, would pass the limit.

    It does nothing off the main thread or outside Linux.
    """
    with ExitStack() as stack:
        memory = guard.current()
        if memory is None:
            memory = stack.enter_context(guard.guarding_memory(limit, vars(sys.modules["__main__"])))
        if memory is None:
            yield
            return
        stack.enter_context(lifts.lifting(memory.uncapped, memory.lift_briefly, memory.drop_standing_cap))
        with memory.holding(limit):
            try:
                yield
            except Exception as error:
                if (shown := memory.explained(error)) is error:
                    raise
                raise shown from None
