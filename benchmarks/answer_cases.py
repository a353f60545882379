"""From a seed to a case: a notebook's source, the call, and what happens between two calls.

Every notebook has `step(n, key)`, which holds the behaviour; `f`, the mapped function that calls it;
and `look()`, which gives the objects that `step` uses as plain values.
"""

import random
import textwrap
from dataclasses import dataclass, replace

KEYS = 97


@dataclass(frozen=True)
class Place:
    """Somewhere to keep any value. `setup` puts INITIAL there, and `inside` is how `step` spells it."""

    setup: str
    inside: str
    outside: str = ""  # how another cell spells it, if that differs
    header: str = "def step(n, key):"
    after: str = ""
    pickles: bool = True  # so that plain datasets can send it to its own processes
    hidden: bool = False  # from any inspection
    lazy: bool = False  # made on first use


def _behind(decorator):
    return Place(f"@{decorator}\ndef shared():\n    return [INITIAL]", "shared()[0]", lazy=True)


PLACES = {
    "global": Place("state = INITIAL", "state", header="def step(n, key):\n    global state"),
    "closure": Place(
        "",
        "state",
        "step.__closure__[0].cell_contents",
        "def make(state):\n    def step(n, key):\n        nonlocal state",
        "    return step\nstep = make(INITIAL)",
    ),
    "attribute": Place(
        "",
        "self.state",
        "step.state",
        "class Step:\n    def __init__(self):\n        self.state = INITIAL\n    def __call__(self, n, key):",
        "step = Step()",
    ),
    "slot": Place("class Box:\n    __slots__ = ('state',)\nbox = Box()\nbox.state = INITIAL", "box.state"),
    "class attribute": Place("class Box:\n    state = INITIAL", "Box.state"),
    "default argument": Place("", "box[0]", "step.__defaults__[0][0]", "def step(n, key, box=[INITIAL]):"),
    "function attribute": Place("", "step.state", after="step.state = INITIAL"),
    "functools.cache": _behind("functools.cache"),
    "lru_cache": _behind("functools.lru_cache(maxsize=1)"),
    "cached_property": Place(
        "class Box:\n    @functools.cached_property\n    def state(self):\n        return INITIAL\nbox = Box()",
        "box.state",
        lazy=True,
    ),
    "threading.local": Place(
        "local = threading.local()\nlocal.state = INITIAL", "local.state", pickles=False
    ),
    "dict named cache": Place("cache = {'state': INITIAL}", "cache['state']"),
    "helper module": Place("import toolbox\ntoolbox.state = INITIAL", "toolbox.state"),
    "behind a helper's function": Place("import toolbox\ntoolbox.box()[0] = INITIAL", "toolbox.box()[0]"),
    "standard module's attribute": Place(
        "import colorsys\ncolorsys.state = INITIAL", "colorsys.state", hidden=True
    ),
    "standard module, by name": Place(
        "vars(importlib.import_module('colorsys'))['my state'] = INITIAL",
        "vars(importlib.import_module('colorsys'))['my state']",
        hidden=True,
    ),
}
TOOLBOX = "state = None\n_box = [None]\n\n\ndef box():\n    return _box\n"

# What is done in such a place: its first value, the body of `step`, and a pure one's edit. STATE is the place.
_EDIT_EACH = f"for k in range({KEYS}):\n    STATE[k] += 1"
ACTIONS = {
    "reads a setting": ("5", "return key + STATE", "STATE += 1"),
    "lookup table": (f"{{k: k * k for k in range({KEYS})}}", "return STATE[key]", _EDIT_EACH),
    "compiled pattern": (
        "re.compile('[1-4]')",
        "return len(STATE.findall(str(n)))",
        "STATE = re.compile('[3-9]')",
    ),
    "counts": ("0", "STATE += 1\nreturn STATE", ""),
    "numbers keys": ("{}", "return STATE.setdefault(key, len(STATE))", ""),
    "drops duplicates": ("set()", "new = key not in STATE\nSTATE.add(key)\nreturn int(new)", ""),
    "carries a row": ("-1", "last, STATE = STATE, n\nreturn last", ""),
    "collects": ("[]", "STATE.append(n)\nreturn key", ""),
    "tallies": ("collections.Counter()", "STATE[key] += 1\nreturn key", ""),
}
PURE = ("reads a setting", "lookup table", "compiled pattern", "pure lru_cache")
BATCH = "depends on its batch"

