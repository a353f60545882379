"""Find the Ray cluster to use, and refuse what cannot run on one. No cluster is ever started."""

from __future__ import annotations

import os

from memguard.errors import MemGuardError
from memguard.records.profile import USES_CUDA, Traits
from memguard.records.schedule import Node

LOCALLY = 'Leave out engine="ray" to run it on this machine.'


def connect() -> tuple[Node, ...]:
    try:
        import ray
    except ImportError:
        raise MemGuardError(
            'engine="ray" needs Ray, in the version that your cluster runs: pip install ray'
        ) from None
    if not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS", "")
        if address in ("", "local"):  # ray.init would start a cluster for either
            raise MemGuardError(
                'engine="ray" needs a running cluster, and memguard never starts one. Call ray.init(address=...) '
                "first, or set RAY_ADDRESS. For this machine alone, the default engine is quicker."
            )
        try:
            ray.init(address=address)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise MemGuardError(
                f"RAY_ADDRESS is {address!r}, but Ray could not connect to it: {error}"
            ) from error
    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [
        Node(int(offer.get("CPU", 0)), int(offer.get("memory", 0)), int(offer.get("GPU", 0)))
        for offer in offers
    ]
    if not (usable := tuple(node for node in nodes if node.cpus and node.memory)):
        raise MemGuardError(
            "No node of the Ray cluster offers a CPU. Start a worker node, so that there is one to plan for."
        )
    return usable


def check_traits(traits: Traits) -> None:
    if traits.state:
        raise MemGuardError(
            f"The function keeps state in {', '.join(traits.state)}. Each Ray worker would change its own copy, so the "
            f"result would not be Dataset.map's. {LOCALLY}"
        )
    if traits.in_kernel not in (None, USES_CUDA):
        raise MemGuardError(f"The function {traits.in_kernel}, so it cannot be sent to Ray. {LOCALLY}")
