"""Work to be stopped at a random moment. Each case has its library, the megabytes that it takes, and three cells.

The first prepares it, the second is stopped, and the third fails if the stop did harm that its error did not name. There,
`said` is that error's text, and is empty if the work ended well.
"""

from typing import NamedTuple


class Case(NamedTuple):
    library: str
    megabytes: int
    prepare: str
    work: str
    check: str


def _importing(module, megabytes, use):
    return Case(module.partition(".")[0], megabytes, "", f"import {module}", f"import {module}\n{use}")


IMPORTS = [
    _importing("torch", 130, "torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()"),
    _importing("scipy.stats", 40, "assert scipy.stats.norm.cdf(0) == 0.5"),
    _importing("sklearn.ensemble", 25, "sklearn.ensemble.RandomForestClassifier(2).fit([[0], [1]], [0, 1])"),
    _importing(
        "matplotlib.pyplot", 20, "matplotlib.pyplot.figure().savefig('plot.png'); matplotlib.pyplot.close()"
    ),
    _importing("sympy", 30, "assert sympy.sqrt(8) ** 2 == 8"),
    _importing("networkx", 15, "assert networkx.shortest_path(networkx.path_graph(3), 0, 2) == [0, 1, 2]"),
    _importing("cv2", 10, "assert cv2.resize(np.ones((4, 4)), (2, 2)).shape == (2, 2)"),
    _importing("duckdb", 10, "assert duckdb.sql('select 42').fetchall() == [(42,)]"),
    _importing("aiohttp.web", 8, "aiohttp.web.Application()"),
    _importing("jedi", 8, "jedi.Script('x = 1').get_names()"),
    _importing("notebook.notebookapp", 15, "notebook.notebookapp.NotebookApp.class_trait_names()"),
    _importing("hypothesis.strategies", 8, "hypothesis.strategies.integers().validate()"),
]

_FILES = """paths = [f'part{n}.%s' for n in range(%d)]
for path in paths:
    with open(path, 'w') as file: file.write('old')
table = pd.DataFrame({'n': np.arange(%d), 'v': 0.5}); held = []"""
_WHOLE = """for path in paths:
    with open(path, 'rb') as file: is_old = file.read(4) == b'old'
    assert (is_old and said) or path in said or len(%s) == len(table), path"""


def _writing(library, suffix, write, read):
    """Twelve files, with memory rising between them and inside each write."""
    work = f"for path in paths:\n    held.append(np.ones(500_000))\n    {write}"
    return Case(library, 50, _FILES % (suffix, 12, 20_000), work, _WHOLE % read)


WRITES = [
    _writing("pandas", "csv", "table.to_csv(path)", "pd.read_csv(path)"),
    _writing("pandas", "parquet", "table.to_parquet(path)", "pd.read_parquet(path)"),
    _writing("numpy", "npz", "np.savez_compressed(path, table.values)", "np.load(path)['arr_0']"),
    _writing("torch", "pt", "torch.save(torch.tensor(table.values), path)", "torch.load(path)"),
    _writing(
        "json",
        "jsonl",
        "with open(path, 'w') as file:\n        for n in range(len(table)):\n"
        "            held.append(b'%d' % n * 10)\n            file.write(f'{n}\\n')",
        "open(path).readlines()",
    ),
    Case(
        "pandas",
        60,
        _FILES % ("csv", 1, 300_000),
        "table.to_csv(paths[0], chunksize=10**6)",
        _WHOLE % "pd.read_csv(path)",
    ),
    Case(
        "pickle",
        60,
        _FILES % ("pickle", 1, 400_000) + "; rows = table.values.tolist()",
        "with open(paths[0], 'wb') as file:\n    pickle.dump(rows, file)",
        _WHOLE % "pd.read_pickle(path)",
    ),
]


def _stepping(optimizer, megabytes):
    """Every layer gets the same gradient, so all the weights stay equal unless a step is half done."""
    prepare = f"""weights = [torch.nn.Parameter(torch.ones(2_000_000)) for _ in range(8)]
for weight in weights: weight.grad = torch.ones_like(weight)
optimizer = torch.optim.{optimizer}; held = []"""
    work = "for _ in range(4):\n    optimizer.step()\n    held.append(torch.ones(2_000_000))"
    check = (
        "optimizer.step()\nassert 'optimizer' in said or len({weight[0].item() for weight in weights}) == 1"
    )
    return Case("torch", megabytes, prepare, work, check)


STEPS = [
    _stepping("AdamW(weights)", 170),
    _stepping("Adam(weights, amsgrad=True, foreach=True)", 260),
    _stepping("SGD(weights, 0.1, momentum=0.9)", 100),
    _stepping("RMSprop(weights, momentum=0.9)", 170),
    _stepping("NAdam(weights)", 170),
]

_TASK = """import multiprocessing, concurrent.futures as futures, psutil
held, done, forks = [], None, multiprocessing.get_context('fork')
def task(n):
    held.append(np.ones(500_000)); time.sleep(0.005)
    return n
with open('job.py', 'w') as file:
    file.write('import time\\nheld = [time.sleep(0.005) or b"a" * 4_000_000 for _ in range(50)]\\ntime.sleep(0.2)\\nprint(*range(50))')"""
_ALL_DONE = """assert said or done == list(range(50))
if said:
    count = len(held); time.sleep(0.1)
    assert len(held) == count, 'it runs on'
    assert not [child for child in psutil.Process().children(True) if 'job.py' in child.name() + str(child.status() != 'zombie' and child.cmdline())]
with forks.Pool(1) as pool: assert pool.map(abs, [-1]) == [1]"""

POOLS = [
    Case("multiprocessing", 200, _TASK, work, _ALL_DONE)
    for work in (
        "with forks.Pool(2) as pool:\n    done = pool.map(task, range(50))",
        "with futures.ProcessPoolExecutor(2, forks) as pool:\n    done = list(pool.map(task, range(50)))",
        "with futures.ThreadPoolExecutor(3) as pool:\n    done = [each.result() for each in [pool.submit(task, n) for n in range(50)]]",
        "done = list(map(int, subprocess.run([sys.executable, 'job.py'], capture_output=True).stdout.split()))",
        "!{sys.executable} job.py > out.txt\ndone = list(map(int, open('out.txt').read().split()))",
    )
]

_LOADER = """import contextlib, random
sizes, kept, broken = [random.randrange(10**6, 4 * 10**6) for _ in range(60)], [], []
def load(size):
    return %s
def or_none(size):
    try:
        return load(size)
    except Exception:
        return None"""
_ONE_HUGE = "\nsizes[random.randrange(60)] = 500 * 10**6"
_NONE_LOST = "assert not broken\nassert said or (len(kept) == 60 and all(each is not None for each in kept))"

LOOPS = [
    Case(library, 150, _LOADER % load + huge, work, _NONE_LOST)
    for library, load in (
        ("numpy", "np.ones(size, 'u1')"),
        ("json", "b'a' * size"),
        ("torch", "torch.ones(size // 4)"),
    )
    for huge in ("", _ONE_HUGE)
    for work in (
        "for size in sizes:\n    try:\n        kept.append(load(size))\n    except Exception:\n        broken.append(size)",
        "for size in sizes:\n    try:\n        kept.append(load(size))\n    except:\n        continue",
        "for size in sizes:\n    with contextlib.suppress(Exception):\n        kept.append(load(size))",
        "kept = [or_none(size) for size in sizes]",
    )
]

KINDS = {"imports": IMPORTS, "writes": WRITES, "steps": STEPS, "pools": POOLS, "loops": LOOPS}
