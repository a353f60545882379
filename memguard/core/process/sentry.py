"""A process that holds the limit while the kernel is too busy to. `sentry_main.py` is its other side."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from memguard.core.log import log
from memguard.core.process.meter import Meter

IS_POSSIBLE = sys.platform == "linux"


class Sentry:
    def __init__(self) -> None:
        script = str(Path(__file__).with_name("sentry_main.py"))
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Interrupt goes to the kernel's whole group
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._readings, self._alarms = self._process.stdin, self._process.stdout
        self._told: object = None
        self.has_spoken = self.has_ended = False

    def fileno(self) -> int:
        """Readable once it is on watch, and then whenever it has frozen the workers."""
        return self._alarms.fileno()

    def has_frozen(self) -> bool:
        """Waits for its next word."""
        said = os.read(self.fileno(), 4096)
        self.has_spoken, self.has_ended = True, not said
        if self.has_ended:
            log.debug("the sentry has ended, so only the kernel watches the limit")
        return b"!" in said

    def tell(self, meter: Meter, workers: list[int]) -> None:
        """Only news is sent. It thaws the workers if they are under the threshold."""
        if (news := (meter.read_at, meter.threshold, workers)) == self._told:
            return
        self._told = news
        reading = {
            "room": meter.threshold - meter.used_when_read,
            "workers": workers,
            "resident": [(pid, found.resident) for pid, found in meter.readings.items()],
            "faults": list(meter.faults.items()),
            "copyable": sum(meter.forks.values()),
        }
        with suppress(OSError):
            self._readings.write(json.dumps(reading).encode() + b"\n")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._readings.close()
        self._alarms.close()