_ARRAY_ACTIONS = {
    "lookup table": "return int(state[key])",
    "counts": "state[0] += 1\nreturn int(state[0])",
    "numbers keys": "if not state[key]:\n    state[key] = state.max() + 1\nreturn int(state[key])",
    "drops duplicates": "new = not state[key]\nstate[key] = 1\nreturn int(new)",
    "carries a row": "last, state[0] = state[0], n\nreturn int(last)",
    "tallies": "state[key] += 1\nreturn key",
}
_NEXT = {"counts": "return next(state)"}
_LINES = "with open('lines.txt', 'w') as file:\n    file.writelines(f'{k:07}\\n' for k in range(9999))\n"
_WRITTEN = "pathlib.Path('log.txt').read_text().split()"
_LOGGER = "state = logging.getLogger('job')\nstate.propagate = False\n"
_LOGS = {"collects": "state.warning('%d', n)\nreturn key"}

# Objects that are state of their own: the setup, what `look` returns, and the bodies of `step`.
OBJECTS = {
    "numpy array": (f"state = np.zeros({KEYS}, int)", "state.tolist()", _ARRAY_ACTIONS),
    "memmap": (f"state = np.memmap('map.bin', int, 'w+', shape={KEYS})", "state.tolist()", _ARRAY_ACTIONS),
    "itertools.count": ("state = itertools.count()", "next(state)", _NEXT),
    "iterator": ("state = iter(list(range(9999)))", "next(state)", _NEXT),
    "generator": ("state = (k * 5 for k in range(10**9))", "next(state)", _NEXT),
    "hashlib": (
        "state = hashlib.sha256()",
        "state.hexdigest()",
        {
            "collects": "state.update(b'%d' % n)\nreturn key",
            "carries a row": "state.update(b'%d' % n)\nreturn state.digest()[0]",
        },
    ),
    "SimpleQueue": (
        "state = queue.SimpleQueue()",
        "[state.get() for _ in range(state.qsize())]",
        {"collects": "state.put(n)\nreturn key", "counts": "state.put(n)\nreturn state.qsize()"},
    ),
    "file being written": (
        "state = open('log.txt', 'w')",
        f"state.flush() or {_WRITTEN}",
        {"collects": "print(n, file=state)\nreturn key"},
    ),
    "file being read": (
        _LINES + "state = open('lines.txt')",
        "state.readline()",
        {"counts": "return int(state.readline())"},
    ),
    "descriptor being written": (
        "state = os.open('log.txt', os.O_WRONLY | os.O_CREAT | os.O_TRUNC)",
        _WRITTEN,
        {"collects": "os.write(state, b'%d ' % n)\nreturn key"},
    ),
    "descriptor being read": (
        _LINES + "state = os.open('lines.txt', os.O_RDONLY)",
        "os.lseek(state, 0, os.SEEK_CUR)",
        {"counts": "return int(os.read(state, 8))"},
    ),
    "log handler": (
        _LOGGER + "state.addHandler(logging.handlers.BufferingHandler(10**6))",
        "[record.getMessage() for record in state.handlers[0].buffer]",
        _LOGS,
    ),
    "log file": (_LOGGER + "state.addHandler(logging.FileHandler('log.txt', 'w'))", _WRITTEN, _LOGS),
    "random module": ("random.seed(1)", "random.random()", {"draws": "return random.randrange(999)"}),
    "random.Random": ("state = random.Random(1)", "state.random()", {"draws": "return state.randrange(999)"}),
    "np.random": ("np.random.seed(1)", "np.random.rand()", {"draws": "return int(np.random.randint(999))"}),
    "numpy Generator": (
        "state = np.random.default_rng(1)",
        "state.random()",
        {"draws": "return int(state.integers(999))"},
    ),
    "memo": (
        "@functools.lru_cache(maxsize=64)\ndef square(key):\n    return key * key",
        "None",
        {"pure lru_cache": "return square(key)"},
    ),
}

