"""A network client counts by its type and settings. Its connections come and go."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import Any

from memguard.libraries import is_instance, is_library
from memguard.usercode import values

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
_DEEPEST = 3  # a chat model holds a resource, which holds an SDK's client, which holds the transport
# Where clients keep settings under a private name. Their other private attributes are caches and pools.
_PRIVATE_SETTINGS = frozenset(
    "_base_url _headers _default_headers _custom_headers _params _custom_query _auth _endpoint _api_key".split()
)
_CONNECTIONS = ("cookies", "pools", "pool", "num_connections", "num_requests")  # public, but no settings


def may_be_client(kind: type) -> bool:
    """Not a partial or a namespace, which may hold anything else beside a client."""
    return is_library(kind.__module__) and not values.is_light(kind)


def is_client(value: object, depth: int = _DEEPEST) -> bool:
    """A transport, or a library's object that is built on one."""
    if type(value) in values.ATOMS or isinstance(value, type):
        return False
    if is_library(type(value).__module__) and any(is_instance(value, *kind) for kind in _TRANSPORTS):
        return True
    parts = _attributes(value).values() if depth and may_be_client(type(value)) else ()
    return any(is_client(part, depth - 1) for part in parts)


def settings_of(client: object, depth: int = _DEEPEST) -> list[tuple[str, object]]:
    """Clients fill some of these on first use, so they belong in the key, and are not watched as state."""
    found: list[tuple[str, object]] = []
    for name, value in sorted(_attributes(client).items()):
        if isinstance(getattr(type(client), name, None), functools.cached_property) or name in _CONNECTIONS:
            continue
        if is_client(value):
            found.append((name, settings_of(value, depth - 1) if depth else None))
        elif not name.startswith("_") or name in _PRIVATE_SETTINGS:
            found.append((name, _plain(value)))
    return found


def histories_of(client: object) -> list[object]:
    """A chat session keeps its messages beside its client, and those are state."""
    if any(is_instance(client, *kind) for kind in _TRANSPORTS):
        return []
    return [value for value in _attributes(client).values() if isinstance(value, list | collections.deque)]


def _attributes(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    return found if type(found) is dict else {}


def _plain(value: Any) -> object:
    if type(value) in values.ATOMS:
        return value
    if isinstance(value, Mapping):
        return [(str(key), _plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    text = str(value)  # a URL, say
    return type(value).__qualname__ if " at 0x" in text else text
