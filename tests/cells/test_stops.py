"""What a stop must not lose or break, in one real kernel whose limit is set anew for each cell."""

import os
import re

import pytest
from PIL import Image

from benchmarks.kernel import Kernel
from benchmarks.meter import Meter
from tests.helpers import MB, is_running, wait_until

ROOM = 200 * MB
SETUP = """%load_ext memguard
import contextlib, multiprocessing, os, pickle, subprocess, sys, time, types, numpy as np, pandas as pd
from concurrent.futures import ThreadPoolExecutor
from datasets import Dataset
from memguard.core.machine.memory import tree_use
_before = set(globals())"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stops")
    with Kernel(folder, MEMGUARD_CACHE_DIR=str(folder / "store")) as kernel:
        kernel.folder = folder
        kernel.must_run(SETUP)
        yield kernel


def emptied(kernel):
    kernel.must_run("%memguard on\nfor _name in set(globals()) - _before - {'_before'}: del globals()[_name]")
    kernel.limit = kernel.value("tree_use()") + ROOM
    kernel.must_run(f"%memguard on --memory-limit {kernel.limit}")
    return kernel


@pytest.fixture
def kernel(shared_kernel):
    return emptied(shared_kernel)


def stopped(kernel, cell):
    with Meter(kernel.pid) as meter:
        execution = kernel.run(cell)
    assert execution.error in ("MemoryError", "DoesNotFit"), execution.text
    assert meter.peak < kernel.limit + ROOM
    return execution.text


def arrows(text):
    return [(int(line), code.strip()) for line, code in re.findall(r"^-*> (\d+) (.*)", text, re.MULTILINE)]


def install(kernel, name, source):
    """A module that counts as a library."""
    (folder := kernel.folder / "site-packages").mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(source)
    kernel.must_run(f"sys.path.append({str(folder)!r}); import importlib; importlib.invalidate_caches()")


LOOPS = {
    "except Exception": "    try:\n        kept.append(load(size))\n    except Exception:\n        lost.append(size)",
    "two bare handlers": "    try:\n        try:\n            kept.append(load(size))\n        except: pass\n"
    "    except:\n        lost.append(size)",
    "suppress": "    with contextlib.suppress(Exception):\n        kept.append(load(size))",
    "a library's handler": "    kept.append(lenient.or_none(load, size))",
}


@pytest.mark.parametrize("body", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize(
    ("load", "sizes"),
    [
        ("np.ones(size, 'u1')", "[10**6] * 900"),
        ("np.ones(size, 'u1')", "[9, 10**9, 9]"),
        ("b'a' * size", "[9, 10**9, 9]"),
    ],
    ids=["growth", "one huge array", "huge bytes"],
)
def test_a_handler_cannot_swallow_a_stop(kernel, body, load, sizes):
    install(
        kernel,
        "lenient",
        "def or_none(f, x):\n    try:\n        return f(x)\n    except Exception:\n        pass",
    )
    stopped(
        kernel,
        f"import lenient\nkept, lost = [], []\ndef load(size): return {load}\nfor size in {sizes}:\n{body}\nend = 1",
    )
    assert kernel.value("(lost, 'end' in globals(), sys.gettrace())") == ([], False, None)


def test_a_stop_that_is_swallowed_on_a_thread_or_by_the_last_line_still_ends_in_an_error(kernel):
    lenient = "def load(size):\n    try:\n        return np.ones(size)\n    except Exception:\n        return None\n"
    assert "asked for 800 MB" in stopped(kernel, lenient + "list(ThreadPoolExecutor(1).map(load, [10**8]))")
    assert "asked for 800 MB" in stopped(kernel, "with contextlib.suppress(Exception): np.ones(10**8)")
    swallowed = "try:\n    Dataset.from_list([{'v': np.ones(10**6)}] * 99)\nexcept Exception:\n    pass"
    assert "was handed 99 rows" in stopped(kernel, swallowed)


def test_a_handler_that_is_meant_for_it_recovers_and_clean_up_runs(kernel):
    kernel.must_run(
        "for count in (900, 50):\n    try:\n        kept = [np.ones(10**6, 'u1') for _ in range(count)]\n        break\n"
        "    except MemoryError:\n        continue\n"
        "with contextlib.suppress(MemoryError):\n    np.ones(10**8)\n"
        "try:\n    np.ones(10**15)\nexcept Exception:\n    impossible = 'as without the guard'"
    )
    stopped(
        kernel,
        "ran = []\ntry:\n    try:\n        np.ones(10**8)\n    except Exception:\n        ran.append(1)\n        raise\n"
        "finally:\n    ran.append(2)",
    )
    assert kernel.value("(len(kept), ran)") == (50, [1, 2])


def test_an_import_finishes_before_the_stop(kernel):
    install(
        kernel,
        "heavy",
        "import sys, time\ntable = [time.sleep(0.002) or b'a' * 10**6 for _ in range(120)]\n"
        "while not sys.gettrace(): time.sleep(0.01)  # until the stop is on its way\nready = True",
    )
    text = stopped(kernel, "filler = b'a' * 120 * 10**6\nimport heavy\nafter = 1")
    assert (arrows(text), "before line 3" in text, "half done" in text) == (
        [(2, "import heavy")],
        True,
        False,
    )
    assert kernel.value("sys.modules.pop('heavy').ready")
    kernel.must_run("heavy.table.clear()")


def test_a_file_is_finished_or_named(kernel):
    cell = "held = []\nheld += (b'a' * 10**5 for _ in range(1300))\n"
    cell += (
        "for n in range(400):\n    with open(f'{n %% %d}.txt', 'w') as file:\n        for _ in range(%d):\n"
    )
    cell += "            held.append(b'a' * 10**5); time.sleep(0.002)\n        file.write('whole')"
    assert "incomplete" not in stopped(kernel, cell % (3, 20))
    assert [(kernel.folder / f"{n}.txt").read_text() for n in range(3)] == ["whole"] * 3
    assert re.search(r"incomplete: \S+/0\.txt", stopped(kernel, cell % (1, 9000)))


def test_a_log_that_stays_open_is_not_called_incomplete(kernel):
    text = stopped(
        kernel,
        "import logging\nhandler, notes = logging.FileHandler('run.log', 'w'), open('notes.txt', 'w')\n"
        "held = [time.sleep(0.001) or b'a' * 10**6 for _ in range(900)]",
    )
    kernel.must_run("handler.close(); notes.close()")
    assert re.search(r"Still open, [^:]*: \S+/notes.txt\.$", text, re.MULTILINE)
    assert "incomplete" not in text


def test_a_child_that_takes_the_memory_is_ended_and_named(kernel):
    (kernel.folder / "job.py").write_text(
        "import os, time\nopen('pid', 'w').write(str(os.getpid()))\n"
        "held = [time.sleep(0.005) or b'a' * 4 * 10**6 for _ in range(200)]\ntime.sleep(60)"
    )
    text = stopped(kernel, "!{sys.executable} job.py; touch went-on")
    pid = int((kernel.folder / "pid").read_text())
    assert re.search(rf"Process {pid} \(python\S* job.py\) had taken", text)
    wait_until(lambda: not is_running(pid), seconds=5)
    assert not (kernel.folder / "went-on").exists()
    pool = "def task(n):\n    return len([time.sleep(0.005) or np.ones(500_000) for _ in range(200)])\n"
    pool += "with multiprocessing.get_context('fork').Pool(1) as pool:\n    pool.map(task, [1])"
    assert "Worker process" in stopped(kernel, pool)


def test_a_pool_can_be_closed_though_its_worker_was_ended_while_it_held_a_lock(kernel):
    cell = """import threading
