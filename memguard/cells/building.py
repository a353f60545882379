"""Size `Dataset.from_dict`, `from_list` and `from_pandas` before they start, and make `from_generator` write in time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from datasets import Dataset

from memguard.core.arrow.generated import writing_within
from memguard.core.errors import DoesNotFit
from memguard.core.guard.guard import never_lost
from memguard.core.objects.footprints import footprint
from memguard.core.patching import inside_guarded_call, patched
from memguard.core.process.native import trim_heap
from memguard.core.units import MB, count_text, size_text

_COPIES = 4  # of the table, at the peak: datasets pickles it whole for its fingerprint. Measured: 4 to 6
_SAMPLED_ROWS, _MOST_SAMPLED = 32, 8 * MB
_ALWAYS_SAFE = 10 * MB  # of Python's objects
_ROWS_IN = {"from_dict": "mapping", "from_list": "mapping", "from_pandas": "df"}


@contextmanager
def watching_builders(free_ram: Callable[[], int]) -> Iterator[None]:
    def sized(name: str, original: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if not inside_guarded_call():
            rows = args[0] if args else kwargs.get(_ROWS_IN[name])
            rest = {key: value for key, value in kwargs.items() if key != _ROWS_IN[name]}
            _refuse_if_large(name, rows, lambda few: original(kind, few, *args[1:], **rest), free_ram)
        return original(kind, *args, **kwargs)

    def by_bytes(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with writing_within(free_ram(), footprint):
            return original(*args, **kwargs)

    with ExitStack() as patches:
        for name in _ROWS_IN:
            patches.enter_context(patched(Dataset, name, functools.partial(sized, name)))
        patches.enter_context(patched(Dataset, "from_generator", by_bytes))
        yield


def _refuse_if_large(
    name: str, rows: Any, build: Callable[[Any], Dataset], free_ram: Callable[[], int]
) -> None:
    need = count = 0
    with suppress(Exception):  # odd input is for datasets to refuse
        count = len(next(iter(rows.values()))) if name == "from_dict" else len(rows)
        if (size := footprint(_every(rows, count, 0)) * count) > _ALWAYS_SAFE and count >= 2 * _SAMPLED_ROWS:
            step = count // max(min(_SAMPLED_ROWS, _MOST_SAMPLED * count // size), 1)
            # The lighter of two samples, so that one large row refuses nothing.
            tables = (build(_every(rows, step, first)).data for first in (0, step // 2))
            need = min(_COPIES * table.nbytes * count // len(table) for table in tables)
    if need:
        trim_heap()
    if need and need > (free := free_ram()):
        refusal = DoesNotFit(
            f"Dataset.{name} was handed {count_text(count, 'row')}, which needs about {size_text(need)} more RAM; "
            f"{size_text(free)} is free. The call was not made. memguard.load takes the same rows, and writes them to disk."
        )
        raise never_lost(refusal)


def _every(rows: Any, step: int, first: int) -> Any:
    if hasattr(rows, "iloc"):
        return rows.iloc[first::step].copy()
    return (
        {name: column[first::step] for name, column in rows.items()}
        if hasattr(rows, "items")
        else rows[first::step]
    )
