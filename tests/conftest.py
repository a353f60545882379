import gc
import importlib
import math
import os
import re
import signal
import sys
from pathlib import Path

import datasets
import psutil
import pytest
from hypothesis import HealthCheck, settings

from benchmarks.meter import descendants
from memguard.core import frozen
from memguard.core.machine import cpus, memory
from memguard.core.process import pool, stalls
from memguard.mapping.function import listed
from memguard.mapping.plan import planner
from memguard.mapping.profile import session, steps, timing
from memguard.mapping.run import first_rows, pace
from tests.fake_clock import FakeClock
from tests.helpers import MB

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
datasets.disable_progress_bars()
listed._LISTED |= {"_pytest.assertion"}  # pytest puts its own calls into each assert of a mapped function
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

_TESTS = Path(__file__).parent
_UNHURRIED = (_TESTS, _TESTS / "core", _TESTS / "forecast", _TESTS / "mapping")


def pytest_collection_finish():
    """Each map would otherwise search all the imported libraries, and set a trap in every test's function."""
    gc.collect()
    gc.freeze()
    frozen._PYTHONS_OWN += gc.get_freeze_count()


def pytest_make_parametrize_id(val, argname):
    """An archive's bytes hold the time, and pytest's workers must agree on every id."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """A store for each test, and a check that the test leaves no process behind."""
    monkeypatch.setenv("MEMGUARD_CACHE_DIR", str(tmp_path / "store"))
    monkeypatch.delenv("MEMGUARD_MEMORY_LIMIT", raising=False)
    # An IPython shell's reset drops this, and spawn needs it.
    vars(sys.modules["__main__"]).setdefault("__spec__", None)
    before = set(descendants(os.getpid()))
    yield tmp_path / "store"
    left = [psutil.Process(pid) for pid in set(descendants(os.getpid())) - before]
    # From Python 3.14, plain datasets' progress bars start this helper.
    assert [process for process in left if "resource_tracker" not in str(process.cmdline())] == []


@pytest.fixture(autouse=True)
def no_garbage():
    """Memory that a test leaves in a cycle, as `pytest.raises` does, would be freed in the middle of a later one."""
    before = memory.resident(os.getpid())
    yield
    if memory.resident(os.getpid()) > before + 10 * MB:
        gc.collect()


@pytest.fixture(autouse=True)
def unhurried(request, monkeypatch):
    """A job is small on a machine of any speed, unless it needs much memory. That has two CPUs, and never pauses."""
    if request.path.parent in _UNHURRIED:
        monkeypatch.setattr(first_rows.FirstRows, "_time_limit", lambda self, pool: 100)
        monkeypatch.setattr(first_rows, "_TASK_SECONDS", 100)
        monkeypatch.setattr(steps, "_SMALL_JOB_SECONDS", 100)
        monkeypatch.setattr(cpus.Waits, "seconds", lambda self: 0)
        monkeypatch.setenv("RUNPOD_CPU_COUNT", "2")


@pytest.fixture
def untimed_probes(monkeypatch):
    """Probes take no time, so memory alone ends them. Their samples are kept small, to spare real time."""
    monkeypatch.setattr(session, "LONGEST_BUDGET", 0.5)
    monkeypatch.setattr(timing, "_MOST_ROWS", 16)
    monkeypatch.setattr(session, "_MOST_SEARCH_RAM", 100 * MB)
    return FakeClock(monkeypatch)


@pytest.fixture
def quick_stall_checks(monkeypatch):
    monkeypatch.setattr(stalls, "DEADLOCK_SECONDS", 0.2)
    monkeypatch.setattr(pool, "_STALL_CHECK_SECONDS", 0.05)


@pytest.fixture
def without_torch(monkeypatch):
    """datasets would import torch for each stream, and that makes every later fork slower."""
    monkeypatch.setattr(datasets.config, "TORCH_AVAILABLE", False)


@pytest.fixture
def no_small_jobs(monkeypatch):
    """Each call is probed and planned, as a long job would be."""
    monkeypatch.setattr(first_rows.FirstRows, "run", lambda self: None)


@pytest.fixture
def small_chunks(monkeypatch, no_small_jobs):
    """Several workers and one batch a chunk, as a long job would have."""
    monkeypatch.setattr(pace.Pace, "task_rows", lambda self, batch_size, remaining, divisible: batch_size)
    monkeypatch.setattr(pace, "_OVERDUE", math.inf)  # or a pause would cut a chunk in two
    monkeypatch.setattr(pace, "_FEWEST_SECONDS", math.inf)  # and add a corrected forecast to the notes
    monkeypatch.setattr(planner.Planner, "_worthwhile_workers", lambda self, batch_size: 64)


@pytest.fixture
def blind_probes(monkeypatch, no_small_jobs):
    """Probes see only the first eight rows, so that a fault in a later row is left for the run."""
    from dataclasses import replace

    from memguard.mapping.profile import scan

    real = scan.scan

    def first_rows(call, *arguments):
        splits = tuple(
            replace(s, shards=(range(min(s.rows, 8)),), batch_size=min(s.batch_size, 8)) for s in call.splits
        )
        found = real(replace(call, splits=splits), *arguments)
        by_size = {**found.sizes.mean_longest, call.batch_size: found.sizes.longest}
        return replace(found, sizes=replace(found.sizes, mean_longest=by_size))

    monkeypatch.setattr(scan, "scan", first_rows)
    monkeypatch.setattr(scan, "empty_samples", lambda call, columns: [])


@pytest.fixture
def pure_faults(monkeypatch):
    """A function may crash, hang or leave a `once` flag, and still go to sealed workers, as with a library's fault."""
    from memguard.core.process import seal_listener

    faults = "ctypes _ctypes signal resource os._exit os.abort os.kill threading.Event".split()
    monkeypatch.setattr(listed, "_LISTED", listed._LISTED | set(faults))
    monkeypatch.setattr(listed, "_SETTER", re.compile(listed._SETTER.pattern.replace("(_|", "(?!rlimit)(_|")))
    monkeypatch.setattr(seal_listener, "_CACHES", (*seal_listener._CACHES, "/flag"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes and imports a stand-in that counts as an installed library."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    packages = set()

    def install(file, source):
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(source)
        importlib.invalidate_caches()
        name = file.removesuffix(".py").replace("/", ".")
        packages.add(name.partition(".")[0])
        return importlib.import_module(name)

    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


@pytest.fixture(scope="session")
def bert():
    transformers = pytest.importorskip("transformers")
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
