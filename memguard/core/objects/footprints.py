"""Measure how much memory values hold, in RAM and on each GPU. It runs none of the user's code.

Objects are followed as the garbage collector sees them, so no property or `__sizeof__` is called. Storage that
several values share counts for the first that reaches it.
"""

from __future__ import annotations

import array
import builtins
import enum
import functools
import gc
import io
import itertools
import math
import mmap
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import table as tables

from memguard.core.libraries import is_instance
from memguard.core.machine.memory import filled_share
from memguard.core.objects.values import package_of
from memguard.core.units import MB

RAM = "RAM"  # any other place is a device's name, such as "cuda:0"

# The objects that are visited in a container before the rest is estimated, by how many such containers it is in.
_THOROUGH, _QUICK = (4096, 128, 16, 2), (200, 20, 5, 2)
_FEW_ITEMS, _FEW_ENTRIES = 4, 64  # so few are never sampled; a small dict's values are seldom alike
_DEEPEST = 60
_MOST_MARKED = 10**6  # items of a sampled list whose identities are kept, at 8 bytes each
_WORTH_CHECKING = 2**18  # bytes; a smaller buffer is taken to be in RAM
_FLAT = (str, bytes, bytearray, int, float, complex, array.array, io.BytesIO)
# Their objects lead to the whole kernel.
_PLUMBING = frozenset(
    "IPython ipykernel ipywidgets comm traitlets zmq tornado asyncio logging threading memguard _pytest".split()
)


class Use(enum.Enum):
    DATA = "data"
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer state"
    GRAPH = "graphs"


class Usage(Counter[tuple[str, Use]]):
    """A usage counts bytes by their place and their use."""

    def at(self, place: str, *uses: Use) -> int:
        return sum(size for (where, use), size in self.items() if where == place and use in (uses or Use))


