"""Choose the reader for a source."""

from __future__ import annotations

import copy
import glob
import inspect
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Audio, Dataset, DatasetDict, Image, IterableDataset

from memguard.core.arrow import streams
from memguard.core.arrow.files import empty
from memguard.core.arrow.stream_values import Storable, common_media, decoder_feature
from memguard.core.errors import MemGuardError
from memguard.core.libraries import is_instance
from memguard.loading import arrays, delimited, json_files, media, python_objects
from memguard.loading.delimited_layout import is_manifest
from memguard.loading.reading import FORMATS, QUOTED_PATH, Reading
from memguard.loading.text_file import TextFile

_STREAM_BATCH_ROWS = 128
_URL_START = 20  # characters, which hold any scheme: a later "://" is in prose or a path
_ENDINGS = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".pt", ".pth"), "pt"),
    ".npy": "npy",
}
_TEXT_READERS = {
    "text": delimited.read_text,
    "csv": delimited.read_delimited,
    "jsonl": json_files.read_json,
}
_BINARY_READERS = {"parquet": arrays.read_parquet, "npy": arrays.read_npy, "pt": arrays.read_pt}


def read_source(source: Any, reading: Reading) -> Iterator[pa.Table]:
    if isinstance(source, str | os.PathLike):
        return _read_path(os.path.expanduser(os.fspath(source)), reading)
    if isinstance(source, list | tuple) and source and all(isinstance(item, os.PathLike) for item in source):
        return _read_files([Path(os.path.abspath(item)) for item in source], reading)
    if isinstance(source, IterableDataset):
        return _read_stream(source, reading)
    if isinstance(source, Dataset | DatasetDict):
        raise MemGuardError(f"The source is already a {type(source).__name__}. Use it as it is.")
    if is_instance(source, "pandas", "DataFrame"):
        return python_objects.read_frame(source, reading)
    if is_instance(source, "pandas", "Series"):
        return python_objects.read_series(source, reading)
    if arrays.is_array(source):
        return arrays.read_array(source, reading)
    if isinstance(source, Mapping):
        if source and all(map(arrays.is_array, source.values())):
            return arrays.read_arrays(source, reading)
        return python_objects.read_columns(source, reading)
    if callable(source) and not isinstance(source, Iterable) and not inspect.isclass(source):
        source = source()
    if not isinstance(source, Iterable) or isinstance(source, bytes | str | set | frozenset | Mapping):
        raise MemGuardError(
            f"The data is a {type(source).__name__}. Pass a Dataset, a path, a list, a frame, a dict of columns "
            "or a generator function."
        )
    return python_objects.read_rows(source, reading)


def _read_stream(stream: IterableDataset, reading: Reading) -> Iterator[pa.Table]:
    features, stream = stream.features, streams.where_it_stands(stream, None)
    if features:
        reading.types = {**copy.deepcopy(features), **reading.types}  # sampling_rate= changes them
        yield empty(features.arrow_schema)
    if streams.holds_tables(stream) and not streams.has_loaded_state(stream):  # a state counts single rows
        yield from streams.where_it_stands(stream, "arrow").iter(_STREAM_BATCH_ROWS)
    elif streams.yields_encoded_values(stream):
        yield from python_objects.read_rows(streams.undecoded(stream), reading)
    else:
        yield from python_objects.read_rows((_storable(row, reading) for row in stream), reading)


def _storable(row: dict[str, Any], reading: Reading) -> dict[str, Any]:
    for name, value in row.items():
        if name not in reading.types and (kind := decoder_feature(value)):
            reading.features[name] = common_media(reading.features.get(name, kind), kind)
    return {
        name: Storable(for_a_map=False).of(value, reading.types.get(name), name)
        for name, value in row.items()
    }


