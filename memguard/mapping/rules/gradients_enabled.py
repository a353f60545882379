"""A model runs with gradients on, though nothing trains it.

Every layer's activations are kept for a backward pass that never comes.

Fix: `torch.no_grad()`. No value changes.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Difference, Fix, Wrap
from memguard.core.units import size_text
from memguard.mapping.rules._evidence import Evidence

_ACTIVATIONS = 0.8  # of the RAM; a guess, which only orders the findings


def check(evidence: Evidence) -> Advice | None:
    models = evidence.seen("model")
    if not models or evidence.profile.traits.trains:
        return None
    seen, need = models[0], evidence.written.gpu or evidence.written.extra_ram
    figure = f"Part of the {size_text(need.expected)} goes to activations" if need else "Activations are"
    return Advice(
        f"{figure} kept for a backward pass that never comes: the model on {seen.place} runs with gradients on.",
        "Call the model under torch.no_grad().",
        evidence.ram_share(_ACTIVATIONS * evidence.ram),
        (
            Fix(
                "No gradients are kept.",
                Difference(mends=True),
                function=Wrap("torch.no_grad()(", ")"),
                helpers=("import torch",),
            ),
        ),
    )
