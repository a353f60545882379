"""Plans for machines that are not here, from plain numbers."""

import heapq
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import memguard
from memguard import MemGuardError
from memguard.core.machine import Machine
from memguard.core.machine.disk import Disk
from memguard.mapping.call.capture import capture_call
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import Terms, Traits
from memguard.mapping.plan.forecast import Forecaster, PlainRun
from memguard.mapping.plan.placement import plan_cluster
from memguard.mapping.plan.plan import plan as plan_call
from memguard.mapping.plan.planner import Planner
from memguard.mapping.plan.schedule import Budget, Node, Weights
from memguard.mapping.profile.measurements import (
    Measurement,
    Observations,
    Profile,
    Seen,
    Series,
    Sizes,
)
from memguard.mapping.ray import wire
from memguard.mapping.run.pace import Pace
from memguard.mapping.run.tasks import Outcome, Task
from memguard.mapping.summary.assess import assess
from memguard.mapping.summary.card import report_text
from memguard.report.report import Line
from tests.helpers import MB, numbers

GB, ROWS = 1000 * MB, 200_000
MACHINE = Machine(256 * GB, 256 * GB, GB, 250 * GB, 64, 64, Disk("/", 1000 * GB, False), ())
CALL = capture_call("map", numbers(ROWS), (dict,), {"batched": True, "batch_size": "auto"})
AS_WRITTEN = capture_call("map", numbers(ROWS), (dict,), {"batched": True})


def profile(seconds_a_row=0.01, fixed=0, **more):
    def point(rows):
        return Measurement(
            rows,
            fixed + rows * MB,
            rows * seconds_a_row,
            rows * 100,
            kept=fixed,
            mean=100,
            longest=100,
            keeps_rows=True,
        )

    flat = {1: 100, 1000: 100}
    sizes = Sizes("n", False, 100, 100, 100, 0, 0, 1, flat, flat)
    series = Series(1000, 100, 100, tuple(map(point, (1, 8, 64))))
    return Profile(
        Traits(), dependence=Dependence.NONE, sizes=sizes, worst=(series,), plain=(point(8),) * 3, **more
    )


def plan(found, ram=250 * GB, call=CALL):
    planner = Planner(call, found, MACHINE, Budget(ram, None))
    schedule = planner.schedule()
    assert planner.forecaster.tuned(schedule).extra_ram.expected <= ram
    assert schedule.workers * schedule.threads <= 64
    return schedule


def test_every_cpu_gets_a_worker_and_batches_shrink_to_make_room():
    ample, short = plan(profile()), plan(profile(), ram=25 * GB)
    assert (ample.workers, ample.threads, short.workers) == (64, 1, 64)
    assert short.batch_size < ample.batch_size


@pytest.mark.parametrize(("call_seconds", "weights", "size"), [(0, 0, 24), (0.03, 0, 100), (0, MB, 200)])
def test_auto_takes_a_heavy_batch_only_for_a_model_or_a_costly_call(call_seconds, weights, size):
    lone = Measurement(1, MB, 0.01 + call_seconds, 100, mean=100, longest=100)
    assert plan(replace(profile(lone=lone), traits=Traits(weights=weights))).batch_size == size


@pytest.mark.parametrize("call", [CALL, AS_WRITTEN], ids=["auto", "as written"])
@pytest.mark.parametrize("ram", [2 * GB, 8 * GB, 40 * GB, 250 * GB])
def test_workers_take_no_more_than_the_call_as_written_or_a_tenth_of_the_free_ram(call, ram):
    planned = plan_call(call, profile(), MACHINE, Budget(ram, None))
    allowed = max(planned.written.extra_ram.expected, ram / 10)
    each = planned.tuned.extra_ram.expected / planned.schedule.workers
    assert planned.schedule.workers == max(min(int(allowed / each), 64), 1)


def test_the_processes_that_a_call_names_are_kept_if_they_fit():
    call = capture_call("map", numbers(ROWS), (dict,), {"batched": True, "num_proc": 4})
    assert plan(profile(), 8 * GB, call).workers == 4


