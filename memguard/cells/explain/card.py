"""The explanation as the user sees it: the cause, the fix, and then the facts."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, replace

from memguard.cells.explain.holders import Account
from memguard.core.source.edits import comment
from memguard.core.source.fixes import Rewrite
from memguard.report import markup
from memguard.report.card import Card, rewrite_html
from memguard.report.markup import QUIET, RED, STRONG
from memguard.report.report import Finding, Report, unmeasured

_NO_RULE = "No known cause fits what was seen, so here are only the facts."


@dataclass(frozen=True, kw_only=True)
class Explanation:
    headline: str
    running: str
    accounts: tuple[Account, ...]  # first that of the place that ran short
    rule: str = ""
    message: str = ""
    advice: str = ""
    rewrite: Rewrite | None = None
    is_proven: bool = False
    is_script: bool = False
    free_ram: int

    def report(self) -> Report:
        findings = (
            (Finding(self.rule, self.message, comment(self.advice), self.is_proven),) if self.rule else ()
        )
        card = Card(
            verdict="too_big",
            headline=self.headline,
            as_written=unmeasured("it ran out of memory before its end"),
            findings=findings,
            rewrite=self.rewrite,
            notes=(self.running, *(account.text() for account in self.accounts)),
            free_ram=self.free_ram,
        )
        return replace(card.report(), _view=self)

    def text(self) -> str:
        lines = [f"memguard: {self.headline}"]
        lines += [f"Cause ({self.rule}): {self.message}", f"Fix: {self.advice}"] if self.rule else [_NO_RULE]
        if self.rewrite is not None:
            title = "The change to your script." if self.is_script else "To paste in place of your cell."
            code = self.rewrite.diff if self.is_script else self.rewrite.cell
            lines += [f"{title} {self.rewrite.proof}", textwrap.indent(code, "    ")]
        return "\n".join(filter(None, [*lines, self.running, *(account.text() for account in self.accounts)]))

    def html(self) -> str:
        sections = [markup.verdict("too_big", self.headline)]
        if self.rule:
            sections += [markup.prose(self.message, STRONG, tag=self.rule), markup.prose(self.advice)]
        else:
            sections.append(markup.line(_NO_RULE, QUIET))
        if self.rewrite is not None:
            sections.append(
                rewrite_html(replace(self.rewrite, proof=self.rewrite.proof.replace("`", "")), "The fix")
            )
        sections.append(markup.section(markup.prose(self.running)))
        sections += [account.html() for account in self.accounts]
        return markup.frame("".join(sections), RED)
