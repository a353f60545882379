"""An `output` that is not on this machine, and the credentials that must not be shown with it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

_LOGIN = re.compile(r"(?<=://)([^/@\s:]*:[^/\s]*)@")  # a lone name before the @ may be a container's
_QUERY = re.compile(r"\?\S*=\S*")
_NOT_SECRET = ("endpoint_url", "region_name", "host")
_SHORTEST_SECRET = 4


@dataclass(frozen=True, repr=False)
class Url:
    text: str
    storage_options: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return _QUERY.sub("", _LOGIN.sub("", self.text))

    def without_secrets(self, message: str) -> str:
        in_url = [
            *(login.partition(":")[2] for login in _LOGIN.findall(self.text)),
            *(value for query in _QUERY.findall(self.text) for value in re.findall("=([^&]*)", query)),
        ]
        for secret in sorted({*in_url, *map(unquote, in_url), *_strings(self.storage_options)}, key=len)[
            ::-1
        ]:
            message = message.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else message
        return _QUERY.sub("", _LOGIN.sub("", message))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings([each for name, each in value.items() if name not in _NOT_SECRET])
    elif isinstance(value, list | tuple):
        yield from (text for each in value for text in _strings(each))
