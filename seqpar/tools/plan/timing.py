"""Bytes on the wire and the time of a step, by arithmetic, for one causal document in each sequence."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from seqpar.kernels import Mask
from seqpar.kernels.speeds import BACKWARD_WORK
from seqpar.memory.settings import Settings, checkpoint_of
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.parallel.scan import ROUTE_BESIDE
from seqpar.partition.division import Holdings
from seqpar.partition.heads import split_heads
from seqpar.partition.order import shard_runs
from seqpar.partition.pieces import Recurrence, pieces_of, prefers_state
from seqpar.partition.routes import Route, Widths, choose, routes
from seqpar.partition.runs import in_every_row
from seqpar.partition.spans import split_evenly
from seqpar.tools.plan.cluster import Arrangement
from seqpar.tools.plan.tracing import MemoryTracer
from seqpar.train.config import Config
from seqpar.train.experts import experts_in

# A backward pass costs two forward ones.
_DENSE = 3.0
# The bytes that AdamW reads and writes for a weight. A rank's share of the host's memory is about as fast as its link.
_ADAM_TRAFFIC = 28
_NO_ATTENTION = "linear_attention", "conv", "moe", "mlp"
# How often attention's kernel, and its exchange, run again in backward.
_RERUNS = {"off": (0, 0), "keep_attention": (0, 0), "keep_output": (0, 1), "layers": (1, 1), "two_level": (1.5, 1.5)}


@dataclass(frozen=True)
class Cost:
    """Of one optimizer step. `sent` is what the busiest rank sends."""

    sent: float
    seconds: float
    tokens_per_second: float
    mfu: float  # the share of the devices' peak that goes to the model's own arithmetic, with nothing counted twice
    routes: tuple[str, ...]  # those that its kinds of layer take


class Clock:
    def __init__(self, tracer: MemoryTracer) -> None:
        self.tracer, text, model = tracer, tracer.text, tracer.whole
        self.recurrences = tracer.recurrences()
        self.heads = getattr(text, "num_attention_heads", None) or max((x.heads for x in self.recurrences), default=1)
        self.kv_heads = getattr(text, "num_key_value_heads", None) or self.heads
        self.head_size = getattr(text, "head_dim", None) or text.hidden_size // self.heads
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * tracer.layers
        self.indexed = kinds.count("indexed_attention") if tracer.has_mixers else 0
        self.windows = _windows(text, [kind for kind in kinds if not self.indexed or kind != "indexed_attention"])
        experts = next(
            (n for name in ("num_local_experts", "num_experts", "n_routed_experts") if (n := getattr(text, name, 0))), 1
        )
        active = (getattr(text, "num_experts_per_tok", None) or experts) / experts
        inside = {name: n for name, n in tracer.sizes.items() if name.startswith(f"{Anatomy(model).stack_name}.")}
        self.per_token = sum(n * (active if ".experts." in name else 1) for name, n in inside.items())
        self.output = model.get_output_embeddings().weight.numel()
        self.visits = len(stacked := experts_in(model)) * experts * active  # of a token, to the experts of all layers
        spread = {p for module in stacked.values() for p in module.parameters(recurse=False)}
        #: The elements of all weights and of the trained ones: those of the experts, and the others.
        self.of_experts, self.of_others = (
            (sum(p.numel() for p in part), sum(p.numel() for p in part if p.requires_grad))
            for part in (spread, set(model.parameters()) - spread)
        )

    def cost(self, choice: Arrangement, config: Config, chunks: int) -> Cost:
        cluster, train, chosen = self.tracer.cluster, config.train, self.tracer.choice(config)
        length, width = config.data.seq_len, 2 if train.dtype == "bfloat16" else 4
        tokens = train.micro_batch_size * length / choice.sp
        reruns, resends, redone = map(fmean, zip(*map(self._repeated, chosen.layers), strict=True))
        share = split_heads(self.heads, self.kv_heads, choice.ulysses)[0]
        member = tokens * choice.ulysses

        useful = 2 * tokens * (self.per_token + self.output) * _DENSE
        dense = (useful + 2 * tokens * self.per_token * redone) / cluster.flops
        if self.tracer.tower is not None:
            needed, done = self.tracer.tower.work(config, choice.sp)
            useful, dense = useful + needed, dense + done / cluster.flops
        attention = exchanged = passed = fetched = 0.0
        widths = Widths(self.heads, self.kv_heads, 2 * self.head_size * width)
        call = _Cost(length, train.micro_batch_size, widths, choice.sp, choice.ring, chunks > 1, chosen.lean)
        for window, count in self.windows.items():
            route, repeats = _route(call, window, config.parallel.route), count * (1 + resends / 2)
            each_pair = count * 4 * self.head_size
            forward, backward = cluster.attention_flops(windowed=window is not None and window < length)
            attention += each_pair * max(route.work) * ((1 + reruns) / forward + BACKWARD_WORK / backward)
            useful += each_pair * fmean(route.work) * _DENSE
            if route.name in ("halo", "balanced"):
                fetched += repeats * max(route.sent)
                continue
            in_member = 2 * (member - tokens) * (len(share.q) + len(share.kv)) * widths.head_bytes
            in_member = min(in_member, max(route.sent)) if route.name == "ring" else max(route.sent)
            exchanged += repeats * in_member
            passed += count * (1 + reruns / 3) * (max(route.sent) - in_member)
        taken: list[str] = [_route(call, window, config.parallel.route).name for window in self.windows]
        for shape, count in self.recurrences.items():
            name, size = _scan(call, shape, width, config.parallel.route, "cpu" if cluster.cpu else "device")
            one_run = count * 6 * tokens * shape.heads * shape.keys * shape.values
            dense, useful = dense + one_run * (_DENSE + bool(redone)) / cluster.flops, useful + one_run * _DENSE
            fetched += count * (2 + bool(redone)) * size
            taken.append(name)
        if self.indexed:  # each query meets every key under a mask, and is run again by its tile and by its call
            text, pairs, again = self.tracer.text, self.indexed * tokens * length, bool(redone)
            indexer = getattr(text, "index_n_heads", 0) * getattr(text, "index_head_dim", 0) * (1 + again)
            size = getattr(text, "qk_head_dim", self.head_size) + getattr(text, "v_head_dim", self.head_size)
            attention += pairs * (2 * self.heads * size * (BACKWARD_WORK + 3 + again) + indexer) / cluster.flops
            compressed = getattr(text, "kv_lora_rank", 0) or self.kv_heads * size
            fetched += self.indexed * (3 + again) * tokens * (choice.sp - 1) * compressed * width
            taken.append("gathered keys")
        ep, each_pass, each_step = config.parallel.ep, 0.0, 0.0
        for (weights, trained), ranks in ((self.of_others, cluster.devices), (self.of_experts, cluster.devices // ep)):
            others = (ranks - 1) / cluster.devices
            if choice.engine == "fsdp":
                each_pass += others * ((2 + (reruns > 1) / 2) * width * weights + 4 * trained)
            else:
                each_step += others * 8 * trained
        to_experts = 2 * (2 + bool(redone)) * self.visits * tokens * self.tracer.text.hidden_size * width * (1 - 1 / ep)
        offloaded = sum(1 + (each.checkpoint == "keep_output") for each in chosen.layers if each.offload)
        parked = 2 * offloaded * tokens * self.tracer.text.hidden_size * width
        state, in_host_step = self.tracer.state(config), 0.0
        if state.host:  # the weights come twice in a pass, and the gradients go once
            weights, trained = (a + b for a, b in zip(self.of_experts, self.of_others, strict=True))
            parked += 4 * (2 * weights + trained) / cluster.devices
            in_host_step = _ADAM_TRAFFIC * trained / cluster.devices / cluster.host_link

        def link(ranks: int) -> float:
            return cluster.node_link if ranks <= cluster.per_node else cluster.network

        exchange, work = exchanged / link(choice.ulysses), dense + attention
        hidden = min(exchange * (1 - 1 / min(chunks, len(share.q))), attention)
        one_pass = work + exchange - hidden + max(passed / link(choice.sp) - attention, 0) + fetched / link(choice.sp)
        one_pass = max(one_pass + to_experts / link(ep), each_pass / link(cluster.devices), parked / cluster.host_link)
        passes = -(-train.batch_size // (train.micro_batch_size * choice.dp))
        seconds = passes * one_pass + max(each_step / link(cluster.devices) - work * 2 / 3, 0) + in_host_step
        sent = passes * (exchanged + passed + fetched + to_experts + each_pass) + each_step
        mfu = useful * train.batch_size / (train.micro_batch_size * choice.dp) / seconds / cluster.peak_flops
        return Cost(sent, seconds, train.batch_size * length / seconds, mfu, tuple(dict.fromkeys(taken)))

    def _repeated(self, settings: Settings) -> tuple[float, float, float]:
        """Return how often a layer's attention, its exchange and its matrix products run again."""
        kind, size = checkpoint_of(settings), self.tracer.text.hidden_size * self.head_size * self.tracer.layers
        kind = "layers" if kind == "two_level" and self.tracer.has_mixers else kind
        qkv, out = (min(size * n / self.per_token, 0.5) for n in (self.heads + 2 * self.kv_heads, self.heads))
        # Backward does not read the result of an MLP's last product, which is a third of the MLP.
        products = 1 - (1 - qkv - out) / 3
        if kind in ("off", "keep_attention") and settings.tile_layers:
            products -= qkv
        is_plain = kind == "off" and not settings.tile_layers
        return *_RERUNS[kind], 0 if is_plain else products + (kind == "two_level") / 2


