"""Every decision about a function, from its traits."""

import pytest

from memguard.core.process.reasons import Reason, Why
from memguard.mapping.function.policy import Terms, Traits, policy_for, why_not_in_workers, why_not_probed

AUTO, KERNEL, UNSEALED = Terms(), Terms(only_kernel=True), Terms(seals=False)
WORKERS, RAY = Terms(named_workers=True), Terms(named_workers=True, gpu_workers=True)
STRANGER = {"doubts": (Reason(Why.UNLISTED, "duckdb"),)}
SERVICE = {"doubts": (Reason(Why.SERVICE, "requests"),), "stopped_by": Reason(Why.NETWORK)}
FILE = {"stopped_by": Reason(Why.FILE, "log.txt")}
FLAGS = ("is_pure", "in_kernel", "in_plain_processes", "resumes")

TABLE = [
    ({}, AUTO, "is_pure resumes"),
    ({}, UNSEALED, "is_pure resumes"),
    ({}, KERNEL, "in_kernel resumes"),
    ({"has_processes": True}, AUTO, "is_pure resumes"),
    ({"opaque": ("model",)}, AUTO, "is_pure"),
    ({"may_probe": False}, AUTO, "in_kernel resumes"),
    ({"state": ("seen",)}, AUTO, "in_kernel"),
    ({"state": ("seen",), "has_output": True}, AUTO, "in_kernel"),
    ({"state": ("seen",), "has_processes": True}, AUTO, "in_plain_processes"),
    ({"stopped_by": Reason(Why.NONDETERMINISTIC)}, AUTO, "in_kernel"),
    ({"stopped_by": Reason(Why.PROGRAM)}, AUTO, "in_kernel"),
    (STRANGER, AUTO, "in_kernel"),
    ({**STRANGER, "has_output": True}, AUTO, "in_kernel resumes"),
    (STRANGER, WORKERS, "resumes"),
    (SERVICE, AUTO, "in_kernel resumes"),
    ({**SERVICE, "has_processes": True}, AUTO, "in_plain_processes resumes"),
    (FILE, AUTO, "in_kernel resumes"),
    ({**FILE, "writers": ("cv2.imwrite",)}, AUTO, "in_kernel"),
    ({"writers": ("cv2.imwrite",)}, UNSEALED, "in_kernel"),
    ({"uses_cuda": True}, AUTO, "is_pure in_kernel resumes"),
    ({"uses_cuda": True}, RAY, "is_pure resumes"),
]


@pytest.mark.parametrize(("traits", "terms", "allowed"), TABLE)
def test_the_table(traits, terms, allowed):
    policy = policy_for(Traits(**traits), terms)
    assert {flag for flag in FLAGS if getattr(policy, flag)} == set(allowed.split())


def test_the_reason_names_the_variable_before_a_generator():
    assert str(policy_for(Traits(state=("random", "seen"))).why_as_written) == "changes seen"
    assert str(policy_for(Traits(state=("random",))).why_as_written) == "draws random numbers"


def test_without_a_seal_a_stranger_is_probed_only_on_request():
    traits = Traits(**STRANGER)
    assert why_not_probed(traits, AUTO) is None
    assert why_not_probed(traits, UNSEALED) == traits.doubts[0]
    assert why_not_probed(traits, UNSEALED, is_asked_for=True) is None


def test_named_workers_take_a_stranger_but_no_state():
    assert why_not_in_workers(Traits(**STRANGER), WORKERS) is None
    assert why_not_in_workers(Traits(state=("seen",)), WORKERS) == Reason(Why.STATE, "seen")
