"""Watch the maps and the known large calls of a cell or a script, beside the guard on its memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from datasets import Dataset, DatasetDict

from memguard.cells.explain.explainer import Explainer
from memguard.cells.large_calls import LargeCalls
from memguard.cells.maps import intercepting
from memguard.core.errors import MemGuardError
from memguard.core.options import Options
from memguard.core.patching import after_imports, inside_guarded_call
from memguard.core.source.fixes import Fix
from memguard.mapping import pipeline
from memguard.mapping.call.capture import capture_call
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.stream.request import StreamRequest
from memguard.mapping.summary.display import Display
from memguard.models.preflight import check_fit
from memguard.report.report import Report

_PREPROCESSING = ("tokenization_", "feature_extraction_", "image_processing_")


def _is_patched(module: str) -> bool:
    is_preprocessor = module.startswith("transformers.") and module.rpartition(".")[2].startswith(
        _PREPROCESSING
    )
    return is_preprocessor or module == "torch"


def explainer_for(
    namespace: dict[str, Any],
    typed: str,
    options: Options,
    show: Callable[[Report], None],
    *,
    is_script: bool = False,
) -> Explainer:
    return Explainer(namespace, typed, options.memory_limit, show, check_fit, is_script=is_script)


class _CellOfMaps:
    """Runs the maps of one cell, so that all their cards offer one rewrite."""

    def __init__(self) -> None:
        self._fixes: list[Fix] = []
        self._with_rewrites: list[Display] = []

    def run(self, call: MapCall | StreamRequest, options: Options, display: Display) -> Dataset | DatasetDict:
        try:
            return pipeline.run(call, options, display, self._fixes)[0]
        finally:
            # An earlier card's cell would still hold this call as written, so each gets the latest.
            if display.assessment is not None and (rewrite := display.assessment.rewrite) is not None:
                for earlier in self._with_rewrites:
                    earlier.replace_rewrite(rewrite)
                self._with_rewrites.append(display)


_watched_cell: ContextVar[_CellOfMaps | None] = ContextVar("watched_cell", default=None)


def run_map(call: MapCall | StreamRequest, options: Options, display: Display) -> Dataset | DatasetDict:
    """Runs a call of the Python API, as one of its cell's maps if that cell is watched."""
    return (_watched_cell.get() or _CellOfMaps()).run(call, options, display)


class Guarding:
    """This watches one execution. It says nothing of what is fine; a subclass may."""

    def __init__(
        self, options: Options, batch_size: int | str | None, display: Callable[[], Display]
    ) -> None:
        self.options, self._batch_size, self.display = options, batch_size, display
        self._maps = _CellOfMaps()
        self._result: weakref.ref[Any] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        large_calls = LargeCalls(self.options, self.on_large_call)

        def patch_libraries(_module: str = "") -> None:
            if not inside_guarded_call():
                libraries.close()
                libraries.enter_context(large_calls.watching())

        with ExitStack() as stack:
            stack.callback(_watched_cell.set, _watched_cell.get())
            _watched_cell.set(self._maps)
            libraries = stack.enter_context(ExitStack())
            patch_libraries()
            stack.enter_context(after_imports(_is_patched, patch_libraries))
            stack.enter_context(intercepting(self._on_map, self.on_streaming))
            yield

    def _on_map(self, kind: str, data: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.on_call(capture_call(kind, data, args, kwargs, self._batch_size), data)

    def on_call(self, call: MapCall, data: Any) -> Any:
        if self.options.output and self._result is not None and self._result() is not data:
            raise MemGuardError(
                "--output holds one result, and this cell makes a second from other data. "
                "Give each its own cell and folder, or map them as one DatasetDict."
            )
        result = self._maps.run(call, self.options, self.display())
        self._result = weakref.ref(result)
        return result

    def on_large_call(self, summary: str) -> None:
        """A subclass may tell of a large call that was sized, and fits."""

    def on_streaming(self) -> None:
        """A subclass may tell of a stream's own map, which is left as it is."""
