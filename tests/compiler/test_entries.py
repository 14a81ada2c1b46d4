"""Every way to ask for compiling, against the stock model on one device."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import seqpar
from seqpar import SeqparError, SeqparWarning
from seqpar._compat.torch import as_own_kernel
from seqpar.kernels.choice import KERNELS
from seqpar.memory import Settings
from seqpar.models.blocks import blocks_in
from seqpar.tools.check.whole_inputs import two_sequences
from tests.compiler.helpers import Counting
from tests.integrations.families import assert_same_step, build, text
from tests.integrations.test_wrap import assert_same
from tests.models import test_diffusers, test_encoder_decoders, test_hybrids


def each_block(model, **options):
    for block in blocks_in(model).values():
        block.compile(**options)
    return model


def wrapped_blocks(model, **options):
    for name, block in blocks_in(model).items():
        model.set_submodule(name, torch.compile(block, **options))
    return model


def in_a_step(model, **options):
    step = torch.compile(lambda **inputs: model(**inputs), **options | {"fullgraph": False})
    return type("Step", (nn.Module,), {"forward": staticmethod(step), "named_parameters": model.named_parameters})()


ENTRIES = {
    "compile_blocks": seqpar.compile_blocks,
    "layer.compile()": each_block,
    "torch.compile(layer)": wrapped_blocks,
    "torch.compile(model)": torch.compile,
    "model.compile()": lambda model, **options: model.compile(**options) or model,
    "a compiled step": in_a_step,
}
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def pair(family):
    if family in ("Wan", "Flux"):
        return test_diffusers.sample(test_diffusers.WAN if family == "Wan" else test_diffusers.FLUX)[0]
    if family in ("T5", "Bart"):
        return test_encoder_decoders.build(family)
    return (build if family == "llama" else test_hybrids.build)(family).float()


def step(mesh, family, run, model, stock, size):
    if family in ("Wan", "Flux"):
        inputs = test_diffusers.inputs_for(stock, h=3 + size)
        test_diffusers.assert_same(mesh, run, stock, inputs)
        return model.zero_grad(), stock.zero_grad()
    batch = (  # a decoder of under 16 tokens gets its masks whole, and so has other graphs
        two_sequences(stock, 27 + 4 * size, True) if family in ("T5", "Bart") else text("packed", length=19 + 4 * size)
    )
    stock_batch = None
    if family not in ("T5", "Bart", "llama"):  # their stock code lets documents see each other
        batch = text(length=19 + 4 * size)
    run.zero_grad = model.zero_grad
    return assert_same_step(run, stock, mesh, batch, stock_batch, slack=3)


def _graphs(mesh, family, entry, backend, first=False, **options):
    """Return the number of graphs after each of four lengths."""
    stock, counting, counts = pair(family), Counting(backend), []
    model, fullgraph = copy.deepcopy(stock), options.pop("fullgraph", True)
    if first:
        ENTRIES[entry](model, backend=counting, fullgraph=fullgraph)
    run = seqpar.parallelize(model, mesh=mesh, **options)
    run = model if first else ENTRIES[entry](model, backend=counting, fullgraph=fullgraph)
    with warnings.catch_warnings(action="error", category=SeqparWarning):
        for size in range(4 if backend != "inductor" else 2):
            step(mesh, family, run, model, stock, size)
            counts.append(counting.graphs)
    return counts


def assert_compiled_once(results):
    for counts in results:
        assert counts[0] > 0
        assert counts[1] == counts[-1], "a later length took a graph of its own"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "Wan"])
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.sample(2)
def test_each_way_to_ask_compiles_the_blocks_for_all_lengths(pool, entry, family, backend):
    assert_compiled_once(pool.run(2, _graphs, family, entry, backend))


def test_inductor_gives_the_gradients_of_one_device(pool):
    assert_compiled_once(pool.run(2, _graphs, "llama", "torch.compile(model)", "inductor"))


@pytest.mark.parametrize("family", ["llama", "Wan"])
@pytest.mark.parametrize("entry", ["layer.compile()", "torch.compile(layer)"])
@pytest.mark.sample(1)
def test_blocks_may_be_compiled_before_the_model_is_split(pool, entry, family):
    assert_compiled_once(pool.run(2, _graphs, family, entry, "aot_eager", True))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["Flux", "T5", "Bart"])
@pytest.mark.sample(1)
def test_joined_sequences_and_square_masks_compile(pool, family, backend):
    assert_compiled_once(pool.run(2, _graphs, family, "compile_blocks", backend))


SAVING = {
    "tiles": Settings(tile_layers=8, tile_loss=8, checkpoint="keep_output"),
    "leanest": Settings(tile_layers=8, tile_loss=8, checkpoint="two_level"),
    "keep_attention": Settings(checkpoint="keep_attention"),
    "layers": Settings(checkpoint="layers"),
    "auto": "auto",
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("family", "saving"), [*(("llama", name) for name in SAVING), ("Wan", "keep_attention")])
@pytest.mark.sample(1)
def test_blocks_that_save_memory_are_compiled(pool, family, saving, backend):
    for counts in pool.run(2, _graphs, family, "compile_blocks", backend, save_memory=SAVING[saving]):
        assert counts[0] > 0
        assert counts[-2] == counts[-1] or backend == "inductor"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["lfm2", "qwen3_next"])
@pytest.mark.sample(1)
def test_a_hybrid_is_compiled_around_its_recurrences(pool, family, backend):
    for counts in pool.run(2, _graphs, family, "compile_blocks", backend, fullgraph=False):
        assert counts[0] > 2
        assert counts[-2] == counts[-1] or backend == "inductor"


def _eager(mesh, family):
    stock = pair(family)
    name, block = ("model.layers.0", None) if family != "Wan" else ("blocks.0", stock.blocks[0])
    if family == "Wan":
        block.ffn.register_forward_hook(lambda module, args, y: y if y.sum() > 0 else -y)
    plan = {f"{name}.mlp": "gather"} if family == "llama" else None
    for fullgraph in (False, True)[family == "lfm2" :]:
        model = seqpar.parallelize(copy.deepcopy(stock), plan=plan, mesh=mesh)
        seqpar.compile_blocks(model, backend=(counting := Counting("eager")), fullgraph=fullgraph)
        with (pytest.raises if fullgraph else pytest.warns)(
            SeqparError if fullgraph else SeqparWarning, match=f"{name} cannot be compiled as one graph"
        ):
            step(mesh, family, model, model, stock, 0)
        assert counting.graphs or fullgraph


@pytest.mark.parametrize("family", ["llama", "lfm2", "Wan"])
def test_a_block_that_stays_eager_is_named_and_refused_under_fullgraph(pool, family):
    pool.run(2, _eager, family)


def _own_kernel(mesh, family):
    counting, calls = Counting("eager"), []
    compiled = torch.compile(lambda: torch.zeros(1).sin(), backend=counting)

    def kernel_of_ours(*args, **kwargs):
        calls.append(as_own_kernel(compiled)())
        return attend(*args, **kwargs)

    stock, attend = pair(family), KERNELS["tiled"].attend
    plan = {"model.layers.*.mlp": "gather"} if family == "llama" else None
    model = seqpar.parallelize(copy.deepcopy(stock), kernel="tiled", route="ulysses", plan=plan, mesh=mesh)
    with mock.patch.object(KERNELS["tiled"], "attend", kernel_of_ours):
        step(mesh, family, model, model, stock, 0)
    return len(calls), counting.graphs


@pytest.mark.parametrize("family", ["llama", "Wan"])
@pytest.mark.sample(1)
def test_our_own_kernels_stay_compiled_in_a_block_that_is_forced_eager(pool, family):
    assert all(calls > 0 and graphs > 0 for calls, graphs in pool.run(2, _own_kernel, family))


def keeping_in(kept):
    return lambda module, args, y: kept.extend([args[0], y])


def _hooked(mesh, family):
    stock, kept = pair(family), ([], [])
    model = seqpar.compile_blocks(seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), backend="aot_eager")
    step(mesh, family, model, model, stock, 0)
    for each, own in zip((model, stock), kept, strict=True):
        parts = [x.ffn for x in each.blocks] if family == "Wan" else [x.mlp for x in each.model.layers]
        parts[1].register_forward_hook(lambda module, args, y: 3 * y)
        first = each.blocks[0].norm1 if family == "Wan" else each.model.layers[0].input_layernorm
        first.register_forward_hook(keeping_in(own))
    step(mesh, family, model, model, stock, 0)
    torch.testing.assert_close(*([x.flip(1) for x in own] for own in kept), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "Wan"])
@pytest.mark.sample(1)
def test_a_block_with_a_hook_does_not_take_the_graph_of_one_without(pool, family):
    pool.run(2, _hooked, family)


def _torchs_layer(mesh):
    stock, layout = nn.TransformerEncoderLayer(12, 3, 16, 0.0, batch_first=True).double(), seqpar.Layout(13, mesh=mesh)
    wrapped = seqpar.wrap(copy.deepcopy(stock))
    compiled = torch.compile(wrapped, backend="aot_eager", fullgraph=True)
    assert_same(
        mesh,
        stock,
        torch.randn(2, 13, 12).double(),
        layout,
        lambda _, x, layout: compiled(x, layout=layout),
        lambda m, x: m(x),
        wrapped=wrapped,
    )


def test_a_wrapped_layer_of_torchs_is_one_graph(pool):
    pool.run(2, _torchs_layer)
