"""The output layer's part in the loss, in tiles: the model's forward then never sees whole logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._compat.torch import no_torch_function, pytree
from seqpar.errors import SeqparError
from seqpar.memory.tiles import restore_forward, token_losses

_LOGITS = object()


@dataclass(frozen=True)
class Finish:
    """What a model does to its output layer's result, such as scaling and softcap: calls with no other tensor."""

    steps: tuple[tuple[Callable[..., Any], tuple, dict], ...] = ()

    def __call__(self, logits: Tensor) -> Tensor:
        for function, *arguments in self.steps:
            args, kwargs = pytree.tree_map(lambda x, logits=logits: logits if x is _LOGITS else x, arguments)  # type: ignore[misc]
            logits = function(*args, **kwargs)
        return logits

    def __deepcopy__(self, memo: dict) -> "Finish":
        return self


class _Followed(Tensor):
    """Stands for logits, and notes what is done to it. `finish` is None once another tensor has had a part."""

    finish: Finish | None = Finish()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with no_torch_function():
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor):
                return result
            tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            before = tensors[0].finish if all(x is tensors[0] for x in tensors) else None  # type: ignore[attr-defined]
            step = func, *pytree.tree_map_only(Tensor, lambda _: _LOGITS, (args, kwargs))
            followed = result if isinstance(result, cls) else result.as_subclass(cls)
        followed.finish = before and Finish((*before.steps, step))
        return followed


def finish_of(logits: Tensor) -> Finish | None:
    """What led from the output layer to these logits, inside `diverted`."""
    return logits.finish if isinstance(logits, _Followed) else None


@contextmanager
def diverted(layer: nn.Module, forward: Callable[..., Tensor], width: int) -> Iterator[list[Tensor]]:
    """Run `forward(own forward, hidden)` in the layer's place and collect its results; the model gets a stand-in."""
    results, own, original = [], vars(layer).get("forward"), layer.forward

    def swap(module: nn.Module, args: Any, result: Tensor) -> Tensor:
        results.append(result)
        return torch.full((len(result), 1, width), 0.0, device=result.device).as_subclass(_Followed)

    layer.forward = lambda hidden: forward(original, hidden)
    try:
        # The last hook, so that those of FSDP2 and ZeRO-3 have prepared the result's backward pass.
        with layer.register_forward_hook(swap):
            yield results
    finally:
        restore_forward(layer, own)


def with_tiled_losses(
    run: Callable[[], Any],
    layer: nn.Module,
    finish: Finish,
    width: int,
    targets: Callable[[], Tensor],
    tile: bool | int,
) -> tuple[Any, Tensor]:
    """The output of `run`, whose logits mean nothing, and the loss of each of this rank's `targets`."""

    def losses(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return token_losses(layer, forward, targets().to(hidden.device), finish, tile, hidden)

    with diverted(layer, losses, width) as results:
        output = run()
    if len(results) != 1 or finish_of(output.logits) != finish:
        raise SeqparError(
            "The model now does something else to its logits than it did before. Call seqpar.parallelize again after "
            "changing a setting such as their scale or softcap."
        )
    return output, results[0]
