"""Run every operator on hollow tensors, and log what it would allocate.

Small tensors that depend on no weight, such as ids, masks and labels, are really computed, so that libraries branch as
they would.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from memguard.forecast.hollow.cards import Card
from memguard.forecast.hollow.operators import (
    BLAS,
    CPU_TEMPORARIES,
    GPU_TEMPORARIES,
    META,
    SHAPED_BY_VALUES,
    UNCHECKED,
    Role,
    all_selected,
    on_meta,
    result_shapes,
    role_of,
    selection,
    signature,
    workspace,
)
from memguard.forecast.hollow.tensors import (
    Block,
    Shape,
    block_of,
    empty_mapping,
    is_a_weight,
    is_hollow,
    is_small,
)
from memguard.forecast.hollow.trace import Kind, Log, Trace, Untraceable

_MOST_COMPUTED_BYTES = 2**28  # of the inputs of an operator that has no meta kernel, and so is run on zeros
_ALIGNMENT = 512
_CPU = torch.device("cpu")
_GUESSED_TOKENS = 64  # in generation, a number is a token or the length of a beam, and none may be empty
_GUESSED = "A model reads a number that depends on its weights, and was given 0. Its figure is unchecked."


class HollowMode(TorchDispatchMode):
    def __init__(self, trace: Trace, card: Card | None) -> None:
        super().__init__()
        self.trace, self.card, self.gpu, self.host = trace, card, trace.gpu, trace.host
        self.depth = 0  # of the modules and backward passes that are running
        self.is_generating = False
        self.kind = Kind.ACTIVATIONS  # of new blocks
        self.vocabularies: set[int] = set()
        self.input_shape: tuple[int, ...] = ()
        self.destination: Log | None = None  # of the copy that is being made between devices
        self._mapping, self._offset = empty_mapping(), 0
        self._operators: dict[Any, tuple[Role, str]] = {}
        self._shapes: dict[Any, Any] = {}
        self._latest = self.host
        self._workspaces: set[bool] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import dynamo to wrap each call, and nothing is compiled here

    def is_on_gpu(self, tensor: Any) -> bool:
        return (block := block_of(tensor)) is not None and block.log is self.gpu

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        host, self.host = self.host, Log()
        try:
            yield
        finally:
            self.host = self._latest = host

    def storage(self, nbytes: int, log: Log, kind: int, scale: float = 1) -> Any:
        """Gives each storage an address of its own, since libraries find tied weights by theirs."""
        if nbytes > self._mapping.nbytes():
            raise Untraceable(f"asks for one tensor of {nbytes:,} bytes")
        if self._offset + nbytes > self._mapping.nbytes():
            self._offset = 0
        storage = self._mapping[self._offset : self._offset + nbytes]
        self._offset += nbytes + -nbytes % _ALIGNMENT
        storage.block = Block(log, log.allocate(int(nbytes * scale), kind), True)
        return storage

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (known := self._operators.get(op)) is None:
            name = op._schema.name.partition("::")[2]
            known = self._operators[op] = role_of(op, name), name
        role, name = known
        if role is Role.VIEWS:
            return op(*args, **kwargs)
        if types and (strange := [kind for kind in types if kind is not torch.Tensor]):
            raise Untraceable(f"uses {strange[0].__name__} tensors, whose kernels cannot be followed")
        inputs: list[Any] = []
        key = (op, signature(args, inputs), tuple(kwargs), signature(kwargs.values(), inputs))
        device = kwargs.get("device")
        if device == META or (inputs and inputs[0].is_meta):
            return op(*args, **kwargs)
        log, is_known = self._place(inputs, device)
        if device is not None:
            kwargs = {**kwargs, "device": _CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if role is Role.READS:
            return op(*args, **kwargs) if is_known else self._guess(name, args[0])
        if role is Role.WRITES:
            result = self._write(op, name, args, kwargs, log, is_known)
        else:
            result = self._make(op, name, key, args, kwargs, inputs, log, is_known)
        if not is_known:
            self._add_hidden(name, args, result, log)
        return result

    def _place(self, inputs: list[Any], device: Any) -> tuple[Log, bool]:
        """Returns the device of an operator's results, and whether all its inputs have values worth computing with."""
        log, is_known = self.host, True
        for tensor in inputs:
            if tensor.layout is not torch.strided:
                raise Untraceable("uses sparse tensors, whose size depends on their values")
            if (block := getattr(tensor.untyped_storage(), "block", None)) is not None:
                is_known = is_known and not block.is_hollow
                if block.log is self.gpu:
                    log = self.gpu
            if is_known and (
                isinstance(tensor, torch.nn.Parameter) or not is_small(tensor.numel(), tensor.dtype)
            ):
                is_known = False
        if self.destination is not None:
            log = self.destination
        elif device is not None and device.type == "cuda":
            log = self.gpu
        elif not inputs and _is_in_a_backward_pass():
            # A derivative asks for zeros beside its gradient, which seems to be on the CPU.
            log = self._latest
        self._latest = log
        return log, is_known

    def _guess(self, name: str, tensor: Any) -> Any:
        if name != "_local_scalar_dense" or tensor.dtype is torch.bool:
            return False
        if tensor.is_floating_point():
            return 1.0
        if self.depth:
            self.trace.notes[_GUESSED] = 0.25
            return 0
        return _GUESSED_TOKENS if self.is_generating else 0

    def _write(self, op: Any, name: str, args: Any, kwargs: Any, log: Log, is_known: bool) -> Any:
        """A write of unknown values is skipped."""
        if is_known:
            with suppress(NotImplementedError):  # some exist only for CUDA
                return op(*args, **kwargs)
        outs = [kwargs[each.name] for each in op._schema.arguments if each.is_out]
        if len(outs) == 1 and isinstance(outs[0], torch.Tensor) and not outs[0].numel():
            shape = Shape.of(op(*tree_map(on_meta, args), **tree_map(on_meta, kwargs)))
            outs[0].set_(self._hollow(shape, log, 1))
        if not op._schema.returns:
            return None
        return tuple(outs) if len(outs) > 1 else (outs or args)[0]

    def _make(
        self,
        op: Any,
        name: str,
        key: Any,
        args: Any,
        kwargs: Any,
        inputs: list[Any],
        log: Log,
        is_known: bool,
    ) -> Any:
        if (shapes := self._shapes.get(key)) is None:
            try:
                shapes = self._shapes[key] = result_shapes(op, args, kwargs)
            except Exception as error:
                if is_known:
                    return self._adopt(op(*args, **kwargs), log)
                return self._without_meta_kernel(op, name, args, kwargs, inputs, log, error)
        each = [shapes] if isinstance(shapes, Shape) or not isinstance(shapes, list | tuple) else shapes
        if is_known and all(shape.is_small for shape in each if isinstance(shape, Shape)):
            with suppress(RuntimeError):  # some exist only for CUDA
                return self._adopt(self._compute(op, name, args, kwargs), log)
        result = self._hollow(shapes, log, 1 if self.depth else self._scale(name, inputs))
        if isinstance(shapes, Shape) and shapes.nbytes:
            self._describe(result.untyped_storage().block, name, shapes.size, inputs)
        return result

    def _describe(self, block: Block, name: str, size: tuple[int, ...], inputs: list[Any]) -> None:
        """Notes how a block would grow with the batch, the length and the turns of a loop."""
        if not self.depth:
            if name == "cat":
                block.log.joined.add(block.number)
        elif inputs and all(map(is_a_weight, inputs)):  # autocast's copy of a weight, or an unpacked one
            block.log.kinds[block.number] = Kind.WEIGHTS
        elif self._is_square(size):
            block.log.squares.add(block.number)
            self.trace.facts.holds_scores |= "softmax" in name

    def _is_square(self, size: tuple[int, ...]) -> bool:
        """Tells whether its last two axes are both the input's length, as those of attention's scores are."""
        if len(size) < 3 or size[-2:] != self.input_shape[1:] * 2:
            return False
        # With three axes and the batch first, it may be hidden states that happen to be as wide as they are long.
        return len(size) > 3 or size[0] != self.input_shape[0]

    def _compute(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if "empty" in name:
            result.zero_()  # a skipped write must not leave a wild index
        elif name == "rand" and self.depth and not result.ndim:
            result.fill_(1)  # LayerDrop skips no layer in its costliest step
        return result

    def _without_meta_kernel(
        self, op: Any, name: str, args: Any, kwargs: Any, inputs: list[Any], log: Log, error: Exception
    ) -> Any:
        if name in SHAPED_BY_VALUES:
            deciding = inputs[1:] if name in ("index", "masked_select") else inputs
            if any(map(is_hollow, deciding)):
                if self.depth:
                    raise Untraceable(f"runs a model whose shapes depend on its weights' values, in `{name}`")
                if not self.is_generating:  # there the zeros stand for tokens, and only text is made of them
                    args = tree_map(all_selected, args)
            if name in ("index", "masked_select"):
                return self._hollow(Shape.of(selection(name, *args)), log, 1)
        elif not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
            raise error
        if sum(tensor.nbytes for tensor in inputs) > _MOST_COMPUTED_BYTES:
            raise Untraceable(f"calls `{name}`, for which torch cannot work out shapes without values")
        return self._adopt(op(*args, **kwargs), log)

    def _adopt(self, result: Any, log: Log) -> Any:
        """Counts real tensors on the GPU. Those on the host are part of this process's own memory."""
        if log is self.gpu:
            for tensor in result if isinstance(result, list | tuple) else (result,):
                if isinstance(tensor, torch.Tensor) and block_of(tensor) is None:
                    storage = tensor.untyped_storage()
                    number = log.allocate(storage.nbytes(), self.kind) if storage.nbytes() else -1
                    storage.block = Block(log, number, False)
        return result

    def _hollow(self, shape: Any, log: Log, scale: float) -> Any:
        if not isinstance(shape, Shape):
            is_many = isinstance(shape, list | tuple)
            return type(shape)(self._hollow(each, log, scale) for each in shape) if is_many else shape
        if not shape.nbytes:
            return self._adopt(torch.empty(shape.size, dtype=shape.dtype, device=_CPU), log)
        kind = self.kind
        if kind is Kind.ACTIVATIONS and shape.size and shape.size[-1] in self.vocabularies:
            kind = Kind.LOGITS
        storage = self.storage(shape.nbytes, log, kind, scale if shape.size else 1)
        return torch.empty(0, dtype=shape.dtype, device=_CPU).set_(storage, 0, shape.size, shape.stride)

    def _scale(self, name: str, inputs: list[Any]) -> float:
        """What a shortened loop has gathered stands for much more, and so does what is made from it."""
        sizes = []
        for tensor in inputs:
            real, block = tensor.untyped_storage().nbytes(), block_of(tensor)
            if real and tensor.ndim:
                sizes.append((real, max(block.log.counted(block.number), real) if block else real))
        if name in ("cat", "stack") and sizes:
            return sum(counted for _, counted in sizes) / sum(real for real, _ in sizes)
        ratios = [counted / real for real, counted in sizes]
        return math.prod(ratios) if name == "mm" else max(ratios, default=1)

    def _add_hidden(self, name: str, args: Any, result: Any, log: Log) -> None:
        """Counts what kernels allocate for themselves, which no dispatch mode sees."""
        if log is self.gpu and self.card is not None:
            # cuBLAS keeps a workspace for each thread, and backward passes have a thread of their own.
            if name in BLAS and (thread := _is_in_a_backward_pass()) not in self._workspaces:
                self._workspaces.add(thread)
                log.allocate(workspace(self.card), Kind.OTHER)
            if name in UNCHECKED:
                self.trace.notes.update(UNCHECKED[name])
        temporaries = GPU_TEMPORARIES if log is self.gpu else CPU_TEMPORARIES
        if (sizes := temporaries.get(name)) is not None:
            log.borrow(*sizes(args, result))


def _is_in_a_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1
