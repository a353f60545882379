"""The dotted names in a function's bytecode, such as `np.random.rand`, and whether it assigns to them."""

from __future__ import annotations

import dis
import functools
from dataclasses import dataclass
from types import CodeType

from memguard.mapping.function.code import nested

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ASSIGNMENTS = ("STORE_ATTR", "DELETE_ATTR")
_FROM_OUTSIDE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")


@dataclass(frozen=True)
class DottedName:
    root: str  # a variable from outside the function; or a dotted name, if the function imports that itself
    attributes: tuple[str, ...]
    is_imported: bool = False
    is_assigned: bool = False  # to its last attribute


@functools.lru_cache(maxsize=4096)
def dotted_names(code: CodeType) -> tuple[DottedName, ...]:
    blocks = [
        [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
        for block in nested(code)
    ]
    imported = [pair for steps in blocks for pair in _imports(steps)]
    own_cells = {name for block in nested(code) for name in block.co_cellvars} - set(code.co_freevars)
    found: dict[DottedName, None] = {}
    for steps in blocks:
        for index, step in enumerate(steps):
            loaded = _loaded(step)
            for name in loaded:
                # Of two values that one instruction loads, only the last can have its attribute read next.
                attributes, is_assigned = (
                    _attributes(steps[index + 1 :]) if name == loaded[-1] else ((), False)
                )
                roots = [(source, True) for variable, source in imported if variable == name]
                if step.opname in _FROM_OUTSIDE and not roots and name not in own_cells:
                    roots = [(name, False)]
                for root, is_imported in roots:
                    found[DottedName(root, attributes, is_imported, is_assigned)] = None
    return tuple(found)


def _loaded(step: dis.Instruction) -> tuple[str, ...]:
    """The variables that an instruction reads. From Python 3.13, one may store a local and load another."""
    if step.opname not in _FROM_OUTSIDE and "LOAD_FAST" not in step.opname:
        return ()
    if step.opname == "LOAD_FAST_AND_CLEAR":  # a comprehension only sets the variable aside
        return ()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return names[1:] if step.opname.startswith("STORE_") else names


def _attributes(steps: list[dis.Instruction]) -> tuple[tuple[str, ...], bool]:
    found: list[str] = []
    for step in steps:
        if step.opname in _ASSIGNMENTS:
            return (*found, step.argval), True
        if step.opname not in _ATTRIBUTES:
            break
        found.append(step.argval)
    return tuple(found), False


def _imports(steps: list[dis.Instruction]) -> list[tuple[str, str]]:
    """Each variable that an import statement binds, with the dotted name of what it gets."""
    found, module, is_from = [], "", False
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, is_from = steps[index - 2].argval, bool(steps[index - 1].argval)
            module = "." * level + step.argval
        elif step.opname.startswith("STORE_") and index:
            before = steps[index - 1]
            variable = step.argval[0] if isinstance(step.argval, tuple) else step.argval
            if before.opname == "IMPORT_NAME":
                found.append((variable, module.partition(".")[0]))
            elif before.opname == "IMPORT_FROM":
                found.append((variable, f"{module}.{before.argval}" if is_from else module))
    return found
