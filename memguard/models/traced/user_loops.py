"""Recompile the user's code so that each of its loops can end once the memory is steady.

After that, a `for` loop goes on without its model: each turn is abandoned as it calls one, unless its input is the
largest yet. That finds the worst batch of a loop that makes its own batches.
"""

from __future__ import annotations

import ast
import builtins
import itertools
import linecache
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from memguard.core.libraries import is_library, is_library_file
from memguard.core.source.syntax import calls_in, last_name, names_in_code, nested_code
from memguard.forecast.hollow.loops import Loop, rise
from memguard.forecast.hollow.patches import returning
from memguard.forecast.hollow.recorder import Recorder
from memguard.forecast.hollow.trace import GATHERING
from memguard.models.job import Job, does_work
from memguard.models.traced.loaders import UNSEEN_ROWS
from memguard.models.traced.rows import SCAN_SECONDS

_HELPER = "__memguard_loops__"
_FEW = 8  # items of a list that are all run, since each may be another model or setting
_ALIKE_TURNS = 5000  # after which a loop's batches are taken to be all of one size
_WRAPPERS = ("enumerate", "zip", "tqdm")  # which hide the length of their first argument


class _Skip(BaseException):
    """Abandons one turn of a loop."""


def _call(method: str, *arguments: ast.expr | int | bool) -> ast.expr:
    values = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(ast.Name(_HELPER, ast.Load()), method, ast.Load()), values, [])


def _has(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._depth = 0

    def _turns(self, iterable: ast.expr, line: int, can_skip: bool) -> ast.expr:
        if isinstance(iterable, ast.Call) and last_name(iterable) in _WRAPPERS and iterable.args:
            if not isinstance(iterable.args[0], ast.Starred):
                iterable.args[0] = self._turns(iterable.args[0], line, can_skip)
            return iterable
        return _call("turns", iterable, line, can_skip)

    def _visit_inside(self, node: ast.AST) -> None:
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1

    def visit_For(self, node: ast.For) -> ast.AST:
        self._visit_inside(node)
        if not _has(node, ast.Yield, ast.YieldFrom):  # a generator's turns belong to the loop that reads it
            node.iter = self._turns(node.iter, node.lineno, True)
            handler = ast.ExceptHandler(_call("skip", node.lineno), None, [ast.Pass()])
            node.body = [ast.Try(node.body, [handler], [], [])]
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self._visit_inside(node)
        if node.orelse or _has(node, ast.Yield, ast.YieldFrom):
            return node
        body = [ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), *node.body]
        return ast.copy_location(
            ast.For(ast.Name(f"{_HELPER}turn__", ast.Store()), _call("forever"), body, []), node
        )

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        self.generic_visit(node)
        node.generators[0].iter = self._turns(node.generators[0].iter, node.lineno, False)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        """`if step % 500 == 0: evaluate()` must run once, though the loop ends long before that step."""
        self.generic_visit(node)
        body = ast.Module(node.body, [])
        steps = "step" in map(last_name, calls_in(body))
        is_periodic = (
            _has(node.test, ast.Mod) and _has(node.test, ast.Eq) and not _has(body, ast.Break, ast.Continue)
        )
        if self._depth and is_periodic and does_work(body) and not steps:
            node.test = _call("is_due", node.test, node.lineno)
        return node


def _compiled(text: str, file: str, first_line: int = 1) -> CodeType:
    tree = ast.increment_lineno(ast.parse(text), first_line - 1)
    return compile(ast.fix_missing_locations(_Rewriter().visit(tree)), file, "exec", dont_inherit=True)


def _reached(values: Iterable[Any]) -> list[FunctionType]:
    """Returns the user's functions that these values lead to."""
    waiting, found = list(values), {}
    while waiting:
        value = waiting.pop()
        if id(value) in found:
            continue
        found[id(value)] = value
        kind = type(value)
        if kind is FunctionType:
            waiting.append(getattr(value, "__wrapped__", None))
            if not is_library_file(value.__code__.co_filename):
                names = names_in_code(value.__code__)
                waiting += [*map(value.__globals__.get, names), *_closure(value).values()]
        elif kind is MethodType:
            waiting += [value.__func__, value.__self__]
        elif kind is partial:
            waiting += [value.func, *value.args]
        elif not issubclass(kind, type):
            waiting.append(kind)
        elif not is_library(value.__module__):
            waiting += [*vars(value).values(), *value.__bases__]
    functions = (each for each in found.values() if type(each) is FunctionType)
    return [each for each in functions if not is_library_file(each.__code__.co_filename)]


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it is not bound yet
            values[name] = cell.cell_contents
    return values


def _recompile(functions: Iterable[FunctionType]) -> None:
    """A function whose source is gone, or has changed since, keeps its loops as they are."""
    files: dict[str, list[CodeType]] = {}
    for function in functions:
        old, file = function.__code__, function.__code__.co_filename
        if file not in files:
            files[file] = []
            with suppress(SyntaxError, ValueError):
                files[file] = list(nested_code(_compiled("".join(linecache.getlines(file)), file)))
        place = (old.co_name, old.co_firstlineno, old.co_freevars)
        same = [new for new in files[file] if (new.co_name, new.co_firstlineno, new.co_freevars) == place]
        if len(same) == 1 and set(old.co_names) <= set(same[0].co_names):
            function.__code__ = same[0]


