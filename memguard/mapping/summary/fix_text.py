"""Write a fix as Python, with comments that say how far it was checked."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from memguard.core.source.edits import CannotEdit, comment
from memguard.core.source.fixes import Advice, Difference, Fix
from memguard.core.units import MB, duration_text, size_text
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.snippet import excerpt_with
from memguard.report.report import Forecast

_WORTH_TELLING = 1.3  # times; two short profiles differ by less
# With the least difference that is more than noise.
_GAINS = (
    ("extra_ram", "RAM", size_text, 20 * MB),
    ("seconds", "time", duration_text, 2),
    ("disk", "disk", size_text, MB),
)


def proven(fix: Fix, proof: str, code: str) -> str:
    return f"{comment(fix.why)}\n{comment(proof)}\n{code}"


def failed(advice: Advice, why: str) -> str:
    return f"{comment(advice.words)}\n{comment(f'The usual edit was tried on your rows and failed: {why}.')}"


def untested(call: MapCall, advice: Advice, reached: Sequence[str], why: str = "") -> str:
    for fix in advice.fixes:
        with suppress(CannotEdit):
            reason = fix.unprovable or why
            label = f"Untested, since {reason}." if reason else "Untested."
            return f"{comment(f'{label} {fix.why}')}\n{excerpt_with(call, [fix], reached)}"
    return comment(advice.words)


def proof(rows: int, had_reference: bool, differs: bool, before: Forecast, after: Forecast) -> str:
    if not had_reference:
        outcome = "it works, where the call as written fails"
    else:
        outcome = "the output differs only as stated" if differs else "the output is the same"
    text = f"Run on {rows:,} of your rows: {outcome}."
    gains = []
    for figure, name, words, noise in _GAINS:
        old, new = getattr(before, figure), getattr(after, figure)
        if old is None or new is None:
            continue
        less, more = sorted([old, new], key=lambda span: span.expected)
        # Two short timings may differ by their whole ranges.
        is_sure = figure != "seconds" or more.expected > less.high
        if is_sure and more.expected > max(_WORTH_TELLING * less.expected, less.expected + noise):
            gains.append(f"{name} from {words(old.expected)} to {words(new.expected)}")
    if gains:
        return f"{text} Forecast from its own probes: {'; '.join(gains)}."
    if after.extra_ram and after.extra_ram.expected > MB:
        return f"{text} It needs about {size_text(after.extra_ram.expected)} of RAM."
    return text


def changes_output(fix: Fix) -> bool:
    return (
        replace(fix.difference, mends=False, same_data=False) != Difference()
        or fix.apart
        or bool(fix.instead)
    )


def stated_differences(fixes: Sequence[Fix]) -> str:
    """Returns comments on how the output changes. They stay in the pasted cell, for whoever reads it later."""
    return "".join(
        f"{comment(why)}\n" for why in dict.fromkeys(fix.why for fix in fixes if changes_output(fix))
    )
