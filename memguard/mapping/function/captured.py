"""What a walk over a function found, and how closely it looked."""

from __future__ import annotations

from dataclasses import dataclass, field

import xxhash

from memguard.core.objects.values import is_immutable
from memguard.core.process.reasons import Reason, Why
from memguard.mapping.function.variables import Variable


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
    doubts: dict[Reason, None] = field(default_factory=dict)  # what a pure function would not show
    writers: dict[str, None] = field(default_factory=dict)  # the native writers that it names
    # The names of variables that hold:
    opaque: list[str] = field(default_factory=list)  # a value that cannot be told from another
    irreversible: list[str] = field(default_factory=list)  # one whose change could not be undone
    helpers: dict[str, object] = field(default_factory=dict)  # the user's imported code, by name
    sizes: dict[str, int] = field(default_factory=dict)  # by name: roughly what pickling it would write
    touched: dict[str, int] = field(default_factory=dict)  # by label: the bytes that a fork copies to read it
    weights: int = 0  # bytes in torch tensors
    float_types: set[str] = field(default_factory=set)  # of those tensors
    attributes: dict[str, None] = field(default_factory=dict)  # every name that the user's code looks up
    assigned: set[str] = field(default_factory=set)  # those that it assigns to
    methods: set[str] = field(default_factory=set)  # those that it reads as attributes
    mutable: list[str] = field(default_factory=list)  # names of the user's objects that it could change
    can_keep: bool = False  # whether it has anywhere to put a new object for later
    on_gpu: bool = False
    models: set[int] = field(default_factory=set)  # their ids and those of preprocessors, in a look past them
    deferred: tuple[str, ...] = ()  # the variables in which a cautious look left something out

    def key(self) -> str:
        """Global random generators are left out: work that drew from them is never reused."""
        own = sorted(item for item in self.digests.items() if not self.variables[item[0]].is_generator)
        return xxhash.xxh3_128_hexdigest(repr(own).encode())

    def helpers_digest(self) -> str:
        """Of the user's imported code and its constants, which no call of the function changes."""
        constants = {
            label: self.digests[label]
            for label, variable in self.variables.items()
            if variable.is_imported
            and variable.name.rpartition(".")[2] not in self.assigned
            and is_immutable(variable.get())
        }
        return xxhash.xxh3_128_hexdigest(repr(sorted({**self.helpers, **constants}.items())).encode())

    def doubt(self, why: Why, subject: str) -> None:
        self.doubts[Reason(why, subject)] = None

    def changed_since(self, before: dict[str, str]) -> list[str]:
        return [label for label, digest in before.items() if self.digests.get(label, digest) != digest]
