"""The engine that `engine=` names."""

from __future__ import annotations

from memguard.engines.local import LocalEngine
from memguard.engines.ray.engine import RayEngine
from memguard.running.context import Engine


def engine_named(name: str) -> Engine:
    if name == "ray":
        return RayEngine()
    return LocalEngine(only_workers=name == "workers", only_kernel=name == "kernel")
