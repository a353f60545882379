"""Hold a `map` or `filter` over a stream, and make the call that it becomes on each segment."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import xxhash
from datasets import Dataset, Features, IterableDataset, IterableDatasetDict

from memguard.core.arrow import streams
from memguard.core.errors import MemGuardError
from memguard.mapping.call.capture import capture_call, check_names
from memguard.mapping.call.map_call import DEFAULT_BATCH_SIZE, MapCall, StreamTerms, result_column
from memguard.mapping.stream.reader import Segment

# A stream's own method has none of these, and none changes a row.
_ALSO_TAKEN = ("num_proc", "writer_batch_size", "desc", "load_from_cache_file")
_THE_STREAMS_OWN = ("input_columns", "remove_columns", "features", "drop_last_batch")
_TABLE_FORMATS = ("arrow", "pandas", "polars")


@dataclass(frozen=True)
class StreamRequest:
    """This is a `map` or `filter` over a stream, or over a dict of them."""

    kind: str
    function: Any
    splits: Mapping[str | None, IterableDataset]
    given: Mapping[str, Any]  # the arguments that the caller named

    @property
    def unit(self) -> int:
        """Segments are cut at multiples of this, so that each batch is the stream's own."""
        size = self.given.get("batch_size", DEFAULT_BATCH_SIZE)
        return 1 if not self.given.get("batched") else DEFAULT_BATCH_SIZE if size == "auto" else int(size)

    def rows_mapped(self, rows: int) -> int:
        """Returns how many of so many rows reach the function."""
        return rows - rows % self.unit if self.given.get("drop_last_batch") else rows

    def _names(self, argument: str) -> tuple[str, ...] | None:
        value = self.given.get(argument)
        return None if value is None else (value,) if isinstance(value, str) else tuple(value)

    def in_step(self, name: str | None) -> StreamRequest:
        """Returns a request that only writes the rows of the stream's own `map` or `filter`, which reads no row ahead."""
        own = {key: value for key, value in self.given.items() if key not in _ALSO_TAKEN}
        if own.get("batch_size") == "auto":
            del own["batch_size"]
        mapped = getattr(self.splits[name], self.kind)(self.function, **own)
        kept = {key: value for key, value in self.given.items() if key in ("desc", "load_from_cache_file")}
        return StreamRequest("map", dict, {name: mapped}, kept)

    def call_on(self, name: str | None, segment: Segment, **more: Any) -> MapCall:
        """Returns the call on one segment. It is always a map, since the rows that a filter keeps have to be written too."""
        features = self.given.get("features")
        arguments = {key: value for key, value in self.given.items() if key not in _THE_STREAMS_OWN}
        arguments = {**arguments, **more, "remove_columns": (stored := segment.dataset.column_names)}
        if "on_mixed_types" in inspect.signature(Dataset.map).parameters:
            arguments["on_mixed_types"] = None  # its JSON would round floats
        if features is not None:
            arguments["features"] = Features(
                {result_column(key, stored): kind for key, kind in features.items()}
            )
        call = capture_call("map", segment.dataset, (self.function,), arguments).unsharded()
        terms = StreamTerms(
            self.kind == "filter",
            self._names("input_columns"),
            self._names("remove_columns") or (),
            features,
            streams.format_of(self.splits[name]),
            self.splits[name].features,
            segment.columns,
        )
        return replace(
            call, splits=(replace(call.splits[0], name=name, offset=segment.start),), stream=terms, site=None
        )

    @property
    def desc(self) -> str:
        return str(self.given.get("desc") or "")

    @property
    def title(self) -> str:
        """Raises for a bad argument, before any row is read."""
        return self.call_on(next(iter(self.splits)), Segment(0, Dataset.from_dict({"row": []}))).title

    def key(self, name: str | None, function_key: str, first_row: str) -> str:
        """Returns the key of the call alone. Each stored segment answers for its own input."""
        stream, features = self.splits[name], self.given.get("features")
        covered = (
            ("stream", self.kind, function_key, name, first_row, streams.format_of(stream)),
            [kinds and kinds.to_dict() for kinds in (stream.features, features)],
            [self._names("input_columns"), sorted(self._names("remove_columns") or ())],
            [bool(self.given.get(flag)) for flag in ("batched", "with_indices", "drop_last_batch")],
            (self.unit, self.given.get("batch_size") == "auto"),
        )
        return xxhash.xxh3_128_hexdigest(repr(covered).encode())


def capture_request(kind: str, data: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> StreamRequest:
    splits = dict(data) if isinstance(data, IterableDatasetDict) else {None: data}
    if not splits or not all(isinstance(split, IterableDataset) for split in splits.values()):
        raise MemGuardError(
            "Every split of an IterableDatasetDict must be an IterableDataset, and it needs one."
        )
    signature = inspect.signature(getattr(IterableDataset, kind))
    check_names(kind, kwargs, [*signature.parameters, *_ALSO_TAKEN])
    own = {name: value for name, value in kwargs.items() if name in signature.parameters}
    given = {**kwargs, **dict(list(signature.bind(None, *args, **own).arguments.items())[1:])}
    size = given.get("batch_size", DEFAULT_BATCH_SIZE)
    if given.get("batched") and (size is None or (isinstance(size, int) and size <= 0)):
        raise MemGuardError(f"batch_size={size} would hold the whole stream at once. Name a size.")
    if size == "auto" and given.get("drop_last_batch"):
        raise MemGuardError('With batch_size="auto", drop_last_batch would drop unknown rows. Name a size.')
    for format in filter(_TABLE_FORMATS.__contains__, map(streams.format_of, splits.values())):
        raise MemGuardError(
            f"The stream has the format {format!r}, which memguard cannot map. Pass stream.with_format(None) and "
            "a function of dicts, or write the mapped stream to disk with memguard.load(stream.map(...))."
        )
    return StreamRequest(kind, given.pop("function", None), splits, given)
