"""An `output` that outlives the machine. The run works in the store, and its chunks are copied out as they finish."""

from __future__ import annotations

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from memguard.core.errors import StorageFailed
from memguard.core.machine.disk import read_disk
from memguard.core.store.destination import Destination, Folder
from memguard.core.store.layout import CHUNKS, MARKER, Layout, Result, chunk_path
from memguard.core.store.store import Attempt
from memguard.core.store.transfers import Transfers
from memguard.core.units import MB, size_text
from memguard.core.url import Url

MOST_SECONDS_BEHIND = 15.0  # with the work in hand, that keeps what a wiped disk costs under a minute
_PARTING_SECONDS = 10.0  # for the last chunks, when a run stops
_LOOK_SECONDS = 0.5
_MOST_AT_ONCE, _OF_THE_HEADROOM = 3, 1 / 5  # transfers, and the RAM for them
_TRANSFER_RAM = 50 * MB  # s3fs copies each block several times, and forks keep the pages that it rewrites
_COPIED_ROWS = "rows.arrow"
_FILES = r"part-\d+-[0-9a-f]+\.(?:arrow|json)|rows\.arrow|finished|final"
_OUR_CHUNK = rf"{CHUNKS}/v\d+/(?P<key>[0-9a-f]+)/(?P<run>run-\d+-[0-9a-f]+)/(?P<file>{_FILES})"


def destination_for(output: Path | Url | None, names: Sequence[str | None]) -> Destination:
    """Raises if the output cannot be used."""
    layout = Layout(tuple(names))
    if not isinstance(output, Path):
        return Destination() if output is None else Remote(output, layout)
    (folder := Folder(output, layout)).claim()
    return folder if folder.can_be_a_store() else Remote(Url(str(output)), layout)


