"""Audio and image files, as columns that decode only when a row is read."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
from datasets import Audio, ClassLabel, Image

from memguard.core.arrow.headers import AUDIO_ENDINGS, IMAGE_ENDINGS
from memguard.core.errors import MemGuardError
from memguard.core.units import count_text
from memguard.loading.finder import Finder
from memguard.loading.reading import Reading

MEDIA_PATH = f"(?:{'|'.join(map(re.escape, AUDIO_ENDINGS + IMAGE_ENDINGS))})"
_STORAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_SPLITS = {"train", "training", "test", "testing", "validation", "valid", "val", "dev", "eval"}
_MOST_LISTED = 20  # missing files: enough to show a pattern
_BATCH_ROWS = 20_000  # a few megabytes of paths


def kind_of(path: str) -> str | None:
    path = path.strip().lower()
    return "audio" if path.endswith(AUDIO_ENDINGS) else "image" if path.endswith(IMAGE_ENDINGS) else None


def split_of(name: str) -> str | None:
    return next((word for word in re.split(r"[^a-z]+", name.lower()) if word in _SPLITS), None)


def _declare(name: str, kind: str, reading: Reading) -> None:
    reading.features[name] = Audio(sampling_rate=reading.sampling_rate) if kind == "audio" else Image()


def _column(paths: Sequence[str]) -> pa.Array:
    return pa.StructArray.from_arrays(
        [pa.nulls(len(paths), pa.binary()), pa.array(paths, pa.string())], fields=list(_STORAGE)
    )


def _recorded(paths: Sequence[str | None], reading: Reading) -> list[str]:
    """The fingerprint covers each file's size and time. A missing one has an empty path."""
    for path in filter(os.path.isfile, filter(None, paths)):
        found = os.stat(path)
        reading.outside.update(f"{found.st_size} {found.st_mtime_ns} ".encode())
    return [path or "" for path in paths]


def with_media(
    tables: Iterable[pa.Table], name: str, manifest: Path, reading: Reading, *, in_place: bool
) -> Iterator[pa.Table]:
    """Resolve the paths in column `name`. A named column of paths stays as well."""
    finder, missing, count = Finder(manifest, reading), list[str](), 0
    kind = None
    for table in tables:
        if name not in table.column_names or not pa.types.is_string(table[name].type):
            yield table
            continue
        written = [path or "" for path in table[name].to_pylist()]
        paths = _recorded([finder.find(path) for path in written], reading)
        kind = kind or next(
            filter(None, (kind_of(path or text) for text, path in zip(written, paths))), "audio"
        )
        target = name if in_place or kind in table.column_names else kind
        absent = [text for text, path in zip(written, paths) if not path]
        missing, count = (missing + absent)[:_MOST_LISTED], count + len(absent)
        _declare(target, kind, reading)
        reading.untyped.discard(name)
        reading.unused.discard("media_folder")
        column = _column(paths)
        yield (
            table.set_column(table.column_names.index(name), name, column)
            if target == name
            else table.append_column(target, column)
        )
    if count:
        listed = "".join(f"\n  {path!r}" for path in missing) + f"\n  and {count - len(missing):,} more" * (
            count > len(missing)
        )
        raise MemGuardError(
            f"{str(manifest)!r} names {count_text(count, f'missing {kind} file')}. "
            f"Relative paths start at {' or '.join(repr(str(folder)) for folder in finder.folders)}. "
            f'Name another media_folder=; or, to keep the paths as text, use types={{"{name}": "string"}}.{listed}'
        )


def read_files(paths: Sequence[Path], root: Path, reading: Reading) -> Iterator[pa.Table]:
    """One row a file. Folders such as train/ give a `split` column, and those below them a `label`."""
    kinds = {str(kind_of(path.name)) for path in paths}
    if len(kinds) > 1:
        raise MemGuardError(
            f'{str(root)!r} holds both audio and images. Choose with a pattern, such as "**/*.wav".'
        )
    kind = kinds.pop()
    (name,) = reading.named([kind])
    _declare(name, kind, reading)
    homes = {home: home.relative_to(root).parts for home in {path.parent for path in paths}}
    in_splits = all(parts and parts[0].lower() in _SPLITS for parts in homes.values())
    labels = {home: "/".join(parts[in_splits:]) for home, parts in homes.items()}
    classes = {label: number for number, label in enumerate(sorted(set(labels.values()) - {""}))}
    if labelled := len(classes) > 1:
        reading.features["label"] = ClassLabel(names=list(classes))
        if not all(labels.values()):
            reading.note("some files lie in no class's folder, so their label is None.")
    remaining = iter(paths)
    while batch := list(itertools.islice(remaining, _BATCH_ROWS)):
        found = _recorded([str(path) for path in batch], reading)
        columns = {name: _column(found)}
        if labelled:
            columns["label"] = pa.array([classes.get(labels[path.parent]) for path in batch], pa.int64())
        if in_splits:
            columns["split"] = pa.array([homes[path.parent][0] for path in batch])
        yield pa.table(columns)