def grow():
    held = [time.sleep(0.005) or np.ones(500_000) for _ in range(200)]
def task(n):
    threading.Timer(0.1, grow).start()  # by then the worker holds the lock, and waits for a task
with multiprocessing.get_context('fork').Pool(1) as pool:
    pool.map(task, [1])
    time.sleep(20)"""
    assert "Worker process" in stopped(kernel, cell)
    kernel.must_run("block = b'a' * 120 * 10**6")


def test_threads_that_go_on_growing_are_stopped_too(kernel):
    stopped(
        kernel,
        "import threading\nheld, pool, go = [], ThreadPoolExecutor(2), threading.Event()\n"
        "def grow(): go.wait(); time.sleep(0.004); held.append(b'a' * 10**6)\n"
        "tasks = [pool.submit(grow) for _ in range(900)]\ngo.set()\n"
        "[task.result() for task in tasks]",
    )
    assert kernel.value("(pool.submit(len, held).result() < 400, tasks[-1].cancelled())") == (True, True)


@pytest.fixture(scope="module")
def second_kernel(tmp_path_factory):
    """It runs no threads, whose own heaps keep what they have freed."""
    folder = tmp_path_factory.mktemp("heap")
    with Kernel(folder, MEMGUARD_CACHE_DIR=str(folder / "store")) as kernel:
        kernel.must_run(SETUP)
        yield kernel


@pytest.mark.parametrize("every", [10, 1500], ids=["many small stretches", "one stretch"])
def test_freed_memory_can_be_used_at_once_and_only_once(second_kernel, every):
    """The first refusal moves the kernel to another of malloc's arenas, so the two cases use different ones."""
    kernel = emptied(second_kernel)
    fill = (
        f"rows = [b'a' * 10**5 for _ in range(1500)]; pin = rows[::{every}], [b'b' * 10**5 for _ in range(9)]"
    )
    refusal = "with contextlib.suppress(MemoryError): np.ones(10**8)"
    kernel.must_run(f"{fill}\n{refusal}\ndel rows\nprint(len(np.ones(140 * 10**6, 'u1')))")
    with Meter(kernel.pid) as meter:
        stopped(kernel, "np.ones(8_000_000).tolist()")
    assert meter.peak < kernel.limit + 80 * MB
    kernel.must_run("del pin\nrows = [np.ones(10_000) for _ in range(1400)]")
    stopped(kernel, "Dataset.from_dict({'v': rows})")
    kernel.must_run("del rows\nprint(len(np.ones(150 * 10**6, 'u1')))")


