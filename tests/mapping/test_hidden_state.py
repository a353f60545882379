"""State that is hard to see gives the serial result, and ends up in the notebook."""

import codecs
import collections
import ctypes
import dataclasses
import enum
import functools
import hashlib
import importlib
import io
import itertools
import json
import logging
import multiprocessing
import os
import queue
import struct
import threading
import types
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import yaml

import memguard
from memguard.core.store import leases
from tests.helpers import MB, assert_same, column, limit, notes, numbers

ROWS = 60


def cached_function(**options):
    return functools.lru_cache(**options)(lambda size=0: {})


def behind_cached_property():
    class Encoder:
        @functools.cached_property
        def ids(self):
            return {}

    encoder = Encoder()
    return lambda: encoder.ids


def behind_thread_local():
    local = threading.local()
    return lambda: vars(local).setdefault("ids", {})


def named_like_a_cache():
    holder = types.SimpleNamespace(cache={})
    return lambda: holder.cache


def left_out_of_pickles():
    class Shy:
        def __init__(self):
            self.ids = {}

        def __getstate__(self):
            return {}

    shy = Shy()
    return lambda: shy.ids


HIDING_PLACES = {
    "cache": lambda: cached_function(maxsize=None),
    "lru_cache": lambda: functools.partial(cached_function(maxsize=4, typed=True), size=3),
    "cached_property": behind_cached_property,
    "thread-local": behind_thread_local,
    "a name": named_like_a_cache,
    "__getstate__": left_out_of_pickles,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize("first", [0, 41], ids=["every row", "late rows"])
def test_lazy_state(place, first, blind_probes, small_chunks):
    def numbering(ids):
        return lambda row: {"id": ids().setdefault(row["n"] * 5 % 7, len(ids())) if row["n"] >= first else -1}

    ours, plain = HIDING_PLACES[place](), HIDING_PLACES[place]()
    assert_same(
        memguard.map(numbers(ROWS), numbering(ours), writer_batch_size=10),
        numbers(ROWS).map(numbering(plain)),
    )
    assert ours() == plain() != {}


def native_hash(folder):
    digest = hashlib.md5()
    return lambda n: digest.update(bytes([n])), digest.hexdigest


def native_queue(folder):
    found = queue.SimpleQueue()
    return found.put, lambda: [found.get() for _ in range(found.qsize())]


def memory_map(folder):
    counts = np.memmap(folder / "counts", "i8", "w+", shape=(7,))
    view = np.asarray(counts)[1:]
    return lambda n: np.add.at(view, n % 6, 1), counts.tolist


def shared_value(folder):
    total = multiprocessing.get_context("fork").RawValue(ctypes.c_long)
    return lambda n: setattr(total, "value", total.value + n), lambda: total.value


def log_handler(folder):
    class Keep(logging.Handler):
        def emit(self, record):
            records.append(record.getMessage())

    records, logger = [], logging.Logger("rows")
    logger.addHandler(Keep())
    return logger.warning, lambda: records


def text_buffer(folder):
    text = io.StringIO()
    return lambda n: text.write(str(n)) and None, text.getvalue


def read_descriptor(folder):
    (folder / "bytes").write_bytes(bytes(range(200)))
    fd = os.open(folder / "bytes", os.O_RDONLY)
    return lambda n: os.read(fd, 2), lambda: (os.lseek(fd, 0, os.SEEK_CUR), os.close(fd))


def module_found_by_name(folder):
    vars(struct)["my rows"] = []
    return lambda n: vars(importlib.import_module("struct"))["my rows"].append(n), lambda: vars(struct).pop(
        "my rows"
    )


def module_imported_inside(folder):
    def note(n):
        import struct

        struct.my_rows.append(n)

    struct.my_rows = []
    return note, lambda: vars(struct).pop("my_rows")


def written_descriptor(folder):
    fd = os.open(folder / "bytes", os.O_RDWR | os.O_CREAT)
    return lambda n: os.write(fd, bytes([n])), lambda: (os.close(fd), (folder / "bytes").read_bytes())


def file_opened_on_first_use(folder):
    files = {}

    def write(n):
        if n % 2 not in files:
            files[n % 2] = open(folder / str(n % 2), "w")  # noqa: SIM115
        files[n % 2].write(str(n))

    return write, lambda: [(file.close(), (folder / str(key)).read_text()) for key, file in files.items()]


def through_globals(folder):
    names = {"__name__": "cell", "total": 0}
    exec("def add(n): globals()['total'] += n", names)
    return names["add"], lambda: names["total"]


def memo_of_numbers(folder):
    length = functools.lru_cache(8)(lambda n: len(str(n)))
    return length, length.cache_info


def on_an_enum(folder):
    member = enum.Enum("Reason", "SHORT").SHORT
    member.rows = []
    return lambda n: member.rows.append(n), lambda: member.rows


def on_a_dataset(folder):
    (table := numbers(3)).rows = []
    return lambda n: table.rows.append(n), lambda: table.rows


def vectorized(folder):
    rows = []
    return np.frompyfunc(lambda n: rows.append(n), 1, 1), lambda: rows


def quota(folder):
    left = threading.Semaphore(25)
    return lambda n: left.acquire(blocking=False), lambda: left.acquire(blocking=False)


EFFECTS = [
    memo_of_numbers, on_an_enum, on_a_dataset, vectorized, quota,
    native_hash, native_queue, memory_map, shared_value, log_handler, text_buffer, read_descriptor,
    written_descriptor, file_opened_on_first_use, through_globals, module_found_by_name, module_imported_inside,
]  # fmt: skip


@pytest.mark.parametrize("make", EFFECTS)
def test_each_effect_happens_once_a_row_and_survives(make, tmp_path):
    found = []
    for run in (memguard.map, type(numbers(1)).map):
        (folder := tmp_path / str(len(found))).mkdir()
        act, look = make(folder)
        result = run(
            numbers(ROWS),
            lambda row, act=act: {"v": act(row["n"])},
            writer_batch_size=10,
            new_fingerprint="x",
        )
        found.append((column(result, "v"), look()))
    assert found[0] == found[1]


def test_named_workers_take_a_stranger():
    native = queue.SimpleQueue()
    ours = memguard.map(numbers(ROWS), lambda row: {"v": (native.qsize(), os.getpid())}, engine="workers")
    assert all(size == 0 and process != os.getpid() for size, process in ours["v"])


@pytest.fixture
def whole_audit(monkeypatch, small_chunks):
    """Every chunk is checked, however slow the machine is."""
    monkeypatch.setattr("memguard.mapping.run.audit._FIRST_SECONDS", 30)


@pytest.mark.parametrize("kind", ["map", "filter"])
@pytest.mark.parametrize("batched", [False, True])
def test_the_audit_catches_state_that_no_inspection_sees(kind, batched, monkeypatch, whole_audit):
    def count():
        calls = np.linalg.hidden()
        return calls if kind == "map" else calls <= 25

    def function(rows):
        value = [count() for _ in rows["n"]] if batched else count()
        return {"v": value} if kind == "map" else value

    def plant():
        """A counter in a listed library's own code, where no inspection looks."""
        names = {"__name__": "numpy.linalg", "count": itertools.count(1)}
        exec(compile("def hidden(): return next(count)", np.linalg.__file__, "exec"), names)
        monkeypatch.setattr(np.linalg, "hidden", names["hidden"], raising=False)

    plant()
    arguments = {"batched": batched, "batch_size": 10, "writer_batch_size": 10}
    ours = getattr(memguard, kind)(numbers(200), function, **arguments)
    assert any("computed again" in note for note in notes())
    plant()
    assert_same(ours, getattr(numbers(200), kind)(function, **arguments))


def test_state_that_the_user_attached_to_a_library_is_seen(monkeypatch):
    monkeypatch.setattr(json, "seen", set(), raising=False)

    def is_first_of_the_rare(row):
        is_new = row["n"] % 50 == 49 and not json.seen
        json.seen.update([row["n"]] * is_new)
        return is_new

    assert (list(memguard.filter(numbers(200), is_first_of_the_rare, batch_size=10)["n"]), json.seen) == (
        [49],
        {49},
    )


def test_the_audit_catches_a_batch_dependence_that_the_probes_missed(
    blind_probes, whole_audit, untimed_probes
):
    def function(batch):
        return {"v": [n if n < 8 else n + len(batch["n"]) for n in batch["n"]]}

    def too_heavy(batch):
        np.ones((len(batch["n"]), 250_000)).sum()
        return function(batch)

    with pytest.raises(MemoryError, match=r"batch_size=\d+"):
        memguard.map(numbers(800), too_heavy, batched=True, batch_size=400, memory_limit=limit(300))


def test_the_audit_takes_no_skipped_row_for_a_difference(whole_audit):
    memguard.map(numbers(40), lambda row: {"v": 1 / (row["n"] % 3)}, writer_batch_size=4, on_error="skip")
    assert (memguard.last_run().report.plan.num_proc, len(memguard.last_run().report.changes)) == (2, 2)


def pure_helpers():
    class Unhashable:
        def __reduce__(self):
            raise SystemError

    odd, packer, table = Unhashable(), struct.Struct("<i"), {n: [n] for n in range(ROWS)}
    loop = [1]
    loop.append(loop)
    logger, keys = logging.getLogger("quiet"), table.keys()
    decoder, salted, groups = (
        json.JSONDecoder(),
        hashlib.sha256(b"salt"),
        pd.DataFrame({"a": [1, 2]}).groupby("a"),
    )
    return {
        "tables": lambda n: table[n][0] + (n in keys) + len(loop) + len(packer.pack(n)),
        "libraries": lambda n: decoder.decode("1") + salted.copy().digest()[0] + len(groups.get_group(1)),
        "odd objects": lambda n: logger.debug(n) or odd is None,
    }


@pytest.mark.parametrize("name", ["tables", "libraries", "odd objects"])
def test_pure_functions_keep_their_workers(name, small_chunks):
    helper = pure_helpers()[name]
    ours = memguard.map(numbers(ROWS), lambda row: {"v": helper(row["n"])}, writer_batch_size=10)
    assert column(ours, "v") == [helper(n) for n in range(ROWS)]
    assert memguard.last_run().report.plan.num_proc == 2
    assert "came out the same" in notes()[-1]


@pytest.mark.parametrize("kind", [list, dict])
def test_a_large_lookup_is_not_copied_past_the_limit(kind, small_chunks):
    texts = [f"some text {n:060d}" for n in range(1_000_000)]  # 130 MB
    texts = texts if kind is list else dict(enumerate(texts))
    ours = memguard.map(numbers(ROWS), lambda row: {"v": texts[row["n"]]}, memory_limit=limit(110))
    assert column(ours, "v") == [texts[n] for n in range(ROWS)]
    assert memguard.last_run().extra_ram < 110 * MB
    assert any("no room to check" in note for note in notes()) == (kind is dict)


def test_a_change_to_one_item_of_a_long_list_is_state():
    counts = [0] * 20_000
    memguard.map(numbers(ROWS), lambda row: counts.__setitem__(7, counts[7] + 1), writer_batch_size=10)
    assert counts[7] == ROWS


@pytest.mark.parametrize(("old", "new"), [(1, 1.0), (1, True), (0.0, -0.0)], ids=str)
def test_an_item_of_a_long_list_that_is_replaced_by_an_equal_one_is_state(
    old, new, blind_probes, small_chunks
):
    values = [old] * 20_000
    memguard.map(numbers(ROWS), lambda row: values.__setitem__(7, new) if row["n"] == 41 else None)
    assert repr(values[7]) == repr(new)


def error_handler(note, monkeypatch):
    codecs.register_error("noting", lambda error: note(error.object) or ("?", error.end))
    return lambda n: f"é{n}".encode("ascii", "noting").decode()


def yaml_constructor(note, monkeypatch):
    def construct(loader, node):
        yield note(node.value) or node.value

    monkeypatch.setitem(yaml.SafeLoader.yaml_constructors, "!row", construct)
    return lambda n: yaml.safe_load(f"!row {n}")


def image_plugin(note, monkeypatch):
    def save(image, file, name, *, mark=b"x"):
        note(image.size)
        file.write(mark)

    monkeypatch.setitem(PIL.Image.SAVE, "NOTING", save)
    return lambda n: str(PIL.Image.new("L", (n, 1)).save(io.BytesIO(), "NOTING"))


def swallowed_patch(note, monkeypatch):
    def text_of(n):
        try:
            return json.dumps(n)
        except BaseException:
            return "swallowed"

    monkeypatch.setattr(
        json, "dumps", lambda n, real=json.dumps, **named: (type(n) is int and note(n)) or real(n, **named)
    )
    return text_of


@pytest.mark.parametrize("register", [error_handler, yaml_constructor, image_plugin, swallowed_patch])
@pytest.mark.parametrize("first", [0, 41], ids=["every row", "late rows"])
def test_a_callback_that_only_a_library_holds_runs_once_a_row_in_the_notebook(
    register, first, monkeypatch, small_chunks
):
    found = []
    for run in (memguard.map, type(numbers(1)).map):
        with monkeypatch.context() as patches:
            act = register((noted := []).append, patches)
            result = run(
                numbers(ROWS),
                lambda row, act=act: {"v": act(row["n"] + 1) if row["n"] >= first else ""},
                writer_batch_size=10,
                new_fingerprint="x",
            )
        found.append((column(result, "v"), noted))
    assert found[0] == found[1] and len(noted) == ROWS - first
    assert any("a function of yours, through a library" in note for note in notes())


def a_queue():
    box = queue.Queue()
    return box, box.put, lambda: box.qsize()


def a_list_in_a_dict():
    stats = {"seen": []}
    return stats, stats["seen"].append, lambda: len(stats["seen"])


def a_counter():
    counts = collections.Counter(x=0)
    return counts, counts.update, lambda: counts["x"]


def a_mock():
    spy = mock.Mock()
    return spy, spy, lambda: spy.call_count


def a_text_buffer():
    log = io.StringIO()
    return log, log.write, lambda: len(log.getvalue())


def a_list_in_a_class():
    class Stats:
        seen = []  # noqa: RUF012

    return Stats, Stats.seen.append, lambda: len(Stats.seen)


def a_list_on_a_function():
    def calls():
        return len(calls.seen)

    calls.seen = []
    return None, calls.seen.append, calls


def a_user_list():
    seen = collections.UserList()
    return seen, seen.append, lambda: len(seen)


@pytest.mark.parametrize(
    "make",
    [
        *(a_queue, a_list_in_a_dict, a_counter, a_mock, a_text_buffer),
        *(a_list_in_a_class, a_list_on_a_function, a_user_list),
    ],
)
def test_an_objects_own_method_that_only_a_library_holds_gets_each_call_once(make, monkeypatch, small_chunks):
    _variable, hook, calls = make()
    monkeypatch.setattr(yaml.SafeLoader, "dispose", staticmethod(staticmethod(functools.partial(hook, "x"))))
    function = lambda row: {"v": yaml.safe_load("a") if row["n"] >= 41 else ""}  # noqa: E731
    memguard.map(numbers(ROWS), function, writer_batch_size=10)
    assert calls() == ROWS - 41


def test_odd_objects_beside_a_pure_function_leave_it_pure():
    class Unbound:
        @property
        def __dict__(self):
            raise RuntimeError("outside of a request")

    class HalfMade(io.StringIO):
        def __init__(self):
            pass

    _odd, _nameless = [Unbound(), HalfMade(), eval("type('Homeless', (), {})()", {})], types.ModuleType("m")
    del _nameless.__name__
    memguard.map(numbers(ROWS), lambda row: {"v": row["n"]})
    assert not any("as written" in note for note in notes())


def test_a_dataclass_of_settings_leaves_a_function_pure():
    @dataclasses.dataclass
    class Settings:
        factor: int = 2

    settings = Settings()
    memguard.map(numbers(ROWS), lambda row: {"v": row["n"] * settings.factor})
    assert not any("as written" in note for note in notes())


@pytest.mark.filterwarnings("ignore:odd")
def test_a_warning_is_no_change_to_a_variable_that_holds_the_namespace():
    _namespace = globals()
    _namespace.pop("__warningregistry__", None)
    memguard.map(numbers(ROWS), lambda row: {"v": warnings.warn("odd", stacklevel=1)})
    assert not any("as written" in note for note in notes())


def test_numpys_error_log_gets_each_row_once():
    with np.errstate(divide="log", call=(log := io.StringIO())):
        memguard.map(numbers(ROWS), lambda row: {"v": np.float64(1) / (row["n"] % 20)}, writer_batch_size=10)
    assert log.getvalue().count("divide by zero") == 3


def test_a_late_write_in_the_kernel_repeats_no_row(tmp_path, blind_probes, monkeypatch):
    monkeypatch.setattr(os, "fork", None)
    seen = set()

    def first_time(row):
        if row["n"] == 47:
            (tmp_path / "log").write_text("odd")
        return row["n"] not in seen and not seen.add(row["n"])

    assert (
        len(
            memguard.filter(
                numbers(ROWS), first_time, engine="kernel", batch_size=10, output=tmp_path / "out"
            )
        )
        == ROWS
    )


def test_nothing_is_taken_for_pure_or_unused_while_the_heap_is_frozen(monkeypatch, store):
    monkeypatch.setattr("memguard.core.frozen._PYTHONS_OWN", -1)
    memguard.map(numbers(ROWS), lambda row: {"v": 1})
    assert any("gc.freeze()" in note for note in notes())
    (folder := store / "result").mkdir()
    leases.take(store, folder)
    leases.end_run(folder)
    assert leases.unused(store, [folder]) == []
