"""Start one child process, talk to it and end it, all from the kernel's side."""

from __future__ import annotations

import codecs
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import multiprocess
import psutil
from datasets import __version__ as datasets_version

from memguard.core.errors import MemGuardError
from memguard.core.machine import memory
from memguard.core.monitor import proc
from memguard.core.process import cursor, native, seal, serve
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.seal_listener import SealListener
from memguard.core.process.workers import Request

_MOST_OUTPUT_AT_ONCE = 64 * 1024
_HASH_SEED = str(os.getpid())  # one for all fresh interpreters, so that their sets share an order
# These say how soon a child's next held call is expected, and for how long a burst of them is followed.
_NEXT_CALL_SECONDS, _BURST_SECONDS = 0.0005, 0.004
_LAST_WORDS = 2000  # characters, enough for what a dying library prints

SERVER_FILE = "server"


def start_method() -> str:
    """Choose between a fork and a new interpreter.

    A fork starts in 0.07 s and 8 MB, against 6 s and 390 MB for an interpreter that loads torch.

    It has none of the kernel's threads, so polars, JAX or a held lock can hang it. The function then runs as written.
    """
    possible = ("fork", "spawn") if sys.platform == "linux" else ("spawn",)
    method = os.environ.get("MEMGUARD_START_METHOD") or possible[0]
    if method not in possible:
        raise MemGuardError(f"MEMGUARD_START_METHOD is {method!r}. Use one of: {', '.join(possible)}.")
    return method


def plain_start_method() -> str:
    """Return how plain `datasets` starts the processes of `num_proc`."""
    return str(multiprocess.get_start_method(allow_none=True) or multiprocess.get_all_start_methods()[0])


def starts_processes(num_proc: int | None) -> bool:
    """Tell whether plain datasets would start processes. From datasets 4.1, even num_proc=1 starts a process."""
    fewest = 1 if tuple(map(int, datasets_version.split(".")[:2])) >= (4, 1) else 2
    return (num_proc or 0) >= fewest


def ship_server(server: Any, folder: Path) -> Reason | None:
    """Write the server once for a pool's fresh interpreters, or return why it cannot be sent."""
    if not (path := folder / SERVER_FILE).exists():
        try:
            with path.open("wb") as file:
                cloudpickle.dump(server, file)
        except Exception as error:
            path.unlink()
            return Reason(Why.NOT_SENT, str(error))
    return None


