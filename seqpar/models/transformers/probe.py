"""Finding out how a model can be split, by running it on a few tokens and comparing it with itself.

No architecture is trusted by name, and the probe needs no communication.
"""

import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._compat.torch import pytree
from seqpar._runtime.randomness import seeded
from seqpar.errors import SeqparError
from seqpar.mesh import Mesh
from seqpar.models.state import untouched
from seqpar.models.transformers import trunk
from seqpar.models.transformers.anatomy import Anatomy, reads_longest_position
from seqpar.models.transformers.head import Finish, diverted, finish_of
from seqpar.models.transformers.interface import NAME, Call, Ticket, calling
from seqpar.models.transformers.layers import TokenDims, hidden_of, leaves, run_on_shard, run_whole, token_dims
from seqpar.models.transformers.loss import TokenLoss
from seqpar.models.transformers.pattern import Pattern
from seqpar.models.transformers.rehearsal import Mismatch, NoCounting, Recording, Rehearsal, close
from seqpar.models.transformers.samples import sample_batches
from seqpar.models.transformers.tokens import Tokens, is_per_token
from seqpar.parallel.options import Options

NO_INTERFACE = "none of its layers goes through transformers' attention interface"
TrunkRunner = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Plan:
    cut_inputs: bool  # the whole trunk can run on a shard
    packs: bool  # restarting position_ids separate documents
    layer_dims: list[TokenDims | None]  # None for a layer that needs all tokens
    whole_layers: dict[int, str]  # why
    local_head: bool  # the head works token by token
    loss: TokenLoss | None
    untiled: set[int]  # layers that cannot run in stages
    finish: tuple[Finish, int] | None  # from the output layer's result to the logits, and that result's width


@dataclass
class Trace:
    """One batch through the whole model, with seqpar's attention."""

    batch: dict[str, Any]
    layers: list[Recording]
    hidden: Tensor
    output: Any
    tokens: Tokens


