"""From a call's arguments to its route and kernel, and from those to the code that runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar._runtime.keeping import kept_kernel
from seqpar.errors import SeqparError
from seqpar.kernels import Mask, Request
from seqpar.kernels.excerpts import attend_to_tree
from seqpar.mesh import Mesh
from seqpar.parallel.choice import Choice, choose_together
from seqpar.parallel.fetch_routes import Divided
from seqpar.parallel.options import Options
from seqpar.parallel.overlap import head_chunks
from seqpar.parallel.ring import Ring
from seqpar.partition import routes
from seqpar.partition.division import Holdings
from seqpar.partition.routes import Route, RouteName, Widths, own_route

KernelCall = Callable[[Tensor, Tensor, Tensor, Request], Tensor]


@dataclass(frozen=True)
class Routes:
    """What `explain_route` found. Print it, or read `chosen` and each of `routes`."""

    chosen: str
    routes: dict[RouteName, Route]
    notes: dict[str, str]  # why a route was not considered

    def __str__(self) -> str:
        lines = [self.chosen, f"  {'route':<9}{'bytes sent':>16}{'by one rank':>16}{'balance':>9}{'bytes kept':>16}"]
        for name, route in self.routes.items():
            figures = f"{sum(route.sent):>16,}{max(route.sent):>16,}{route.balance:>9.2f}{max(route.kept):>16,}"
            lines.append(f"  {name:<9}{figures}  {self.notes.get(name, '')}".rstrip())
        return "\n".join(lines)


class Decision(NamedTuple):
    routes: Routes
    choice: Choice
    request: Request
    chunks: int  # of heads


class Path(NamedTuple):
    """A route, ready to run. `attend` gets the tokens of this rank's member of `mesh`, in `chunks` chunks of heads."""

    mesh: Mesh
    chunks: int
    attend: KernelCall


def decide(
    qkv: Sequence[Tensor],
    request: Request,
    options: Options,
    held: Callable[[], Holdings],
    mesh: Mesh,
    group: ProcessGroup | None,
) -> Decision:
    """The route and the kernel. All ranks of `group` call this; with none, this rank asks alone."""
    (q, k, v), mask, own = qkv, request.mask, own_route(mesh.ring_size)
    widths = Widths(q.shape[1], k.shape[1], (q.shape[3] + v.shape[3]) * q.element_size())
    chunks = head_chunks(mesh, q, mask, lean=options.lean)
    overlap = chunks > 1

    def pick(found: dict[RouteName, Route], slowdown: float = 1.0) -> Routes:
        dense = not mask.windowed and mask.q_docs is None
        best, barred = routes.choose(found, widths, mesh.ring_size, lean=options.lean, dense=dense, slowdown=slowdown)
        return Routes(best.name if mesh.sp_size > 1 else own, found, barred)

    def compare() -> Routes:
        return pick(routes.routes(mask.visibility(len(q)), held(), widths, mesh.ring_size, overlap=overlap))

    def on(route: str, note: str | None = None) -> Decision:
        asked = replace(request, ring=request.ring or (route != "ulysses" and mesh.sp_size > 1))
        notes = found.notes if note is None else found.notes | {found.chosen: note}
        choice = choose_together(options.kernel, q, k, v, asked, group, options.preferred)
        return Decision(Routes(route, found.routes, notes), choice, asked, chunks)

    key = "routes", len(q), widths, mesh.ring_size, overlap, options.lean
    found = mask.memo(key, compare)
    if options.route != "auto":
        return on(options.route)
    if found.chosen == own or own == "ring":
        return on(found.chosen)
    # The other routes need a kernel that gives a log-sum-exp, and no saving is worth the slow kernel.
    try:
        cheapest = on(found.chosen)
    except SeqparError:
        return on(own, "the kernel cannot work on a part of the keys")
    kernel, speed = cheapest.choice.kernel, cheapest.choice.speed
    if kernel.name == "tiled":
        whole = on(own, "only the slow kernel could serve it")
        return cheapest if whole.choice.kernel.name == "tiled" else whole
    if speed is None or (slowdown := (on(own).choice.speed or speed) / speed) <= 1:
        return cheapest
    repriced = mask.memo((*key, slowdown), lambda: pick(found.routes, slowdown))
    if repriced.chosen == found.chosen:
        return cheapest
    return on(repriced.chosen, f"its kernel, {kernel.name!r}, takes {slowdown:.2f} times as long as that of {own}")


def path_for(decision: Decision, q: Tensor, held: Callable[[], Holdings], mesh: Mesh, in_order: bool) -> Path:
    """`in_order` says that the mesh's own exchange leaves the tokens of each of its members in order."""
    name, kernel, mask = decision.routes.chosen, decision.choice.kernel, decision.request.mask
    chunks, is_own = decision.chunks, in_order and name == own_route(mesh.ring_size)
    if mesh.sp_size == 1 or (is_own and name == "ulysses"):
        attend = partial(attend_to_tree, kernel) if mask.trees else partial(kept_kernel, kernel.attend)
        return Path(mesh, chunks, attend)
    route = decision.routes.routes[name]  # type: ignore[index]

    def build() -> tuple[Mesh, Any]:
        inner = mesh if is_own else replace(mesh, ring_size=mesh.sp_size, ulysses_group=None)
        if route.division is None:
            return inner, Ring(mask, len(q), held().by_member(inner.ulysses_size), inner, q.device)
        return inner, Divided(mask, len(q), held(), route.division, mesh.sp_group, q.device, chunks)

    # The route is in this mask's memo too, so its id is its own for as long as the mask lives.
    inner, runner = mask.memo(("path", id(route), q.device, chunks, mesh.ulysses_group), build)
    return Path(inner, chunks, partial(runner.attend, kernel))


def kind_of(mask: Mask) -> str:
    """A few words for a log."""
    words = ["causal" if mask.causal else "bidirectional", *[f"window {mask.window}"] * mask.windowed]
    return ", ".join(words if mask.self_attention else [*words, "cross"])
