"""A quick share of `benchmarks.answers`. To look into a seed: python -m benchmarks.answers --only SEED"""

import itertools

import pytest

from benchmarks import answers
from benchmarks.answer_cases import case_for
from benchmarks.answer_kernels import Plain, warm_up
from benchmarks.answer_places import PURE

SEEDS = [0, 1, 4, 6, 9, 10, 12, 13, 106]


@pytest.fixture(scope="module", autouse=True)
def warm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEMGUARD_CACHE_DIR", str(tmp_path_factory.mktemp("store")))
        warm_up()


def test_the_cases_can_reach_several_workers(tmp_path):
    assert answers.is_tuning(tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_case_equals_plain_map(seed, tmp_path):
    case = case_for(seed)
    verdict = answers.judge(case, tmp_path)
    assert verdict.ending == answers.EQUAL, f"{verdict.why}\n{case}\n{case.source}"
    if case.what in PURE and case.is_long:
        assert not answers.lost_workers(case, verdict, tmp_path)


def _first_case(what):
    cases = map(case_for, itertools.count())
    simple = (
        case for case in cases if case.calls == 1 and not case.bad_rows and "num_proc" not in case.arguments
    )
    return next(case for case in simple if (case.what, case.rarity, case.kind) == (what, "every row", "map"))


@pytest.mark.parametrize(("what", "why"), [("counts", "rows differ"), ("collects", "objects are")])
def test_a_careless_second_call_is_found_silently_wrong(what, why, tmp_path):
    def probing_in_the_kernel(case, data, function, arguments, number):
        Plain()(case, data.select(range(5)), function, arguments, number)
        return Plain()(case, data, function, arguments, number)

    verdict = answers.judge(_first_case(what), tmp_path, probing_in_the_kernel)
    assert verdict.ending == answers.WRONG
    assert why in verdict.why
