"""How long profiling takes, by a clock that only the mapped function moves."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from datasets import Dataset
from datasets.arrow_writer import ArrowWriter
from datasets.formatting.formatting import LazyRow

import memguard
from memguard.core import clock
from memguard.core.arrow import headers
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.mapping.call.plain import Caller
from memguard.mapping.call.shapes import Shapes
from memguard.mapping.function.policy import Traits
from memguard.mapping.profile import probe_server, scan, timing
from memguard.mapping.profile.measurements import Measurement, Profile
from memguard.mapping.profile.steps import Steps
from tests.fake_clock import FakeClock
from tests.helpers import MB, numbers, sentences


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setenv("RUNPOD_CPU_COUNT", "1")  # a run's budget follows the job's time on all the CPUs
    # Whether threads are timed must not follow the machine, or what an earlier test has set.
    monkeypatch.setattr("memguard.core.process.native.current_threads", lambda: 2)
    monkeypatch.setattr(
        probe_server, "_GIVEN_BACK", math.inf
    )  # or the state of the heap could repeat a probe
    return FakeClock(monkeypatch)


@pytest.fixture
def probing(fake, monkeypatch, no_small_jobs):
    """The `seconds` that the steps took, and what they `found`."""
    real, latest = Steps.run, SimpleNamespace()

    def run(steps, announce):
        began = fake.spent
        real(steps, announce)
        latest.seconds, latest.found = fake.spent - began, steps.found

    monkeypatch.setattr(Steps, "run", run)
    return latest


def taking(seconds, batched=False):
    def function(rows):
        clock.spend(seconds * (len(rows["n"]) if batched else 1))
        return {"v": rows["n"]}

    return function


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("rows", "row_seconds", "budget"),
    [(1000, 0.002, 0.5), (5000, 0.02, 3.0), (20_000, 0.05, 6.5)],
    ids=["the shortest", "3% of the job", "the longest"],
)
def test_a_run_is_profiled_for_about_its_budget(probing, rows, row_seconds, budget, batched):
    memguard.map(numbers(rows), taking(row_seconds, batched), batched=batched)
    assert 0.5 * budget < probing.seconds < 1.25 * budget
    assert [point.seconds / point.rows for point in probing.found.plain] == pytest.approx(
        [row_seconds] * 3, rel=1e-3
    )


def test_a_profile_alone_gets_the_longest_budget_however_short_the_job(probing):
    memguard.profile(numbers(1000), taking(0.01))
    assert 0.5 * 6.5 < probing.seconds < 1.25 * 6.5


def test_loading_on_the_first_call_takes_nothing_from_the_budget(probing):
    def loads_first(row):
        clock.spend(0.01 if hasattr(clock, "loaded") else 60.01)
        clock.loaded = True  # in the probe alone, and out of sight, as a library's own cache is

    memguard.profile(numbers(1000), taking(0.01))
    sizes = [point.rows for point in probing.found.worst[0].points]
    memguard.profile(numbers(1000), loads_first)
    assert probing.found.warm_up_seconds == pytest.approx(60, abs=1e-3)
    assert [point.rows for point in probing.found.worst[0].points] == sizes


def test_rows_slower_than_the_whole_budget_are_still_measured_in_a_few_calls(probing):
    report = memguard.profile(numbers(1000), taking(10))
    assert report.as_written.seconds.expected == pytest.approx(10_000, rel=1e-3)
    assert probing.seconds < 15 * 10


@pytest.mark.parametrize(("header_seconds", "read"), [(1e-4, 3000), (2e-3, 1000), (1.0, 512)])
def test_the_scan_reads_headers_while_it_has_time_and_finds_the_largest_anyway(
    fake, probing, monkeypatch, header_seconds, read
):
    monkeypatch.setattr(headers, "_audio_bytes", lambda rate, source, **_: 10.0 * source.size())
    fake.charge(headers, "_size", header_seconds)
    data = Dataset.from_dict({"clip": [bytes(500 if n == 1234 else 10 + n % 7) for n in range(3000)]})
    memguard.profile(data, lambda row: {"v": len(row["clip"])})
    sizes = probing.found.sizes
    assert read - scan._LARGEST_STORED <= round(sizes.coverage * 3000) <= read
    assert (sizes.longest_row, sizes.longest) == (1234, 5000)


@pytest.mark.parametrize(("share_of_timeout", "speedup"), [(1, 1 / 8), (0.1, None)])
def test_a_threaded_probe_that_gives_nothing_counts_as_slow_only_if_it_ran_out_of_time(
    fake, share_of_timeout, speedup
):
    def timed(variant, rows, row_seconds, timeout):
        fake.spend(share_of_timeout * timeout)

    found = Profile(Traits(), plain=(Measurement(2, 0, 2.0, 0),), kernel_threads=8)
    prober = SimpleNamespace(pool=Mock(Pool, setup=Setup(1, sealed=True)), latest=None, crowding=0)
    assert timing.as_in_the_kernel(prober, found, timed, 1.0, 2, with_hashes=False).thread_speedup == speedup


def test_a_batch_that_is_quicker_than_a_probes_own_call_is_not_charged_for_it(fake):
    fake.charge(Caller, "run", 0.008)
    report = memguard.profile(numbers(100_000), taking(1e-6, batched=True), batched=True)
    assert 0.1 <= report.as_written.seconds.expected < 0.2


def test_a_quick_rows_forecasts_count_neither_our_checks_nor_what_the_fast_path_spares(fake):
    fake.charge(LazyRow, "format", 50e-6)
    fake.charge(Shapes, "check", 30e-6)

    def quick(row):
        clock.spend(5e-6)
        return {"v": row["n"]}

    report = memguard.profile(numbers(1_000_000), quick)
    assert report.as_written.seconds.expected == pytest.approx(55, rel=0.05)
    assert report.tuned.seconds.expected == pytest.approx(5, rel=0.2)


def test_an_async_functions_rows_are_timed_as_they_overlap(fake):
    async def function(row):
        return {"v": row["n"]}

    fake.charge(Caller, "run", 0.05)  # all the rows of a write wait at once
    assert memguard.profile(numbers(9000), function).as_written.seconds.expected < 1


@pytest.mark.parametrize(("longest", "calls"), [(1, 3), (50, 4)])
def test_a_run_of_few_slow_rows_is_probed_on_hardly_any(probing, monkeypatch, longest, calls):
    monkeypatch.setattr("memguard.core.process.native.current_threads", lambda: 1)  # or they are timed too
    data = Dataset.from_dict({"n": range(30), "text": ["x" * (longest if n == 17 else 1) for n in range(30)]})

    def slow(row):
        clock.spend(2)
        return {"v": len(np.ones(len(row["text"]) * MB, np.uint8))}

    assert memguard.map(data, slow)[17]["v"] == longest * MB
    assert probing.seconds == pytest.approx(2 * calls, abs=0.1)
    assert memguard.last_report().as_written.extra_ram.high > longest * MB


def test_few_slow_rows_with_large_results_are_still_probed_together(probing):
    def slow(row):
        clock.spend(0.2)
        return {"v": bytes(MB)}

    memguard.map(numbers(30), slow)
    assert probing.found.worst[0].points[-1].rows > 1


def test_short_samples_of_quick_rows_are_not_charged_for_the_probes_own_call(fake, no_small_jobs):
    fake.charge(Caller, "run", 0.006)
    memguard.map(numbers(30_000), taking(50e-6))
    assert memguard.last_report().as_written.seconds.expected == pytest.approx(1.5, rel=0.15)


@pytest.mark.parametrize("own_cost", [0.006, 0.02], ids=["quiet", "busy"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_run_of_quick_batches_is_not_charged_for_each_probes_own_call(
    fake, no_small_jobs, own_cost, shuffled
):
    """Half of that cost is in the writer, where it once made "writing the result" the costliest line."""
    fake.charge(ArrowWriter, "finalize", own_cost / 2)
    fake.charge(Caller, "run", own_cost / 2)
    data = sentences(30_000)
    memguard.map(data.shuffle(seed=0) if shuffled else data, taking(200e-6, batched=True), batched=True)
    report = memguard.last_report()
    assert report.as_written.seconds.expected == pytest.approx(6, rel=0.2)
    assert next(line.seconds for line in report.lines if line.code == "writing the result") < 1
