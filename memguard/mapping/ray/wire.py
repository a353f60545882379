"""Pack what travels between the notebook and a Ray worker: the function once, then each chunk's own rows."""

from __future__ import annotations

import re
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import xxhash
from datasets.table import InMemoryTable

from memguard.core.arrow import internals
from memguard.core.arrow.files import empty
from memguard.core.arrow.internals import rebuilt
from memguard.core.errors import MemGuardError
from memguard.core.libraries import is_library_file
from memguard.core.process.failure import Failure
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.function.host import Travelled
from memguard.mapping.run.tasks import Outcome

LOCALLY = 'Leave out engine="ray" to run it on this machine.'
MUST_MATCH = ("memguard", "datasets")
_SHOULD_MATCH = ("transformers", "tokenizers", "torch", "numpy", "PIL")
_PATH = re.compile(r"""'([^']+)'|"([^"]+)"|(\S*[/\\.]\S*\w)""")


@dataclass(frozen=True)
class TaskRows:
    """These rows are one task's input."""

    split: int
    first: int
    stream: Any  # Arrow IPC bytes, as an array, which Ray passes without pickling
    stored_at: Any  # for a filter of a shuffled or selected dataset: each row's place in the files


@dataclass
class Answer:
    """An answer is an actor's reply to one request."""

    value: Any  # a Outcome, a Failure or None
    seconds: float
    peak: int
    kept: int
    printed: str
    files: list[Any] = field(default_factory=list)  # the bytes of each chunk that has a file
    unopened: list[str] = field(default_factory=list)  # what errors name that is no file on that node


def pack_call(call: MapCall) -> Any:
    """Pickles the call, with empty datasets in place of the real ones."""

    def emptied(split: Split) -> Split:
        table = InMemoryTable(empty(split.dataset.data.schema))
        return replace(split, dataset=rebuilt(split.dataset, table, split.dataset.features, "empty"))

    try:
        return np.frombuffer(
            cloudpickle.dumps(
                (replace(call, splits=tuple(map(emptied, call.splits))), Travelled(call, strict=False))
            ),
            np.uint8,
        )
    except Exception as error:
        raise MemGuardError(f"The function cannot be sent to Ray ({error}). {LOCALLY}") from error


def pack_rows(call: MapCall, number: int, start: int, stop: int) -> TaskRows:
    split, sink = call.splits[number], pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, split.dataset.data.schema) as writer:
        writer.write_table(next(split.batches(start, stop, stop - start)))
    stored_at = internals.stored_places(split.dataset, start, stop) if call.kind == "filter" else None
    return TaskRows(number, start, np.frombuffer(sink.getvalue(), np.uint8), stored_at)


def write_file(content: Any, folder: Path) -> Path:
    file = folder / f"{uuid.uuid4().hex}.arrow"
    file.write_bytes(content)
    return file


def with_files(outcome: Outcome, contents: Sequence[Any], folder: Path) -> Outcome:
    remaining = iter(contents)
    chunks = [
        replace(chunk, file=chunk.file and write_file(next(remaining), folder)) for chunk in outcome.chunks
    ]
    return replace(outcome, chunks=chunks)


def paths_in_errors(value: Any) -> list[str]:
    reasons: list[str] = [value.detail] if isinstance(value, Failure) else []
    if isinstance(value, Outcome):
        reasons = [reason for chunk in value.chunks for reason in chunk.skipped.values()]
        reasons += [value.failure.detail] if value.failure else []
    quoted = dict.fromkeys("".join(found) for reason in reasons for found in _PATH.findall(reason))
    return [text for text in quoted if re.search(r"[/\\.]\w", text)]  # a bare word is a key or a name


def versions() -> dict[str, str]:
    """Returns the versions of the libraries that shape a result, and of the user's modules, which pickle sends by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name in MUST_MATCH + _SHOULD_MATCH:
            found[name] = str(getattr(module, "__version__", "")).partition("+")[0]
        elif isinstance(file, str) and not name.startswith("__") and not is_library_file(file):
            with suppress(OSError):
                found[name] = xxhash.xxh3_64_hexdigest(Path(file).read_bytes().replace(b"\r", b""))
    return found


def compare_versions(here: dict[str, str], there: dict[str, str], node: str) -> list[str]:
    """Raises for what must match, and returns a sentence for the rest."""
    differing = [name for name in here if there.get(name, here[name]) != here[name]]
    for name in differing:
        if name in MUST_MATCH:
            raise MemGuardError(
                f"The Ray node {node} has {name} {there[name]}, not {here[name]}. Install the same there."
            )
        if name not in _SHOULD_MATCH:
            raise MemGuardError(
                f"The Ray node {node} has other code in the module {name!r} than this notebook has. "
                'Send yours, with ray.init(runtime_env={"working_dir": "."}).'
            )
    return [
        f"some rows were made with {name} {there[name]} on Ray, not with {here[name]}." for name in differing
    ]
