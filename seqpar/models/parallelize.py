"""`seqpar.parallelize`, apart from its workings so that importing it does not import transformers."""

from typing import TypeVar

from torch import nn

from seqpar.kernels import Kernel
from seqpar.kernels.choice import named
from seqpar.memory.settings import Settings, settings_for
from seqpar.mesh import MeshLike, resolve
from seqpar.parallel.options import Options, check_route

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M,
    save_memory: bool | Settings = False,
    *,
    kernel: str | Kernel = "auto",
    route: str = "auto",
    mesh: MeshLike | None = None,
) -> M:
    """Make a Hugging Face model split each batch's tokens over the SP group. Returns the same model, changed in place.

    Every rank of a group passes the same whole batch. With `labels`, the result has the unsharded loss and no logits;
    without, outputs come back whole. The forward takes two more keywords: `return_shards=True` for this rank's tokens
    of the logits and hidden states, and `return_log_probs=True` for the log-probability of each label.

    `save_memory=True` runs the layers in tiles and recomputes them; `seqpar.memory.Settings` chooses each part.
    The model is first compared with itself on a few tokens, and refused unless it can be split exactly.
    """
    from seqpar.models.transformers.model import install

    memory, kernel = settings_for(save_memory), kernel if kernel == "auto" else named(kernel)
    how = Options(kernel=kernel, route=check_route(route), lean=bool(memory.tile_layers))
    install(model, resolve(mesh), how, memory)
    return model
