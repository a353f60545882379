"""What a kernel was doing, kept on disk while a cell runs, for the next kernel to tell if this one dies."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from memguard.store.store import default_folder
from memguard.units import size_text

if sys.platform == "linux":
    import fcntl

VERSION = 1
_MOST_STEPS = 5
_STACK_ENTRY = re.compile(r'File "(.+)", line (\d+) in')


def _folder_of_kernels() -> Path:
    return default_folder() / "kernels" / xxhash.xxh3_64_hexdigest(os.fsencode(os.getcwd()))


class Logbook:
    """A folder of three files. The kernel writes `cell`, faulthandler `stack`, and the watcher `rise`."""

    def __init__(self) -> None:
        # A cell may change directory, while the next kernel starts where this one did.
        self._folder = _home() / uuid.uuid4().hex
        self._folder.mkdir(0o700, parents=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self._cell, self.stack, self.rise = (
            os.open(self._folder / n, flags, 0o600) for n in ("cell", "stack", "rise")
        )
        with suppress(OSError):  # some mounted drives have no locks
            fcntl.flock(self._cell, fcntl.LOCK_EX)
        self._facts: dict[str, Any] = {"version": VERSION, "pid": os.getpid()}

    def note(self, **facts: Any) -> None:
        self._facts.update(facts)
        with suppress(OSError):
            os.ftruncate(self.stack, 0)
            os.ftruncate(self._cell, 0)
            os.write(self._cell, json.dumps(self._facts).encode())

    def end_cell(self) -> None:
        with suppress(OSError):
            os.ftruncate(self.rise, 0)

    def close(self) -> None:
        for file in (self._cell, self.stack, self.rise):
            os.close(file)
        shutil.rmtree(self._folder, ignore_errors=True)


_homes: dict[Path, Path] = {}


def _home() -> Path:
    return _homes.setdefault(default_folder(), _folder_of_kernels())


def accounts() -> Iterator[str]:
    """One for each kernel of this folder that died while a cell took memory. Each is told once."""
    for folder in sorted(_home().glob("*")) if sys.platform == "linux" else ():
        text = ""
        with suppress(OSError), (folder / "cell").open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # refused while its kernel lives
            with suppress(ValueError, KeyError, TypeError):  # it died while it wrote
                if (facts := json.load(file))["version"] != VERSION:
                    continue
                text = _account(
                    facts, (folder / "rise").read_text(), (folder / "stack").read_text(errors="replace")
                )
            shutil.rmtree(folder)
        if text:
            yield text


def _account(facts: dict[str, Any], rise: str, stack: str) -> str:
    steps = [(float(seconds), int(used)) for seconds, used in map(str.split, rise.splitlines())]
    if not steps:  # it was idle, or was ended for some other reason
        return ""
    latest = stack.rpartition("(most recent call first)")[2]
    in_native_code = [int(line) for file, line in _STACK_ENTRY.findall(latest) if file == facts["file"]]
    line = (in_native_code or [facts["line"]])[0]
    shown = steps[::-1][:: len(steps) // _MOST_STEPS + 1][::-1]
    history = ", ".join(f"{size_text(used)} after {seconds:.1f} s" for seconds, used in shown)
    text = f"An earlier kernel in this folder died in {facts['title']}, begun {facts['clock']}"
    text += f", and was last seen on line {line}." if line else "."
    text += f" Its memory rose from {size_text(facts['baseline'])} to {history}; the limit was {size_text(facts['limit'])}."
    if steps[-1][1] - facts["baseline"] < (facts["limit"] - facts["baseline"]) / 2:
        text += " That is far short of it, so memory may not have been the cause."
    return text + (f" Its largest variables were {facts['largest']}." if facts["largest"] else "")
