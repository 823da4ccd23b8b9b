"""Whether a graph may have a twin, and where the twin's events go."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SAFE_KINDS = ("kernel", "memcpy", "memset", "empty", "event_record")
_RISKY_KERNELS = {
    # Running these in another order than their peers on other ranks could hang.
    "collective": re.compile(
        r"nccl|nvshmem|all_?(reduce|gather|to_?all)|reduce_?scatter|cross_device|multimem|deep_ep"
        r"|lamport|mscclpp|mega_moe",
        re.I,
    ),
    "random": re.compile(r"philox|curand|distribution_|fused_dropout|_rand(n|int)?_|_seed", re.I),
}


class Node(NamedTuple):
    kind: str
    kernel: str | None = None


class Edge(NamedTuple):
    """A dependency between two nodes, by their positions in creation order."""

    source: int
    target: int


class EventPlace(NamedTuple):
    """Where one of a twin's events goes, by the positions of the nodes on each side of it."""

    after: list[int]
    before: list[int]


def refusal(nodes: Sequence[Node], edges: Sequence[Edge]) -> str | None:
    """Says why a twin is not known to be safe; None if it is.

    A node that waits for an outside event is refused too: the wait would count as a brick's time,
    and would differ between the twin and the replay that corrects it.
    """
    if not nodes:
        return "empty"
    if unsafe := next((node.kind for node in nodes if node.kind not in _SAFE_KINDS), None):
        return f"{unsafe}_node"
    names = {node.kernel or "" for node in nodes if node.kind == "kernel"}
    if "" in names:
        return "unnamed_kernel"
    for reason, pattern in _RISKY_KERNELS.items():
        if any(map(pattern.search, names)):
            return reason
    return "out_of_order" if any(edge.source >= edge.target for edge in edges) else None


def event_places(sizes: Sequence[int], edges: Sequence[Edge]) -> list[EventPlace]:
    """Runs groups of neighbouring nodes, of these sizes, one after another with events between.

    The graph's own edges all stay, so no order is lost, whatever their types.
    """
    group_of = [group for group, size in enumerate(sizes) for _ in range(size)]
    inner = [edge for edge in edges if group_of[edge.source] == group_of[edge.target]]
    sources, targets = {edge.source for edge in inner}, {edge.target for edge in inner}
    places = [EventPlace([], []) for _ in range(len(sizes) + 1)]
    for node, group in enumerate(group_of):
        if node not in targets:
            places[group].before.append(node)
        if node not in sources:
            places[group + 1].after.append(node)
    return places
