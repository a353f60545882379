"""A child's own life: cut its ties to the kernel, then answer requests until it is killed."""

from __future__ import annotations

import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import psutil
import tqdm

from memguard.machine import memory
from memguard.patching import guarded_call
from memguard.sandbox import descriptors, native
from memguard.sandbox.causes import from_exception
from memguard.sandbox.cursor import open_cursor

# Libraries reserve several times what they use, so only a request far past the host's RAM is refused.
_TIMES_THE_HOST, _SMALLEST_ABSURD_REQUEST = 4, 64 * 2**30


@dataclass(frozen=True)
class Setup:
    threads: int
    guarded: bool  # whether the function is kept from reaching outside
    parallel_tokenizers: bool = False
    fresh: bool = False  # a fresh interpreter, even where a fork is the rule
    devices: tuple[str, ...] = ()  # each child sees one of these, and no other


def serve(connection: Any, server: Any, setup: Setup, folder: Path, is_new_interpreter: bool = False) -> None:
    """Answer each request with `server`. The parent decides when this process ends."""
    _redirect_output(folder / "output")
    if setup.devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = setup.devices[0]
    _limit_absurd_requests()
    _quieten_progress_bars()
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the OS should pick us, not the kernel
    if not setup.parallel_tokenizers or "TOKENIZERS_PARALLELISM" in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # forced on, it hangs after a fork
    native.set_threads(setup.threads)
    native.end_openblas_threads()
    descriptors.in_child, begun = True, False
    with guarded_call():
        while True:
            request = connection.recv()
            try:
                if not begun:
                    server.begin(open_cursor(folder / "cursor"))
                    begun = True
                    if is_new_interpreter:  # or each probe would walk all its libraries
                        gc.collect()
                        gc.freeze()
                reply = pickle.dumps(request.answer(server))
            except BaseException as error:
                reply = pickle.dumps(from_exception(error))
            sys.stdout.flush()
            connection.send_bytes(reply)


def detach_fork(parent: int, keep: int, setup: Setup) -> None:
    """The first steps after a fork."""
    gc.freeze()  # a collection would touch, and so copy, every object of the kernel's
    os.setsid()  # Interrupt goes to the kernel's group; the kernel decides what becomes of us
    native.die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    descriptors.detach(keep, setup.guarded)


def _redirect_output(path: Path) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_APPEND)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    stream = os.fdopen(fd, "w", buffering=1, encoding="utf-8", errors="replace")
    # Log handlers still hold the kernel's streams, whose locks another thread may have held at the fork.
    for inherited in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            vars(inherited).update(write=stream.write, flush=stream.flush)
    sys.stdout = sys.stderr = stream
    faulthandler.disable()


def _limit_absurd_requests() -> None:
    """Only a backstop: RLIMIT_DATA counts untouched pages and misses Arrow's, so the watchdog rules."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        reserved = memory.proc_fields(os.getpid(), "status").get(b"VmData", 0)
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
