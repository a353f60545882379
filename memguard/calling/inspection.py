"""Read a function before it is ever called: its key, and what it captures."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from memguard.call import MapCall
from memguard.calling.host import capture_function
from memguard.log import log
from memguard.options import Options
from memguard.records.failure import Failure
from memguard.records.policy import Terms
from memguard.records.traits import Traits
from memguard.sandbox.child import start_method
from memguard.sandbox.pool import Pool
from memguard.sandbox.serve import Setup
from memguard.sandbox.watchdog import Watchdog
from memguard.sandbox.workers import request
from memguard.usercode.captured import Captured, Look

_HEAVY_SHARE = 0.5  # of the headroom; a worker needs the rest for its rows
# How far sums in another order move a model's output, as a share of its largest value, by its narrowest type.
_ROUNDING = {"bfloat16": 6e-2, "autocast": 6e-2, "float16": 1e-2, "half": 1e-2, "float32": 1e-4}
_ROUNDING["quantised"] = _ROUNDING["bfloat16"]  # activations are scaled by their batch's largest
_TF32_ROUNDING = 2e-3  # on a GPU, float32 convolutions keep only ten bits
_STEADIEST_ROUNDING = 1e-9
_keys_after_set_up: dict[
    str, str
] = {}  # by the key before it. Only the latest run's, whose work that key names


def inspect(call: MapCall, options: Options, terms: Terms, watchdog: Watchdog) -> Traits:
    """In the kernel, which copies no page by reading. Only what may take much memory is read in a fork."""
    if not call.rows:
        return Traits()
    look = Look(thorough=True, read_gpu=True, portable=options.output is not None)
    reader = _Reader(call, watchdog.headroom)
    found = capture_function(call, replace(look, cautious=True))
    traits = _traits(found, watchdog.headroom)
    if found.deferred and not found.on_gpu and start_method() == "fork" and not terms.only_kernel:
        with closing(Pool(reader, Setup(1, guarded=True), watchdog, lambda _: None)) as pool:
            read = pool.call(request(_Reader.read, replace(look, read_gpu=False))).value
        if isinstance(read, Failure):
            log.debug("the function could not be read: it %s", read.detail)
            read = replace(traits, opaque=found.deferred, unseen=found.deferred)
        traits = reader.read(look) if read.uses_cuda else read
    elif found.deferred:
        traits = reader.read(look)
    log.debug("read the function: %s", traits)
    key = next((before for before, after in _keys_after_set_up.items() if after == traits.key), traits.key)
    return replace(traits, probed=options.probe, key=key)


class _Reader:
    def __init__(self, call: MapCall, headroom: int) -> None:
        self._call, self._headroom = call, headroom

    def begin(self, cursor: memoryview) -> None:
        """It calls no function, so it has no position to report."""

    def read(self, look: Look) -> Traits:
        return _traits(capture_function(self._call, look), self._headroom)


def _traits(found: Captured, headroom: int) -> Traits:
    heavy, touched = {}, sum(found.touched.values())
    for label in sorted(found.touched, key=found.touched.__getitem__, reverse=True):
        if touched > _HEAVY_SHARE * headroom:
            heavy[label] = found.variables[label].name
            touched -= found.touched[label]
    return Traits(
        key=found.key(),
        opaque=_distinct(found.opaque),
        unseen=_distinct(found.unseen),
        handles=_distinct(found.handles),
        shared=_distinct(found.shared),
        iterators=_distinct(found.iterators),
        clients=_distinct(found.clients),
        heavy=heavy,
        can_keep=found.can_keep,
        uses_cuda=found.on_gpu,
        captured=found.sizes,
        weights=found.weights,
        trains=any(name in found.attributes for name in ("backward", "autograd")),
        rounding=rounding_of(found),
    )


def rounding_of(found: Captured) -> float:
    # A name such as `half` in the code counts only beside a model.
    types = found.float_types and found.float_types | (found.attributes.keys() & _ROUNDING.keys())
    rounding = max((_ROUNDING.get(name, _STEADIEST_ROUNDING) for name in types), default=0)
    return max(rounding, _TF32_ROUNDING) if found.on_gpu and "float32" in types else rounding


def note_set_up(call: MapCall, options: Options, key: str) -> None:
    """The kernel's model has been set up, and the call's stored work still stands under its old key."""
    look = Look(thorough=True, read_gpu=True, portable=options.output is not None)
    _keys_after_set_up[key] = capture_function(call, look).key()


def _distinct(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
