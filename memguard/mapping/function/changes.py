"""Notice which of a function's variables it has changed."""

from __future__ import annotations

from collections.abc import Callable, Collection

from memguard.mapping.function.captured import Captured


class ChangeWatch:
    """Compares each look at the variables with the first."""

    def __init__(self, look: Callable[[], Captured]) -> None:
        self._look = look
        self.latest = look()
        self._before = dict(self.latest.digests)
        self._changed: dict[str, str] = {}

    def forgive(self, labels: Collection[str]) -> None:
        """Compare these with the latest look from now on, and so the variables that they have brought."""
        for label, digest in self.latest.digests.items() if labels else ():
            if label in labels or label not in self._before:
                self._before[label] = digest
                self._changed.pop(label, None)

    def changes(self) -> dict[str, str]:
        """Names by label, of all so far, since a value that has come back was still changed."""
        self.latest = now = self._look()
        self._changed.update({label: now.variables[label].name for label in now.changed_since(self._before)})
        return dict(self._changed)
