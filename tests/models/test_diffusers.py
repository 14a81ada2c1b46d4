"""Transformers of diffusers, against the stock model on one device."""

import copy
import pickle
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

import seqpar
from seqpar import SeqparError, SeqparWarning
from seqpar.collectives.moves import Pieces
from seqpar.models.blocks import blocks_in
from seqpar.tools.check.diffusers import inputs_for, load_target, table, tiny_model
from tests.pool import Ranks

diffusers = pytest.importorskip("diffusers")

WAN, FLUX, QWEN = "WanTransformer3DModel", "FluxTransformer2DModel", "QwenImageTransformer2DModel"
HUNYUAN, LTX, PER_TOKEN = "HunyuanVideoTransformer3DModel", "LTXVideoTransformer3DModel", "Wan, a timestep per token"
NAMED = [
    *(WAN, PER_TOKEN, FLUX, "Flux2Transformer2DModel", QWEN, HUNYUAN, LTX),
    *("CogVideoXTransformer3DModel", "SD3Transformer2DModel", "CosmosTransformer3DModel"),
]


def sample(name, **sizes):
    model = tiny_model(WAN if name == PER_TOKEN else name)
    inputs = inputs_for(model, **sizes)
    if name == PER_TOKEN:
        inputs["timestep"] = torch.randint(1000, (2, inputs["hidden_states"][0, 0].numel() // 4))
    return model, inputs


def assert_near(got, expected, scale=None, what=""):
    scale = expected.abs().max() if scale is None else scale
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * float(scale), msg=lambda text: f"{what}: {text}")


def assert_same(mesh, split, stock, inputs, around=nullcontext, is_averaged=False, is_compiled=False):
    given = [inputs | {"hidden_states": inputs["hidden_states"].clone().requires_grad_()} for _ in range(2)]
    with around():
        got, expected = split(**given[0]), stock(**given[1])
        assert type(got) is type(expected)
        assert type(got[0]) is torch.Tensor
        assert_near(got[0], expected[0])
        upstream = torch.randn_like(expected[0])
        got[0].backward(upstream)
        expected[0].backward(upstream)
    assert_near(*(each["hidden_states"].grad for each in given))
    largest = max(p.grad.abs().max() for p in stock.parameters() if p.grad is not None)
    for (name, p), whole in zip(split.named_parameters(), stock.parameters(), strict=True):
        if is_compiled and whole.grad is None:  # torch gives a graph's unused outputs a gradient of zeros
            assert p.grad is None or not (p.grad.full_tensor() if is_averaged else p.grad).any(), name
            continue
        assert (p.grad is None) == (whole.grad is None), name
        if p.grad is not None:
            mean = (
                p.grad.full_tensor() if is_averaged else seqpar.collectives.all_reduce(p.grad, mesh=mesh) / mesh.sp_size
            )
            assert_near(mean, whole.grad, whole.grad.abs().max() + 0.01 * largest, name)


def _exact(mesh, name, **sizes):
    stock, inputs = sample(name, **sizes)
    with warnings.catch_warnings(action="error", category=SeqparWarning):
        split = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh)
        assert_same(mesh, split, stock, inputs)
    assert not [
        name for name, entry in seqpar.explain(split, quiet=True).items() if entry.style == "gather" and "block" in name
    ]


@pytest.mark.sample(2)
@pytest.mark.parametrize("ranks", [2, 3, Ranks(3, ring=3), Ranks(4, ring=2)], ids=str)
@pytest.mark.parametrize("name", NAMED)
def test_outputs_and_gradients_are_one_devices(pool, ranks, name):
    pool.run(ranks, _exact, name)


@pytest.mark.parametrize("name", [WAN, FLUX])
def test_a_rank_may_be_left_with_no_tokens(pool, name):
    pool.run(4, _exact, name, f=1, h=1, w=3, t=2)


def saved_bytes(model, inputs):
    tables = [x for module in model.modules() for x in vars(module).values() if isinstance(x, torch.Tensor)]
    weights, saved = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers(), *tables)}, {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(**inputs)
    return sum(storage.nbytes() for place, storage in saved.items() if place not in weights)


def _share(mesh, name):
    is_video = "3D" in name or name == PER_TOKEN
    stock, inputs = sample(name, **({"h": 13, "w": 17} if is_video else {"h": 31, "w": 35}))
    return saved_bytes(seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), inputs) / saved_bytes(stock, inputs)


@pytest.mark.sample(2)
@pytest.mark.parametrize("ranks", [2, 3, Ranks(2, ring=2)], ids=str)
@pytest.mark.parametrize("name", NAMED)
def test_a_rank_saves_its_share_of_the_activations(pool, ranks, name):
    assert max(pool.run(ranks, _share, name)) <= 1.2 / ranks


