"""Memory that no variable holds is kept by IPython's `Out`, or by an earlier error's traceback."""

from __future__ import annotations

from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.holders import Scope
from memguard.cells.explain.scene import Scene
from memguard.core.units import size_text

_EFFECT = "IPython forgets the earlier outputs and the last traceback. Your variables stay."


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
        [Fix(_EFFECT, [], first_line="%memguard free", frees=size)],
    )
