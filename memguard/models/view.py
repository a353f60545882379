"""Put a preflight's report into words, and draw its card."""

from __future__ import annotations

from dataclasses import dataclass, field

from memguard.core.units import count_text, size_text
from memguard.forecast.hollow.need import Need
from memguard.forecast.hollow.trace import LOADING
from memguard.models.fixes import Cure
from memguard.models.outcome import Outcome
from memguard.models.picture import picture_html, split_at_peak
from memguard.models.sliders import OPENINGS, sliders_html
from memguard.report import card, markup
from memguard.report.report import Forecast, Plan, Range, Report, TorchPeak, unmeasured

_NOT_TIMED = "a preflight forecasts only memory"
_SOME_PADDING = 0.005


def _range(need: Need | None) -> Range | None:
    return None if need is None else Range(need.low, need.expected, need.high)


def _range_text(need: Need) -> str:
    return f"{size_text(need.expected)} ({size_text(need.low)} to {size_text(need.high)})"


def forecast_of(outcome: Outcome) -> Forecast:
    if outcome.ram is None:
        return unmeasured(outcome.reason)
    missing = {"seconds": _NOT_TIMED, "disk": _NOT_TIMED}
    if outcome.gpu is None:
        missing["gpu"] = "no card was named" if outcome.card is None else "the code puts nothing on the GPU"
    real = outcome.trace.real_ram
    breakdown = {"tensors": int(outcome.ram.expected) - real, "libraries and data": real}
    return Forecast(_range(outcome.ram), _range(outcome.gpu), breakdown=breakdown, unmeasured=missing)


def headline(outcome: Outcome) -> str:
    if (need := outcome.binding) is None:
        return f"No forecast: {outcome.reason}."
    if outcome.is_gpu_binding and outcome.card is not None:
        place, figure = f"on the {outcome.card.name}", f"{_range_text(need)} of its {size_text(need.room)}"
    else:
        place, figure = "in RAM", f"{_range_text(need)} more, with {size_text(need.room)} free"
    if outcome.verdict == "unknown":
        return f"Only a part was traced. That part takes {figure} {place}."
    return f"{OPENINGS[outcome.verdict]} {place}: the peak is {figure}."


def peak_text(outcome: Outcome) -> str:
    peak = outcome.peak
    batch = f", on a batch of {' x '.join(f'{size:,}' for size in peak.shape)}" if peak.shape else ""
    phase = f"while {peak.phase}" if peak.phase.split()[0].endswith("ing") else f"in {peak.phase}"
    return f"The peak comes {phase}{'' if peak.phase == LOADING else batch}."


def figures_html(outcome: Outcome, cure: Cure | None = None) -> str:
    forecasts = {card.AS_WRITTEN: forecast_of(outcome)}
    if cure is not None:
        forecasts["With the fix"] = forecast_of(cure.outcome)
    ram = None if outcome.target.is_elsewhere else outcome.target.free_ram
    return card.figures_html(forecasts, {"extra_ram": ram, "gpu": outcome.gpu.room if outcome.gpu else None})


@dataclass(frozen=True)
class PreflightView:
    outcome: Outcome
    largest_batch: int | None = None
    most_rows: int = 0
    on_cards: list[Outcome] = field(default_factory=list)
    cure: Cure | None = None
    has_sought_a_cure: bool = False
    title: str = ""

    def _facts(self) -> list[str]:
        outcome, lines = self.outcome, [peak_text(self.outcome)]
        if (padding := outcome.trace.facts.padding or 0) >= _SOME_PADDING:
            lines[0] += f" {padding:.0%} of the input is padding."
        if self.largest_batch == 0:
            lines.append("No batch size alone makes it fit.")
        elif self.largest_batch == self.most_rows:
            lines.append(f"A batch of {count_text(self.most_rows, 'row')} fits, and no larger one was tried.")
        elif self.largest_batch is not None:
            lines.append(f"The largest batch that fits is {self.largest_batch:,}.")
        lines.append(self._cards_text())
        if self.has_sought_a_cure and self.cure is None:
            lines.append(f"No edit of the {outcome.job.noun} that was tried makes it fit.")
        return [line for line in lines if line]

    def _cards_text(self) -> str:
        verdicts = {each.card.name: each.gpu.verdict for each in self.on_cards if each.card and each.gpu}
        sentences = []
        for verdict, opening in (("fits", "Would do"), ("tight", "Tight"), ("too_big", "Too small")):
            if names := [name for name in verdicts if verdicts[name] == verdict]:
                sentences.append(f"{opening}: {', '.join(names)}.")
        return " ".join(sentences)

    def _notes(self) -> tuple[str, ...]:
        outcome, notes = self.outcome, []
        if outcome.ram is None:
            return ()
        if outcome.trace.stop is not None:
            notes.append(f"The preflight ended where {outcome.reason}. Nothing after that is counted.")
        if outcome.gpu is not None:
            allocated, reserved = map(size_text, outcome.gpu.peaks.since_reset)
            notes.append(f"torch would report {allocated} allocated and {reserved} reserved.")
            if outcome.target.held_on_card:
                notes.append(
                    f"That includes the {size_text(outcome.target.held_on_card)} that the kernel holds there now."
                )
            if outcome.is_gpu_binding:
                notes[-1] += f" It also takes {_range_text(outcome.ram)} of RAM."
        return (*notes, *outcome.trace.notes)

    def text(self) -> str:
        lines = [self.title, headline(self.outcome)]
        if self.outcome.binding is not None:
            split = ", ".join(
                f"{name} {size_text(size)}" for name, size in split_at_peak(self.outcome).items() if size
            )
            facts = self._facts()
            lines += [
                f"  {line}" for line in (facts[0], f"At the peak: {split}.", *facts[1:], *self._notes())
            ]
        if self.cure is not None:
            lines.append(card.advice_text(self.cure.findings, self.cure.rewrite))
        return "\n".join(filter(None, lines))

    def html(self) -> str:
        outcome = self.outcome
        sections = [markup.line(self.title, markup.QUIET)] if self.title else []
        sections.append(markup.verdict(outcome.verdict, headline(outcome)))
        if outcome.binding is not None:
            sections += [figures_html(outcome, self.cure), picture_html(outcome), markup.lines(self._facts())]
        if self.cure is not None:
            sections.append(card.advice_html(self.cure.findings, self.cure.rewrite))
        sections.append(markup.lines(self._notes(), markup.QUIET))
        if self.most_rows:
            sections.append(
                markup.section(sliders_html(outcome, self.on_cards, self.largest_batch, self.most_rows))
            )
        return markup.frame("".join(sections), markup.VERDICTS[outcome.verdict][1])

    def report(self) -> Report:
        outcome, cure = self.outcome, self.cure
        rewrite = cure.rewrite.cell if cure else None
        return Report(
            verdict=outcome.verdict,
            as_written=forecast_of(outcome),
            tuned=forecast_of(cure.outcome) if cure else unmeasured("no fix is offered"),
            plan=Plan(self.largest_batch or None, 1, None, 1, rewrite or "", {}),
            findings=cure.findings if cure else (),
            rewrite=rewrite,
            torch_peak=TorchPeak(*outcome.gpu.peaks.since_reset) if outcome.gpu else None,
            _summary=headline(outcome),
            _free_ram=outcome.target.free_ram,
            _notes=self._notes(),
            _view=_Drawn(self.text(), self.html()),
        )


@dataclass(frozen=True)
class _Drawn:
    """A report is kept for long, and must not keep the user's namespace and the traces alive."""

    words: str
    markup: str

    def text(self) -> str:
        return self.words

    def html(self) -> str:
        return self.markup
