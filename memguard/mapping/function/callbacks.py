"""Notice a function of the user's that a library calls, and that reading the mapped function did not reach.

It may be a global hook, an error handler, a plugin or a patch. Nothing watches what it changes, and a worker would
keep that to itself. No list of the libraries' registries could be complete, so each such function is given other code
for the length of a trial call, which ends that call before the function runs.
"""

from __future__ import annotations

import builtins
import functools
import gc
import itertools
import signal
import sys
import threading
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

from memguard.core.libraries import is_library, is_library_file
from memguard.core.process.reasons import NotPure, Reason, Why
from memguard.mapping.function import listed

# Python calls these at times of its own, which have nothing to do with the rows.
_UNRELATED_NAMES = ("__del__", "__annotate__")
_UNRELATED_CALLERS = ("memguard.", "weakref")
_TRAP = """
def enclosing({cells}):
    def trap(*arguments, **named):
        if False:
            [{cells}]
        handler = "handler"
        return handler(arguments, named)
    return trap
"""

_functions: WeakValueDictionary[int, FunctionType] = WeakValueDictionary()  # by id, which a fork shares


def unreached(reached: frozenset[int] | None) -> frozenset[int]:
    """Returns the ids of the user's other functions. There are none for one in doubt, which runs as written."""
    return frozenset() if reached is None else _user_functions() - reached


def forget() -> None:
    """Has the next trial search afresh, since the user's code has run."""
    _user_functions.cache_clear()


@functools.cache
def _user_functions() -> frozenset[int]:
    """Returns the ids of all that are alive, which takes about 60 ms with torch and transformers loaded."""
    referrers = gc.get_referrers(vars(builtins))  # which every function refers to
    functions = [each for each in referrers if type(each) is FunctionType]
    found = set()
    # A module's functions mostly lie together, so each run of them is judged once.
    for module, group in itertools.groupby(functions, lambda each: each.__globals__.get("__name__")):
        if type(module) is str and _is_the_users(module, id(sys.modules.get(module))):
            for each in group:
                if not is_library_file(each.__code__.co_filename):
                    _functions[id(each)] = each
                    found.add(id(each))
    return frozenset(found)


@functools.cache
def _is_the_users(module: str, _identity: int) -> bool:
    """The identity is part of the cache's key, since a name may come to stand for another module."""
    return not is_library(module) and listed.doubt_of(module) is not None


class Traps:
    """Stops a trial call at any of the functions with these ids. A fresh interpreter has none of them."""

    def __init__(self, ids: Collection[int], other_threads: Collection[int | None]) -> None:
        handlers = [signal.getsignal(number) for number in signal.valid_signals()] if ids else []
        exempt = {id(getattr(handler, "__func__", handler)) for handler in handlers}
        found = (_functions.get(each) for each in ids if each not in exempt)
        self._functions = [each for each in found if each and each.__code__.co_name not in _UNRELATED_NAMES]
        self._other_threads = other_threads
        self._is_set = False
        self._called: str | None = None

    @contextmanager
    def set(self) -> Iterator[None]:
        """Raises `NotPure` if one is called, even if the library swallows that."""
        swaps = [(each, each.__code__, self._trap_for(each)) for each in self._functions]
        self._is_set, self._called = True, None
        try:
            _swap_code(swaps)
            yield
        finally:
            self._is_set = False
            _swap_code([(function, trap, own) for function, own, trap in swaps])
            if self._called is not None:
                raise NotPure(Reason(Why.CALLBACK, self._called))

    def _trap_for(self, function: FunctionType) -> CodeType:
        template = _template(len(function.__code__.co_freevars))
        handler = functools.partial(self._on_call, function, function.__code__)
        return template.replace(co_consts=tuple(handler if c == "handler" else c for c in template.co_consts))

    def _on_call(self, function: FunctionType, code: CodeType, arguments: Any, named: Any) -> Any:
        caller = sys._getframe(1).f_back
        is_unrelated = caller is None or str(caller.f_globals.get("__name__")).startswith(_UNRELATED_CALLERS)
        if self._is_set and not is_unrelated and threading.get_ident() not in self._other_threads:
            self._called = function.__qualname__.rpartition("<locals>.")[2]
            raise NotPure(Reason(Why.CALLBACK, self._called))
        own = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        own.__kwdefaults__ = function.__kwdefaults__
        return own(*arguments, **named)


@functools.cache
def _template(cells: int) -> CodeType:
    """Returns a trap's code. A function accepts other code only if that has as many enclosing variables."""
    names: dict[str, Any] = {}
    exec(compile(_TRAP.format(cells=", ".join(f"cell{n}" for n in range(cells))), __file__, "exec"), names)
    return names["enclosing"](*range(cells)).__code__


def _swap_code(swaps: list[tuple[FunctionType, CodeType, CodeType]]) -> None:
    if not swaps:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # from Python 3.13, for a generator's code
        for function, old, new in swaps:
            if function.__code__ is old:
                function.__code__ = new
