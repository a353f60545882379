"""Take an out-of-memory error to its card. The frames are read first, then freed, and only then is a fix tried."""

from __future__ import annotations

import itertools
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from memguard.cells.explain.card import Explanation, headline, running_text
from memguard.cells.explain.drafts import Draft, draft_of
from memguard.cells.explain.editing import Cause
from memguard.cells.explain.holders import Account, Holder, Scope, find_holders, gpu_account, ram_account
from memguard.cells.explain.proof import Prover, Result
from memguard.cells.explain.rules import find_cause
from memguard.cells.explain.scene import Figures, Scene
from memguard.cells.explain.stack import read_frames
from memguard.core.errors import MemGuardError
from memguard.core.guard import frames, refusals
from memguard.core.guard.final_error import is_explained
from memguard.core.guard.shortage import Shortage
from memguard.core.log import log
from memguard.core.machine import cuda, gpus, memory, read_machine
from memguard.core.objects.footprints import RAM
from memguard.core.objects.variables import largest_of
from memguard.core.process.failure import is_raised_by_the_user, text_of
from memguard.core.process.native import trim_heap
from memguard.core.source.edits import CannotEdit
from memguard.core.source.fixes import Rewrite
from memguard.core.store.store import default_folder
from memguard.core.units import parse_size, size_text
from memguard.forecast.hollow.fit import CheckFit
from memguard.report.report import Report, keep

_SEEN = "_explained_by_memguard"
_MOST_DRAFTS = 16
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
            if any(map(_has_its_own_account, chain)):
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
        self._found = Explanation(
            headline=headline(figures, shortage),
            running="",
            accounts=_accounts(holders, ram, figures),
            is_script=self._is_script,
            free_ram=ram.free,
        )
        with _never_failing():
            self._found = replace(self._found, running=running_text(scene))
        # Where a child process took the memory, the kernel's frames say nothing of why.
        if figures is not None and not (shortage and shortage.child) and (found := find_cause(scene)):
            rule, cause = found
            self._found = replace(self._found, rule=rule, message=cause.message, advice=cause.advice)
            self._draft(scene, cause)
        return _largest_text(holders)

    def _draft(self, scene: Scene, cause: Cause) -> None:
        self._is_of_a_model = cause.is_of_a_model
        with _never_failing():
            for fix in itertools.islice(cause.fixes, _MOST_DRAFTS):
                self._drafts.append(draft_of(scene, fix, self._typed))

    def _finish(self) -> Explanation:
        assert self._found is not None
        found, check_fit = self._found, self._check_fit if self._is_of_a_model else None
        prover = Prover(self._namespace, self._limit, check_fit, self._is_on_gpu)
        with _never_failing():
            if chosen := prover.choose(self._drafts):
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
        return Figures(RAM, limit, now, refusals.size_asked(error) if error else 0, temporary=0, baseline=now)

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


def _has_its_own_account(error: BaseException) -> bool:
    return isinstance(error, MemGuardError) or is_explained(error) or _SEEN in vars(error)


def _accounts(holders: Sequence[Holder], ram: Figures, short: Figures | None) -> tuple[Account, ...]:
    """Returns an account of the RAM and of each GPU, and first that of the place that ran short."""
    in_ram = ram_account(holders, ram.limit, ram.used)
    if short is None or short.gpu is None:
        return (in_ram, *(gpu_account(holders, use) for use in cuda.read_use()))
    others = [gpu_account(holders, use) for use in cuda.read_use() if use.device != short.gpu.device]
    return (gpu_account(holders, short.gpu, short.used), in_ram, *others)


def _untouched(device: int) -> list[cuda.CudaUse]:
    """torch has no figures for a card on which its very first request failed."""
    cards = gpus.read_gpus()[device : device + 1]
    return [cuda.CudaUse(device, card.name, card.free, 0, 0, 0, 0, card.total, card.used) for card in cards]


def _size_in(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    if found is None:
        return None
    return parse_size(found[1], "torch's figure") if float(found[1].split()[0]) else 0


def _largest_text(holders: Sequence[Holder]) -> str:
    named = [each for each in holders if each.scope in (Scope.VARIABLE, Scope.LOCAL)]
    largest = largest_of((each.name, each.kind, each.usage.at(RAM)) for each in named)
    listed = ", ".join(f"{name} ({kind}, {size_text(size)})" for name, kind, size in largest)
    return f"Largest variables: {listed}." if listed else ""
