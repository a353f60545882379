"""When stored work may stand for rows. The key has already shown that it is of the same call."""

from __future__ import annotations

from datasets import is_caching_enabled

from memguard.call import MapCall, Split
from memguard.records.profile import Dependence
from memguard.records.schedule import Schedule
from memguard.store.part import Part
from memguard.tables import internals


def is_wanted(call: MapCall) -> bool:
    asked = call.arguments["load_from_cache_file"]
    return is_caching_enabled() if asked is None else bool(asked)


def outlives_its_run(call: MapCall, split: Split) -> bool:
    """Files and services may have changed since, so a finished run is reused only where `map` would be."""
    return is_caching_enabled() and not call.in_memory(split) and not split.cache_file


def why_not(part: Part, split: Split, schedule: Schedule, skip_errors: bool) -> str | None:
    if part.skipped and not skip_errors:
        return "it left rows out"
    # Saving a shuffled dataset keeps its fingerprint, though its rows then lie in another order.
    if part.borrowed and internals.is_reordered(split.dataset):
        return "it borrows columns from rows that now lie in another order"
    if schedule.regroups_freely:
        return None
    if _pads_less(schedule):
        return None if part.window <= split.window else "its batches were larger"
    on_the_grid = part.start % split.window == 0 and (
        part.stop % split.window == 0 or part.stop == split.rows
    )
    same_size = min(part.window, split.rows) == min(split.window, split.rows)
    return None if on_the_grid and same_size else "its batches were not the call's"


def pads_otherwise(part: Part, schedule: Schedule) -> bool:
    return not schedule.regroups_freely and _pads_less(schedule) and part.window != schedule.window


def _pads_less(schedule: Schedule) -> bool:
    return schedule.dependence is Dependence.PADDING and not schedule.keeps_batches(schedule.window)
