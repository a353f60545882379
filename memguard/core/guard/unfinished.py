"""Find work that a stop would leave half done: a library's import, a file being written, an optimizer's step."""

from __future__ import annotations

import logging
import os
import re
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from memguard.core.libraries import is_instance, is_library_file

if sys.platform == "linux":
    import fcntl

_WRITER = re.compile(r"_*(to_|save|dump|write|imwrite|export)")
# A map that runs in the kernel has its chunk open all along, and knows what to do with half of one.
_OUR_SCRATCH = re.compile(r"/scratch-[0-9a-f]+-[0-9a-f]{6}/")
_MOST_NAMED = 3

Files = frozenset[tuple[int, int]]  # each by its descriptor and its inode


@dataclass(frozen=True)
class Unfinished:
    package: str = ""  # that is being imported
    is_stepping: bool = False
    files: tuple[str, ...] = ()
    is_saving: bool = False  # a library's call is writing them, so they will soon be whole
    descriptors: Files = frozenset()

    def __bool__(self) -> bool:
        return bool(self.package or self.is_stepping or self.files)

    def __or__(self, other: Unfinished) -> Unfinished:
        return Unfinished(
            self.package or other.package, self.is_stepping or other.is_stepping, self.files or other.files
        )

    def has_open_file(self) -> bool:
        """Tell whether one of its files is still open, which costs far less than looking at every descriptor again."""
        for file, inode in self.descriptors:
            with suppress(OSError):
                if os.fstat(file).st_ino == inode:
                    return True
        return False

    def sentences(self) -> list[str]:
        said = []
        if self.package:
            said.append(f"The import of {self.package} is half done. If it fails again, restart the kernel.")
        if self.is_stepping:
            said.append(
                "The optimizer's step is half done, so some weights and their state may be a step ahead of the "
                "rest. To be exact, load both from a checkpoint."
            )
        # A library removes its own temporary files on the way out.
        files = [path for path in self.files if os.path.exists(path)]
        still_open = _being_written(frozenset()) if files else {}
        if closed := [path for path in files if path not in still_open][:_MOST_NAMED]:
            said.append(f"Still being written, and so incomplete: {', '.join(closed)}. Write it again.")
        if kept := [path for path in files if path in still_open][:_MOST_NAMED]:
            said.append(f"Still open, with only what was written before the stop: {', '.join(kept)}.")
        return said


def open_files() -> Files:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(int(name))).st_mode) and status.st_nlink:
                found.add((int(name), status.st_ino))
    return frozenset(found)


def _log_files() -> set[int]:
    files = set()
    for reference in list(getattr(logging, "_handlerList", ())):
        with suppress(AttributeError, OSError, ValueError):
            files.add(reference().stream.fileno())
    return files


def _being_written(before: Files) -> dict[str, tuple[int, int]]:
    """List the files that have been opened for writing since `before`.

    A log loses nothing if it is appended to, or is `logging`'s. Nor does a database or a lock, at position 0.
    """
    found = {}
    for file, inode in sorted(open_files() - before):
        with suppress(OSError):
            flags = fcntl.fcntl(file, fcntl.F_GETFL)
            is_written = flags & os.O_WRONLY or (flags & os.O_RDWR and os.lseek(file, 0, os.SEEK_CUR))
            if is_written and not flags & os.O_APPEND and file not in _log_files():
                found[os.readlink(f"/proc/self/fd/{file}")] = file, inode
    return {path: each for path, each in found.items() if not _OUR_SCRATCH.search(path)}


def unfinished_in(frames: Iterable[FrameType], before: Files | None) -> Unfinished:
    """Find the work that is half done.

    `frames` go from the outermost in. `before` has the files that were open already, or is None to skip files.
    """
    package, is_stepping, is_saving, is_importing = "", False, False, False
    for frame in frames:
        code = frame.f_code
        if not is_library_file(code.co_filename):
            continue
        is_importing |= code.co_name == "_find_and_load"
        if is_importing and not package and code.co_name == "<module>":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if is_importing and not package and code.co_name in ("create_module", "_call_with_frames_removed"):
            package = _extension_loading(frame)
        if code.co_name in ("_init_group", "step") and _is_an_optimizers(frame):
            is_stepping = True
        elif code.co_name == "backward":
            is_stepping = False  # in a step's closure, before any weight has changed
        is_saving |= bool(_WRITER.match(code.co_name))
    files = {} if before is None else _being_written(before)
    return Unfinished(
        package, is_stepping, tuple(files), is_saving and bool(files), frozenset(files.values())
    )


def _extension_loading(frame: FrameType) -> str:
    spec = frame.f_locals.get("spec") if frame.f_code.co_name == "create_module" else None
    return str(getattr(spec, "name", "")).partition(".")[0]


def _is_an_optimizers(frame: FrameType) -> bool:
    return "torch" in frame.f_globals and is_instance(frame.f_locals.get("self"), "torch.optim", "Optimizer")


def mend_optimizer(frames: Iterable[FrameType]) -> None:
    """Clear the state that an optimizer's first step left half made.

    A first step makes each weight's state entry by entry, and later ones take any state for a whole one.
    """
    for frame in frames:
        if frame.f_code.co_name in ("_init_group", "step") and _is_an_optimizers(frame):
            state = frame.f_locals.get("state")
            with suppress(TypeError, ValueError, RuntimeError):
                if isinstance(state, dict) and float(state.get("step", 1)) == 0:
                    state.clear()
