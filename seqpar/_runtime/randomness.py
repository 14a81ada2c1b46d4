"""Random streams that differ, or agree, between ranks whatever seeds the ranks were given."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def draw_seed() -> int:
    """A seed from the host's default generator, which activation checkpointing rewinds before it recomputes."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Run a block on the random stream that `keys` name, and leave the caller's generators as they were."""
    # The host generator reads only the low 32 bits of a seed, so the keys are hashed rather than added.
    seed = int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())
    host = torch.default_generator
    module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    host_state, device_state = host.get_state(), module and module.get_rng_state(device)
    try:
        host.manual_seed(seed)
        if module:
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        host.set_state(host_state)
        if module:
            module.set_rng_state(device_state, device)