class Remote(Destination):
    """A chunk's record goes up after its rows, and the index after all chunks, so no stop leaves a false whole."""

    is_output = True
    ram = _TRANSFER_RAM

    def __init__(self, url: Url, layout: Layout) -> None:
        super().__init__()
        self._layout, self._transfers = layout, Transfers(url)
        self._there = self._transfers.listing()
        layout.check(str(url), is_file="" in self._there, is_empty=not self._there, read=self._read)
        if MARKER not in self._there:  # now, so that a missing right shows before any work
            self._transfers.write(MARKER, layout.marker)
        self._transfers.is_patient = True
        self._runs: dict[tuple[str, Path], None] = {}  # each split's home, and its folder in the store
        self._sender = threading.Thread(target=self._keep_sending, name="memguard-sender", daemon=True)
        self._wake = threading.Event()
        self._sent_until = time.monotonic()  # all that was finished by then has arrived
        self._failure: BaseException | None = None
        self._is_published = self._is_last_round = False

    def fit_into(self, headroom: int) -> None:
        at_once = min(max(int(_OF_THE_HEADROOM * headroom / _TRANSFER_RAM), 1), _MOST_AT_ONCE)
        self.ram = at_once * _TRANSFER_RAM

    def _read(self, name: str) -> bytes | None:
        return self._transfers.read(name) if name in self._there else None

    def _chunks(self, home: str) -> list[re.Match[str]]:
        """Only these are ever overwritten or deleted, apart from the index."""
        pattern = re.compile(re.escape(home) + _OUR_CHUNK)
        return [match for name in list(self._there) if (match := pattern.fullmatch(name))]

    def fetch(self, split: str | None, key: str, *, finished_too: bool) -> None:
        of_key = [match for match in self._chunks(self._layout.home(split)) if match["key"] == key]
        run = max((match["run"] for match in of_key), default="")
        names = {match["file"]: match[0] for match in of_key if match["run"] == run}
        if not names or "final" in names or ("finished" in names and not finished_too):
            return
        folder = self.store(split).root / key / run
        folder.mkdir(parents=True, exist_ok=True)
        missing = [
            file
            for file, name in names.items()
            if (file == "finished" or f"{Path(file).stem}.json" in names)
            and _size(folder / file) != self._there[name]
        ]
        needed, free = sum(self._there[names[file]] for file in missing), read_disk(folder).free
        if needed > free:
            raise StorageFailed(
                f"The work so far at {self._transfers.url} needs {size_text(needed)} of disk here; {size_text(free)} "
                f"is free under {self.folder}. Free some with %memguard clean, or set MEMGUARD_CACHE_DIR."
            )
        for ending in (".arrow", ".json", "finished"):
            files = [file for file in missing if file.endswith(ending)]
            self._at_once(self._transfers.download, [(names[file], folder / file) for file in files])

    def _at_once(self, transfer: Callable[..., object], jobs: Sequence[tuple[object, ...]]) -> None:
        with ThreadPoolExecutor(self.ram // _TRANSFER_RAM, "memguard-transfers") as pool:
            try:
                list(pool.map(lambda job: transfer(*job), jobs))
            except BaseException:
                self._transfers.stopped.set()
                raise

    def open(self, split: str | None, key: str, *, resume: bool, reuse_finished: bool) -> Attempt:
        if resume:
            self.fetch(split, key, finished_too=reuse_finished)
        attempt = super().open(split, key, resume=resume, reuse_finished=reuse_finished)
        self._runs[self._layout.home(split), attempt.folder] = None
        if self._sender.ident is None:
            self._sent_until = time.monotonic()
            self._sender.start()
        return attempt

    def _keep_sending(self) -> None:
        try:
            while True:
                is_last, began = self._is_last_round, time.monotonic()
                self._wake.clear()
                for home, folder in list(self._runs):
                    self._send(home, folder)
                self._sent_until = began
                if is_last:
                    return
                self._wake.wait(_LOOK_SECONDS)
        except BaseException as error:
            self._failure = error

    def _send(self, home: str, folder: Path) -> None:
        files = {entry for entry in _entries(folder) if re.fullmatch(_FILES, entry)} - {_COPIED_ROWS}
        there = home + chunk_path(folder / "name").removesuffix("name")
        for name in [name for name in list(self._there) if name.startswith(there) and name.endswith(".json")]:
            if re.fullmatch(_FILES, record := name.removeprefix(there)) and record not in files:
                self._delete(name)  # the run no longer stands by that chunk
        unsent = [file for file in sorted(files) if file.startswith("part-") or file == "final"]
        unsent = [file for file in unsent if self._there.get(there + file) != _size(folder / file)]
        chunks = [list(group) for _, group in itertools.groupby(unsent, lambda file: Path(file).stem)]
        self._at_once(self._upload, [(home, *(folder / file for file in chunk)) for chunk in chunks])

    def _upload(self, home: str, *files: Path) -> None:
        for file in files:
            if (size := self._transfers.upload(file, home + chunk_path(file))) is None:
                return
            self._there[home + chunk_path(file)] = size

    def _delete(self, name: str) -> None:
        self._transfers.delete(name)
        self._there.pop(name, None)

    @property
    def is_behind(self) -> bool:
        return self._failure is not None or time.monotonic() - self._sent_until > MOST_SECONDS_BEHIND

    def catch_up(self) -> None:
        asked = time.monotonic()
        self._wake.set()
        while self._sent_until < asked and self._sender.is_alive():
            self._sender.join(0.02)
        if self._failure is not None:
            raise self._with_advice(self._failure)

    def _with_advice(self, error: BaseException) -> BaseException:
        if not isinstance(error, StorageFailed):
            return error
        return StorageFailed(
            f"{error} The finished rows are kept under {self.folder}, and the same call sends them."
        )

    def news(self) -> list[str]:
        news = self._transfers.news
        return [news.popleft() for _ in range(len(news))]

    def publish(self, results: Sequence[Result]) -> None:
        self._is_last_round = True
        self.catch_up()
        try:
            self._publish(results)
        except StorageFailed as error:
            raise self._with_advice(error) from None
        self._is_published = True

    def _publish(self, results: Sequence[Result]) -> None:
        layout, homes = self._layout, list(map(self._layout.home, self._layout.names))
        self._there = self._transfers.listing()  # hours may have passed
        layout.check(str(self._transfers.url), is_file=False, is_empty=not self._there, read=self._read)
        if MARKER not in self._there:
            self._transfers.write(MARKER, layout.marker)
        needed = {
            home + chunk_path(file): (home, file)
            for home, (_, files) in zip(homes, results)
            for file in files
        }
        # Those rows are copied anew by each call, under the same name.
        unsent = [
            job
            for name, job in needed.items()
            if self._there.get(name) != _size(job[1]) or job[1].name == _COPIED_ROWS
        ]
        index = layout.index(results)
        if unsent or any(self._read(name) != content for name, content in index.items()):
            # An earlier result opens until one of its own files has to go.
            new = [job for job in unsent if job[0] + chunk_path(job[1]) not in self._there]
            self._at_once(self._upload, new)
            if layout.entry in self._there:
                self._delete(layout.entry)
            self._at_once(self._upload, [job for job in unsent if job not in new])
            for name, content in index.items():
                self._transfers.write(name, content)
        kept = {home + chunk_path(folder / file) for home, folder in self._runs for file in _entries(folder)}
        stale = [(match[0],) for home in homes for match in self._chunks(home) if match[0] not in kept]
        self._at_once(self._delete, sorted(stale, reverse=True))

    def close(self) -> None:
        self._is_last_round, self._transfers.is_patient = True, False
        self._wake.set()
        try:
            if self._is_published:
                with suppress(StorageFailed):  # without these, the next call only checks a few rows again
                    for home, folder in self._runs:
                        self._upload(home, folder / "finished")
            elif self._sender.is_alive():
                self._sender.join(_PARTING_SECONDS)
        finally:
            self._transfers.stopped.set()


def _entries(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def _size(file: Path) -> int | None:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return None
