"""What `functools.cache` and `cached_property` hold. An entry is harmless while it is as it was made."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any

from memguard.usercode.variables import MISSING, Variable

_LINK = "_lru_list_elem"


def cache_entries(wrapper: Any) -> list[tuple[object, object]]:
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


def cache_entry(wrapper: Any, label: str, key: object, result: object) -> Variable:
    name = getattr(wrapper, "__name__", "a cache")
    return Variable(
        f"the result of {name}()",
        label,
        (id(wrapper), id(result)),
        lambda: result,
        lambda _: None,
        made_by=_call_for(wrapper, key),
        has_arguments=key != (),
    )


def _call_for(wrapper: Any, key: object) -> Callable[[], object]:
    """A key is the arguments, then a mark and each keyword's name and value, then the types if `typed`."""
    words: list[Any] = list(key) if isinstance(key, tuple) else [key]
    mark = next((at for at, word in enumerate(words) if type(word) is object), None)
    if wrapper.cache_parameters()["typed"]:
        keywords = 0 if mark is None else (len(words) - 1 - 2 * mark) // 3
        words = words[: len(words) // 2 if mark is None else mark + 1 + 2 * keywords]
    if mark is None:
        return functools.partial(wrapper.__wrapped__, *words)
    named = dict(zip(words[mark + 1 :: 2], words[mark + 2 :: 2]))
    return functools.partial(wrapper.__wrapped__, *words[:mark], **named)


def cached_properties(kind: type) -> dict[str, Any]:
    members = (member for base in reversed(kind.__mro__) for member in vars(base).items())
    return {name: member for name, member in members if isinstance(member, functools.cached_property)}


def cached_attribute(owner: Any, name: str, label: str) -> Variable:
    def assign(value: object) -> None:
        vars(owner)[name] = value
        if value is MISSING:
            del vars(owner)[name]

    return Variable(
        f"{type(owner).__name__}.{name}",
        label,
        (id(owner), name),
        lambda: vars(owner).get(name, MISSING),
        assign,
        made_by=functools.partial(cached_properties(type(owner))[name].func, owner),
    )
