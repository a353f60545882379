"""Find what an expression stands for in a frame, without running any of the user's code or copying any data."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import operator
import sys
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from memguard.core.libraries import is_instance, is_library

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
}
_KEEP_THE_SHAPE = frozenset(
    "to cuda cpu float half double detach clone numpy to_numpy astype copy values".split()
)
_MAKE_A_VIEW = frozenset("unsqueeze squeeze t transpose view reshape".split())


def is_tensor(value: object) -> bool:
    """A subclass of the user's does not count, since reading it could run their code."""
    return is_instance(value, "torch", "Tensor") and is_library(type(value).__module__)


def is_array(value: object) -> bool:
    return type(value) in (np.ndarray, np.memmap) or is_tensor(value)


def is_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_pandas(value: object) -> bool:
    return type(value).__module__.startswith("pandas") and type(value).__name__ in ("DataFrame", "Series")


def is_sparse(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse")


def shape_of(value: Any) -> tuple[int, ...]:
    """Returns an empty shape for anything but an array, a frame or a sparse matrix."""
    return tuple(value.shape) if is_array(value) or is_pandas(value) or is_sparse(value) else ()


def shape_text(shape: tuple[int, ...]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(f"{length:,}" for length in shape)


def dtype_text(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def entries_of(value: Any) -> Mapping[Any, Any]:
    """Returns the plain entries of a dict, a tokenizer's output or a model's."""
    if issubclass(type(value), UserDict):
        value = attribute(value, "data")
    return dict(dict.items(value)) if issubclass(type(value), dict) else {}


def attribute(value: object, name: str) -> Any:
    """Returns None for a property, and for anything else that only code could give."""
    found = inspect.getattr_static(value, name, None)
    if found is None and is_module(value):
        for table in ("_modules", "_parameters", "_buffers"):
            if name in (entries := inspect.getattr_static(value, table, {})):
                return entries[name]
    return None if inspect.isdatadescriptor(found) else found


def length_of(value: Any) -> int | None:
    """Returns None where the length would come from the user's own `__len__`."""
    if type(value) in (list, tuple, dict, set, range, deque) or issubclass(type(value), defaultdict):
        return len(value)
    if shape := shape_of(value):
        return shape[0]
    if is_instance(value, "datasets", "Dataset"):
        return int(value.num_rows)
    if is_instance(value, "tqdm", "tqdm"):
        return attribute(value, "total")
    if is_instance(value, "torch.utils.data", "TensorDataset"):
        return length_of(attribute(value, "tensors")[0])
    if is_instance(value, "torch.utils.data", "Subset"):
        return length_of(attribute(value, "indices"))
    if is_instance(value, "torch.utils.data", "DataLoader"):
        rows, size = length_of(attribute(value, "dataset")), attribute(value, "batch_size")
        if rows and size:
            return rows // size if attribute(value, "drop_last") else math.ceil(rows / size)
    return None


def value_of(node: ast.AST | None, frame: FrameType) -> Any:
    """Returns None where the value is not known. A conversion such as `.to(device)` gives the value before it."""
    with suppress(Exception):
        return _evaluate(node, frame)
    return None


def _evaluate(node: ast.AST | None, frame: FrameType) -> Any:
    match node:
        case None:
            return None
        case ast.Constant(value):
            return value
        case ast.Name(name):
            scopes = (frame.f_locals, frame.f_globals, vars(builtins))
            return next(scope[name] for scope in scopes if name in scope)
        case ast.Tuple(items):
            return tuple(_evaluate(item, frame) for item in items)
        case ast.Slice(lower, upper, step):
            return slice(*(each and _number(each, frame) for each in (lower, upper, step)))
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand, frame)
        case ast.BinOp(left, sign, right):
            return int(_ARITHMETIC[type(sign)](_number(left, frame), _number(right, frame)))
        case ast.Attribute(owner, name):
            return _member(_evaluate(owner, frame), name)
        case ast.Subscript(owner, index):
            return _item(_evaluate(owner, frame), _evaluate(index, frame))
        case ast.Call():
            return _result(node, frame)
    raise LookupError


def _number(node: ast.AST, frame: FrameType) -> int:
    if type(value := _evaluate(node, frame)) is not int:
        raise LookupError
    return value


def _member(owner: Any, name: str) -> Any:
    if shape_of(owner) and name == "shape":
        return shape_of(owner)
    if is_array(owner) and name == "T":
        return owner.T
    if is_pandas(owner) and name == "values":
        return owner
    if is_pandas(owner) and owner.ndim == 2 and name in owner.columns:
        return owner[name]
    found = attribute(owner, name)
    if found is None and name not in ("newaxis", "grad"):
        return entries_of(owner)[name]
    return found


def _item(owner: Any, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    if not all(type(part) in (int, str, slice, type(None), type(...)) for part in parts):
        raise LookupError
    if is_pandas(owner):
        is_a_column = owner.ndim == 2 and type(index) is str
        return owner[index] if is_a_column else np.broadcast_to(0.0, owner.shape)[index]
    if is_array(owner) or type(owner) in (list, tuple, range):
        return owner[index]
    return entries_of(owner)[index]


def _without_values(array: Any) -> Any:
    """Stands in for an array, a tensor or a frame, with its shape and no memory."""
    if is_tensor(array):
        return sys.modules["torch"].empty(array.shape, dtype=array.dtype, device="meta")
    return np.broadcast_to(np.zeros((), getattr(array, "dtype", float)), array.shape)


def _result(call: ast.Call, frame: FrameType) -> Any:
    match call.func:
        case ast.Attribute(receiver, method) if method in _KEEP_THE_SHAPE:
            owner = _evaluate(receiver, frame)
            if shape_of(owner) or (method == "to" and entries_of(owner)):
                return owner
        case ast.Attribute(receiver, method) if method in _MAKE_A_VIEW:
            owner = _evaluate(receiver, frame)
            if is_array(owner) or is_pandas(owner):
                return getattr(_without_values(owner), method)(*(_number(each, frame) for each in call.args))
        case _:
            function = _evaluate(call.func, frame)
            if function is len:
                return length_of(_evaluate(call.args[0], frame))
            trange = attribute(sys.modules.get("tqdm"), "trange") or range
            if function is range or function is trange:
                return range(*(_number(each, frame) for each in call.args))
    raise LookupError