class UserLoops:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.running = 0  # loops that have begun and not ended
        self._skipping = 0  # the line of the loop whose turn is being abandoned
        self._branches: Counter[int] = Counter()
        self._taken: set[int] = set()
        setattr(builtins, _HELPER, self)

    def prepared(self, job: Job, text: str | None) -> Callable[[], Any]:
        """Returns what runs the job, or `text` in its place."""
        function: Any = job.function
        if function is None:
            code = _compiled(text or job.text, job.file, job.first_line)
            _recompile(_reached(map(job.namespace.get, names_in_code(code))))
            return partial(exec, code, job.namespace)
        _recompile(_reached([function]))
        if text is None:
            return function
        codes = nested_code(_compiled(text, job.file, job.first_line))
        code = next(each for each in codes if each.co_name == function.__code__.co_name)
        function.__globals__.update(_closure(function))
        return FunctionType(code, function.__globals__, argdefs=function.__defaults__)

    def skip(self, line: int) -> Any:
        return _Skip if line == self._skipping else ()

    def is_due(self, test: Any, line: int) -> bool:
        if self._recorder.mode.depth or not self._recorder.facts.has_run_a_model:
            return bool(test)
        self._branches[line] += 1
        is_due = bool(test) or (self._branches[line] == 2 and line not in self._taken)
        if is_due:
            self._taken.add(line)
        return is_due

    def forever(self) -> Iterable[Any]:
        return self.turns(itertools.repeat(None), 0, False)

    def turns(self, iterable: Any, line: int, can_skip: bool) -> Iterable[Any]:
        mode, total = self._recorder.mode, None
        with suppress(TypeError, NotImplementedError, OverflowError):
            total = len(iterable)
        is_few = total is not None and total <= _FEW and not isinstance(iterable, range)
        if mode.depth or mode.is_generating or is_few:
            return iterable
        return self._counted(self._turns(iterable, total, line, can_skip))

    def _counted(self, turns: Iterator[Any]) -> Iterator[Any]:
        self.running += 1
        try:
            yield from turns
        finally:
            self.running -= 1

    def _turns(self, iterable: Any, total: int | None, line: int, can_skip: bool) -> Iterator[Any]:
        activity, items = self._recorder.activity, iter(iterable)
        loop, at_first = Loop(activity, total), activity.batches
        while True:
            drawn = activity.batches
            if not (box := list(itertools.islice(items, 1))):
                return
            is_from_a_loader = activity.batches > drawn
            yield box.pop()  # a name here would keep the item alive
            if is_from_a_loader:  # which ends by itself
                yield from items
                return
            if loop.is_steady_after_a_turn():
                break
        left, largest = None if total is None else total - loop.turns, (0, 0)
        sizes: list[int] = []
        if line and activity.batches == at_first and not loop.is_fed_back:
            if can_skip:
                seen, largest = yield from self._skim(loop, items, line, sizes)
                left = seen if left is None else left
            elif len(set(loop.input_sizes())) > 1:
                yield from self._longest(iterable, line)
        loop.carry_to_the_end(left, statistics.fmean(sizes or [0]))
        for log, size in zip((activity.trace.gpu, activity.trace.host), largest):
            log.borrow(size)  # the worst batch may come last, on top of all that is kept
        if not self._recorder.facts.trains:
            self._recorder.mark(GATHERING)

    def _longest(self, iterable: Any, line: int) -> Iterator[Any]:
        if isinstance(iterable, Sequence) and isinstance(iterable[0], str | list):
            yield max(iterable, key=lambda item: len(str(item)) if isinstance(item, Sized) else 0)
        else:
            note = f"The batches on line {line} differ in size, and only the first few were traced."
            self._recorder.trace.notes[note] = 2 * UNSEEN_ROWS

    def _skim(self, loop: Loop, items: Iterator[Any], line: int, seen: list[int]) -> Any:
        """Returns how many turns were left, if it saw them all, and what the largest took on each device.

        The size of each turn's input is added to `seen`.
        """
        recorder, logs = self._recorder, (self._recorder.trace.gpu, self._recorder.trace.host)
        sizes, outer, largest = set(loop.input_sizes()), recorder.before_call, [0, 0]
        deadline, most = time.monotonic() + SCAN_SECONDS, max(sizes)

        def before_call(size: int) -> None:
            nonlocal most
            sizes.add(size)
            seen.append(size)
            if size <= most:
                self._skipping = line
                raise _Skip
            most, recorder.before_call = size, returning(None)

        count = 0
        try:
            for count, item in enumerate(items, 1):
                if recorder.before_call is not before_call:  # the last turn ran, and its step is over
                    recorder.mark(GATHERING)
                recorder.before_call = before_call
                starts, began = [len(log) for log in logs], time.monotonic()
                yield item
                if recorder.before_call is not before_call:
                    deadline += time.monotonic() - began
                    if loop.keeps_memory:
                        largest = [rise(log, start, len(log)) for log, start in zip(logs, starts)]
                if time.monotonic() > deadline or (count >= _ALIKE_TURNS and len(sizes) == 1):
                    if len(sizes) > 1:
                        note = f"The loop on line {line} was followed for {count:,} turns. A later batch may be larger."
                        recorder.trace.notes[note] = UNSEEN_ROWS
                    return None, largest
        finally:
            recorder.before_call = outer
        return count, largest
