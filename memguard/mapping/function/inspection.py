"""Read a function before it is ever called: its key, and what it captures."""

from __future__ import annotations

import sys
import threading
import traceback
from contextlib import closing
from dataclasses import replace

from memguard.core import frozen
from memguard.core.libraries import is_library_file
from memguard.core.log import log
from memguard.core.options import Options
from memguard.core.process import seal
from memguard.core.process.child import start_method
from memguard.core.process.failure import Failure
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.serve import Setup
from memguard.core.process.workers import request
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function import callbacks
from memguard.mapping.function.digest import capture_function
from memguard.mapping.function.policy import Terms, Traits
from memguard.mapping.function.variables import Captured, Look

_HEAVY_SHARE = 0.5  # of the headroom; a worker needs the rest for its rows
# How far sums in another order move a model's output, as a share of its largest value, by its narrowest type.
_ROUNDING = {"bfloat16": 6e-2, "autocast": 6e-2, "float16": 1e-2, "half": 1e-2, "float32": 1e-4}
_ROUNDING["quantised"] = _ROUNDING["bfloat16"]  # activations are scaled by their batch's largest
_TF32_ROUNDING = 2e-3  # on a GPU, float32 convolutions keep only ten bits
_STEADIEST_ROUNDING = 1e-9
_READING_SECONDS = 120.0
_IN_PLACE = ("backward", "autograd", "data")
_TELLING_FIRST = (Why.ASKS, Why.SERVICE, Why.HANDLE, Why.SHARED, Why.UNLISTED, Why.UNSEEN)

_first_keys: dict[str, str] = {}  # by the key that the function has had since


def inspect(call: MapCall, options: Options, terms: Terms, meter: Meter) -> Traits:
    """Reads the function in the kernel, since a fork would copy each page that it read.

    Only an object whose own pickling may take much memory is read in a fork.
    """
    if not call.rows:
        return Traits()
    look = Look(thorough=True, read_gpu=True, portable=options.output is not None)
    found = capture_function(call, replace(look, cautious=True))
    callbacks.forget()
    reader, traits = _Reader(call, meter.headroom), _traits(found, meter.headroom)
    if found.deferred and not found.on_gpu and start_method() == "fork" and not terms.only_kernel:
        with closing(Pool(reader, Setup(1, sealed=True), meter, lambda _: None)) as pool:
            read = pool.call(
                request(_Reader.read, replace(look, read_gpu=False)), timeout=_READING_SECONDS
            ).value
        if isinstance(read, Failure):
            log.debug("the function could not be read: it %s", read.detail)
            unseen = Reason(Why.UNSEEN, found.deferred[0])
            read = replace(traits, opaque=found.deferred, doubts=(*traits.doubts, unseen))
        traits = reader.read(look) if read.uses_cuda else read
    elif found.deferred:
        traits = reader.read(look)
    if frozen.hides_objects() and not seal.in_child:  # a child's freezing is our own
        traits = replace(traits, doubts=(*traits.doubts, Reason(Why.FROZEN)))
    log.debug("read the function: %s", traits)
    # Plain datasets fails where it forks with a model on the GPU, so there the kernel runs it.
    has_processes = call.has_processes and not (traits.uses_cuda and call.plain_forks)
    return replace(
        traits,
        key=_first_keys.get(traits.key, traits.key),
        doubts_in_kernel=traits.doubts_in_kernel + _doubts_of_threads(),
        may_probe=options.probe,
        has_processes=(has_processes or terms.named_workers) and not terms.only_kernel,
        shares_a_stream=call.stream is not None and call.processes > 1,
        has_output=options.output is not None,
    )


def _doubts_of_threads() -> tuple[Reason, ...]:
    """Doubts the function if another thread of the user's runs, since undoing a trial call would undo its work."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    files = (frame.f_code.co_filename for top in others for frame, _ in traceback.walk_stack(top))
    return () if all(is_library_file(file) or file == "<string>" for file in files) else (Reason(Why.THREAD),)


class _Reader:
    """Reads the function whole, in a fork or in the kernel."""

    def __init__(self, call: MapCall, headroom: int) -> None:
        self._call, self._headroom = call, headroom

    def begin(self, cursor: memoryview) -> None:
        """Does nothing, since it calls no function and so has no position to report."""

    def read(self, look: Look) -> Traits:
        return _traits(capture_function(self._call, look), self._headroom)


def _traits(found: Captured, headroom: int) -> Traits:
    heavy, touched = [], sum(found.touched.values())
    for label in sorted(found.touched, key=found.touched.__getitem__, reverse=True):
        if touched > _HEAVY_SHARE * headroom:
            heavy.append(label)
            touched -= found.touched[label]
    too_large = (Reason(Why.HEAVY, found.variables[label].name) for label in heavy)
    # A look at weights on a device sees neither gradients on their way nor a change through `.data`.
    in_place = any(name in _IN_PLACE or (name.endswith("_") and "__" not in name) for name in found.methods)
    irreversible = [*found.irreversible[:1], *(["its model"] if in_place else [])]
    return Traits(
        key=found.key(),
        helpers=found.helpers_digest(),
        opaque=tuple(dict.fromkeys(found.opaque)),
        doubts=(*sorted(found.doubts, key=lambda reason: _TELLING_FIRST.index(reason.why)), *too_large),
        writers=tuple(found.writers),
        mutable=(*found.mutable, *sorted(found.assigned)),
        doubts_in_kernel=tuple(Reason(Why.IN_PLACE, name) for name in irreversible),
        reached=None if found.doubts else frozenset(found.functions),
        heavy=tuple(heavy),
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


def keep_key(call: MapCall, options: Options, key: str) -> None:
    """Keeps the call's work under its old key, after a model has been set up or a client has been given cookies."""
    look = Look(thorough=True, read_gpu=True, portable=options.output is not None)
    for later in [later for later, first in _first_keys.items() if first == key]:
        del _first_keys[later]  # only the latest run's work is what that key names
    _first_keys[capture_function(call, look).key()] = key
