"""Learn the shape of a model's input in a probe, and what the model would hold on a GPU."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memguard.forecast.hollow import cards
from memguard.forecast.hollow.allocators import CudaAllocator, replay
from memguard.forecast.hollow.forked import read_trace, trace_in_a_fork
from memguard.mapping.profile.measurements import Measurement

# Reserved over allocated. Generation leaves far more in the allocator's cache, which gives it back when it must.
MOST_GPU_SLACK = 1.5


@contextmanager
def noting_model_input(is_wanted: bool) -> Iterator[list[int]]:
    """Gives a list that is filled with the shape of the first tensor to reach a model."""
    shape: list[int] = []
    if not is_wanted or (torch := sys.modules.get("torch")) is None:
        yield shape
        return

    def on_module(_module: Any, inputs: tuple[Any, ...]) -> None:
        if not shape:
            shape.extend(next((each.shape for each in inputs if isinstance(each, torch.Tensor)), ()))

    with torch.nn.modules.module.register_module_forward_pre_hook(on_module):
        yield shape


def on_a_card(
    call: Callable[[], Any], rows: int, most_rows: int, limit: int, path: Path
) -> list[Measurement]:
    """Traces a call of `rows` on hollow tensors, and returns all that a card would hold at sizes up to `most_rows`."""
    card = cards.of_size(limit)
    trace_in_a_fork(lambda _: call(), card, True, path)
    trace = read_trace(path)
    # Once the model has run, the zeros that it returned may well trouble the rest of the function.
    if trace is None or not trace.facts.has_run_a_model or (trace.stop is not None and trace.stop.spoils):
        return []
    shape = max((mark.shape for mark in trace.marks), key=math.prod)
    sizes = {rows, most_rows, *(4**power for power in range(most_rows.bit_length()) if 4**power < most_rows)}
    points = []
    for size in sorted(sizes):
        # A function that makes its own smaller batches holds no more for a larger call.
        events = trace.gpu.rescaled(rows, size if shape[:1] >= (rows,) else min(size, rows))
        peaks = replay(events, CudaAllocator(math.inf))
        held = min(peaks.reserved, MOST_GPU_SLACK * peaks.allocated) + card.context
        model_input = (size, *shape[1:]) if shape[:1] == (rows,) else shape
        points.append(Measurement(size, 0, 0, 0, gpu_allocated=int(held), model_input=model_input))
    return points
