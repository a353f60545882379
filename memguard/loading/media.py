"""Find audio and image files, and make columns of them that decode only when a row is read."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path

import pyarrow as pa
from datasets import Audio, ClassLabel, Image

from memguard.core.arrow.headers import AUDIO_ENDINGS, IMAGE_ENDINGS
from memguard.core.errors import MemGuardError
from memguard.core.units import count_text
from memguard.loading.reading import QUOTED_CELL, Reading
from memguard.loading.text_file import TextFile

Row = tuple[int, list[str]]  # a line's number, and its cells

_ENDINGS = AUDIO_ENDINGS + IMAGE_ENDINGS
MEDIA_PATH = f"(?:{'|'.join(map(re.escape, _ENDINGS))})"
_COMMON_VOICE, _LJSPEECH = "clips", "wavs"  # the folders beside their tables
_STORAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_SPLITS = {"train", "training", "test", "testing", "validation", "valid", "val", "dev", "eval"}
_MOST_LISTED = 20  # missing files: enough to show a pattern
_BATCH_ROWS = 20_000  # a few megabytes of paths
_TRIED_ROWS = 40  # each cell costs a look on disk for every ending
_ALIKE = 0.5  # a transcript shares at least this much with its normalized form, and a speaker's name far less


def kind_of(path: str) -> str | None:
    path = path.strip().lower()
    if path.endswith(AUDIO_ENDINGS):
        return "audio"
    return "image" if path.endswith(IMAGE_ENDINGS) else None


def split_of(name: str) -> str | None:
    return next((word for word in re.split(r"[^a-z]+", name.lower()) if word in _SPLITS), None)


def _declare(name: str, kind: str, reading: Reading) -> None:
    reading.features[name] = (
        Audio(sampling_rate=reading.options.sampling_rate) if kind == "audio" else Image()
    )


def _column(paths: Sequence[str]) -> pa.Array:
    return pa.StructArray.from_arrays(
        [pa.nulls(len(paths), pa.binary()), pa.array(paths, pa.string())], fields=list(_STORAGE)
    )


def _add_to_fingerprint(paths: Sequence[str], reading: Reading) -> None:
    """Cover each file's size and time, so that a map over edited media does not resume."""
    for path in filter(os.path.isfile, paths):
        found = os.stat(path)
        reading.media_digest.update(f"{found.st_size} {found.st_mtime_ns} ".encode())


def with_media(
    tables: Iterable[pa.Table], name: str, manifest: Path, reading: Reading, *, in_place: bool
) -> Iterator[pa.Table]:
    """Resolve the paths in column `name`. A named column of paths stays as well."""
    finder, missing, count = _Finder(manifest, reading), list[str](), 0
    kind = None
    for table in tables:
        if name not in table.column_names or not pa.types.is_string(table[name].type):
            yield table
            continue
        written = [path or "" for path in table[name].to_pylist()]
        paths = [finder.find(path) or "" for path in written]
        _add_to_fingerprint(paths, reading)
        kinds = (kind_of(path or text) for text, path in zip(written, paths))
        kind = kind or next(filter(None, kinds), "audio")
        target = name if in_place or kind in table.column_names else kind
        absent = [text for text, path in zip(written, paths) if not path]
        missing, count = (missing + absent)[:_MOST_LISTED], count + len(absent)
        _declare(target, kind, reading)
        reading.maybe_numbers.discard(name)
        reading.unused_options.discard("media_folder")
        if target == name:
            yield table.set_column(table.column_names.index(name), name, _column(paths))
        else:
            yield table.append_column(target, _column(paths))
    if count:
        listed = "".join(f"\n  {path!r}" for path in missing)
        if count > len(missing):
            listed += f"\n  and {count - len(missing):,} more"
        raise MemGuardError(
            f"{str(manifest)!r} names {count_text(count, f'missing {kind} file')}. "
            f"Relative paths start at {' or '.join(repr(str(folder)) for folder in finder.folders)}. "
            f'Name another media_folder=; or, to keep the paths as text, use types={{"{name}": "string"}}.{listed}'
        )


def read_files(paths: Sequence[Path], root: Path, reading: Reading) -> Iterator[pa.Table]:
    """Make a row of each file. Folders such as train/ give a `split` column, and those below them a `label`."""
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
    labels = {home: "/".join(parts[1:] if in_splits else parts) for home, parts in homes.items()}
    classes = {label: number for number, label in enumerate(sorted(set(labels.values()) - {""}))}
    if labelled := len(classes) > 1:
        reading.features["label"] = ClassLabel(names=list(classes))
        if not all(labels.values()):
            reading.note("some files lie in no class's folder, so their label is None.")
    remaining = iter(paths)
    while batch := list(itertools.islice(remaining, _BATCH_ROWS)):
        found = [str(path) for path in batch]
        _add_to_fingerprint(found, reading)
        columns = {name: _column(found)}
        if labelled:
            columns["label"] = pa.array([classes.get(labels[path.parent]) for path in batch], pa.int64())
        if in_splits:
            columns["split"] = pa.array([homes[path.parent][0] for path in batch])
        yield pa.table(columns)


