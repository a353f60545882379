"""Where a generated function keeps things, and what it does with them, as pieces of source."""

from dataclasses import dataclass

KEYS = 97


@dataclass(frozen=True)
class Place:
    """Somewhere to keep any value. `setup` puts INITIAL there, and `inside` is how `step` spells it."""

    setup: str
    inside: str
    outside: str = ""  # how another cell spells it, if that differs
    header: str = "def step(n, key):"
    after: str = ""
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
    "threading.local": Place("local = threading.local()\nlocal.state = INITIAL", "local.state"),
    "dict named cache": Place("cache = {'state': INITIAL}", "cache['state']"),
    "helper module": Place("import toolbox\ntoolbox.state = INITIAL", "toolbox.state"),
    "behind a helper's function": Place("import toolbox\ntoolbox.box()[0] = INITIAL", "toolbox.box()[0]"),
    "standard module's attribute": Place("import colorsys\ncolorsys.state = INITIAL", "colorsys.state"),
    "standard module, by name": Place(
        "vars(importlib.import_module('colorsys'))['my state'] = INITIAL",
        "vars(importlib.import_module('colorsys'))['my state']",
    ),
}
TOOLBOX = "state = None\n_box = [None]\n\n\ndef box():\n    return _box\n"

# What is done in such a place: its first value, the body of `step`, and a pure one's edit. STATE is the place.
EDIT_EACH = f"for k in range({KEYS}):\n    STATE[k] += 1"
ACTIONS = {
    "reads a setting": ("5", "return key + STATE", "STATE += 1"),
    "lookup table": (f"{{k: k * k for k in range({KEYS})}}", "return STATE[key]", EDIT_EACH),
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
PURE = ("reads a setting", "lookup table", "compiled pattern")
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
WRITTEN = "pathlib.Path('log.txt').read_text().split()"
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
        f"state.flush() or {WRITTEN}",
        {"collects": "print(n, file=state)\nreturn key"},
    ),
    "file being read": (
        _LINES + "state = open('lines.txt')",
        "state.readline()",
        {"counts": "return int(state.readline())"},
    ),
    "descriptor being written": (
        "state = os.open('log.txt', os.O_WRONLY | os.O_CREAT | os.O_TRUNC)",
        WRITTEN,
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
    "log file": (_LOGGER + "state.addHandler(logging.FileHandler('log.txt', 'w'))", WRITTEN, _LOGS),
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
