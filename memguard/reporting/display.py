"""Show a call from its first stage to its outcome, however it ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from memguard.errors import MemGuardError
from memguard.records.events import Listener
from memguard.records.failure import Note
from memguard.reporting.assess import Assessment
from memguard.reporting.report import Report


class Display(Listener):
    """Shows nothing. The terminal and the notebook each draw it their own way."""

    assessment: Assessment | None = None
    outcome: str | None = None

    def report(self, report: Assessment) -> None:
        """The forecast and plan, before the run starts."""
        self.assessment = report

    def proving(self) -> None:
        """The fixes in `assessment` are about to be tried."""

    def finish(self) -> None:
        """Called once, with `assessment` and `outcome` in their last state."""

    @contextmanager
    def showing(self) -> Iterator[None]:
        self.assessment = self.outcome = None
        try:
            yield
        except BaseException as error:
            if self.assessment is not None:
                self.assessment = replace(self.assessment, advice={})  # its fixes stay untested
                self.outcome = _stop_text(error)
                if isinstance(error, MemGuardError):
                    error.report = error.report or Report.of(self.assessment)
            raise
        finally:
            self.finish()


def _stop_text(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. Run the same call again to go on."
    ours = [note for note in getattr(error, "__notes__", ()) if isinstance(note, Note)]
    return f"Stopped: {ours[-1].text}" if ours else "Stopped."
