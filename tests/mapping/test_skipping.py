"""on_error="skip" leaves out and lists the rows that fail."""

import asyncio

import pyarrow as pa
import pytest
from datasets import Dataset, Features, Image

import memguard
from tests.helpers import column, limit, numbers
from tests.mapping.faults import FAULTS, failing_on, message
from tests.mapping.test_differential import png


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("batched", [False, True])
def test_such_rows_are_skipped_and_listed(name, batched, pure_faults):
    function = failing_on({0, 37}, FAULTS[name][0], batched)
    ours = memguard.map(
        numbers(48), function, batched=batched, batch_size=8, on_error="skip", memory_limit=limit(200)
    )
    assert column(ours, "v") == [n for n in range(48) if n not in (0, 37)]
    assert [skipped.row for skipped in memguard.last_run().skipped] == [0, 37]


def test_one_bad_row_in_the_first_batch_does_not_stop_a_function_with_state():
    seen = []

    def function(batch):
        if 7 in batch["n"]:
            raise ValueError("seven")
        seen.extend(batch["n"])

    memguard.map(numbers(1500), function, batched=True, batch_size=300, on_error="skip")
    assert seen == list(range(300, 1500))


def pictures(bad_rows):
    values = [{"bytes": b"not a picture", "path": None} if n in bad_rows else png(n) for n in range(30)]
    return Dataset.from_dict({"image": values}, Features(image=Image()))


@pytest.mark.parametrize("probe", [True, False])
@pytest.mark.parametrize("arguments", [{}, {"input_columns": "image"}], ids=["lazy", "decoded first"])
def test_corrupt_media_is_skipped(arguments, probe):
    def width(row):
        return {"width": (row if arguments else row["image"]).width}

    ours = memguard.map(
        pictures({0, 1, 17}), width, on_error="skip", probe=probe, remove_columns="image", **arguments
    )
    assert column(ours, "width") == [3 + n % 5 for n in range(30) if n not in (0, 1, 17)]
    assert [(s.row, s.error.split(":")[0]) for s in memguard.last_run().skipped] == [
        (row, "UnidentifiedImageError") for row in (0, 1, 17)
    ]


def test_a_filter_skips_corrupt_media():
    assert len(memguard.filter(pictures({4, 17}), lambda row: row["image"].width > 0, on_error="skip")) == 28


def test_a_dependent_batch_is_redone_whole_without_its_bad_row():
    def function(batch):
        assert 13 not in batch["n"]
        return {"total": [sum(batch["n"])] * len(batch["n"])}

    ours = memguard.map(numbers(30), function, batched=True, batch_size=10, on_error="skip")
    assert column(ours, "total") == [45] * 10 + [132] * 9 + [245] * 10


def test_skipping_calls_a_function_with_effects_once_a_row():
    calls = []

    async def function(row):
        calls.append(row["n"])
        await asyncio.sleep(0.001 * (row["n"] % 2))
        assert row["n"] % 10 > 1 and row["n"] > 8
        return {"v": row["n"]}

    ours = memguard.map(numbers(40), function, on_error="skip", probe=False)
    assert column(ours, "v") == [n for n in range(9, 40) if n % 10 > 1]
    assert sorted(calls) == list(range(40))


@pytest.mark.parametrize("probe", [True, False])
@pytest.mark.parametrize("good", [0, 3])
def test_skipping_stops_when_nearly_everything_fails(probe, good):
    with pytest.raises((memguard.MemGuardError, KeyError)) as raised:
        memguard.map(numbers(300), lambda r: r if r["n"] < good else r["typo"], on_error="skip", probe=probe)
    assert "hardly in the rows" in message(raised.value)


def test_bad_rows_that_merely_come_first_do_not_stop_the_run():
    ours = memguard.map(numbers(2000), lambda row: {"v": 1 // (row["n"] >= 120)}, on_error="skip")
    assert (len(ours), len(memguard.last_run().skipped)) == (1880, 120)


def test_a_skipped_row_is_shown_even_if_python_cannot_read_it():
    times = Dataset(pa.table({"n": [0, 1, 2], "at": pa.array([0, 17 * 10**11, 5], pa.timestamp("s"))}))
    assert (
        len(memguard.map(times.select([1, 2, 0]), lambda row: {"v": 1 / (row["n"] - 1)}, on_error="skip"))
        == 2
    )
    (skipped,) = memguard.last_run().skipped
    assert (skipped.row, skipped.source_row, skipped.values) == (0, 1, "n=1, at=an unreadable timestamp[s]")
