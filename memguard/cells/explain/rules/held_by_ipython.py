"""Memory that no variable holds is kept by IPython's `Out`, or by an earlier error's traceback."""

from __future__ import annotations

from collections.abc import Iterator

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.holders import Scope
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.values import (
    names_in,
)
from memguard.core.units import size_text

_OUTPUT_NAMES = {"Out", "_", "__", "___", "_oh"}


def check(scene: Scene) -> Cause | None:
    size, place = scene.held(scope=Scope.IPYTHON), scene.figures.place
    if not scene.is_enough(size):
        return None
    kept = [
        each for each in scene.holders if each.scope is Scope.IPYTHON and each.usage.at(place) > size / 10
    ]
    names = " and ".join(each.name for each in kept[:3]) or "IPython's Out"
    return Cause(
        f"{size_text(size)} is held by no variable of yours, only by {names}.",
        "`%memguard free` releases it.",
        _fixes(scene),
    )


def _fixes(scene: Scene) -> Iterator[Fix]:
    read = names_in(editing.running_statement(scene).source.tree)
    if not any(name in _OUTPUT_NAMES or name.lstrip("_").isdigit() for name in read):
        effect = "IPython forgets the earlier outputs and the last traceback. Your variables stay."
        yield Fix(effect, [], first_line="%memguard free", frees=scene.held(scope=Scope.IPYTHON))
