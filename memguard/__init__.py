"""Profile, tune and safely run a Hugging Face `dataset.map`.

The names in `__all__` are the public API. Every module below this one is private.
"""

from __future__ import annotations

from typing import Any

from memguard.api import filter, map, preflight, profile
from memguard.core.errors import MemGuardError
from memguard.loading.load import load
from memguard.mapping.reporting import last_run, runs
from memguard.report.report import Report, last_report
from memguard.training.collator import collator
from memguard.training.loader import loader

__version__ = "0.3.0"
__all__ = [
    "MemGuardError",
    "Report",
    "collator",
    "filter",
    "last_report",
    "last_run",
    "load",
    "load_ipython_extension",
    "loader",
    "map",
    "preflight",
    "profile",
    "runs",
]


def load_ipython_extension(ipython: Any) -> None:
    from memguard.core.guard.crash_log import accounts
    from memguard.notebook.history import cells_of
    from memguard.notebook.magics import MemGuardMagics

    unload_ipython_extension(ipython)
    former = ipython.magics_manager.registry.get("MemGuardMagics")
    ipython.register_magics(magics := MemGuardMagics(ipython))
    for account in accounts(lambda session: cells_of(ipython, session)):
        print(f"memguard: {account}")
    if former is not None:
        magics.always_on.take_over(former.always_on)


def unload_ipython_extension(ipython: Any) -> None:
    if magics := ipython.magics_manager.registry.get("MemGuardMagics"):
        magics.always_on.unload()
