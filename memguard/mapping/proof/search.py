"""Find the fixes that hold together. One alone may not: each of two fatal arguments hides the other's cure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from memguard.core.source.fixes import Fix
from memguard.mapping.call.compare import Dependence
from memguard.mapping.plan.snippet import arguments_of
from memguard.mapping.proof.checks import Verdict

_MOST_ROUNDS = 4  # each costs a short profile


class Checks(Protocol):
    def problem(self, fixes: Sequence[Fix]) -> str: ...

    def verdict(self, fixes: Sequence[Fix]) -> Verdict: ...


@dataclass
class Search:
    """A search finds the fixes that hold together.

    `choices` has each rule's candidates, the best first. Those that fail are taken out as it goes.
    """

    checks: Checks
    choices: dict[str, list[Fix]]
    failed: dict[str, str] = field(default_factory=dict)  # by rule: why its latest candidate did

    def _chosen(self) -> dict[str, Fix]:
        return {rule: fixes[0] for rule, fixes in self.choices.items() if fixes}

    def _reject(self, rule: str, why: str) -> None:
        self.choices[rule].pop(0)
        self.failed[rule] = why

    def run(self) -> tuple[dict[str, Fix], Verdict | None]:
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            if not (chosen := self._with_right_output()):
                break
            after = self.checks.verdict(list(chosen.values()))
            if rounds_left and self._take_more(after, chosen):
                continue
            if lasting := self._lasting(after, chosen):
                for rule, why in lasting.items():
                    self._reject(rule, why)
            elif after.verdict in ("fits", "tight"):
                return chosen, after
            else:
                for rule in chosen:
                    self._reject(rule, f"it is not enough. {after.headline}".rstrip(". "))
        self.failed |= dict.fromkeys(self._chosen(), "no set of fixes held together")
        return {}, None

    def _with_right_output(self) -> dict[str, Fix]:
        chosen = self._chosen()
        if not chosen or not (problem := self.checks.problem(list(chosen.values()))):
            return chosen
        if len(chosen) == 1:
            self._reject(next(iter(chosen)), problem)
        kept: dict[str, Fix] = {}
        # Edits first, since one may free the function from its batch.
        for rule in sorted(chosen, key=lambda rule: chosen[rule].only_sets_arguments):
            while self.choices[rule] and rule not in kept:
                if problem := self.checks.problem([*kept.values(), self.choices[rule][0]]):
                    self._reject(rule, problem)
                else:
                    kept[rule] = self.choices[rule][0]
        return kept

    def _take_more(self, after: Verdict, chosen: Mapping[str, Fix]) -> bool:
        """Takes further fixes, and returns whether there were any.

        The fixed call may need a smaller size yet, or show a cause that the first one hid.
        """
        took = False
        for rule, advice in after.advice.items():
            fixes = [fix for fix in advice.fixes if not (fix.apart or fix.unprovable)]
            if rule in chosen:
                fixes = [fix for fix in fixes if fix.only_sets_arguments and _is_smaller(fix, chosen[rule])]
            elif after.verdict == "fits" or rule in self.choices:
                continue
            if fixes:
                self.choices[rule], took = fixes, True
        return took

    def _lasting(self, after: Verdict, chosen: Mapping[str, Fix]) -> dict[str, str]:
        found = {rule: "the finding was still there" for rule in chosen if rule in after.advice}
        stated = [fix.difference for fix in chosen.values()]
        allowed = {Dependence.NONE} | {Dependence.PADDING for each in stated if each.padding}
        if (
            after.dependence not in allowed
            and not any(each.rows for each in stated)
            and after.verdict != "fails"
        ):
            regroup = [
                rule
                for rule, fix in chosen.items()
                if {"batch_size", "batched", "num_proc"} & set(fix.arguments)
            ]
            found |= dict.fromkeys(regroup, "a row's output depends on its batch")
        return found


def _is_smaller(fix: Fix, earlier: Fix) -> bool:
    return arguments_of([fix, earlier]) != dict(earlier.arguments)