def test_a_much_better_batch_size_comes_first_with_its_gain():
    found = assess(plan_call(AS_WRITTEN, profile(), MACHINE, Budget(8 * GB, None)))
    assert (found.plan.batch_size, found.plan.num_proc) == (1000, 1)
    gain = r"batch_size=8 would take about 7\d\d MB and 1 min \d+ s, in place of 1\.0 GB and 33 min \d+ s\. The default"
    assert re.match(gain, report_text(found).split("\n")[1]), report_text(found)
    assert assess(plan_call(CALL, profile(), MACHINE, Budget(8 * GB, None))).tip == ""


def test_a_result_that_is_read_into_ram_counts_in_the_plans_own_figure():
    wide = replace(profile().plain[0], output=8 * 100_000)
    planned = plan_call(CALL, replace(profile(1e-6), plain=(wide,) * 3), MACHINE, Budget(250 * GB, None))
    assert planned.tuned.breakdown == {"output kept in RAM": ROWS * 100_000}


@pytest.mark.parametrize(("ram", "verdict", "ours"), [(9 * GB, "fits", 800 * MB), (GB, "too_big", 9 * MB)])
def test_a_small_job_in_memory_counts_its_result(ram, verdict, ours):
    found = Profile(Traits(), whole_run=Measurement(ROWS, 9 * MB, 1.0, 800 * MB))
    report = assess(plan_call(AS_WRITTEN, found, MACHINE, Budget(ram, None)))
    assert report.as_written.extra_ram.low == 800 * MB < report.as_written.extra_ram.expected
    assert (report.verdict, report.tuned.extra_ram.expected) == (verdict, ours)


def test_threads_that_were_not_timed_get_the_middle_of_what_they_could_gain():
    def seconds(**more):
        found = replace(profile(kernel_threads=64, **more), traits=Traits(weights=MB))
        return Forecaster(CALL, found, MACHINE).plain(PlainRun(1000, None, False)).seconds

    untimed, none, full = seconds(), seconds(thread_speedup=1.0), seconds(thread_speedup=64.0)
    assert untimed.expected == pytest.approx((none.expected * full.expected) ** 0.5, rel=0.01)
    assert untimed.low < full.expected and none.expected < untimed.high


@pytest.mark.parametrize(("speedup", "threads"), [(6.0, 8), (1.0, 1)])
def test_where_memory_allows_few_workers_threads_take_the_rest_if_they_were_measured_to_help(
    speedup, threads
):
    schedule = plan(profile(fixed=2 * GB, thread_speedup=speedup), ram=170 * GB)
    assert (schedule.workers, schedule.threads) == (8, threads)


@pytest.mark.parametrize(("lone_seconds", "column"), [(0.004, "n"), (0.01, None)])
def test_rows_are_sorted_where_a_lone_row_shows_that_the_timed_samples_were_padded(lone_seconds, column):
    found = replace(profile(), traits=Traits(weights=MB))
    lone = replace(found.plain[0], rows=1, seconds=lone_seconds, longest=40)
    assert plan(replace(found, lone=lone)).sort_by == column


@pytest.mark.parametrize(("padding", "column"), [(0.5, "n"), (0.0, None)])
def test_regrouped_rows_are_sorted_for_a_model_that_is_seen_to_get_padding_whatever_the_timings(
    padding, column
):
    seen = Seen("text", "Tokenizer", "", "", 0, 0, padding=padding)
    found = replace(profile(), traits=Traits(weights=MB), observed=Observations((seen,)))
    assert plan(found).sort_by == plan(found, call=AS_WRITTEN).sort_by == column


def test_batches_that_fit_are_kept_at_the_cost_of_workers_unless_a_model_pays_for_their_padding():
    schedule = plan(
        replace(profile(), lone=replace(profile().plain[0], rows=1, seconds=0.004, longest=40)),
        55 * GB,
        AS_WRITTEN,
    )
    assert (schedule.batch_size, schedule.sort_by, schedule.workers) == (1000, None, 5)


