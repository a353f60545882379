"""Hold one pool under the limit: the meter reads in the kernel, and the monitor covers the time between readings."""

from __future__ import annotations

from memguard.core.log import log
from memguard.core.monitor.client import IS_POSSIBLE, PoolLink
from memguard.core.process import seal
from memguard.core.process.meter import Meter

_MONITORED_POLL_SECONDS = 0.01  # often enough for the recorded peak, while the monitor holds the limit


class PoolLimit:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._link: PoolLink | None = None
        self._told: object = None

    @property
    def link(self) -> PoolLink | None:
        """Return the live link to the monitor.

        The pool waits on this beside its children, and calls `hear` when it is readable.
        """
        return None if self._link is None or self._link.has_ended else self._link

    @property
    def poll_seconds(self) -> float:
        return max(self._meter.poll_seconds, _MONITORED_POLL_SECONDS if self.link else 0)

    def connect(self) -> None:
        """Link to the monitor, unless this process is sealed.

        A sealed process may start no program, and its own parent's monitor sees its children.
        """
        if IS_POSSIBLE and not seal.is_on and self.link is None:
            self.close()
            self._link, self._told = PoolLink(), None

    def await_monitor(self) -> None:
        """Wait for the monitor if memory is near the limit, where no row may start before it is on watch."""
        if self._meter.is_near and self.link is not None and not self.link.has_spoken:
            self.hear()

    def hear(self) -> None:
        if self.link is not None and self.link.has_frozen():
            log.debug("the monitor froze the workers")
            self._meter.refresh()

    def tell(self, workers: list[int]) -> None:
        """Send the meter's latest reading, if that or the workers have changed."""
        meter = self._meter
        if self.link is not None and (news := (meter.read_at, meter.threshold, workers)) != self._told:
            self._told = news
            resident = {pid: reading.resident for pid, reading in meter.readings.items()}
            room, copyable = meter.threshold - meter.used_when_read, sum(meter.forks.values())
            self.link.tell(room, workers, resident, meter.faults, copyable)

    def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()
