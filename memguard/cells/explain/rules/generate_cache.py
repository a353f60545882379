"""`generate` keeps keys and values for every token of every row and beam."""

from __future__ import annotations

from typing import Any

from memguard.cells.explain import batching
from memguard.cells.explain.editing import Cause
from memguard.cells.explain.model_run import GENERATION, find_run
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.values import attribute, entries_of
from memguard.core.libraries import is_instance
from memguard.core.units import size_text

_COPIES = 2  # each new token is joined to a copy of a layer's cache, and beams are reordered into another


def check(scene: Scene) -> Cause | None:
    run = find_run(scene)
    if run is None or run.phase != GENERATION or run.batch is None:
        return None
    frames = scene.library_frames("transformers.generation.utils")
    values = (value for frame in scene.frames for value in frame.live.f_locals.values())
    caches: list[Any] = [
        each
        for value in values
        for each in (value, entries_of(value).get("past_key_values"))
        if is_instance(each, "transformers.cache_utils", "Cache")
    ]
    size = scene.size_of(caches)
    if not scene.is_large(size, run.state) or 3 * size < scene.working:
        return None
    settings = frames[0].local("generation_config")
    sequences = max(attribute(settings, "num_beams") or 1, attribute(settings, "num_return_sequences") or 1)
    cache = caches[-1]
    tokens, longest = int(cache.get_seq_length()), attribute(settings, "max_length")
    whole = size * max(longest / tokens, 1)
    each = f" with {sequences} sequences each" if sequences > 1 else ""
    message = (
        f"generate's cache of keys and values holds {size_text(size)} for {run.rows_text}{each}, at {tokens:,} tokens. "
        f"At {longest:,} tokens it would take {size_text(whole)}."
    )
    if run.rows == 1:
        return Cause(message, "Ask for fewer new tokens or beams, or shorten the prompt.")
    need = _COPIES * max(whole, scene.working)
    return Cause(
        message, "Generate for fewer rows at a time.", batching.in_batches(run, need), is_of_a_model=True
    )
