"""Wherever it is, an `output` holds a marker, the chunks, and the index that `load_from_disk` reads."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset

from memguard.core.arrow import internals
from memguard.core.errors import MemGuardError

VERSION = 1
MARKER, CHUNKS = "memguard.json", "chunks"
_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"

Result = tuple[Dataset, list[Path]]  # with the files that hold its rows


@dataclass(frozen=True)
class OutputLayout:
    """A layout names an output's files. Its paths are relative to the output, with forward slashes."""

    names: tuple[str | None, ...]  # of the splits; None for a lone Dataset

    @property
    def _is_dict(self) -> bool:
        return self.names != (None,)

    @property
    def marker(self) -> bytes:
        return json.dumps(
            {"version": VERSION, "holds": "DatasetDict" if self._is_dict else "Dataset"}
        ).encode()

    @property
    def entry(self) -> str:
        """Name the file without which nothing opens."""
        return _SPLITS if self._is_dict else _STATE

    @property
    def index_names(self) -> set[str]:
        return {self.entry, *(self.home(name) + file for name in self.names for file in (_STATE, _INFO))}

    @staticmethod
    def home(name: str | None) -> str:
        return "" if name is None else f"{name}/"

    def check(
        self, shown: str, *, is_file: bool, is_empty: bool, read: Callable[[str], bytes | None]
    ) -> None:
        """Refuse, before any work, a place in which we could overwrite something."""
        for name in map(str, self.names if self._is_dict else ()):
            if Path(name).name != name or name in ("", "..", MARKER, CHUNKS) or "\\" in name:
                raise MemGuardError(
                    f"The split {name!r} cannot be a folder's name. Rename it, or leave out output."
                )
        if is_file:
            raise MemGuardError(f"output is {shown!r}, but a file is in the way. Name a new or empty folder.")
        other = OutputLayout((None,) if self._is_dict else ())
        if not is_empty and read(MARKER) == other.marker:
            raise MemGuardError(
                f"output is {shown!r}, which holds memguard's result for a {json.loads(other.marker)['holds']}. "
                "Name a new or empty folder."
            )
        if not is_empty and not self._is_ours(read):
            raise MemGuardError(
                f"output is {shown!r}, which holds files that memguard did not write there. "
                "Name a new or empty folder."
            )

    def _is_ours(self, read: Callable[[str], bytes | None]) -> bool:
        states = {home: read(home + _STATE) for home in map(self.home, self.names)}
        for home in states if self._is_dict else ():
            # A split that is new to this place may find another result in its folder, or a file of the user's.
            if read(home + MARKER) is not None or (states[home] is None and read(home + _INFO)):
                return False
        # save_to_disk may since have put a dataset of the user's here. Where nothing can be renamed, a stop
        # may have left one of ours empty.
        marker = read(MARKER)
        try:
            files = [
                file["filename"]
                for state in states.values()
                if state
                for file in json.loads(state)["_data_files"]
            ]
            return json.loads(marker or b"") == json.loads(self.marker) and all(
                file.startswith(f"{CHUNKS}/") for file in files
            )
        except (ValueError, KeyError, TypeError):
            return False

    def index(self, results: Sequence[Result]) -> dict[str, bytes]:
        """Make the index's files in the order to write them, which ends with `entry`."""
        found = {}
        for name, (dataset, files) in zip(self.names, results):
            # A transform is code, and cannot be saved.
            state = {
                "_data_files": [{"filename": chunk_path(file)} for file in files],
                **internals.saved_state(dataset, with_format=_is_json(dataset.format["format_kwargs"])),
            }
            with tempfile.TemporaryDirectory() as draft:
                dataset.info.write_to_directory(draft, pretty_print=True)
                own = {_INFO: Path(draft, _INFO).read_bytes(), _STATE: json.dumps(state, indent=2).encode()}
            # A split's state goes first, since it is what marks the folder as ours.
            order = (_STATE, _INFO) if self._is_dict else (_INFO, _STATE)
            found.update({self.home(name) + file: own[file] for file in order})
        if self._is_dict:
            found[_SPLITS] = json.dumps({"splits": list(map(str, self.names))}, indent=2).encode()
        return found


def chunk_path(file: Path) -> str:
    """Name a chunk from its split's folder, by the store's version, the key, the run and the file's own name."""
    return "/".join([CHUNKS, *file.parts[-4:]])


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
