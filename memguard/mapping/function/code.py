"""Find what a function's bytecode reads and imports, and whose code a module is."""

from __future__ import annotations

import dis
import functools
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType

import xxhash

from memguard.core.source.syntax import nested_code

_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_LARGEST_READ_FILE = 10**7  # a larger one is a compiled library, which its version covers
_LONGEST_NAME = 80  # characters; a longer text is a prompt or a template


@dataclass
class UsedNames:
    """These are the names that a function's bytecode uses."""

    globals: dict[str, None] = field(default_factory=dict)  # dicts, for a stable order
    attributes: dict[str, None] = field(default_factory=dict)
    imports: list[tuple[int, str, tuple[str, ...]]] = field(default_factory=list)  # level, module, names
    assigned: set[str] = field(default_factory=set)  # globals, enclosing variables and attributes
    methods: set[str] = field(default_factory=set)  # attributes that it reads, of whatever object


def steps_of(block: CodeType) -> list[dis.Instruction]:
    """Returns its instructions without their prefixes, so that each stands next to those that feed it."""
    return [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> UsedNames:
    usage = UsedNames()
    for block in nested_code(code):
        usage.attributes.update(dict.fromkeys(block.co_names))
        # getattr(module, "name") reads an attribute too.
        texts = [c for c in block.co_consts if isinstance(c, str) and len(c) <= _LONGEST_NAME]
        usage.attributes.update(dict.fromkeys(texts))
        steps = steps_of(block)
        for index, step in enumerate(steps):
            enclosing = step.opname == "STORE_DEREF" and step.argval in block.co_freevars
            if enclosing or step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                usage.assigned.add(step.argval)
            if step.opname == "IMPORT_NAME":
                level, names = steps[index - 2].argval, steps[index - 1].argval
                usage.imports.append((level, step.argval, tuple(names or ())))
            elif step.opname in _GLOBAL_OPS:
                usage.globals[step.argval] = None
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                usage.methods.add(step.argval)
    return usage


def behaviour_of(code: CodeType) -> tuple[object, ...]:
    """Returns everything but its name and place, which change each time a cell is run."""
    shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return (code.co_code, getattr(code, "co_exceptiontable", b""), code.co_consts, shape, names)


def edition_of(module_name: str) -> tuple[str, str]:
    """Returns a module's package version and the digest of its file."""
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
