"""A child cuts its ties to the kernel, and then answers requests until it is killed."""

from __future__ import annotations

import enum
import faulthandler
import gc
import os
import pickle
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import psutil
import tqdm

from memguard.core.machine import memory
from memguard.core.monitor import proc
from memguard.core.patching import guarded_call
from memguard.core.process import imports, native, seal, transcript
from memguard.core.process.cursor import PEAKS, open_cursor
from memguard.core.process.failure import from_exception
from memguard.core.process.reasons import NotPure, Reason, Why

# Libraries reserve several times what they use, so only a request far past the host's RAM is refused.
_TIMES_THE_HOST, _SMALLEST_ABSURD_REQUEST = 4, 64 * 2**30

_kernels_streams: list[object] = []


class SharedImports(enum.Enum):
    """These are the slow imports that the kernel takes over from a sealed fork, so that no other fork repeats them."""

    NONE = enum.auto()
    PARTS = enum.auto()  # of libraries that the kernel has loaded
    ALL = enum.auto()  # where the call as written would load them in the kernel too


@dataclass(frozen=True)
class Setup:
    threads: int
    sealed: bool  # whether its effects on the world are held back, by the OS where that is possible
    folders: tuple[Path, ...] = ()  # in which a sealed child may write
    may_import: bool = False  # whether the kernel may do an import for it, which the seal holds back
    shared_imports: SharedImports = SharedImports.NONE
    only_libraries: bool = False  # whether such an import must not be of the user's own modules
    parallel_tokenizers: bool = False
    fresh: bool = False  # a fresh interpreter, even where a fork is the rule
    like_datasets: bool = False  # it is started, and left alone, as one of `num_proc` would be
    has_listener: bool = False  # set by the pool: it loads the seal, and hands over the listener


def serve(connection: Any, server: Any, setup: Setup, folder: Path, is_new_interpreter: bool = False) -> None:
    """Cut this process's ties to the kernel, and then answer each request with `server` until it is killed."""
    _redirect_output(folder / "output")
    _limit_absurd_requests()
    _quieten_progress_bars()
    _be_the_first_to_die()
    if not setup.parallel_tokenizers or "TOKENIZERS_PARALLELISM" in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # forced on, it hangs after a fork
    native.set_threads(setup.threads)
    native.end_openblas_threads()
    seal.in_child = True
    if sys.platform == "linux" and not seal.is_on:  # a sealed child's own children inherit all this
        try:
            _close_off(connection.fileno(), setup, folder)
        except OSError as error:
            os.write(connection.fileno(), seal.UNSEALED)
            server = Unusable(Reason(Why.NOT_SEALED, str(error)))
    _answer_requests(connection, server, folder, freezes=is_new_interpreter)


def _close_off(connection: int, setup: Setup, folder: Path) -> None:
    if not setup.sealed:
        seal.detach_sockets(connection)
        return
    inherited = seal.detach_all(connection)
    seal.protect_shared_memory()
    transcript.cut_off_log_handlers()
    if setup.has_listener:
        (temporary := folder / "tmp").mkdir()
        os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
        imports.note_each(folder, temporary)
        seal.seal_this_process(connection, inherited)


def serve_like_datasets(connection: Any, server: Any, folder: Path) -> None:
    """Answer requests in a plain process.

    As in a process of `num_proc`, it keeps the kernel's files, streams and threads, and ends when it is told to.
    """
    native.die_with_parent()
    _be_the_first_to_die()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _quieten_progress_bars()
    with suppress(KeyboardInterrupt, EOFError):
        _answer_requests(connection, server, folder, freezes=False)
    vars(server).clear()  # what the function has opened may write as it is freed


def _answer_requests(connection: Any, server: Any, folder: Path, *, freezes: bool) -> None:
    begun = False
    with guarded_call():
        while (request := pickle.loads(connection.recv_bytes())) is not None:
            try:
                if not begun:
                    cursor = open_cursor(folder / "cursor")
                    memory.polled_peaks = cursor[PEAKS]
                    server.begin(cursor)
                    begun = True
                    if freezes:  # or each probe would walk all the libraries of a new interpreter
                        gc.collect()
                        gc.freeze()
                reply = pickle.dumps(request.answer(server))
            except BaseException as error:
                reply = pickle.dumps(from_exception(error))
            sys.stdout.flush()
            connection.send_bytes(reply)


@dataclass(frozen=True)
class Unusable:
    """This stands in for a server that cannot run in this process, and says why."""

    reason: Reason

    def begin(self, cursor: memoryview) -> None:
        raise NotPure(self.reason)


def detach_fork(parent: int) -> None:
    """Cut a fork's ties to the kernel, before it does anything else."""
    gc.freeze()  # a collection would touch, and so copy, every object of the kernel's
    os.setsid()  # Interrupt goes to the kernel's group; the kernel decides what becomes of us
    native.die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)


def _be_the_first_to_die() -> None:
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _redirect_output(path: Path) -> None:
    file = os.open(path, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.close(file)
    for number, name in enumerate(("stdout", "stderr"), 1):
        # Log handlers still hold the kernel's streams, whose locks another thread may have held at the fork.
        with suppress(AttributeError, TypeError):
            vars(getattr(sys, name)).update(write=partial(_write, name), flush=lambda: None)
        _kernels_streams.append(getattr(sys, name))  # freeing a file would write out its buffer a second time
        setattr(sys, name, open(number, "w", 1, "utf-8", "replace", closefd=False))  # noqa: SIM115
    faulthandler.disable()


def _write(name: str, text: str) -> int:
    return int(getattr(sys, name).write(text))


def _limit_absurd_requests() -> None:
    """Make the OS refuse a request far beyond the machine.

    This is only a backstop: RLIMIT_DATA counts untouched pages and misses Arrow's, so the meter holds the limit.
    """
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        reserved = proc.sizes(os.getpid()).get(b"VmData", 0)
        wanted = reserved + max(_TIMES_THE_HOST * psutil.virtual_memory().total, _SMALLEST_ABSURD_REQUEST)
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))


def _quieten_progress_bars() -> None:
    datasets.disable_progress_bars()
    # tqdm's lock is shared across forks: a child killed while holding it would freeze the kernel's bars.
    lock = threading.RLock()
    kinds: list[Any] = [tqdm.std.tqdm]
    for kind in kinds:
        kind.set_lock(lock)
        kind.monitor_interval = 0
        kinds += kind.__subclasses__()
