"""In a guarded cell, size a huge tokenizer, extractor or torch.load call before it is made."""

from __future__ import annotations

import inspect
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from memguard.cells import remedies, sizing
from memguard.cells.building import watching_builders
from memguard.core.errors import DoesNotFit
from memguard.core.guard.guard import never_lost, paused
from memguard.core.machine import read_machine
from memguard.core.options import Options
from memguard.core.patching import inside_guarded_call, patched
from memguard.core.process.child import start_method
from memguard.core.process.meter import Meter
from memguard.core.source import origins, preprocessors, quote
from memguard.core.source.edits import comment, edited_call
from memguard.core.source.fixes import NOWHERE, CallEdit, Rewrite, Wrap
from memguard.core.source.text import user_frames
from memguard.core.store.store import default_folder
from memguard.core.units import MB, count_text, size_text
from memguard.report.card import Card
from memguard.report.report import FIGURES, Finding, Forecast, Range, keep, unmeasured

_ALWAYS_SAFE = 100 * MB  # a call that cannot need more is not worth a probe
_CLEARLY_FITS = 1 / 2  # of the free RAM; under it, even a rough figure will do
# How a checkpoint's index names the device of a tensor.
_DEVICE = re.compile(rb"(?:cuda|xpu|hpu|npu|xla|mps):\d|\x00mps")
_MOST_INDEX = 8 * MB
_COLUMNS = {"text": ("text", "text"), "audio": ("audio", "clip"), "image": ("image", "image")}


