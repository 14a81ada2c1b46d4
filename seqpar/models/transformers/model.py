"""The forward pass of a parallelized model."""

import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from seqpar._runtime.agreement import Claim, agree
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.memory.offloading import Offloader
from seqpar.memory.settings import Settings
from seqpar.memory.tiles import can_hold_the_loss, gather_as_one
from seqpar.mesh import Mesh, for_heads
from seqpar.models.transformers import batch, saving, trunk
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.head import with_tiled_losses
from seqpar.models.transformers.interface import NAME, Call, Ticket, calling
from seqpar.models.transformers.loss import local_targets
from seqpar.models.transformers.probe import NO_INTERFACE, Plan, Probe, TrunkRunner
from seqpar.models.transformers.results import take_wanted
from seqpar.models.transformers.tokens import Tokens, spread
from seqpar.parallel.options import Options

# While a model's own forward runs: its driver, and what to run when that forward reaches the trunk.
_running: ContextVar[tuple["Driver", TrunkRunner] | None] = ContextVar("seqpar_running", default=None)


def install(wrapper: nn.Module, mesh: Mesh, how: Options, memory: Settings) -> None:
    """Take over the forward of the transformers model in `wrapper`, which may be that model, or PEFT around it."""
    model = _model_in(wrapper)
    driver = vars(model).get("_seqpar")
    if driver is None:
        Driver(model, mesh, how, memory)
    else:
        driver.configure(mesh, how, memory)


def restore(wrapper: nn.Module) -> None:
    """Undo `install`, if it was done."""
    driver = vars(_model_in(wrapper)).get("_seqpar")
    if driver is not None:
        driver.remove()


def driver_of(wrapper: nn.Module) -> "Driver":
    return vars(_model_in(wrapper))["_seqpar"]


def _model_in(wrapper: nn.Module) -> PreTrainedModel:
    modules = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    model = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if model is None:
        raise SeqparError(
            f"parallelize got a {type(wrapper).__name__}, not a transformers model. For torch modules, use seqpar.wrap."
        )
    return model


