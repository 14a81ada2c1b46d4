"""The machines that a plan is for, and one way to use them."""

from dataclasses import dataclass

from seqpar.train.config import Config, Memory

# From fastest to leanest.
MEMORY = {
    "none": Memory(),
    "keep_attention": Memory(tile_layers=True, checkpoint="keep_attention"),
    "layers": Memory(tile_layers=True, checkpoint="layers"),
    "save": Memory(save=True),
    "save, offload": Memory(save=True, offload="host"),
}


@dataclass(frozen=True)
class Cluster:
    """Sizes are bytes and rates are per second, all for one device. The defaults are of an H100 in a DGX node."""

    devices: int
    memory: float
    per_node: int = 8
    host_memory: float = 240e9
    reserve: float = 0.1  # the share of `memory` left for the allocator, NCCL and kernels' workspaces
    flops: float = 400e12  # sustained, not peak
    node_link: float = 200e9
    network: float = 40e9
    host_link: float = 25e9
    cpu: bool = False

    @property
    def usable(self) -> float:
        return self.memory * (1 - self.reserve)


@dataclass(frozen=True)
class Arrangement:
    ulysses: int
    ring: int
    dp: int
    engine: str
    memory: str

    @property
    def sp(self) -> int:
        return self.ulysses * self.ring

    def applied_to(self, config: Config, seq_len: int) -> Config:
        plain = {"zero_stage": None, "deepspeed_config": None}
        parallel = config.parallel.model_copy(update={"sp": self.sp, "ring": self.ring, "engine": self.engine} | plain)
        # Each SP group needs rows of its own.
        batch = max(config.train.batch_size, self.dp * config.train.micro_batch_size)
        train = config.train.model_copy(update={"gradient_checkpointing": False, "batch_size": batch})
        data = config.data.model_copy(update={"seq_len": seq_len})
        return config.model_copy(
            update={"parallel": parallel, "train": train, "data": data, "memory": MEMORY[self.memory]}
        )
