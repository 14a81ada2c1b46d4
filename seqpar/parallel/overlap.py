"""How many chunks of heads the exchange is cut into, so that it hides behind attention."""

from torch import Tensor

from seqpar.kernels import Mask
from seqpar.mesh import Mesh

MOST_CHUNKS = 8
# With fewer keys for each query, attention is too short to hide much, and chunks only add messages.
FEWEST_KEYS = 1024
# Queries times heads that keep a device busy: a GPU wants two blocks of 128 for each of some 130 multiprocessors.
CPU_ROWS, DEVICE_ROWS = 4096, 32768


def asked_chunks(mesh: Mesh) -> int:
    """Those that the mesh's setting names; "auto" names none."""
    return 1 if mesh.overlap == "auto" else MOST_CHUNKS if mesh.overlap is True else max(int(mesh.overlap), 1)


def head_chunks(mesh: Mesh, q: Tensor, mask: Mask) -> int:
    """For q as [B, N, S_local, H]. It reads only what all ranks have in common."""
    if mesh.overlap != "auto":
        return asked_chunks(mesh)
    # Beside a ring the exchange stays within a node, and each chunk would repeat the ring's calls.
    if mesh.ring_size > 1 or mesh.sp_size == 1 or mask.memo("keys", lambda: _mean_keys(mask)) < FEWEST_KEYS:
        return 1
    rows = len(q) * mask.q_len * (q.shape[1] // mesh.ulysses_size)
    return max(min(rows // (CPU_ROWS if q.device.type == "cpu" else DEVICE_ROWS), MOST_CHUNKS), 1)


def _mean_keys(mask: Mask) -> float:
    band = mask.band
    pairs = sum(
        len(segment.q) * min(len(segment.k) // (1 + mask.causal), band.farthest - band.nearest + 1)
        for segment in mask.segments
    )
    return pairs / max(sum(len(segment.q) for segment in mask.segments), 1)
