"""torch's CUDA allocator, touched only once the user's own code has started CUDA."""

from __future__ import annotations

import gc
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# By the package of the error's type: what its name or its text holds when a device is full.
_OUT_OF_MEMORY = {
    "builtins": (
        "CUDA out of memory",
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_ALLOC_FAILED",
        "CUDA failed with error out of memory",  # CTranslate2
        "MPS backend out of memory",
    ),
    "torch": ("OutOfMemoryError", "CUDA error: out of memory"),
    "tensorflow": ("ResourceExhaustedError",),
    "jax": ("RESOURCE_EXHAUSTED",),
    "jaxlib": ("RESOURCE_EXHAUSTED",),
    "cupy": ("OutOfMemoryError",),
    "cupy_backends": ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY"),
    "onnxruntime": ("Failed to allocate memory", "out of memory"),
}


@dataclass(frozen=True)
class CudaUse:
    device: int
    name: str
    room: int  # all that torch may hold there in this process, its weights and its cache included
    allocated: int
    reserved: int
    peak_allocated: int
    peak_reserved: int

    @property
    def strain(self) -> float:
        """The share of its spare room that the work since the last `release` took."""
        return (self.peak_allocated - self.allocated) / max(self.room - self.allocated, 1)


def started() -> Any | None:
    """`torch.cuda`, if it has a context in this process."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _devices_in_use(cuda: Any) -> list[int]:
    """Asking any other for its free memory would make a context there."""
    return [device for device in range(cuda.device_count()) if cuda.max_memory_reserved(device)]


def is_spoiled() -> bool:
    """After a device-side assert or an illegal access, every CUDA call in this process fails."""
    if cuda := started():
        try:
            for device in _devices_in_use(cuda):
                cuda.synchronize(device)
        except RuntimeError:
            return True
    return False


def read_use() -> list[CudaUse]:
    if cuda := started():
        with suppress(RuntimeError):  # a spoiled device
            return [_use_of(cuda, device) for device in _devices_in_use(cuda)]
    return []


def _use_of(cuda: Any, device: int) -> CudaUse:
    (free, total), reserved = cuda.mem_get_info(device), cuda.memory_reserved(device)
    return CudaUse(
        device,
        cuda.get_device_properties(device).name,
        min(free + reserved, int(cuda.get_per_process_memory_fraction(device) * total)),
        cuda.memory_allocated(device),
        reserved,
        cuda.max_memory_allocated(device),
        cuda.max_memory_reserved(device),
    )


def restart_peaks() -> None:
    if cuda := started():
        for device in _devices_in_use(cuda):
            cuda.reset_peak_memory_stats(device)


def release(*, collect: bool = True) -> None:
    """Give back cached blocks, those held by a failed call's frames included, and restart the peaks."""
    if cuda := started():
        gc.collect(2 if collect else 1)
        with suppress(RuntimeError):  # a spoiled device
            cuda.empty_cache()
        restart_peaks()


def is_out_of_memory(error: BaseException) -> bool:
    """On any framework's device."""
    kind = type(error)
    if kind.__module__ == "builtins" and kind is not RuntimeError:
        return False
    markers = _OUT_OF_MEMORY.get(str(kind.__module__).partition(".")[0], ())
    return any(marker == kind.__name__ or marker in str(error) for marker in markers)
