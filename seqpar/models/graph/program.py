"""The steps in order, and the running of their result."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from seqpar._compat.torch import pytree
from seqpar._runtime.agreement import portable_text
from seqpar.layout import Layout
from seqpar.mesh import Mesh
from seqpar.models.graph import runtime
from seqpar.models.graph.capture import Captured
from seqpar.models.graph.checkpoints import Backend, compile_graph
from seqpar.models.graph.follow import follow, held, trace_needs
from seqpar.models.graph.masks import MaskReader, readable_masks
from seqpar.models.graph.nodes import is_random, module_of, source_of
from seqpar.models.graph.report import Rewrite, count_operations, list_gathers, plan_of, shape_text
from seqpar.models.graph.rewrite import Writer, place
from seqpar.models.plan import is_in

_REMEMBERED_LENGTHS = 16


class Program:
    """One rank's form of a captured graph, for every length at which that graph holds."""

    def __init__(
        self, captured: Captured, learned: Sequence[bool], mesh: Mesh, backend: Backend, gathered: Sequence[str] = ()
    ) -> None:
        """`learned` says which of the graph's inputs need a gradient. `gathered` are modules that run whole."""
        self.captured, self.mesh = captured, mesh
        graph = captured.module.graph
        nodes, inputs = list(graph.nodes), graph.find_nodes(op="placeholder")
        for node in nodes:
            node.meta["gathered"] = next((name for name in gathered if is_in(module_of(node), name)), None)
        sharded = follow(captured)
        masks = readable_masks(captured, sharded, {x for x, flag in zip(inputs, learned, strict=True) if flag})
        self._readers = {mask: MaskReader(captured, mask) for mask in dict.fromkeys(masks.values())}
        self._results = [(x, held(sharded, x) if isinstance(x, Node) else None) for x in nodes[-1].args[0]]
        effects = [(x, None) for x in nodes if x.op == "call_function" and not x.users and not is_random(x)]
        wanted = [pair for pair in self._results if isinstance(pair[0], Node)] + effects
        needs = trace_needs(nodes, sharded, wanted, given=masks)
        writer = Writer(captured, sharded, {node: list(self._readers).index(mask) for node, mask in masks.items()})
        self.module = writer.write(needs, self._results)

        others = [split.frame for _, split in self._results if split] + [x.frame for x in self._readers.values()]
        self._frames = list(dict.fromkeys(writer.frames + others))
        self._gathers = list_gathers(needs, sharded, nodes, captured.length)
        self._counts = count_operations(needs, sharded, captured.length)
        self.plan = plan_of(needs, sharded, captured)
        self._gathered_outputs: list[str] = []
        self._shares: dict[int, list[runtime.Share] | None] = {}
        self._run, self._checkpoints = compile_graph(self.module, backend)
        self.checksum = zlib.crc32(portable_text([str(node.target) for node in nodes]).encode())

    def holds_at(self, length: int) -> bool:
        return length in self._shares or self.captured.holds_at(length)

    def shares(self, length: int) -> list[runtime.Share] | None:
        """This rank's tokens of each frame, or None if some rank would have too few to work on."""
        if length not in self._shares:
            if len(self._shares) >= _REMEMBERED_LENGTHS:
                del self._shares[next(iter(self._shares))]
            sizes = [int(frame.length.subs(self.captured.length, length)) for frame in self._frames]
            layouts = {size: Layout(max(size, 1), mesh=self.mesh) for size in sizes}
            pairs = [(layouts[size], frame) for size, frame in zip(sizes, self._frames, strict=True)]
            enough = all(min(layout.shard_lens) >= frame.first + frame.last + 2 for layout, frame in pairs)
            with torch.inference_mode(False):
                self._shares[length] = [runtime.Share(x, f.first, f.last) for x, f in pairs] if enough else None
        return self._shares[length]

    def __call__(self, tensors: Sequence[Tensor], length: int, gather_outputs: bool) -> Any:
        shares = self.shares(length)
        assert shares is not None
        # The casts of autocast are in the graph already.
        with torch.autocast(self.mesh.device.type, enabled=False):
            masks = [
                reader.read(tensors, length, shares[self._frames.index(reader.frame)].layout)
                for reader in self._readers.values()
            ]
            leaves = list(self._run(list(tensors), length, shares, masks))
        self._gathered_outputs = []
        for index, (node, split) in enumerate(self._results):
            if split is not None and gather_outputs:
                leaves[index] = runtime.gather(leaves[index], shares[self._frames.index(split.frame)], place(split))
                self._gathered_outputs.append(shape_text(node, self.captured.length))
            elif split is not None:
                leaves[index] = None
        return pytree.tree_unflatten(leaves, self.captured.output_spec)

    def report(self) -> Rewrite:
        masks = tuple(f"{source_of(mask)}: {reader.verdict}" for mask, reader in self._readers.items())
        return Rewrite(self._gathers, self._counts, masks, tuple(self._gathered_outputs), self._checkpoints)
