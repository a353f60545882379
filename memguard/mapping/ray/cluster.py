"""Find the Ray cluster to use. No cluster is ever started."""

from __future__ import annotations

import os

from memguard.core.errors import MemGuardError
from memguard.core.machine.gpus import read_gpus
from memguard.mapping.plan.schedule import Node

_ASKING_SECONDS = 10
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
    offers = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    rooms = _gpu_rooms([name for name, offer in offers.items() if offer.get("GPU")])
    nodes = [
        Node(int(offer.get("CPU", 0)), int(offer.get("memory", 0)), int(offer.get("GPU", 0)), rooms.get(name))
        for name, offer in offers.items()
    ]
    if not (usable := tuple(node for node in nodes if node.cpus and node.memory)):
        raise MemGuardError(
            "No node of the Ray cluster offers a CPU. Start a worker node, so that there is one to plan for."
        )
    return usable


def _gpu_rooms(nodes: list[str]) -> dict[str, int | None]:
    """Ray counts a node's GPUs, but only NVML on that node knows their memory."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    def least_free() -> int | None:
        return min((gpu.free for gpu in read_gpus(hidden_too=True)), default=None)

    task = ray.remote(num_cpus=0)(least_free)
    asked = [task.options(scheduling_strategy=OnNode(node, soft=False)).remote() for node in nodes]
    try:
        return dict(zip(nodes, ray.get(asked, timeout=_ASKING_SECONDS)))
    except ray.exceptions.RayError:
        return {}
