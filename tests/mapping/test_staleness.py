"""Stored work is never staler than datasets' own cache, and a stop loses little of it."""

import dataclasses
import functools
import gc
import http.server
import os
import pickle
import shutil
import signal
import threading
import types

import pytest
import requests
from datasets import Dataset, DatasetDict, load_from_disk

import memguard
from memguard.mapping.function.digest import capture
from memguard.mapping.function.variables import Look
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.pace import Pace
from tests.helpers import afresh, assert_same, column, exists, numbers, saved

pytestmark = pytest.mark.usefixtures("without_torch")


@pytest.fixture
def data(tmp_path):
    return saved(numbers(60), tmp_path / "data")


def edits():
    class Cleaner:
        """Summarise."""

        limit: int
        __match_args__ = ("a",)

        @functools.cached_property
        def stop(self):
            return {"a"}

    @dataclasses.dataclass
    class Answer:
        text: str = dataclasses.field(metadata={"hint": "short"})

    def tool(city: str, answers: list[Answer]):
        """Finds a city."""

    cleaner, local, scores = Cleaner(), threading.local(), types.SimpleNamespace(cached={"a": 1})
    words = functools.cache(lambda: ["a"])
    words(), cleaner.stop
    return (lambda row: (cleaner, local, scores, tool, words)), {
        "cached_property": lambda: cleaner.stop.add("b"),
        "cache": lambda: words().append("b"),
        "a name": lambda: scores.cached.update(a=2),
        "thread-local": lambda: setattr(local, "k", 2),
        "class docstring": lambda: setattr(Cleaner, "__doc__", "Translate."),
        "class annotations": lambda: Cleaner.__annotations__.update(limit=str),
        "class dunder": lambda: setattr(Cleaner, "__match_args__", ("b",)),
        "function docstring": lambda: setattr(tool, "__doc__", "Finds a town."),
        "function annotations": lambda: tool.__annotations__.update(city=int),
        "a class in an annotation": lambda: setattr(Answer, "__doc__", "Be brief."),
    }


@pytest.mark.parametrize("name", edits()[1])
def test_the_key_covers(name):
    def key(function):
        return capture({"f": function}, Look(thorough=True)).key()

    function, changes = edits()
    before = key(function)
    assert key(edits()[0]) == before
    changes[name]()
    assert key(function) != before


def test_two_datasets_with_one_fingerprint_do_not_share_rows(tmp_path):
    for name in "ab":
        made = Dataset(Dataset.from_dict({"t": [name] * 4}).data, fingerprint="same")
        data = saved(made, tmp_path / name)
        assert column(memguard.map(data, lambda row: {"v": row["t"]}), "v") == [name] * 4
        assert (
            column(memguard.map(saved(numbers(2), tmp_path / f"n{name}"), lambda row, d=data: d[0]), "t")
            == [name] * 2
        )


def test_a_new_fingerprint_starts_afresh(data, tmp_path):
    for version in ("v1", "v2"):
        (tmp_path / "value").write_text(version)
        ours = memguard.map(
            data, lambda row: {"v": (tmp_path / "value").read_text()}, new_fingerprint=version
        )
        assert ours[0]["v"] == version


def test_a_finished_run_returns_with_no_call_and_its_report(data, tmp_path):
    def function(row):
        return {"v": 1 / (not exists(tmp_path / "broken"))}

    first, report = memguard.map(DatasetDict(train=data), function), memguard.last_run().report
    (tmp_path / "broken").touch()
    assert_same(memguard.map(DatasetDict(train=data), function), first, may_share_files=True)
    again = memguard.last_run()
    assert (again.resumed_rows, again.report.as_written, again.report.plan) == (
        60,
        report.as_written,
        report.plan,
    )


def test_an_output_folder_knows_its_input_by_content(data, tmp_path):
    memguard.map(data, dict, output=tmp_path / "out")
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)
    memguard.map(load_from_disk(str(tmp_path / "copy")), dict, output=tmp_path / "out")
    assert memguard.last_run().resumed_rows == 60
    other = saved(
        Dataset(numbers(61).select(range(1, 61)).flatten_indices().data, fingerprint="x"), tmp_path / "other"
    )
    assert memguard.map(other, dict, output=tmp_path / "out")[0]["n"] == 1


