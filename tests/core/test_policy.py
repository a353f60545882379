"""Every decision about a function, from its traits."""

import pytest

from memguard.records.policy import Terms, policy_for
from memguard.records.traits import Reason, Traits, Why

AUTO, KERNEL = Terms(), Terms(only_kernel=True)
WORKERS, RAY = Terms(named_workers=True), Terms(named_workers=True, gpu_workers=True)
NETWORK, KEPT = Reason(Why.NETWORK), Reason(Why.KEPT_FILE, "log.txt")
UNSEEN = {"opaque": ("x",), "unseen": ("x",)}
FLAGS = ("in_kernel", "fresh", "in_order", "once", "repeats", "replays", "shares", "reuses", "risks")
FREE = "repeats replays reuses"

TABLE = [
    ({}, AUTO, FREE),
    ({}, KERNEL, f"in_kernel fresh {FREE}"),
    ({"opaque": ("model",)}, AUTO, "repeats replays"),
    ({"iterators": ("ids",)}, AUTO, FREE),
    ({"hangs_in_fork": True}, AUTO, f"fresh {FREE}"),
    ({"state": ("seen",)}, AUTO, "in_order replays reuses"),
    ({"state": ("seen",)}, KERNEL, "in_kernel fresh in_order reuses"),
    ({"state": ("ids",), "homebound": Reason(Why.STUCK_STATE, "ids")}, AUTO, "in_kernel in_order reuses"),
    ({"homebound": Reason(Why.INHERITED)}, AUTO, "in_kernel in_order once reuses"),
    ({"unsteady": True}, AUTO, "in_order replays"),
    ({"probed": False}, AUTO, "in_order once shares reuses"),
    ({"outside": NETWORK}, AUTO, "in_order once shares reuses"),
    ({"clients": ("api",)}, AUTO, "in_order once shares reuses"),
    ({"outside": NETWORK, "state": ("seen",)}, AUTO, "in_order once reuses"),
    ({"outside": NETWORK, "iterators": ("ids",)}, AUTO, "in_kernel in_order once reuses"),
    ({"outside": KEPT}, AUTO, "in_order once shares reuses"),
    ({"outside": KEPT, "can_keep": True}, AUTO, "in_kernel in_order once reuses"),
    ({"handles": ("file",), "opaque": ("file",)}, AUTO, "in_kernel in_order once"),
    ({"handles": ("file",), "opaque": ("file",)}, WORKERS, "in_kernel in_order once"),
    ({"shared": ("counts",), "opaque": ("counts",)}, AUTO, "in_kernel in_order once"),
    ({"shared": ("counts",), "opaque": ("counts",)}, WORKERS, "in_order once risks"),
    (UNSEEN, AUTO, "in_kernel in_order once"),
    (UNSEEN, WORKERS, "repeats replays risks"),
    (UNSEEN, RAY, "repeats replays risks"),
    ({"heavy": {"cell.table": "table"}}, AUTO, f"in_kernel {FREE}"),
    ({"heavy": {"cell.table": "table"}}, WORKERS, f"{FREE} risks"),
    ({"uses_cuda": True}, AUTO, f"in_kernel {FREE}"),
    ({"starts_cuda": True}, AUTO, FREE),
    ({"starts_cuda": True, "fork_refused": True}, AUTO, f"fresh {FREE}"),
    ({"uses_cuda": True}, RAY, FREE),
]


@pytest.mark.parametrize(("traits", "terms", "allowed"), TABLE)
def test_the_table(traits, terms, allowed):
    policy = policy_for(Traits(**traits), terms)
    assert {flag for flag in FLAGS if getattr(policy, flag)} == set(allowed.split())
    assert (policy.why_kernel is not None) == policy.in_kernel


def test_the_reason_names_the_variable():
    assert policy_for(Traits(unseen=("digest",))).why_kernel == Reason(Why.UNSEEN, "digest")
