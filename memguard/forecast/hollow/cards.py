"""List the cards that a forecast can name, and find one by its name."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from memguard.core.errors import MemGuardError
from memguard.core.units import MB, size_text

_GIB = 2**30
_AMPERE = (8, 0)


@dataclass(frozen=True)
class Card:
    name: str
    memory: int  # as torch reports it, which is less than the card is sold with
    capability: tuple[int, int]
    context: int  # what CUDA holds outside torch's counts
    is_common: bool = False  # whether a report says if it would do

    @property
    def is_ampere_or_later(self) -> bool:
        """Only these have FlashAttention, and bfloat16 in hardware."""
        return self.capability >= _AMPERE


def _card(name: str, gib: float, capability: tuple[int, int], context: int, *, common: bool = False) -> Card:
    return Card(name, int(gib * _GIB), capability, context * MB, common)


# Only the T4's context has a published measurement with a current CUDA. The others are estimates that grow with the
# card's multiprocessors, so a forecast allows for half of each and for twice as much.
CARDS = (
    _card("RTX 3060", 11.6, (8, 6), 200, common=True),
    _card("T4", 14.56, (7, 5), 150, common=True),
    _card("RTX 4080", 15.6, (8, 9), 350),
    _card("V100", 15.7, (7, 0), 400),
    _card("P100", 15.8, (6, 0), 300),
    _card("L4", 22.0, (8, 9), 250, common=True),
    _card("A10G", 22.0, (8, 6), 350, common=True),
    _card("RTX 3090", 23.5, (8, 6), 350),
    _card("RTX 4090", 23.5, (8, 9), 500, common=True),
    _card("RTX 5090", 31.3, (12, 0), 650),
    _card("V100-32GB", 31.7, (7, 0), 400),
    _card("A100-40GB", 39.4, (8, 0), 550, common=True),
    _card("L40S", 44.3, (8, 9), 550),
    _card("A40", 44.3, (8, 6), 350),
    _card("RTX A6000", 47.4, (8, 6), 350),
    _card("A100-80GB", 79.1, (8, 0), 550, common=True),
    _card("H100", 79.1, (9, 0), 700, common=True),
    _card("H200", 139.7, (9, 0), 700),
)
_UNKNOWN = Card("GPU", 0, _AMPERE, 550 * MB)


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=\d)\s+(?=GB)", "", name.upper()).replace("RTX", " ")
    return set(re.findall(r"[A-Z0-9]+", spaced))


def _matching(name: str) -> Card | None:
    """Drivers add words, as in "NVIDIA A100-SXM4-80GB", so the card with the most words in common wins."""
    found = [card for card in CARDS if _words(card.name) <= _words(name)]
    return max(found, key=lambda card: len(_words(card.name)), default=None)


def named(name: object) -> Card:
    card = _matching(name) if isinstance(name, str) else None
    # "RTX 3060 Ti" and "RTX 4090 Laptop" have less memory than the cards that they are named after.
    if card is None or _words(str(name)) & {"TI", "LAPTOP", "MOBILE", "MIG"}:
        raise MemGuardError(
            f"gpu is {name!r}, which is not a card that memguard knows. Use one of: "
            f"{', '.join(card.name for card in CARDS)}. For another, name a card of the same generation and "
            "give its memory as gpu_memory_limit."
        )
    return card


def installed(name: str, memory: int) -> Card:
    """Describes a card in this machine. One that is not in the table is taken for a recent one."""
    return replace(_matching(name) or _UNKNOWN, name=name, memory=memory)


def of_size(memory: int) -> Card:
    return replace(_UNKNOWN, name=f"{size_text(memory)} GPU", memory=memory)
