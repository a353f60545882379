"""Memory stays behind after each row.

A list, a cache or a library keeps it, so no batch size helps. If a library leaks, memguard replaces a pure function's
workers as they grow.

Fix: return the values instead of keeping them.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.core.units import size_text
from memguard.mapping.plan.costs import LEAK
from memguard.mapping.rules._evidence import Evidence


def check(evidence: Evidence) -> Advice | None:
    call, size = evidence.call, evidence.written.breakdown.get(LEAK, 0)
    if evidence.costs is None or not evidence.matters(size):
        return None
    if names := ", ".join(evidence.profile.traits.state):
        holder, fix = f"in {names}", f"Return these values as a column, instead of keeping them in {names}."
    else:
        holder = "though in none of the function's variables: look to a cache or a library that it calls"
        fix = "Bound the cache if it is yours."
        if evidence.schedule.policy.is_pure:
            fix += " Otherwise keep %%memguard, which replaces workers as they grow."
    return Advice(
        f"{size_text(size)} builds up over {call.rows:,} rows: {size_text(evidence.costs.leak)} stays after each, {holder}.",
        fix,
        evidence.ram_share(size),
    )
