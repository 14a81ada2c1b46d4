"""The autograd nodes that led to some tensors."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import Node


def nodes_behind(outputs: Iterable[object], within: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Each node once. The walk leaves out, and does not pass, those that are not `within`."""
    seen, waiting = set(), [x.grad_fn for x in outputs if isinstance(x, Tensor)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and within(node):
            seen.add(node)
            waiting += [behind for behind, _ in node.next_functions]
            yield node
