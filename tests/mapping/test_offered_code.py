"""The code that we offer gives the rows of the call as written, wherever it is pasted."""

import html
import json
import pickle
import re

from datasets import Dataset

import memguard
from tests.helpers import assert_same, column, limit, numbers


def widen(batch):
    return {"v": [str(n) * 1000 for n in batch["n"]]}


def place(batch):
    return {"v": list(range(len(batch["n"])))}


def pasted(code, **variables):
    names = {"widen": widen, "place": place, **variables}
    before = set(names)
    exec(code, names)
    return next(names[name] for name in [*names.keys() - before, "data"] if isinstance(names[name], Dataset))


def test_the_arguments_name_no_file_that_two_calls_could_share():
    train, valid = numbers(300), numbers(50)
    arguments = memguard.profile(train, widen, batched=True).plan.map_arguments()
    results = [split.map(widen, batched=True, **arguments) for split in (train, valid)]
    assert [len(pickle.loads(pickle.dumps(result))) for result in results] == [300, 50]


def test_code_that_moves_a_result_to_disk_may_be_run_in_a_loop(tmp_path, monkeypatch, untimed_probes):
    monkeypatch.chdir(tmp_path)
    data = numbers(100_000)
    code = memguard.profile(data, widen, batched=True, memory_limit=limit(300)).plan.code
    results = [pasted(code, data=numbers(rows)) for rows in (30, 5)]
    assert all(result.cache_files for result in results)
    assert [len(pickle.loads(pickle.dumps(result))) for result in results] == [30, 5]


def test_a_num_proc_that_shapes_the_rows_is_kept():
    data = numbers(50)
    plan = memguard.profile(data, place, batched=True, batch_size=20, num_proc=2).plan
    plain = data.map(place, batched=True, batch_size=20, num_proc=2)
    assert column(plain, "v")[25] == 0
    assert_same(data.map(place, batched=True, **plan.map_arguments()), plain)
    assert_same(pasted(plan.code, data=data), plain)


def test_the_sliders_start_at_the_call_as_written_reach_above_it_and_warn_only_away_from_it(untimed_probes):
    card = memguard.profile(numbers(50), place, batched=True, batch_size=20, num_proc=2)._repr_html_()
    table = json.loads(html.unescape(re.search("data-table='([^']*)'", card)[1]))
    (sizes, counts, _), answers = table["labels"], table["answers"]
    size, count, _ = map(int, re.findall(r'<input [^>]*value="(\d+)"', card))
    assert (sizes[size], counts[count], sizes[-1]) == ("20", "2", "48")
    assert "change" not in answers[size][count][0]
    assert "These batches change each row" in answers[size][0][0]
    assert "These batches change each row" in answers[-1][count][0]
    assert "batch_size=48" in answers[-1][count][1]


def test_no_processes_are_offered_to_a_function_that_could_change_a_dict_on_a_rare_row(
    small_chunks, blind_probes
):
    labels = {0: 0}

    def number(row):
        return {"v": labels.setdefault(row["n"] // 900, len(labels))}

    offered = [memguard.profile(numbers(1000), f).plan for f in (number, lambda row: {"v": row["n"]})]
    assert [plan.map_arguments()["num_proc"] for plan in offered] == [None, 2]
    assert "a rare row makes to labels" in offered[0].code
