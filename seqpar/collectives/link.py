"""The ring's link: some of a rank's tokens to one member, while others arrive from the opposite one."""

from collections.abc import Callable, Sequence

from torch import Tensor

from seqpar._torch import profiled
from seqpar.agreement import peers_alive
from seqpar.collectives.transport import post_rows
from seqpar.mesh import Mesh


def shift(xs: Sequence[Tensor], distance: int, tokens: int, mesh: Mesh, name: str) -> Callable[[], list[Tensor]]:
    """Start sending `xs` [B, S, N, H] `distance` members on. The result waits for `tokens` tokens of each from behind.

    Messages go straight to the member that needs them, so that none carries keys which it does not read.
    """
    ahead, behind = ((mesh.sp_rank + way * distance * mesh.ulysses_size) % mesh.sp_size for way in (1, -1))
    with profiled(f"seqpar::{name}[{abs(distance)}]"), peers_alive("a step of the ring"):
        ys = [x.new_empty(len(x), tokens, *x.shape[2:]) for x in xs]
        works = post_rows([ahead] * len(xs), xs, ys, mesh.sp_group, senders=[behind] * len(xs))

    def wait() -> list[Tensor]:
        with profiled(f"seqpar::{name}[{abs(distance)}].wait"), peers_alive("a step of the ring"):
            while works:
                works.pop().wait()
        return ys

    return wait
