"""Copy files to and from an fsspec filesystem. Each transfer is watched, retried, and in the end reported."""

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
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, HfFileSystem

from memguard.core.errors import MemGuardError, StorageFailed
from memguard.core.log import log
from memguard.core.options import Url
from memguard.core.store.own_random import OwnRandom

STALL_SECONDS = 60.0  # in which not one block has moved
RETRY_SECONDS = 60.0  # once the run has begun: long enough for a server's restart
_FEWEST_TRIES = 2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_BLOCK_BYTES, _MOST_BLOCKS = 5 * 2**20, 9000  # S3 takes 10,000 blocks of 5 MiB or more
_HUB_COMMIT_SECONDS = 60.0  # it allows 128 commits an hour, and this leaves half of them to the user
_SLOWEST_RATE = 100_000  # bytes a second, below which a commit counts as stalled
_LOOK_SECONDS, _IDLE_SECONDS = 0.1, 3.0

Value = TypeVar("Value")
Heartbeat = Callable[[], None]  # tells of progress, and raises once the transfer has been given up


class _GivenUp(Exception):
    pass


class _Threads:
    """These daemon threads are reused, the latest first, since malloc keeps a few blocks for each that has worked."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Callable[[], None]]] = []
        self._lock = threading.Lock()

    def start(self, work: Callable[[], None]) -> None:
        with self._lock:
            if not self._idle:
                self._idle.append(SimpleQueue())
                threading.Thread(
                    target=self._serve, args=self._idle[:1], name="memguard-transfer", daemon=True
                ).start()
            self._idle.pop().put(work)

    def _serve(self, inbox: SimpleQueue[Callable[[], None]]) -> None:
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


def transfers_for(url: Url) -> Transfers:
    options = dict(url.storage_options)
    if url.text.startswith(("s3://", "s3a://")):
        # We retry ourselves. botocore binds `random.random` at its import, where `OwnRandom` cannot reach it.
        options["config_kwargs"] = {"retries": {"max_attempts": 0}, **(options.get("config_kwargs") or {})}
    try:
        fs, root = fsspec.core.url_to_fs(url.text, **options)
    except Exception as error:
        raise MemGuardError(f"output is {str(url)!r}, which cannot be opened: {_why(url, error)}") from None
    has_commits = isinstance(fs, HfFileSystem) and not root.startswith("buckets/")
    return (HubTransfers if has_commits else Transfers)(url, fs, root)


class Transfers:
    """This reads and writes files under one URL, by paths that are relative to it."""

    commit_seconds = 0.0  # the time to leave between commits during a run

    def __init__(self, url: Url, fs: Any, root: str) -> None:
        self.url, self._fs, self._root = url, fs, root.rstrip("/")
        self.news: deque[str] = deque()
        self.stopped = threading.Event()
        self._threads, self._random = _Threads(), OwnRandom(fs)
        self.is_patient = False  # a wrong address or key should be reported at once

    def commit(self) -> None:
        """Make the changes so far take effect. On most filesystems, each already has."""

    def listing(self) -> dict[str, int]:
        """Give each file's size. The URL's own file, if it names one, is the empty path."""
        return self._retried("list", lambda _: self._find())

    def _find(self) -> dict[str, int]:
        self._fs.invalidate_cache()
        root = self._root.lstrip("/")
        return {
            name.lstrip("/").removeprefix(root).lstrip("/"): info["size"]
            for name, info in self._fs.find(self._root, detail=True).items()
            if info["type"] == "file" and not name.endswith("/")  # a console's stand-in for a folder
        }

    def read(self, name: str) -> bytes:
        return self._retried("read", lambda _: self._fs.cat_file(self._path(name)))

    def write(self, name: str, content: bytes) -> None:
        self._retried("write to", lambda _: self._fs.pipe_file(self._new_path(name), content))

    def delete(self, name: str) -> None:
        def remove(_: Heartbeat) -> None:
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._path(name))

        self._retried("delete from", remove)

    def download(self, name: str, file: Path) -> None:
        def copy(heartbeat: Heartbeat) -> Path:
            draft = file.with_name(f"{file.name}.{threading.get_ident()}.draft")
            with (
                self._fs.open(self._path(name), "rb", block_size=_BLOCK_BYTES) as source,
                draft.open("wb") as sink,
            ):
                _copy(source, sink, _BLOCK_BYTES, heartbeat)
            return draft

        self._retried("read", copy).replace(file)

    def upload(self, file: Path, name: str) -> int | None:
        """Upload a file, and return its size, or None if the run has dropped it meanwhile."""

        def copy(heartbeat: Heartbeat) -> int | None:
            try:
                source = file.open("rb")
            except FileNotFoundError:
                return None
            with source:
                size = os.fstat(source.fileno()).st_size
                block = max(_BLOCK_BYTES, size // _MOST_BLOCKS)
                sink = self._fs.open(self._new_path(name), "wb", block_size=block)
                try:
                    _copy(source, sink, block, heartbeat)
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

    def _retried(self, verb: str, transfer: Callable[[Heartbeat], Value], silence: float = 0) -> Value:
        first_failed, tries = None, 0
        while True:
            try:
                return self._watched(transfer, STALL_SECONDS + silence)
            except Exception as error:
                text = f"Could not {verb} {self.url}: {_why(self.url, error)}"
            log.debug("%s", text)
            first_failed, tries = first_failed or time.monotonic(), tries + 1
            has_time = self.is_patient and time.monotonic() - first_failed < RETRY_SECONDS
            pause = min(_FIRST_PAUSE * 2**tries, _LONGEST_PAUSE)
            if (tries >= _FEWEST_TRIES and not has_time) or self.stopped.wait(pause):
                raise StorageFailed(text)  # outside the handler, since the cause may quote a key
            if tries == 1 and self.is_patient:
                self.news.append(f"Could not {verb} {self.url}. Trying again.")

    def _watched(self, transfer: Callable[[Heartbeat], Value], timeout: float) -> Value:
        """Run a transfer on a thread of its own, since a call that hangs can only be left behind."""
        result: Future[Value] = Future()
        moved, given_up = [time.monotonic()], threading.Event()

        def heartbeat() -> None:
            if given_up.is_set():
                raise _GivenUp
            moved[0] = time.monotonic()

        def work() -> None:
            try:
                with self._random.in_use():
                    value = transfer(heartbeat)
                result.set_result(value)
            except BaseException as error:
                result.set_exception(error)

        self._threads.start(work)
        try:
            while not wait([result], _LOOK_SECONDS).done:
                if self.stopped.is_set() or time.monotonic() - moved[0] > timeout:
                    raise TimeoutError(f"nothing moved for {time.monotonic() - moved[0]:.0f} s")
            return result.result()
        finally:
            given_up.set()


class HubTransfers(Transfers):
    """This copies files to and from the Hub.

    In a repository on the Hub, each file that fsspec writes is a commit. This gathers many changes into one.

    The Hub takes up to 10,000 files in a folder, which is 5,000 chunks of one run.
    """

    def __init__(self, url: Url, fs: Any, root: str) -> None:
        super().__init__(url, fs, root)
        self.commit_seconds = _HUB_COMMIT_SECONDS
        self._changes: dict[str, Path | bytes | None] = {}  # None deletes

    def write(self, name: str, content: bytes) -> None:
        self._changes[name] = content

    def delete(self, name: str) -> None:
        self._changes[name] = None

    def upload(self, file: Path, name: str) -> int | None:
        if (size := size_of(file)) is not None:
            self._changes[name] = file
        return size

    def commit(self) -> None:
        changes, self._changes = self._changes, {}
        if changes:
            size = sum(size_of(file) or 0 for file in changes.values() if isinstance(file, Path))
            # The Hub's client tells of no progress.
            self._retried("write to", lambda _: self._commit(changes), silence=size / _SLOWEST_RATE)

    def _commit(self, changes: dict[str, Path | bytes | None]) -> None:
        place = self._fs.resolve_path(self._root)
        # To delete a missing file would fail the commit, as after a try whose answer was lost.
        there = self._find() if None in changes.values() else {}
        operations: list[CommitOperationAdd | CommitOperationDelete] = []
        for name, content in changes.items():
            path = f"{place.path_in_repo}/{name}".lstrip("/")
            if content is None:
                if name in there:
                    operations.append(CommitOperationDelete(path))
            elif isinstance(content, bytes) or content.exists():  # the run may have dropped a chunk meanwhile
                operations.append(CommitOperationAdd(path, content))
        if operations:
            HfApi(self._fs.endpoint, self._fs.token).create_commit(
                place.repo_id,
                operations,
                commit_message="Save rows with memguard",
                repo_type=place.repo_type,
                revision=place.revision,
            )
        self._fs.invalidate_cache()


def size_of(file: Path) -> int | None:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return None


def _why(url: Url, error: Exception) -> str:
    return url.without_secrets(f"{type(error).__name__}: {error}".rstrip(".: ") + ".")


def _copy(source: Any, sink: Any, block: int, heartbeat: Heartbeat) -> None:
    while data := source.read(block):
        heartbeat()
        sink.write(data)
    heartbeat()


def _abandon(sink: Any) -> None:
    """Drop an unfinished upload. Closing it would store the blocks so far as a whole object."""
    with suppress(Exception):
        sink.discard() if isinstance(sink, AbstractBufferedFile) else sink.close()
    if isinstance(sink, AbstractBufferedFile):
        sink.closed = True
