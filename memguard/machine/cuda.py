"""torch's CUDA allocator, touched only once the user's own code has started CUDA."""

from __future__ import annotations

import gc
import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CudaUse:
    device: int
    uuid: str
    allocated: int
    reserved: int
    peak_allocated: int
    peak_reserved: int


def started() -> Any | None:
    """`torch.cuda`, if it has a context in this process."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _devices_in_use(cuda: Any) -> list[int]:
    return [device for device in range(cuda.device_count()) if cuda.max_memory_reserved(device)]


def read_use() -> list[CudaUse]:
    cuda = started()
    if cuda is None:
        return []
    return [
        CudaUse(
            device,
            str(getattr(cuda.get_device_properties(device), "uuid", "")),
            cuda.memory_allocated(device),
            cuda.memory_reserved(device),
            cuda.max_memory_allocated(device),
            cuda.max_memory_reserved(device),
        )
        for device in _devices_in_use(cuda)
    ]


def release() -> None:
    """Give back cached blocks, those held by a failed call's frames included, and restart the peaks."""
    if cuda := started():
        gc.collect()
        cuda.empty_cache()
        for device in _devices_in_use(cuda):
            cuda.reset_peak_memory_stats(device)


def is_out_of_memory(error: BaseException) -> bool:
    kind = getattr(getattr(sys.modules.get("torch"), "cuda", None), "OutOfMemoryError", None)
    if kind is not None and isinstance(error, kind):
        return True
    markers = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(marker in str(error) for marker in markers)


def is_fork_refusal(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "re-initialize CUDA in forked subprocess" in str(error)