class LargeCalls:
    """Refuses a call that would not fit. `on_fit` hears of each that was sized and does."""

    def __init__(self, options: Options, on_fit: Callable[[str], None]) -> None:
        self._options, self._on_fit = options, on_fit
        self._costs: dict[tuple[int, str], tuple[float, float]] = {}  # a rough bound, and the forecast for it
        self._warned = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as patches:
            patches.enter_context(preprocessors.watching_preprocessors(self._on_call))
            # torch.load itself stays as it is, since people keep it and pickle it.
            if "_open_file_like" in getattr(files := sys.modules.get("torch.serialization"), "__dict__", ()):
                patches.enter_context(patched(files, "_open_file_like", self._on_open))
            patches.enter_context(watching_builders(self._free_ram))
            yield

    def _on_call(
        self, kind: str, owner: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if inside_guarded_call():
            return call(*args, **kwargs)
        self._warn_of_ignored_argument(kwargs)
        items = preprocessors.input_of(args, kwargs)
        if (bound := sizing.upper_bound(kind, owner, items, kwargs)) > _ALWAYS_SAFE:
            try:
                with paused():
                    self._size(kind, owner, sizing.DirectCall(call, args, kwargs, items), bound)
            except DoesNotFit as error:
                never_lost(error)
                raise
        return call(*args, **kwargs)

    def _warn_of_ignored_argument(self, kwargs: dict[str, Any]) -> None:
        if kwargs.get("pad_to_max_length") and not self._warned and preprocessors.ignores_pad_to_max_length():
            self._warned = True
            print(f'memguard: removed-argument: {preprocessors.IGNORED_ARGUMENT} Use padding="max_length".')

    def _free_ram(self) -> int:
        return read_machine(default_folder()).free_ram(self._options.memory_limit)

    def _size(self, kind: str, owner: Any, call: sizing.DirectCall, bound: float) -> None:
        free = self._free_ram()
        setting = (
            id(owner),
            repr({name: value for name, value in call.kwargs.items() if isinstance(value, int | str)}),
        )
        known_bound, known_need = self._costs.get(setting, (1.0, 1.0))
        scaled = max(bound / known_bound, 1) * known_need if setting in self._costs else bound
        if min(bound, scaled) < _CLEARLY_FITS * free:
            return  # a loop over slices of a list is sized once, not on every turn
        need = sizing.forecast(kind, call, Meter(self._options.memory_limit))
        if need is None:
            return  # it fails on a few items too, and will say why itself
        self._costs[setting] = (bound, need.expected)
        place, code, _ = quote.calling_code(preprocessors.is_preprocessor)
        noun = _COLUMNS[kind][1]
        summary = (
            f"{type(owner).__name__} on {place} was handed {count_text(len(call.items), noun)} at once, which "
            f"needs about {size_text(need.expected)} more RAM ({size_text(need.low)} to {size_text(need.high)}); "
            f"{size_text(free)} is free."
        )
        site = remedies.site_of(preprocessors.is_preprocessor)
        rule, rewrite = "large-call", None
        if site is not None and (loop := origins.idle_loop(site.spot)):
            summary += f" The loop on line {loop.lineno} hands it the whole list on each turn."
            meter = Meter(self._options.memory_limit)
            rule, rewrite = (
                "whole-list-each-turn",
                remedies.one_slice_a_turn(site, loop, kind, call, meter, free),
            )
        if need.expected <= free and rule == "large-call":
            self._on_fit(summary)
            return
        shape: Any = getattr(call.items, "shape", ())
        fix, is_proven = _as_map(kind, owner, call), rewrite is not None
        if kind == "audio" and len(shape) == 2 and shape[1] <= preprocessors.MOST_CHANNELS:
            summary += f" Audio shaped {tuple(shape)} is read as that many clips."
            mono = edited_call(
                code or "extractor(audio)", CallEdit(NOWHERE, first=(Wrap(after=".mean(axis=1)"),))
            )
            fix = f"# Untested. Mix it down:\n{mono}"
        elif site is not None and rule == "large-call":
            rewrite = remedies.mapped_call(site, _COLUMNS[kind][0], call)
        text = self._report(Finding(rule, summary, fix, is_proven), need, free, rewrite)
        if need.expected <= free:
            self._on_fit(f"{summary}\n\n{text}")
        else:
            raise DoesNotFit(f"{summary} The call was not made.\n\n{text}")

    def _report(self, finding: Finding, need: Range, free: int, rewrite: Rewrite | None) -> str:
        """Returns the fix to show: the rewrite, where there is one."""
        if rewrite is not None:
            opening = comment(f"{rewrite.title}. {rewrite.proof}")
            finding = replace(finding, fix=f"{opening}\n{rewrite.cell}")
        why = "only this call's memory was forecast"
        card = Card(
            verdict="too_big" if need.expected > free else "fits",
            headline=finding.message,
            as_written=Forecast(need, unmeasured=dict.fromkeys(FIGURES[1:], why)),
            tuned=unmeasured(why),
            findings=(finding,),
            rewrite=rewrite,
            free_ram=free,
        )
        keep(card.report())
        return finding.fix

    def _on_open(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2)  # past the patch's wrapper
        if caller.f_code.co_name == "load" and not inside_guarded_call():
            self._size_load(caller.f_locals)
        return original(*args, **kwargs)

    def _size_load(self, given: Mapping[str, Any]) -> None:
        file, target, size = given.get("f"), given.get("map_location"), 0
        with suppress(OSError, TypeError, AttributeError, ValueError):
            size = os.stat(file.fileno() if hasattr(file, "fileno") else file).st_size  # type: ignore[arg-type,union-attr]
        if size <= _ALWAYS_SAFE or given.get("mmap"):
            return
        path = str(getattr(file, "name", file) if hasattr(file, "read") else file)
        if not _stays_in_ram(path, target):
            return
        free = self._free_ram()
        summary = f"torch.load of {path!r} needs about {size_text(size)} more RAM; {size_text(free)} is free."
        if size <= free:
            return self._on_fit(summary)
        kwargs = {"map_location": target, "weights_only": given.get("weights_only")}
        kept = "".join(
            f", {name}={value!r}" for name, value in kwargs.items() if isinstance(value, bool | str)
        )
        site = remedies.site_of(lambda value: value is sys.modules["torch"].load)
        with paused():
            rewrite = remedies.mapped_load(site, (file,), kwargs, Meter(self._options.memory_limit))
        fix = f"# Untested:\ntorch.load({path!r}{kept}, mmap=True)"
        if site is not None and rewrite is None and start_method() == "fork":
            fix = comment(
                "mmap=True was tried and failed. It needs a path, and a file saved by torch 1.6 or later."
            )
        text = self._report(
            Finding("large-file", summary, fix, rewrite is not None), Range(size, size, size), free, rewrite
        )
        raise never_lost(
            DoesNotFit(
                f"{summary} The file was not loaded. Map it instead, so that rows are read as they are used.\n\n{text}"
            )
        )


def _stays_in_ram(path: str, target: object) -> bool:
    """Tensors that go to a device pass through the RAM one at a time. Where that is unsure, the guard is enough."""
    if target is not None:
        return str(target).startswith("cpu")
    with suppress(OSError, zipfile.BadZipFile, StopIteration):
        if not zipfile.is_zipfile(path):
            with open(path, "rb") as file:
                return not _DEVICE.search(file.read(_MOST_INDEX))
        with (
            zipfile.ZipFile(path) as archive,
            archive.open(next(name for name in archive.namelist() if name.endswith("data.pkl"))) as index,
        ):
            return not _DEVICE.search(index.read(_MOST_INDEX))
    return False


def _as_map(kind: str, owner: Any, call: sizing.DirectCall) -> str:
    """Write a cell of its own if the notebook has a name for all that it needs, and otherwise only words."""
    column = _COLUMNS[kind][0]
    keywords = {
        name: value for name, value in call.kwargs.items() if isinstance(value, bool | int | float | str)
    }
    keywords.pop("return_tensors", None)
    if keywords.pop("pad_to_max_length", False):
        keywords["padding"] = "max_length"
    lists = {column: call.items} | {
        name: value for name, value in call.parallel_inputs() if value is not call.items
    }
    names = {name: quote.name_of(value, "") for name, value in lists.items()}
    preprocessor = quote.name_of(owner, "") or _as_member(kind, owner)
    if not (preprocessor and all(names.values())):
        return comment("Call it on a slice of the list at a time, or map over the list with memguard.map.")
    columns = ", ".join(f'"{name}": {variable}' for name, variable in names.items())
    words = [
        f'batch["{name}"]' if name == column or name.startswith("input") else f'{name}=batch["{name}"]'
        for name in lists
    ]
    words += [f"{name}={value!r}" for name, value in keywords.items()]
    return (
        "# Untested. Map over the list instead:\n"
        "import memguard\n"
        f"rows = memguard.load({{{columns}}})\n"
        f"result = memguard.map(rows, lambda batch: {preprocessor}({', '.join(words)}),\n"
        f'                      batched=True, batch_size="auto", remove_columns=rows.column_names)'
    )


def _as_member(kind: str, owner: Any) -> str:
    """Name a preprocessor by the processor that holds it."""
    member = _PROCESSOR_MEMBERS[kind]
    for frame in user_frames():
        for name, value in list(frame.f_globals.items()):
            if not name.startswith("_") and inspect.getattr_static(value, member, None) is owner:
                return f"{name}.{member}"
    return ""


_PROCESSOR_MEMBERS = {"text": "tokenizer", "audio": "feature_extractor", "image": "image_processor"}
