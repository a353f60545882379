"""Show a call from its first stage to its outcome, however it ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from memguard.core.errors import MemGuardError
from memguard.core.process.failure import Note
from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.card import report_of
from memguard.report.progress import Listener
from memguard.report.report import SkippedRow


class Display(Listener):
    """Shows nothing. The terminal and the notebook each draw it their own way."""

    assessment: Assessment | None = None
    outcome: str | None = None
    title = ending = ""
    runs = False  # and does not only profile
    skipped: tuple[SkippedRow, ...] = ()

    def report(self, report: Assessment) -> None:
        """The forecast and plan, before the run starts."""
        self.assessment = report

    def proving(self) -> None:
        """The fixes in `assessment` are about to be tried."""

    def finish(self) -> None:
        """Called once, with `assessment` and `outcome` in their last state."""

    @contextmanager
    def showing(self, title: str) -> Iterator[None]:
        self.title, self.assessment, self.outcome = title, None, None
        try:
            yield
        except BaseException as error:
            self.ending = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            if self.assessment is not None:
                self.assessment = replace(self.assessment, advice={})  # its fixes stay untested
                self.outcome = _stop_text(error, self.assessment)
                if isinstance(error, MemGuardError):
                    error.report = error.report or report_of(self.assessment)
            raise
        else:
            self.ending = "done"
        finally:
            self.finish()


def _stop_text(error: BaseException, found: Assessment) -> str:
    if isinstance(error, KeyboardInterrupt):
        rerun = (
            f"A rerun starts afresh, since {found.why_afresh}."
            if found.why_afresh
            else "Run the same call again to go on."
        )
        return f"Interrupted. {rerun}"
    ours = [note for note in getattr(error, "__notes__", ()) if isinstance(note, Note)]
    return f"Stopped: {type(error).__name__} {ours[-1].text}" if ours else "Stopped, with the error below."
