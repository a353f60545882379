"""The whole result is kept in RAM.

`keep_in_memory=True` does it, and so does any dataset with no file behind it, such as one from
`from_dict`. The buffer doubles as it fills, so the peak is well above the result's size.

Fix: name a cache file. No value changes.
"""

from __future__ import annotations

from memguard.planning.breakdown import KEPT_OUTPUT
from memguard.rules._evidence import Advice, Evidence
from memguard.units import size_text


def check(evidence: Evidence) -> Advice | None:
    call, size = evidence.call, evidence.written.breakdown.get(KEPT_OUTPUT, 0)
    if not evidence.matters(size) or not any(call.in_memory(split) for split in call.splits):
        return None
    why = "keep_in_memory=True" if call.arguments["keep_in_memory"] else "the dataset has no file behind it"
    planned = evidence.plan.map_arguments()
    to_disk = {
        name: value for name, value in planned.items() if "cache_file" in name or name == "keep_in_memory"
    }
    return Advice(
        f"{size_text(size)} goes to the result, which stays in RAM because {why}.",
        evidence.rewritten(**to_disk),
        evidence.ram_share(size),
    )
