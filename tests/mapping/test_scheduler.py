"""The scheduler and recovery against scripted workers: no process, no clock and no real shortage."""

import logging
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from memguard import MemGuardError
from memguard.core.process.cursor import open_cursor
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.workers import Reply
from memguard.core.store.store import Store
from memguard.mapping.call.capture import capture_call
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import Traits, policy_for
from memguard.mapping.plan.plan import Planned
from memguard.mapping.plan.schedule import Estimates, Regrouping, Schedule
from memguard.mapping.run import pace
from memguard.mapping.run.assemble import assemble
from memguard.mapping.run.context import Context, Restart
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.local_engine import LocalEngine
from memguard.mapping.run.scheduler import Scheduler
from memguard.mapping.run.tasks import Check, Task
from memguard.mapping.run.worker import Worker
from memguard.report.progress import Listener
from tests.helpers import MB, column, numbers

ROWS, BAD = 64, 37


class Scripted:
    """Answers in this process, the latest request first. `script` may put a failure in an answer's place."""

    patience, size = None, 2

    def __init__(self, context, script, folder):
        self.server = Worker(
            context.call, context.traits, replace(context.policy, in_kernel=True), False, (folder,)
        )
        self.server.begin(open_cursor())
        self.script, self.pending, self.tasks, self.most_busy = script, [], [], 0

    busy = property(lambda self: len(self.pending))

    def submit(self, ticket, request, unlike=None):
        self.pending.append((ticket, request))
        self.most_busy = max(self.most_busy, self.busy)

    def call(self, request):
        task = request.arguments[0]
        self.tasks.append(task)
        rows = set(task.rows_to_call(range(task.start, task.stop)))
        failure = None if isinstance(task, Check) else self.script(task, rows)
        return Reply(task, failure or request.answer(self.server), 0.01, worker=len(self.tasks) % 2)

    def wait(self):
        return [self.call(self.pending.pop()[1])]

    def halt(self, seconds):
        return [self.call(request) for _, request in self.pending]

    def retire_idle(self, keep=0):
        """It has no process to end."""


@pytest.fixture
def run(store):
    def run(script, *, batched=True, dependence=Dependence.NONE, skip=False, **traits):
        call = capture_call(
            "map",
            numbers(ROWS),
            (lambda rows: {"v": rows["n"]},),
            {"batched": batched, "batch_size": 8, "writer_batch_size": 8},
        )
        traits = Traits(**traits)
        policy, free = policy_for(traits), not batched or dependence is Dependence.NONE
        regrouping = Regrouping.ALLOWED if free else Regrouping.FORBIDDEN
        schedule = Schedule(
            8,
            8,
            2 if policy.is_pure else 1,
            1,
            traits,
            policy,
            dependence,
            regrouping,
            Estimates(keeps_rows=True),
        )
        meter = SimpleNamespace(squeezed=False, headroom=1000 * MB)
        planned = Planned(
            call, None, Mock(disk=Mock(is_ram=False)), None, schedule, schedule, 0, None, None, None, None
        )
        context = Context(planned, LocalEngine(), skip, meter, Listener())
        context.pace.task_rows = lambda batch_size, remaining, divisible: batch_size
        run.done_rows = DoneRows(call.splits[0], Store(store).open("key", resume=False, reuse_finished=False))
        run.context, run.workers = context, Scripted(context, script, store)
        try:
            Scheduler(context, 0, run.done_rows, run.workers).run()
        finally:
            run.done_rows.attempt.close()
        return column(assemble(call, run.done_rows), "v")

    return run


def fails(cause, times=10**6, above=0, **fields):
    """On the bad row, so many times, in batches of more than so many rows."""
    left = [times]

    def script(task, rows):
        if BAD in rows and left[0] and min(task.batch_size, len(rows)) > above:
            left[0] -= 1
            return Failure(cause, "failed", start=BAD, stop=BAD + 1, inside=True, worker_lost=True, **fields)

    return script


def test_replies_in_any_order_give_the_rows_in_theirs(run):
    assert run(lambda task, rows: None) == list(range(ROWS))
    assert run.workers.most_busy == 2
    assert run.context.audited_rows > 0


@pytest.mark.parametrize(("killed", "times"), [(False, 2), (True, 5)])
@pytest.mark.parametrize("batched", [False, True])
def test_a_crash_is_tried_again_and_a_kill_from_outside_more_often(run, killed, times, batched):
    assert run(fails(Cause.CRASH, times, killed=killed), batched=batched) == list(range(ROWS))


