"""Check memguard's own options for one call, once."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from memguard.core.errors import MemGuardError
from memguard.core.units import parse_size

ENGINES = ("auto", "workers", "kernel", "ray")
ON_ERROR = ("raise", "skip")
_LONGEST_TIMEOUT = 366 * 24 * 3600  # the system's timers overflow on much more


@dataclass(frozen=True)
class Options:
    memory_limit: int | None = None
    gpu_memory_limit: int | None = None
    output: Path | Url | None = None
    skip_errors: bool = False
    engine: str = "auto"
    probe: bool = True
    row_timeout: float | None = None


def read_options(
    memory_limit: object = None,
    gpu_memory_limit: object = None,
    output: object = None,
    on_error: object = "raise",
    engine: object = "auto",
    probe: object = True,
    row_timeout: object = None,
    storage_options: object = None,
) -> Options:
    limit_name = "memory_limit"
    if memory_limit is None:
        limit_name = "MEMGUARD_MEMORY_LIMIT"
        memory_limit = os.environ.get(limit_name) or None
    for name, value, choices in (("on_error", on_error, ON_ERROR), ("engine", engine, ENGINES)):
        if value not in choices:
            raise MemGuardError(f"{name} is {value!r}. Use one of: {', '.join(choices)}.")
    if not isinstance(probe, bool):
        raise MemGuardError(f"probe is {probe!r}. Use True or False.")
    return Options(
        memory_limit=_optional_size(memory_limit, limit_name),
        gpu_memory_limit=_optional_size(gpu_memory_limit, "gpu_memory_limit"),
        output=_output(output, storage_options),
        skip_errors=on_error == "skip",
        engine=str(engine),
        probe=probe,
        row_timeout=_seconds(row_timeout),
    )


def _optional_size(value: object, name: str) -> int | None:
    return None if value is None else parse_size(value, name)


def _seconds(value: object) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < _LONGEST_TIMEOUT
    ):
        raise MemGuardError(
            f"row_timeout is {value!r}. Use a number of seconds above 0, up to a year, or None."
        )
    return float(value)


def _output(output: object, storage_options: object) -> Path | Url | None:
    if not isinstance(storage_options, Mapping | None):
        raise MemGuardError(f"storage_options is a {type(storage_options).__name__}. Pass a dict.")
    if isinstance(output, str) and "://" in output:
        options = dict(storage_options or {})
        if "hf://" not in output:
            options.pop("hf", None)  # load_dataset adds that to the caller's own dict
        return Url(output, options)
    if storage_options:
        raise MemGuardError('storage_options goes with a URL, such as output="s3://bucket/name".')
    if output is None:
        return None
    if not isinstance(output, str | os.PathLike) or not str(output):
        raise MemGuardError(f"output is {output!r}. Give the path of a folder, or a URL.")
    # Path("s3://bucket") drops a slash, and would quietly name a folder on this machine.
    if protocol := re.match(r"(\w{2,}):/", str(output)):
        raise MemGuardError(f'output looks like a URL that lost a slash. Pass a str: "{protocol[1]}://...".')
    return Path(output).expanduser().resolve()


def is_count(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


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
