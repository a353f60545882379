"""Send a job to a new interpreter. Its tensors cross without their values, and arrive hollow."""

from __future__ import annotations

import ast
import io
import linecache
import pickle
import weakref
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from memguard.core.libraries import is_instance, is_library
from memguard.core.source.syntax import all_names, names_bound, names_read
from memguard.core.source.text import cells, remember
from memguard.core.units import MB, size_text
from memguard.forecast.hollow.trace import Kind, Untraceable
from memguard.models.job import Job

_LARGEST_WITH_VALUES = 32 * MB  # of ids, masks or labels
_MOST_PACKED = 1000 * MB


@dataclass(frozen=True)
class PackedJob:
    text: str
    pickled: bytes = b""
    modules: tuple[str, ...] = ()  # the libraries that it needs
    cells: dict[str, str] = field(default_factory=dict)  # the source of the functions in it
    problem: str = ""  # why there is nothing in it


class _Storage:
    """Tensors that share their memory share one of these."""

    def __init__(self, nbytes: int, is_on_gpu: bool) -> None:
        self.nbytes, self.is_on_gpu = nbytes, is_on_gpu
        self.hollow: Any = None


class _Limited(io.BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError(f"it holds over {size_text(self._limit)} in RAM")
        return super().write(data)


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self._storages: dict[int, tuple[Any, _Storage]] = {}

    def persistent_id(self, value: Any) -> Any:
        return "mode" if value is _Packer else None

    def reducer_override(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        self.modules.add(str(kind.__module__))
        if type(value) is weakref.ref:
            return weakref.ref, (set() if value() is None else value(),)
        if is_instance(value, "torch", "Tensor"):
            return self._tensor(value)
        is_callback = is_instance(value, "transformers.trainer_callback", "TrainerCallback")
        if is_callback and is_library(kind.__module__) and kind.__name__ != "CallbackHandler":
            return kind.__new__, (kind,)  # its bars and loggers cannot be sent, and it will not be called
        if is_instance(value, "accelerate.utils.operations", "ConvertOutputsToFp32"):
            return kind, (value.model_forward,)  # it refuses to be pickled
        return super().reducer_override(value)

    def _tensor(self, tensor: Any) -> Any:
        is_parameter = is_instance(tensor, "torch.nn", "Parameter")
        is_index = str(tensor.dtype) in ("torch.int64", "torch.int32", "torch.bool")
        if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
            raise TypeError(f"it holds a {'meta tensor' if tensor.is_meta else type(tensor).__name__}")
        if is_index and not is_parameter and tensor.nbytes <= _LARGEST_WITH_VALUES:
            return _with_values, (tensor.detach().cpu().numpy(), tensor.is_cuda)
        real = tensor.untyped_storage()
        _, storage = self._storages.setdefault(id(real), (real, _Storage(real.nbytes(), tensor.is_cuda)))
        layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        kind = type(tensor) if is_parameter else None
        return _hollow, (_Packer, storage, layout, tensor.dtype, kind, tensor.requires_grad)


def _with_values(array: Any, is_on_gpu: bool) -> Any:
    import torch

    return torch.from_numpy(array).to("cuda" if is_on_gpu else "cpu")


def _hollow(mode: Any, storage: _Storage, layout: Any, dtype: Any, kind: Any, needs_grad: bool) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype)
    if storage.hollow is None:
        with mode.unrecorded():  # what the kernel holds in RAM is not extra
            log = mode.gpu if storage.is_on_gpu and mode.card else mode.host
            storage.hollow = mode.storage(max(storage.nbytes, 1), log, Kind.WEIGHTS)
    tensor.set_(storage.hollow, *layout)
    if kind is None:
        return tensor.requires_grad_(needs_grad)
    return torch.Tensor._make_subclass(kind, tensor, needs_grad)


def pack(job: Job, limit: int = _MOST_PACKED) -> PackedJob:
    used = all_names(ast.parse(job.text))
    values = {name: job.namespace[name] for name in sorted(used & job.namespace.keys())}
    try:
        return _pickled(job, values, limit)
    except Exception as error:
        problem = str(error)
    # A name may be one that the cell only sets, whose old value does not matter.
    for name in [name for name in values if _is_set_first(job.text, name)]:
        del values[name]
    with suppress(Exception):
        return _pickled(job, values, limit)
    return PackedJob(job.text, problem=f"uses something that cannot be sent to a new process ({problem})")


def _is_set_first(text: str, name: str) -> bool:
    for statement in ast.parse(text).body:
        if name in all_names(statement):
            return hasattr(statement, "body") or name in names_bound(statement) - names_read(statement)
    return False


def _pickled(job: Job, values: dict[str, Any], limit: int) -> PackedJob:
    packer = _Packer(file := _Limited(limit))
    # The functions of earlier cells must see what this cell binds, so they get the same globals as it does.
    shared = packer.globals_ref[id(job.namespace)] = {"__name__": "__main__"}
    packer.dump((replace(job, namespace=shared), values))
    sources = {cell: "".join(linecache.getlines(cell)) for cell in cells()}
    return PackedJob(job.text, file.getvalue(), tuple(sorted(filter(is_library, packer.modules))), sources)


def unpack(packed: PackedJob, mode: Any) -> Job:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, _name: Any) -> Any:
            return mode

    if packed.problem:
        raise Untraceable(packed.problem)
    for file, text in packed.cells.items():
        remember(file, text)
    try:
        job, values = Unpacker(io.BytesIO(packed.pickled)).load()
    except Exception as error:
        raise Untraceable(f"uses something that cannot be loaded in a new process ({error})") from error
    job.namespace.update(values)
    return job