def test_the_arrows_and_figures_are_those_of_the_line_that_asked(kernel):
    text = stopped(
        kernel,
        "rows = 10\ndef make(count):\n    width = 2\n    return np.ones(count)\ntable = make(10**8)\nend = 1",
    )
    assert arrows(text) == [(5, "table = make(10**8)"), (4, "return np.ones(count)")]
    assert not re.search("memguard/|failed resolving|Other programs", text)
    inner = stopped(kernel, f"%%memguard --memory-limit {(kernel.limit - 100 * MB) // MB} MB\nnp.ones(10**8)")
    assert "asked for 800 MB" in inner
    assert f"a limit of {(kernel.limit - 100 * MB) // MB} MB" in inner


def test_a_gpus_error_and_an_interrupt_show_only_the_users_frames(kernel):
    text = kernel.run("def forward(batch):\n    raise RuntimeError('CUDA out of memory.')\nforward(1)").text
    assert ([line for line, _ in arrows(text)], "failed resolving" in text) == ([3, 2], False)
    kernel.start("Dataset.from_dict({'n': range(9999)}).map(lambda row: time.sleep(0.1))")
    kernel.finish(until=lambda execution: execution.of_type("display_data", "stream"))
    kernel.interrupt()
    execution = kernel.finish()
    assert (execution.error, re.findall(r"memguard/\S+\.py", execution.text)) == ("KeyboardInterrupt", [])


def test_it_is_on_at_once_and_after_a_reload(kernel):
    kernel.must_run("%memguard off")
    assert "Guard   off" in kernel.must_run("%memguard status").text
    stopped(kernel, f"%memguard on --memory-limit {kernel.limit}\nnp.ones(10**8)")
    stopped(kernel, "%reload_ext memguard\nnp.ones(10**8)")
    assert (
        f"Guard   on, with a limit of {kernel.limit / MB:.0f} MB" in kernel.must_run("%memguard status").text
    )


