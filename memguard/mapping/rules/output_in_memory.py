"""The whole result is kept in RAM.

`keep_in_memory=True` does it, as does a dataset with no file, such as one from `from_dict`. The buffer doubles as it
fills.

Fix: name a cache file. No value changes.
"""

from __future__ import annotations

import os
import tempfile
from typing import Any

from memguard.core.source.fixes import Advice, Fix
from memguard.core.units import size_text
from memguard.mapping.plan.costs import KEPT_OUTPUT
from memguard.mapping.plan.snippet import NEW_FILE, names_for_disk
from memguard.mapping.rules._evidence import Evidence

_NEW_FILE = f"def new_cache_file():\n    return {NEW_FILE}"


def check(evidence: Evidence) -> Advice | None:
    call, size = evidence.call, evidence.written.breakdown.get(KEPT_OUTPUT, 0)
    if not evidence.matters(size) or not any(call.in_memory(split) for split in call.splits):
        return None
    why = "keep_in_memory=True" if call.arguments["keep_in_memory"] else "the dataset has no file behind it"
    return Advice(
        f"{size_text(size)} goes to the result, which stays in RAM because {why}.",
        "Leave out keep_in_memory, and name a cache_file_name for a dataset that has no file.",
        evidence.ram_share(size),
        (_to_disk(evidence),),
    )


def _to_disk(evidence: Evidence) -> Fix:
    """Names a new file each time. With a fixed name, a loop or a rerun would write over a result in use."""
    call = evidence.call
    # This stands for the file in a forecast, and is never written.
    file = os.path.join(tempfile.gettempdir(), "result.arrow")
    files = {
        "cache_file_name": file,
        "cache_file_names": dict.fromkeys((split.name for split in call.splits), file),
    }
    arguments: dict[str, Any] = {"keep_in_memory": False} if call.arguments["keep_in_memory"] else {}
    arguments.update({name: files[name] for name in names_for_disk(call)})
    written = {
        "cache_file_name": "new_cache_file()",
        "cache_file_names": "collections.defaultdict(new_cache_file)",
    }
    helpers = ("import uuid", "import datasets", _NEW_FILE) if arguments.keys() & written.keys() else ()
    by_split = ("import collections",) if "cache_file_names" in arguments else ()
    return Fix("The result goes to disk.", arguments=arguments, written=written, helpers=by_split + helpers)
