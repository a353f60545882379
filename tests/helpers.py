import gc
import os
import time
from pathlib import Path
from unittest import mock

import psutil
from datasets import Dataset, DatasetDict, fingerprint, load_from_disk

import memguard
from memguard.core.machine.memory import tree_use
from memguard.core.process.native import trim_heap

MB = 10**6


def numbers(count, **more):
    return Dataset.from_dict({"n": list(range(count)), **more})


def sentences(count):
    return numbers(count, text=["word " * (1 + n * 7 % 23) for n in range(count)])


def saved(dataset, folder):
    dataset.save_to_disk(str(folder))
    return load_from_disk(str(folder))


def limit(megabytes):
    """A memory limit that leaves this much above what the test process holds."""
    gc.collect()
    trim_heap()
    return tree_use() + megabytes * MB


def notes():
    return memguard.last_run().report.to_dict()["notes"]


def column(dataset, name):
    return list(dataset[name])


def afresh(call, *given, **arguments):
    """Plain datasets would otherwise answer with the file that memguard has cached, or write over it."""
    with mock.patch.object(fingerprint, "_CACHING_ENABLED", False):
        return call(*given, **arguments)


def assert_same(ours, plain, *, may_share_files=False):
    if isinstance(plain, DatasetDict):
        assert isinstance(ours, DatasetDict)
        assert list(ours) == list(plain)
        for name in plain:
            assert_same(ours[name], plain[name], may_share_files=may_share_files)
        return
    is_one_file = len(ours) and ours.cache_files and ours.cache_files == plain.cache_files
    assert may_share_files or not is_one_file, f"{ours.cache_files} is compared with itself"
    assert type(ours) is Dataset
    assert ours.column_names == plain.column_names
    assert ours.features == plain.features
    assert ours.with_format("arrow")[:].to_pydict() == plain.with_format("arrow")[:].to_pydict()
    assert ours.format == plain.format
    assert ours.split == plain.split
    assert ours.info.description == plain.info.description


def once(flag):
    """True the first time only, across processes. Under `pure_faults`, the seal lets a name with "flag" through."""
    try:
        os.mkdir(flag)
    except FileExistsError:
        return False
    return True


def exists(path):
    return Path(path).exists()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