def test_working_code_does_not_meet_the_guard(kernel):
    kernel.must_run("kept = Dataset.map\nif os.fork() == 0: os._exit(0)")
    kernel.must_run(
        "assert pickle.loads(pickle.dumps(kept)) is Dataset.map\n"
        "with contextlib.suppress(ChildProcessError):\n    while True: os.wait()"
    )


def test_the_cap_follows_what_a_cell_can_reach(kernel):
    """Stand-ins: torch with CUDA started, TensorFlow with no GPU, and a library that would abort on a refusal."""
    for name in ("torch", "tensorflow", "polars"):
        install(
            kernel,
            name,
            "import types\nclass Thing: pass\ncuda = types.SimpleNamespace(is_initialized=lambda: True)",
        )
    kernel.must_run("_path = sys.path.pop(); sys.path.insert(0, _path)\nimport tensorflow, polars")
    room = "import resource; print(resource.getrlimit(resource.RLIMIT_DATA)[0] - "
    room += "1024 * int(open('/proc/self/status').read().split('VmData:')[1].split()[0]))"

    def is_capped(use):
        return 0 < int(kernel.must_run(f"{use}\n{room}").text) < 2 * ROOM + 100 * MB * os.cpu_count()

    try:
        kernel.must_run("tables = {'a': [polars.Thing()]}")
        assert (is_capped("tensorflow.Thing"), is_capped("tables")) == (True, False)
        kernel.must_run("import torch\nmodel = torch.Thing()\ndef predict(): return model")
        assert (is_capped("pd.DataFrame(np.ones(3))"), is_capped("predict()")) == (True, False)
    finally:
        kernel.must_run(
            "sys.path.pop(0)\nfor _name in ('torch', 'tensorflow', 'polars'): sys.modules.pop(_name, 0)"
        )


DELETING = """lost = []
for size in (9, 10**9, 9):
    try:
        np.ones(size, "u1")
    except Exception:
        if size < 0:
            raise
        lost.append(size)"""


@pytest.mark.parametrize("magic", ["", "%%time\n"])
def test_a_handler_that_only_sometimes_raises_is_not_run(kernel, magic):
    stopped(kernel, magic + DELETING)
    assert kernel.value("lost") == []


def test_a_librarys_own_kind_of_refusal_is_not_swallowed(kernel):
    kernel.must_run("open('wide.csv', 'w').write('a,b,c\\n' * 8_000_000)")
    cell = "try:\n    pd.read_csv('wide.csv', low_memory=False)\nexcept Exception:\n    pass"
    assert "was not run" in stopped(kernel, cell)


SKIPPING = "lost = []\ntry:\n    {}\nexcept Exception as error:\n    lost.append(str(error))"


@pytest.fixture(scope="module")
def photo(shared_kernel):
    """Its pixels fit the room, and its decoder does not."""
    image = Image.new("RGB", (6000, 6000), "red")
    image.save(shared_kernel.folder / "large.jpg", progressive=True, subsampling=0)
    image.save(shared_kernel.folder / "large.webp", method=0)


@pytest.mark.parametrize(
    ("name", "hides_errors"), [("large.jpg", False), ("large.jpg", True), ("large.webp", False)]
)
def test_a_shortage_in_a_codec_is_not_taken_for_a_broken_image(photo, kernel, name, hides_errors):
    kernel.must_run(
        f"from PIL import Image, ImageFile\nImageFile.LOAD_TRUNCATED_IMAGES = {hides_errors}\nred = None"
    )
    execution = kernel.run(SKIPPING.format(f"red = Image.open({name!r}).getpixel((5999, 5999))[0] > 250"))
    assert (execution.error, *kernel.value("(lost, red)")) in [("MemoryError", [], None), (None, [], True)]


