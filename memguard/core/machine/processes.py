"""How plain `datasets` starts the processes of `num_proc`."""

from __future__ import annotations

import multiprocess
from datasets import __version__ as datasets_version


def plain_start_method() -> str:
    return str(multiprocess.get_start_method(allow_none=True) or multiprocess.get_all_start_methods()[0])


def starts_processes(num_proc: int | None) -> bool:
    """From datasets 4.1, even num_proc=1 does."""
    fewest = 1 if tuple(map(int, datasets_version.split(".")[:2])) >= (4, 1) else 2
    return (num_proc or 0) >= fewest
