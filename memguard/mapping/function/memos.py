"""What a `functools.cache` holds. It is state, since the same call may not make the same entry again."""

from __future__ import annotations

import gc
from typing import Any

_LINK = "_lru_list_elem"


def entries_of(wrapper: Any) -> list[tuple[object, object]]:
    """Keys and results. An `lru_cache` shows them only to the cycle collector."""
    info, held = wrapper.cache_info(), gc.get_referents(wrapper)
    if not info.currsize:
        return []
    if info.maxsize is None:
        entries = list(
            next(item for item in held if type(item) is dict and item is not vars(wrapper)).items()
        )
    else:  # each link gives its key, its result and its type
        links = [at for at, item in enumerate(held) if type(item) is type and item.__name__ == _LINK]
        entries = [(held[at - 2], held[at - 1]) for at in links[: info.currsize]]
    if len(entries) != info.currsize:
        raise TypeError("this Python lays an lru_cache out otherwise")
    return entries
