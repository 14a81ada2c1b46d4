"""A config of the same architecture that is small enough for a laptop."""

import copy
from typing import Any

HEADS, HEAD_SIZE, VOCAB, EXPERTS = 4, 16, 256, 4
HIDDEN = HEADS * HEAD_SIZE
# The side of a patch in pixels, and of an image in patches.
PATCH, PATCHES = 4, 12
_LISTS_OF_LAYERS = "fullatt_block_indexes deepstack_visual_indexes vision_feature_layers vision_feature_layer"

_LAYERS = (
    "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers num_blocks depth"
)
_HEADS = "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"
# Each size goes down to at most this.
_AT_MOST = {
    HIDDEN: "hidden_size n_embd n_embed d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size mamba_d_ssm out_hidden_size projection_dim input_embedding_size output_embedding_size",
    96: "intermediate_size ffn_dim ffn_hidden_size n_inner d_inner d_ff dff hidden_dim decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size mlp_dim prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank",
    HEAD_SIZE: "head_dim d_head kv_channels v_head_dim global_head_dim swa_head_dim swa_v_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim index_head_dim attention_head_dim mamba_d_state ssm_state_size state_size "
    "hidden_size_per_layer_input mamba_chunk_size chunk_size indexer_head_dim d_kv",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim indexer_budget",
    # Windows must be shorter than the sequences that are tried, or they would hide nothing.
    6: "sliding_window attention_chunk_size local_attention attention_window_size sliding_window_size "
    "index_topk floor_scale",
    EXPERTS: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num linear_num_key_heads "
    "linear_num_value_heads linear_num_heads index_n_heads indexer_n_heads swa_num_attention_heads",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts swa_num_key_value_heads",
    1: "n_group num_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups "
    "moe_layer_start_index num_expert_group",
    0: "num_nextn_predict_layers num_mtp_layers",
    VOCAB: "vocab_size vocab_size_per_layer_input entity_vocab_size encoder_hash_byte_group_vocab decoder_vocab_size",
}
# Some default configs leave these unset, although their models need them.
_DERIVED = {"head_dim": HEAD_SIZE, "num_key_value_heads": HEADS, "num_experts_per_tok": 2, "n_routed_experts": EXPERTS}
_LIMITS = {name: limit for limit, names in _AT_MOST.items() for name in names.split()}


def shrink(config: Any) -> Any:
    """Keeps every switch and each kind of layer, and cuts widths, counts and windows."""
    return type(config).from_dict(_shrunk(copy.deepcopy(config.to_dict())))


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    def number(names: str) -> int | None:
        return next((settings[name] for name in names.split() if type(settings.get(name)) is int), None)

    heads, layers = number(_HEADS), number(_LAYERS)
    per_layer = [value for value in settings.values() if isinstance(value, list) and len(value) == layers]
    kinds = [
        tuple(str(values[i]) for values in per_layer if len(set(map(str, values))) < 4) for i in range(layers or 0)
    ]
    # The first layer of each kind; and two at least, so that one layer's output is another's input.
    kept = sorted({kinds.index(kind) for kind in kinds} | set(range(min(2, len(kinds)))))
    # A layer that shares keys and values takes those of an earlier one of its kind.
    shared = kept if settings.get("num_kv_shared_layers") else []
    kept, settings = kept + shared, settings | ({"num_kv_shared_layers": len(shared)} if shared else {})
    special = sorted(
        {value for name, value in settings.items() if _is_token(name) and type(value) is int and value >= VOCAB}
    )

    small: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith(("_config", "encoder", "decoder")):
            value = _shrunk(value) if name != "per_layer_config" else {}
        elif isinstance(value, list) and len(value) == layers:
            value = [value[i] for i in kept]
        if type(value) is int and name in _LAYERS.split():
            value = min(value, len(kept))
        elif type(value) is int and name in _HEADS.split():
            value = HEADS
        elif type(value) is int and name in (
            "num_key_value_heads",
            "num_kv_heads",
            "kv_n_heads",
            "num_global_key_value_heads",
        ):
            value = HEADS if value == heads else min(value, 2)
        elif _is_token(name) and value is not None:
            value = value[0] if isinstance(value, list) else value
            value = VOCAB - 1 - special.index(value) if value in special else min(value, VOCAB - 1)
        elif name in _LIMITS and isinstance(value, int | list):
            value = (
                [x and min(x, _LIMITS[name]) for x in value] if isinstance(value, list) else min(value, _LIMITS[name])
            )
        small[name] = value
    _reconcile(small)
    _reconcile_towers(small)
    return small


