"""Take one stream from its first row to its last: reuse each segment that is stored, and map the others."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from memguard.core.errors import MemGuardError
from memguard.core.store.chunk import Chunk
from memguard.mapping.run.reuse import what_changed
from memguard.mapping.run.skipped_rows import is_nearly_all, nearly_all_failed
from memguard.mapping.stream.journal import Journal
from memguard.mapping.stream.progress import StreamProgress
from memguard.mapping.stream.reader import START, Checkpoint, Reader, Segment
from memguard.mapping.stream.request import StreamRequest
from memguard.mapping.stream.segments import HiddenState, Segments
from memguard.mapping.stream.source import Identity, SharedVariables
from memguard.report.report import SkippedRow

_FEWEST_JUDGED = 2000  # rows, before the end


class SplitRun:
    """Takes one stream from its first row to its last."""

    def __init__(
        self,
        request: StreamRequest,
        name: str | None,
        reader: Reader,
        identity: Identity,
        shared: SharedVariables,
        segments: Segments,
        journal: Journal,
        progress: StreamProgress,
    ) -> None:
        self._request, self._name, self._stream = request, name, request.splits[name]
        self._reader, self._segments, self._journal, self._progress = reader, segments, journal, progress
        self._context, self._identity, self._shared = segments.context, identity, shared
        self._first_row = reader.next_digest()

    @property
    def _folder(self) -> Path:
        return self._journal.attempt.scratch

    @property
    def skipped(self) -> list[SkippedRow]:
        seen = {each.row: each for each in self._segments.skipped}
        failed = (each for chunk in self._journal.chunks for each in sorted(chunk.skipped.items()))
        return [seen.get(row) or SkippedRow(row, reason, self._name) for row, reason in failed]

    def run(self) -> None:
        try:
            self._run()
        except HiddenState:
            self._context.notice(
                "The function's output depends on more than its row. Starting again, as written."
            )
            self._journal.start_again()
            self._read_from(0)
            self._progress.begin(self._name, self._context.meter)
            self._run()
        self._stop_if_nearly_all_fail()
        if self._journal.resumed_rows:
            self._context.note_rows_not_called(self._journal.resumed_rows)

    def _run(self) -> None:
        journal = self._journal
        self._shared.before_reading()
        while not self._reader.has_ended:
            if self._context.destination.is_behind:
                self._context.wait_for_uploads()
            stored = journal.next_stored
            segment = self._read(stored)
            if stored is not None and self._stands_for(stored, segment, rechecked=not journal.resumed_rows):
                is_first = not journal.resumed_rows
                self._reuse(stored)
                if is_first:
                    self._take_up()
            else:
                if stored is not None and journal.next_stored is stored:
                    journal.forget(stored)
                self._map(segment)
            segment.delete()
            del segment  # or two would be in RAM at once

    def _stop_if_nearly_all_fail(self) -> None:
        """Judges all the rows so far, since one bad shard can fill a segment."""
        chunks = self._journal.chunks
        if is_nearly_all(skipped := sum(len(chunk.skipped) for chunk in chunks), self._journal.rows_read):
            first = self.skipped[0]
            raise nearly_all_failed(skipped, self._journal.rows_read, f"row {first.row:,}", first.error)

    def _read_from(self, row: int, since: Checkpoint = START) -> None:
        """Starts a new reader. Two would share the stream's inner state, so the old one cannot go on after this."""
        self._reader = Reader(self._stream, self._folder, self._progress.while_reading, since)
        if since == START and self._reader.next_digest() != self._first_row:
            raise MemGuardError(
                "The stream had to be read a second time, and it then began with another row: reading uses it up, "
                'or changes it. Make it afresh, and pass engine="kernel" and load_from_cache_file=False, with '
                "which it is read only once."
            )
        self._reader.skip_to(row)

    def _read(self, stored: Chunk | None) -> Segment:
        unit = self._request.unit
        if stored is not None:  # its last batch is whole now, if the stream has grown
            return self._reader.take(stored.stop - stored.start + unit - 1, unit)
        rows, size, seconds = self._segments.limits()
        rows = min(rows, self._journal.rows_to_next_stored)
        return self._reader.take(rows, unit, size, seconds, in_ram=self._segments.ram_for_input > 0)

    def _stands_for(self, stored: Chunk, segment: Segment, *, rechecked: bool) -> bool:
        if (segment.stop, segment.digest) != (stored.stop, stored.source["digest"]):
            return False
        if why := what_changed([stored]):
            self._context.notice(why)
            self._journal.forget_the_rest()
            return False
        may_check = rechecked and self._context.policy.is_pure
        if may_check and not self._segments.agrees(segment, stored, self._folder):
            self._context.notice("Stored rows no longer come out the same, so they are done again.")
            self._journal.forget_the_rest()
            return False
        return True

    def _reuse(self, chunk: Chunk) -> None:
        self._journal.reuse(chunk)
        self._segments.note(chunk)
        self._progress.count(chunk, self._journal.resumed_rows)
        if chunk.source["less_padding"] and not self._is_padded_less:
            self._context.change(f"reused rows were padded in batches of {chunk.batch_size:,}.", warn=True)

    @property
    def _is_padded_less(self) -> bool:
        context = self._context
        is_smaller = not (
            context.schedule.regroups_freely or context.schedule.keeps_batches(context.pace.batch_size)
        )
        return context.call.batched and (is_smaller or context.alters_rows)

    def _take_up(self) -> None:
        """Goes to the last stored segment by the stream's own state, if that leads to the very same rows."""
        journal = self._journal
        checked = "A few came out the same when computed again." if self._context.policy.is_pure else ""
        run = [] if journal.was_finished else journal.stored_run(self._identity.now())
        if len(run) > 1 and (last := run[-1]).source["checkpoint"][0] > self._reader.position:
            self._read_from(last.start, last.source["checkpoint"])
            segment = self._read(last)
            is_same = self._stands_for(last, segment, rechecked=True)
            segment.delete()
            if is_same:
                for chunk in run:
                    self._reuse(chunk)
                return self._context.notice(
                    f"Resumed from the stream's own state: {journal.resumed_rows:,} rows are reused from an earlier "
                    f"run. Only the first and the last of them were read again. {checked}".rstrip()
                )
            self._read_from(journal.rows_read)
        return self._context.notice(
            f"Resumed: the stream is read again, and rows that an earlier run did are reused. {checked}".rstrip()
        )

    def _map(self, segment: Segment) -> None:
        context, rows = self._context, len(segment.dataset)
        whole = self._request.rows_mapped(rows)
        if not whole:
            return
        self._segments.note_changed(self._shared.after_reading())
        chunk = self._segments.run(segment.first(whole), self._folder)
        if context.policy.in_kernel:  # what the function changed itself is not the stream's doing
            self._segments.note_changed(self._shared.after_mapping())
        source = {
            "digest": segment.digest,
            "checkpoint": segment.checkpoint,
            "stream": self._identity.now(),
            "files": self._reader.opened.take(),
            "less_padding": self._is_padded_less,
        }
        chunk = replace(chunk, stop=segment.stop, source=source)
        self._segments.note(chunk)
        self._journal.add(chunk, reusable=context.policy.resumes)
        if not context.policy.resumes:
            self._journal.forget_the_rest()
        if chunk.skipped and self._journal.rows_read >= _FEWEST_JUDGED:
            self._stop_if_nearly_all_fail()
        self._progress.count(chunk, self._journal.resumed_rows)
