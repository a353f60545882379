"""Join Arrow files into one. An Arrow stream is a schema and then record batches, so their bytes are copied as they are."""

from __future__ import annotations

import math
import shutil
import time
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from memguard.core.arrow import files

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Join:
    """A draft in `folder` grows from the files that it is given. It holds nothing open, since the kernel forks."""

    def __init__(self, schema: pa.Schema, folder: Path) -> None:
        self.schema, self._draft = schema, folder / f"tmp-{uuid.uuid4().hex}"
        self._begun: list[Path] = []  # the last may be only partly copied
        self._offset: int | None = None  # in that one, until it is whole

    def leads_to(self, sources: Sequence[Path], schema: pa.Schema) -> bool:
        """Returns whether what has been copied is the start of these."""
        is_same_schema = self.schema.equals(schema, check_metadata=True)
        return is_same_schema and list(sources[: len(self._begun)]) == self._begun

    def copy(
        self, sources: Sequence[Path], seconds: float = math.inf, consumed: Collection[Path] = ()
    ) -> None:
        """Goes on copying for about so long. Each of `consumed` is deleted once it has been copied."""
        until = time.monotonic() + seconds
        with self._draft.open("ab") as sink:
            if not sink.tell():
                sink.write(self.schema.serialize())
            while time.monotonic() < until and (self._offset is not None or len(self._begun) < len(sources)):
                source = sources[len(self._begun)] if self._offset is None else self._begun[-1]
                has_the_schema = files.schema_in(source).equals(self.schema)
                if not has_the_schema and seconds < math.inf:
                    return  # the columns' types may not be settled yet
                if self._offset is None:
                    self._begun.append(source)
                if has_the_schema:
                    self._offset = _copy_batches(source, self._offset, sink, until)
                else:
                    cast = files.write(files.read_batches(source), self.schema, self._draft.parent)
                    _copy_batches(cast, None, sink, math.inf)
                    cast.unlink()
                if self._offset is None and source in consumed:
                    sink.flush()
                    source.unlink()

    def finish(self, sources: Sequence[Path], target: Path, consumed: Collection[Path] = ()) -> None:
        """Copies the rest. The target appears only once it is whole."""
        try:
            self.copy(sources, consumed=consumed)
            with self._draft.open("ab") as sink:
                sink.write(_END_OF_STREAM)
            begun_at, self._draft = self._draft, target.with_name(self._draft.name)
            shutil.move(begun_at, self._draft)
            self._draft.replace(target)
        finally:
            self.discard()

    def discard(self) -> None:
        self._draft.unlink(missing_ok=True)


def _copy_batches(source: Path, offset: int | None, sink: BinaryIO, until: float) -> int | None:
    """Returns where to go on, or None at the end."""
    with pa.memory_map(str(source)) as stream:
        if offset is None:
            pa.ipc.read_message(stream)  # its schema
        else:
            stream.seek(offset)
        start = stream.tell()
        for _ in pa.ipc.MessageReader.open_stream(stream):
            stop = stream.tell()
            stream.seek(start)
            sink.write(stream.read_buffer(stop - start))
            if time.monotonic() > until:
                return int(stop)
            start = stop
    return None
