"""What probes and workers share: the call, and the checks on what its function does."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from memguard.call import MapCall
from memguard.sandbox import side_effects
from memguard.usercode.digest import Captured, capture
from memguard.usercode.variables import generators


def capture_function(call: MapCall, *, thorough: bool = False, read_gpu: bool = False) -> Captured:
    roots: dict[str, object] = {"the function": call.function, "fn_kwargs": call.arguments["fn_kwargs"]}
    for number, split in enumerate(call.splits):
        roots["the transform" + "'" * number] = split.dataset.format["format_kwargs"]
    return capture(roots, thorough=thorough, read_gpu=read_gpu)


class Host:
    """Made in the kernel. `begin` and every request then run wherever the work does."""

    def __init__(self, call: MapCall, guarded: bool) -> None:
        self.call = call
        self._guarded = guarded
        self._generators = {variable.label: variable.get() for variable in generators()}

    def begin(self, cursor: memoryview) -> None:
        self.cursor = cursor
        others = [thread for thread in threading.enumerate() if not thread.name.startswith("memguard")]
        self._other_threads = {thread.ident for thread in others} - {threading.get_ident()}
        # A new interpreter seeds these afresh, and Python reseeds `random` in every fork.
        for variable in generators():
            if variable.label in self._generators:
                variable.set(self._generators[variable.label])

    def guard(self, folder: Path) -> AbstractContextManager[None]:
        return (
            side_effects.kept_inside([str(folder)], self._other_threads) if self._guarded else nullcontext()
        )