class Driver:
    """Stands between a model's callers and its forward, and between that forward and the trunk's."""

    def __init__(self, model: PreTrainedModel, mesh: Mesh, how: Options, memory: Settings) -> None:
        self.anatomy = Anatomy(model)
        implementation = self.anatomy.config._attn_implementation
        self.stock = "eager" if implementation in (NAME, None) else implementation
        self.model_forward, self.trunk_forward = model.forward, self.anatomy.trunk.forward

        replaced = [(self.anatomy.trunk, "forward", self._enter_trunk)]
        if model is not self.anatomy.trunk:
            replaced.append((model, "forward", self._enter_model))
        if hasattr(model, "generate"):
            replaced.append((model, "generate", partial(self._unsplit, cast(Any, model).generate)))
        self._replaced: list[tuple[nn.Module, str, Any]] = [
            (module, name, vars(module).get(name)) for module, name, _ in replaced
        ]
        self.anatomy.own_config()
        # Hooks would not do: PEFT calls forward directly. Unlike a closure, a partial follows a deep copy of the model.
        for module, name, method in replaced:
            setattr(module, name, update_wrapper(partial(method), getattr(module, name), updated=()))
        try:
            self.configure(mesh, how, memory)
            # Weights that are absent or sharded are probed in the first forward pass instead.
            if not any(p.is_meta or isinstance(p, DTensor) or hasattr(p, "ds_id") for p in model.parameters()):
                self.plan()
        except SeqparError:
            self.remove()
            raise
        self.anatomy.use_attention(NAME)
        vars(model)["_seqpar"] = self

    def configure(self, mesh: Mesh, how: Options, memory: Settings) -> None:
        if memory.offload is not None:
            Offloader(memory.offload)  # refuses a folder that cannot be used
        self.mesh, self.how, self.memory = mesh, how, memory
        self._plan: tuple[list[object], Plan] | None = None
        self._adopted: Plan | None = None
        if memory.tile_loss and (layer := self.anatomy.model.get_output_embeddings()) is not None:
            gather_as_one(layer)
        for module in saving.modules_to_enter(self.anatomy, memory):
            if all(module is not entered for entered, _, _ in self._replaced):
                self._replaced.append((module, "forward", vars(module).get("forward")))
                module.forward = saving.entered(module)

    def remove(self) -> None:
        for module, name, own in self._replaced:
            delattr(module, name)
            if own is not None:
                setattr(module, name, own)
        self.anatomy.use_attention(self.stock)
        vars(self.anatomy.model).pop("_seqpar", None)

    def adopt(self, plan: Plan) -> None:
        """For a model whose tensors have no values to probe."""
        self._adopted = plan

    def plan(self) -> Plan:
        """What the probe found; it runs again when a module or its forward has been exchanged."""
        if self._adopted is not None:
            return self._adopted
        model = self.anatomy.model
        modules = list(model.modules())
        # Unwrapped, because FSDP2 gives each layer a subclass with the same forward.
        forwards = {inspect.unwrap(kind.forward) for kind in {type(module) for module in modules}}
        structure = [modules, forwards, [vars(m).get("forward") for m in modules], vars(model).get("_loss_function")]
        if self._plan is None or self._plan[0] != structure:
            try:
                plan = Probe(self.anatomy, self.mesh, self.stock, self._run, self.trunk_forward).plan()
            except Exception as error:
                reason = self._reason(error)
                raise SeqparError(
                    f"{type(model).__name__} cannot be split exactly: {reason}. Train it without "
                    "sequence parallelism, or write its attention with seqpar.attention."
                ) from error
            if plan.whole_layers and (self._plan is None or self._plan[1].whole_layers != plan.whole_layers):
                first, reason = min(plan.whole_layers.items())
                warnings.warn(
                    f"Layers {sorted(plan.whole_layers)} of {type(model).__name__} mix tokens outside attention (in "
                    f"layer {first}, {reason}). They run exactly, on the gathered sequence, and save no memory.",
                    SeqparWarning,
                    stacklevel=2,
                )
            self._plan = structure, plan
        return self._plan[1]

    def _reason(self, error: Exception) -> str:
        if isinstance(error, SeqparError):
            return str(error).split(". ")[0].rstrip(".")
        modules = {sys.modules.get(type(module).__module__) for module in self.anatomy.stack.modules()}
        if not any(hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules):
            return NO_INTERFACE
        if Ticket.__name__ in str(error):
            return "its layers compute with the attention mask themselves"
        return f"a trial run ended in {type(error).__name__}: {error}"

    def _run(self, kwargs: dict[str, Any], run_trunk: TrunkRunner, forward: Callable[..., Any] | None = None) -> Any:
        if forward is None and self.anatomy.model is self.anatomy.trunk:
            return run_trunk(kwargs)
        token = _running.set((self, run_trunk))
        try:
            return (forward or self.model_forward)(**kwargs)
        finally:
            _running.reset(token)

    def _unsplit(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run as the stock model does, on this rank alone: a cache holds the whole sequence anyway."""
        with self.anatomy.using_attention(self.stock), calling(None):
            return self._run(kwargs, lambda inner: self.trunk_forward(**inner), partial(method, *args))

    def _enter_model(self, /, *args: Any, **kwargs: Any) -> Any:
        running = _running.get()
        if running is not None and running[0] is self:
            return self.model_forward(*args, **kwargs)
        return self._split(self.model_forward, batch.by_name(self.model_forward, args, kwargs))

    def _enter_trunk(self, /, *args: Any, **kwargs: Any) -> Any:
        kwargs, running = batch.by_name(self.trunk_forward, args, kwargs), _running.get()
        if running is not None and running[0] is self:
            return running[1](kwargs)
        return self._split(self._enter_trunk, kwargs)

    def _split(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        model = self.anatomy.model
        if batch.wants_cache(kwargs) and not (model.training and torch.is_grad_enabled()):
            return self._unsplit(forward, **kwargs)
        if self.anatomy.config._attn_implementation != NAME:  # set_attn_implementation would attend within the shard
            self.stock = self.anatomy.config._attn_implementation or "eager"
            self.anatomy.use_attention(NAME)
        same_draws = self._agree(kwargs)
        plan, kwargs = self.plan(), dict(kwargs)
        wanted = take_wanted(kwargs, plan, has_head=forward is self.model_forward, return_dict=model.config.return_dict)
        if hasattr(self.anatomy.config, "use_cache"):
            kwargs["use_cache"] = False

        call, labels = self._call(kwargs, wanted.shards), wanted.labels
        call.local_head, call.local_outputs = wanted.shards or labels is not None, wanted.shards
        run = partial(self._run, kwargs, partial(self._run_trunk, call, plan), forward)
        layer, per_token = model.get_output_embeddings(), None
        with calling(call), same_draws:
            if labels and plan.finish and self.memory.tile_loss and not wanted.shards and can_hold_the_loss(layer):
                finish, width = plan.finish

                def local() -> torch.Tensor:
                    return local_targets(labels.targets, cast(Tokens, call.tokens), width)

                output, per_token = with_tiled_losses(run, layer, finish, width, local, self.memory.tile_loss)
            else:
                output = run()
        return wanted.result(output, per_token, call.tokens, self.mesh)

    def _agree(self, kwargs: dict[str, Any]) -> AbstractContextManager:
        """Compare the call with the other ranks'. In the context returned, all draw the same random numbers."""
        model, mesh = self.anatomy.model, self.mesh
        # What runs on the whole sequence must drop the same units on every rank, or the ranks' losses would differ.
        shares_seed = mesh.sp_size > 1 and model.training

        def describe() -> Claim:
            batch.check(self.anatomy, kwargs)
            batch.document_starts(kwargs)
            plan = self.plan()
            state: dict[str, object] = {"training": model.training, "gradients enabled": torch.is_grad_enabled()}
            state |= {"the split": (plan.cut_inputs, sorted(plan.whole_layers), plan.local_head, plan.loss)}
            state |= {"save_memory": replace(self.memory, offload=None)}
            return Claim(state | batch.facts(kwargs) if mesh.sp_size > 1 else {}, [draw_seed() if shares_seed else 0])

        (seed,) = agree(mesh.sp_group, "the model's forward pass", describe)[0]
        return seeded(mesh.device, seed) if shares_seed else nullcontext()

    def _call(self, kwargs: dict[str, Any], shards: bool) -> Call:
        mesh, starts = self.mesh, batch.document_starts(kwargs)
        heads = getattr(self.anatomy.config, "num_attention_heads", None)
        # Shards that go to the caller are those of Layout(S); others may be balanced for the heads and documents.
        if isinstance(heads, int) and not shards:
            mesh = for_heads(mesh, heads)
        likely = batch.likely_starts(kwargs) if starts is None and mesh.ring_size > 1 else starts
        if self.memory.head_chunks is not None:
            mesh = replace(mesh, overlap=self.memory.head_chunks)
        return Call(self.how, partial(spread, mesh=mesh, starts=None if shards else likely), starts)

    def _run_trunk(self, call: Call, plan: Plan, kwargs: dict[str, Any]) -> Any:
        cut_inputs = plan.cut_inputs and trunk.can_cut_inputs(kwargs)
        with saving.saving(self.anatomy, plan, self.memory, kwargs):
            if cut_inputs:
                output = trunk.run_on_cut_inputs(call, self.anatomy, self.trunk_forward, kwargs, plan.packs)
            else:
                output = trunk.run_with_cut_layers(call, self.anatomy, self.trunk_forward, kwargs, plan.layer_dims)
        return trunk.finish(call, output, local=cut_inputs)
