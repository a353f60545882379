"""What a walk over a function found, and how closely it looked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import xxhash

from memguard.usercode.variables import Variable


@dataclass(frozen=True)
class Look:
    thorough: bool = False  # for the key. A quick look only has to notice changes
    read_gpu: bool = False
    cautious: bool = False  # in the kernel: leave out what could take much memory, or run an import
    portable: bool = False  # files count by their content, and not by their path or time
    past_models: frozenset[int] | None = (
        None  # look past models; these ids are of those that were there before
    )
    skip: tuple[str, ...] = ()  # labels of variables to leave unread


@dataclass
class Captured:
    variables: dict[str, Variable] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # names used for more than being appended to
    # The names of variables that hold:
    handles: list[str] = field(default_factory=list)  # a live file or connection
    shared: list[str] = field(default_factory=list)  # memory that a fork would write through to
    opaque: list[str] = field(default_factory=list)  # a value that cannot be told from another
    unseen: list[str] = field(default_factory=list)  # such a value, which may also change
    iterators: list[str] = field(default_factory=list)
    clients: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # by name: roughly what pickling it would write
    touched: dict[str, int] = field(default_factory=dict)  # by label: the bytes that a fork copies to read it
    weights: int = 0  # bytes in torch tensors
    float_types: set[str] = field(default_factory=set)  # of those tensors
    attributes: dict[str, None] = field(default_factory=dict)  # every name that the user's code looks up
    can_keep: bool = False  # whether it has anywhere to put a new object for later
    on_gpu: bool = False
    models: set[int] = field(default_factory=set)  # their ids and those of preprocessors, in a look past them
    layers: list[Any] = field(default_factory=list)  # every torch module, in the order met
    deferred: tuple[str, ...] = ()  # the variables in which a cautious look left something out

    def key(self) -> str:
        """Global random generators are left out: work that drew from them is never reused."""
        own = sorted(item for item in self.digests.items() if not self.variables[item[0]].is_generator)
        return xxhash.xxh3_128_hexdigest(repr(own).encode())

    def changed_since(self, before: dict[str, str]) -> list[str]:
        return [label for label, digest in before.items() if self.digests.get(label, digest) != digest]
