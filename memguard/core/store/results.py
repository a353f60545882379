"""Record what is known of each result that memguard has put in, or taken from, the cache of `datasets`."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from memguard.core.store.store import Store, default_folder

VERSION = 1


@dataclass(frozen=True)
class Record:
    """A record ties cached files to the call that made them. Without one, they count as plain `map`'s."""

    files: tuple[Path, ...]
    fingerprint: str
    key: str  # of the call that made it
    helpers: str  # a digest of the user's imported code, which datasets' own name for it leaves out
    is_pure: bool
    summary: dict[str, Any] | None = None  # of the run that made it, with its report

    @property
    def time(self) -> float:
        return newest(self.files)


def newest(files: Sequence[Path]) -> float:
    return max(file.stat().st_mtime for file in files)


def _place(name: str) -> Path:
    return Store(default_folder()).root / "results" / f"{xxhash.xxh3_128_hexdigest(os.fsencode(name))}.json"


def _stamps(files: Sequence[Path]) -> list[list[object]]:
    return [[str(file), (info := file.stat()).st_size, info.st_mtime_ns] for file in files]


def write(name: str, record: Record) -> None:
    """Write a record. Without one the result is only checked again, so a full disk is no error here."""
    place = _place(name)
    with suppress(OSError):
        fields = {
            "version": VERSION,
            "files": _stamps(record.files),
            "fingerprint": record.fingerprint,
            "key": record.key,
            "helpers": record.helpers,
            "pure": record.is_pure,
            "summary": record.summary,
        }
        place.parent.mkdir(parents=True, exist_ok=True)
        draft = place.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(fields))
        draft.replace(place)


def read(name: str) -> Record | None:
    """Read a record, or None once its files have been deleted or replaced, as `cleanup_cache_files` and plain `map` do."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads(_place(name).read_bytes())
        files = tuple(Path(stamp[0]) for stamp in fields["files"])
        if fields["version"] == VERSION and fields["files"] == _stamps(files):
            return Record(
                files, *(fields[key] for key in ("fingerprint", "key", "helpers", "pure", "summary"))
            )
    return None