class _Finder:
    """A finder looks in media_folder= alone; or else beside the table, and then in clips/ and wavs/ there."""

    def __init__(self, table: Path, reading: Reading) -> None:
        home = Path(os.path.abspath(table)).parent
        if reading.options.media_folder is None:
            self.folders = [home, *filter(Path.is_dir, (home / _COMMON_VOICE, home / _LJSPEECH))]
        else:
            self.folders = [_named_folder(os.path.expanduser(reading.options.media_folder), home)]

    def find(self, written: str) -> str | None:
        written = written.strip()
        spellings = dict.fromkeys((written, written.replace("\\", "/")))
        paths = [
            os.path.join(folder, os.path.expanduser(one)) for folder in self.folders for one in spellings
        ]
        found = next(filter(os.path.isfile, paths), None)
        if found or not written or written.lower().endswith(_ENDINGS):
            return found
        return next(filter(None, map(_with_ending, reversed(paths))), None)


def _with_ending(stem: str) -> str | None:
    for endings in (_ENDINGS, map(str.upper, _ENDINGS)):
        found = [stem + ending for ending in endings if os.path.isfile(stem + ending)]
        if len(found) > 1:
            raise MemGuardError(
                f"A name with no ending may mean {found[0]!r} or {found[1]!r}. "
                "Write the endings in the table, or name a media_folder= that holds one of the two."
            )
        if found:
            return found[0]
    return None


def _named_folder(name: str, home: Path) -> Path:
    places = list(dict.fromkeys(os.path.abspath(path) for path in (home / name, name)))
    found = [place for place in places if os.path.isdir(place)]
    if not found:
        raise MemGuardError(
            f"media_folder is {name!r}, but there is no folder {' or '.join(map(repr, places))}."
        )
    if not os.path.samefile(found[0], found[-1]):
        raise MemGuardError(f"media_folder may mean {found[0]!r} or {found[1]!r}. Give its whole path.")
    return Path(found[0])


class Ids:
    """Some tables name their media by id, which is a file's name with no ending.

    Ids are sought only under media_folder=, in Common Voice's `path`, and in LJSpeech's first column.
    """

    def __init__(self, file: TextFile, reading: Reading) -> None:
        finder = _Finder(file.path, reading)
        self._file, self._find = file, functools.cache(finder.find)
        self._beside = {folder.name for folder in finder.folders[1:]}
        typed = any(isinstance(kind, Audio | Image) for kind in reading.types.values())
        self._anywhere = reading.options.media_folder is not None and not typed

    def delimiter(self, lines: list[str], delimiters: str) -> str | None:
        """Find the delimiter that follows an id at the start of a line."""
        if not self._anywhere and _LJSPEECH not in self._beside:
            return None
        marks = delimiters if self._anywhere else "|"
        starts = (line.partition(mark) for line in lines[:_TRIED_ROWS] for mark in marks)
        return next((mark for start, mark, _ in starts if mark and self._find(start)), None)

    def column(self, rows: list[Row], delimiter: str) -> int | None:
        """Find the column whose cells name the most files."""
        rows = rows[:_TRIED_ROWS]
        if self._anywhere:
            columns = list(range(max(len(cells) for _, cells in rows)))
        elif _LJSPEECH in self._beside and delimiter == "|":
            columns = [0]
        elif _COMMON_VOICE in self._beside:
            columns = [cells.index("path") for _, cells in rows if "path" in cells][:1]
        else:
            return None
        files = {at: [self._find(cells[at]) for _, cells in rows if len(cells) > at] for at in columns}
        counts = {at: len(set(found) - {None}) for at, found in files.items()}
        best = [at for at in columns if counts[at] == max(counts.values()) > 0]
        if len(best) > 1 and files[best[0]] != files[best[1]]:
            raise self._file.error(
                rows[0][0],
                f"columns {best[0] + 1} and {best[1] + 1} both name files in media_folder. "
                "Choose with types=, giving the column datasets.Audio() or datasets.Image().",
            )
        return best[0] if best else None

    def as_paths(self, rows: list[Row], column: int) -> list[Row]:
        """Put a path in place of each id, so that a title and a header are told as in any manifest."""
        found = [len(cells) > column and self._find(cells[column]) for _, cells in rows[:_TRIED_ROWS]]
        first, path = next((at, path) for at, path in enumerate(found) if path)
        width = len(rows[first][1])

        def is_data(at: int, cells: list[str]) -> bool:
            # A first row whose file is missing must not pass for a header.
            return at >= first or (len(cells) >= width and bool(re.search(r"\d", cells[column])))

        return [
            (number, [*cells[:column], path, *cells[column + 1 :]] if is_data(at, cells) else cells)
            for at, (number, cells) in enumerate(rows)
        ]

    def names(self, rows: list[Row], column: int, width: int) -> list[str]:
        """Give LJSpeech's names to a table with no header, or refuse one that is not like it."""
        texts = [[cell[:QUOTED_CELL].lower() for cell in cells] for _, cells in rows if len(cells) == 3]
        alike = (SequenceMatcher(None, cells[1], cells[2]).ratio() >= _ALIKE for cells in texts)
        if column == 0 and (width < 3 or (width == 3 and any(alike))):
            return ["id", "text", "normalized_text"][:width]
        raise self._file.error(
            rows[0][0], f"its {width} cells have no header. Give names=, with a name for each."
        )
