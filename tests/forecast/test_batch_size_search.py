"""Samples, growing probes and the curve through them, on costs that are known exactly."""

import bisect
import math
import mmap
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import memguard
from memguard.core import clock
from memguard.forecast import batch_size_search, curves
from memguard.forecast.batch_size_search import Bounds, Point, search_batch_sizes
from memguard.forecast.sampling import blocks
from memguard.mapping.profile import growth
from memguard.mapping.profile.measurements import Series
from memguard.mapping.profile.probe_server import Probe
from tests.fake_clock import FakeClock
from tests.helpers import MB, assert_same, limit, numbers

ROWS = 50_000
COSTS = {
    "line": lambda rows: 20_000 * rows,
    "flat, then a line": lambda rows: max(15 * MB, 20_000 * rows),
    "gentle square": lambda rows: rows**2,
    "square": lambda rows: 4 * rows**2,
    "steep square": lambda rows: 400 * rows**2,
    "line and square": lambda rows: 2000 * rows + 2 * rows**2,
}


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    return FakeClock(monkeypatch)


def forecast(cost, room, seconds, probe_seconds=0.01):
    def measure(rows):
        clock.spend(probe_seconds)
        peak = 3 * MB + cost(rows)
        return Point(rows, peak) if peak < room * MB else None

    points = search_batch_sizes(measure, Bounds(ROWS, seconds, min(400, room / 2) * MB, may_bend=True))
    return curves.extend([(point.rows, point.peak) for point in points], ROWS)


@pytest.mark.parametrize("seconds", [0, 5])
@pytest.mark.parametrize("room", [150, 300, 600, 1200, 5000])
@pytest.mark.parametrize("name", COSTS)
def test_the_forecast_holds_whatever_room_and_time_the_probes_have(name, room, seconds):
    assert forecast(COSTS[name], room, seconds) == pytest.approx(COSTS[name](ROWS), rel=0.15)


@pytest.mark.parametrize("name", COSTS)
def test_the_forecast_holds_wherever_time_or_a_failure_ends_the_growth(monkeypatch, name):
    """The strides and the last size are drawn at random. The last probe adds 24 MB to 250 MB."""
    cost, draw = COSTS[name], random.Random(0)
    for _ in range(300):
        sizes, last_adds = [1], draw.uniform(24, 250) * MB
        last = bisect.bisect(range(ROWS), cost(1) + last_adds, key=cost)
        while sizes[-1] < last:
            sizes.append(min(math.ceil(sizes[-1] * draw.uniform(1.1, 8)), last))
        following = dict(zip(sizes, [*sizes[1:], draw.choice([None, 8 * last])]))
        monkeypatch.setattr(
            batch_size_search, "_next_size", lambda points, *_, to=following: to[points[-1].rows]
        )
        fails_from = last * draw.choice([1.01, 2, 7])

        def measure(rows, fails_from=fails_from):
            return Point(rows, 3 * MB + cost(rows)) if rows < fails_from else None

        points = search_batch_sizes(measure, Bounds(ROWS, 0, 400 * MB, may_bend=True))
        found = curves.extend([(point.rows, point.peak) for point in points], ROWS)
        assert found == pytest.approx(cost(ROWS), rel=0.15), points


@pytest.mark.parametrize("probe_seconds", [0.05, 0.15, 0.3, 0.7])
@pytest.mark.parametrize("room", [150, 200, 700, 5000])
@pytest.mark.parametrize("name", COSTS)
def test_the_forecast_holds_however_slow_a_busy_machine_makes_each_probe(name, room, probe_seconds):
    assert forecast(COSTS[name], room, 0, probe_seconds) == pytest.approx(COSTS[name](ROWS), rel=0.15)


def test_a_square_is_found_while_a_line_still_outweighs_it():
    def cost(rows):
        return 20_000 * rows + 2 * rows**2

    assert forecast(cost, room=1200, seconds=5) == pytest.approx(cost(ROWS), rel=0.15)


def sizes_tried(row_seconds, seconds, row_bytes=100_000, fails_from=ROWS + 1):
    tried = []

    def measure(rows):
        tried.append(rows)
        clock.spend(row_seconds * rows)
        return Point(rows, row_bytes * rows) if rows < fails_from else None

    search_batch_sizes(measure, Bounds(ROWS, seconds, 400 * MB))
    return tried


@pytest.mark.parametrize("row_seconds", [0.002, 0.01, 0.1])
def test_the_search_uses_most_of_its_time_and_no_more(fake, row_seconds):
    sizes_tried(row_seconds, seconds=5)
    assert 2.5 < fake.spent <= 5


@pytest.mark.parametrize(("row_seconds", "tried"), [(0.5, [1, 2, 4]), (1.5, [1, 2])])
def test_with_no_time_a_third_point_is_taken_only_if_it_is_bearable(row_seconds, tried):
    assert sizes_tried(row_seconds, seconds=0) == tried


