"""Keep finished chunks on disk. docs/storage.md describes the format.

Releases 0.1.0 and 0.2.0 made other keys, so their chunks are not reused. They still open, and results that point
at them still load. Their pasted plans named files in a folder `plain/`, which is never deleted.
"""

from __future__ import annotations

import gc
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from datasets import Features

from memguard.core.machine.disk import discard
from memguard.core.store import leases
from memguard.core.store.chunk import Chunk

VERSION = 1
# A record's name for each field of a Chunk that is stored as it is. Listed, so that a rename cannot change the format.
_PLAIN_FIELDS = {
    "start": "start",
    "stop": "stop",
    "window": "batch_size",
    "rows": "rows",
    "size": "size",
    "returned_none": "returned_none",
    "widened": "widened",
}


def default_folder() -> Path:
    folder = os.environ.get("MEMGUARD_CACHE_DIR") or Path(datasets.config.HF_DATASETS_CACHE) / "memguard"
    return Path(folder).expanduser().resolve()


class Store:
    """A store is a folder of attempts, by key."""

    def __init__(self, folder: Path) -> None:
        self.root = folder / f"v{VERSION}"

    def attempts(self, key: str = "*") -> list[Path]:
        return sorted(self.root.glob(f"{key}/run-*"))

    def open(self, key: str, *, resume: bool, reuse_finished: bool) -> Attempt:
        """Go on with the key's latest attempt where that is allowed, or else start one."""
        endings = ["final"] if reuse_finished else ["final", "finished"]
        for latest in self.attempts(key)[-1:]:
            if resume and not any((latest / ending).exists() for ending in endings):
                return Attempt(self.root, latest)
        # New work never goes into an old folder, since a live Dataset may be reading that.
        folder = self.root / key / f"run-{time.time_ns():020d}-{uuid.uuid4().hex[:6]}"
        return Attempt(self.root, folder)

    def summary(self, key: str) -> dict[str, Any] | None:
        """Return what the latest attempt left when it finished, and the `time` of that, if it may be reused."""
        for folder in self.attempts(key)[-1:]:
            with suppress(OSError, ValueError, KeyError, TypeError):
                found = json.loads((folder / "finished").read_bytes())
                found["time"] = (folder / "finished").stat().st_mtime
                return found if found["version"] == VERSION and not (folder / "final").exists() else None
        return None

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Lend a folder for work whose key is not yet known."""
        attempt = self.open("draft", resume=False, reuse_finished=False)
        try:
            yield attempt.scratch
        finally:
            attempt.close()
            discard(attempt.folder)

    def size(self) -> int:
        return _size(self.root)

    def sizes(self) -> dict[Path, int]:
        return {folder: _size(folder) for folder in self.attempts()}

    def remove_unused(self, *, keep_resumable: bool = False) -> int:
        """Delete the attempts that no live process uses, and return the bytes freed."""
        freed = 0
        folders = [each for each in self.attempts() if not (keep_resumable and can_be_resumed(each))]
        for folder in leases.unused(self.root, folders):
            freed += _size(folder)
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                folder.parent.rmdir()
        return freed

    def clean(self, *, keep_resumable: bool = False) -> int:
        gc.collect()  # a deleted Dataset may still be waiting in a cycle
        return self.remove_unused(keep_resumable=keep_resumable)


def can_be_resumed(folder: Path) -> bool:
    """Tell whether an attempt is its job's latest, has finished chunks, and has yet to end."""
    has_ended = (folder / "finished").exists() or (folder / "final").exists()
    is_latest = folder == max(folder.parent.glob("run-*"), default=None)
    return is_latest and not has_ended and any(folder.glob("part-*.json"))


