"""Keep one split's parts in the column types of plain `map`, as those become known."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from datasets import Features

from memguard.core.store.part import Part
from memguard.mapping.call.shapes import mixed_columns_error
from memguard.mapping.run import schema
from memguard.mapping.run.context import Context
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.tasks import Task


class ColumnTypes:
    def __init__(self, context: Context, number: int, ledger: DoneRows) -> None:
        self._context, self._number, self._ledger, self._split = context, number, ledger, ledger.split
        self._declared: Features | None = context.call.arguments.get("features")
        self._tries: dict[tuple[int, str], int] = {}
        self.features = self._declared  # None until the rows of plain map's first write are done
        self.learn(ledger.parts)

    def for_task(self, task: Task) -> Features | None:
        """A stream has no first write, into whose types a later "7" would be forced."""
        return self._declared if self._context.call.stream and task.recast is None else self.features

    def learn(self, new: list[Part]) -> None:
        call, parts = self._context.call, self._ledger.parts
        if self._declared is not None or call.kind == "filter":
            return
        if self.features is None:
            self.features, new = schema.head_features(call, self._split, parts), parts
        if self.features is not None and (
            wider := [part for part in new if (part.widened or call.stream) and part.rows]
        ):
            before = self.features
            known = replace(parts[0], features=before, file=None)
            elsewhere = all(self._split.rank_of(part.start) for part in wider)
            self.features = schema.promote(call, self._split, [known, *wider], across_shards=elsewhere)
            for name in (name for name in before if before[name] != self.features[name] and not call.stream):
                self._context.departs = True
                self._context.change(
                    f"column {name!r} became {self.features[name]}: later rows did not fit the type of the first."
                )

    def conversions(self) -> Iterator[Task]:
        """For the parts that were written before the final types were known."""
        target, context = self.features, self._context
        if target is None or self._declared is not None:
            return
        typical = replace(self._ledger.parts[0], features=target)
        for part in list(self._ledger.parts):
            if not part.rows or part.features is None or schema.same(part.features, target):
                continue
            if part.features.keys() != target.keys():
                schema.promote(context.call, self._split, [typical, part])
                # Plain map drops a removed column only inside a write, and fails where one opens with it.
                if self._split.window_at(part.stop - 1).start >= part.start:
                    names = part.features.keys() ^ target.keys()
                    places = (self._split.describe(each.start, each.stop) for each in (typical, part))
                    raise mixed_columns_error(names, *places)
            lossy = [n for n in schema.lossy_columns(part.features, target) if not schema.is_all_nan(part, n)]
            # A value squeezed into a column's old type ("007" as 7) cannot be cast back.
            squeezed = [name for name in lossy if part.features[name] == self._split.features.get(name)]
            self._tries[part.start, repr(target)] = tries = self._tries.get((part.start, repr(target)), 0) + 1
            is_redone = context.policy.is_pure and tries == 1  # a second try can only cast
            if tries > 2 or (squeezed and not is_redone):
                raise schema.conflict_error(
                    self._split, (squeezed or lossy or list(target))[0], typical, part
                )
            if is_redone and lossy:
                self._ledger.remove_if(partial(operator.is_, part))
                context.condemned[self._number].update(part.skipped)
                yield Task(self._number, part.start, part.stop, part.window)
            else:
                yield Task(self._number, part.start, part.stop, part.window, recast=part)
