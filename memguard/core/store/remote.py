"""Copy a run's chunks from the store to an `output` that outlives the machine, as they finish.

A thread in the kernel does it, since a filesystem may exist only there. It compares the run's folder with a listing,
so it needs no record of its own, and a rerun sends whatever is missing.
"""

from __future__ import annotations

import itertools
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from memguard.core.errors import StorageFailed
from memguard.core.machine.disk import read_disk
from memguard.core.options import Url
from memguard.core.store.destination import Destination, Folder
from memguard.core.store.layout import CHUNKS, MARKER, OutputLayout, Result, chunk_path
from memguard.core.store.store import Attempt
from memguard.core.store.transfers import size_of, transfers_for
from memguard.core.units import MB, size_text

MOST_SECONDS_BEHIND = 15.0  # with the work in hand, that keeps what a wiped disk costs under a minute
_PARTING_SECONDS = 10.0  # for the last chunks, when a run stops
_LOOK_SECONDS = 0.5
_MOST_AT_ONCE, _OF_THE_HEADROOM = 3, 1 / 5  # transfers, and the RAM for them
_TRANSFER_RAM = 50 * MB  # s3fs copies each block several times, and forks keep the pages that it rewrites
_GOOGLE_DRIVE = "fuse.drive"  # the type of its mount, by which google.colab.drive knows it too
_COPIED_ROWS = "rows.arrow"
_FILES = r"part-\d+-[0-9a-f]+\.(?:arrow|json)|rows\.arrow|finished|final"
_OUR_CHUNK = rf"{CHUNKS}/v\d+/(?P<key>[0-9a-f]+)/(?P<run>run-\d+-[0-9a-f]+)/(?P<file>{_FILES})"


def destination_for(output: Path | Url | None, names: Sequence[str | None]) -> Destination:
    """Choose how to write to `output`, or raise if it cannot be used."""
    layout = OutputLayout(tuple(names))
    if not isinstance(output, Path):
        return Destination() if output is None else Remote(output, layout)
    if read_disk(output).filesystem == _GOOGLE_DRIVE:
        return GoogleDrive(Url(str(output)), layout)
    (folder := Folder(output, layout)).claim()
    return folder if folder.can_be_a_store() else Remote(Url(str(output)), layout)


