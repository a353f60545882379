"""Hold back what a pure function prints, warns and logs. Its rows may be called again, and must be heard once."""

from __future__ import annotations

import logging
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from memguard.core.libraries import is_library
from memguard.core.patching import replaced
from memguard.core.process.reasons import NotPure, Reason, Why

_FOR_TEXT = (logging.StreamHandler, logging.NullHandler, logging.Formatter, logging.Filter)


@dataclass(frozen=True)
class Said:
    row: int  # the first of those in hand
    channel: str  # "stdout", "stderr", "warning" or "log"
    content: Any


class _Stream:
    def __init__(self, usual: Any, write: Callable[[str], object]) -> None:
        self._usual, self._write = usual, write

    def write(self, text: str) -> int:
        self._write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)


@contextmanager
def recording(
    row: Callable[[], int], other_threads: Collection[int | None], *, is_replayed: bool = True
) -> Iterator[list[Said]]:
    """Record what is printed, warned and logged. What `other_threads` say passes as usual."""
    said: list[Said] = []

    def keep(channel: str, usual: Callable[..., Any], pack: Callable[..., Any], *given: Any) -> None:
        if threading.get_ident() in other_threads:
            usual(*given)
        else:
            said.append(Said(row(), channel, pack(*given)))

    with ExitStack() as patches:
        for name in ("stdout", "stderr"):
            usual = getattr(sys, name)
            patches.enter_context(replaced(sys, name, _Stream(usual, partial(keep, name, usual.write, str))))
        show = partial(keep, "warning", warnings.showwarning, _packed_warning)
        patches.enter_context(replaced(warnings, "showwarning", show))
        log = partial(keep, "log", logging.Logger.handle, _packed_record if is_replayed else lambda *_: None)
        patches.enter_context(replaced(logging.Logger, "handle", lambda *given: log(*given)))
        yield said


def cut_off_log_handlers() -> None:
    """Keep log records from their handlers.

    A sealed child's handlers write to the kernel's files, and what is worth hearing is recorded anyway.
    """
    logger: Any = logging.Logger
    logger.handle = lambda *_: None


def other_threads() -> set[int | None]:
    return {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}


def muted() -> AbstractContextManager[object]:
    return recording(lambda: 0, other_threads(), is_replayed=False)


def _packed_warning(message: Any, category: type, filename: str, line: int, *_: Any) -> tuple[Any, ...]:
    for kind in category.__mro__:  # a class that is made inside a function has no name in the kernel
        with suppress(Exception):
            pickle.dumps(kind)
            return (str(message), kind, filename, line)
    raise AssertionError("Warning itself can be pickled")


def _packed_record(logger: logging.Logger, record: logging.LogRecord) -> tuple[str, dict[str, bytes]]:
    """Pack a log record. A record is pickled at once, since the function may go on to change what it has logged."""
    for part in _parts_that_would_see(logger):
        is_for_text = isinstance(part, _FOR_TEXT) and is_library(type(part).__module__)
        if not is_for_text:  # it could tell a replayed record from a live one, or raise in the function
            raise NotPure(Reason(Why.LOGS, getattr(part, "__name__", type(part).__name__)))
    text = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
    fields = {**vars(record), "exc_info": None, "exc_text": text}
    if _pickled((record.msg, record.args)) is None:
        fields.update(msg=record.getMessage(), args=None)
    return logger.name, {name: _pickled(value) or pickle.dumps(str(value)) for name, value in fields.items()}


def _parts_that_would_see(logger: logging.Logger) -> Iterator[object]:
    """Yield the filters, handlers and formatters on the way of its records."""
    yield from logger.filters
    each: logging.Logger | None = logger
    while each is not None:
        for handler in each.handlers:
            yield from filter(None, (handler, handler.formatter, *handler.filters))
        each = each.parent if each.propagate else None


def _pickled(value: object) -> bytes | None:
    with suppress(Exception):
        pickle.loads(data := pickle.dumps(value))
        return data
    return None


def replay(said: Iterable[Said], write: Callable[[str], None], warned: dict[Any, Any]) -> None:
    """Print, warn and log what was recorded.

    `write` takes what was printed. `warned` is the registry by which Python shows each warning once.
    """
    for each in said:
        if each.channel == "stdout":
            write(each.content)
        elif each.channel == "stderr":
            sys.stderr.write(each.content)
        elif each.channel == "warning":
            text, category, file, line = each.content
            warnings.warn_explicit(text, category, file, line, registry=warned)
        else:
            name, fields = each.content
            record = logging.makeLogRecord({key: pickle.loads(value) for key, value in fields.items()})
            logging.getLogger(name).handle(record)
