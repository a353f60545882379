import os
import time
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

from memguard.core import clock
from memguard.core.errors import MemGuardError
from memguard.core.machine import cgroups, cpus, cuda, disk, gpus, memory
from memguard.core.monitor import proc
from memguard.core.process.meter import Meter
from memguard.core.units import duration_text, parse_size, size_text
from tests.helpers import MB, limit

GB = 10**9
WAITED = cpus.Waits.seconds  # which the fixture `unhurried` replaces
V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"


def groups(root, membership, mounts, files):
    everything = {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
    everything.update({f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    for name, text in everything.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return cgroups.discover(root)


def test_v2_takes_the_tightest_ancestor_and_counts_tmpfs_but_not_file_cache(tmp_path):
    found = groups(
        tmp_path,
        "0::/pod/app",
        V2_MOUNT,
        {
            "pod/memory.max": 4 * GB,
            "pod/memory.current": 3 * GB,
            "pod/memory.stat": f"file {2 * GB}\nshmem {GB}\nactive_file {GB // 4}\ninactive_file {3 * GB // 4}",
            "pod/cpu.max": "50000 100000",
            "pod/app/memory.max": "max",
            "pod/app/memory.high": 6 * GB,
            "pod/app/memory.current": GB,
            "pod/app/cpu.max": "max 100000",
        },
    )
    assert found.memory_limits() == [cgroups.MemoryLimit(4 * GB, 2 * GB), cgroups.MemoryLimit(6 * GB, GB)]
    assert (found.cpu_quota(), cpus.allowed_cpus(found)) == (0.5, 1)
    allowance = memory.Allowance(found)
    assert allowance.total == 4 * GB
    assert allowance.spare() <= 2 * GB - 200 * 10**6


def test_v1_in_a_container_whose_mount_starts_at_its_own_group(tmp_path):
    mounts = (
        "1 0 0:1 /docker/a\\040b /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "2 0 0:2 /docker/a\\040b /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "3 0 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
    )
    found = groups(
        tmp_path,
        "4:memory:/docker/a b/job\n2:cpu,cpuacct:/docker/a b\n0::/",
        mounts,
        {
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/job/memory.limit_in_bytes": 9223372036854771712,
            "memory/job/memory.usage_in_bytes": 2 * GB,
            "memory/job/memory.stat": f"inactive_file 5\nhierarchical_memory_limit {3 * GB}\ntotal_inactive_file {GB}",
            "cpu,cpuacct/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    )
    assert (found.memory_limits(), found.cpu_quota()) == ([cgroups.MemoryLimit(3 * GB, GB)], 1.5)


def test_no_cgroups_and_no_limits_are_ordinary(tmp_path):
    assert cgroups.discover(tmp_path) == cgroups.Cgroups()
    found = groups(tmp_path, "0::/", V2_MOUNT, {"memory.max": "max", "cpu.max": "max 100000"})
    assert (found.memory_limits(), found.cpu_quota()) == ([], None)


def test_cpus_follow_affinity_and_runpod(monkeypatch):
    monkeypatch.delenv("RUNPOD_CPU_COUNT")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert cpus.allowed_cpus(cgroups.Cgroups()) == 16
    monkeypatch.setenv("RUNPOD_CPU_COUNT", "6")
    assert cpus.allowed_cpus(cgroups.Cgroups()) == 6


def test_sleeping_counts_as_waiting_and_computing_does_not():
    began, waits = time.perf_counter(), cpus.Waits()
    until = time.process_time() + 0.1
    while time.process_time() < until:
        pass
    time.sleep(0.2)
    assert 0.1 < WAITED(waits) <= time.perf_counter() - began - 0.09


def test_memory_counts_arrays_but_not_mapped_files(tmp_path):
    np.ones(10**7).tofile(tmp_path / "file")
    before = limit(0)
    mapped = np.memmap(tmp_path / "file", np.float64, "r")
    assert mapped.sum() == 10**7
    assert memory.tree_use() - before < 10**7
    held = np.array(mapped)
    assert memory.tree_use() - before == pytest.approx(held.nbytes, rel=0.15)


def test_a_tmpfs_is_known_by_its_deepest_mount(tmp_path, monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(tmp_path), fstype="tmpfs"),
    ]
    monkeypatch.setattr(disk.psutil, "disk_partitions", lambda all: mounts)
    assert disk.read_disk(tmp_path / "not" / "yet").is_ram
    assert not disk.read_disk(tmp_path.parent).is_ram


def stand_in_nvml(monkeypatch, devices):
    """`devices` are (uuid, total, used)."""

    def information(device):
        return SimpleNamespace(total=device[1], used=device[2], free=device[1] - device[2])

    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(devices),
        "nvmlDeviceGetHandleByIndex": devices.__getitem__,
        "nvmlDeviceGetHandleByUUID": lambda uuid: (uuid, 5 * GB, 0),
        "nvmlDeviceGetUUID": lambda device: device[0],
        "nvmlDeviceGetName": lambda device: b"Tesla T4",
        "nvmlDeviceGetMemoryInfo": information,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, ["GPU-aa1", "GPU-ab2", "GPU-c3"]),
        ("2, 0", ["GPU-c3", "GPU-aa1"]),
        ("", []),
        ("1,-1,0", ["GPU-ab2"]),
        ("0,7,1", ["GPU-aa1"]),
        ("0,0", []),
        ("GPU-c,GPU-ab", ["GPU-c3", "GPU-ab2"]),
        ("GPU-a", []),
        ("MIG-x", ["MIG-x"]),
    ],
)
def test_gpus_follow_cuda_visible_devices(monkeypatch, setting, expected):
    stand_in_nvml(monkeypatch, [("GPU-aa1", 15 * GB, GB), ("GPU-ab2", 15 * GB, 0), ("GPU-c3", 15 * GB, 0)])
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [gpu.uuid for gpu in gpus.read_gpus()] == expected


def test_no_driver_means_no_gpus(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert gpus.read_gpus() == ()


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GB", 4 * GB),
        ("1.5 gb", 1.5 * GB),
        ("2GiB", 2**31),
        ("512M", 512 * 10**6),
        ("1000", 1000),
        (2e9, 2 * GB),
    ],
)
def test_sizes_are_read(text, size):
    assert parse_size(text, "limit") == size


