"""Ask a session about a job as written, with other batches, on other cards, or with other text."""

from __future__ import annotations

import time
from dataclasses import replace

from memguard.forecast.hollow.cards import CARDS
from memguard.forecast.hollow.trace import Stop, Trace
from memguard.models.editing import Editor
from memguard.models.job import Resize, Variant
from memguard.models.outcome import Outcome
from memguard.models.session import Session

_MOST_SEARCHED_ROWS = 4096
_MOST_TRACES = 4  # in one search for a batch


class Explorer:
    def __init__(self, session: Session, seconds: float) -> None:
        self.session, self.card = session, session.target.card
        self._found: dict[Variant, Outcome] = {}
        self.allow(seconds)
        self.written = self.outcome(Variant(self.card))

    def allow(self, seconds: float) -> None:
        """Sets the time that all further traces may take."""
        self._deadline = time.monotonic() + seconds

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline and not self.session.cancelled.is_set()

    def outcome(self, variant: Variant) -> Outcome:
        if variant not in self._found:
            if not self.has_time:
                return Outcome(
                    self.session.job, self.session.target, variant.card, Trace(stop=Stop("was given no time"))
                )
            trace = self.session.trace(variant, max(self._deadline - time.monotonic(), 0))
            job = self.session.job if variant.text is None else replace(self.session.job, text=variant.text)
            found = Outcome(job, self.session.target, variant.card, trace)
            if not self.has_time:
                return found
            self._found[variant] = found
        return self._found[variant]

    def resized(self, rows: int) -> Outcome:
        facts = self.written.trace.facts
        # Without a loader, the batch is resized as it reaches the model, which labels that are kept apart do not follow.
        text = None if facts.has_loader else Editor(self.session.job).batch_size(facts.batch_size or 0, rows)
        if text:
            edited = self.outcome(Variant(self.card, text))
            if edited.trace.facts.batch_size == rows:
                return edited
        resize = Resize(rows, facts.batch_size, facts.has_loader, facts.trains)
        return self.outcome(Variant(self.card, resize=resize))

    @property
    def most_rows(self) -> int:
        facts = self.written.trace.facts
        searched = max(_MOST_SEARCHED_ROWS, facts.batch_size or 0)
        return min(facts.most_rows or searched, searched)

    def largest_batch(self) -> int | None:
        """Returns the largest size that was traced and fits, 0 if one row does not, or None if none was found."""
        found, rows = self.written, self.written.trace.facts.batch_size
        if rows is None or found.verdict == "unknown":
            return None
        rows = min(rows, self.most_rows)
        good, bad = 0, self.most_rows + 1
        for traces in range(_MOST_TRACES + 1):
            if found.verdict == "fits":
                good = rows
            elif found.verdict != "unknown":
                bad = rows
            if bad == 1 or found.is_too_big_without_a_batch:
                return 0
            if found.verdict == "unknown" or not self.has_time or traces == _MOST_TRACES or bad == good + 1:
                break
            rows = max(found.guess_largest_batch(rows, bad - 1), 1)
            if rows <= good * 1.03:
                break
            found = self.resized(rows)
        return good or None

    def on_cards(self) -> list[Outcome]:
        """One trace serves every common card, unless the code takes another path on those of another architecture."""
        if self.card is None or self.written.gpu is None:
            return []
        found, is_recent = [], self.card.is_ampere_or_later
        other = next(card for card in CARDS if card.is_ampere_or_later != is_recent)
        for card in (each for each in CARDS if each.is_common):
            differs = (
                card.is_ampere_or_later != is_recent and self.written.trace.facts.depends_on_architecture
            )
            # An older card needs more than a recent one, so one that is too small already is not traced.
            is_too_small = is_recent and self.written.gpu.peaks.allocated + card.context > card.memory
            traced = self.outcome(Variant(other)) if differs and not is_too_small else self.written
            if traced.gpu is not None:
                found.append(traced if card == traced.card else replace(traced, card=card))
        return found