def test_time_follows_a_heavy_tail_and_its_slowest_shard():
    """One row in twenty is 100 times as long and as slow. They come last, and no small sample has one."""
    short, long = (
        Measurement(1, MB, 0.004, 8, mean=100, longest=100),
        Measurement(1, MB, 0.4, 8, mean=10_000, longest=10_000),
    )
    density, by_size = (100 / 595,) * 19 + (10_000 / 595,), {1: 595, 1000: 10_000}
    sizes = Sizes("n", False, 595, 100, 10_000, 999, 0, 1, by_size, by_size, density={0: density})
    found = Profile(
        Traits(),
        dependence=Dependence.NONE,
        sizes=sizes,
        plain=(short,) * 3,
        lone=short,
        worst=(Series(1000, 595, 10_000, (long,)),),
    )
    forecaster = Forecaster(capture_call("map", numbers(1000), (dict,), {}), found, MACHINE)
    seconds = [forecaster.plain(PlainRun(1000, processes, False)).seconds.expected for processes in (None, 2)]
    assert seconds == pytest.approx([23.8, 21.8], rel=0.01)


def test_probes_that_were_cut_short_widen_the_range():
    whole, short = (
        Forecaster(CALL, profile(cut_short=cut), MACHINE).plain(PlainRun(1000, None, False)).extra_ram
        for cut in (False, True)
    )
    assert short.low < whole.low < whole.expected == short.expected < whole.high < short.high


def test_a_range_holds_the_growth_that_flat_probes_may_have_hidden():
    hidden_a_row = 3 * MB // 10  # over the ten rows probed, less than one step of the allocator
    flat = Series(1000, 100, 100, tuple(Measurement(rows, 7 * MB, rows / 10, 0) for rows in (1, 4, 10)))
    found = replace(profile(cut_short=True), worst=(flat,))
    assert (
        Forecaster(CALL, found, MACHINE).plain(PlainRun(1000, None, False)).extra_ram.high
        > 1000 * hidden_a_row
    )


def test_a_short_job_does_not_start_64_workers():
    assert plan(profile(seconds_a_row=1e-5)).workers < 8


@pytest.mark.parametrize("shape", ["even", "long rows last", "long rows first", "a long stretch"])
def test_64_workers_finish_together_on_skewed_rows(shape):
    """The run's own chunk sizes, on a simulated clock."""
    cost = np.sort(np.random.default_rng(0).lognormal(0, 1, ROWS))
    cost = {"even": np.ones(ROWS), "long rows last": cost, "long rows first": cost[::-1]}.get(shape)
    cost = np.where(np.arange(ROWS) // 10_000 == 13, 20.0, 1) if cost is None else cost
    cost = 0.01 * cost / cost.mean()
    schedule = replace(plan(profile()), batch_size=16)
    pace, weights = Pace.of(schedule), Weights(ROWS, tuple(cost.reshape(200, -1).mean(1) / 0.01), 0.8)
    start, now, running = 0, 0.0, []
    while start < ROWS or running:
        while start < ROWS and len(running) < pace.workers:
            rows = weights.rows_for(start, pace.task_rows(16, weights.between(start, ROWS), False))
            stop = min(start + max(rows // 16, 1) * 16, ROWS)
            heapq.heappush(running, (now + cost[start:stop].sum(), start, stop))
            start = stop
        now, first, last = heapq.heappop(running)
        pace.learn(
            Task(0, first, last, 16),
            Outcome([]),
            cost[first:last].sum(),
            weights.between(first, last),
            1000,
        )
    assert now < 1.05 * cost.sum() / 64 + cost.reshape(-1, 16).sum(1).max()  # a batch cannot be shared


def test_ray_workers_are_counted_node_by_node_and_by_device():
    nodes = (Node(16, 64 * GB, 4), Node(16, 6 * GB, 0))
    found = profile(fixed=GB)
    schedule, _ = plan_cluster(CALL, found, MACHINE, Budget(GB, None, terms=Terms(gpu_workers=True)), nodes)
    assert 1 < schedule.claim.room / (GB + schedule.batch_size * MB) < 2
    assert schedule.workers == 16 + 6 * GB // schedule.claim.memory
    schedule, _ = plan_cluster(
        CALL,
        replace(found, traits=Traits(uses_cuda=True)),
        MACHINE,
        Budget(GB, None, terms=Terms(gpu_workers=True)),
        nodes,
    )
    assert (schedule.workers, schedule.claim.gpus, schedule.claim.cpus, schedule.threads) == (4, 1, 4, 4)


def test_batches_on_ray_are_planned_for_the_clusters_own_gpus():
    found = profile()
    points = [
        replace(point, gpu_allocated=400 * MB + 55 * MB * point.rows) for point in found.worst[0].points
    ]
    found = replace(
        found, traits=Traits(uses_cuda=True), tensors=replace(found.worst[0], points=tuple(points))
    )
    budget = Budget(GB, 80 * GB, terms=Terms(gpu_workers=True))
    small, large = (
        plan_cluster(CALL, found, MACHINE, budget, [Node(16, 64 * GB, 1, room)])[0]
        for room in (2 * GB, 9 * GB)
    )
    assert (small.batch_size, large.batch_size) == (24, 128)


def test_without_ray_or_a_cluster_it_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MemGuardError, match="pip install ray"):
        memguard.map(numbers(3), dict, engine="ray")
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False))
    for address in ("", "local"):
        monkeypatch.setenv("RAY_ADDRESS", address)
        with pytest.raises(MemGuardError, match="never starts one"):
            memguard.map(numbers(3), dict, engine="ray")


