"""A backward pass over the user's live graph that leaves no trace in it.

``torch.autograd.grad`` would run every hook on the way: the user's, ``retain_grad`` and our own.
Calling the graph's nodes directly runs none, frees no saved tensor and sets no ``.grad``.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import free_without_recursion
from lightning_glorot._utils.tensors import plain_arithmetic

# These mix examples or positions on purpose, through a mean and a variance.
_SHARED_STATISTICS = re.compile("(Batch|Group)Norm")


class UnsafeGraphError(RuntimeError):
    """The graph has a node that runs Python code, which may have side effects."""


def dependence(
    output: GradientEdge, direction: Tensor, inputs: Sequence[GradientEdge]
) -> list[tuple[int, Tensor]]:
    """The gradient of ``output · direction`` for each input that it reaches, with its index.

    Batch norms and group norms count as the identity.
    """
    with plain_arithmetic(direction.device):
        return list(_gradients(output, direction, inputs))


def _gradients(
    output: GradientEdge, direction: Tensor, inputs: Sequence[GradientEdge]
) -> Iterator[tuple[int, Tensor]]:
    graph = _between(output.node, {edge.node for edge in inputs})
    arrived: dict[Node, dict[int, Tensor]] = defaultdict(dict)
    arrived[output.node][output.output_nr] = direction
    for node in _in_autograds_order(graph):
        parents, gradients = graph[node], arrived.pop(node, {})
        for index, edge in enumerate(inputs):
            if edge.node is node and edge.output_nr in gradients:
                yield index, gradients[edge.output_nr]
        if not (gradients and parents):
            continue
        for (parent, slot), gradient in zip(
            node.next_functions, _call(node, gradients), strict=False
        ):
            if parent in parents and gradient is not None:
                shape, dtype = torch_internals.node_inputs(parent)[slot]
                if gradient.dtype != dtype or list(gradient.shape) != shape:
                    gradient = gradient.sum_to_size(shape).to(dtype)
                earlier = arrived[parent].get(slot)
                arrived[parent][slot] = gradient if earlier is None else earlier + gradient


def _call(node: Node, gradients: dict[int, Tensor]) -> Sequence[Tensor | None]:
    if _SHARED_STATISTICS.search(node.name()):
        return [gradients.get(0)]
    arguments = [gradients.get(slot) for slot in range(len(torch_internals.node_inputs(node)))]
    results = node(*arguments)  # type: ignore[operator]
    return results if isinstance(results, tuple) else [results]


def _between(start: Node, ends: set[Node]) -> dict[Node, set[Node]]:
    """The nodes on a path from the start to an end, each with its parents on such a path."""
    found: dict[Node, set[Node]] = {}
    seen, waiting = set(), [(start, False)]
    while waiting:
        node, has_visited_parents = waiting.pop()
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        if has_visited_parents:
            on_path = {parent for parent in parents if parent in found}
            if on_path and isinstance(node, BackwardCFunction):
                raise UnsafeGraphError(node.name())
            if on_path or node in ends:
                found[node] = on_path
        elif node not in seen:
            seen.add(node)
            free_without_recursion(node)
            waiting += [(node, True), *((parent, False) for parent in parents)]
    return found


def _in_autograds_order(graph: dict[Node, set[Node]]) -> Iterator[Node]:
    """The newest first. In another order, many small gradients wait and fragment the heap."""
    children = Counter(chain.from_iterable(graph.values()))
    ready = [(0, 0, node) for node in graph if not children[node]]
    while ready:
        yield (node := heapq.heappop(ready)[-1])
        for parent in graph[node]:
            children[parent] -= 1
            if not children[parent]:
                heapq.heappush(ready, (-torch_internals.node_number(parent), id(parent), parent))