@pytest.mark.parametrize("kind", ["map", "filter"])
@pytest.mark.parametrize("edited", [False, True])
def test_a_resume_computes_some_stored_rows_again(data, tmp_path, small_chunks, kind, edited, blind_probes):
    def function(row):
        assert row["n"] != 55 or exists(tmp_path / "mended")
        value = (row["n"] + exists(tmp_path / "edited")) % 2
        return {"v": value} if kind == "map" else value

    run = functools.partial(getattr(memguard, kind), data, function, batch_size=10, writer_batch_size=10)
    with pytest.raises(AssertionError):
        run()
    for name in ("mended", "edited")[: 1 + edited]:
        (tmp_path / name).touch()
    assert_same(run(), getattr(data, kind)(function))
    assert (memguard.last_run().resumed_rows == 0) == edited


@pytest.mark.parametrize("kind", ["map", "filter"])
def test_skipped_rows_are_tried_again_and_no_others(data, tmp_path, kind):
    def function(row):
        with open(tmp_path / "calls", "a") as calls:
            print(row["n"], file=calls)
        assert row["n"] % 20 != 7 or exists(tmp_path / str(row["n"]))
        return {"v": row["n"]} if kind == "map" else row["n"] % 2

    data, missing, so_far = data.shuffle(seed=0), [7, 27, 47], 0
    for mended, called in (([], list(range(60))), ([], [7, 27, 47]), ([27], [7, 27, 47]), ([7, 47], [7, 47])):
        for row in mended:
            (tmp_path / str(row)).touch()
            missing.remove(row)
        ours = getattr(memguard, kind)(data, function, on_error="skip")
        assert column(ours, "n") == [n for n in data["n"] if n not in missing and (kind == "map" or n % 2)]
        assert sorted(map(int, (tmp_path / "calls").read_text().split()[so_far:])) == called
        so_far += len(called)
        assert memguard.last_run().resumed_rows == 60 - len(called)


def test_running_a_cell_again_deletes_no_earlier_result(data):
    kept = pickle.dumps(memguard.map(data, dict))
    gc.collect()
    memguard.map(data, dict, load_from_cache_file=False)
    assert_same(pickle.loads(kept), data)


@pytest.mark.parametrize("formatted", [False, True])
@pytest.mark.parametrize(
    ("kind", "batched"), [("map", False), ("map", True), ("filter", False), ("filter", True)]
)
def test_a_task_hands_back_its_rows_when_time_is_up(
    data, monkeypatch, kind, batched, formatted, blind_probes
):
    monkeypatch.setattr("memguard.mapping.run.pace._LONGEST_TASK_SECONDS", 0)
    monkeypatch.setattr(Pace, "task_rows", lambda *_: 1000)
    chunks, add = [], DoneRows.add
    monkeypatch.setattr(
        DoneRows, "add", lambda self, chunk, **more: chunks.append(chunk) or add(self, chunk, **more)
    )
    data = data.select(range(12)).with_format("numpy" if formatted else None)
    function = (
        (lambda rows: {"v": rows["n"]})
        if kind == "map"
        else lambda rows: [1] * 3 if batched else rows["n"] % 2
    )
    arguments = {"batched": batched, "batch_size": 3, "writer_batch_size": 5}
    ours = getattr(memguard, kind)(data, function, **arguments)
    assert_same(ours, afresh(getattr(data, kind), function, **arguments))
    assert len(chunks) == (4 if batched else 12)


@pytest.mark.parametrize("engine", ["auto", "kernel"])
def test_an_interrupt_keeps_each_finished_row(data, tmp_path, engine, pure_faults):
    def function(row):
        if row["n"] == 41 and not exists(tmp_path / "once"):
            (tmp_path / "once").write_text("")
            signal.raise_signal(signal.SIGINT)
        return {"v": 1}

    with pytest.raises(KeyboardInterrupt):
        memguard.map(data, function, engine=engine, probe=False)
    assert len(memguard.map(data, function, engine=engine, probe=False)) == 60
    assert memguard.last_run().resumed_rows >= 41


