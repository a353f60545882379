"""Describe the short answer to whether a cell's models fit, for features that only need to prove a fix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Fit:
    verdict: str  # as in a Report
    device: str = "RAM"  # or "GPU"
    peak: float | None = None  # expected bytes on that device; in RAM, beyond what the kernel holds
    room: int = 0
    batch_size: int | None = None  # as written
    largest_batch: int | None = None  # 0 if not even one row fits
    is_accumulation_neutral: bool = False
    reason: str = ""  # why there is no figure, or only one for part of the cell

    @property
    def fits(self) -> bool | None:
        return None if self.verdict == "unknown" else self.verdict == "fits"


class CheckFit(Protocol):
    def __call__(
        self,
        cell: str,
        namespace: dict[str, Any],
        *,
        gpu: str | None = None,
        gpu_memory_limit: int | None = None,
        memory_limit: int | None = None,
        seconds: float = 30,
        finds_batch: bool = True,
        keeps_to_limit: bool = False,
    ) -> Fit: ...
