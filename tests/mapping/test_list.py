"""Which functions count as pure, and what the others are told."""

import collections
import json
import os
import re
import sqlite3
import time
import unicodedata
import uuid
from os import environ
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import memguard
from tests.helpers import numbers, saved

pytestmark = pytest.mark.usefixtures("small_chunks")
TABLE, PATTERN = pd.DataFrame({"a": range(50)}), re.compile(r"\d")


def imports_inside(n):
    from math import floor

    return floor(n)


def imports_a_stranger_inside(n):
    import shelve

    return shelve.__name__


def assigns_to_a_module(n):
    if n < 0:
        json.flag = n


def helper_of_a_helper(n):
    return [sqlite3.sqlite_version for _ in range(n)][:1]


PURE = {
    "text": lambda n: PATTERN.sub("", unicodedata.normalize("NFC", json.dumps(n))),
    "tables": lambda n: int(TABLE.loc[n, "a"] + np.linalg.norm([n])),
    "paths": lambda n: os.path.exists(str(n)) or Path(__file__).read_text()[:1] == "",
    "own objects": lambda n: collections.Counter(str(n)).most_common(1)[0][0],
    "own generator": lambda n: np.random.default_rng(n).random(),
    "sleep": lambda n: time.sleep(0),
    "import": imports_inside,
}
AS_WRITTEN = {
    "uses os.environ": lambda n: n < 0 and os.environ.pop("A"),
    "os.": lambda n: n < 0 and environ.pop("A"),
    "uses numpy.seterr": lambda n: n < 0 and np.seterr(all="raise"),
    "uses pandas.set_option": lambda n: n < 0 and pd.set_option("display.width", 1),
    "uses uuid.uuid4": lambda n: n < 0 and uuid.uuid4(),
    "asks for input": lambda n: n < 0 and input(),
    "uses builtins.eval|uses eval": lambda n: eval("n"),
    "shelve": imports_a_stranger_inside,
    "json": assigns_to_a_module,
    "sqlite3": lambda n: helper_of_a_helper(n),
    "draws random numbers": lambda n: np.random.random(),
}


def reason_and_workers(helper):
    memguard.map(numbers(40), lambda row: {"v": helper(row["n"])}, writer_batch_size=4)
    report = memguard.last_run().report.to_dict()
    reasons = [note for note in report["notes"] if note.startswith("Runs as written")]
    return reasons, report["plan"]["num_proc"]


@pytest.mark.parametrize("name", PURE)
def test_a_function_within_the_list_is_tuned(name):
    assert reason_and_workers(PURE[name]) == ([], 2)


@pytest.mark.parametrize("reason", AS_WRITTEN)
def test_any_other_runs_as_written_and_says_why_in_one_line(reason):
    (line,), workers = reason_and_workers(AS_WRITTEN[reason])
    assert re.search(reason, line)
    assert (workers, line.count("\n")) == (1, 0)


def test_a_function_is_still_tuned_while_caching_is_off(tmp_path):
    data = saved(numbers(40), tmp_path / "data").shuffle(seed=0)
    datasets.disable_caching()
    try:
        memguard.filter(data, lambda row: row["n"] % 2, batch_size=4)
    finally:
        datasets.enable_caching()
    assert memguard.last_run().report.plan.num_proc == 2
