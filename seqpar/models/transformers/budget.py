"""What the layers of a transformers model need, from their verdicts, and the settings that "auto" takes for that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from seqpar.memory.auto import Choice, Layer, Needs
from seqpar.memory.losses import BYTES_PER_LOGIT
from seqpar.memory.room import choose, whole_size
from seqpar.memory.settings import Auto
from seqpar.memory.tiles import tile_tokens
from seqpar.mesh import Mesh
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.experts import expert_group
from seqpar.models.transformers.saving import why_untiled
from seqpar.models.verify.records import Keeps
from seqpar.models.verify.verdicts import Verdict
from seqpar.models.weights import is_sharded, is_shared_with_other_groups
from seqpar.parallel.overlap import DEVICE_ROWS


class LayerFacts(NamedTuple):
    keeps: Keeps
    weights: int  # elements
    trained: int
    runs_on_shards: bool
    is_tileable: bool
    replays: bool
    is_sharded: bool


@dataclass(frozen=True)
class Budget:
    """All that the needs of a pass depend on, but for its length and its split."""

    layers: Sequence[LayerFacts]
    rows: int
    hidden: int  # the bytes of one token between the layers
    heads: tuple[int, int]  # of queries, and of keys
    head: tuple[int, int]  # the output layer's classes, and its trained weights
    gathered: int  # the bytes that an engine holds whole for the modules beside the layers; 0 without one
    tiles_loss: bool
    learns: bool
    held: float = 0  # the bytes that the towers keep for backward

    def needs(self, auto: Auto, length: int, sp: int, ulysses: int, device: str) -> Needs:
        tokens, (heads, kv_heads) = -(-length // sp), self.heads
        tile = max(tile_tokens(auto.tile_layers or True, device) // self.rows, 1)
        # The busiest rank has whole heads, and each needs its keys and values.
        q_share, kv_share = (math.ceil(n / ulysses) * ulysses / n for n in self.heads)
        by_heads = (heads * q_share + 2 * kv_heads * kv_share) / (heads + 2 * kv_heads)

        own_heads = math.ceil(heads / ulysses)
        chunks = own_heads if device == "cpu" else min(own_heads, self.rows * tokens * heads // DEVICE_ROWS)

        def layer(facts: LayerFacts) -> Layer:
            keeps, own = facts.keeps, tokens if facts.runs_on_shards else length
            return Layer(
                hidden=self.rows * own * self.hidden,
                saved=keeps.everything.per_token * own,
                casts=keeps.everything.fixed,
                qkv=keeps.attention_inputs.at(tokens) * by_heads,
                out=keeps.attention_outputs.at(tokens) * q_share,
                largest=keeps.largest.per_token * own,
                gradients=4 * facts.trained,
                most_chunks=max(chunks, 1) if ulysses > 1 else 1,
                tile_share=min(tile / tokens, 1) if facts.is_tileable else None,
                replays=facts.replays,
            )

        layers, (classes, trained) = list(map(layer, self.layers)), self.head
        logits = self.rows * (tokens if self.tiles_loss else length)
        logits = min(logits, tile_tokens(auto.tile_loss, device)) if self.tiles_loss and auto.tile_loss else logits
        at_the_end = BYTES_PER_LOGIT * logits * classes + 8 * trained + 3 * layers[-1].hidden
        # An engine gathers one layer ahead, and reduces one layer's gradients while the next are computed.
        gathered = self.gathered and self.gathered + max(4 * each.weights + 8 * each.trained for each in self.layers)
        by_route = sum(each.qkv for each in layers) * (sp - 1) * 2 * kv_heads / (heads + 2 * kv_heads)
        return Needs(layers, gathered + self.held + layers[0].hidden, at_the_end, by_route, self.learns)


def facts_of(layer: nn.Module, verdict: Verdict, is_recorded: bool, mesh: Mesh) -> LayerFacts:
    sizes = [(whole_size(p), p.requires_grad) for p in layer.parameters()]
    is_tileable = verdict.runs_on_shards and why_untiled(layer, verdict, is_recorded) is None
    # A replay gathers sharded weights once more, which would hang the groups that chose otherwise for their batch.
    is_alone = not is_shared_with_other_groups([layer], mesh)
    replays = is_alone and not (verdict.changes_inside or verdict.whole.mixes or verdict.is_open)
    weights, trained = sum(n for n, _ in sizes), sum(n for n, learns in sizes if learns)
    return LayerFacts(
        verdict.whole.keeps,
        weights,
        trained,
        verdict.runs_on_shards or verdict.is_open,
        is_tileable,
        replays,
        is_sharded(layer),
    )


def budget_of(anatomy: Anatomy, layers: Sequence[LayerFacts], hidden: Any, tiles_loss: bool, learns: bool) -> Budget:
    """`hidden` is the first layer's input."""
    config, model = anatomy.config, anatomy.model
    heads = getattr(config, "num_attention_heads", None)
    heads = heads if isinstance(heads, int) and heads > 0 else 1
    kv_heads = getattr(config, "num_key_value_heads", None)
    head = model.get_output_embeddings()
    trained = 0 if head is None else sum(whole_size(p) for p in head.parameters() if p.requires_grad)
    beside = {p for part in anatomy.parts.values() for p in part.parameters()}
    gathered = sum(whole_size(p) * hidden.element_size() * (1 + p.requires_grad) for p in beside)
    return Budget(
        layers=layers,
        rows=hidden.shape[:-2].numel(),
        hidden=hidden.shape[-1] * hidden.element_size(),
        heads=(heads, kv_heads if isinstance(kv_heads, int) and kv_heads > 0 else heads),
        head=(getattr(head, "out_features", 0), trained),
        gathered=gathered * any(each.is_sharded for each in layers),
        tiles_loss=tiles_loss,
        learns=learns,
    )


def choice_for(auto: Auto, budget: Budget, model: nn.Module, length: int, mesh: Mesh) -> Choice:
    """All ranks of the group call this."""
    needs = budget.needs(auto, length, mesh.sp_size, mesh.ulysses_size, mesh.device.type)
    # A recomputation exchanges tokens with the experts' ranks again, so other groups must make it too.
    return choose(auto, needs, model, mesh, with_all_groups=mesh.dp_size > 1 and expert_group(model) is not None)