@pytest.fixture
def service():
    hits, down = [], {45}

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            hits.append(row := int(self.path[1:]))
            self.send_response(429 if row in down else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield types.SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", hits=hits, down=down)
        server.shutdown()


@pytest.mark.parametrize("num_proc", [None, 3])
def test_a_function_with_a_client_resumes_and_repeats_only_the_failed_call(data, service, num_proc):
    client, url = requests.Session(), service.url
    client.trust_env, client.headers["model"] = False, "small"

    def ask(row):
        assert client.request("GET", f"{url}/{row['n']}").status_code == 200
        return {"worker": os.getpid()}

    with pytest.raises(AssertionError):
        memguard.map(data, ask, num_proc=num_proc)
    service.down.clear()
    client.request("GET", f"{url}/99")  # the kernel's own connection changes nothing
    ours = memguard.map(data, ask, num_proc=num_proc)
    assert sorted(service.hits) == sorted([*range(60), 45, 99])
    assert len(set(ours["worker"])) >= (num_proc or 1)
    assert any("was not called again for" in change for change in memguard.last_run().report.changes)
    client.headers["model"] = "large"
    memguard.map(data, ask, num_proc=num_proc)
    assert memguard.last_run().resumed_rows == 0
    client.close()


@pytest.mark.parametrize("source", ["dataset", "processes", "stream"])
@pytest.mark.parametrize("edit", ["variable", "file", "module", "same file", "key", "the failed row's file"])
def test_a_resume_never_mixes_answers_from_two_settings(service, tmp_path, monkeypatch, source, edit):
    url, settings = service.url, tmp_path / "settings"

    def ask(row):
        with requests.Session() as client:
            client.trust_env = False
            if row["n"] == 45:
                (tmp_path / "45").read_text()
            answer = client.get(f"{url}/{row['n']}", headers={"key": os.getenv("SERVICE_API_KEY")})
        assert answer.ok
        return {"v": f"{os.getenv('MODEL')} {settings.read_text()} {requests.edition}"}

    def run():
        data = numbers(60).to_iterable_dataset() if source == "stream" else numbers(60)
        return memguard.map(data, ask, num_proc=2 if source == "processes" else None)

    monkeypatch.setattr("memguard.mapping.stream.segments.Segments.limits", lambda self: (20, 1e9, 1e9))
    monkeypatch.setattr(
        "memguard.mapping.function.definitions.was_attached", lambda *_: False
    )  # as a real setting
    monkeypatch.setattr(requests, "edition", "a", raising=False)
    monkeypatch.setenv("MODEL", "a")
    monkeypatch.setenv("SERVICE_API_KEY", "spent")
    settings.write_text("a")
    (tmp_path / "45").write_text("broken")
    with pytest.raises(AssertionError):
        run()
    service.down.clear()
    {
        "variable": lambda: monkeypatch.setenv("MODEL", "b"),
        "file": lambda: settings.write_text("b"),
        "module": lambda: monkeypatch.setattr(requests, "edition", "b"),
        "same file": lambda: settings.write_text("a"),
        "key": lambda: monkeypatch.setenv("SERVICE_API_KEY", "new"),
        "the failed row's file": lambda: (tmp_path / "45").write_text("mended"),
    }[edit]()
    assert set(run()["v"]) == {f"{os.getenv('MODEL')} {settings.read_text()} {requests.edition}"}
    assert (memguard.last_run().resumed_rows == 0) == (edit in ("variable", "file", "module"))


@pytest.mark.parametrize(
    "edit",
    [
        lambda session: session.cookies.set("lang", "fr"),
        lambda session: setattr(session.auth, "username", "other"),
        lambda session: session.params.append(("field", "b")),
        lambda session: session.hooks["response"].append(lambda response: None),
    ],
    ids=["cookie", "auth", "params", "hook"],
)
def test_the_key_covers_a_clients_settings(edit):
    session = requests.Session()
    session.auth, session.params = requests.auth.HTTPBasicAuth("one", "x"), [("field", "a")]
    before = capture({"f": session}, Look(thorough=True)).key()
    edit(session)
    assert capture({"f": session}, Look(thorough=True)).key() != before


def test_what_a_clients_hook_collects_comes_back(service):
    statuses, url = [], service.url
    with requests.Session() as session:
        session.trust_env = False
        session.hooks["response"].append(lambda response, **_: statuses.append(response.status_code))
        memguard.map(numbers(12), lambda row: {"v": session.get(f"{url}/{row['n']}").ok})
    assert statuses == [200] * 12
