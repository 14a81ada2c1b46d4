import copy
import errno
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqpar
from seqpar import Layout, SeqparError, memory
from seqpar.memory import offloading
from tests.reference import assert_near, leaves


def gradients(y, *inputs):
    return [y, *torch.autograd.grad((y * torch.arange(y.numel()).view_as(y).sin()).sum(), inputs)]


def assert_all_near(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert_near(a, b)


@pytest.mark.parametrize(("shape", "dim"), [((2, 11, 6), -2), ((11, 2, 6), 0), ((11, 6), 0), ((2, 0, 6), 1)])
def test_a_tiled_module_is_exact_and_keeps_only_its_input(shape, dim):
    plain = nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(6), nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 4)).double()
    tiled, (x,), saved = memory.tile(copy.deepcopy(plain), 4, dim=dim), leaves(torch.randn(shape).double()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        y = tiled(x)
    assert saved == [x.shape]
    assert_all_near(gradients(y, x, *tiled.parameters()), gradients(plain(x.clone()), x, *plain.parameters()))


def test_tiles_under_autocast_give_every_weight_its_gradient():
    plain, x = nn.Linear(8, 8), torch.randn(1, 9, 8)
    tiled = memory.tile(copy.deepcopy(plain), 2)
    with torch.autocast("cpu", torch.bfloat16):
        outs = [tiled(x), plain(x)]
    assert outs[0].dtype == torch.bfloat16
    sum(outs).sum().backward()
    assert_near(tiled.weight.grad, plain.weight.grad, torch.bfloat16)


def test_the_loss_in_tiles_is_the_loss():
    head, (hidden,), targets = nn.Linear(6, 13).double(), leaves(torch.randn(2, 11, 6).double()), torch.arange(22) % 13
    targets[:5] = -100
    got = memory.cross_entropy(head, hidden, targets.view(2, 11), after=torch.tanh, tokens=4)
    expected = F.cross_entropy(head(hidden).tanh().flatten(0, 1), targets, reduction="none").view(2, 11)
    assert_all_near(gradients(got, hidden, *head.parameters()), gradients(expected, hidden, *head.parameters()))


def test_what_tiles_would_get_wrong_is_refused():
    x, hooked, scale = torch.randn(1, 9, 4), nn.Sequential(nn.Linear(4, 4)), torch.ones(4, requires_grad=True)
    hooked[0].register_forward_hook(lambda *_: None)
    targets = torch.zeros(1, 9).long()
    for call, message in [
        (lambda: memory.tile(hooked)(x), "forward hooks"),
        (lambda: memory.cross_entropy(hooked[0], x, targets), "losses in place of logits"),
        (lambda: memory.cross_entropy(nn.Linear(4, 4), x, targets[0]), r"int64 \[B, S\]"),
        (
            lambda: memory.cross_entropy(nn.Linear(4, 4), x, targets, after=scale.mul, tokens=2).sum().backward(),
            "no grad",
        ),
        (lambda: memory.tile(nn.Bilinear(4, 4, 4))(x, x), "takes one tensor"),
        (lambda: memory.tile(nn.Flatten(), 2)(x), "tokens in dim 1"),
        (lambda: memory.tile(nn.BatchNorm1d(4), dim=0)(x[0]), "statistics span tokens"),
        (lambda: memory.Settings(tile_layers=0), "tile_layers=0"),
        (lambda: memory.Settings(checkpoint=True), "not one of off"),
    ]:
        with pytest.raises(SeqparError, match=message):
            call()


def _kept(mesh):
    layout, (x,) = Layout(9, mesh=mesh), leaves(torch.randn(1, 2, 9, 8).double())

    def block(x):
        for _ in range(2):
            x = F.dropout(seqpar.attention(x.sin(), x, x, layout, dropout_p=0.2).mul(2).tanh())
        return x

    torch.manual_seed(0)
    y = memory.checkpoint(block, layout.shard(x, 2), keep_attention=True)
    with torch.profiler.profile() as profile:
        first, second = (torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert not {"seqpar::qkv", "seqpar::out"} & {event.name for event in profile.events()}

    def total(step):
        torch.manual_seed(0)
        y = memory.checkpoint(block, layout.shard(x + step, 2), keep_attention=True)
        return seqpar.collectives.reduce(y.sum(), mesh=mesh)

    assert_near((total(1e-6) - total(-1e-6)) / 2e-6, seqpar.collectives.reduce(first.sum(), mesh=mesh), torch.float32)


def test_a_checkpoint_can_keep_attention(pool):
    pool.run(2, _kept)


def chain(x, layers):
    storages = []
    for layer in layers:
        x = layer(x.transpose(0, 1)).sin()
        storages.append(weakref.ref(x.untyped_storage()))
    return x, storages


def test_offloaded_activations_leave_memory_and_come_back_ahead_of_need(tmp_path):
    layers, (x,) = [torch.square] * 4, leaves(torch.rand(300, 400).double())
    with memory.offload(tmp_path):
        y, storages = chain(x, layers)
    assert [storage() is None for storage in storages] == [True, True, True, False]
    with mock.patch.object(offloading, "_read", wraps=offloading._read) as reads:
        reads_before = []
        y.grad_fn.register_hook(
            lambda *_: reads_before.append(offloading._disk_thread().submit(int).result() + reads.call_count)
        )
        assert_all_near(gradients(y, x), gradients(chain(x, layers)[0], x))
    assert (reads_before, reads.call_count) == ([2], 8)


def test_a_full_disk_is_named(tmp_path):
    full = mock.patch.object(offloading, "_write", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(SeqparError, match="No space left"), memory.offload(tmp_path):
        chain(torch.rand(300, 400, requires_grad=True), [torch.square] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("to_disk", [False, True])
def test_offload_from_a_device(tmp_path, to_disk):
    layers, (x,) = [torch.square] * 8, leaves(torch.rand(3000, 4000, device="cuda"))
    before = torch.cuda.memory_allocated()
    with memory.offload(tmp_path if to_disk else "host"):
        y, _ = chain(x, layers)
    assert torch.cuda.memory_allocated() - before < 3 * x.nbytes
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, chain(x, layers)[0])))
