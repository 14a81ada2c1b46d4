"""DDP, FSDP2 and DeepSpeed behind one interface. Each averages gradients over all ranks, and knows nothing of SP."""

from seqpar.integrations.deepspeed_start import require_deepspeed
from seqpar.mesh import Mesh
from seqpar.train.config import Config
from seqpar.train.engines.base import Engine
from seqpar.train.engines.native import Ddp, Fsdp
from seqpar.train.optimizers import check_optimizer

__all__ = ["Engine", "choose_engine"]


def choose_engine(config: Config, mesh: Mesh) -> Engine:
    """Checks the settings, and touches no weights."""
    check_optimizer(config)
    if config.parallel.engine != "deepspeed":
        return (Ddp if config.parallel.engine == "ddp" else Fsdp)(config, mesh)
    require_deepspeed("parallel.engine=deepspeed")
    from seqpar.train.engines.zero import Zero

    return Zero(config, mesh)