def _read_path(text: str, reading: Reading) -> Iterator[pa.Table]:
    if "://" in text[:_URL_START]:
        raise MemGuardError(f"{text!r} is a URL. Download it, or use datasets.load_dataset.")
    if os.path.isdir(text):
        return _read_folder(Path(os.path.abspath(text)), reading)
    is_pattern = not os.path.exists(text) and "\0" not in text
    found = glob.glob(text, recursive=True) if is_pattern else filter(os.path.exists, [text])
    if not (paths := [Path(os.path.abspath(path)) for path in found if not os.path.isdir(path)]):
        raise MemGuardError(
            f"No file matches {text[:QUOTED_PATH]!r}, from {os.getcwd()!r}. For one text as a row, pass [text]."
        )
    return _read_files(sorted(paths, key=_natural), reading)


def _natural(path: Path) -> list[Any]:
    """Give a sort key that puts part-2 before part-10."""
    return [
        (int(piece), piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", str(path)))
    ]


def _files_under(folder: Path) -> list[Path]:
    """List the files that are not hidden. Links are followed, but never in a circle."""
    paths, seen = [], set()
    for home, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(home))
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and os.path.realpath(Path(home, name)) not in seen
        ]
        paths += [Path(home, name) for name in names if not name.startswith(".")]
    return paths


def _read_folder(folder: Path, reading: Reading) -> Iterator[pa.Table]:
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        raise MemGuardError(f"{str(folder)!r} is a saved dataset. Open it with datasets.load_from_disk.")
    paths, wanted = _files_under(folder), reading.options.format
    media_files = [] if wanted else [path for path in paths if media.kind_of(path.name)]
    chosen = media_files or [path for path in paths if _format(path) in ([wanted] if wanted else FORMATS)]
    if not chosen:
        raise MemGuardError(f"{str(folder)!r} holds no audio, image or data file that memguard reads.")
    if not media_files and len(formats := set(map(_format, chosen))) > 1:
        raise MemGuardError(
            f"{str(folder)!r} holds {' and '.join(sorted(map(str, formats)))} files. Choose with format=."
        )
    if left := sorted(set(paths) - set(chosen)):
        reading.note(
            f"{len(left):,} of the files in {folder.name!r} were not read, such as {left[0].name!r}."
        )
    chosen.sort(key=_natural)
    return media.read_files(chosen, folder, reading) if media_files else _read_files(chosen, reading)


def _format(path: Path) -> str | None:
    return _ENDINGS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _read_files(paths: list[Path], reading: Reading) -> Iterator[pa.Table]:
    if missing := [path for path in paths if not path.is_file()]:
        raise MemGuardError(f"{len(missing):,} of the files are missing, such as {str(missing[0])!r}.")
    if all(media.kind_of(path.name) for path in paths):
        yield from media.read_files(paths, Path(os.path.commonpath([path.parent for path in paths])), reading)
        return
    groups = {(path.parent, media.split_of(path.name)) for path in paths}
    if len(groups) > 1:
        reading.note(
            f"the rows of {len(groups)} folders or splits were joined, with no column to tell them apart."
        )
    known: tuple[Path, list[str]] | None = None
    for path in paths:
        tables = _read_file(path, reading)
        if (first := next(tables, None)) is None:
            continue
        known = known or (path, first.column_names)
        if (reading.options.format or _format(path)) != "jsonl" and set(first.column_names) != set(known[1]):
            raise MemGuardError(
                f"{str(known[0])!r} has the columns {known[1]}, but {str(path)!r} has {first.column_names}. Load them apart."
            )
        yield from itertools.chain([first], tables)


def _read_file(path: Path, reading: Reading) -> Iterator[pa.Table]:
    kind = reading.options.format or _format(path) or ("csv" if reading.options.delimiter else None)
    if kind is None:
        raise MemGuardError(
            f"{str(path)!r} has no ending that tells its format. Use format=, one of: {', '.join(FORMATS)}."
        )
    if kind in _BINARY_READERS:
        return _BINARY_READERS[kind](path, reading)
    file = TextFile(path, reading)
    may_be_a_table = kind == "text" and reading.options.format is None
    if may_be_a_table and (reading.options.delimiter or reading.options.media_folder or is_manifest(file)):
        kind = "csv"
    tables = _TEXT_READERS[kind](file, reading)
    for name, feature in reading.types.items():
        if isinstance(feature, Audio | Image):
            tables = media.with_media(tables, name, path, reading, in_place=True)
    return tables
