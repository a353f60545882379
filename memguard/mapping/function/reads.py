"""Record the settings that a function reads as it runs: environment variables, files, and a service's own module.

The key covers only what the function captures. One that runs as written is never called again to check a stored row,
so without this a resumed run could mix answers from before and after a change of model, prompt or address.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakSet

import xxhash

from memguard.core.libraries import is_library_file
from memguard.core.objects.values import ATOMS
from memguard.core.patching import patched
from memguard.core.process.cursor import INSIDE, START
from memguard.core.process.reasons import Reason, Why
from memguard.mapping.function import listed

SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")
_VARIABLE, _FILE, _MODULE = "The environment variable ", "The file ", "A setting of the module "
_MOST_FILES = 200  # in one task; a setting is read early, and the rest are the rows' own files
_HASHED_BYTES = 2**20  # of each; a larger file counts by these and its size
# A new key after a spent quota must not cost the answers so far. Nor may a secret's digest be stored.
_SECRET = re.compile(r"(?i)(?:^|_)(?:api)?(?:key|token|secret|password|passwd|pass|auth|credentials?)(?:_|$)")


class OpenListener(Protocol):
    def note_file(self, path: str) -> None: ...


_listeners: WeakSet[OpenListener] = WeakSet()


def listen_to_opens(listener: OpenListener) -> None:
    """Tells it of each file and folder that Python opens to read, for as long as it lives."""
    _install_hook()
    _listeners.add(listener)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)  # it cannot be removed, so it idles while nobody listens


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir") or not isinstance(args[0], str | os.PathLike):
        return
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if _listeners and not writes and not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
        for listener in list(_listeners):
            listener.note_file(os.fsdecode(args[0]))


class Reads:
    """This records what the function reads during one task, and on which rows."""

    def __init__(
        self, cursor: memoryview, own_folders: Collection[Path], other_threads: Collection[int | None]
    ) -> None:
        self._cursor, self._other_threads = cursor, other_threads
        self._ignored = (*SYSTEM_FOLDERS, *map(str, own_folders))
        self._rows: dict[str, tuple[int, int]] = {}  # the first and the latest row that read each
        self._files = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        listen_to_opens(self)
        try:
            with patched(os._Environ, "__getitem__", self._on_variable):
                yield
        finally:
            _listeners.discard(self)

    def _on_variable(self, original: Any, environment: Any, key: Any) -> Any:
        is_one_of_all = sys._getframe(2).f_code.co_name in ("__iter__", "copy")
        if isinstance(key, str) and self._cursor[INSIDE] and not is_one_of_all and not _SECRET.search(key):
            self._note(_VARIABLE + key)
        return original(environment, key)

    def note_file(self, path: str) -> None:
        if not self._cursor[INSIDE] or threading.get_ident() in self._other_threads:
            return
        path = os.path.abspath(path)
        if _FILE + path in self._rows:
            self._note(_FILE + path)
        elif self._files < _MOST_FILES and self._may_be_a_setting(path):
            self._files += 1
            self._note(_FILE + path)

    def _may_be_a_setting(self, path: str) -> bool:
        is_code = path.endswith(".py") or is_library_file(path)  # which the key covers
        return not is_code and not path.startswith(self._ignored)

    def _note(self, name: str) -> None:
        row = self._cursor[START]
        self._rows[name] = (self._rows.get(name, (row, row))[0], row)

    def names(self, stop: int, skipped: Collection[int]) -> list[str]:
        """Returns what the good rows before `stop` read. Mending what only a failed row read must cost no other."""
        return [
            name
            for name, (first, latest) in self._rows.items()
            if first < stop and not (first == latest and first in skipped)
        ]


def stamps(names: Iterable[str], doubts: Iterable[Reason]) -> dict[str, str]:
    """Returns a digest of each setting as the kernel has it now, and of each service that the function names."""
    services = (
        each.subject.partition(".")[0] for each in doubts if listed.doubt_of(each.subject) is Why.SERVICE
    )
    modules = (_MODULE + name for name in services if name in sys.modules)
    return {name: _stamp(name) for name in (*names, *modules)}


def first_changed(stored: Iterable[Mapping[str, str]], written: Iterable[str]) -> str | None:
    """Names a setting that is no longer as it was. A file that the function itself has `written` is none."""
    own, now = {_FILE + os.path.abspath(path) for path in written}, functools.cache(_stamp)
    pairs = (pair for each in stored for pair in each.items())
    return next((name for name, stamp in pairs if name not in own and now(name) != stamp), None)


def _stamp(name: str) -> str:
    """Goes by content, since running a notebook again writes the same settings to the same files."""
    content: object = None
    with suppress(OSError, ImportError):
        if name.startswith(_VARIABLE):
            content = os.environ.get(name.removeprefix(_VARIABLE))
        elif name.startswith(_MODULE):
            members = vars(importlib.import_module(name.removeprefix(_MODULE))).items()
            public = ((key, value) for key, value in members if key[0] != "_" and not _SECRET.search(key))
            content = sorted((key, repr(value)) for key, value in public if type(value) in ATOMS)
        elif os.path.isfile(path := name.removeprefix(_FILE)):  # opening a pipe would wait for its writer
            with open(path, "rb") as file:
                content = (os.path.getsize(path), xxhash.xxh3_64_hexdigest(file.read(_HASHED_BYTES)))
    return xxhash.xxh32_hexdigest(ascii(content).encode())
