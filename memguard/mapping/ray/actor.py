"""A Ray actor is the local worker and its meter, on another machine and with only the rows in hand."""

from __future__ import annotations

import io
import os
import pickle
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.table import MemoryMappedTable

from memguard.core.arrow.internals import rebuilt
from memguard.core.machine import memory
from memguard.core.process import native
from memguard.core.process.inline import Inline
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.core.process.workers import Request, request
from memguard.mapping.call.map_call import Split
from memguard.mapping.call.plain import in_the_kernel
from memguard.mapping.function.policy import Policy, Traits
from memguard.mapping.ray import wire
from memguard.mapping.ray.wire import Answer, TaskRows
from memguard.mapping.run.tasks import Conversion, Outcome, Task
from memguard.mapping.run.worker import Worker

_MOST_PRINTED = 100_000  # characters for one task, far more than a cell shows


class _PartialWorker(Worker):
    """This worker has only the rows of the task in hand."""

    def on_rows(self, rows: TaskRows, asked: Request[Any]) -> Any:
        """Answers a request on these rows. Here `rows.stream` is a file."""
        whole, splits = self.call, list(self.call.splits)
        empty = splits[rows.split].dataset
        dataset = rebuilt(empty, MemoryMappedTable.from_file(str(rows.stream)), empty.features, "chunk")
        splits[rows.split] = replace(splits[rows.split], dataset=dataset, first=rows.first)
        self.call, self._stored_at = replace(whole, splits=tuple(splits)), rows.stored_at
        try:
            return asked.answer(self)
        finally:
            self.call = whole

    def stored_rows(self, split: Split, rows: Sequence[int]) -> pa.Array:
        places = rows if self._stored_at is None else self._stored_at[np.array(rows) - split.first]
        return pa.array(places, pa.uint64())


class RayWorker:
    """This is the actor. It runs each task in a child of its own, under the limit, or in itself if it has a GPU."""

    def load(
        self, packed: Any, traits: Traits, policy: Policy, skip_errors: bool, setup: Setup, on_gpu: bool
    ) -> tuple[str, dict[str, str]]:
        call, from_kernel = pickle.loads(packed)
        from_kernel.arrive(call)
        self._printed, self._meter = io.StringIO(), Meter(None)
        self._folder = Path(tempfile.mkdtemp(prefix="memguard-"))
        worker = _PartialWorker(call, traits, policy, skip_errors, (self._folder,))
        self._pool: Pool | Inline
        if on_gpu:  # CUDA cannot cross a fork, and Ray replaces an actor that dies
            native.set_threads(setup.threads)
            self._pool = in_the_kernel(worker, self._meter, self._print)
        else:
            self._pool = Pool(worker, replace(setup, folders=(self._folder,)), self._meter, self._print)
        return socket.gethostname(), wire.versions()

    def _print(self, text: str) -> None:
        if self._printed.tell() < _MOST_PRINTED:
            self._printed.write(text)

    def serve(
        self, rows: TaskRows, method: Callable[..., Any], task: Task, room: int, patience: float | None
    ) -> Answer:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        try:
            rows = replace(rows, stream=wire.write_file(rows.stream, folder))
            if isinstance(task, Conversion):
                asked = Request(method, (replace(task, chunk=replace(task.chunk, file=rows.stream)), folder))
            else:
                asked = request(_PartialWorker.on_rows, rows, Request(method, (task, folder)))
            self._meter.allow(memory.resident(os.getpid()), room)
            self._pool.patience = patience
            with redirect_stdout(self._printed):
                reply = self._pool.call(asked)
            if isinstance(self._pool, Pool):
                self._pool.flush()
            printed, self._printed = self._printed.getvalue(), io.StringIO()
            chunks = reply.value.chunks if isinstance(reply.value, Outcome) else []
            contents = [np.fromfile(chunk.file, np.uint8) for chunk in chunks if chunk.file is not None]
            unopened = [path for path in wire.paths_in_errors(reply.value) if not os.access(path, os.R_OK)]
            return Answer(reply.value, reply.seconds, reply.peak, reply.kept, printed, contents, unopened)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def refresh(self) -> None:
        """Drops what the function has leaked, without loading it again."""
        self._pool.reset()

    def close(self) -> None:
        self._pool.close()
        shutil.rmtree(self._folder, ignore_errors=True)
