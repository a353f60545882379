"""Files to and from an fsspec filesystem. Each transfer is watched, retried, and in the end reported."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractBufferedFile

from memguard.core.errors import MemGuardError, StorageFailed
from memguard.core.log import log
from memguard.core.url import Url

STALL_SECONDS = 60.0  # in which not one block has moved
RETRY_SECONDS = 60.0  # once the run has begun: long enough for a server's restart
_FEWEST_TRIES = 2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_BLOCK_BYTES, _MOST_BLOCKS = 5 * 2**20, 9000  # S3 takes 10,000 blocks of 5 MiB or more
_LOOK_SECONDS, _IDLE_SECONDS = 0.1, 3.0

Value = TypeVar("Value")
Beat = Callable[[], None]  # tells of progress, and raises once the transfer has been given up


class _GivenUp(Exception):
    pass


class _Carriers:
    """Threads that are used again, the latest first: malloc keeps a few blocks for each one that has carried any."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Callable[[], None]]] = []
        self._lock = threading.Lock()

    def start(self, work: Callable[[], None]) -> None:
        with self._lock:
            if not self._idle:
                self._idle.append(SimpleQueue())
                threading.Thread(
                    target=self._carry, args=self._idle[:1], name="memguard-transfer", daemon=True
                ).start()
            self._idle.pop().put(work)

    def _carry(self, inbox: SimpleQueue[Callable[[], None]]) -> None:
        while True:
            try:
                work = inbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if inbox in self._idle:
                        return self._idle.remove(inbox)
                continue
            work()
            with self._lock:
                self._idle.append(inbox)


class Transfers:
    """Its paths are relative to the URL."""

    def __init__(self, url: Url) -> None:
        self.url = url
        self.news: deque[str] = deque()
        self.stopped = threading.Event()
        self._carriers = _Carriers()
        self.is_patient = False  # a wrong address or key should be reported at once
        try:
            self._fs, root = fsspec.core.url_to_fs(url.text, **url.storage_options)
        except Exception as error:
            raise MemGuardError(
                f"output is {str(url)!r}, which cannot be opened: {self._why(error)}"
            ) from None
        self._root: str = root.rstrip("/")

    def listing(self) -> dict[str, int]:
        """Each file's size. The URL's own file, if it names one, is the empty path."""

        def find(_: Beat) -> dict[str, Any]:
            self._fs.invalidate_cache()
            return self._fs.find(self._root, detail=True)

        root = self._root.lstrip("/")
        return {
            name.lstrip("/").removeprefix(root).lstrip("/"): info["size"]
            for name, info in self._retried("list", find).items()
            if info["type"] == "file" and not name.endswith("/")  # a console's stand-in for a folder
        }

    def read(self, name: str) -> bytes:
        return self._retried("read", lambda _: self._fs.cat_file(self._path(name)))

    def write(self, name: str, content: bytes) -> None:
        self._retried("write to", lambda _: self._fs.pipe_file(self._new_path(name), content))

    def delete(self, name: str) -> None:
        def remove(_: Beat) -> None:
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._path(name))

        self._retried("delete from", remove)

    def download(self, name: str, file: Path) -> None:
        def copy(beat: Beat) -> Path:
            draft = file.with_name(f"{file.name}.{threading.get_ident()}.draft")
            with (
                self._fs.open(self._path(name), "rb", block_size=_BLOCK_BYTES) as source,
                draft.open("wb") as sink,
            ):
                _copy(source, sink, _BLOCK_BYTES, beat)
            return draft

        self._retried("read", copy).replace(file)

    def upload(self, file: Path, name: str) -> int | None:
        """Returns its size, or None if the run has dropped it meanwhile."""

        def copy(beat: Beat) -> int | None:
            try:
                source = file.open("rb")
            except FileNotFoundError:
                return None
            with source:
                size = os.fstat(source.fileno()).st_size
                block = max(_BLOCK_BYTES, size // _MOST_BLOCKS)
                sink = self._fs.open(self._new_path(name), "wb", block_size=block)
                try:
                    _copy(source, sink, block, beat)
                except BaseException:
                    _abandon(sink)
                    raise
                sink.close()
            self._fs.invalidate_cache(self._path(name))
            if (arrived := self._fs.size(self._path(name))) != size:
                raise OSError(f"{arrived:,} of {size:,} bytes arrived")
            return size

        return self._retried("write to", copy)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _new_path(self, name: str) -> str:
        if not isinstance(self._fs, AsyncFileSystem):  # those have no folders, and would make a bucket
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    def _retried(self, verb: str, transfer: Callable[[Beat], Value]) -> Value:
        first_failed, tries = None, 0
        while True:
            try:
                return self._watched(transfer)
            except Exception as error:
                text = f"Could not {verb} {self.url}: {self._why(error)}"
            log.debug("%s", text)
            first_failed, tries = first_failed or time.monotonic(), tries + 1
            has_time = self.is_patient and time.monotonic() - first_failed < RETRY_SECONDS
            pause = min(_FIRST_PAUSE * 2**tries, _LONGEST_PAUSE)
            if (tries >= _FEWEST_TRIES and not has_time) or self.stopped.wait(pause):
                raise StorageFailed(text)  # outside the handler, since the cause may quote a key
            if tries == 1 and self.is_patient:
                self.news.append(f"Could not {verb} {self.url}. Trying again.")

    def _watched(self, transfer: Callable[[Beat], Value]) -> Value:
        """On a thread of its own, since a call that hangs can only be left behind."""
        result: Future[Value] = Future()
        moved, given_up = [time.monotonic()], threading.Event()

        def beat() -> None:
            if given_up.is_set():
                raise _GivenUp
            moved[0] = time.monotonic()

        def work() -> None:
            try:
                result.set_result(transfer(beat))
            except BaseException as error:
                result.set_exception(error)

        self._carriers.start(work)
        try:
            while not wait([result], _LOOK_SECONDS).done:
                if self.stopped.is_set() or time.monotonic() - moved[0] > STALL_SECONDS:
                    raise TimeoutError(f"nothing moved for {time.monotonic() - moved[0]:.0f} s")
            return result.result()
        finally:
            given_up.set()

    def _why(self, error: Exception) -> str:
        return self.url.without_secrets(f"{type(error).__name__}: {error}".rstrip(".: ") + ".")


def _copy(source: Any, sink: Any, block: int, beat: Beat) -> None:
    while data := source.read(block):
        beat()
        sink.write(data)
    beat()


def _abandon(sink: Any) -> None:
    """Closing it would store the blocks so far as a whole object."""
    with suppress(Exception):
        sink.discard() if isinstance(sink, AbstractBufferedFile) else sink.close()
    if isinstance(sink, AbstractBufferedFile):
        sink.closed = True
