"""`num_proc` is more than the RAM or the CPUs can carry.

Each process has its own batch, write buffer and function. If the OS kills one, `datasets` says only that it "abruptly
died".

Fix: fewer processes. Batches restart in each shard, so padding and packing can change.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Difference, Fix
from memguard.core.units import count_text, size_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.rules._evidence import Evidence

_USABLE = 0.8  # of the free RAM, so that the advice is not itself tight
_FAR_TOO_MANY = 2  # processes a CPU; up to this, some may rightly be waiting on a disk


def check(evidence: Evidence) -> Advice | None:
    asked, cpus, free = evidence.call.processes, evidence.machine.cpus, evidence.budget.ram
    each = evidence.ram / asked
    fitting = int(_USABLE * free / each) if each else asked
    if asked == 1 or not each:
        return None
    if evidence.ram > free > each:
        cause = f"{size_text(free)} is free"
    elif asked > _FAR_TOO_MANY * cpus and evidence.matters(each * (asked - cpus)):
        cause = f"only {count_text(cpus, 'CPU')} can run them"
    else:
        return None
    fewer = min(fitting, cpus)
    return Advice(
        f"{size_text(evidence.ram)} goes to {asked} processes of about {size_text(each)} each, and {cause}.",
        "Use fewer processes.",
        evidence.ram_share(each * (asked - max(fewer, 1))),
        (_fewer(evidence, fewer),),
    )


def _fewer(evidence: Evidence, count: int) -> Fix:
    call, dependence = evidence.call, evidence.profile.dependence
    why, arguments = f"Use {max(count, 1)} at once.", {"num_proc": count if count > 1 else None}
    shards_matter = call.arguments["with_rank"] or not evidence.schedule.policy.is_pure
    if not shards_matter and (not call.batched or dependence is Dependence.NONE):
        return Fix(why, arguments=arguments)
    if not shards_matter and dependence is Dependence.PADDING:
        return Fix(
            f"{why} Batches then begin at other rows, which changes their padding.",
            Difference(padding=True),
            arguments,
        )
    why += " Batches, ranks and each process's state then change, and so may the output."
    return Fix(why, Difference(values=True, rows=True), arguments, apart=True)
