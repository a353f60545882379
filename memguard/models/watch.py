"""Give a long `Trainer.train()` a preflight beside it, and speak only if a later batch or the evaluation will not fit.

It traces in a new interpreter: a fork would come to hold a second copy of the weights, as training rewrites them.
"""

from __future__ import annotations

import copy
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from memguard.core.log import log
from memguard.core.machine import read_machine
from memguard.core.options import Options
from memguard.core.patching import after_imports, inside_guarded_call, patched
from memguard.core.process import seal
from memguard.core.store.store import default_folder
from memguard.core.units import MB
from memguard.models.explorer import Explorer
from memguard.models.job import Job
from memguard.models.packing import pack
from memguard.models.preflight import FIRST_TRACE_SECONDS, explore
from memguard.models.session import Session
from memguard.models.target import Target, read_target
from memguard.models.view import PreflightView
from memguard.report.report import Report, keep

SECONDS_BEFORE = 30
_LEAST_SPARE_RAM = 1200 * MB  # about twice what the new interpreter takes
_RAM_LEFT_TO_THE_RUN = 400 * MB  # the preflight is ended this far short of the limit
_LARGEST_SNAPSHOT = 100 * MB  # the run waits while it is taken
_SECONDS_TO_END = 2
_TRAINER = "transformers.trainer"
_TITLE = "memguard traced the rest of this training, which goes on unchanged."

Show = Callable[[Report], None]


@contextmanager
def watching_trainers(
    options: Options, names: Mapping[str, Any], new_output: Callable[[], Show]
) -> Iterator[None]:
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if inside_guarded_call():
            return original(trainer, *args, **kwargs)
        watch, handler = _Watch(trainer, options, names, new_output()), sys.modules[_TRAINER].CallbackHandler
        with closing(watch), patched(handler, "on_step_end", watch.on_step_end):
            return original(trainer, *args, **kwargs)

    def patch(_module: str = "") -> None:
        kind = getattr(sys.modules.get(_TRAINER), "Trainer", None)
        if kind is not None and not inside_guarded_call():
            stack.enter_context(patched(kind, "train", train))

    with ExitStack() as stack:
        patch()
        stack.enter_context(after_imports(_TRAINER.__eq__, patch))
        yield


@contextmanager
def _silently() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.debug("the preflight beside a training run failed", exc_info=True)


class _Watch:
    def __init__(self, trainer: Any, options: Options, names: Mapping[str, Any], show: Show) -> None:
        self._trainer, self._options, self._names, self._show = trainer, options, names, show
        self._due = time.monotonic() + SECONDS_BEFORE
        self._target: Target | None = None
        self._session: Session | None = None
        self._thread = threading.Thread(target=self._trace, name="memguard-preflight", daemon=True)
        with _silently():  # the trace begins where the training does, so the room is read now
            self._optimizer = trainer.optimizer
            if seal.is_possible():
                self._target = read_target(None, None, options.memory_limit)

    def on_step_end(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._target is not None and time.monotonic() > self._due:
            target, self._target = self._target, None
            with _silently():
                self._start(target)
        return original(*args, **kwargs)

    def _start(self, target: Target) -> None:
        spare = read_machine(default_folder()).free_ram(self._options.memory_limit)
        if spare < _LEAST_SPARE_RAM or self._trainer.state.global_step >= self._trainer.state.max_steps:
            return
        names = (name for name, value in self._names.items() if value is self._trainer)
        name = next((name for name in names if not name.startswith("_")), "trainer")
        job = Job(f"{name}.train()\n", {name: self._as_it_began()})
        packed = pack(job, _LARGEST_SNAPSHOT)
        if not packed.problem:
            self._session = Session(
                replace(job, namespace={}), target, (packed, spare - _RAM_LEFT_TO_THE_RUN)
            )
            self._thread.start()

    def _as_it_began(self) -> Any:
        """Returns a shallow copy of the Trainer, without what it has set up for this run."""
        trainer, optimizer = copy.copy(self._trainer), getattr(self._optimizer, "optimizer", self._optimizer)
        trainer.callback_handler = handler = copy.copy(trainer.callback_handler)
        vars(handler).update(
            callbacks=[], train_dataloader=None, eval_dataloader=None, optimizer=None, lr_scheduler=None
        )
        vars(trainer).update(optimizer=optimizer, lr_scheduler=None, is_in_train=False, model_init=None)
        vars(trainer).update(accelerator=None, gather_function=None, _eval_dataloaders={})
        return trainer

    def _trace(self) -> None:
        assert self._session is not None
        with _silently(), closing(self._session):
            explorer = Explorer(self._session, FIRST_TRACE_SECONDS)
            if explorer.written.verdict == "too_big":
                self._tell(PreflightView(explorer.written))
                self._tell(explore(explorer, lambda _: None))

    def _tell(self, view: PreflightView) -> None:
        if self._session is not None and not self._session.cancelled.is_set():
            keep(report := replace(view, title=_TITLE).report())
            self._show(report)

    def close(self) -> None:
        if self._session is not None:
            self._session.cancelled.set()
            with _silently():
                self._thread.join(_SECONDS_TO_END)
