"""Serve a session from the sealed child, which imports the libraries once and forks for each trace."""

from __future__ import annotations

import ast
import gc
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from memguard.core.libraries import is_library, is_library_file
from memguard.core.machine import memory
from memguard.forecast.hollow.forked import trace_in_a_fork
from memguard.models.job import Job, Variant
from memguard.models.packing import PackedJob
from memguard.models.target import Target

_NEEDS_THE_STAND_IN = ("bitsandbytes", "bnb", "unsloth", "deepspeed", "flash_attn")
_IDLE_NICENESS = 19


class Server:
    def __init__(self, job: Job | PackedJob, target: Target, scratch: Path, is_in_background: bool) -> None:
        self.job, self.target, self.scratch, self._is_in_background = job, target, scratch, is_in_background
        self._ram_at_birth = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs in a new interpreter before it is sealed, which is when libraries may look for programs and GPUs."""
        vars(self).update(state)
        if self._is_in_background:
            os.nice(_IDLE_NICENESS)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert isinstance(self.job, PackedJob)
        _import(self.job.modules)
        self._import_libraries()
        with suppress(ImportError):  # autograd counts the devices on its first use
            importlib.import_module("torch").ones(1, requires_grad=True).backward()

    def begin(self, _cursor: memoryview) -> None:
        self._ram_at_birth = memory.resident(os.getpid())
        self._import_libraries()

    def _import_libraries(self) -> None:
        gc.disable()  # it would walk the libraries again and again as they load; each trace turns it on
        nodes = list(ast.walk(ast.parse(self.job.text)))
        names = {} if isinstance(self.job, PackedJob) else dict(self.job.namespace)
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom) and _is_installed(node):
                with suppress(Exception):  # the trace will meet it again, on its line
                    exec(compile(ast.Module([node], []), "<import>", "exec"), names)
        for node in nodes:  # transformers and its like import a class when it is first named
            owner = names.get(getattr(node.value, "id", "")) if isinstance(node, ast.Attribute) else None
            if isinstance(node, ast.Attribute) and type(owner).__name__ == "_LazyModule":
                with suppress(Exception):
                    getattr(owner, node.attr)
        _import(["torch", "torch._dynamo"])
        if "transformers" in sys.modules:
            _import(["transformers.modeling_utils"])
        with suppress(ImportError):
            importlib.import_module("memguard.models.traced.run")

    def trace(self, variant: Variant, path: Path) -> None:
        imported = self.scratch / "imported"
        if imported.exists():  # by the last trace, so that no later one has to
            _import(imported.read_text().split())
        trace_in_a_fork(partial(self._run, variant, imported), variant.card, self.target.is_asked_for, path)

    def _run(self, variant: Variant, imported: Path, recorder: Any) -> None:
        from memguard.models.traced.run import run

        recorder.ram_at_first, before = self._ram_at_birth, set(sys.modules)
        try:
            run(self.job, variant, recorder, self.scratch, self.target.held_on_card)
        finally:
            names = [name for name in list(sys.modules) if name not in before]
            imported.write_text(" ".join(name for name in names if is_library(name)))


def _may_import(name: str) -> bool:
    return not set(name.split(".")) & set(_NEEDS_THE_STAND_IN)


def _is_installed(node: ast.Import | ast.ImportFrom) -> bool:
    """A module of the user's own may load a model as it is imported."""
    names = [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    with suppress(ValueError, ImportError):
        specs = [importlib.util.find_spec(name.partition(".")[0]) for name in names]
        are_libraries = all(spec and is_library_file(spec.origin or "") for spec in specs)
        return are_libraries and all(map(_may_import, names))
    return False


def _import(names: Iterable[str]) -> None:
    for name in filter(_may_import, names):
        with suppress(Exception):
            importlib.import_module(name)
