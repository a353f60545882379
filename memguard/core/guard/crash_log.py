"""Keep on disk what a running cell is doing, for the next kernel to tell if this one dies."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from memguard.core.store.store import default_folder
from memguard.core.units import size_text

if sys.platform == "linux":
    import fcntl

VERSION = 1
_MOST_STEPS, _LONGEST_QUOTE = 5, 200


def _folder_of_kernels() -> Path:
    return default_folder() / "kernels" / xxhash.xxh3_64_hexdigest(os.fsencode(os.getcwd()))


class CrashLog:
    """The log is a folder, in which the kernel writes `cell` and the monitor writes `rise`.

    The kernel notes its line at each statement, and as memory rises. It holds a lock on its file, by which the next kernel
    tells whether it is dead.
    """

    def __init__(self) -> None:
        # A cell may change directory, while the next kernel starts where this one did.
        self._folder = _home() / uuid.uuid4().hex
        self._folder.mkdir(0o700, parents=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self._cell, self.rise = (os.open(self._folder / name, flags, 0o600) for name in ("cell", "rise"))
        with suppress(OSError):  # some mounted drives have no locks
            fcntl.flock(self._cell, fcntl.LOCK_EX)
        self._facts: dict[str, Any] = {}
        self._began = 0.0

    def begin(self, **facts: Any) -> None:
        self._facts = {"version": VERSION, "pid": os.getpid(), "file": "", "line": 0}
        self._began = time.monotonic()
        self._note(clock=time.strftime("%Y-%m-%d %H:%M"), **facts)

    def note_line(self, file: str, line: int) -> None:
        """Record the cell's running line.

        The first file that is seen is the cell's own. Those of nested magics have other line numbers.
        """
        if self._facts["file"] in ("", file):
            self._note(file=file, line=line, seen=round(time.monotonic() - self._began, 1))

    def note_stack(self, places: list[tuple[str, int]], largest: str) -> None:
        self._facts["largest"] = largest
        own = self._facts["file"] or next((file for file, _ in places), "")
        for line in [line for file, line in places if file == own][-1:]:
            self.note_line(own, line)

    def _note(self, **facts: Any) -> None:
        self._facts.update(facts)
        with suppress(OSError):
            os.ftruncate(self._cell, 0)
            os.write(self._cell, json.dumps(self._facts).encode())

    def end_cell(self) -> None:
        with suppress(OSError):
            os.ftruncate(self.rise, 0)

    def close(self) -> None:
        for file in (self._cell, self.rise):
            os.close(file)
        shutil.rmtree(self._folder, ignore_errors=True)


_homes: dict[Path, Path] = {}


def _home() -> Path:
    return _homes.setdefault(default_folder(), _folder_of_kernels())


def digest_of(cell: str) -> str:
    """Return the digest by which a cell is found again in IPython's history, so that the crash log holds no code."""
    return xxhash.xxh3_64_hexdigest(cell.strip().encode(errors="replace"))


def accounts(cells_of: Callable[[int], Iterable[str]] = lambda session: ()) -> Iterator[str]:
    """Yield one account of each kernel of this folder that died while a cell took memory. Each is told once.

    `cells_of` gives the cells of a session from IPython's history.
    """
    for folder in sorted(_home().glob("*")) if sys.platform == "linux" else ():
        text = ""
        with suppress(OSError), (folder / "cell").open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # refused while its kernel lives
            with suppress(ValueError, KeyError, TypeError):  # it died while it wrote
                if (facts := json.load(file))["version"] != VERSION:
                    continue
                text = _account(facts, (folder / "rise").read_text(errors="replace"), cells_of)
            shutil.rmtree(folder)
        if text:
            yield text


def _account(facts: dict[str, Any], rise: str, cells_of: Callable[[int], Iterable[str]]) -> str:
    steps = [(float(seconds), int(used)) for seconds, used in map(str.split, rise.splitlines())]
    if not steps:  # it was idle, or was ended for some other reason
        return ""
    lines = [f"An earlier kernel in this folder died in {facts['title']}, begun {facts['clock']}."]
    if line := facts["line"]:
        when = f", {facts['seen']} s after it began" if "seen" in facts else ""
        code = _quote(facts, line, cells_of)
        lines.append(f"It was last seen on line {line}{when}" + (f":\n      {code}" if code else "."))
    shown = steps[::-1][:: len(steps) // _MOST_STEPS + 1][::-1]
    lines.append(
        f"Its memory rose from {size_text(facts['baseline'])}, under a limit of {size_text(facts['limit'])}:"
    )
    lines += [f"{size_text(used):>11} after {seconds:.1f} s" for seconds, used in shown]
    if steps[-1][1] - facts["baseline"] < (facts["limit"] - facts["baseline"]) / 2:
        lines.append("That is far short of the limit, so memory may not have been the cause.")
    if facts["largest"]:
        lines.append(f"Its largest variables were {facts['largest']}.")
    return "\n  ".join(lines)


def _quote(facts: dict[str, Any], line: int, cells_of: Callable[[int], Iterable[str]]) -> str:
    for cell in cells_of(facts["session"]) if facts.get("session") else ():
        if digest_of(cell) == facts["digest"]:
            # IPython drops a cell's leading blank lines before it numbers the rest.
            lines = list(itertools.dropwhile(lambda text: not text.strip(), cell.splitlines()))
            return "".join(lines[line - 1 : line]).strip()[:_LONGEST_QUOTE]
    return ""
