"""Trace in a fork that is thrown away. The trace crosses in a file, so that one which is cut short is not lost."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from memguard.core.libraries import is_library_file
from memguard.core.process.reasons import NotPure
from memguard.forecast.hollow.cards import Card
from memguard.forecast.hollow.trace import Stop, Trace, Untraceable

_LONGEST_MESSAGE = 300


def read_trace(path: Path) -> Trace | None:
    with suppress(Exception):  # its process may have been killed before it wrote, or as it did
        return pickle.loads(path.read_bytes())
    return None


def trace_in_a_fork(work: Callable[[Any], None], card: Card | None, moves_models: bool, path: Path) -> None:
    """`work` is given the Recorder. Afterwards the trace is in `path`."""
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            gc.freeze()
            gc.enable()
            _trace(work, card, moves_models, path)
            sys.stdout.flush()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        ending = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        if code == -signal.SIGSEGV:
            ending += ", as a write to shared memory or a mapped file does here. Leave any such write out"
        path.write_bytes(pickle.dumps(Trace(stop=Stop(f"ended its process with {ending}"))))


def _trace(work: Callable[[Any], None], card: Card | None, moves_models: bool, path: Path) -> None:
    from memguard.forecast.hollow.recorder import Recorder

    trace, file = Trace(), os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    recorder = None

    def save(stop: Stop | None) -> None:
        trace.stop = stop
        os.pwrite(file, pickle.dumps(trace), 0)

    try:
        recorder = started = Recorder(trace, card, moves_models=moves_models)
        recorder.after_work = lambda: None if started.unfinished else save(Stop("", spoils=False))
        recorder.start()
        work(recorder)
        recorder.note_real_ram()
    except BaseException as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        lines = [line for frame, line in frames if recorder and frame.f_code.co_filename == recorder.file]
        own = sum(not is_library_file(frame.f_code.co_filename) for frame, _ in frames)
        is_amid_work = recorder is None or recorder.unfinished > 0
        spoils = is_amid_work or (isinstance(error, Untraceable) and error.spoils)
        traceback.print_exc()
        reason = _reason(error, frames[-1][0].f_code.co_filename)
        is_the_codes = not isinstance(error, NotPure | Untraceable)
        if is_the_codes and recorder is not None and recorder.activity.has_cut_a_loop:
            reason += ". That may be only because the trace cut an earlier loop short"
        save(Stop(reason, lines[0] if lines else 0, spoils, is_nested=own > 1))
    else:
        save(None)


def _reason(error: BaseException, file: str) -> str:
    if isinstance(error, NotPure):
        return str(error.reason)
    if isinstance(error, Untraceable):
        return str(error)
    text = " ".join(str(error).split())[:_LONGEST_MESSAGE].rstrip(".")
    place = f" in {Path(file).name}" if is_library_file(file) else ""
    return f"raised {type(error).__name__}{place}: {text}".rstrip(": ")
