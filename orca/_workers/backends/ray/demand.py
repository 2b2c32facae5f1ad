"""Computes the resources that a group needs from a Ray cluster."""

from dataclasses import dataclass
from typing import Any

from orca._model.settings import Settings
from orca._workers.backends.base import GroupSize

Node = dict[str, float]


def suited(nodes: list[dict[str, Any]], gpu: bool) -> list[Node]:
    """Return the resources of the nodes that can run workers: those with GPUs, if wanted."""
    return [node["Resources"] for node in nodes if node["Resources"].get("GPU") or not gpu]


@dataclass(frozen=True)
class Demand:
    """A group's request for resources: what one worker needs, and the workers in each bundle.

    With ``spread``, each bundle must be on a different node.
    """

    need: dict[str, float]
    bundles: list[int]
    spread: bool

    @classmethod
    def of(cls, settings: Settings, group_size: GroupSize, nodes: int) -> "Demand":
        """Divide a group into bundles for a cluster of ``nodes`` nodes."""
        need = {"CPU": settings.cpus_per_worker} | ({"GPU": 1} if group_size.gpu else {})
        if not settings.cpus_per_worker:  # Ray refuses a bundle of nothing.
            return cls({"memory": 1}, [1] * group_size.workers, nodes >= group_size.workers)
        per_node = settings.workers_per_node
        total = group_size.workers
        bundles = [min(per_node, total - start) for start in range(0, total, per_node)]
        if settings.num_workers and (per_node == 1 or len(bundles) > nodes):
            return cls(need, [1] * total, False)
        return cls(need, bundles, True)

    def room(self, node: Node) -> int:
        """Return how many workers fit into the given resources."""
        return int(min(node.get(key, 0) // amount for key, amount in self.need.items()))

    def lacking(self, nodes: list[Node]) -> tuple[str, str] | None:
        """Return the resource that these nodes lack and a message about it, or None."""
        total = sum(self.bundles)
        for key, amount in reversed(self.need.items()):
            room = sorted((int(each.get(key, 0) // amount) for each in nodes), reverse=True)
            fits = len(self.bundles) <= len(room) and all(map(int.__le__, self.bundles, room))
            if sum(room) < total or (self.spread and not fits):
                have = sum(each.get(key, 0) for each in nodes)
                detail = f", and they need {len(self.bundles)} with room for {self.bundles[0]}"
                return key, (
                    f"{total} workers need {total * amount:g} {key}s, but the Ray cluster has "
                    f"{have:g} on {len(nodes)} node(s){detail * (sum(room) >= total)}."
                )
        return None
