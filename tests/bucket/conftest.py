import os

import pytest

from benchmarks import bucket


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if bucket.PROGRAM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("MinIO is not installed: make minio")
    with bucket.serving(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """In place of the one that would take a restarted server for a process left behind."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setenv("MEMGUARD_CACHE_DIR", str(tmp_path / "store"))
    return tmp_path / "store"
