"""What tells a stream from any other, for as long as its own state can stand for the rows that it has given."""

from __future__ import annotations

from datasets import IterableDataset

from memguard.core.arrow import streams
from memguard.core.log import log
from memguard.mapping.function.captured import Captured, Look
from memguard.mapping.function.digest import capture


class Identity:
    """Made before the stream's first row is read."""

    def __init__(self, stream: IterableDataset) -> None:
        self._stream = stream
        self._key: str | None = None
        if not streams.has_shuffle_buffer(stream):
            found = self._look(thorough=True)
            log.debug("what cannot be read of the stream: %s", [*found.opaque, *found.deferred])
            if not (found.opaque or found.deferred):
                self._key, self._unread = found.key(), self._look().key()

    def now(self) -> str | None:
        """None once reading has changed what it holds, such as a set of the rows seen: a jump would not."""
        if self._key is not None and self._look().key() != self._unread:
            log.debug("reading the stream changes what it holds")
            self._key = None
        return self._key

    def _look(self, *, thorough: bool = False) -> Captured:
        return capture({"the stream": streams.recipe(self._stream)}, Look(thorough=thorough, cautious=True))
