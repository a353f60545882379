"""Word and draw the explanation as the user sees it: the cause, the fix, and then the facts."""

from __future__ import annotations

import ast
import textwrap
from dataclasses import dataclass, replace

from memguard.cells.explain.holders import Account
from memguard.cells.explain.loops import running_loops
from memguard.cells.explain.model_run import find_run
from memguard.cells.explain.scene import Figures, Scene
from memguard.cells.explain.stack import Frame, Site
from memguard.cells.explain.values import shape_of, shape_text
from memguard.core.guard.shortage import Shortage
from memguard.core.source.edits import comment
from memguard.core.source.fixes import Rewrite
from memguard.core.source.syntax import names_read
from memguard.core.units import size_text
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
        finding = Finding(self.rule, self.message, comment(self.advice), self.is_proven)
        card = Card(
            verdict="too_big",
            headline=self.headline,
            as_written=unmeasured("it ran out of memory before its end"),
            findings=(finding,) if self.rule else (),
            rewrite=self.rewrite,
            notes=(self.running, *(account.text() for account in self.accounts)),
            free_ram=self.free_ram,
        )
        return replace(card.report(), _view=self)

    def text(self) -> str:
        lines = [f"memguard: {self.headline}"]
        lines += [f"Cause ({self.rule}): {self.message}", f"Fix: {self.advice}"] if self.rule else [_NO_RULE]
        if self.rewrite is not None:
            title = "The change to your script." if self.is_script else f"{self.rewrite.title}."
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
            proof = self.rewrite.proof.replace("`", "")
            sections.append(rewrite_html(replace(self.rewrite, proof=proof), "The fix"))
        sections.append(markup.section(markup.prose(self.running)))
        sections += [account.html() for account in self.accounts]
        return markup.frame("".join(sections), RED)


def headline(figures: Figures | None, shortage: Shortage | None) -> str:
    if figures is None:
        return "A device ran out of memory."
    place = "Out of RAM" if figures.gpu is None else f"Out of memory on GPU {figures.gpu.device}"
    if shortage is not None and shortage.child:
        return f"{place}. {shortage.child}."
    free = max(figures.free - figures.fragments, 0)
    if figures.asked > free:
        return f"{place}: {size_text(figures.asked)} was asked for, and {size_text(free)} was free."
    in_use = f"{size_text(figures.used)} in use of {size_text(figures.limit)}"
    if figures.request > figures.limit / 10:
        asked = size_text(figures.asked) if figures.asked else "more"
        return f"{place}: a request for {asked} was refused, with {in_use}."
    return f"{place}, with {in_use}."


def running_text(scene: Scene) -> str:
    if not scene.editable_frames:
        return ""
    frame = scene.editable_frames[-1]
    parts = [
        f"line {frame.line}" if frame.function.startswith("<") else f"line {frame.line} in {frame.function}"
    ]
    for loop in running_loops(scene):
        if loop.progress:
            parts.append(f"{loop.progress} of the loop on line {loop.node.lineno}")
    if run := find_run(scene):
        parts.append(run.text())
    else:
        parts += [_library_text(scene.frames[scene.frames.index(frame) + 1 :]), _arrays_text(scene.operation)]
    return f"It was running {', '.join(filter(None, parts))}."


def _library_text(frames: list[Frame]) -> str:
    public = [frame for frame in frames if frame.function[0].isalpha() and "wrap" not in frame.function]
    return f"in {public[0].function} of {public[0].module.partition('.')[0]}" if public else ""


def _arrays_text(site: Site | None) -> str:
    if site is None:
        return ""
    shapes = {name: shape_of(site.frame.value(ast.Name(name))) for name in sorted(names_read(site.node))}
    arrays = [f"`{name}` of {shape_text(shape)}" for name, shape in shapes.items() if shape]
    return f"on {' and '.join(arrays)}" if arrays else ""
