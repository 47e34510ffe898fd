"""The turns that the two halves take, and the steps of each turn. One half has the link, while the other computes.

| Turn | Link                                  | GEMMs and attention                            |
|------|---------------------------------------|------------------------------------------------|
| 0    | half 0: gather                        |                                                |
| 1    | half 1: gather                        | half 0: everything up to its next transfer     |
| 2    | half 0: scatter, then the next gather | half 1: everything up to its next transfer     |

A step is one of a turn's transfers, with the work that hides it. Nothing waits for a wgrad, so it is put off until a
step is short of work. Light nodes run when they are needed. The transfers of weights are left to XLA's scheduler.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from te_cgemm._src.ops.interleave.graph import Kind, Node, Value, needed_for

_LEAST_SHARE = 1 / 16  # A dot that is so much shorter than the longest, as a router's is, counts as light.
_LONGEST_DELAY = 2  # In turns. A wgrad that is put off keeps its operands in memory.


class _Dependencies:
    """The nodes that get a place in a step, in their original order, and how they depend on each other."""

    def __init__(self, outputs: Sequence[Value]) -> None:
        nodes = needed_for(outputs)
        products = [node.work.seconds for node in nodes if node.work.kind is Kind.COMPUTE]
        shortest = _LEAST_SHARE * max(filter(math.isfinite, products), default=0)

        def is_paced(node: Node) -> bool:
            if node.work.kind is Kind.COMPUTE:
                return bool(node.halves) and node.work.seconds >= shortest
            return node.is_transfer and node.half is not None

        self.paced = list(filter(is_paced, nodes))
        self.children: dict[Node, list[Node]] = {node: [] for node in self.paced}
        self.parents: dict[Node, set[Node]] = {}
        for node in nodes:
            self.parents[node] = self.nearest(node.operands)
        for node in self.paced:
            for parent in self.parents[node]:
                self.children[parent].append(node)

    def nearest(self, values: Iterable[Value]) -> set[Node]:
        """Return the paced nodes from which only light ones lead to `values`."""
        makers = (value.stored.node for value in values)
        return set().union(*({maker} if maker in self.children else self.parents[maker] for maker in makers if maker))


def steps_for(outputs: Sequence[Value], awaited: Sequence[Value]) -> list[list[Node]]:
    """Return the transfers and the products of each step. `awaited` are the outputs that have the batch."""
    graph = _Dependencies(outputs)
    if not any(node.is_transfer for node in graph.paced):
        return []
    spare = _spare_nodes(graph, awaited)
    turn_of = {node: turn + (node in spare) for node, turn in _turns(graph).items()}
    steps: list[list[Node]] = []
    put_off: list[Node] = []
    for turn in range(max(turn_of.values()) + 1):
        nodes = [node for node in graph.paced if turn_of[node] == turn]
        put_off += [node for node in nodes if node in spare and not node.is_transfer]
        products = [node for node in nodes if node not in spare and not node.is_transfer]
        transfers = _in_groups([node for node in nodes if node.is_transfer], graph, spare)
        for step in _paired(transfers, products):
            while _shortfall(step) and (ready := [node for node in put_off if graph.parents[node].isdisjoint(put_off)]):
                step.append(_best_fit(ready, _shortfall(step)))
                put_off.remove(step[-1])
            steps.append(step)
        overdue = [node for node in put_off if turn_of[node] + _LONGEST_DELAY <= turn]
        steps[-1] += overdue
        put_off = [node for node in put_off if node not in overdue]
    steps[-1] += put_off
    return [step for step in steps if step]


def _turns(graph: _Dependencies) -> dict[Node, int]:
    def gap(parent: Node, child: Node) -> int:
        return int(parent.is_transfer != child.is_transfer)

    def is_out_of_turn(node: Node, turn: int) -> bool:
        return node.half is not None and (turn + node.half + gap(graph.paced[0], node)) % 2 == 1

    turns: dict[Node, int] = {}
    for node in graph.paced:
        earliest = max((turns[parent] + gap(parent, node) for parent in graph.parents[node]), default=0)
        turns[node] = earliest + is_out_of_turn(node, earliest)
    # What is ready early, such as a saved input that is gathered again, waits until it is needed, to save memory.
    for node in reversed(graph.paced):
        if graph.children[node]:
            latest = min(turns[child] - gap(node, child) for child in graph.children[node])
            turns[node] = latest - is_out_of_turn(node, latest)
    return turns


def _spare_nodes(graph: _Dependencies, awaited: Sequence[Value]) -> set[Node]:
    """Return the nodes for which the batch does not wait: the wgrads, and the gathers that only they read."""
    urgent = graph.nearest(awaited)
    spare: set[Node] = set()
    for node in reversed(graph.paced):
        children = graph.children[node]
        feeds_only_spare_products = all(child in spare and not child.is_transfer for child in children)
        if node not in urgent and feeds_only_spare_products and (children or not node.is_transfer):
            spare.add(node)
    return spare


def _in_groups(transfers: Sequence[Node], graph: _Dependencies, spare: set[Node]) -> list[list[Node]]:
    """Keep together the transfers that could run at once, because XLA merges those of layers that share an input."""
    depths: dict[Node, int] = {}
    groups = defaultdict(list)
    for node in transfers:
        depths[node] = 1 + max((depths.get(parent, 0) for parent in graph.parents[node]), default=0)
        groups[node in spare, depths[node]].append(node)
    return [groups[key] for key in sorted(groups)]


def _paired(transfers: Sequence[list[Node]], products: list[Node]) -> list[list[Node]]:
    """Return a step for each group of transfers. The products keep their order, and are cut so that they hide most."""
    groups = transfers or [[]]
    best: dict[int, list[list[Node]]] = {0: []}  # The steps so far, by the number of products that they have taken.
    for group in groups:
        best = {
            end: min(
                ([*steps, group + products[start:end]] for start, steps in best.items() if start <= end), key=_loss
            )
            for end in range(len(products) + 1)
        }
    return best[len(products)]


def _shortfall(step: Sequence[Node]) -> float:
    return max(0, sum(node.work.seconds * (1 if node.is_transfer else -1) for node in step))


def _loss(steps: Sequence[Sequence[Node]]) -> float:
    return sum(map(_shortfall, steps))


def _best_fit(nodes: Sequence[Node], seconds: float) -> Node:
    """Return the shortest node that takes at least `seconds`, or else the longest."""
    return min(nodes, key=lambda node: (node.work.seconds < seconds, abs(node.work.seconds - seconds)))