class Attempt:
    """An attempt is one try at one split of one job. Files in it never change, so two kernels can share it."""

    def __init__(self, root: Path, folder: Path) -> None:
        self._root, self.folder = root, folder
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        leases.take(root, folder)
        for stale in folder.glob("scratch-*"):
            if not leases.is_alive(root, stale.name.split("-")[1]):
                shutil.rmtree(stale, ignore_errors=True)
        self.scratch = folder / f"scratch-{leases.owner(root)}-{uuid.uuid4().hex[:6]}"
        self.scratch.mkdir()
        self.damaged = 0
        self.stored = [] if is_new else self._read()

    def _read(self) -> list[Chunk]:
        chunks = []
        for record in self.folder.glob("part-*.json"):
            try:
                chunks.append(_read_record(record))
            except (OSError, ValueError, KeyError, TypeError):
                self.damaged += 1
                record.unlink(missing_ok=True)
        return chunks

    def keep(self, chunk: Chunk, *, reusable: bool) -> Chunk:
        """Move a chunk out of the scratch folder. Its record, written last, is what makes it count."""
        name = f"part-{chunk.start:012d}-{uuid.uuid4().hex[:12]}"
        chunk = replace(
            chunk, name=name, file=chunk.file and chunk.file.replace(self.folder / f"{name}.arrow")
        )
        if reusable:
            draft = self.scratch / f"{name}.json"
            draft.write_text(json.dumps(_record_of(chunk)))
            draft.replace(self.folder / draft.name)
        else:
            self.retire()
        return chunk

    def forget(self, chunk: Chunk) -> None:
        """Delete a chunk's record. Its file stays until the folder goes, since another kernel may have taken it up."""
        (self.folder / f"{chunk.name}.json").unlink(missing_ok=True)

    @property
    def is_private(self) -> bool:
        """Tell whether no result, and no other process, can be using its files."""
        return not (self.folder / "finished").exists() and not leases.has_others(self._root, self.folder)

    def retire(self) -> None:
        """Keep any later run from resuming this one."""
        (self.folder / "final").touch()

    def finish(self, summary: dict[str, Any] | None) -> None:
        """Mark the attempt as finished.

        `summary` lets the same call return at once. Without one, it is profiled and checked again.
        """
        draft = self.scratch / "finished"
        draft.write_text("" if summary is None else json.dumps({"version": VERSION, **summary}))
        draft.replace(self.folder / "finished")

    def discard_chunks(self) -> None:
        """Drop chunks that the result no longer needs. The result may be a file of this folder, which then stays."""
        if not self.is_private:
            self.retire()
        elif any(self.folder.glob("rows*.arrow")):
            self.finish(None)
            for file in self.folder.glob("part-*"):
                file.unlink()
        else:
            self.delete()

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()

    def close(self) -> None:
        discard(self.scratch)
        leases.end_run(self.folder)


def _record_of(chunk: Chunk) -> dict[str, Any]:
    record: dict[str, Any] = {
        "version": VERSION,
        **{key: getattr(chunk, name) for key, name in _PLAIN_FIELDS.items()},
    }
    record["features"] = None if chunk.features is None else chunk.features.to_dict()
    record["skipped"] = sorted(chunk.skipped.items())
    record["borrowed"] = 0
    if chunk.read:
        record["read"] = chunk.read
    if chunk.wrote:
        record["wrote"] = chunk.wrote
    if chunk.source:
        record["source"] = chunk.source
    return record


def _read_record(record: Path) -> Chunk:
    fields = json.loads(record.read_bytes())
    file = record.with_suffix(".arrow") if fields["rows"] else None
    # An Arrow stream that is cut short between two batches would load without an error.
    if fields["version"] != VERSION or (file and file.stat().st_size != fields["size"]):
        raise ValueError(record)
    features = None if fields["features"] is None else Features.from_dict(fields["features"])
    # Earlier releases gave the names, or the count, of the columns that they left in the input's files.
    borrowed = fields.get("borrowed_columns") or list(features or ())[: fields["borrowed"]]
    return Chunk(
        **{name: fields[key] for key, name in _PLAIN_FIELDS.items()},
        file=file,
        features=features,
        skipped=dict(fields["skipped"]),
        name=record.stem,
        borrowed=tuple(borrowed),
        source=fields.get("source", {}),
        wrote=fields.get("wrote", {}),
        read=fields.get("read", {}),
    )


def _size(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):
            total += file.stat().st_size if file.is_file() else 0
    return total