class Sizer:
    """Sizes values one after another. It keeps what it has seen alive, so drop it soon."""

    def __init__(self, seconds: float = math.inf, *, as_copied: bool = False) -> None:
        """Nothing more is counted after `seconds`. `as_copied` counts a view's own elements, and not its storage."""
        self._deadline, self._as_copied = time.monotonic() + seconds, as_copied
        # Later values get smaller samples, so that they are reached at all.
        self._hurry_at = 0 if as_copied else time.monotonic() + seconds / 3
        self._seen: dict[int, object] = {}
        self._buffers: dict[tuple[str, int], int] = {}
        self._estimated: list[Any] = []  # for each sampled list, the sorted identities of its items
        self._usage = Usage()
        self._visits = self._depth = self._nesting = 0

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def add(self, value: object) -> Usage:
        """Returns what the value holds beyond the values that were added before it."""
        self._usage = Usage()
        self._visit(value, Use.DATA)
        return self._usage

    def has_met(self, value: object) -> bool:
        return id(value) in self._seen

    def _visit(self, value: Any, use: Use) -> None:
        self._visits += 1
        if value is None or id(value) in self._seen or self._depth > _DEEPEST or self.is_out_of_time:
            return
        self._seen[id(value)] = value
        self._depth += 1
        with suppress(Exception):  # it may be half built, or changed by a thread
            _reader_of(type(value))(self, value, use)  # type: ignore[arg-type]
        self._depth -= 1

    def _visit_all(self, values: Iterable[Any], use: Use) -> None:
        for value in values:
            self._visit(value, use)

    def _buffer(self, place: str, address: int, size: int, use: Use) -> None:
        counted = self._buffers.get((place, address), 0)
        if size > counted:
            self._buffers[place, address] = size
            is_checked = place == RAM and size >= _WORTH_CHECKING and not self._as_copied
            share = filled_share(address, size) if is_checked else 1
            self._usage[place, use] += int((size - counted) * share)

    def _sample(self, items: Iterable[Any], count: int, use: Use) -> bool:
        """Returns whether some were estimated. The later half of a sample shows what one more item adds."""
        budgets = _QUICK if time.monotonic() > self._hurry_at else _THOROUGH
        last_visit = self._visits + budgets[min(self._nesting, len(budgets) - 1)]
        at_start = at_half = self._usage.copy()
        self._nesting += 1
        try:
            for done, item in enumerate(items, 1):
                if not self._was_estimated(item):
                    self._visit(item, use)
                if done & (done - 1):  # it is no power of two
                    continue
                if self._visits >= last_visit and 1 < done < count:
                    # One unlike item in the later half must not stand for all the rest.
                    earlier = at_half - at_start
                    for key, later in (self._usage - at_half).items():
                        self._usage[key] += min(later, 2 * earlier[key]) * (count - done) * 2 // done
                    return True
                at_half = self._usage.copy()
        finally:
            self._nesting -= 1
        return False

    def _was_estimated(self, item: object) -> bool:
        if self._nesting > 1:
            return False
        return any(ids[ids.searchsorted(id(item)) % len(ids)] == id(item) for ids in self._estimated)

    def _items(self, items: Sequence[Any], use: Use) -> None:
        if len(items) <= _FEW_ITEMS:
            return self._visit_all(items, use)
        before = self._usage.total()
        is_estimated = self._sample(_spread(items), len(items), use)
        is_large = self._usage.total() - before > 10 * MB
        can_be_marked = not (self._nesting or self._as_copied) and len(items) <= _MOST_MARKED
        if is_estimated and is_large and can_be_marked:
            # A slice or a shuffled copy of the list holds the same items, which must not count again.
            self._estimated.append(np.sort(np.fromiter(map(id, items), np.int64, len(items))))

    def _sequence(self, value: Any, use: Use, kind: Any) -> None:
        self._usage[RAM, use] += kind.__sizeof__(value)
        if type(value) in (list, tuple):
            self._items(value, use)
        else:
            self._sample(kind.__iter__(value), kind.__len__(value), use)

    def _dict(self, value: Any, use: Use) -> None:
        if dict.__contains__(value, "__builtins__") or value is vars(builtins) or value is sys.modules:
            return  # it is a module's or the notebook's, whose variables are listed by name
        self._usage[RAM, use] += dict.__sizeof__(value)
        if (count := dict.__len__(value)) <= _FEW_ENTRIES:
            return self._visit_all(gc.get_referents(value), use)
        self._sample(dict.keys(value), count, use)
        self._sample(dict.values(value), count, use)

    def _flat(self, value: Any, use: Use, kind: Any) -> None:
        self._usage[RAM, use] += kind.__sizeof__(value)

    def _array(self, value: Any, use: Use) -> None:
        plain, base = np.asarray(value), _inherited(np.ndarray, value, "base")
        if issubclass(type(value), np.memmap) or type(base) is mmap.mmap:
            return
        if base is not None and not self._as_copied:
            self._visit(base, use)
            if issubclass(type(base), np.ndarray | bytes | bytearray) or not plain.flags.forc:
                return
        self._buffer(RAM, plain.__array_interface__["data"][0], plain.nbytes, use)
        if plain.dtype == object:
            self._items(plain.flat, use)  # type: ignore[arg-type]

    def _arrow(self, value: Any, use: Use) -> None:
        if self._as_copied:
            self._usage[RAM, use] += value.nbytes
        elif isinstance(value, pa.Array):
            for buffer in filter(None, value.buffers()):
                self._buffer(RAM, buffer.address, buffer.size, use)
        else:
            self._items(value.chunks if isinstance(value, pa.ChunkedArray) else value.columns, use)

    def _table(self, value: Any, use: Use) -> None:
        if not isinstance(value, tables.MemoryMappedTable):
            self._visit(getattr(value, "blocks", value.table), use)

    def _tensor(self, value: Any, use: Use) -> None:
        torch = sys.modules["torch"]
        read = functools.partial(_inherited, torch.Tensor, value)
        with torch._C.DisableTorchFunction():
            if self._as_copied:
                self._usage[RAM if read("is_cpu") else str(read("device")), use] += read("nbytes")
                return
            self._graph(read("grad_fn"))
            self._visit_all(gc.get_referents(value), use)  # a quantized weight keeps its values in attributes
            if read("is_leaf"):
                self._visit(read("grad"), Use.GRADIENTS)
            if read("is_sparse"):
                return self._visit_all((read("_indices")(), read("_values")()), use)
            storage = read("untyped_storage")()
        if storage.device.type != "meta" and storage.data_ptr():
            place = RAM if storage.device.type == "cpu" else str(storage.device)
            is_weight = is_instance(value, "torch.nn", "Parameter")
            self._buffer(place, storage.data_ptr(), storage.nbytes(), Use.WEIGHTS if is_weight else use)

    def _graph(self, root: Any) -> None:
        """Reads what each step has saved without unpacking it, which would run hooks and checkpointed code."""
        pending = [root]
        while pending and not self.is_out_of_time:
            node = pending.pop()
            if node is None or id(node) in self._seen:
                continue
            self._seen[id(node)] = node
            self._visits += 1
            for name in _saved_names(type(node)):  # type: ignore[arg-type]
                with suppress(RuntimeError, AttributeError):  # it was freed, or this torch cannot show it
                    saved = getattr(node, name)
                    for each in saved if isinstance(saved, tuple | list) else (saved,):
                        self._visit(each.data, Use.GRAPH)
            if type(node).__name__ == "AccumulateGrad":
                self._visit(node.variable, Use.DATA)
            pending += [following for following, _ in node.next_functions]

    def _module(self, value: Any, use: Use) -> None:
        attributes = object.__getattribute__(value, "__dict__")
        for name in ("_parameters", "_buffers", "_modules"):
            self._visit_all(list(attributes.get(name, {}).values()), Use.WEIGHTS)
        self._visit_all(list(attributes.values()), Use.DATA)

    def _optimizer(self, value: Any, use: Use) -> None:
        self._visit_all(gc.get_referents(value), Use.OPTIMIZER)

    def _image(self, value: Any, use: Use) -> None:
        attributes = object.__getattribute__(value, "__dict__")
        if self._as_copied or attributes.get("_im", attributes.get("im")) is not None:  # it is decoded
            is_one_byte = attributes.get("_mode", attributes.get("mode")) in ("1", "L", "P")
            self._usage[RAM, use] += math.prod(attributes["_size"]) * (1 if is_one_byte else 4)

    def _polars(self, value: Any, use: Use) -> None:
        self._usage[RAM, use] += value.estimated_size()

    def _function(self, value: Any, use: Use) -> None:
        self._visit_all((value.__closure__, value.__defaults__), use)

    def _frame(self, value: Any, use: Use) -> None:
        if str(value.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING:
            self._visit_all((each for each in gc.get_referents(value) if type(each) is not FrameType), use)

    def _object(self, value: Any, use: Use) -> None:
        self._usage[RAM, use] += type(value).__basicsize__
        self._visit_all(gc.get_referents(value), use)

    def _nothing(self, value: Any, use: Use) -> None:
        """Count nothing, since code and the kernel's own machinery hold nothing of the user's."""


@functools.lru_cache(maxsize=2048)
def _reader_of(kind: type) -> Callable[[Sizer, Any, Use], None]:
    package = package_of(kind)
    if package in _PLUMBING or issubclass(kind, ModuleType | type | CodeType):
        return Sizer._nothing
    if package == "polars" and kind.__name__ in ("DataFrame", "Series"):
        return Sizer._polars
    for base in _FLAT:
        if issubclass(kind, base):
            return functools.partial(Sizer._flat, kind=base)
    for container in (list, tuple, set, frozenset, deque):
        if issubclass(kind, container):
            return functools.partial(Sizer._sequence, kind=container)
    readers: list[tuple[Any, Callable[[Sizer, Any, Use], None]]] = [
        (dict, Sizer._dict),
        (np.ndarray, Sizer._array),
        (pa.Array | pa.ChunkedArray | pa.Table | pa.RecordBatch, Sizer._arrow),
        (tables.Table, Sizer._table),
        (FunctionType, Sizer._function),
        (FrameType, Sizer._frame),
        (getattr(sys.modules.get("torch"), "Tensor", ()), Sizer._tensor),
        (getattr(sys.modules.get("torch.nn"), "Module", ()), Sizer._module),
        (getattr(sys.modules.get("torch.optim"), "Optimizer", ()), Sizer._optimizer),
        (getattr(sys.modules.get("PIL.Image"), "Image", ()), Sizer._image),
    ]
    return next((reader for base, reader in readers if issubclass(kind, base)), Sizer._object)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def _inherited(base: type, value: object, name: str) -> Any:
    """Reads an attribute as the base class defines it, whatever a subclass has put in its place."""
    return getattr(base, name).__get__(value)


def _spread(items: Sequence[Any]) -> Iterator[Any]:
    """Yields each item once, in an order whose every start is spread over the whole."""
    count = len(items)
    golden_step = int(count * 0.618)
    step = next(step for step in itertools.count(golden_step) if math.gcd(step, count) == 1)
    return (items[place * step % count] for place in range(count))


def footprint(value: object) -> int:
    """Estimates quickly the RAM that a copy of the value would take."""
    return Sizer(as_copied=True).add(value).at(RAM)
