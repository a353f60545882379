"""Define the public functions."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from memguard.core.guard.guard import current
from memguard.core.options import read_options
from memguard.core.source.quote import name_of
from memguard.guarding import run_map
from memguard.loading.load import load
from memguard.mapping.call.capture import capture_call
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.pipeline import report_on
from memguard.mapping.stream.request import StreamRequest, capture_request
from memguard.mapping.summary.display import Display
from memguard.models.job import of_function
from memguard.models.preflight import preflight as run_preflight
from memguard.models.target import read_target
from memguard.notebook.display import default_display
from memguard.report.report import Report

Size = int | float | str | None


def profile(
    data: Any,
    function: Any = None,
    *args: Any,
    memory_limit: Size = None,
    gpu_memory_limit: Size = None,
    **kwargs: Any,
) -> Report:
    """Forecast `data.map(function, *args, **kwargs)` without running it.

    The function is called on some rows, in a child process. The limits may be larger than this
    machine's, to see what another would do. A stream is forecast from its first rows.
    """
    call = _capture("map", data, (function, *args), kwargs)
    return report_on(call, read_options(_limit(memory_limit), gpu_memory_limit), Display())


def map(
    data: Any,
    function: Any = None,
    *args: Any,
    memory_limit: Size = None,
    gpu_memory_limit: Size = None,
    output: str | os.PathLike[str] | None = None,
    on_error: str = "raise",
    engine: str = "auto",
    probe: bool = True,
    row_timeout: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Dataset | DatasetDict:
    """Run `data.map(function, *args, **kwargs)`, profiled, tuned and in chunks, within a memory limit.

    data: a Dataset, a DatasetDict, a stream or a dict of streams, or any source that `memguard.load` takes.
    memory_limit: bytes or "4GB", for the kernel and its workers together. In a guarded cell, the default is its limit.
    output: a folder or an fsspec URL for the result, which `datasets.load_from_disk` opens.
    storage_options: for that URL's filesystem, such as its keys.
    on_error: "skip" leaves out the rows that fail, and lists them in `last_run().skipped`.
    engine: "workers" or "kernel", to insist on where the function runs; "ray" for a cluster.
    probe: False calls the function exactly once a row, and so gives no forecast.
    row_timeout: seconds after which a row has failed.
    """
    options = read_options(
        _limit(memory_limit), gpu_memory_limit, output, on_error, engine, probe, row_timeout, storage_options
    )
    return run_map(_capture("map", data, (function, *args), kwargs), options, default_display())


def filter(
    data: Any,
    function: Any = None,
    *args: Any,
    memory_limit: Size = None,
    gpu_memory_limit: Size = None,
    output: str | os.PathLike[str] | None = None,
    on_error: str = "raise",
    engine: str = "auto",
    probe: bool = True,
    row_timeout: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Dataset | DatasetDict:
    """Run `data.filter(function, *args, **kwargs)`, with the options of `memguard.map`."""
    options = read_options(
        _limit(memory_limit), gpu_memory_limit, output, on_error, engine, probe, row_timeout, storage_options
    )
    return run_map(_capture("filter", data, (function, *args), kwargs), options, default_display())


def preflight(
    function: Callable[[], Any],
    gpu: str | None = None,
    gpu_memory_limit: Size = None,
    memory_limit: Size = None,
) -> Report:
    """Forecast whether the models that `function` loads, trains or runs will fit, without running them.

    function: takes no arguments. It is called in a sealed child, on tensors that have no values.
    gpu: a card's name, such as "T4". By default it is this machine's, and with none the forecast is for the CPU.
    gpu_memory_limit: bytes or "15GB", in place of the card's own memory.
    """
    options = read_options(memory_limit, gpu_memory_limit)
    return run_preflight(
        of_function(function), read_target(gpu, options.gpu_memory_limit, options.memory_limit)
    )


def _limit(named: Size) -> Size:
    """Returns the call's own limit, or else that of the guarded cell or script that makes it."""
    guard = current()
    return guard.asked_limit if named is None and guard is not None else named


def _capture(kind: str, data: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> MapCall | StreamRequest:
    if isinstance(data, IterableDataset | IterableDatasetDict):
        return capture_request(kind, data, args, kwargs)
    if isinstance(data, Dataset | DatasetDict):
        return capture_call(kind, data, args, kwargs)
    written = repr(os.fspath(data)) if isinstance(data, str | os.PathLike) else name_of(data, "source")
    call = capture_call(kind, load(data), args, kwargs)
    return replace(call, code={**call.code, "data": f"memguard.load({written})"}, is_loaded=True)