def test_a_node_with_other_code_is_refused_and_one_with_other_libraries_is_reported():
    here = {"datasets": "5", "torch": "2", "helpers": "abc"}
    assert wire.compare_versions(here, {"datasets": "5"}, "node") == []
    assert "torch 3" in wire.compare_versions(here, {**here, "torch": "3"}, "node")[0]
    for name, words in (("datasets", "Install the same"), ("helpers", "other code in the module 'helpers'")):
        with pytest.raises(MemGuardError, match=words):
            wire.compare_versions(here, {**here, name: "other"}, "node")


def test_a_bend_in_the_probes_of_a_row_by_row_map_is_not_carried_out_as_a_square():
    call = capture_call("map", numbers(ROWS), (dict,), {})
    points = tuple(Measurement(rows, rows**2 * MB / 4, rows * 0.01, rows * 100) for rows in (1, 4, 8, 16))
    found = replace(profile(), worst=(Series(1000, 100, 100, points),))
    written = plan_call(call, found, MACHINE, Budget(250 * GB, None)).written
    assert written.extra_ram.expected == pytest.approx(6 * GB, rel=0.05)


def test_a_line_that_runs_once_a_batch_is_not_charged_for_every_row():
    def lines(rows):
        return (Line("cell", 1, "table = build()", 0, 0.01), Line("cell", 2, "work(rows)", 0, 0.001 * rows))

    found = profile(lines=lines(10), traced=10, lines_alone=lines(1))
    shown = assess(plan_call(AS_WRITTEN, found, MACHINE, Budget(8 * GB, None)))
    assert [line.code for line in shown.lines] == ["work(rows)"]
    assert shown.lines[0].seconds == pytest.approx(0.99 * shown.as_written.seconds.expected, rel=0.01)


@pytest.mark.parametrize("state", [(), ("seen",)], ids=["in workers", "in the kernel"])
def test_a_runs_forecast_counts_what_its_probes_took(state):
    found = replace(profile(before_run=True, peak=100 * GB), traits=Traits().with_state(state))
    planned = plan_call(AS_WRITTEN, found, MACHINE, Budget(250 * GB, None))
    assert planned.schedule.policy.in_kernel == bool(state)
    assert planned.tuned.extra_ram.expected == pytest.approx(100 * GB)