class Probe:
    """`run(batch, run_trunk)` calls the model's own forward, with `run_trunk` in place of its trunk's."""

    def __init__(
        self,
        anatomy: Anatomy,
        mesh: Mesh,
        stock: str,
        run: Callable[[dict[str, Any], TrunkRunner], Any],
        trunk_forward: Callable[..., Any],
    ) -> None:
        self.anatomy, self.mesh, self.stock, self.run, self.trunk_forward = anatomy, mesh, stock, run, trunk_forward
        weight = next(p for p in anatomy.trunk.parameters() if p.is_floating_point())
        self.device, self.dtype, self.precision = weight.device, weight.dtype, weight.dtype
        if weight.is_cuda and weight.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self.precision = torch.float16
        self.dims: dict[int, TokenDims] = {}
        self.whole: dict[int, str] = {}
        self.untiled: set[int] = set()

    def plan(self) -> Plan:
        model = self.anatomy.model
        with untouched(model), torch.no_grad(), seeded(self.device, 0), torch.autocast(self.device.type, enabled=False):
            model.eval()
            batches = sample_batches(self.anatomy, self.device, self.dtype)
            traces = [self._trace(batch, rehearse=batch is batches[0]) for batch in batches]
            tickets = [
                leaf for record in traces[-1].layers for leaf in record.arguments.values() if isinstance(leaf, Ticket)
            ]
            packs = any(ticket.pattern.starts is not None for ticket in tickets)
            trials = [(trace, False) for trace in traces] + [(traces[0], True)]
            cut_inputs = not self.whole and all(_passes(self._rehearse_trunk, *trial, packs) for trial in trials)
            local_head = all(_passes(self._rehearse_head, *trial) for trial in trials)
            loss = self._identify_loss(traces[0]) if local_head else None
            finish = self._identify_finish(traces[0]) if loss else None
        dims = [None if i in self.whole else self.dims.get(i) for i in range(len(self.anatomy.stack))]
        return Plan(cut_inputs, packs, dims, self.whole, local_head, loss, self.untiled, finish)

    def _shard(self, tokens: Tokens, module: nn.Module, training: bool) -> Rehearsal:
        """Training mode is rehearsed too, because batch statistics mix tokens only there."""
        module.train(training)
        return Rehearsal(tokens.batch, tokens.length, self.mesh, self.precision, exact=not training)

    def _whole_run(self, batch: dict[str, Any], attention: str) -> tuple[Tensor, Any]:
        """The trunk's last hidden state and the model's output."""
        hidden = []

        def run_trunk(kwargs: dict[str, Any]) -> Any:
            output = self.trunk_forward(**kwargs)
            hidden.append(output[0].clone())
            return output

        with self.anatomy.using_attention(attention):
            output = self.run(batch, run_trunk)
        if len(hidden) != 1:
            raise SeqparError(
                f"it runs its {type(self.anatomy.trunk).__name__} {len(hidden)} times in one forward pass"
            )
        return hidden[0], output

    def _trace(self, batch: dict[str, Any], *, rehearse: bool) -> Trace:
        call, records = Call(Options(kernel="tiled"), partial(Tokens, mesh=self.mesh)), []

        def run_layer(index: int, layer: nn.Module, args: tuple, kwargs: dict) -> Any:
            tokens = call.spread_once(*hidden_of(args, kwargs).shape[-3:-1])
            # Layers and trunks work in place at times.
            pristine = _cloned((args, kwargs))
            before, record = leaves((args, kwargs)), Recording(leaves(pristine))

            def attend(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: Options) -> Tensor:
                if v.element_size() < 4:  # FSDP2 may compute in less than the weights' own precision
                    self.precision = v.dtype
                if options.attn_mask is not None or not isinstance(options.sinks, nn.Parameter | None):
                    self.untiled.add(index)
                out = tokens.attend(q, k, v, pattern, options)
                record.attention.append(_cloned((q, k, v, out)))
                return out

            result = run_whole(call, layer, args, kwargs, attend)
            record.result = _cloned(result)
            records.append(record)
            if any(
                isinstance(x, Tensor) and x.shape[:2] != (tokens.batch, tokens.length) for x in leaves(result).values()
            ):
                self.untiled.add(index)
            dims = token_dims((args, kwargs), tokens.batch, tokens.length)
            self.dims[index] = {**self.dims.get(index, {}), **dims}
            after = leaves((args, kwargs))
            if after.keys() != before.keys() or any(after[path] is not leaf for path, leaf in before.items()):
                self.whole[index] = "it leaves state for other layers"
            elif rehearse and (reason := _failure(self._rehearse_layer, call, layer, pristine, dims, record)):
                self.whole[index] = reason
            return result

        with calling(call), self.anatomy.layers_run_by(run_layer):
            hidden, output = self._whole_run(batch, NAME)
        if call.tokens is None or not any(record.attention for record in records):
            raise SeqparError(NO_INTERFACE)
        real = batch["attention_mask"].bool() if "attention_mask" in batch else hidden.new_ones(hidden.shape[:2]).bool()
        # The two differ at padded places, which a convolution may read.
        references = ["sdpa", "eager"] if self.stock == "sdpa" else ["eager"]
        matches = (
            lambda name=name: close(hidden[real], self._whole_run(batch, name)[0][real], self.precision)
            for name in references
        )
        if not any(match() for match in matches):
            raise SeqparError(
                "its result changes when seqpar computes its attention, so its own does more than it says"
            )
        return Trace(batch, records, hidden, output, call.tokens)

    def _rehearse_layer(
        self, call: Call, layer: nn.Module, arguments: tuple[tuple, dict], dims: TokenDims, record: Recording
    ) -> None:
        if any(map(reads_longest_position, layer.modules())):
            raise Mismatch("it has a rotary embedding that reads the longest position")
        if not all(isinstance(x, Tensor | Ticket | int | float | str | None) for x in record.arguments.values()):
            raise Mismatch("it takes an object that may hold other layers' state")
        assert call.tokens is not None
        batch, length = call.tokens.batch, call.tokens.length
        for training in (False, True):
            args, kwargs = _cloned(arguments)
            with untouched(layer):
                shard, hidden = self._shard(call.tokens, layer, training), hidden_of(args, kwargs)
                hidden.copy_(shard.spoil(hidden, local=False))
                shard.attention = iter(record.attention)
                with NoCounting(shard.local_len):
                    result = leaves(run_on_shard(call, shard, layer, args, kwargs, dims))
            for path, whole in leaves(record.result).items():
                if isinstance(whole, Tensor):
                    if not is_per_token(whole, batch, length):
                        raise Mismatch("it returns a tensor that is not per token")
                    shard.check(
                        "its output", result[path].reshape(batch, shard.local_len, -1), whole.reshape(batch, length, -1)
                    )

    def _rehearse_trunk(self, trace: Trace, training: bool, packs: bool) -> None:
        """Run all of the trunk but its layers on a shard: each layer must be handed its part of the recording."""
        shard, records = self._shard(trace.tokens, self.anatomy.model, training), iter(trace.layers)
        call = Call(Options(kernel="tiled"), lambda batch, length: shard)

        def run_layer(index: int, layer: nn.Module, args: tuple, kwargs: dict) -> Any:
            record, given = next(records), leaves((args, kwargs))
            for path, whole in record.arguments.items():
                dim = self.dims[index].get(path)
                if isinstance(whole, Ticket):
                    if not whole.pattern.same_as(given[path].pattern):
                        raise Mismatch("the mask differs")
                elif dim is not None:
                    shard.check("a layer's input", given[path], whole, dim)
                elif not (torch.equal(given[path], whole) if isinstance(whole, Tensor) else given.get(path) == whole):
                    raise Mismatch("an argument differs")
            return pytree.tree_map_only(Tensor, lambda x: shard.spoil(shard.shard(x), local=True), record.result)

        def run_trunk(kwargs: dict[str, Any]) -> Any:
            outside_layers = set(self.anatomy.trunk.modules()) - set(self.anatomy.trunk.children())
            if not trunk.can_cut_inputs(kwargs) or any(map(reads_longest_position, outside_layers)):
                raise Mismatch("its inputs cannot be cut")
            if kwargs.get("inputs_embeds") is not None:
                kwargs = kwargs | {"inputs_embeds": shard.spoil(kwargs["inputs_embeds"], local=False)}
            with ExitStack() as stack:
                for table in self.anatomy.trunk.modules():
                    if isinstance(table, nn.Embedding):
                        stack.enter_context(table.register_forward_hook(lambda _, args, x: shard.spoil(x, local=True)))
                stack.enter_context(self.anatomy.layers_run_by(run_layer))
                stack.enter_context(NoCounting(shard.local_len))
                output = trunk.run_on_cut_inputs(call, self.anatomy, self.trunk_forward, kwargs, packs)
            if not call.made_ticket or any(not path.startswith("['last_hidden") for path in leaves(dict(output))):
                raise Mismatch("it makes its own mask, or returns more than a state per token")
            shard.check("the last hidden state", output.last_hidden_state, trace.hidden)
            output["last_hidden_state"] = trace.hidden.clone()
            return output

        with calling(call), self.anatomy.using_attention(NAME), untouched(self.anatomy.model):
            self.run(trace.batch, run_trunk)

    def _rehearse_head(self, trace: Trace, training: bool) -> None:
        shard = self._shard(trace.tokens, self.anatomy.model, training)
        name = "last_hidden_state" if self.anatomy.trunk is self.anatomy.model else "logits"

        def run_trunk(kwargs: dict[str, Any]) -> Any:
            with self.anatomy.layers_run_by(lambda *_: _cloned(next(results))):
                output = self.trunk_forward(**kwargs)
            output["last_hidden_state"] = shard.spoil(shard.shard(trace.hidden), local=True)
            return output

        results = (record.result for record in trace.layers)
        with self.anatomy.using_attention("eager"), untouched(self.anatomy.model), NoCounting(shard.local_len):
            output = self.run(trace.batch, run_trunk)
        if trace.output[name].shape[:2] != trace.hidden.shape[:2] or trace.output[name].ndim != 3:
            raise Mismatch("the head pools")
        if name == "logits" and any(path != "['logits']" for path in leaves(dict(output))):
            raise Mismatch("the head has other outputs")
        shard.check("the head", output[name], trace.output[name])

    def _identify_finish(self, trace: Trace) -> tuple[Finish, int] | None:
        """How the logits follow from the output layer's result; None if not by a chain of calls on that alone."""
        layer, found = self.anatomy.model.get_output_embeddings(), []

        def follow() -> None:
            with diverted(layer, lambda forward, hidden: forward(hidden), trace.output.logits.shape[-1]) as results:
                finish = finish_of(self._whole_run(trace.batch, "eager")[1].logits)
            (result,) = results
            expected = self._whole_run(trace.batch, "eager")[1].logits
            if finish is not None and close(finish(result).flatten(0, 1), expected.flatten(0, 1), self.precision):
                found.append((finish, expected.shape[-1]))

        self.anatomy.model.eval()
        return found[0] if layer is not None and _passes(follow) and found else None

    def _identify_loss(self, trace: Trace) -> TokenLoss | None:
        """The model's loss in terms of its logits, or None if it has to compute that itself."""
        model, config = self.anatomy.model, self.anatomy.config
        if "logits" not in trace.output:
            return None
        labels = torch.randint(trace.output.logits.shape[-1], trace.hidden.shape[:2]).to(self.device)
        batch = (
            trace.batch
            | {"labels": labels}
            | ({"output_router_logits": True} if "output_router_logits" in trace.batch else {})
        )
        weight = getattr(model, "router_aux_loss_coef", None) or getattr(config, "router_aux_loss_coef", None) or 0.0
        candidates = [TokenLoss(shifted, counts, weight) for shifted in (True, False) for counts in (True, False)]

        def keep_matching(extra: dict[str, Any]) -> None:
            output, items = self._whole_run(batch | extra, "eager")[1], extra.get("num_items_in_batch")
            values = {loss: loss.of_logits(output, loss.targets(labels), trace.tokens, items)[0] for loss in candidates}
            candidates[:] = [
                loss for loss in candidates if (values[loss] - output.loss).abs() <= 2e-6 * output.loss.abs()
            ]

        model.train()
        if not _passes(keep_matching, {}):
            return None
        takes_more = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(type(model).forward).parameters.values())
        if not takes_more or not _passes(keep_matching, {"num_items_in_batch": torch.tensor(5)}):
            candidates = [loss for loss in candidates if not loss.counts_items]
        return candidates[0] if candidates else None


def _cloned(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, tree)


def _failure(trial: Callable[..., None], *args: Any) -> str | None:
    """Why a trial failed, or None. A model's own error on a shard is as good an answer as a wrong number."""
    try:
        trial(*args)
    except Exception as error:
        logging.getLogger("seqpar").debug("%s failed", trial.__name__, exc_info=True)
        return (
            str(error)
            if isinstance(error, Mismatch)
            else f"it fails on a part of the sequence with {type(error).__name__}"
        )
    return None


def _passes(trial: Callable[..., None], *args: Any) -> bool:
    return _failure(trial, *args) is None