# Which rows reach `step`. LATE is a row in the last third.
RARITIES = {
    "every row": "True",
    "one row in ten": "n % 10 == 3",
    "one row in 200": "n % 200 == 77",
    "the late rows": "n >= LATE",
    "three late rows": f"n in (LATE - 3 * {KEYS}, LATE - {KEYS}, LATE)",
    "one late row": "n == LATE",
}
_IMPORTS = (
    "import collections, functools, hashlib, importlib, itertools, logging.handlers, os, pathlib, queue\n"
    "import random, re, threading\nimport numpy as np\nSHIFT = 0"
)
_EDITS = ("value", "value", "code", "batch_size", "data", "data under the same fingerprint")
STOPS = ("LookupError", "KeyboardInterrupt")


@dataclass(frozen=True)
class Case:
    seed: int
    where: str
    what: str
    rarity: str
    kind: str
    arguments: dict  # those of datasets
    engine: str
    rows: int
    on_disk: bool
    bad_rows: tuple  # they fail, under on_error="skip"
    stop: str | None  # what ends the first call
    edit: str | None
    restarts: bool  # the second call is in a new kernel
    source: str
    edit_source: str

    @property
    def keeps_state(self):
        return self.what not in (*PURE, BATCH)

    @property
    def place(self):
        return PLACES.get(self.where, Place("", "state", pickles=self.where != "memmap"))

    @property
    def interleaves(self):
        """Plain datasets' own processes would write their lines in no set order."""
        return "num_proc" in self.arguments and _WRITTEN in self.source

    @property
    def calls(self):
        return 2 if self.stop or self.edit else 1

    def __str__(self):
        arguments = {**self.arguments, "engine": self.engine}
        words = [self.where, self.what, self.rarity, self.kind, *(f"{k}={v}" for k, v in arguments.items())]
        words += ["skips"] * bool(self.bad_rows) + [f"stopped by {self.stop}"] * bool(self.stop)
        words += ["new kernel"] * self.restarts + [f"edit: {self.edit}"] * bool(self.edit)
        return ", ".join(words)


def _where_and_what(draw):
    """About a third are pure, since only those show what caution costs."""
    share = draw.random()
    if share < 0.03:
        return "memo", "pure lru_cache"
    if share < 0.06:
        return draw.choice(["numpy array", "memmap"]), "lookup table"
    if share < 0.3:
        return draw.choice(list(PLACES)), draw.choice([name for name in ACTIONS if name in PURE])
    if share < 0.38:
        return draw.choice([name for name, place in PLACES.items() if place.pickles]), BATCH
    if share < 0.72:
        return draw.choice(list(PLACES)), draw.choice([name for name in ACTIONS if name not in PURE])
    where = draw.choice([name for name in OBJECTS if name != "memo"])
    return where, draw.choice([name for name in OBJECTS[where][2] if name not in PURE])


def _step(where, what, draw):
    """The source of `step` and `look`, and an edit to a value that they use."""
    if where in OBJECTS:
        setup, look, bodies = OBJECTS[where]
        place, initial, body, edit = Place(setup, "state"), "", bodies[what], ""
        if what == "lookup table":
            place, edit = Place(f"{setup}\nstate[:] = range({KEYS})", "state"), _EDIT_EACH
    else:
        place = PLACES[where]
        initial, body, edit = ACTIONS["reads a setting" if what == BATCH else what]
        look = place.outside or place.inside
    margin = " " * (8 if "\n    def " in place.header else 4)
    lines = [place.setup, place.header, textwrap.indent(body.replace("STATE", place.inside), margin)]
    lines += [place.after, f"def look():\n    return {look}"]
    lines += ["look()"] * (place.lazy and draw.random() < 0.5)
    source = "\n".join(filter(None, lines)).replace("INITIAL", initial)
    return source, edit.replace("STATE", place.outside or place.inside) or "SHIFT += 1"


