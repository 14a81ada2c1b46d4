"""Random streams that differ, or agree, between ranks whatever seeds the ranks were given."""

import hashlib
import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy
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


def host_states() -> tuple[Any, Any]:
    """Those of Python's and numpy's generators."""
    name, keys, *rest = cast(tuple, numpy.random.get_state())
    return random.getstate(), (name, keys.tolist(), *rest)


def restore_host_states(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    numpy.random.set_state(states[1])


def stream_checksums(device: torch.device) -> list[int]:
    """Of torch's generators, and of Python's and numpy's, which models use to drop layers."""
    states = [torch.get_rng_state()]
    states += [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
    _, keys, place, *_ = cast(tuple, numpy.random.get_state())
    return [zlib.crc32(b"".join(x.numpy().data for x in states)), zlib.crc32(keys, hash((random.getstate()[1], place)))]


@contextmanager
def shared_streams(device: torch.device, checksums: Sequence[Sequence[int]]) -> Iterator[None]:
    """Make ranks with these `stream_checksums` draw alike. Ranks that do already keep the numbers of one device."""
    of_torch, of_host = zip(*(row[:2] for row in checksums), strict=True)
    with ExitStack() as stack:
        # Each draw below makes the next block's numbers differ from this one's.
        if len(set(of_torch)) > 1:
            draw_seed()
            stack.enter_context(seeded(device, of_torch[0]))
        if len(set(of_host)) > 1:
            random.random()
            stack.callback(restore_host_states, host_states())
            random.seed(of_host[0])
            numpy.random.seed(of_host[0])
        yield
