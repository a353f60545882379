import os
import shutil
import tempfile
from pathlib import Path

import pytest

from benchmarks.cluster import Cluster, is_isolated

GB = 10**9


@pytest.fixture(scope="session")
def private():
    """The notebook's own disk: on the worker nodes this folder is empty."""
    folder = Path(tempfile.mkdtemp())
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def cluster(private):
    if not is_isolated():
        reason = "Ray starts only in a network namespace with loopback alone: make test-ray"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Cluster([{"num_cpus": 1, "num_gpus": 1, "memory": 2 * GB}] * 2, private) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def store(cluster, private, monkeypatch):
    folder = Path(tempfile.mkdtemp(dir=private))
    monkeypatch.setenv("MEMGUARD_CACHE_DIR", str(folder))
    monkeypatch.setattr("memguard.mapping.plan.placement._worthwhile_workers", lambda *_: 64)
    return folder
