"""The engine that `engine=` names."""

from __future__ import annotations

from memguard.mapping.ray.engine import RayEngine
from memguard.mapping.run.context import Engine
from memguard.mapping.run.local_engine import LocalEngine


def engine_named(name: str) -> Engine:
    if name == "ray":
        return RayEngine()
    return LocalEngine(only_workers=name == "workers", only_kernel=name == "kernel")
