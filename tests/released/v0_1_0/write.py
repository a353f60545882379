"""Write the fixtures beside this file. They come from version 0.1.0 (commit f078ae6): never write them again.

PYTHONPATH=CHECKOUT python write.py FOLDER    for a later release, into a folder of its own
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from datasets import ClassLabel, Dataset, DatasetDict

import memguard


def rows(start, stop):
    numbers = list(range(start, stop))
    data = Dataset.from_dict({"n": numbers, "label": [n % 2 for n in numbers]})
    return data.cast_column("label", ClassLabel(names=["even", "odd"]))


def double(row):
    return {"v": row["n"] * 2}


def fails_at_3(row):
    if row["n"] == 3:
        raise ValueError("a bad row")
    return {"text": f"row {row['n']}"}


def stops_at_8(batch):
    if 8 in batch["n"]:
        raise ValueError("a bad batch")
    return {"square": [n * n for n in batch["n"]]}


def hungry(batch):
    return {"v": [len(block) for block in [b"x" * (10**6 + n) for n in batch["n"]]]}


def write(target):
    store = target / "store"
    os.environ["MEMGUARD_CACHE_DIR"] = str(store)
    runs = {}

    def name_the_new_run(name):
        (runs[name],) = {path.parent.name for path in store.glob("v1/*/run-*")} - set(runs.values())

    memguard.map(rows(0, 12), double, writer_batch_size=4, probe=False)
    name_the_new_run("finished")
    with suppress(ValueError):
        memguard.map(rows(0, 12), stops_at_8, batched=True, batch_size=4, probe=False)
    name_the_new_run("unfinished")
    memguard.filter(rows(10, 22), lambda row: row["n"] % 3 == 0)
    name_the_new_run("filter")
    memguard.map(rows(0, 6), fails_at_3, on_error="skip")
    name_the_new_run("skipped")
    memguard.load(["one", "two", "três"])
    name_the_new_run("load")
    (target / "keys.json").write_text(json.dumps(runs, indent=2) + "\n")

    plain = Dataset.from_dict({"n": list(range(6))}, split="train")
    memguard.map(plain.with_format("numpy"), double, writer_batch_size=2, output=target / "dataset")
    splits = DatasetDict(train=plain.select(range(4)), test=plain.select([4, 5]))
    memguard.map(splits, double, output=target / "dataset_dict")

    report = memguard.profile(rows(0, 2000), hungry, batched=True, batch_size=None, memory_limit="1GB")
    text = json.dumps(report.to_dict(), indent=2).replace(str(store), "STORE")
    (target / "report.json").write_text(text + "\n")
    for path in list(target.rglob("*.lease")):
        path.unlink()
    for path in list(target.rglob("owners")):
        shutil.rmtree(path)


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
