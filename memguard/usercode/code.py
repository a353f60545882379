"""What a function's bytecode reads and imports, and whose code a module is."""

from __future__ import annotations

import dis
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType

import xxhash

_VARIABLE_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "STORE_DEREF")
_LARGEST_READ_FILE = 10**7  # a larger one is a compiled library, which its version covers
_COLLECTING = {"append", "extend", "add", "appendleft"}
_BY_NAME = {"import_module", "__import__", "modules"}
_LONGEST_NAME = 80  # characters; a longer text is a prompt or a template


@dataclass
class Usage:
    globals: dict[str, None] = field(default_factory=dict)  # dicts, for a stable order
    attributes: dict[str, None] = field(default_factory=dict)
    imports: list[tuple[int, str, tuple[str, ...]]] = field(default_factory=list)  # level, module, names
    named_modules: list[str] = field(default_factory=list)  # texts by which it may look a module up
    read: set[str] = field(default_factory=set)  # variables used for anything but being appended to
    assigns: bool = False  # to a global, an enclosing variable or an attribute


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    usage = Usage()
    for block in _nested(code):
        usage.attributes.update(dict.fromkeys(block.co_names))
        # getattr(module, "name") reads an attribute too.
        texts = [c for c in block.co_consts if isinstance(c, str) and len(c) <= _LONGEST_NAME]
        usage.attributes.update(dict.fromkeys(texts))
        if _BY_NAME.intersection(block.co_names):
            usage.named_modules += texts
        steps = [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            enclosing = step.opname == "STORE_DEREF" and step.argval in block.co_freevars
            usage.assigns |= enclosing or step.opname in ("STORE_GLOBAL", "STORE_ATTR")
            if step.opname == "IMPORT_NAME":
                level, names = steps[index - 2].argval, steps[index - 1].argval
                usage.imports.append((level, step.argval, tuple(names or ())))
            elif step.opname in _VARIABLE_OPS:
                if not step.opname.endswith("DEREF"):
                    usage.globals[step.argval] = None
                following = steps[index + 1]
                if not (following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _COLLECTING):
                    usage.read.add(step.argval)
    return usage


def behaviour_of(code: CodeType) -> tuple[object, ...]:
    """Everything but its name and place, which change each time a cell is run."""
    shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return (code.co_code, getattr(code, "co_exceptiontable", b""), code.co_consts, shape, names)


def edition_of(module_name: str) -> tuple[str, str]:
    """A module's package version and the digest of its file."""
    package = getattr(sys.modules.get(module_name.partition(".")[0]), "__dict__", {})
    path = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    digest = ""
    if path and module_name != "__main__":
        with suppress(OSError):
            info = os.stat(path)
            large = info.st_size > _LARGEST_READ_FILE
            digest = str(info.st_size) if large else _file_digest(path, info.st_mtime_ns, info.st_size)
    return str(package.get("__version__", "")), digest


@functools.lru_cache(maxsize=4096)
def _file_digest(path: str, modified: int, size: int) -> str:
    with open(path, "rb") as file:
        return xxhash.xxh3_128_hexdigest(file.read())