class _Cost(NamedTuple):
    """All that an attention call's route depends on, but for its window."""

    length: int
    rows: int
    widths: Widths
    sp: int
    ring: int
    overlap: bool
    lean: bool


@lru_cache(maxsize=256)
def _route(call: _Cost, window: int | None, wanted: str) -> Route:
    shards = shard_runs(split_evenly(call.length, call.sp), None, call.sp // call.ring)
    held = [in_every_row(runs, call.rows, call.length) for runs in shards]
    visibility = Mask(call.length, call.length, causal=True, window=window).visibility(call.rows)
    found = routes(visibility, Holdings(held, held), call.widths, call.ring, overlap=call.overlap)
    cheapest = choose(found, call.widths, call.ring, lean=call.lean, dense=window is None)[0]
    return next((route for name, route in found.items() if name == wanted), cheapest)


@lru_cache(maxsize=256)
def _scan(call: _Cost, shape: Recurrence, number_bytes: int, wanted: str, device: str) -> tuple[str, float]:
    """A recurrence's route, and the bytes that a rank sends in its forward pass."""
    shards = shard_runs(split_evenly(call.length, call.sp), None, call.sp // call.ring)
    pieces = [pieces_of(runs, [[call.length]] * call.rows) for runs in shards]
    route = ROUTE_BESIDE.get(wanted) if shape.keys else "heads"
    if route == "state" or (
        not route and (shape.heads < call.sp or prefers_state(pieces, shape, device, call.ring > 1))
    ):
        states = max(sum(piece.goes_on for piece in own) for own in pieces) * shape.heads
        return "state", 4 * states * shape.keys * (shape.keys + shape.values) * (call.sp - 1)
    return "heads", number_bytes * shape.width * call.rows * call.length * (call.sp - 1) / call.sp**2


def _windows(text: Any, kinds: list[str]) -> Counter[int | None]:
    """The number of attention layers with each window. One in chunks is taken as a window of their size."""
    sizes = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    attending = [kind for kind in kinds if kind not in _NO_ATTENTION and hasattr(text, "num_attention_heads")]
    return Counter(getattr(text, sizes.get(kind, ""), None) for kind in attending)
