"""Keep one split's chunks in the column types of plain `map`, as those become known."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from datasets import Features

from memguard.core.store.chunk import Chunk
from memguard.mapping.call.shapes import mixed_columns_error
from memguard.mapping.run import schema
from memguard.mapping.run.context import Context
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.tasks import Conversion, Task


class ColumnTypes:
    """Learns the types from the first write's rows, and widens a column whose later rows do not fit."""

    def __init__(self, context: Context, number: int, done_rows: DoneRows) -> None:
        self._context, self._number = context, number
        self._done_rows, self._split = done_rows, done_rows.split
        self._declared: Features | None = context.call.arguments.get("features")
        self._tries: dict[tuple[int, str], int] = {}
        self.features = self._declared  # None until the rows of plain map's first write are done
        self.learn(done_rows.chunks)

    def for_task(self, task: Task) -> Features | None:
        """Returns the types to write. A stream has no first write, into whose types a later "7" would be forced."""
        return (
            self._declared
            if self._context.call.stream and not isinstance(task, Conversion)
            else self.features
        )

    def learn(self, new: list[Chunk]) -> None:
        call, chunks = self._context.call, self._done_rows.chunks
        if self._declared is not None or call.kind == "filter":
            return
        if self.features is None:
            self.features, new = schema.head_features(call, self._split, chunks), chunks
        if self.features is not None and (
            wider := [chunk for chunk in new if (chunk.widened or call.stream) and chunk.rows]
        ):
            before = self.features
            known = replace(chunks[0], features=before, file=None)
            elsewhere = all(self._split.rank_of(chunk.start) for chunk in wider)
            self.features = schema.promote(call, self._split, [known, *wider], across_shards=elsewhere)
            for name in (name for name in before if before[name] != self.features[name] and not call.stream):
                self._context.departs = True
                self._context.change(
                    f"column {name!r} became {self.features[name]}: later rows did not fit the type of the first."
                )

    def conversions(self) -> Iterator[Task]:
        """Yields a task for each chunk that was written before the final types were known."""
        target, context = self.features, self._context
        if target is None or self._declared is not None:
            return
        typical = replace(self._done_rows.chunks[0], features=target)
        for chunk in list(self._done_rows.chunks):
            if not chunk.rows or chunk.features is None or schema.same(chunk.features, target):
                continue
            if chunk.features.keys() != target.keys():
                schema.promote(context.call, self._split, [typical, chunk])
                # Plain map drops a removed column only inside a write, and fails where one opens with it.
                if self._split.batch_at(chunk.stop - 1).start >= chunk.start:
                    names = chunk.features.keys() ^ target.keys()
                    places = (self._split.describe(each.start, each.stop) for each in (typical, chunk))
                    raise mixed_columns_error(names, *places)
            lossy = [
                n for n in schema.lossy_columns(chunk.features, target) if not schema.is_all_nan(chunk, n)
            ]
            # A value squeezed into a column's old type ("007" as 7) cannot be cast back.
            squeezed = [name for name in lossy if chunk.features[name] == self._split.features.get(name)]
            self._tries[chunk.start, repr(target)] = tries = (
                self._tries.get((chunk.start, repr(target)), 0) + 1
            )
            is_redone = context.policy.is_pure and tries == 1  # a second try can only cast
            if tries > 2 or (squeezed and not is_redone):
                raise schema.conflict_error(
                    self._split, (squeezed or lossy or list(target))[0], typical, chunk
                )
            if is_redone and lossy:
                self._done_rows.remove_if(partial(operator.is_, chunk))
                context.left_out[self._number].update(chunk.skipped)
                yield Task(self._number, chunk.start, chunk.stop, chunk.batch_size)
            else:
                yield Conversion(self._number, chunk.start, chunk.stop, chunk.batch_size, chunk=chunk)
