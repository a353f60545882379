"""Stand-in GPUs, written from torch's source and never compared with hardware.

They have a caching allocator, an NVML that agrees with it, torch's rule on forks, and errors that stick. Their
memory is only counted. A mapped function reaches them as `torch.cuda.stand_in`, so that they are not its state.
"""

import math
import os
import weakref
from types import SimpleNamespace

import pynvml
import torch

from memguard.mapping.function import listed

MB = 10**6
TOTAL, CONTEXT, BLOCK = 15_000 * MB, 300 * MB, 2 * 2**20


class OnDevice(torch.Tensor):
    is_cuda = True

    def cpu(self):
        torch.cuda.stand_in.check()
        return self.as_subclass(torch.Tensor)


class Card:
    def __init__(self, number):
        self.uuid, self.fraction, self.others = f"GPU-{number}", 1.0, 0
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = self.refusals = 0
        self.ever_reserved, self.cached = 0, []

    @property
    def free(self):
        return TOTAL - self.others - self.reserved - CONTEXT * bool(self.peak_reserved)

    def take(self, size):
        block = min((block for block in self.cached if size <= block <= 2 * size + BLOCK), default=None)
        if block is None:
            block = math.ceil(size / BLOCK) * BLOCK
            if not self._has_room(block):
                self.empty_cache()
            if not self._has_room(block):
                self.refusals += 1
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**30:.2f} GiB")
            self.reserved += block
            self.ever_reserved += block
        else:
            self.cached.remove(block)
        self.allocated += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        weakref.finalize(holder := torch.empty(0), self._give_back, size, block)
        return holder

    def _has_room(self, block):
        return self.reserved + block <= min(self.fraction * TOTAL, TOTAL - CONTEXT - self.others)

    def _give_back(self, size, block):
        self.allocated -= size
        self.cached.append(block)

    def empty_cache(self):
        self.reserved -= sum(self.cached)
        self.cached = []

    def restart_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved


class Driver:
    def __init__(self, count):
        self.cards = [Card(number) for number in range(count)]
        self.touched_by = None  # a process id; its forks are refused
        self.started = self.spoiled = False
        self._weights = {}

    @property
    def visible(self):
        named = os.environ.get("CUDA_VISIBLE_DEVICES")
        return [card for card in self.cards if named is None or card.uuid in named.split(",")]

    def is_available(self):
        self.touched_by = self.touched_by or os.getpid()
        return True

    def is_initialized(self):
        return self.started and self.touched_by == os.getpid()

    def is_in_bad_fork(self):
        return self.touched_by not in (None, os.getpid())

    def start(self):
        if self.is_available() and self.is_in_bad_fork():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method")
        self.started = True

    def check(self, device=None):
        if self.spoiled:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def spoil(self):
        self.spoiled = True
        self.check()

    def take(self, megabytes, device=0):
        """It is freed with what this returns."""
        torch.cuda._lazy_init()
        self.check()
        return self.visible[device].take(int(megabytes * MB))

    def load(self, megabytes, device=0):
        """Weights, once for each device. Returns a tensor that seems to be there."""
        if device not in self._weights:
            self._weights[device] = self.take(megabytes, device)
        return torch.ones(4).as_subclass(OnDevice)


def install(count, assign):
    driver, move = Driver(count), torch.nn.Module.to

    def of_card(read):
        return lambda device=0: read(driver.visible[device])

    def to(module, device):
        if not str(device).startswith("cuda"):
            return move(module, device)
        module.placed = int(str(device).partition(":")[2] or 0)
        driver.load(1000, module.placed)
        return module

    cuda = {
        "_lazy_init": driver.start,
        "_is_in_bad_fork": driver.is_in_bad_fork,
        "is_available": driver.is_available,
        "is_initialized": driver.is_initialized,
        "synchronize": driver.check,
        "device_count": lambda: len(driver.visible),
        "get_rng_state_all": list,
        "set_rng_state_all": lambda states: None,
        "empty_cache": lambda: driver.check() or [card.empty_cache() for card in driver.cards],
        "get_device_properties": of_card(lambda card: SimpleNamespace(name="Tesla T4", total_memory=TOTAL)),
        "mem_get_info": of_card(lambda card: driver.check() or (card.free, TOTAL)),
        "get_per_process_memory_fraction": of_card(lambda card: card.fraction),
        "memory_allocated": of_card(lambda card: card.allocated),
        "memory_reserved": of_card(lambda card: card.reserved),
        "max_memory_allocated": of_card(lambda card: card.peak_allocated),
        "max_memory_reserved": of_card(lambda card: card.peak_reserved),
        "memory_stats": of_card(lambda card: {"reserved_bytes.all.allocated": card.ever_reserved}),
        "reset_peak_memory_stats": of_card(Card.restart_peaks),
    }
    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: count,
        "nvmlDeviceGetHandleByIndex": driver.cards.__getitem__,
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: "Tesla T4",
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(
            total=TOTAL, free=card.free, used=TOTAL - card.free
        ),
    }
    for owner, members in ((torch.cuda, cuda), (pynvml, nvml), (torch.nn.Module, {"to": to})):
        for name, member in members.items():
            assign(owner, name, member)
    torch.cuda.stand_in = driver
    # It stands for part of torch, so its functions must not count as callbacks of the user's.
    assign(listed, "_LISTED", listed._LISTED | {__name__})
    return driver