def test_quick_probes_go_on_past_the_deadline_until_memory_shows():
    assert sizes_tried(1e-5, seconds=0) == [1, 4, 32, 256]
    assert sizes_tried(1e-5, seconds=0, row_bytes=10 * MB) == [1, 4, 8]


def hidden_by_a_long_row(rows):
    """The first row is slow, and the others fit in the holes that it leaves."""
    clock.spend(0.15 + 0.005 * rows)
    return Point(rows, max(7 * MB, 0.5 * MB * rows))


def test_with_no_time_a_large_batch_is_not_forecast_from_noise(fake):
    points = search_batch_sizes(hidden_by_a_long_row, Bounds(2000, 0, 400 * MB, may_bend=True))
    assert curves.extend([(p.rows, p.peak) for p in points], 2000) == pytest.approx(1000 * MB, rel=0.15)
    assert fake.spent < 2


def test_a_small_batch_is_not_worth_that_time():
    assert len(search_batch_sizes(hidden_by_a_long_row, Bounds(100, 0, 400 * MB, may_bend=True))) == 3


@pytest.mark.parametrize(("batched", "is_cut_short"), [(True, True), (False, False)])
def test_flat_probes_far_short_of_a_batch_count_as_cut_short(batched, is_cut_short):
    series = Series(2000, 1, 1, tuple(Point(rows, 7 * MB) for rows in (1, 2, 4)))
    session = SimpleNamespace(
        found=SimpleNamespace(worst=[series]),
        call=SimpleNamespace(batched=batched),
        search_ram=lambda: 400 * MB,
    )
    assert growth.is_cut_short(session) == is_cut_short


def test_a_false_bend_in_short_probes_does_not_stop_a_call_that_fits(monkeypatch, no_small_jobs):
    real, searches = growth.search_batch_sizes, []

    def noisy(measure, bounds):
        """Until it has been given more time."""
        searches.append(bounds.seconds)
        if bounds.seconds > 1:
            return real(measure, bounds)
        return tuple(replace(measure(rows), peak=rows**2 * MB // 4) for rows in (2, 4, 8))

    def centred(batch):
        return {"v": np.array(batch["n"]) - np.mean(batch["n"])}

    monkeypatch.setattr(growth, "search_batch_sizes", noisy)
    ours = memguard.map(numbers(1000), centred, batched=True, memory_limit=limit(500))
    assert min(searches) < 1
    assert_same(ours, numbers(1000).map(centred, batched=True))


@pytest.mark.parametrize(("row_seconds", "after"), [(0.001, [90]), (0.02, [])])
def test_after_a_failure_a_smaller_size_is_tried_unless_probes_are_slow(row_seconds, after):
    assert sizes_tried(row_seconds, seconds=1000, fails_from=200) == [1, 4, 32, 256, *after]


@pytest.mark.parametrize("room", [200, 700])
def test_a_square_of_the_batch_is_too_big_under_a_limit_that_stops_a_long_stride(room):
    def pairs(batch):
        values = np.array(batch["n"], np.float32)
        return {"v": np.outer(values, values).mean(axis=1)}

    report = memguard.profile(numbers(30_000), pairs, batched=True, batch_size=None, memory_limit=limit(room))
    assert report.verdict == "too_big"
    assert report.as_written.extra_ram.expected == pytest.approx(4 * 30_000**2, rel=0.2)


def test_shared_memory_in_the_kernel_does_not_move_the_forecast():
    """A fork starts with none of it resident. Ray and torch's loaders both leave some."""

    def widen(batch):
        return {"v": np.ones((len(batch["n"]), 50_000)).sum(axis=1)}

    with mmap.mmap(-1, 300 * MB) as shared:
        for offset in range(0, len(shared), mmap.PAGESIZE):
            shared[offset] = 1
        report = memguard.profile(numbers(250), widen, batched=True, batch_size=None)
    assert report.as_written.extra_ram.expected == pytest.approx(100 * MB, rel=0.25)


@pytest.mark.parametrize(("rows", "most"), [(5, 3), (101, 100), (1001, 1000), (1_300_000, 1_299_999)])
def test_sampled_runs_reach_both_ends_and_never_overlap(rows, most):
    chosen = blocks(rows, most)
    assert (chosen[0], chosen[-1]) == (0, rows - 1)
    assert (np.diff(chosen) > 0).all()


def test_memory_that_a_probe_inherits_and_gives_back_is_no_part_of_its_peak(monkeypatch):
    held, begin = [np.ones(100 * MB, np.uint8)], Probe.begin
    monkeypatch.setattr(Probe, "begin", lambda probe, cursor: held.clear() or begin(probe, cursor))
    assert memguard.profile(numbers(100), lambda row: {"v": 1}).as_written.extra_ram.expected < 30 * MB
