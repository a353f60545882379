"""From a seed to a case: a notebook's source, the call, and what happens between two calls.

Every notebook has `step(n, key)`, which holds the behaviour; `f`, the mapped function that calls it;
and `look()`, which gives the objects that `step` uses as plain values.
"""

import random
import textwrap
from dataclasses import dataclass, replace

from benchmarks.answer_effects import EFFECTS, FRESH
from benchmarks.answer_places import ACTIONS, BATCH, EDIT_EACH, KEYS, OBJECTS, PLACES, PURE, Place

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
    "import random, re, threading, time\nimport numpy as np\nSHIFT = 0"
)
_EDITS = ("value", "value", "code", "batch_size", "data", "data under the same fingerprint")
EFFECT = "has an effect"
_OTHERS_FINISH = (
    1.0  # seconds before an interrupt, by which plain datasets' other processes have no rows left
)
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
    stop_row: int
    is_long: bool  # it is made to go as a long job does

    @property
    def keeps_state(self):
        return self.what not in (*PURE, BATCH)

    @property
    def interleaves(self):
        """Plain datasets' own processes write their lines in no set order."""
        return "num_proc" in self.arguments

    @property
    def calls(self):
        return 2 if self.stop or self.edit else 1

    def __str__(self):
        arguments = {**self.arguments, "engine": self.engine}
        words = [self.where, self.what, self.rarity, self.kind, *(f"{k}={v}" for k, v in arguments.items())]
        words += ["skips"] * bool(self.bad_rows) + [f"stopped by {self.stop}"] * bool(self.stop)
        words += ["new kernel"] * self.restarts + [f"edit: {self.edit}"] * bool(self.edit)
        return ", ".join(words + ["small job"] * (not self.is_long))


def _where_and_what(draw):
    """Half have a library's effect. Of the rest a third are pure, since only those show what caution costs."""
    if draw.random() < 0.5:
        return draw.choice(list(EFFECTS)), EFFECT
    share = draw.random()
    if share < 0.03:
        return "memo", "pure lru_cache"
    if share < 0.06:
        return draw.choice(["numpy array", "memmap"]), "lookup table"
    if share < 0.3:
        return draw.choice(list(PLACES)), draw.choice([name for name in ACTIONS if name in PURE])
    if share < 0.38:
        return draw.choice(list(PLACES)), BATCH
    if share < 0.72:
        return draw.choice(list(PLACES)), draw.choice([name for name in ACTIONS if name not in PURE])
    where = draw.choice([name for name in OBJECTS if name != "memo"])
    return where, draw.choice([name for name in OBJECTS[where][2] if name not in PURE])


def _step(where, what, draw):
    """The source of `step` and `look`, and an edit to a value that they use."""
    if what == EFFECT:
        effect = EFFECTS[where]
        step = "def step(n, key):\n" + textwrap.indent(f"{effect.body}\nreturn key", "    ")
        return f"{FRESH}\n{effect.setup}\n{step}\ndef look():\n    return {effect.look}", "SHIFT += 1"
    if where in OBJECTS:
        setup, look, bodies = OBJECTS[where]
        place, initial, body, edit = Place(setup, "state"), "", bodies[what], ""
        if what == "lookup table":
            place, edit = Place(f"{setup}\nstate[:] = range({KEYS})", "state"), EDIT_EACH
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
    check = "".join(f"    if {when}:\n        {statement}\n" for when, statement in checks)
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
    rows = draw.randrange(300, 340) if what == EFFECT else draw.randrange(1400, 1700)
    batched = what == BATCH or draw.random() < 0.45
    late, stop_row = draw.randrange(rows * 2 // 3, rows), draw.randrange(rows // 2, rows)
    arguments = {"batched": True} if batched else {}
    if batched and draw.random() < 0.8:
        arguments["batch_size"] = draw.choice([64, 100, 250])
    if not batched and kind == "map" and draw.random() < 0.3:
        arguments["writer_batch_size"] = 100
    if draw.random() < 0.3:
        arguments["num_proc"] = draw.choice([2, 3])
    engine = draw.choices(["auto", "workers", "kernel"], [90, 8, 2])[0]
    bad_rows = tuple(sorted(draw.sample(range(rows), draw.randint(1, 3)))) if draw.random() < 0.2 else ()
    stop = draw.choice(STOPS[bool(bad_rows) :]) if draw.random() < 0.35 else None
    edits = [edit for edit in _EDITS if batched or edit != "batch_size"]
    edits += ["batch_size"] * 3 * (what == BATCH) + ["failing rows mended"] * 3 * bool(bad_rows)
    edit = draw.choice(edits) if draw.random() < (0.2 if what not in (*PURE, BATCH) else 0.4) else None
    restarts, on_disk = bool(stop or edit) and draw.random() < 0.5, bool(edit) or draw.random() < 0.5

    wait = (
        f"time.sleep({_OTHERS_FINISH}); " if stop == "KeyboardInterrupt" and "num_proc" in arguments else ""
    )
    checks = [(f"n == {stop_row} and not os.path.exists('go')", f"{wait}raise {stop}('stop')")] * bool(stop)
    checks += [(f"n in {bad_rows} and not os.path.exists('mended')", "raise ValueError(n)")] * bool(bad_rows)
    step, value_edit = _step(where, what, draw)
    test, usual = RARITIES[rarity].replace("LATE", str(late)), draw.choice(["1", "key"])
    function = _function(kind, batched, what, test, usual, checks)
    edit_source = {"value": value_edit, "code": function.replace("+ SHIFT", "+ SHIFT + 1")}.get(edit, "")
    return Case(
        *(seed, where, what, rarity, kind, arguments, engine, rows, on_disk, bad_rows, stop, edit, restarts),
        source=f"{_IMPORTS}\nROWS = {rows}\n{step}\n{function}\n",
        edit_source=edit_source,
        stop_row=stop_row,
        is_long=draw.random() < 0.75,
    )


def control_for(case):
    """The same call, with a function that uses nothing but its row."""
    function = _function(case.kind, case.arguments.get("batched"), None, "False", "key", [])
    source = f"SHIFT = 0\nstep = None\ndef look():\n    return None\n{function}\n"
    return replace(case, source=source, bad_rows=(), stop=None, edit=None, restarts=False, is_long=True)
