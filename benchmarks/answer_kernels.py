"""Play a case with memguard or with plain datasets. A fork stands in for each kernel."""

import copy
import gc
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import pyarrow as pa
import tqdm

import memguard
from benchmarks.answer_places import KEYS, TOOLBOX

_PATIENCE = 120  # seconds for one kernel, which needs about one
_TASK_ROWS = 200
_MOST_WORKERS = 3
_PROFILING_SECONDS = 0.05
_POLL_SECONDS = 0.1  # memory is not at issue here, and reading it is dear


@dataclass
class Seen:
    """What one call left for the user to see."""

    rows: dict | None = None
    features: list | None = None
    objects: object = None
    error: str = ""  # its type's name
    message: str = ""
    is_memguard_error: bool = False
    said: list = field(default_factory=list)  # changes and warnings
    notes: list = field(default_factory=list)
    workers: int = 0
    skipped: tuple = ()
    resumed_rows: int = 0


def as_a_long_job():
    """The patches under which a small job has several workers, many tasks, and probes that miss most rows."""
    from memguard.planning import planner
    from memguard.records import effort
    from memguard.running.opening import Opening
    from memguard.running.pace import Pace
    from memguard.sandbox import pool

    def task_rows(self, window, remaining, divisible):
        return _TASK_ROWS // window * window or (_TASK_ROWS if divisible else window)

    return [
        (Opening, "run_alone", Opening.give_up),
        (Pace, "task_rows", task_rows),
        (planner.Planner, "_worthwhile_workers", lambda self, window: _MOST_WORKERS),
        (effort, "_SHORTEST_BUDGET", _PROFILING_SECONDS),
        (pool, "_PROBE_POLL_SECONDS", _POLL_SECONDS),
        (pool, "_GUARDED_POLL_SECONDS", _POLL_SECONDS),
    ]


def guarded(case, data, function, arguments, number):
    for patch in as_a_long_job() if case.is_long else ():
        setattr(*patch)
    on_error = "skip" if case.bad_rows else "raise"
    return getattr(memguard, case.kind)(data, function, engine=case.engine, on_error=on_error, **arguments)


@dataclass(frozen=True)
class Plain:
    """The oracle. It is serial where the function keeps state, and never sees the rows that fail."""

    cached: bool = False
    makes_stopped_call: bool = True
    also_left_out: tuple = ((), ())  # for each call

    def __call__(self, case, data, function, arguments, number):
        is_stopped = case.stop and number == 0
        if is_stopped and not (self.makes_stopped_call and case.keeps_state):
            raise {"LookupError": LookupError, "KeyboardInterrupt": KeyboardInterrupt}[case.stop]
        if case.keeps_state or not case.place.pickles:
            arguments = {**arguments, "num_proc": None}
        bad = {*(() if Path("mended").exists() else case.bad_rows), *self.also_left_out[number]}
        if bad and arguments.get("batched"):
            function = _without(bad, function, case.kind)
        elif bad:
            data = data.select([n for n in range(case.rows) if n not in bad])
        # Where rows were skipped, plain datasets would have failed, and so have cached nothing.
        return getattr(data, case.kind)(function, load_from_cache_file=self.cached and not bad, **arguments)


def _without(bad, function, kind):
    """Leaves the rows out of their batches, so that the other batches stay as they are."""

    def on_good_rows(batch):
        good = {name: [v for n, v in zip(batch["n"], batch[name]) if n not in bad] for name in ("n", "key")}
        if kind == "map":
            return {**good, **function(good)}
        answers = dict(zip(good["n"], function(good)))
        return [answers.get(n, False) for n in batch["n"]]

    return on_good_rows


def _dataset(case, edited):
    keys = [(n * (41 if edited else 37) + n // 500 * (n % 2)) % KEYS for n in range(case.rows)]
    fingerprint = "other" if edited and case.edit == "data" else "first"
    data = datasets.Dataset(pa.table({"n": range(case.rows), "key": keys}), fingerprint=fingerprint)
    if not case.on_disk:
        return data
    if edited:
        shutil.rmtree("data")
    if not Path("data").exists():
        data.save_to_disk("data")
    return datasets.load_from_disk("data")


def _run_cell(source, name, notebook):
    Path(name).write_text(source)
    exec(compile(source, os.path.abspath(name), "exec"), notebook)


def _call(case, caller, number, notebook):
    arguments, edit = dict(case.arguments), case.edit if number else None
    if number:
        Path("go").touch()
        _run_cell(case.edit_source, "edit.py", notebook)
    if edit == "failing rows mended":
        Path("mended").touch()
    if edit == "batch_size":
        arguments["batch_size"] = 150
    data, seen = _dataset(case, edited=bool(edit) and edit.startswith("data")), Seen()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = caller(case, data, notebook["f"], arguments, number)
            seen.rows, seen.features = result[:], list(result.features.items())
        except (Exception, KeyboardInterrupt) as error:
            seen.error, seen.message = type(error).__name__, str(error)
            seen.is_memguard_error = isinstance(error, memguard.MemGuardError)
    seen.said = [str(each.message) for each in caught if str(each.message).startswith("memguard")]
    if caller is guarded and (run := memguard.last_run()):
        seen.said += run.report.changes
        seen.notes, seen.workers = run.report.to_dict()["notes"], run.report.plan.num_proc
        seen.skipped, seen.resumed_rows = tuple(each.row for each in run.skipped), run.resumed_rows
    objects = notebook["look"]()
    seen.objects = sorted(objects) if case.interleaves else copy.deepcopy(objects)
    return seen


def _kernel(case, caller, numbers, folder):
    gc.freeze()  # a collection would copy every page of the fork
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    os.environ["MEMGUARD_CACHE_DIR"] = str(folder / "store")
    sys.stdout = sys.stderr = open("printed.txt", "w")  # noqa: SIM115
    # tqdm's own lock is shared by all forks, so one that is killed holding it would stop the rest.
    tqdm.std.tqdm.set_lock(threading.RLock())
    # Picklers treat __main__ apart, and that is where a notebook's names are.
    notebook = vars(sys.modules["__main__"])
    notebook.clear()
    notebook.update(__name__="__main__", __spec__=None)
    _run_cell(case.source, "cell.py", notebook)
    seen = [_call(case, caller, number, notebook) for number in numbers]
    Path("seen.pickle").write_bytes(pickle.dumps(seen))


def play(case, caller, folder):
    """What each of the case's calls left, in a world built afresh in `folder`."""
    folder.mkdir()
    (folder / "toolbox.py").write_text(TOOLBOX)
    seen = []
    for numbers in [[0], [1]] if case.restarts else [range(case.calls)]:
        kernel = multiprocessing.get_context("fork").Process(
            target=_kernel, args=(case, caller, numbers, folder)
        )
        kernel.start()
        kernel.join(_PATIENCE)
        kernel.kill()
        kernel.join()
        if kernel.exitcode == 0:
            seen += pickle.loads((folder / "seen.pickle").read_bytes())
        else:
            last_words = (folder / "printed.txt").read_text()[-300:]
            seen += [Seen(error=f"exit code {kernel.exitcode}", message=last_words) for _ in numbers]
    shutil.rmtree(folder)
    return seen


def warm_up():
    """Each fork would otherwise import all this again."""
    for owner, name, _ in as_a_long_job():
        getattr(owner, name)  # one that was renamed must not go unnoticed
    data = datasets.Dataset.from_dict({"n": [1, 2]})
    data.map(lambda row: {"value": 1}).filter(lambda row: True)[:]
    memguard.profile(data, lambda row: {"value": 1})
