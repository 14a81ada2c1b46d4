import warnings
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from seqpar.kernels import sdpa
from tests.integrations.families import (
    CAUSAL,
    GROUPED,
    NO_DROPOUT,
    SMALL,
    VOCAB,
    assert_same_step,
    build,
    from_config,
    text,
    tokens_at,
    twins,
)
from tests.pool import on_every_mesh


def _tokens_per_layer(model, stack):
    return tokens_at(*model.get_submodule(stack))


def _causal(mesh, family):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model, stock = twins(build(family), mesh)
    assert list(model.state_dict()) == list(stock.state_dict())
    embedded = tokens_at(model.get_input_embeddings())
    for kind in ("plain", "left", "right", "holes", "packed"):
        assert_same_step(model, stock, mesh, text(kind))
    model.gradient_checkpointing_enable()
    assert_same_step(model, stock, mesh, text("packed", length=12))
    return embedded[:5]


@on_every_mesh
@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.sample(2)
def test_causal_families_match_one_device_and_never_hold_the_whole_sequence(pool, family, ranks):
    assert pool.run(ranks, _causal, family) == [
        [size] * 5 for size in {2: [6, 5], 3: [4, 4, 3], 4: [3, 3, 3, 2]}[ranks]
    ]


def _rope(mesh, parameters):
    model, stock = twins(
        build("llama", max_position_embeddings=8, rope_parameters={"rope_theta": 100.0} | parameters), mesh
    )
    for length in (10, 16, 8, 5):
        assert_same_step(model, stock, mesh, text(length=length))


@on_every_mesh
@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 4.0,
            "short_factor": [1.0, 1.1],
            "long_factor": [3.0, 7.0],
            "original_max_position_embeddings": 8,
        },
    ],
    ids=["dynamic", "longrope"],
)
@pytest.mark.sample(1)
def test_rope_scales_by_the_whole_length(pool, parameters, ranks):
    pool.run(ranks, _rope, parameters)


def _heads(mesh, family, head, label_shape):
    settings = NO_DROPOUT if family == "bert" else {"classifier_dropout": 0.0}
    model, stock = twins(build(family, head, num_labels=3, **settings), mesh)
    seen = _tokens_per_layer(model, "bert.encoder.layer" if family == "bert" else "model.layers")
    for kind in ("plain", "right"):
        batch = text(kind) | {"labels": torch.randint(3, label_shape)}
        if family == "bert":
            batch["token_type_ids"] = torch.randint(2, (2, 11))
        elif kind == "right":
            batch["input_ids"] *= batch["attention_mask"]
        assert_same_step(model, stock, mesh, batch)
    assert len(seen) == 4
    assert max(seen) <= 6


@on_every_mesh
@pytest.mark.parametrize(
    ("family", "head", "label_shape"),
    [
        ("bert", "AutoModelForMaskedLM", (2, 11)),
        ("bert", "AutoModelForSequenceClassification", (2,)),
        ("llama", "AutoModelForSequenceClassification", (2,)),
        ("llama", "AutoModelForTokenClassification", (2, 11)),
    ],
)
@pytest.mark.sample(2)
def test_encoders_and_classification_heads(pool, family, head, label_shape, ranks):
    pool.run(ranks, _heads, family, head, label_shape)


VISION = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4}


def _vit(mesh):
    config = AutoConfig.for_model("vit", image_size=12, num_labels=3, initializer_range=0.2, **VISION)
    model, stock = twins(from_config(config, "AutoModelForImageClassification"), mesh)
    seen = _tokens_per_layer(
        model, next(name for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList))
    )
    assert_same_step(
        model, stock, mesh, {"pixel_values": torch.randn(2, 3, 12, 12).double(), "labels": torch.tensor([0, 2])}
    )
    larger = {
        "pixel_values": torch.randn(1, 3, 16, 20).double(),
        "labels": torch.tensor([1]),
        "interpolate_pos_encoding": True,
    }
    assert_same_step(model, stock, mesh, larger)
    assert max(seen[:2]) <= 5


@on_every_mesh
@pytest.mark.sample(2)
def test_vit(pool, ranks):
    pool.run(ranks, _vit)


def _vision_language(mesh, family):
    image, vision = VOCAB - 1, VISION | {"image_size": 8}
    if family == "llava":
        settings = {
            "text_config": SMALL | GROUPED | {"model_type": "llama"},
            "vision_config": vision | {"model_type": "clip_vision_model"},
        }
    else:
        settings = {"text_config": SMALL | CAUSAL["gemma3_text"], "vision_config": vision, "mm_tokens_per_image": 4}
    stock = from_config(
        AutoConfig.for_model(family, image_token_index=image, **settings), "AutoModelForImageTextToText"
    )
    for parameter in stock.model.multi_modal_projector.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    model, stock = twins(stock, mesh)
    seen = _tokens_per_layer(model, "model.language_model.layers")
    batch = text() | {"pixel_values": torch.randn(2, 3, 8, 8).double()}
    batch["input_ids"][:, 3:7] = image  # shards end after 6 tokens on two ranks, and after 4 on three
    if family == "gemma3":  # its image tokens see each other both ways
        batch["token_type_ids"] = (batch["input_ids"] == image).long()
    with mock.patch.object(sdpa, "Q_BLOCK", 1):  # Gemma's mask is evaluated tile by tile
        assert_same_step(model, stock, mesh, batch)
    assert max(seen) <= 6


@on_every_mesh
@pytest.mark.parametrize("family", ["llava", "gemma3"])
@pytest.mark.sample(2)
def test_an_image_may_straddle_a_shard_edge(pool, family, ranks):
    pool.run(ranks, _vision_language, family)