@pytest.mark.parametrize("cause", [Cause.CRASH, Cause.MEMORY, Cause.ROW_TIMEOUT])
@pytest.mark.parametrize("dependence", [Dependence.NONE, Dependence.OTHER])
def test_a_row_that_always_fails_is_found_and_named_or_left_out(run, cause, dependence):
    with pytest.raises(MemGuardError, match=f"On row {BAD},"):
        run(fails(cause), dependence=dependence)
    assert run(fails(cause), dependence=dependence, skip=True) == [n for n in range(ROWS) if n != BAD]


def test_a_shortage_halves_only_batches_that_may_change(run):
    assert run(fails(Cause.MEMORY, above=2)) == list(range(ROWS))
    assert min(chunk.batch_size for chunk in run.done_rows.chunks) == 2
    with pytest.raises(MemoryError, match="batch_size=4 fits"):
        run(fails(Cause.MEMORY, above=4), dependence=Dependence.OTHER)


def test_batches_that_fit_only_one_at_a_time_get_fewer_workers(run):
    def short_in_company(task, rows):
        return (
            Failure(Cause.MEMORY, "was stopped", start=task.start, worker_lost=True)
            if run.workers.busy
            else None
        )

    assert run(short_in_company, dependence=Dependence.OTHER) == list(range(ROWS))
    assert (run.context.pace.workers, {chunk.batch_size for chunk in run.done_rows.chunks}) == (1, {8})


def test_a_slow_batch_of_quick_rows_is_given_their_whole_time(run):
    slow = fails(Cause.ROW_TIMEOUT, above=4)
    assert run(lambda task, rows: None if task.patient else slow(task, rows)) == list(range(ROWS))


def test_a_stall_goes_on_as_written_from_its_batch(run):
    with pytest.raises(Restart) as restart:
        run(fails(Cause.STALL))
    assert (restart.value.traits.stopped_by, restart.value.row) == (Reason(Why.HANGS), 32)


def test_a_function_that_is_called_once_a_row_is_never_retried(run):
    with pytest.raises(RuntimeError, match="not tried again"):
        run(fails(Cause.CRASH, 1), stopped_by=Reason(Why.NETWORK))
    assert [task.start for task in run.workers.tasks] == [0, 8, 16, 24, 32]
    assert run.done_rows.done == 32


def test_the_rows_before_a_late_effect_are_finished_first(run):
    effect = Failure.because(Reason(Why.NETWORK))
    with pytest.raises(Restart) as restart:
        run(lambda task, rows: effect if BAD in rows else None)
    assert restart.value.row == 32
    assert all(start >= 32 for start, _ in run.done_rows.gaps())


def test_a_stop_keeps_the_tasks_that_were_in_hand(run):
    with pytest.raises(MemGuardError):
        run(lambda task, rows: Failure(Cause.REFUSED, "was refused") if BAD in rows else None)
    sent = {task.start for task in run.workers.tasks if not isinstance(task, Check)} - {32}
    assert {chunk.start for chunk in run.done_rows.chunks} == sent
    assert run.workers.pending


def test_the_log_traces_the_decisions(run, caplog):
    with caplog.at_level(logging.DEBUG, "memguard"):
        run(fails(Cause.CRASH, 1))
    assert "on rows 32 to 39, the function failed" in caplog.messages
    assert any(message.startswith("checked rows") for message in caplog.messages)


def test_the_first_chunks_correct_the_forecast_of_time_by_the_size_of_the_rows_to_come(monkeypatch):
    monkeypatch.setattr(pace.time, "monotonic", lambda: 100.0)
    schedule = SimpleNamespace(estimates=Estimates(density={0: (0.5, 1.5)}, size_share=1.0))
    call = SimpleNamespace(splits=[SimpleNamespace(shards=[range(1000)])])
    profile = SimpleNamespace(start_seconds=0.5, warm_up_seconds=1.5)
    watch = pace.Eta(SimpleNamespace(schedule=schedule, call=call, profile=profile), lambda _: [])
    for start, seconds in zip(range(0, 400, 100), (3.0, 1.0, 1.0, 1.0)):
        assert watch.ends_at is None
        watch.note(Task(0, start, start + 100, 10), "worker", seconds, 1)
    assert watch.ends_at == pytest.approx(100 + 2 + 5 * 1 + 5 * 3)
