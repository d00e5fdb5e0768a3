"""Walking the autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

SHALLOW_GRAPH = 1000  # So many nodes can be freed by recursion, even on a thread's small stack.


def free_without_recursion(node: Any) -> None:
    """Call this on the nodes of a deep graph that we look at, or freeing it overflows the stack.

    Once Python has seen a node, torch 2.13 frees its parents by recursion. This keeps them alive a
    little longer in a tuple, and Python frees nested tuples in a loop.
    """
    if node is not None:
        node.metadata["lightning_glorot.parents"] = node.next_functions


def graph_nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """The nodes that a backward pass from these outputs runs."""
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if len(seen) > SHALLOW_GRAPH:
                free_without_recursion(node)
            yield node


def graph_leaves(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """The leaf tensors that a backward pass from these outputs reaches."""
    return (node.variable for node in graph_nodes(outputs) if hasattr(node, "variable"))
