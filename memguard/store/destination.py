"""An `output` folder: the chunks themselves, plus the index files that `load_from_disk` reads."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from datasets import Dataset

from memguard.call import MapCall, Split
from memguard.errors import MemGuardError
from memguard.tables import internals

VERSION = 1
_MARKER = "memguard.json"
_CHUNKS = "chunks"


def check_output(folder: Path, call: MapCall) -> None:
    """Refuse, before any work, a folder in which we could overwrite something."""
    for split in call.splits if call.is_dict else ():
        name = str(split.name)
        if Path(name).name != name or name in ("", "..", _MARKER, _CHUNKS) or "\\" in name:
            raise MemGuardError(
                f"The split {name!r} cannot be a folder's name. Rename it, or leave out output."
            )
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise MemGuardError(
            f"output is {str(folder)!r}, but a file is in the way. Name a new or empty folder."
        )
    if folder.exists() and any(folder.iterdir()) and not _is_ours(folder, call):
        raise MemGuardError(
            f"output is {str(folder)!r}, which holds files that memguard did not write there. "
            "Name a new or empty folder."
        )


def _is_ours(folder: Path, call: MapCall) -> bool:
    try:
        marker = json.loads((folder / _MARKER).read_bytes())
        states = [
            path for split in call.splits if (path := split_folder(folder, split) / "state.json").exists()
        ]
        # save_to_disk may since have put a dataset of the user's here.
        names = [
            file["filename"] for state in states for file in json.loads(state.read_bytes())["_data_files"]
        ]
        return marker == _marker(call) and all(name.startswith(f"{_CHUNKS}/") for name in names)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _marker(call: MapCall) -> dict[str, object]:
    return {"version": VERSION, "holds": "DatasetDict" if call.is_dict else "Dataset"}


def claim(folder: Path, call: MapCall) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).write_text(json.dumps(_marker(call)))


def split_folder(folder: Path, split: Split) -> Path:
    return folder if split.name is None else folder / str(split.name)


def chunks_folder(folder: Path, split: Split) -> Path:
    return split_folder(folder, split) / _CHUNKS


def publish(folder: Path, call: MapCall, results: list[tuple[Dataset, list[Path]]]) -> None:
    for split, (dataset, files) in zip(call.splits, results):
        home = split_folder(folder, split)
        # A transform is code, and cannot be saved.
        state = {
            "_data_files": [{"filename": file.relative_to(home).as_posix()} for file in files],
            **internals.saved_state(dataset, with_format=_is_json(dataset.format["format_kwargs"])),
        }
        with tempfile.TemporaryDirectory() as draft:
            dataset.info.write_to_directory(draft)
            _write_json(home / "dataset_info.json", json.loads(Path(draft, "dataset_info.json").read_bytes()))
        _write_json(home / "state.json", state)
    if call.is_dict:
        _write_json(folder / "dataset_dict.json", {"splits": [str(split.name) for split in call.splits]})


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def _write_json(path: Path, value: object) -> None:
    draft = path.with_name(f".{path.name}.memguard")
    draft.write_text(json.dumps(value, indent=2), encoding="utf-8")
    draft.replace(path)
