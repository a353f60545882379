"""Notice which of a function's variables it has changed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection
from dataclasses import dataclass

from memguard.usercode import values
from memguard.usercode.captured import Captured
from memguard.usercode.digest import capture
from memguard.usercode.variables import MISSING, Variable, generators

_MOST_REMADE = 4  # entries of one memo; each costs a call of the user's helper


@dataclass(frozen=True)
class Change:
    label: str
    name: str
    only_appended_to: bool


@dataclass(frozen=True)
class Transition:
    """Digests by label."""

    before: dict[str, str]
    after: dict[str, str]


class ChangeWatch:
    """Compares each look with the first. A memo may gain entries, if they are as a fresh call makes them."""

    def __init__(
        self, look: Callable[[], Captured], *, may_remake: bool, state: Collection[str] = ()
    ) -> None:
        """`state` names the variables that are already known to change."""
        self._look, self._may_remake, self._state = look, may_remake, state
        self.first = self.latest = look()
        self._before = {
            label: digest
            for label, digest in self.first.digests.items()
            if not (self.first.variables[label].made_by and self.first.variables[label].get() is MISSING)
        }
        self._changed: dict[str, Change] = {}
        self._remade: collections.Counter[str] = collections.Counter()

    def forgive(self, labels: Collection[str]) -> None:
        """Compare these with the latest look from now on, and so the variables that they have brought."""
        for label in self.latest.digests.keys() - self.first.digests.keys() if labels else ():
            self._before.setdefault(label, self.latest.digests[label])
        for label in self.latest.digests.keys() & labels:
            self._before[label] = self.latest.digests[label]
            self._changed.pop(label, None)

    def changes(self) -> list[Change]:
        """All so far, since a value that has come back was still changed."""
        self.latest = now = self._look()
        labels = now.changed_since(self._before)
        others = [now.variables[label] for label in (*labels, *self._changed) if label in now.variables]
        has_state = any(not variable.is_generator for variable in others)
        for label, variable in now.variables.items():
            if variable.made_by and label not in self._before and variable.get() is not MISSING:
                self._before[label] = now.digests[label]
                labels += [] if self._is_as_made(variable, has_state) else [label]
        for label in labels:
            variable = now.variables[label]
            rebindable = (
                not variable.is_generator and not variable.made_by and variable.label != variable.name
            )
            self._changed[label] = Change(label, variable.name, rebindable and variable.name not in now.read)
        return list(self._changed.values())

    def newly_unseen(self) -> list[str]:
        """Variables that have come to hold what cannot be read or shared, as of the latest look."""
        before, now = ({*found.unseen, *found.handles, *found.shared} for found in (self.first, self.latest))
        return sorted(now - before)

    def _is_as_made(self, entry: Variable, has_state: bool) -> bool:
        value = entry.get()
        if entry.name in self._state:
            return False
        if not self._may_remake or values.is_steady(value) or self._remade[entry.name] >= _MOST_REMADE:
            return True
        assert entry.made_by is not None
        if has_state:  # a second call could change that too. Lazy state is made with no arguments
            return entry.has_arguments or values.is_immutable(value)
        self._remade[entry.name] += 1
        held = capture({"": value}, with_generators=False)
        if held.weights:  # a model may not fit twice
            return True
        draws = [(generator, generator.get()) for generator in generators()]
        try:
            return held.digests[""] == capture({"": entry.made_by()}, with_generators=False).digests[""]
        except Exception:
            return False
        finally:
            for generator, position in draws:
                generator.set(position)
