"""Find the rows to blame for a batch's failure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from memguard.core.process.failure import Failure


def failing_rows(
    rows: Sequence[int], attempt: Callable[[list[int]], Failure | None]
) -> Iterator[tuple[int, Failure]]:
    """Halve the rows until single ones fail, the earliest first. `attempt` gives None for an innocent group."""
    middle = (len(rows) + 1) // 2
    for half in (list(rows[:middle]), list(rows[middle:])):
        if half and (failure := attempt(half)) is not None:
            if len(half) == 1:
                yield half[0], failure
            else:
                yield from failing_rows(half, attempt)
