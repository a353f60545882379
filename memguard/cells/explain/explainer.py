"""From an out-of-memory error to its card. The frames are read first, then freed, and only then is a fix tried."""

from __future__ import annotations

import ast
import itertools
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from memguard.cells.explain.card import Explanation
from memguard.cells.explain.editing import Cause, Draft, draft_of
from memguard.cells.explain.holders import Holder, Scope, find_holders, gpu_account, ram_account
from memguard.cells.explain.loops import running_loops
from memguard.cells.explain.model_run import find_run
from memguard.cells.explain.proof import Prover, Result
from memguard.cells.explain.rules import find_cause
from memguard.cells.explain.scene import Figures, Scene, read_frames
from memguard.cells.explain.values import names_in, shape_of, shape_text
from memguard.core.errors import MemGuardError
from memguard.core.guard import frames, refusals
from memguard.core.guard.block import is_explained
from memguard.core.guard.shortage import Shortage
from memguard.core.log import log
from memguard.core.machine import cuda, gpus, memory, read_machine
from memguard.core.objects.footprints import RAM
from memguard.core.process.failure import is_raised_by_the_user, text_of
from memguard.core.process.native import trim_heap
from memguard.core.source.edits import CannotEdit
from memguard.core.source.fixes import Rewrite
from memguard.core.store.store import default_folder
from memguard.core.units import MB, parse_size, size_text
from memguard.forecast.hollow.fit import CheckFit
from memguard.report.report import Report, keep

_SEEN = "_explained_by_memguard"
_MOST_DRAFTS = 16
_MOST_LISTED = 5
# torch's message has the figures of the moment, before the failed line's tensors were freed.
_DEVICE = re.compile(r"\bGPU (\d+)\b")
_ALLOCATED = re.compile(r"([\d.]+ \w+) is allocated by PyTorch")
_UNUSED = re.compile(r"([\d.]+ \w+) is reserved by PyTorch but unallocated")


class Explainer:
    """Explains the errors of one cell or script. A fault in it is logged, and the error is shown without it."""

    def __init__(
        self,
        namespace: dict[str, Any],
        typed: str,
        memory_limit: int | None,
        show: Callable[[Report], None],
        check_fit: CheckFit,
        *,
        is_script: bool = False,
    ) -> None:
        self._namespace, self._typed, self._limit = namespace, typed, memory_limit
        self._show, self._check_fit, self._is_script = show, check_fit, is_script
        self._gpu_baselines: dict[int, int] = {}
        with _never_failing():
            self._gpu_baselines = cuda.allocated()
        self._found: Explanation | None = None
        self._drafts: list[Draft] = []
        self._is_of_a_model = self._is_on_gpu = False

    def on_stop(self, shortage: Shortage, errors: Sequence[BaseException]) -> str:
        """Frees the errors' frames, and returns the lines that the guard's own error ends with."""
        largest = ""
        with _never_failing():
            largest = self._read(errors, shortage)
        frames.free(errors)
        with _never_failing():
            found = self._finish()
            shortage.has_known_cause = bool(found.rule)
            cause = [f"Cause: {found.message}", f"Fix: {found.advice}"] if found.rule else []
            return "\n".join([*cause, largest]).strip()
        return ""

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.on_error(error)
            raise

    def on_error(self, error: BaseException) -> None:
        """Explains a GPU's error, or a MemoryError where there is no guard. The error stays as it is."""
        with _never_failing():
            chain = list(frames.linked(error))
            if any(
                isinstance(each, MemGuardError) or is_explained(each) or _SEEN in vars(each) for each in chain
            ):
                return
            short = [each for each in chain if cuda.is_out_of_memory(each)]
            if not short and refusals.is_refusal(error) and not is_raised_by_the_user(error):
                short = [error]
            if short:
                setattr(error, _SEEN, True)
                self._read([short[-1], error], None)
                frames.free([error])
                self._finish()

    def _read(self, errors: Sequence[BaseException], shortage: Shortage | None) -> str:
        """Keeps only text and figures. Returns a line on the largest variables."""
        self._found, self._drafts = None, []
        error, places = errors[0] if errors else None, shortage.places if shortage else []
        stack = read_frames(errors, {place.frame_id: place.line for place in places})
        own = [frame.live for frame in stack if frame.source is not None]
        holders = find_holders(self._namespace, own, [frame.live for frame in stack if frame.source is None])
        ram = self._ram_figures(error, shortage)
        self._is_on_gpu = error is not None and cuda.is_out_of_memory(error)
        figures = self._gpu_figures(error, ram) if error is not None and self._is_on_gpu else ram
        passed = [(str(place.names.get("__name__")), place.code.co_name) for place in places]
        scene = Scene(error, stack, self._namespace, holders, figures or ram, passed)
        accounts = [ram_account(holders, ram.limit, ram.used)]
        for use in cuda.read_use():
            if figures is None or figures.gpu is None or figures.gpu.device != use.device:
                accounts.append(gpu_account(holders, use))
        if figures is not None and figures.gpu is not None:
            accounts.insert(0, gpu_account(holders, figures.gpu, figures.used))
        self._found = Explanation(
            headline=_headline(figures, shortage),
            running="",
            accounts=tuple(accounts),
            is_script=self._is_script,
            free_ram=ram.free,
        )
        with _never_failing():
            self._found = replace(self._found, running=_running_text(scene))
        # Where a child process took the memory, the kernel's frames say nothing of why.
        if figures is not None and not (shortage and shortage.child) and (found := find_cause(scene)):
            self._found = replace(
                self._found, rule=found[0], message=found[1].message, advice=found[1].advice
            )
            self._draft(scene, found[1])
        return _largest_text(holders)

    def _draft(self, scene: Scene, cause: Cause) -> None:
        self._is_of_a_model = cause.is_of_a_model
        with _never_failing():
            for fix in itertools.islice(cause.fixes, _MOST_DRAFTS):
                self._drafts.append(draft_of(scene, fix, self._typed))

    def _finish(self) -> Explanation:
        assert self._found is not None
        found, check_fit = self._found, self._check_fit if self._is_of_a_model else None
        with _never_failing():
            if chosen := Prover(self._namespace, self._limit, check_fit, self._is_on_gpu).choose(
                self._drafts
            ):
                draft, trial = chosen
                rewrite = Rewrite(draft.cell, draft.diff, f"{draft.effect} {trial.sentence}", (found.rule,))
                found = replace(found, rewrite=rewrite, is_proven=trial.result is Result.HOLDS)
        keep(report := found.report())
        self._show(report)
        return found

    def _ram_figures(self, error: BaseException | None, shortage: Shortage | None) -> Figures:
        trim_heap()
        now = memory.tree_use()
        if shortage is not None:
            used = max(shortage.used, now)
            return Figures(
                RAM, shortage.limit, used, shortage.asked, used - now, shortage.baseline, shortage.is_refusal
            )
        limit = now + read_machine(default_folder(), now).free_ram(self._limit)
        return Figures(RAM, limit, now, refusals.size_asked(error) if error else 0, 0, now)

    def _gpu_figures(self, error: BaseException, ram: Figures) -> Figures | None:
        """Returns None for another framework's error, or a device whose memory cannot be read."""
        text = text_of(error)
        if type(error).__module__.partition(".")[0] not in ("torch", "builtins") or "CU" not in text:
            return None
        named = int(found[1]) if (found := _DEVICE.search(text)) else None
        if not _UNUSED.search(text):  # then the fragments are what the cache cannot give back
            cuda.release(collect=False)
        uses = [use for use in cuda.read_use() if named in (None, use.device)] or _untouched(named or 0)
        if not uses:
            return None
        use = min(uses, key=lambda each: each.room - each.allocated)
        used = max(_size_in(_ALLOCATED, text) or 0, use.allocated)
        fragments = _size_in(_UNUSED, text)
        return Figures(
            f"cuda:{use.device}",
            use.room,
            used,
            refusals.size_asked(error),
            used - use.allocated,
            self._gpu_baselines.get(use.device, 0),
            gpu=use,
            fragments=use.reserved - use.allocated if fragments is None else fragments,
            free_ram=ram.free,
        )


