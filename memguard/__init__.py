"""Profile, tune and safely run a Hugging Face `dataset.map`.

The names in `__all__` are the public API. Every module below this one is private.
"""

from __future__ import annotations

from typing import Any

from memguard.api import filter, map, profile
from memguard.errors import MemGuardError
from memguard.flow import last_report, last_run, runs
from memguard.loading.load import load
from memguard.reporting.report import Report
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
    "profile",
    "runs",
]


def load_ipython_extension(ipython: Any) -> None:
    from memguard.guards.memory.logbook import accounts
    from memguard.notebook.magics import MemGuardMagics

    unload_ipython_extension(ipython)
    ipython.register_magics(MemGuardMagics)
    for account in accounts():
        print(f"memguard: {account}")


def unload_ipython_extension(ipython: Any) -> None:
    if magics := ipython.magics_manager.registry.get("MemGuardMagics"):
        magics.always_on.stop()