def _interpreter() -> tuple[str, dict[str, str]]:
    """Return the interpreter to start, and its extra environment.

    In a Windows venv, sys.executable is a launcher, and we would meter that in place of its child.

    multiprocessing starts the real one in the same way: https://bugs.python.org/issue35797
    """
    base = getattr(sys, "_base_executable", sys.executable)
    if sys.platform == "win32" and os.path.normcase(base) != os.path.normcase(sys.executable):
        return base, {"__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, {}


class Child:
    """A child has a pipe, a cursor and a file that takes its output."""

    def __init__(self, folder: Path, setup: serve.Setup) -> None:
        folder.mkdir()
        (folder / "output").touch()
        self.folder, self._setup = folder, setup
        self._output = (folder / "output").open("rb")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._process: subprocess.Popen[bytes] | None = None
        self._reaper: subprocess.Popen[bytes] | None = None
        self.cursor = cursor.open_cursor(folder / "cursor")
        self._plain: Any = None  # the process, if it was started as datasets starts its own
        self.connection, self._far_end = (multiprocess if setup.like_datasets else multiprocessing).Pipe()
        self.awaits_listener = setup.has_listener
        self.listener: SealListener | None = None
        self.started_at = time.monotonic()
        self.request: Request[Any] | None = None
        self.pid = 0
        self.exit_code: int | None = None
        self.ticket: object | None = None  # what it is working on
        self.asked_at = 0.0
        self.inherited = 0
        self.peak = 0  # of `growth`, during the present request
        self.requests = 0
        self.lane = 0  # no other child of its pool has the same
        self.last_words = ""

    def fork(self, server: Any) -> None:
        parent = os.getpid()
        native.pause_openmp()
        self.inherited = memory.inheritable(parent)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # a kernel always has threads
            self.pid = os.fork()
        if self.pid == 0:
            try:
                serve.detach_fork(parent)
                serve.serve(self._far_end, server, self._setup, self.folder)
            except Exception:
                with (self.folder / "output").open("a") as output:
                    traceback.print_exc(file=output)
            finally:
                os._exit(1)
        self._started()

    def start_like_datasets(self, server: Any) -> None:
        native.pause_openmp()
        self.inherited = memory.inheritable(os.getpid()) if plain_start_method() == "fork" else 0
        arguments = (self._far_end, server, self.folder)
        self._plain = multiprocess.Process(target=serve.serve_like_datasets, args=arguments, daemon=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # a kernel always has threads
            self._plain.start()
        self.pid = self._plain.pid
        self._far_end.close()

    def spawn(self) -> None:
        """Start the child as a new interpreter.

        The server is read from the file `server`, beside this child's folder.
        """
        (self.folder / "setup").write_bytes(pickle.dumps(self._setup))
        handle = self._far_end.fileno()
        platform: dict[str, Any] = {"pass_fds": [handle], "start_new_session": True}
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            platform = {
                "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
                "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
            }
        arguments = [str(handle), str(os.getpid()), str(self.folder)]
        program, variables = _interpreter()
        with (self.folder / "output").open("ab") as output:
            self._process = subprocess.Popen(
                [program, "-m", "memguard.core.process.spawned", *arguments],
                env={
                    "PYTHONHASHSEED": _HASH_SEED,
                    **os.environ,
                    **variables,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                },
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **platform,
            )
        self.pid = self._process.pid
        self._started()

    def _started(self) -> None:
        self._far_end.close()
        if sys.platform not in ("win32", "linux"):  # on Linux the monitor does this
            # If the kernel dies, this pipe closes, and the child goes with all that it started.
            self._reaper = subprocess.Popen(
                ["/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"', str(self.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def ask(self, ticket: object, request: Request[Any]) -> None:
        cursor.clear(self.cursor)
        self.ticket, self.asked_at, self.peak = ticket, time.monotonic(), 0
        self.request, self.requests = request, self.requests + 1
        self._send(request)

    def _send(self, request: Request[Any] | None) -> None:
        with suppress(OSError):  # a dead child shows up as a closed connection
            self.connection.send_bytes(pickle.dumps(request))

    def take_listener(self) -> None:
        """Read the child's first message, which has no listener if it could not be sealed."""
        self.awaits_listener = False
        with socket.socket(fileno=os.dup(self.connection.fileno())) as channel, suppress(OSError):
            channel.setblocking(True)  # a default timeout would leave the connection non-blocking
            for descriptor in socket.recv_fds(channel, len(seal.SEALED), 1)[1]:
                os.set_inheritable(descriptor, False)
                self.listener = SealListener(descriptor, self.pid, (self.folder, *self._setup.folders))

    def let_finish(self) -> None:
        """Let an idle plain process end.

        A process of `num_proc` ends by itself, so its files are closed and the programs that it started live on.
        """
        if self._plain is not None and self.ticket is None:
            self._send(None)
            self._plain.join()
            self.exit_code = self._plain.exitcode

    def note_peaks(self) -> None:
        self.peak = max(self.peak, self.growth())
        proc.note_peaks(self.pid, self.cursor[cursor.PEAKS])

    def growth(self) -> int:
        return max(memory.resident(self.pid) - self.inherited, 0)

    def family(self) -> list[int]:
        """Return the child and all that the function has started."""
        try:
            return memory.tree_pids(self.pid)
        except psutil.Error:
            return []

    def has_exited(self) -> bool:
        """Ask the OS whether the child has ended.

        The connection may outlive the child, in a process that the function started.
        """
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True

    def read_output(self) -> str:
        unread = os.fstat(self._output.fileno()).st_size - self._output.tell()
        if unread <= 0:
            return ""
        self._output.seek(max(unread - _MOST_OUTPUT_AT_ONCE, 0), os.SEEK_CUR)
        text = self._decoder.decode(self._output.read(_MOST_OUTPUT_AT_ONCE))
        self.last_words = (self.last_words + text)[-_LAST_WORDS:]
        return text

    def kill(self) -> None:
        """Only send the signals, so that many children can die at once."""
        if not self.pid or self.exit_code is not None:
            return
        for pid in self.family():
            with suppress(psutil.Error):
                psutil.Process(pid).kill()
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        if not self.pid or self.exit_code is not None:
            return
        if self._reaper is not None:
            self._reaper.kill()
            self._reaper.communicate()
        self.exit_code = -1
        with suppress(ChildProcessError):
            if self._plain is not None:
                self._plain.join()
                self.exit_code = self._plain.exitcode
            elif self._process is not None:
                self.exit_code = self._process.wait()
            else:
                self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def close(self) -> None:
        self.connection.close()
        self._output.close()
        # Windows deletes no file that is mapped, and the cursor is still read after this.
        self.cursor = memoryview(bytearray(self.cursor)).cast("q")
        if self.listener is not None:
            self.listener.close()


def wait_for(
    children: list[Child], others: list[Any], seconds: float, on_effect: Callable[[Child, Reason], None]
) -> list[Any]:
    """Return those of the children's connections, and of `others`, that become readable within `seconds`.

    Meanwhile it answers the calls that the seal holds, which come in bursts and keep their child waiting.
    """
    waited = [child.connection for child in children] + others
    until, latest = time.monotonic() + seconds, time.monotonic() + max(seconds, _BURST_SECONDS)
    pause = seconds
    while True:
        listeners = [child.listener for child in children if child.listener is not None]
        ready: list[Any] = multiprocessing.connection.wait(waited + listeners, pause)
        for child in children:
            if child.awaits_listener and child.connection in ready:
                child.take_listener()
                ready.remove(child.connection)
            elif (
                child.listener is not None and child.listener in ready and (reason := child.listener.answer())
            ):
                on_effect(child, reason)
                return []
        now, found = time.monotonic(), [each for each in ready if each in waited]
        if found or not ready or now > latest:
            return found
        pause = max(until - now, _NEXT_CALL_SECONDS)