def _with(mesh, name, feature):
    from peft import LoraConfig

    stock, inputs = sample(name)
    if "LoRA" in feature:
        stock.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    split = seqpar.parallelize(copy.deepcopy(stock), feature == "save_memory", mesh=mesh)
    if "checkpointing" in feature:
        split.enable_gradient_checkpointing()
    if "compiled" in feature:
        seqpar.compile_blocks(split, backend="aot_eager", fullgraph=True)
    if "FSDP2" in feature:
        devices = DeviceMesh.from_group(mesh.sp_group, "cpu")
        for module in (*blocks_in(split).values(), split):
            fully_shard(module, mesh=devices)
    if feature == "gathered":
        split = seqpar.parallelize(split, plan={next(iter(blocks_in(split))): "gather"}, mesh=mesh)
    if feature == "pickled":
        split = seqpar.parallelize(pickle.loads(pickle.dumps(split)), mesh=mesh)
    assert_same(mesh, split, stock, inputs, is_averaged="FSDP2" in feature, is_compiled="compiled" in feature)
    if "checkpointing" in feature and "FSDP2" not in feature:
        assert saved_bytes(split, inputs) < saved_bytes(stock, inputs) / 4


FEATURES = ["LoRA", "checkpointing", "save_memory", "FSDP2", "LoRA, checkpointing, FSDP2", "gathered", "pickled"]


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", [PER_TOKEN, FLUX, QWEN, HUNYUAN, LTX])
@pytest.mark.parametrize("feature", FEATURES)
def test_training_features_keep_it_exact(pool, name, feature):
    pool.run(2, _with, name, feature)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("feature", ["compiled, LoRA, checkpointing, FSDP2", "compiled"])
def test_compiled_blocks_are_exact(pool, name, feature):
    pool.run(2, _with, name, feature)


def _backend(mesh, name, backend):
    from diffusers.models import attention_dispatch as dispatch

    stock, inputs = sample(name)
    split, seen = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), []
    if backend == "flex":
        with torch.no_grad(), dispatch.attention_backend("flex"):
            return assert_near(split(**inputs)[0], stock(**inputs)[0])
    if backend != "flash":
        return assert_same(mesh, split, stock, inputs, lambda: dispatch.attention_backend(backend))

    def flash(q, k, v, softmax_scale=None, **_):
        assert type(q) is torch.Tensor
        seen.append((q.shape[1], q.shape[2]))
        scores = torch.einsum("bqnh,bknh->bnqk", q, k) * (softmax_scale or q.shape[3] ** -0.5)
        return torch.einsum("bnqk,bknh->bqnh", scores.softmax(-1), v)

    with (
        mock.patch.object(dispatch, "flash_attn_func", flash),
        mock.patch.object(dispatch, "_check_attention_backend_requirements"),
    ):
        assert_same(mesh, split, stock, inputs, lambda: dispatch.attention_backend("flash"))
    assert seen[0] == (175 if name == WAN else 46, 1)  # all tokens, and one of two heads


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", [WAN, FLUX])
@pytest.mark.parametrize("backend", ["flash", "flex", "_native_math"])
def test_the_attention_back_end_is_kept(pool, name, backend):
    pool.run(2, _backend, name, backend)


def _collectives(mesh, layers):
    stock = type(tiny_model(WAN)).from_config(table()[WAN]["config"] | {"num_layers": layers})
    model, inputs = seqpar.parallelize(stock, mesh=mesh), inputs_for(stock)
    assert seqpar.explain(model, quiet=True)["blocks.0"].style == "shard"
    with mock.patch.object(Pieces, "all_gather", autospec=True, side_effect=Pieces.all_gather) as gathers:
        model(**inputs)
    plan = seqpar.explain(model, quiet=True)
    return gathers.call_count, plan["blocks.0.attn1"].style, plan["blocks.0.attn2"].style


def test_cross_attention_to_the_prompt_sends_nothing_and_only_the_output_is_gathered(pool):
    assert pool.run(2, _collectives, 3) == [(1, "exchange", "shard")] * 2


