"""An output that is not a plain folder: fsspec's own in-memory filesystem, made to fail; mounts; the Hub."""

import errno
import logging
import os
import pickle
import random
import shutil
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import fsspec
import psutil
import pytest
from datasets import Dataset, DatasetDict, load_from_disk
from fsspec.implementations.memory import MemoryFileSystem

import memguard
from memguard.core.store import remote, transfers
from memguard.core.store.store import Store
from tests.helpers import assert_same, column, exists, limit, numbers, saved, wait_until
from tests.mapping import stand_in_hub

SECRET = "s3cr3t-value"


class Flaky(MemoryFileSystem):
    protocol = "flaky"
    before_write = staticmethod(lambda path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).rpartition("://")[2].rpartition("@")[2].strip("/")

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            Flaky.before_write(path)
        return super()._open(path, mode, **options)

    def pipe_file(self, path, value, **options):
        with self.open(path, "wb") as file:
            file.write(value)


@pytest.fixture
def bucket(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(Flaky, "store", {})
    monkeypatch.setattr(Flaky, "pseudo_dirs", [""])
    monkeypatch.setattr(transfers, "RETRY_SECONDS", 0.2)
    monkeypatch.setattr(transfers, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(remote, "_LOOK_SECONDS", 0.02)
    yield Flaky()
    Flaky.before_write = staticmethod(lambda path: None)


def uploaded():
    """A second load_from_disk of one URL would return the first one's download."""
    shutil.rmtree(Dataset._build_local_temp_path("/b/out"), ignore_errors=True)
    return load_from_disk("flaky://b/out")


def double(row):
    return {"m": 2 * row["n"]}


def failing_on(ending, error=None):
    def fail(path):
        if path.endswith(ending):
            raise error or ConnectionError("the line is down")

    Flaky.before_write = staticmethod(fail)


def stopping(folder):
    os.mkdir(flag := str(folder / "broken"))

    def function(row):
        if row["n"] == 80 and exists(flag):
            raise KeyError("not yet")
        return double(row)

    return function, lambda: os.rmdir(flag)


def test_a_result_opens_from_its_url_and_a_later_one_replaces_only_that(bucket, tmp_path):
    data = DatasetDict(train=numbers(50), test=numbers(0))
    bucket.pipe_file("/b/out-of-others/state.json", b"theirs")
    assert_same(memguard.map(data, double, output="flaky://b/out"), uploaded())
    bucket.pipe_file("/b/out/train/chunks/notes.txt", b"mine")
    memguard.filter(data, lambda row: row["n"] % 2, output="flaky://b/out")
    assert column(uploaded()["train"], "n") == list(range(1, 50, 2))
    assert len({name.split("/")[6] for name in bucket.find("/b/out/train/chunks/v1")}) == 1
    assert bucket.cat("/b/out/train/chunks/notes.txt") == b"mine"
    assert bucket.cat("/b/out-of-others/state.json") == b"theirs"


@pytest.mark.parametrize(("name", "cause"), [("/b/out/data.csv", "did not write"), ("/b/out", "in the way")])
def test_a_place_with_other_objects_is_refused(bucket, name, cause):
    bucket.pipe_file(name, b"theirs")
    with pytest.raises(memguard.MemGuardError, match=cause):
        memguard.map(numbers(5), double, output="flaky://b/out")
    assert bucket.find("/b") == [name]


@pytest.mark.parametrize("theirs", ["a file", "a result"])
def test_a_new_split_does_not_take_a_folder_that_is_in_use(bucket, theirs):
    memguard.map(DatasetDict(train=numbers(5)), double, output="flaky://b/out")
    if theirs == "a file":
        bucket.pipe_file("/b/out/test/dataset_info.json", b"mine")
    else:
        memguard.map(numbers(9), double, output="flaky://b/out/test")
    before = bucket.cat(bucket.find("/b"))
    with pytest.raises(memguard.MemGuardError, match="did not write"):
        memguard.map(DatasetDict(train=numbers(5), test=numbers(5)), double, output="flaky://b/out")
    assert bucket.cat(bucket.find("/b")) == before


def test_a_run_resumes_with_its_disk_wiped(bucket, store, tmp_path, small_chunks):
    function, mend = stopping(tmp_path)
    data, arguments = (
        saved(numbers(100), tmp_path / "data"),
        {"output": "flaky://b/out", "writer_batch_size": 10},
    )
    with pytest.raises(KeyError):
        memguard.map(data, function, probe=False, **arguments)
    with pytest.raises(FileNotFoundError):
        uploaded()
    mend()
    first = min(name for name in bucket.find("/b") if name.endswith(".arrow"))
    bucket.pipe_file(first, bucket.cat(first)[:-9])
    for resumed in (range(70, 80), [100]):
        shutil.rmtree(store)
        assert_same(memguard.map(data, function, probe=False, **arguments), data.map(double))
        assert memguard.last_run().resumed_rows in resumed
        assert_same(uploaded(), data.map(double))


@pytest.mark.parametrize("ending", [".arrow", "test/state.json", "dataset_dict.json"])
def test_a_failed_upload_is_reported_and_nothing_opens_until_it_is_mended(bucket, ending):
    data = DatasetDict(train=numbers(30), test=numbers(10))
    memguard.map(data, lambda row: {"old": 1}, output="flaky://b/out")
    failing_on(ending)
    with pytest.raises(OSError, match=r"the line is down\. The finished rows are kept"):
        memguard.map(data, double, output="flaky://b/out")
    if ending == ".arrow":
        assert uploaded().column_names == {"train": ["n", "old"], "test": ["n", "old"]}
    else:
        with pytest.raises(FileNotFoundError):
            uploaded()
    failing_on("nothing")
    memguard.map(data, double, output="flaky://b/out")
    assert memguard.last_run().resumed_rows == 40
    assert_same(uploaded(), data.map(double))


def test_an_earlier_result_opens_until_a_filters_rows_have_arrived(bucket):
    memguard.map(numbers(9), double, output="flaky://b/out")
    failing_on("rows.arrow")
    with pytest.raises(OSError, match="the line is down"):
        memguard.filter(numbers(20), lambda row: row["n"] % 2, output="flaky://b/out")
    assert len(uploaded()) == 9
    with pytest.raises(memguard.MemGuardError, match="memguard's result for a Dataset"):
        memguard.map(DatasetDict(train=numbers(3)), double, output="flaky://b/out")


def test_an_upload_that_hangs_is_tried_again(bucket, monkeypatch):
    hung, test_has_ended = [], threading.Event()

    def now():
        return time.monotonic() + transfers.STALL_SECONDS * bool(hung)

    def hang_once(path):
        if path.endswith(".arrow") and not hung:
            hung.append(path)
            test_has_ended.wait(30)
            hung.append("woke")
            raise TimeoutError

    monkeypatch.setattr(transfers, "time", SimpleNamespace(monotonic=now))
    Flaky.before_write = staticmethod(hang_once)
    try:
        assert_same(memguard.map(numbers(9), double, output="flaky://b/out"), uploaded())
        assert len(hung) == 1
    finally:
        test_has_ended.set()


JITTERY = """
import fsspec.asyn
import fsspec.implementations.memory
from jittery_sdk.retries import pause

class Jittery(fsspec.implementations.memory.MemoryFileSystem):
    store, pseudo_dirs, pauses = {}, [""], []

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.rpartition("://")[2].strip("/")

    def _open(self, *arguments, **options):
        self.pauses.append(fsspec.asyn.sync(fsspec.asyn.get_loop(), pause))
        return super()._open(*arguments, **options)
"""


def test_a_clients_retries_leave_the_users_random_numbers_alone(install, small_chunks):
    install("jittery_sdk/retries.py", "import random\nasync def pause(): return random.uniform(0, 1)")
    client = install("jittery.py", JITTERY)
    fsspec.register_implementation("jittery", client.Jittery, clobber=True)

    def draw(row):
        return {"v": random.random()}

    random.seed(1)
    plain, after = numbers(20).map(draw), random.getstate()
    random.seed(1)
    assert_same(memguard.map(numbers(20), draw, output="jittery://b/out", writer_batch_size=5), plain)
    assert random.getstate() == after
    assert client.Jittery.pauses
    assert client.pause.__globals__["random"] is random


def test_a_run_waits_for_uploads_that_fall_behind(bucket, monkeypatch, small_chunks, store):
    monkeypatch.setattr(remote, "MOST_SECONDS_BEHIND", 0)
    unsent = []

    def count(path):
        sent = sum(name.endswith(".arrow") for name in list(bucket.store))
        time.sleep(0.05)
        unsent.append(len(list(store.glob("v1/*/run-*/part-*.arrow"))) - sent)

    Flaky.before_write = staticmethod(count)
    memguard.map(numbers(30), double, output="flaky://b/out", writer_batch_size=5, probe=False)
    assert max(unsent) == 1


@pytest.mark.parametrize(("room", "at_once"), [(300, 1), (2000, 3)])
def test_uploads_go_one_at_a_time_where_ram_is_short(bucket, small_chunks, room, at_once, monkeypatch):
    under_way, counts, send = [], [], remote.Remote._send

    def all_together(self, *given):
        wait_until(lambda: self._is_last_round)
        send(self, *given)

    def slow(path):
        under_way.append(path)
        counts.append(len(under_way))
        wait_until(lambda: max(counts) >= at_once or not path.endswith(".arrow"))
        time.sleep(0.02)
        under_way.remove(path)

    monkeypatch.setattr(remote.Remote, "_send", all_together)
    Flaky.before_write = staticmethod(slow)
    memguard.map(
        numbers(100),
        double,
        output="flaky://b/out",
        writer_batch_size=10,
        probe=False,
        memory_limit=limit(room),
    )
    assert (max(counts), len(uploaded())) == (at_once, 100)


def test_credentials_are_in_no_message_log_or_file(bucket, store, caplog, capsys, no_small_jobs):
    caplog.set_level(logging.DEBUG, "memguard")
    failing_on(".arrow", PermissionError(f"the keys {SECRET} and pass-word are wrong"))
    with pytest.raises(memguard.MemGuardError) as raised:
        memguard.map(
            numbers(9), double, output="flaky://me:pass-word@b/out", storage_options={"k": "s3cr3t-value"}
        )
    failing_on("nothing")
    memguard.map(
        numbers(9), double, output="flaky://me:pass-word@b/out", storage_options={"k": "s3cr3t-value"}
    )
    assert (raised.value.__cause__, raised.value.__context__) == (None, None)
    stored = [file.read_bytes() for file in store.rglob("*") if file.is_file()] + list(
        map(bucket.cat, bucket.find("/b"))
    )
    shown = [str(raised.value), caplog.text, *capsys.readouterr(), memguard.last_report().to_dict(), stored]
    assert "keys *** and ***" in shown[0]
    assert SECRET not in repr(shown)
    assert "pass-word" not in repr(shown)


def refuse_on(mount, lacks, code, monkeypatch):
    module, name = lacks.split(".")
    real = getattr(__import__(module), name)

    def refusing(file, *arguments, **options):
        number = file.fileno() if hasattr(file, "fileno") else file
        if str(mount) in (os.readlink(f"/proc/self/fd/{number}") if isinstance(number, int) else str(file)):
            raise OSError(code, os.strerror(code))
        return real(file, *arguments, **options)

    monkeypatch.setattr(lacks, refusing)
    # Python 3.10's pathlib binds os.replace at its import.
    monkeypatch.setattr("pathlib.Path.replace", lambda old, new: os.replace(old, new) or new)


@pytest.mark.parametrize(
    ("lacks", "code"),
    [("os.replace", errno.EOPNOTSUPP), ("fcntl.flock", errno.EOPNOTSUPP), ("fcntl.flock", errno.ENOSYS)],
)
def test_a_mount_that_cannot_rename_or_lock_works_like_a_bucket(tmp_path, store, monkeypatch, lacks, code):
    refuse_on(mount := tmp_path / "mount", lacks, code, monkeypatch)
    function, mend = stopping(tmp_path)
    with pytest.raises(KeyError):
        memguard.map(numbers(100), function, output=mount / "out", probe=False)
    mend()
    shutil.rmtree(store)
    assert_same(
        memguard.map(numbers(100), function, output=mount / "out", probe=False), numbers(100).map(double)
    )
    assert memguard.last_run().resumed_rows == 80
    assert_same(load_from_disk(str(mount / "out")), numbers(100).map(double))
    assert not [file for file in mount.rglob("*") if file.suffix in (".lock", ".lease")]


@pytest.mark.filterwarnings("error:flock")
def test_a_store_with_no_locks_takes_every_owner_for_alive(store, monkeypatch):
    refuse_on(store, "fcntl.flock", errno.ENOSYS, monkeypatch)
    file = Path(memguard.load(["a"]).cache_files[0]["filename"])
    for theirs in (file.with_name("other.lease"), store / "v1/owners/other.lock"):
        theirs.touch()
    Store(store).clean()
    assert file.exists()
    (store / "v1/owners/other.lock").unlink()
    Store(store).clean()
    assert not file.exists()


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """A folder that the table of mounts lists as Colab lists Google Drive."""
    (mount := tmp_path / "drive").mkdir()
    mounts = [*psutil.disk_partitions(all=True), SimpleNamespace(mountpoint=str(mount), fstype="fuse.drive")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    return mount


def test_each_result_on_drive_says_how_to_make_it_safe_and_outlives_the_mount(drive):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("default")
        results = [memguard.map(numbers(9), double, output=drive / "out") for _ in range(2)]
    assert sum("drive.flush_and_unmount()" in str(warning.message) for warning in given) == 2
    assert_same(load_from_disk(str(drive / "out")), numbers(9).map(double))
    shutil.rmtree(drive)
    for result in results:
        assert_same(pickle.loads(pickle.dumps(result)), numbers(9).map(double))


@pytest.mark.filterwarnings("ignore:memguard")
@pytest.mark.parametrize("lose", [Path.unlink, lambda file: file.write_bytes(b"")], ids=["missing", "empty"])
@pytest.mark.parametrize("late", ["memguard.json", "*.arrow", "part-*.json", "state.json"])
def test_the_same_call_mends_what_never_reached_drive(drive, store, tmp_path, late, lose):
    data = saved(numbers(9), tmp_path / "data")
    memguard.map(data, double, output=drive / "out")
    lose(next(drive.rglob(late)))
    shutil.rmtree(store)
    memguard.map(data, double, output=drive / "out")
    assert memguard.last_run().resumed_rows == (0 if "*" in late else 9)
    assert_same(load_from_disk(str(drive / "out")), numbers(9).map(double))


def test_a_dataset_of_the_users_on_drive_is_not_taken_for_one_that_lost_its_marker(drive):
    numbers(3).save_to_disk(str(drive / "out"))
    with pytest.raises(memguard.MemGuardError, match="did not write"):
        memguard.map(numbers(9), double, output=drive / "out")
    assert len(load_from_disk(str(drive / "out"))) == 3


@pytest.fixture
def hub(monkeypatch):
    with stand_in_hub.serving(monkeypatch) as running:
        yield running


def on_the_hub(hub, folder):
    for name, content in hub.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return load_from_disk(str(folder / "out"))


def test_many_chunks_reach_the_hub_in_a_few_commits(hub, store, tmp_path, small_chunks, monkeypatch):
    send, begun = remote.Remote._send, []

    def send_after_the_first_round(self, *given):
        """That round comes before any chunk, unless a busy machine holds its thread back."""
        if self in begun or self._is_last_round:
            send(self, *given)
        begun.append(self)

    monkeypatch.setattr(remote.Remote, "_send", send_after_the_first_round)
    function, mend = stopping(tmp_path)
    arguments = {**hub.arguments, "writer_batch_size": 5, "probe": False}
    with pytest.raises(KeyError):
        memguard.map(numbers(100), function, **arguments)
    assert hub.commits == 2  # the marker, and the rows so far
    mend()
    shutil.rmtree(store)
    memguard.map(numbers(100), function, **arguments)
    assert memguard.last_run().resumed_rows == 80
    assert sum(name.endswith(".arrow") for name in hub.files) == 20
    assert hub.commits == 2 + 3  # the other rows, the index, and the summary
    assert_same(on_the_hub(hub, tmp_path / "copy"), numbers(100).map(double))


def test_a_long_run_commits_as_it_goes(hub, monkeypatch, small_chunks):
    monkeypatch.setattr(transfers, "_HUB_COMMIT_SECONDS", 0.1)

    def wait_for_a_commit(row):
        if row["n"] == 9:
            wait_until(lambda: any(name.endswith(".arrow") for name in list(hub.files)))
        return double(row)

    arguments = {**hub.arguments, "writer_batch_size": 2, "probe": False, "engine": "kernel"}
    assert column(memguard.map(numbers(10), wait_for_a_commit, **arguments), "m") == list(range(0, 20, 2))


def test_a_commit_whose_answer_is_lost_is_made_again(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "_FIRST_PAUSE", 0.01)
    memguard.map(numbers(9), lambda row: {"old": 1}, **hub.arguments)
    hub.loses_next_deletions_answer = True
    memguard.map(numbers(9), double, **hub.arguments)
    assert not hub.loses_next_deletions_answer
    assert len({name.split("/")[3] for name in hub.files if "/chunks/" in name}) == 1
    assert_same(on_the_hub(hub, tmp_path / "copy"), numbers(9).map(double))
