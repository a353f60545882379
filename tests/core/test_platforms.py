"""What differs on Windows and macOS, and in torch's CUDA allocator, against stand-ins."""

import os
import struct
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from memguard.core.machine import cuda, memory
from memguard.core.monitor import proc
from memguard.core.process import child
from memguard.core.process.cursor import DONE
from memguard.core.process.serve import Setup

GB = 10**9


@pytest.mark.parametrize(
    ("platform", "base", "expected"),
    [
        ("win32", "python.exe", ("python.exe", {"__PYVENV_LAUNCHER__": "launcher.exe"})),
        ("win32", "launcher.exe", ("launcher.exe", {})),
        ("darwin", "python.exe", ("launcher.exe", {})),
    ],
)
def test_a_windows_venv_starts_the_interpreter_and_not_its_launcher(monkeypatch, platform, base, expected):
    system = SimpleNamespace(platform=platform, executable="launcher.exe", _base_executable=base)
    monkeypatch.setattr(child, "sys", system)
    assert child._interpreter() == expected


def test_a_closed_child_holds_no_file_that_windows_could_not_delete(tmp_path):
    with closing(child.Child(tmp_path / "0", Setup(1, sealed=False))) as worker:
        worker.cursor[DONE] = 7
        assert os.fsencode(tmp_path / "0") in proc.read(os.getpid(), "maps")
    assert os.fsencode(tmp_path / "0") not in proc.read(os.getpid(), "maps")
    assert worker.cursor[DONE] == 7


def test_macos_is_asked_for_the_footprint_which_leaves_out_mapped_files(monkeypatch):
    def proc_pid_rusage(pid, flavor, usage):
        # rusage_info_v0 has a UUID, six counters, the resident size, the footprint and two times.
        struct.pack_into("16s6QQQ2Q", usage, 0, b"", *range(6), 1000 * GB, GB, 0, 0)
        return flavor

    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(memory, "_proc_pid_rusage", lambda: proc_pid_rusage)
    assert memory.resident(os.getpid()) == GB


class Card:
    """It has only the calls of torch 2.4 that read, so a reset of its peaks would fail."""

    allocated = reserved = peak = ever_reserved = GB

    def work(self, size):
        self.ever_reserved += max(self.allocated + size - self.reserved, 0)
        self.reserved = max(self.reserved, self.allocated + size)
        self.peak = max(self.peak, self.allocated + size)

    def empty_cache(self):
        self.reserved = self.allocated

    def __getattr__(self, name):
        answers = {
            "is_initialized": True,
            "device_count": 1,
            "get_device_properties": SimpleNamespace(name="Tesla T4"),
            "mem_get_info": (15 * GB - self.reserved, 15 * GB),
            "memory_allocated": self.allocated,
            "memory_reserved": self.reserved,
            "max_memory_allocated": self.peak,
            "max_memory_reserved": self.peak,
            "memory_stats": {"reserved_bytes.all.allocated": self.ever_reserved},
        }
        if name not in answers:
            raise AttributeError(name)
        return lambda *_: answers[name]


@pytest.mark.parametrize("empties_the_cache", [False, True])
@pytest.mark.parametrize("size", [2 * GB, 11 * GB], ids=["below an earlier peak", "above it"])
def test_work_on_a_gpu_is_measured_without_resetting_the_users_peak(monkeypatch, size, empties_the_cache):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=(card := Card())))
    monkeypatch.setattr(cuda, "_at_restart", {})
    card.work(9 * GB)
    cuda.release(collect=False)
    card.work(size)
    if empties_the_cache:
        card.empty_cache()
    (use,) = cuda.read_use()
    assert (use.peak_allocated, use.peak_reserved, use.room) == (GB + size, GB + size, 15 * GB)
    assert card.max_memory_allocated() == GB + max(size, 9 * GB)
