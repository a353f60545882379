"""A network client counts by its type and settings. Its connections come and go."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Mapping
from http.cookiejar import CookieJar
from types import FunctionType, MethodType, ModuleType
from typing import Any

from memguard.core.libraries import is_instance, is_library, is_library_file
from memguard.core.objects import values

_TRANSPORTS = (
    *((package, name) for package in ("httpx", "httpx2") for name in ("Client", "AsyncClient")),
    ("requests", "Session"),
    ("urllib3", "PoolManager"),
    ("urllib3", "HTTPConnectionPool"),
    ("aiohttp", "ClientSession"),
    ("botocore.client", "BaseClient"),
    ("redis", "Redis"),
    ("elastic_transport", "Transport"),
)
_MOST_SEARCHED = 2000  # objects; an SDK's client may reach its whole service model
_DEEPEST = 3  # a chat model holds a resource, which holds an SDK's client, which holds the transport
# Where clients keep settings under a private name. Their other private attributes are caches and pools.
_PRIVATE_SETTINGS = frozenset(
    "_cookies _base_url _headers _default_headers _custom_headers _params _custom_query _auth _endpoint _api_key".split()
)
_CONNECTIONS = ("pools", "pool", "num_connections", "num_requests")  # public, but no settings


def may_be_client(kind: type) -> bool:
    """Rules out a partial or a namespace, which may hold anything else beside a client."""
    return is_library(kind.__module__) and not values.is_light(kind)


def is_client(value: object, depth: int = _DEEPEST) -> bool:
    """Returns whether it is a transport, or a library's object that is built on one."""
    if type(value) in values.ATOMS or isinstance(value, type):
        return False
    if is_library(type(value).__module__) and any(is_instance(value, *kind) for kind in _TRANSPORTS):
        return True
    parts = _attributes(value).values() if depth and may_be_client(type(value)) else ()
    return any(is_client(part, depth - 1) for part in parts)


def settings_of(client: object, depth: int = _DEEPEST) -> list[tuple[str, object]]:
    """Returns its settings. Clients fill some on first use, so they belong in the key, and are not watched as state."""
    found: list[tuple[str, object]] = []
    for name, value in sorted(_attributes(client).items()):
        if isinstance(getattr(type(client), name, None), functools.cached_property) or name in _CONNECTIONS:
            continue
        if is_client(value):
            found.append((name, settings_of(value, depth - 1) if depth else None))
        elif not name.startswith("_") or name in _PRIVATE_SETTINGS:
            found.append((name, _plain(value)))
    return found


def state_of(client: object) -> list[object]:
    """Returns the user's own hooks and handlers in it, and the messages that a chat session keeps beside it."""
    is_transport = any(is_instance(client, *kind) for kind in _TRANSPORTS)
    found: list[object] = [
        item for item in _attributes(client).values() if isinstance(item, list | deque) and not is_transport
    ]
    level, seen = [client], {id(client)}
    for _ in range(2 * _DEEPEST):
        parts = [part for holder in level for part in _parts(holder) if type(part) not in values.ATOMS]
        level = list({id(part): part for part in parts if id(part) not in seen}.values())[:_MOST_SEARCHED]
        seen.update(map(id, level))
        found += filter(_is_the_users, level)
        level = [part for part in level if not _is_the_users(part)]
    return found


def _parts(holder: Any) -> list[object]:
    if isinstance(holder, dict | list | tuple):
        return list(holder.values() if isinstance(holder, dict) else holder)
    if isinstance(holder, MethodType | functools.partial):
        return [holder.__self__] if isinstance(holder, MethodType) else [holder.func]
    if isinstance(holder, type | ModuleType | FunctionType | logging.Logger) or values.is_stateless(holder):
        return []
    return [part for name, part in _attributes(holder).items() if name.lstrip("_") not in _CONNECTIONS]


def _is_the_users(value: object) -> bool:
    if isinstance(value, FunctionType):
        return not is_library_file(value.__code__.co_filename) and not is_library(value.__module__)
    return not isinstance(value, type | ModuleType) and not is_library(type(value).__module__)


def _attributes(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    return found if type(found) is dict else {}


def _plain(value: Any, depth: int = _DEEPEST) -> object:
    if type(value) in values.ATOMS:
        return value
    if isinstance(jar := getattr(value, "jar", value), CookieJar):
        return sorted((cookie.domain, cookie.path, cookie.name, cookie.value or "") for cookie in jar)
    if isinstance(value, Mapping):
        pairs = getattr(value, "multi_items", value.items)()  # a query may repeat a name
        return [(str(key), _plain(item, depth)) for key, item in pairs if key not in _CONNECTIONS]
    if isinstance(value, list | tuple):
        return [_plain(item, depth) for item in value]
    if " at 0x" not in (text := str(value)):
        return text  # a URL, say
    is_read = depth and not is_client(value, 0) and not values.is_stateless(value)
    return (type(value).__qualname__, _plain(_attributes(value), depth - 1) if is_read else None)