def _function(kind, batched, what, test, usual, checks):
    """Rows fail before any state is touched, so that leaving them out has one meaning."""
    check = "".join(f"    if {when}:\n        raise {error}\n" for when, error in checks)
    value = "step(n, key) + sum(batch['n']) // 7" if what == BATCH else "step(n, key)"
    value = f"({value} if {test} else {usual}) + SHIFT"
    if not batched:
        answer = "{'value': value}" if kind == "map" else "value % 3 != 0"
        return (
            f"def f(row):\n    n, key = row['n'], row['key']\n{check}    value = {value}\n    return {answer}"
        )
    answer = "{'value': values}" if kind == "map" else "[value % 3 != 0 for value in values]"
    if kind == "map" and what == "drops duplicates":
        answer = "{name: list(itertools.compress(batch[name], values)) for name in ('n', 'key')}"
    check = check and "    for n in batch['n']:\n" + textwrap.indent(check, "    ")
    values = f"[{value} for n, key in zip(batch['n'], batch['key'])]"
    return f"def f(batch):\n{check}    values = {values}\n    return {answer}"


def case_for(seed):
    draw = random.Random(seed)
    where, what = _where_and_what(draw)
    rarity, kind = draw.choice([*RARITIES, "every row"]), draw.choice(["map", "map", "filter"])
    rows, batched = draw.randrange(1400, 1700), what == BATCH or draw.random() < 0.45
    late, stop_row = draw.randrange(rows * 2 // 3, rows), draw.randrange(rows // 2, rows)
    arguments = {"batched": True} if batched else {}
    if batched and draw.random() < 0.8:
        arguments["batch_size"] = draw.choice([64, 100, 250])
    if draw.random() < 0.3:
        arguments["num_proc"] = draw.choice([2, 3])
    engine = draw.choices(["auto", "workers", "kernel"], [80, 15, 5])[0]
    bad_rows = tuple(sorted(draw.sample(range(rows), draw.randint(1, 3)))) if draw.random() < 0.2 else ()
    stop = draw.choice(STOPS[bool(bad_rows) :]) if draw.random() < 0.22 else None
    edits = [edit for edit in _EDITS if batched or edit != "batch_size"]
    edits += ["batch_size"] * 3 * (what == BATCH) + ["failing rows mended"] * 3 * bool(bad_rows)
    edit = draw.choice(edits) if draw.random() < (0.2 if what not in (*PURE, BATCH) else 0.4) else None
    restarts, on_disk = bool(stop or edit) and draw.random() < 0.5, bool(edit) or draw.random() < 0.5

    checks = [(f"n == {stop_row} and not os.path.exists('go')", f"{stop}('stop')")] * bool(stop)
    checks += [(f"n in {bad_rows} and not os.path.exists('mended')", "ValueError(n)")] * bool(bad_rows)
    step, value_edit = _step(where, what, draw)
    test, usual = RARITIES[rarity].replace("LATE", str(late)), draw.choice(["1", "key"])
    function = _function(kind, batched, what, test, usual, checks)
    edit_source = {"value": value_edit, "code": function.replace("+ SHIFT", "+ SHIFT + 1")}.get(edit, "")
    return Case(
        *(seed, where, what, rarity, kind, arguments, engine, rows, on_disk, bad_rows, stop, edit, restarts),
        source=f"{_IMPORTS}\n{step}\n{function}\n",
        edit_source=edit_source,
    )


def control_for(case):
    """The same call, with a function that uses nothing but its row."""
    function = _function(case.kind, case.arguments.get("batched"), None, "False", "key", [])
    source = f"SHIFT = 0\nstep = None\ndef look():\n    return None\n{function}\n"
    return replace(case, source=source, bad_rows=(), stop=None, edit=None, restarts=False)
