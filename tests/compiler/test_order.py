"""Inductor schedules each rank's graph for that rank's sizes, and must leave the calls that send in their order."""

import torch

from seqpar._runtime.opaque import body, opaque

CALLS = []


@body("resized")
def _resized(x, size, number):
    CALLS.append(number)
    y = x.mean().expand(size)
    y.register_hook(lambda _: CALLS.append(-number))
    return y


def resized(x, size, number):
    return opaque("resized", [[size]], x, x=x, size=size, number=number)[0]


def two_chains(a, b):
    """The peak of memory is halved, in both passes, by ending one chain before starting the other."""
    a, b = resized(a, 10**5, 1), resized(b, 10**5, 2)
    return resized(a, 1, 3), resized(b, 1, 4)


def test_inductor_keeps_the_order_of_calls_where_another_would_save_memory():
    CALLS.clear()
    results = torch.compile(two_chains, fullgraph=True)(*(torch.ones(1, requires_grad=True) for _ in range(2)))
    torch.autograd.backward(results)
    assert CALLS == [1, 2, 3, 4, -4, -3, -2, -1]