def _pipeline(mesh):
    vae = diffusers.AutoencoderKLWan(base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(None, None, vae=vae, scheduler=scheduler, transformer=tiny_model(WAN))
    pipe.set_progress_bar_config(disable=True)
    prompts = {name: torch.randn(1, 5, 16) for name in ("prompt_embeds", "negative_prompt_embeds")}
    settings = prompts | {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 3, "output_type": "latent"}
    expected = pipe(**settings, generator=torch.Generator().manual_seed(1)).frames
    pipe.transformer = seqpar.parallelize(pipe.transformer, mesh=mesh)
    with torch.inference_mode():
        assert_near(pipe(**settings, generator=torch.Generator().manual_seed(1)).frames, expected)
    with pytest.raises(SeqparError, match="one seed on all ranks"):
        pipe(**settings, generator=torch.Generator().manual_seed(mesh.sp_rank))
    model, inputs = pipe.transformer, inputs_for(pipe.transformer)
    with pytest.raises(SeqparError, match="same noise and timesteps"):
        model(**inputs | {"timestep": inputs["timestep"] + mesh.sp_rank})


def test_a_pipeline_gives_one_devices_result_and_other_noise_is_refused(pool):
    pool.run(2, _pipeline)


def _hooked(mesh, name):
    hooks = {
        "roll": lambda module, args, y: y + y.roll(1, 1),
        "mean": lambda module, args, y: y - y.mean(1, keepdim=True),
        "length": lambda module, args, y: y * (torch.arange(y.shape[1]) / y.shape[1])[:, None],
        "in place": lambda module, args, y: (y[:, -2:].add_(1), y)[1],
        "one token": lambda module, args, y: (y[:, 100].mul_(2), y)[1],
        "assignment": lambda module, args, y: (y.__setitem__((slice(None), slice(80, 95)), 0.5), y)[1],
        "every other": lambda module, args, y: y + y[:, ::2].sum(1, keepdim=True) / 50,
        "value": lambda module, args, y: y / float(y.detach().abs().max()),
    }
    stock, inputs = sample(WAN)
    stock.blocks[0].ffn.register_forward_hook(hooks[name])
    assert_same(mesh, seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), stock, inputs)


@pytest.mark.parametrize(
    "name", ["roll", "mean", "length", "in place", "one token", "assignment", "every other", "value"]
)
@pytest.mark.sample(2)
def test_a_users_hook_acts_as_on_one_device(pool, name):
    pool.run(3, _hooked, name)


def _counted(mesh):
    stock, inputs = sample(FLUX, h=15, w=15)
    counts = []
    for model in (seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), stock):
        with FlopCounterMode(display=False) as counter:
            model(**inputs)[0].sum().backward()
        counts.append(counter.get_total_flops())
    return counts[0] / counts[1]


def test_a_dispatch_mode_sees_a_ranks_share_of_both_passes(pool):
    assert pool.run(2, _counted) == pytest.approx([0.5, 0.5], abs=0.05)


def _dropout(mesh):
    model, inputs = sample(WAN, f=4)
    model.blocks[0].ffn.net[1].p, dropped = 0.5, []
    model.blocks[0].ffn.net[1].register_forward_hook(lambda module, args, y: dropped.append((y == 0).tolist()))
    seqpar.parallelize(model, mesh=mesh)(**inputs)
    return dropped[0]


def test_dropout_differs_between_the_ranks_tokens(pool):
    dropped = torch.tensor(pool.run(2, _dropout)[0])
    assert 0.4 < (dropped[:, :70] != dropped[:, 70:]).float().mean() < 0.6


def _checked(mesh, name):
    # SanaWM takes the attention of a float32 model in bfloat16, and flex attention has no backward pass on the CPU.
    model = tiny_model(name).eval().to(torch.float64 if "SanaWM" in name else torch.float32)
    return str(seqpar.check(model.requires_grad_("FAR" not in name), mesh=mesh))


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", table())
def test_check_finds_every_class_exact(pool, name):
    # Kandinsky 5 rounds to bfloat16. A rank's gradients have the number of ranks as a factor, and 2 rounds as 1 does.
    assert pool.run(2 if "Kandinsky5" in name else 3, _checked, name)[0].splitlines()[1].split()[2] == "exact"


def test_check_takes_a_class_a_folder_or_a_pipelines_folder(tmp_path):
    stock = tiny_model(FLUX, {"guidance_embeds": True})
    stock.save_pretrained(tmp_path / "transformer")
    for target in (tmp_path, tmp_path / "transformer"):
        model, _, said = load_target(str(target), None, 10**6)
        assert torch.equal(model.proj_out.weight, stock.proj_out.weight), said
    shrunk, _, said = load_target(str(tmp_path), None, 10)
    assert shrunk.config.guidance_embeds
    assert "shrunk" in said
    assert type(load_target(FLUX, None, 10)[0]) is type(stock)
    assert load_target(str(tmp_path / "absent"), None, 10) is None