@pytest.mark.parametrize("arguments", ["'old.jpg', progressive=True, subsampling=0", "'old.webp', method=0"])
def test_a_shortage_in_a_codec_leaves_no_empty_file(kernel, arguments):
    kernel.must_run("from PIL import Image\nphoto = Image.new('RGB', (6000, 6000), 'red')")
    execution = kernel.run(SKIPPING.format(f"photo.save({arguments})"))
    assert kernel.value("lost") == []
    path = kernel.folder / arguments.split("'")[1]
    if not path.exists():  # Pillow removes a new file whose save is stopped
        assert execution.error == "MemoryError"
    elif path.stat().st_size:
        with Image.open(path) as saved:
            assert saved.size == (6000, 6000)
    else:
        assert f"incomplete: {path}" in execution.text


def test_opencvs_refusal_is_not_swallowed(kernel):
    pytest.importorskip("cv2")
    kernel.must_run("import cv2")
    assert "asked for 1.2 GB" in stopped(
        kernel, SKIPPING.format("cv2.resize(np.zeros((9, 9, 3), 'u1'), (20_000, 20_000))")
    )


def test_a_last_native_call_that_passes_the_limit_ends_the_cell_in_an_error(kernel):
    cell = "import mmap\nshared = np.frombuffer(mmap.mmap(-1, 300 * 10**6), 'u1')\nshared[:] = 1"
    assert "past a limit" in stopped(kernel, cell)


RECOVERING = {
    "a loop": "kept = []\nfor _ in range(900):\n    try:\n        kept.append(np.ones(100_000))\n"
    "    except MemoryError:\n        kept.clear()",
    "a thread": "with ThreadPoolExecutor(1) as pool:\n    try:\n        pool.submit(np.ones, 10**8).result()\n"
    "    except MemoryError:\n        pass",
    "a thread whose result is read later": "task = ThreadPoolExecutor(1).submit(np.ones, 10**8)\ntime.sleep(0.3)\n"
    "try:\n    task.result()\nexcept MemoryError:\n    pass\nend = 1",
    "two threads, of which the later is read": "pool = ThreadPoolExecutor(2)\nfirst = pool.submit(np.ones, 10**8)\n"
    "first.exception()\ntry:\n    pool.submit(np.ones, 10**8).result()\nexcept MemoryError:\n    pass\nend = 1",
    "lines that are not traced while a pool keeps it": "task = ThreadPoolExecutor(1).submit(np.ones, 10**8)\n"
    "until = time.monotonic() + 20\nwhile not sys.gettrace():\n    assert time.monotonic() < until\n"
    "while sys.gettrace():\n    assert time.monotonic() < until\ntry:\n    task.result()\nexcept MemoryError:\n    pass",
    "suppress on one line": "with contextlib.suppress(MemoryError): np.ones(10**8)\n"
    "with contextlib.suppress(MemoryError): b'a' * 10**9\nend = 1",
    "an error that is only made": "errors = pickle.loads(pickle.dumps([RuntimeError('Cannot allocate memory')]))\nerrors",
}


@pytest.mark.parametrize("cell", RECOVERING.values(), ids=RECOVERING)
def test_a_cell_that_has_lost_nothing_ends_well(kernel, cell):
    assert not kernel.run(cell).error


@pytest.mark.parametrize("reading", ["pass", "task.result()"])
def test_a_refusal_that_a_pool_keeps_is_not_lost(kernel, reading):
    cell = "task = ThreadPoolExecutor(1).submit(np.ones, 10**8)\ntask.exception()\n"
    assert "asked for 800 MB" in stopped(kernel, f"{cell}try:\n    {reading}\nexcept Exception:\n    pass")


def test_a_broad_handler_is_not_run_for_a_refusal_that_a_pool_hands_to_it(kernel):
    for _ in range(3):  # the monitor's own signal is sometimes in time
        stopped(kernel, SKIPPING.format("ThreadPoolExecutor(1).submit(np.ones, 10**8).result()"))
        assert kernel.value("lost") == []


def test_an_error_from_another_process_quotes_the_right_line(kernel):
    kernel.must_run("x = 1\n\ndef invert(row):\n    n = row['n']\n    return {'v': 1 / n}")
    text = kernel.run(
        "import memguard; memguard.map(Dataset.from_dict({'n': [1, 0]}), invert, engine='workers')"
    ).text
    assert arrows(text)[-1] == (5, "return {'v': 1 / n}")
