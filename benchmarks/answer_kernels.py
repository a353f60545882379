"""Play a case with memguard or with plain datasets. A fork stands in for each kernel."""

import copy
import gc
import importlib
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import threading
import uuid
import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import pyarrow as pa
import tqdm

import memguard
from benchmarks.answer_places import KEYS, TOOLBOX, WRITTEN

_PATIENCE = 60  # seconds for one kernel, which needs about one
_TASKS = 7
_MOST_WORKERS = 3
_PROFILING_SECONDS = 0.05
_POLL_SECONDS = 0.1  # memory is not at issue here, and reading it is dear


@dataclass
class Seen:
    """What one call left for the user to see."""

    rows: dict | None = None
    features: list | None = None
    objects: object = None
    files: dict = field(default_factory=dict)
    heard: list = field(default_factory=list)  # what the function printed and warned
    error: str = ""  # its type's name
    message: str = ""
    is_memguard_error: bool = False
    said: list = field(default_factory=list)  # changes and warnings
    notes: list = field(default_factory=list)
    workers: int = 0
    skipped: tuple = ()
    resumed_rows: int = 0


def as_a_long_job(rows):
    """The patches under which a small job has several workers, many tasks, and probes that miss most rows."""
    from memguard.core.process import pool, pool_limit
    from memguard.mapping.plan import planner
    from memguard.mapping.profile import session
    from memguard.mapping.run.first_rows import FirstRows
    from memguard.mapping.run.pace import Pace

    def task_rows(self, batch_size, remaining, divisible):
        return rows // _TASKS // batch_size * batch_size or (rows // _TASKS if divisible else batch_size)

    return [
        (FirstRows, "run", lambda self: None),
        (Pace, "task_rows", task_rows),
        (planner.Planner, "_worthwhile_workers", lambda self, batch_size: _MOST_WORKERS),
        (session, "_SHORTEST_BUDGET", _PROFILING_SECONDS),
        (pool, "_PROBE_POLL_SECONDS", _POLL_SECONDS),
        (pool_limit, "_MONITORED_POLL_SECONDS", _POLL_SECONDS),
    ]


def guarded(case, data, function, arguments, number):
    for patch in as_a_long_job(case.rows) if case.is_long else ():
        setattr(*patch)
    on_error = "skip" if case.bad_rows else "raise"
    return getattr(memguard, case.kind)(data, function, engine=case.engine, on_error=on_error, **arguments)


@dataclass(frozen=True)
class Plain:
    """The oracle: the very same call in plain datasets. Only `on_error` has to be made up for."""

    cached: bool = True
    is_serial: bool = False
    also_left_out: tuple = ((), ())  # for each call

    def __call__(self, case, data, function, arguments, number):
        if self.is_serial:
            arguments = {**arguments, "num_proc": None}
        bad = {*(() if Path("mended").exists() else case.bad_rows), *self.also_left_out[number]}
        if bad:
            function = _without(bad, function, case.kind, arguments.get("batched"))
        if (
            bad or not self.cached
        ):  # where rows were skipped, plain datasets would have failed, and cached nothing
            arguments = {**arguments, "new_fingerprint": uuid.uuid4().hex}
        result = getattr(data, case.kind)(function, **arguments)
        return result.select([at for at, n in enumerate(result["n"]) if n not in bad]) if bad else result


def _without(bad, function, kind, batched):
    """Keeps the rows from the function, while the shards and the other batches stay as they are."""

    def on_a_good_row(row):
        if row["n"] in bad:
            return {"value": -1} if kind == "map" else False
        return function(row)

    def on_good_rows(batch):
        good = {name: [v for n, v in zip(batch["n"], batch[name]) if n not in bad] for name in ("n", "key")}
        if kind == "map":
            return {**good, **function(good)}
        answers = dict(zip(good["n"], function(good)))
        return [answers.get(n, False) for n in batch["n"]]

    return on_good_rows if batched else on_a_good_row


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


def _hear(text):
    print(text)


def _in_order(lines, case):
    return sorted(lines) if case.interleaves else lines


def _content(path, case):
    if path.is_dir():
        return "a folder"
    return (
        _in_order(path.read_text().split(), case) if path.suffix == ".txt" else zlib.crc32(path.read_bytes())
    )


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
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        # To a file, since a process of num_proc has no other way to show one.
        warnings.showwarning = lambda message, *_: (
            seen.said.append if "memguard" in str(message) else _hear
        )(str(message))
        try:
            result = caller(case, data, notebook["f"], arguments, number)
            seen.rows, seen.features = result[:], list(result.features.items())
        except (Exception, KeyboardInterrupt) as error:
            seen.error, seen.message = type(error).__name__, str(error)
            seen.is_memguard_error = isinstance(error, memguard.MemGuardError)
    if caller is guarded and (run := memguard.last_run()):
        seen.said += run.report.changes
        seen.notes, seen.workers = run.report.to_dict()["notes"], run.report.plan.num_proc
        seen.skipped, seen.resumed_rows = tuple(each.row for each in run.skipped), run.resumed_rows
    objects = notebook["look"]()
    is_in_any_order = case.interleaves and WRITTEN in case.source
    seen.objects = sorted(objects) if is_in_any_order else copy.deepcopy(objects)
    seen.files = {str(path): _content(path, case) for path in Path("world").rglob("*")}
    seen.heard = _in_order(re.findall(r"row \d+", Path("heard.txt").read_text()), case)
    return seen


def _kernel(case, caller, numbers, folder):
    gc.disable()  # a collection would copy every page of the fork, and gc.freeze() would prevent tuning
    os.setpgid(0, 0)
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    os.environ["MEMGUARD_CACHE_DIR"] = str(folder / "store")
    # The local name keeps them open where the manager of `num_proc` puts the first streams back.
    streams = open("heard.txt", "a", 1), open("printed.txt", "w", 1)  # noqa: SIM115
    sys.stdout, sys.stderr = streams
    os.makedirs("world", exist_ok=True)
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
        with suppress(ProcessLookupError):
            os.killpg(kernel.pid, signal.SIGKILL)  # with any process that plain datasets has left hanging
        kernel.join()
        if kernel.exitcode == 0:
            seen += pickle.loads((folder / "seen.pickle").read_bytes())
        else:
            last_words = (folder / "printed.txt").read_text()[-300:]
            seen += [Seen(error=f"exit code {kernel.exitcode}", message=last_words) for _ in numbers]
    shutil.rmtree(folder)
    return seen


def warm_up(libraries=()):
    """Each fork would otherwise import all this again."""
    for name in libraries:
        importlib.import_module(name)
    for owner, name, _ in as_a_long_job(1):
        getattr(owner, name)  # one that was renamed must not go unnoticed
    data = datasets.Dataset.from_dict({"n": [1, 2]})
    data.map(lambda row: {"value": 1}).filter(lambda row: True)[:]
    memguard.profile(data, lambda row: {"value": 1})
