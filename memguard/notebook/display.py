"""Choose between a panel and text."""

from __future__ import annotations

import sys

from memguard.mapping.summary.console import Console
from memguard.mapping.summary.display import Display


def default_display() -> Display:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is None:
        return Console()
    from memguard.notebook.panel import Panel

    return Panel()
