"""Find the cells that IPython is running now, and find one again in its history after the kernel has died."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from memguard.core.guard.crash_log import digest_of


def running_cells() -> list[str]:
    """Return the source of each cell that will end with a post_run_cell event, from the outermost in."""
    cells = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_ipythons = frame.f_globals.get("__name__") == "IPython.core.interactiveshell"
        if is_ipythons and frame.f_code.co_name == "run_cell_async" and not frame.f_locals["silent"]:
            cells.append(frame.f_locals["raw_cell"])
        frame = frame.f_back
    return cells[::-1]


def facts_of(shell: Any, cell: str) -> dict[str, Any]:
    return {"session": getattr(shell.history_manager, "session_number", 0), "digest": digest_of(cell)}


def cells_of(shell: Any, session: int) -> list[str]:
    history = shell.history_manager
    return [cell for _, _, cell in history.get_range(session, raw=True)] if history else []