@pytest.mark.parametrize(
    "value", ["lots", "", "-1GB", "4 GB please", "1,5GB", 0, True, float("nan"), float("inf"), [1]]
)
def test_what_is_no_size_is_named(value):
    with pytest.raises(MemGuardError, match=r"limit is .* not a size"):
        parse_size(value, "limit")


def test_figures_are_written_plainly():
    assert [size_text(size) for size in (12, 999_900, 11.2e9, 38.4e9)] == [
        "12 bytes",
        "1.0 MB",
        "11.2 GB",
        "38 GB",
    ]
    assert [duration_text(time) for time in (0.01, 0.42, 59.7, 80, 32_400)] == [
        "under 0.1 s",
        "0.4 s",
        "1 min 0 s",
        "1 min 20 s",
        "9 h 0 min",
    ]


def test_the_meter_relaxes_only_in_a_long_job_far_from_its_limit(monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: 100.0)
    meter = Meter(None)

    def pause(room, age):
        meter.limit, meter.began = meter.used + room, clock.now() - age
        return meter.poll_seconds

    assert pause(10**10, age=60) == 0.1
    assert pause(10**10, age=0) == pause(10**9, age=60) == 0.02
    assert pause(10**7, age=60) == 0.002


def test_any_error_from_nvml_means_no_figure(monkeypatch):
    stand_in_nvml(monkeypatch, [("GPU-aa", 15 * GB, 0)])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda device: b"\xf8\x95")
    assert gpus.read_gpus() == ()


@pytest.mark.parametrize(
    ("module", "name", "text", "expected"),
    [
        ("builtins", "RuntimeError", "MPS backend out of memory (MPS allocated: 9 GB)", True),
        ("tensorflow.python.framework.errors_impl", "ResourceExhaustedError", "OOM when allocating", True),
        ("jax.errors", "JaxRuntimeError", "RESOURCE_EXHAUSTED: Out of memory", True),
        ("cupy.cuda.memory", "OutOfMemoryError", "", True),
        ("onnxruntime.capi", "RuntimeException", "Failed to allocate memory for requested buffer", True),
        ("jax.errors", "JaxRuntimeError", "INVALID_ARGUMENT", False),
        ("google.api_core", "ResourceExhaustedError", "RESOURCE_EXHAUSTED: quota", False),
    ],
)
def test_each_frameworks_out_of_memory_error(module, name, text, expected):
    kind = RuntimeError if module == "builtins" else type(name, (Exception,), {"__module__": module})
    assert cuda.is_out_of_memory(kind(text)) == expected


def test_mapped_files_are_not_ram_where_proc_is_gvisors(monkeypatch, tmp_path):
    real = proc.sizes
    np.ones(200 * MB, np.uint8).tofile(tmp_path / "file")
    monkeypatch.setattr(
        proc,
        "sizes",
        lambda pid, name="status": {b"VmRSS": real(pid, name)[b"VmRSS"]} if name == "status" else {},
    )
    before = limit(0)
    mapped = np.memmap(tmp_path / "file", mode="r")
    assert mapped.sum() == 200 * MB
    assert memory.tree_use() - before < 20 * MB
    copied = np.array(mapped)
    assert memory.tree_use() - before == pytest.approx(copied.nbytes, rel=0.1)
