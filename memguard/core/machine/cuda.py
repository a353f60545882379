"""Read torch's CUDA allocator, but only once the user's own code has started CUDA."""

from __future__ import annotations

import gc
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    total: int = 0
    outside: int = 0  # held by other processes, by other frameworks, and by CUDA's own context

    @property
    def strain(self) -> float:
        """Return the share of the spare room that the work since `restart_peaks` took."""
        return (self.peak_allocated - self.allocated) / max(self.room - self.allocated, 1)


class _Counters(NamedTuple):
    allocated: int
    reserved: int
    peak_allocated: int
    peak_reserved: int
    ever_reserved: int  # it does not fall when the user's code empties the cache


_at_restart: dict[int, _Counters] = {}


def started() -> Any | None:
    """Return `torch.cuda`, if it has a context in this process."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _devices_in_use(cuda: Any) -> list[int]:
    """List the devices on which torch has reserved memory.

    Asking an unused device for its free memory would make a context there.
    """
    return [device for device in range(cuda.device_count()) if cuda.max_memory_reserved(device)]


def is_spoiled() -> bool:
    """Tell whether CUDA is beyond use.

    After a device-side assert or an illegal access, every CUDA call in this process fails.
    """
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
    (free, total), now = cuda.mem_get_info(device), _counters(cuda, device)
    fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)  # new in torch 2.6
    return CudaUse(
        device,
        cuda.get_device_properties(device).name,
        min(free + now.reserved, int(fraction * total)),
        now.allocated,
        now.reserved,
        *_peaks_between(_at_restart.get(device), now),
        total,
        max(total - free - now.reserved, 0),
    )


def _counters(cuda: Any, device: int) -> _Counters:
    ever_reserved = 0
    with suppress(AttributeError, RuntimeError):  # only torch's own allocator counts this
        ever_reserved = cuda.memory_stats(device).get("reserved_bytes.all.allocated", 0)
    return _Counters(
        cuda.memory_allocated(device),
        cuda.memory_reserved(device),
        cuda.max_memory_allocated(device),
        cuda.max_memory_reserved(device),
        ever_reserved,
    )


def _peaks_between(before: _Counters | None, now: _Counters) -> tuple[int, int]:
    """Return the peaks of allocated and reserved memory between two readings.

    torch's peaks are the user's, and are never reset. One that has risen is exact.

    Work that stayed below an earlier peak is measured by the blocks that it made the allocator reserve.
    """
    if before is None:
        return now.peak_allocated, now.peak_reserved
    growth = max(now.reserved - before.reserved, now.ever_reserved - before.ever_reserved)
    allocated, reserved = now.peak_allocated, now.peak_reserved
    if allocated == before.peak_allocated:
        allocated = min(allocated, max(before.allocated + growth, now.allocated))
    if reserved == before.peak_reserved:
        reserved = min(reserved, before.reserved + growth)
    return allocated, reserved


def allocated() -> dict[int, int]:
    """Return the bytes of torch's tensors on each device, without asking the driver."""
    if cuda := started():
        return {device: cuda.memory_allocated(device) for device in _devices_in_use(cuda)}
    return {}


def restart_peaks() -> None:
    """Give back cached blocks, and let `read_use` give the peaks of the work that follows."""
    _at_restart.clear()
    if cuda := started():
        with suppress(RuntimeError):  # a spoiled device
            cuda.empty_cache()
            _at_restart.update({device: _counters(cuda, device) for device in _devices_in_use(cuda)})


def release(*, collect: bool = True) -> None:
    """Free what a failed call's frames held too, and then restart the peaks."""
    if started():
        gc.collect(2 if collect else 1)
        restart_peaks()


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether any framework's device is full."""
    kind = type(error)
    if kind.__module__ == "builtins" and kind is not RuntimeError:
        return False
    markers = _OUT_OF_MEMORY.get(str(kind.__module__).partition(".")[0], ())
    return any(marker == kind.__name__ or marker in str(error) for marker in markers)
