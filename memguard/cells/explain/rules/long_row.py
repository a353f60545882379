"""One long row makes a whole batch be padded to its length."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from memguard.cells.explain import batching, editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.loops import running_loops
from memguard.cells.explain.model_run import GENERATION, ModelRun, find_run
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import attribute, entries_of, is_tensor, length_of, shape_of
from memguard.core.libraries import is_instance
from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.splices import Splice
from memguard.core.source.syntax import argument, calls_in, names_bound
from memguard.core.units import count_text

_TIMES_LONGER = 4  # than nine in ten of the other rows
_SHORTEST_CUT = 128
_TOKENIZER = ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase")
_MOST_ROWS = 10**6  # that are searched for the long one


def check(scene: Scene) -> Cause | None:
    run = find_run(scene)
    if run is None or run.phase == GENERATION or not run.is_batch_large or not run.lengths:
        return None
    *others, longest = sorted(run.lengths)
    usual = others[len(others) * 9 // 10]
    if longest < _TIMES_LONGER * usual or longest < run.batch.shape[1]:
        return None
    place, lengths = f"row {run.lengths.index(longest):,} of the batch", _lengths_in(_dataset(run))
    if lengths.count(longest) == 1:
        place = f"row {lengths.index(longest):,} of the data"
    # Both are powers of two. The cut keeps the usual rows whole, and is no shorter than it need be.
    above_the_usual = 2 ** math.ceil(math.log2(usual))
    well_below_the_longest = 2 ** int(math.log2(longest / _TIMES_LONGER))
    cut = max(above_the_usual, min(_SHORTEST_CUT, well_below_the_longest))
    return Cause(
        f"One long row pads the whole batch to {run.batch_text}, {min(run.padding, 0.99):.0%} of it padding: "
        f"{place} has {longest:,} tokens, and most have {usual:,} or fewer.",
        f"Truncate the rows, with truncation=True and max_length={cut}, or leave the long ones out.",
        _fixes(run, cut, sum(length > cut for length in lengths)),
        is_of_a_model=True,
    )


def _dataset(run: ModelRun) -> Any:
    if run.trainer is not None:
        return attribute(run.trainer, "train_dataset" if run.trains else "eval_dataset")
    loop = batching.batch_loop(run)
    return attribute(loop.frame.value(loop.iterable), "dataset") if loop else None


def _lengths_in(rows: Any) -> list[int]:
    """Returns none for a dataset whose rows only the user's code can give."""
    if (length_of(rows) or 0) > _MOST_ROWS:
        return []
    if is_instance(rows, "datasets", "Dataset") and "input_ids" in rows.column_names:
        found = np.concatenate(
            [chunk.value_lengths().to_numpy() for chunk in rows.data.column("input_ids").chunks]
        )
        return (found if rows._indices is None else found[rows._indices.column(0).to_numpy()]).tolist()
    if type(rows) is not list:
        return []
    firsts = (row[0] if type(row) is tuple else entries_of(row).get("input_ids", row) for row in rows)
    return [length_of(each) or 0 for each in firsts]


def _fixes(run: ModelRun, cut: int, count: int) -> Iterator[Fix]:
    rows = (
        f"{count_text(count, 'row')} longer than {cut:,} tokens"
        if count
        else f"Each row longer than {cut:,} tokens"
    )
    effect = f"{rows} {'are' if count > 1 else 'is'} cut to that length."
    if run.trainer is not None:
        yield Fix(effect, _cut_dataset(run, cut))
    elif call := _tokenizer_call(run):
        yield Fix(effect, [splices.with_keywords(call, truncation="True", max_length=str(cut))])
    else:
        yield Fix(effect, _cut_batch(run, cut))


def _tokenizer_call(run: ModelRun) -> Site | None:
    """Finds the call in the running loop or cell that pads the batch."""
    loops = running_loops(run.scene)
    home = editing.running_statement(run.scene)
    scope = loops[-1] if loops else home.at(home.source.tree)
    padding = [call for call in calls_in(scope.node) if argument(call, None, "padding")]
    calls = [call for call in padding if is_instance(scope.frame.value(call.func), *_TOKENIZER)]
    return scope.at(calls[0]) if len(calls) == 1 else None


def _cut_dataset(run: ModelRun, cut: int) -> list[Splice]:
    rows, field = _dataset(run), "train_dataset" if run.trains else "eval_dataset"
    cutting = f"{{key: value[:{cut}] for key, value in row.items() if isinstance(value, list)}}"
    if not is_instance(rows, "datasets", "Dataset") or rows.format["type"] is not None:
        raise CannotEdit("its rows may not be lists")
    call = batching.call_that_made(run, run.trainer)
    if call and (given := argument(call.node, None, field)):
        return [splices.swap(call.at(given), f"{splices.tight(call.at(given))}.map(lambda row: {cutting})")]
    owner = f"{batching.trainer_name(run)}.{field}"
    return [
        splices.before(editing.running_statement(run.scene), f"{owner} = {owner}.map(lambda row: {cutting})")
    ]


def _cut_batch(run: ModelRun, cut: int) -> list[Splice]:
    loop, mask = batching.batch_loop(run), run.inputs.get("attention_mask")
    if loop is None or (mask is not None and not mask[:, 0].cpu().all()):
        raise CannotEdit("the batch is padded on the left, or is no loop's")
    lines = []
    for name in sorted(names_bound(loop.node.target)):
        value = loop.frame.local(name)
        if shape_of(value)[:2] == run.batch.shape[:2]:
            lines.append(f"{name} = {name}[:, :{cut}]")
        elif entries_of(value) and all(map(is_tensor, entries_of(value).values())):
            entries = (
                f"{{key: value[:, :{cut}] if value.dim() > 1 else value for key, value in {name}.items()}}"
            )
            lines.append(f"{name}.update({entries})")
        elif shape_of(value) == (run.rows,) and value.tolist() == run.lengths:
            lines.append(f"{name} = {name}.clamp(max={cut})")
    if not lines:
        raise CannotEdit("the batch is not the loop's variable")
    return [splices.before(loop.at(loop.node.body[0]), *lines)]