class Remote(Destination):
    """This copies chunks to an `output` elsewhere.

    A chunk's record goes up after its rows, and the index after all chunks, so no stop leaves a false whole.
    """

    is_output = True
    ram = _TRANSFER_RAM

    def __init__(self, url: Url, layout: OutputLayout) -> None:
        super().__init__()
        self._layout, self._transfers = layout, transfers_for(url)
        self._claim()  # now, so that a missing right shows before any work
        self._transfers.is_patient = True
        self._runs: dict[tuple[str, Path], None] = {}  # each split's home, and its folder in the store
        self._sender = threading.Thread(target=self._keep_sending, name="memguard-sender", daemon=True)
        self._wake = threading.Event()
        self._sent_until = time.monotonic()  # all that was finished by then has arrived
        self._failure: BaseException | None = None
        self._is_published = self._is_last_round = False

    def _claim(self) -> None:
        """List the place, refuse it if it holds files of others, and mark it as ours."""
        there = self._there = self._transfers.listing()
        is_unmarked = not there or self._has_lost_its_marker()
        self._layout.check(
            str(self._transfers.url), is_file="" in there, is_empty=is_unmarked, read=self._read
        )
        if is_unmarked:
            self._transfers.write(MARKER, self._layout.marker)
            self._transfers.commit()

    def _has_lost_its_marker(self) -> bool:
        """Tell whether the place is ours, though it has no marker.

        A mount may upload files in any order, so a machine that is shut down can leave ours without it.
        """
        layout = self._layout
        if self._there.get(MARKER):
            return False
        chunks = {match[0] for name in layout.names for match in self._chunks(layout.home(name))}
        has_a_trace = bool(chunks) or MARKER in self._there
        return has_a_trace and self._there.keys() <= {MARKER, *chunks, *layout.index_names}

    def fit_into(self, headroom: int) -> None:
        at_once = min(max(int(_OF_THE_HEADROOM * headroom / _TRANSFER_RAM), 1), _MOST_AT_ONCE)
        self.ram = at_once * _TRANSFER_RAM

    def _read(self, name: str) -> bytes | None:
        return self._transfers.read(name) if name in self._there else None

    def _chunks(self, home: str) -> list[re.Match[str]]:
        """List our chunks there. Only these are ever overwritten or deleted, apart from the index."""
        pattern = re.compile(re.escape(home) + _OUR_CHUNK)
        return [match for name in list(self._there) if (match := pattern.fullmatch(name))]

    def fetch(self, split: str | None, key: str, *, finished_too: bool) -> None:
        of_key = [match for match in self._chunks(self._layout.home(split)) if match["key"] == key]
        run = max((match["run"] for match in of_key), default="")
        names = {match["file"]: match[0] for match in of_key if match["run"] == run}
        if not names or "final" in names or ("finished" in names and not finished_too):
            return
        folder = self.store(split).root / key / run
        if (self._layout.home(split), folder) in self._runs:
            return  # it is here already, and the sender may be deleting the records that were damaged
        folder.mkdir(parents=True, exist_ok=True)
        missing = [
            file
            for file, name in names.items()
            if (file == "finished" or f"{Path(file).stem}.json" in names)
            and size_of(folder / file) != self._there[name]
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
                self._wake.clear()  # first, or a request that came just now would wait a whole round
                is_last, began = self._is_last_round, time.monotonic()
                for home, folder in list(self._runs):
                    self._send(home, folder)
                self._transfers.commit()
                self._sent_until = began
                if is_last:
                    return
                self._wake.wait(max(began + self._transfers.commit_seconds - time.monotonic(), _LOOK_SECONDS))
        except BaseException as error:
            self._failure = error

    def _send(self, home: str, folder: Path) -> None:
        files = {entry for entry in _entries(folder) if re.fullmatch(_FILES, entry)} - {_COPIED_ROWS}
        there = home + chunk_path(folder / "name").removesuffix("name")
        for name in [name for name in list(self._there) if name.startswith(there) and name.endswith(".json")]:
            if re.fullmatch(_FILES, record := name.removeprefix(there)) and record not in files:
                self._delete(name)  # the run no longer stands by that chunk
        unsent = [file for file in sorted(files) if file.startswith("part-") or file == "final"]
        unsent = [file for file in unsent if self._there.get(there + file) != size_of(folder / file)]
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
        # A chunk waits for the next commit, which may then take as long again.
        allowed = MOST_SECONDS_BEHIND + 2 * self._transfers.commit_seconds
        return self._failure is not None or time.monotonic() - self._sent_until > allowed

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
        self._claim()  # hours may have passed
        needed = {
            home + chunk_path(file): (home, file)
            for home, (_, files) in zip(homes, results)
            for file in files
        }
        # Those rows are copied anew by each call, under the same name.
        unsent = [
            job
            for name, job in needed.items()
            if self._there.get(name) != size_of(job[1]) or job[1].name == _COPIED_ROWS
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
        self._transfers.commit()

    def close(self) -> None:
        self._is_last_round, self._transfers.is_patient = True, False
        self._wake.set()
        try:
            if self._is_published:
                with suppress(StorageFailed):  # without these, the next call only checks a few rows again
                    for home, folder in self._runs:
                        self._upload(home, folder / "finished")
                    self._transfers.commit()
            elif self._sender.is_alive():
                self._sender.join(_PARTING_SECONDS)
        finally:
            self._transfers.stopped.set()


class GoogleDrive(Remote):
    """This is an `output` on Google Drive.

    Colab's mount keeps what is written on the machine's own disk, and uploads it up to half an hour later.

    Only unmounting waits for that (googlecolab/colabtools#659, #2607), which would break the user's open files, so
    it is left to them. The result is read from the store, and therefore outlives the mount.
    """

    def publish(self, results: Sequence[Result]) -> None:
        super().publish(results)
        # This form keeps no record of what it has shown, so a second run warns too.
        warnings.warn_explicit(
            f"memguard: the result in {self._transfers.url} may not have reached Google Drive yet, since Colab "
            "uploads in the background. Before the session ends, run: "
            "from google.colab import drive; drive.flush_and_unmount()",
            UserWarning,
            "memguard",
            0,
        )


def _entries(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []
