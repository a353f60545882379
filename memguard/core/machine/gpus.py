"""List the GPUs that CUDA would see, through NVML so that no CUDA context is created."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    total: int
    free: int
    used: int


def read_gpus(*, hidden_too: bool = False) -> tuple[Gpu, ...]:
    """List the GPUs in CUDA's order. Any error gives none, since some drivers answer with broken text."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        visible = _visible(handles, None if hidden_too else os.environ.get("CUDA_VISIBLE_DEVICES"))
        return tuple(gpu for handle in visible if (gpu := _describe(handle)))
    except Exception:
        return ()
    finally:
        with suppress(Exception):
            pynvml.nvmlShutdown()


def _visible(handles: list[Any], setting: str | None) -> list[Any]:
    if setting is None:
        return handles
    entries = [entry.strip() for entry in setting.split(",")]
    chosen: list[Any] = []
    for position, entry in enumerate(entries):
        if entry in entries[:position]:
            return []
        matches = _matching(handles, entry)
        if len(matches) != 1:
            break  # CUDA ends the list at the first entry that it cannot use
        chosen += matches
    return chosen


def _matching(handles: list[Any], entry: str) -> list[Any]:
    if entry.startswith("MIG-"):
        return [pynvml.nvmlDeviceGetHandleByUUID(entry)]
    if entry.startswith("GPU-"):
        return [handle for handle in handles if _text(pynvml.nvmlDeviceGetUUID(handle)).startswith(entry)]
    index = re.match(r"\+?\d+", entry)
    return handles[int(index[0]) :][:1] if index else []


def _describe(handle: Any) -> Gpu | None:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:
        try:  # a device split by MIG answers only through its instances; CUDA takes the first
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError:
            return None
    name, uuid = _text(pynvml.nvmlDeviceGetName(handle)), _text(pynvml.nvmlDeviceGetUUID(handle))
    return Gpu(name, uuid, int(memory.total), int(memory.free), int(memory.used))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
