"""Keeping groups whose batches have other media, or none, in step with each other's engine.

An engine that shards weights or gradients makes a collective over all groups for each module that runs. So before each
call of a tower the groups meet on the host, and those that have no such call make it on zeros. DistributedDataParallel
needs only a gradient for every weight.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqpar._compat.deepspeed import is_partitioned, is_reduced_by_zero
from seqpar._compat.torch import ddp_awaits_every_weight, fsdp_ranks
from seqpar._runtime.agreement import Summary, agree, share
from seqpar.mesh import Mesh
from seqpar.models.arguments import tensors_in, with_tensors
from seqpar.models.shapes import Spec
from seqpar.models.tensor.split import made_whole, shard_of
from seqpar.models.transformers.anatomy import Anatomy

Run = Callable[[str, tuple, dict], Any]


class _Zeros(NamedTuple):
    """It stands for a tensor whose values do not matter."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _Reached(torch.autograd.Function):
    """A zero, through which backward brings a gradient of zeros to each tensor."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.specs = list(map(Spec.of, tensors))
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(torch.zeros(each.shape, dtype=each.dtype, device=each.device) for each in ctx.specs)


class Abreast:
    """For one pass, until the text's first layer. `run` calls a part of the model."""

    def __init__(self, anatomy: Anatomy, mesh: Mesh, run: Run) -> None:
        self.anatomy, self.mesh, self.run = anatomy, mesh, run
        self.order = [*anatomy.towers, *(name for name in anatomy.parts if name not in anatomy.towers)]
        self.meets = dist.get_world_size() > mesh.sp_size and self._engine_spans_groups()
        self._called: set[str] = set()
        self._zeros: list[Tensor] = []
        self._differ = False

    def call(self, name: str, args: tuple, kwargs: dict) -> Any:
        if self.meets and not self._called:  # made first, so that backward comes to these last in every group
            self._reach(self._own_weights())
        self._called.add(name)
        if not self.meets:
            return self.run(name, args, kwargs)
        self._wait_for(self.order.index(name), (args, kwargs))
        self._reach(tensors_in(result := self.run(name, args, kwargs)))
        return result

    def catch_up(self) -> None:
        """Make the calls that other groups have left."""
        if self.meets:
            self._wait_for(len(self.order), None)
            self.meets = False

    def tied(self, hidden: Tensor) -> Tensor:
        """Return the first layer's input, such that backward reaches all that the engine waits for."""
        self.catch_up()
        if ddp_awaits_every_weight() and (idle := self.anatomy.towers.keys() - self._called):
            self._reach([*self._weights(idle), *self._own_weights()])
        elif not self._differ:
            return hidden
        return hidden + torch.stack([x.to(hidden.dtype) for x in self._zeros]).sum() if self._zeros else hidden

    def _engine_spans_groups(self) -> bool:
        anatomy, own = self.anatomy, set(dist.get_process_group_ranks(self.mesh.sp_group))
        modules = [anatomy.model, *anatomy.spine(), anatomy.stack[0], *anatomy.towers.values()]
        if any(is_partitioned(module) or fsdp_ranks(module) - own for module in modules):
            return True
        return torch.is_grad_enabled() and any(map(is_reduced_by_zero, self._weights(anatomy.towers)))

    def _wait_for(self, number: int, given: Any) -> None:
        """Return once no group wants an earlier part than this one."""
        assert dist.group.WORLD is not None
        while True:
            rows = agree(dist.group.WORLD, "the calls of a model's towers", lambda: Summary(counts=[number]))
            wanted = [each for (each,) in rows]
            if (first := min(wanted)) == max(wanted):
                return
            self._differ, lender = True, wanted.index(first)
            # All ranks of a group gather what is split, and one of them sends it.
            lent = (_hollow(given), torch.is_grad_enabled()) if first == number else None
            hollow, learns = share(dist.group.WORLD, lent if dist.get_rank() == lender else None)[lender]
            if first == number:
                return
            with torch.set_grad_enabled(learns):
                args, kwargs = with_tensors(hollow[0], map(self._filled, hollow[1]))
                self._reach(tensors_in(self.run(self.order[first], args, kwargs)))

    def _filled(self, x: Tensor | _Zeros) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(self.mesh.device)
        return (
            torch.zeros((), dtype=x.dtype, device=self.mesh.device, requires_grad=x.requires_grad)
            .expand(x.shape)
            .clone()
        )

    def _reach(self, tensors: Iterable[Tensor]) -> None:
        if torch.is_grad_enabled() and (learning := [x for x in map(shard_of, tensors) if x.requires_grad]):
            self._zeros.append(_Reached.apply(*learning))

    def _weights(self, names: Iterable[str]) -> list[Tensor]:
        return [p for name in sorted(names) for p in self.anatomy.parts[name].parameters() if p.requires_grad]

    def _own_weights(self) -> list[Tensor]:
        """Return those of the modules around the trunk, such as the embedding that ends an image's row."""
        around: Sequence[nn.Module] = [self.anatomy.model, *self.anatomy.spine()]
        return [p for module in around[: around.index(self.anatomy.trunk)] for p in module.parameters(recurse=False)]


def _hollow(given: Any) -> tuple[Any, list[Tensor | _Zeros]]:
    """Return a call's arguments in a form that can be sent: sizes and masks as they are, and no pixels."""
    found = [
        _Zeros(tuple(x.shape), x.dtype, x.requires_grad)
        if x.is_floating_point() and x.ndim > 1
        else made_whole(x).detach().cpu()
        for x in tensors_in(given)
    ]
    return with_tensors(given, [torch.empty(0, device="cpu")] * len(found)), found
