"""Note which module a sealed child is importing, so that the kernel can do an import that the seal holds back.

Libraries look for programs and write caches as they load, and many load parts of themselves on first use.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from datasets.config import TEMP_CACHE_DIR_PREFIX

from memguard.core.libraries import is_library_file
from memguard.core.log import log

_FILE = "importing"
# torch keeps compiled code in the last of these.
_HARMLESS_FILES = ("memguard-", TEMP_CACHE_DIR_PREFIX, "torchinductor_")
_LONGEST_NAME = 200
_SLOW_SECONDS = 0.1

_of_imports: set[str] = set()  # in a child
_imported_at: dict[str, float] = {}  # in the kernel


def note_each(folder: Path, temporary: Path) -> None:
    """Note each import as it begins. The child calls this before it is sealed."""
    machinery: Any = sys.modules["importlib._bootstrap"]
    file, usual, depth = os.open(folder / _FILE, os.O_WRONLY | os.O_CREAT), machinery._find_and_load, 0

    def find_and_load(name: str, *more: Any) -> Any:
        nonlocal depth
        if depth or name in sys.modules:
            return usual(name, *more)
        before = set(os.listdir(temporary))
        os.pwrite(file, name.encode().ljust(_LONGEST_NAME), 0)
        depth += 1
        try:
            return usual(name, *more)
        finally:
            depth -= 1
            os.pwrite(file, b" " * _LONGEST_NAME, 0)
            _of_imports.update(set(os.listdir(temporary)) - before)

    machinery._find_and_load = find_and_load


def left_by_the_function() -> list[str]:
    """List the child's remaining temporary files, less those of imports and of caches."""
    names = set(os.listdir(tempfile.gettempdir())) - _of_imports
    return sorted(name for name in names if not name.startswith(_HARMLESS_FILES))


def _is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(name.partition(".")[0])  # finding a top-level name runs no code
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and is_library_file(place) for place in places)


def finish_in_the_kernel(folder: Path, forked_at: float, *, only_libraries: bool = False) -> bool:
    """Import what the child was importing when it was stopped. Return whether a new fork could get further."""
    with suppress(Exception):
        name = (folder / _FILE).read_text().strip()
        if name and only_libraries and not _is_installed(name):
            return False
        if name and name not in sys.modules:
            log.debug("importing %s in the kernel, since the seal held that back", name)
            importlib.import_module(name)
            _imported_at[name] = time.monotonic()
        if not name and "librosa" in sys.modules:
            name = _find_audio_decoders()
        return _imported_at.get(name, 0) > forked_at
    return False


def slow_import(folder: Path, *, only_parts: bool) -> str | None:
    """Return the library's module that a child is slow to import, if the kernel has not tried it.

    With `only_parts`, it must be a lazy part of a library that the kernel has loaded, as `librosa.feature` is.
    """
    with suppress(Exception):
        name, seconds = (folder / _FILE).read_text().strip(), time.time() - (folder / _FILE).stat().st_mtime
        is_new = name and name not in sys.modules and name not in _imported_at
        is_allowed = not only_parts or name.partition(".")[0] in sys.modules
        if is_new and is_allowed and seconds > _SLOW_SECONDS and _is_installed(name):
            return name
    return None


def import_for_forks(name: str) -> None:
    log.debug("importing %s in the kernel, since each child would be slow to", name)
    _imported_at[name] = 0  # so that one which fails is left to the children
    with suppress(Exception):
        importlib.import_module(name)
        _imported_at[name] = time.monotonic()


def _find_audio_decoders() -> str:
    """Have audioread find its decoders.

    librosa puts this part of its loading off until its first `load`, which then starts ffmpeg and ldconfig.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (audioread := importlib.import_module("audioread")).BACKENDS:
            audioread.available_backends()
            _imported_at["audioread"] = time.monotonic()
    return "audioread"
