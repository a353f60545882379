"""Describe the machine that a forecast is for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from memguard.core.machine import cuda, read_machine
from memguard.core.store.store import default_folder
from memguard.forecast.hollow import cards
from memguard.forecast.hollow.cards import Card


@dataclass(frozen=True)
class Target:
    card: Card | None
    free_ram: int
    is_asked_for: bool = False  # the user named the card or its memory, and so wants a figure for a GPU
    is_elsewhere: bool = False  # whether the card is in some other machine, whose RAM is not known
    held_on_card: int = 0  # by the kernel's tensors
    has_gpu_here: bool = False


def read_target(gpu: object, gpu_memory_limit: int | None, memory_limit: int | None) -> Target:
    card = None if gpu is None else cards.named(gpu)
    machine, uses, held = read_machine(default_folder()), cuda.read_use(), 0
    has_gpu = bool(machine.gpus or uses)
    if card is None and uses:
        use, held = uses[0], uses[0].allocated
        card = cards.installed(use.name, use.room)
        # The room that torch reports is what its context has left.
        card = card if gpu_memory_limit else replace(card, context=0)
    elif card is None and machine.gpus:
        card = cards.installed(machine.gpus[0].name, machine.gpus[0].free)
    if gpu_memory_limit is not None:
        card = cards.of_size(gpu_memory_limit) if card is None else replace(card, memory=gpu_memory_limit)
    is_asked_for = gpu is not None or gpu_memory_limit is not None
    return Target(
        card,
        machine.free_ram(memory_limit, imagined=True),
        is_asked_for,
        is_elsewhere=is_asked_for and not has_gpu and memory_limit is None,
        held_on_card=held,
        has_gpu_here=has_gpu,
    )