@contextmanager
def _never_failing() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except CannotEdit as reason:
        log.debug("no more fixes are offered, since %s", reason)
    except (Exception, KeyboardInterrupt):
        # As text, since a log record would keep the frames alive.
        log.debug("explaining an error failed: %s", traceback.format_exc(chain=False))


def _untouched(device: int) -> list[cuda.CudaUse]:
    """torch has no figures for a card on which its very first request failed."""
    cards = gpus.read_gpus()[device : device + 1]
    return [cuda.CudaUse(device, card.name, card.free, 0, 0, 0, 0, card.total, card.used) for card in cards]


def _size_in(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    if found is None:
        return None
    return parse_size(found[1], "torch's figure") if float(found[1].split()[0]) else 0


def _headline(figures: Figures | None, shortage: Shortage | None) -> str:
    if figures is None:
        return "A device ran out of memory."
    place = "Out of RAM" if figures.gpu is None else f"Out of memory on GPU {figures.gpu.device}"
    if shortage is not None and shortage.child:
        return f"{place}. {shortage.child}."
    free = max(figures.free - figures.fragments, 0)
    if figures.asked > free:
        return f"{place}: {size_text(figures.asked)} was asked for, and {size_text(free)} was free."
    in_use = f"{size_text(figures.used)} in use of {size_text(figures.limit)}"
    if figures.request > figures.limit / 10:
        return f"{place}: a request for {size_text(figures.asked) if figures.asked else 'more'} was refused, with {in_use}."
    return f"{place}, with {in_use}."


def _running_text(scene: Scene) -> str:
    own = [frame for frame in scene.own_frames if frame.source and scene.is_editable(frame.source)]
    if not own:
        return ""
    parts = [f"line {own[-1].line}" + ("" if own[-1].function.startswith("<") else f" in {own[-1].function}")]
    parts += [
        f"{loop.progress} of the loop on line {loop.node.lineno}"
        for loop in running_loops(scene)
        if loop.progress
    ]
    inner = scene.frames[scene.frames.index(own[-1]) + 1 :]
    if run := find_run(scene):
        parts.append(run.text())
    elif public := [frame for frame in inner if frame.function[0].isalpha() and "wrap" not in frame.function]:
        parts.append(f"in {public[0].function} of {public[0].module.partition('.')[0]}")
    if not run and (site := scene.operation):
        arrays = {
            name: shape
            for name in sorted(names_in(site.node))
            if (shape := shape_of(site.frame.value(ast.Name(name))))
        }
        if arrays:
            parts.append(
                "on " + " and ".join(f"`{name}` of {shape_text(shape)}" for name, shape in arrays.items())
            )
    return f"It was running {', '.join(parts)}."


def _largest_text(holders: Sequence[Holder]) -> str:
    named = [
        each for each in holders if each.scope in (Scope.VARIABLE, Scope.LOCAL) and each.usage.at(RAM) >= MB
    ]
    ranked = sorted(named, key=lambda each: -each.usage.at(RAM))[:_MOST_LISTED]
    listed = ", ".join(f"{each.name} ({each.kind}, {size_text(each.usage.at(RAM))})" for each in ranked)
    return f"Largest variables: {listed}." if listed else ""
