"""Find the audio and image files that a table names."""

from __future__ import annotations

import os
from pathlib import Path

from memguard.core.arrow.headers import AUDIO_ENDINGS, IMAGE_ENDINGS
from memguard.core.errors import MemGuardError
from memguard.loading.reading import Reading

COMMON_VOICE, LJSPEECH = "clips", "wavs"  # the folders beside their tables
_ENDINGS = AUDIO_ENDINGS + IMAGE_ENDINGS


class Finder:
    """Looks in media_folder= alone; or else beside the table, and then in the well-known folders."""

    def __init__(self, table: Path, reading: Reading) -> None:
        home = Path(os.path.abspath(table)).parent
        if reading.media_folder is None:
            self.folders = [home, *filter(Path.is_dir, (home / COMMON_VOICE, home / LJSPEECH))]
        else:
            self.folders = [_named_folder(os.path.expanduser(reading.media_folder), home)]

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
