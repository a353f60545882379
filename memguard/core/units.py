"""Read and write sizes and durations as people do."""

from __future__ import annotations

import math
import numbers
import re

from memguard.core.errors import MemGuardError

MB = 10**6
GB = 10**9
BOXED_NUMBER = 32  # bytes for a list slot and a Python float
INSTANT = 0.05  # seconds; less would round to none

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i)?)?(?:b|bytes)?", re.IGNORECASE)


def parse_size(value: object, name: str) -> int:
    """Read bytes from a number, or from text such as "4GB" (powers of 1000) or "4GiB" (of 1024)."""
    size = 0.0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if binary else 1000) ** power
    if not math.isfinite(size) or size < 1:
        raise MemGuardError(f'{name} is {value!r}, which is not a size. Give bytes, or text such as "4GB".')
    return round(size)


def size_text(size: float) -> str:
    for unit, scale in (("TB", 10**12), ("GB", GB), ("MB", MB), ("KB", 1000)):
        if size >= scale * 0.9995:
            scaled = size / scale
            return f"{scaled:.1f} {unit}" if scaled < 19.95 else f"{scaled:,.0f} {unit}"
    return f"{max(size, 0):.0f} bytes"


def duration_text(seconds: float) -> str:
    if seconds < INSTANT:
        return "under 0.1 s"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if minutes else f"{rest} s"
    return f"{minutes // 60:,} h {minutes % 60} min"


def rough_duration_text(seconds: float) -> str:
    return duration_text(seconds) if seconds < INSTANT else f"about {duration_text(seconds)}"


def disk_text(size: float) -> str:
    return f"{size_text(size)} of disk" if round(size) > 0 else "no disk"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
