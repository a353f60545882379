"""A call's chunks go into the store, or into an `output` folder on this machine."""

from __future__ import annotations

import mmap
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from memguard.core.errors import StorageFailed
from memguard.core.store.layout import CHUNKS, MARKER, OutputLayout, Result
from memguard.core.store.leases import can_lock
from memguard.core.store.store import Attempt, Store, default_folder


class Destination:
    """A call with no `output` keeps its chunks in the store alone."""

    is_output = False  # the result must stand on its own, and open with load_from_disk
    ram = 0  # that it may take in the kernel during a run

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or default_folder()  # whose disk the chunks fill

    def fit_into(self, headroom: int) -> None:
        """Take only a small share of the RAM that is free."""

    def store(self, split: str | None) -> Store:
        return Store(self.folder)

    def fetch(self, split: str | None, key: str, *, finished_too: bool) -> None:
        """Bring an earlier run's chunks into the store, if they are elsewhere."""

    def open(self, split: str | None, key: str, *, resume: bool, reuse_finished: bool) -> Attempt:
        return self.store(split).open(key, resume=resume, reuse_finished=reuse_finished)

    @property
    def is_behind(self) -> bool:
        """Tell whether so much finished work is on this machine alone that the run should wait."""
        return False

    def catch_up(self) -> None:
        """Wait until the finished work has arrived, or raise."""

    def news(self) -> list[str]:
        """Return what has happened in the background since the last look."""
        return []

    def publish(self, results: Sequence[Result]) -> None:
        """Make the result open with load_from_disk."""

    def close(self) -> None:
        """End any work in the background, however the call has ended."""


class Folder(Destination):
    """In a folder on this machine, the chunks are the result's own files, so nothing is copied."""

    is_output = True

    def __init__(self, folder: Path, layout: OutputLayout) -> None:
        super().__init__(folder)
        self._layout = layout

    def claim(self) -> None:
        folder = self.folder
        is_file = any(path.exists() and not path.is_dir() for path in (folder, *folder.parents))
        is_empty = not folder.is_dir() or not any(folder.iterdir())
        self._layout.check(str(folder), is_file=is_file, is_empty=is_empty, read=self._read)
        if is_empty:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / MARKER).write_bytes(self._layout.marker)
            except OSError as error:
                raise StorageFailed(f"Could not write to {folder}: {error}") from error

    def _read(self, name: str) -> bytes | None:
        return (self.folder / name).read_bytes() if (self.folder / name).is_file() else None

    def can_be_a_store(self) -> bool:
        """Try to rename, map and lock a file, as a mounted bucket may not allow."""
        first, second = (self.folder / f".memguard-{uuid.uuid4().hex}" for _ in range(2))
        try:
            first.write_bytes(b"?")
            first.replace(second)
            with second.open("rb") as opened:
                mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ).close()
            return can_lock(second)
        except (OSError, NotImplementedError):
            return False
        finally:
            for file in (first, second):
                with suppress(OSError):
                    file.unlink()

    def store(self, split: str | None) -> Store:
        return Store(self.folder / self._layout.home(split) / CHUNKS)

    def publish(self, results: Sequence[Result]) -> None:
        index = self._layout.index(results)
        if any(self._read(name) != content for name, content in index.items()):
            # The entry goes first, or a stop could leave old and new mixed.
            (self.folder / self._layout.entry).unlink(missing_ok=True)
            for name, content in index.items():
                draft = (self.folder / name).with_suffix(".memguard")
                draft.write_bytes(content)
                draft.replace(self.folder / name)
        for split in self._layout.names:
            self.store(split).remove_unused()
