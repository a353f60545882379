"""Which fixes hold together, against scripted checks."""

from memguard.core.source.fixes import Advice, Fix
from memguard.mapping.call.compare import Dependence
from memguard.mapping.proof.checks import Verdict
from memguard.mapping.proof.search import Search
from memguard.report.report import Forecast

SMALL, TINY = (Fix("", arguments={"batch_size": size}) for size in (100, 10))
TO_DISK, WRONG = Fix("", arguments={"keep_in_memory": False}), Fix("wrong")


class Checks:
    def __init__(self, judge):
        self.verdict = judge

    def problem(self, fixes):
        return "it changed 'v'" * (WRONG in fixes)


def verdict(word, dependence=Dependence.NONE, **found):
    return Verdict(
        word, Forecast(), {rule: Advice("", "", 1, (fix,)) for rule, fix in found.items()}, dependence
    )


def test_a_wrong_candidate_gives_way_to_the_next_and_spares_the_other_fixes():
    search = Search(
        Checks(lambda fixes: verdict("fits")), {"a": [WRONG, SMALL], "b": [TO_DISK], "c": [WRONG]}
    )
    assert search.run()[0] == {"a": SMALL, "b": TO_DISK}
    assert search.failed["c"] == "it changed 'v'"


def test_a_size_shrinks_and_a_hidden_cause_is_fixed_too():
    def judge(fixes):
        if TINY not in fixes:
            return verdict("too_big", a=TINY)
        return verdict("fits") if TO_DISK in fixes else verdict("too_big", b=TO_DISK)

    assert Search(Checks(judge), {"a": [SMALL]}).run()[0] == {"a": TINY, "b": TO_DISK}


def test_nothing_is_chosen_while_the_call_does_not_fit_or_regrouping_shows():
    for after in (verdict("too_big"), verdict("fits", Dependence.OTHER), verdict("fits", a=SMALL)):
        search = Search(Checks(lambda fixes, after=after: after), {"a": [SMALL]})
        assert (search.run(), list(search.failed)) == (({}, None), ["a"])