def _is_token(name: str) -> bool:
    return name.endswith(("token_id", "token_index"))


def _reconcile(small: dict[str, Any]) -> None:
    """Settings that must fit the new sizes."""
    for name in ("quantization_config", "dtype", "torch_dtype", "qk_head_dim", "hybrid_layer_ids", "index_layers"):
        small.pop(name, None)
    if small.get("qk_rope_head_dim") and small.get("head_dim"):
        small["head_dim"] = small["qk_rope_head_dim"] if "kv_lora_rank" in small else small["head_dim"]
    for name, value in _DERIVED.items():
        if name in small and small[name] is None:
            small[name] = value
    if small.get("attn_layer_period"):
        small |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if "attn_layer_indices" in small:
        small["attn_layer_indices"] = [1]
    for heads, size in (
        ("mamba_n_heads", "mamba_d_head"),
        ("mamba_num_heads", "mamba_head_dim"),
        ("n_mamba_heads", "mamba_headdim"),
    ):
        if heads in small:
            small[heads] = HEADS
            small[size] = (small.get("mamba_d_ssm") or small.get("mamba_expand", 2) * HIDDEN) // HEADS
    if small.get("index_kpool") and "index_topk" in small:
        small["index_topk"] = small["index_kpool"]
    if "n_mamba_heads" in small and "attention_hidden_size" in small:  # its attention also reads the embeddings
        small |= {"attention_hidden_size": 2 * HIDDEN, "attention_head_dim": 2 * HEAD_SIZE}
    if "expand" in small and "num_heads" in small:
        small["head_dim"] = small["expand"] * HIDDEN // HEADS
    ropes = small.get("rope_parameters") or {}
    for rope in (ropes, *(value for value in ropes.values() if isinstance(value, dict))):
        if "partial_rotary_factor" in rope and rope["partial_rotary_factor"] < 1:
            rope["partial_rotary_factor"] = small["partial_rotary_factor"] = 0.5
        pairs = int((small.get("head_dim") or HEAD_SIZE) * rope.get("partial_rotary_factor", 1)) // 2
        for name in {"short_factor", "long_factor"} & rope.keys():
            rope[name] = rope[name][:pairs]
        if "mrope_section" in rope:
            rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def _reconcile_towers(small: dict[str, Any]) -> None:
    """Make images a few small patches, and sounds short."""
    if type(patch := small.get("patch_size")) is int and ("vocab_size" not in small or "image_size" in small):
        small["patch_size"] = min(patch, PATCH)
        if type(small.get("image_size")) is int:
            small["image_size"] = small["patch_size"] * PATCHES
        if type(small.get("window_size")) is int and small["window_size"] % patch == 0:
            small["window_size"] = small["patch_size"] * min(small["window_size"] // patch, 4)
    if "num_mel_bins" in small and "max_source_positions" in small:
        small["max_source_positions"] = min(small["max_source_positions"], 24)
    for name in _LISTS_OF_LAYERS.split():
        if isinstance(small.get(name), list | tuple):
            small[name] = list(dict.fromkeys(max(min(x, 1), -2) for x in small[name] if type(x) is int))
    sight, text = small.get("vision_config") or {}, small.get("text_config") or {}
    # Models with three axes of positions have a default for their shares that fits only the real size of a head.
    if "spatial_merge_size" in sight and "rope_type" in (rope := text.get("rope_parameters") or {}):
        rope.setdefault("mrope_section", [])
        _reconcile(text)
    for name in small.keys() & {"text_hidden_size", "vision_output_dim", "projector_input_dim", "projector_output_dim"}:
        small[name] = small[name] and min(small[name], HIDDEN)
    if "pixel_shuffle_ratio" in small:  # its projector takes the tower's output as `intermediate_size`
        small["intermediate_size"] = int(HIDDEN / small["pixel_shuffle_ratio"] ** 2)
    if "projector_patch_to_query_dict" in small:
        small["projector_patch_to_query_dict"] = {PATCHES**2: 8}
        small["max_value_projector_patch_to_query_dict"] = 8
    if "mm_tokens_per_image" in small:
        small["mm_tokens_per_image"] = min(small["mm_tokens_per_image"], 4)
    if "image_grid_pinpoints" in small:
        side = PATCH * PATCHES
        small["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side]]
