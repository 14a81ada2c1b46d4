# For each transformer of diffusers: the settings of a tiny one, and inputs for any. Only `seqpar check` and the sweep
# read this; parallelize has no table.
#
# A size is a sum of products of numbers, config keys and f, h, w, t: frames, rows and columns of patches, text tokens.
# A tensor is `normal SIZES`, `ones SIZES`, `mask SIZES` (the last row ends in padding), `after COUNT SIZES` (true past
# the first COUNT), `below LIMIT SIZES` or `range [START] STOP`.
# A dtype may follow the first word, as in `mask:float32`.
_heads: &heads {num_attention_heads: 2, attention_head_dim: 8}
_base: &base {<<: *heads, num_layers: 2, in_channels: 4, out_channels: 4}
_time: &time {timestep: below 1000 2}
_fraction: &fraction {timestep: normal 2}

WanTransformer3DModel:
  config: &wan {<<: *base, attention_head_dim: 12, text_dim: 16, freq_dim: 16, ffn_dim: 32, rope_max_seq_len: 64}
  inputs: &wan_inputs
    {<<: *time, hidden_states: normal 2 in_channels f 2*h 2*w, encoder_hidden_states: normal 2 t text_dim}
ChronoEditTransformer3DModel: {config: *wan, inputs: *wan_inputs}
SkyReelsV2Transformer3DModel: {config: *wan, inputs: *wan_inputs}
WanVACETransformer3DModel:
  config: {<<: *wan, vace_layers: [0], vace_in_channels: 6}
  inputs: {<<: *wan_inputs, control_hidden_states: normal 2 vace_in_channels f 2*h 2*w}
WanAnimateTransformer3DModel:
  config: {<<: *wan, in_channels: 12, latent_channels: 4, image_dim: 16, motion_encoder_size: 8, motion_style_dim: 8,
    motion_encoder_channel_sizes: {"4": 8, "8": 8}, motion_dim: 4, motion_encoder_dim: 16, face_encoder_hidden_dim: 16,
    face_encoder_num_heads: 2, inject_face_latents_blocks: 2}
  inputs: {<<: *wan_inputs, hidden_states: normal 2 in_channels 5 2*h 2*w, encoder_hidden_states_image: normal 2 3 image_dim,
    pose_hidden_states: normal 2 latent_channels 4 2*h 2*w,
    face_pixel_values: normal 2 3 13 motion_encoder_size motion_encoder_size}
AnyFlowTransformer3DModel:
  config: *wan
  inputs: &any_flow {<<: *wan_inputs, hidden_states: normal 2 f in_channels 2*h 2*w, timestep: "below:float32 1000 2 f",
    r_timestep: "below:float32 1000 2 f"}
AnyFlowFARTransformer3DModel:
  config: *wan
  inputs: {<<: *any_flow, hidden_states: normal 2 4 in_channels 4*h 4*w, timestep: "below:float32 1000 2 4",
    r_timestep: "below:float32 1000 2 4", chunk_partition: [2, 2]}
HeliosTransformer3DModel:
  config: {<<: *base, attention_head_dim: 12, text_dim: 16, freq_dim: 16, ffn_dim: 32, rope_dim: [4, 4, 4]}
  inputs: {<<: *wan_inputs, indices_hidden_states: below 9 2 f, indices_latents_history_short: below 9 2 1,
    indices_latents_history_mid: below 9 2 2, indices_latents_history_long: below 9 2 4,
    latents_history_short: normal 2 in_channels 1 2*h 2*w, latents_history_mid: normal 2 in_channels 2 2*h 2*w,
    latents_history_long: normal 2 in_channels 4 2*h 2*w}

LongCatImageTransformer2DModel:
  config: &flux {<<: *heads, in_channels: 4, num_layers: 1, num_single_layers: 2, joint_attention_dim: 16,
    axes_dims_rope: [2, 2, 4]}
  inputs: &flux_inputs {<<: *fraction, hidden_states: normal 2 h*w in_channels, img_ids: "below:float32 9 h*w 3",
    encoder_hidden_states: normal 2 t joint_attention_dim, txt_ids: "below:float32 9 t 3"}
FluxTransformer2DModel:
  config: {<<: *flux, pooled_projection_dim: 8}
  inputs: {<<: *flux_inputs, pooled_projections: normal 2 pooled_projection_dim}
BriaTransformer2DModel: {config: *flux, inputs: *flux_inputs}
OvisImageTransformer2DModel: {config: {<<: *flux, out_channels: 4}, inputs: *flux_inputs}
BriaFiboTransformer2DModel:
  config: {<<: *flux, text_encoder_dim: 8}
  inputs: {<<: *flux_inputs,
    text_encoder_layers: [normal 2 t text_encoder_dim, normal 2 t text_encoder_dim, normal 2 t text_encoder_dim]}
ChromaTransformer2DModel:
  config: {<<: *flux, approximator_num_channels: 8, approximator_hidden_dim: 16, approximator_layers: 1}
  inputs: {<<: *flux_inputs, attention_mask: mask 2 t+h*w}
Flux2Transformer2DModel:
  config: &flux2 {<<: *flux, axes_dims_rope: [2, 2, 2, 2]}
  inputs: {<<: *flux_inputs, img_ids: below 9 h*w 4, txt_ids: below 9 t 4, guidance: normal 2}
Flux3Transformer2DModel:
  config: {<<: *flux2, cond_in_channels: 4}
  inputs: {<<: *flux_inputs, img_ids: below 9 h*w 4, txt_ids: below 9 t 4}

QwenImageTransformer2DModel:
  config: &qwen {<<: *base, in_channels: 16, joint_attention_dim: 16, axes_dims_rope: [4, 2, 2]}
  inputs: &qwen_inputs {<<: *fraction, hidden_states: normal 2 h*w in_channels, encoder_hidden_states_mask: mask 2 t,
    encoder_hidden_states: normal 2 t joint_attention_dim, img_shapes: [[[1, h, w]], [[1, h, w]]]}
NucleusMoEImageTransformer2DModel:
  config: {<<: *qwen, moe_enabled: false, capacity_factors: [8.0, 8.0]}
  inputs: {<<: *qwen_inputs, img_shapes: [[[1, h, w]]]}

HunyuanVideoTransformer3DModel:
  config: &hunyuan {<<: *base, num_layers: 1, num_single_layers: 2, num_refiner_layers: 1, text_embed_dim: 16,
    pooled_projection_dim: 8, rope_axes_dim: [2, 2, 4]}
  inputs: &hunyuan_inputs {<<: *time, hidden_states: normal 2 in_channels f 2*h 2*w, guidance: normal 2,
    encoder_hidden_states: normal 2 t text_embed_dim, encoder_attention_mask: mask 2 t,
    pooled_projections: normal 2 pooled_projection_dim}
HunyuanVideoFramepackTransformer3DModel:
  config: {<<: *hunyuan, has_image_proj: true, image_proj_dim: 16, has_clean_x_embedder: true}
  inputs: {<<: *hunyuan_inputs, image_embeds: normal 2 3 image_proj_dim, indices_latents: range f,
    latents_clean: normal 2 in_channels 2 2*h 2*w, indices_latents_clean: range 2,
    latents_history_2x: normal 2 in_channels 2 2*h 2*w, indices_latents_history_2x: range 2,
    latents_history_4x: normal 2 in_channels 4 2*h 2*w, indices_latents_history_4x: range 4}
HunyuanVideo15Transformer3DModel:
  config: {<<: *base, num_refiner_layers: 1, text_embed_dim: 16, text_embed_2_dim: 8, image_embed_dim: 12,
    rope_axes_dim: [2, 2, 4]}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels f h w, encoder_hidden_states: normal 2 t text_embed_dim,
    encoder_attention_mask: mask 2 t, encoder_hidden_states_2: normal 2 4 text_embed_2_dim,
    encoder_attention_mask_2: mask 2 4, image_embeds: normal 2 3 image_embed_dim}
HunyuanImageTransformer2DModel:
  config: {<<: *base, num_layers: 1, num_single_layers: 2, num_refiner_layers: 1, text_embed_dim: 16, rope_axes_dim: [4, 4]}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels h w, encoder_hidden_states: normal 2 t text_embed_dim,
    encoder_attention_mask: mask 2 t}
HunyuanDiT2DModel:
  config: {<<: *heads, num_layers: 2, in_channels: 4, sample_size: 14, patch_size: 2, hidden_size: 16, text_len: 4,
    text_len_t5: 4, cross_attention_dim: 8, cross_attention_dim_t5: 8, pooled_projection_dim: 4}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels 2*h 2*w, image_meta_size: "below:float32 99 2 6",
    encoder_hidden_states: normal 2 text_len cross_attention_dim, text_embedding_mask: mask 2 text_len,
    encoder_hidden_states_t5: normal 2 text_len_t5 cross_attention_dim_t5, text_embedding_mask_t5: mask 2 text_len_t5,
    style: below 1 2, image_rotary_emb: [normal h*w attention_head_dim, normal h*w attention_head_dim]}
MotifVideoTransformer3DModel:
  config: {<<: *base, num_layers: 1, num_single_layers: 2, num_decoder_layers: 1, text_embed_dim: 16, rope_axes_dim: [2, 2, 4]}
  inputs: &video {<<: *time, hidden_states: normal 2 in_channels f 2*h 2*w, encoder_hidden_states: normal 2 t text_embed_dim}
PAN2Transformer3DModel:
  config: {<<: *base, num_refiner_layers: 1, text_embed_dim: 16, rope_axes_dim: [2, 2, 4]}
  inputs: *video
MochiTransformer3DModel:
  config: {<<: *base, pooled_projection_dim: 16, text_embed_dim: 16, time_embed_dim: 4}
  inputs: {<<: *video, encoder_attention_mask: mask 2 t}
EasyAnimateTransformer3DModel:
  config: {<<: *base, mmdit_layers: 1, patch_size: 2, text_embed_dim: 16, time_embed_dim: 8, attention_head_dim: 16}
  inputs: *video
CosmosTransformer3DModel:
  config: {<<: *base, attention_head_dim: 12, text_embed_dim: 16, adaln_lora_dim: 4, concat_padding_mask: false,
    max_size: [8, 96, 96]}
  inputs: {<<: *video, attention_mask: mask 2 t, fps: 30, padding_mask: normal 1 1 2*h 2*w}
Cosmos3OmniTransformer:
  config: {head_dim: 6, hidden_size: 12, intermediate_size: 24, latent_channel: 2, latent_patch_size: 1, vocab_size: 32,
    num_attention_heads: 2, num_hidden_layers: 2, num_key_value_heads: 1, patch_latent_dim: 2, rope_axes_dim: [1, 1, 1]}
  inputs: {input_ids: below vocab_size t, text_indexes: range t, position_ids: below 9 3 t+h*w, und_len: t,
    sequence_length: t+h*w, vision_tokens: [normal 1 latent_channel 1 h w], vision_token_shapes: [[1, h, w]],
    vision_sequence_indexes: range t t+h*w, vision_mse_loss_indexes: range t t+h*w, vision_timesteps: normal h*w,
    vision_noisy_frame_indexes: [range 1]}
JoyImageEditTransformer3DModel:
  config: &joy {in_channels: 4, hidden_size: 32, num_attention_heads: 2, text_dim: 16, num_layers: 2, rope_dim_list: [4, 6, 6]}
  inputs: *wan_inputs
JoyImageEditPlusTransformer3DModel:
  config: *joy
  inputs: {<<: *wan_inputs, hidden_states: normal 1 h*w+4 in_channels 1 2 2, encoder_hidden_states: normal 1 t text_dim,
    timestep: normal 1, shape_list: [[[1, h, w], [1, 2, 2]]]}

LTXVideoTransformer3DModel:
  config: &ltx {<<: *base, cross_attention_dim: 16, caption_channels: 16}
  inputs: &ltx_inputs {<<: *time, hidden_states: normal 2 f*h*w in_channels, num_frames: f, height: h, width: w,
    encoder_hidden_states: normal 2 t caption_channels, encoder_attention_mask: mask 2 t}
LTX2VideoTransformer3DModel:
  config: {<<: *ltx, audio_in_channels: 4, audio_out_channels: 4, audio_num_attention_heads: 2,
    audio_attention_head_dim: 4, audio_cross_attention_dim: 8}
  inputs: {<<: *ltx_inputs, audio_hidden_states: normal 2 13 audio_in_channels, audio_num_frames: 13,
    audio_encoder_hidden_states: normal 2 t caption_channels, timestep: normal 2}

CogVideoXTransformer3DModel:
  config: &cog {<<: *base, time_embed_dim: 4, text_embed_dim: 8, sample_width: 14, sample_height: 10, max_text_seq_length: 11}
  inputs: &cog_inputs {<<: *time, hidden_states: normal 2 f in_channels 2*h 2*w,
    encoder_hidden_states: normal 2 max_text_seq_length text_embed_dim}
ConsisIDTransformer3DModel:
  config: {<<: *cog, cross_attn_interval: 1, is_train_face: true, cross_attn_dim_head: 4, cross_attn_num_heads: 2,
    LFE_id_dim: 2, LFE_vit_dim: 4, LFE_depth: 1, LFE_dim_head: 8, LFE_num_heads: 2, LFE_num_id_token: 1,
    LFE_num_querie: 2, LFE_output_dim: 10, LFE_ff_mult: 1, LFE_num_scale: 1}
  inputs: {<<: *cog_inputs, id_vit_hidden: [normal 2 2 LFE_vit_dim], id_cond: normal 2 LFE_id_dim}
CogView3PlusTransformer2DModel:
  config: &cog_view {<<: *base, text_embed_dim: 8, time_embed_dim: 8, condition_dim: 4, pos_embed_max_size: 48}
  inputs: &cog_view_inputs {<<: *time, hidden_states: normal 2 in_channels 2*h 2*w, original_size: below 64 2 2,
    encoder_hidden_states: normal 2 t text_embed_dim, target_size: below 64 2 2, crop_coords: below 8 2 2}
CogView4Transformer2DModel: {config: *cog_view, inputs: {<<: *cog_view_inputs, attention_mask: mask 2 t}}
GlmImageTransformer2DModel:
  config: {<<: *base, text_embed_dim: 8, time_embed_dim: 8, condition_dim: 4, prior_vq_quantizer_codebook_size: 16}
  inputs: {<<: *time, hidden_states: normal 2 in_channels 2*h 2*w, encoder_hidden_states: normal 2 t text_embed_dim,
    prior_token_id: below 16 2 h*w, prior_token_drop: "below:bool 1 2 h*w", target_size: below 64 2 2, crop_coords: below 8 2 2}

SD3Transformer2DModel:
  config: {<<: *base, caption_projection_dim: 16, joint_attention_dim: 16, pooled_projection_dim: 8,
    dual_attention_layers: [0], qk_norm: rms_norm}
  inputs: {<<: *time, hidden_states: normal 2 in_channels 2*h 2*w, pooled_projections: normal 2 pooled_projection_dim,
    encoder_hidden_states: normal 2 t joint_attention_dim}
AuraFlowTransformer2DModel:
  config: {<<: *heads, in_channels: 4, out_channels: 4, num_mmdit_layers: 1, num_single_dit_layers: 2,
    caption_projection_dim: 16, joint_attention_dim: 16, pos_embed_max_size: 2304}
  inputs: {<<: *time, hidden_states: normal 2 in_channels 2*h 2*w, encoder_hidden_states: normal 2 t joint_attention_dim}
HiDreamImageTransformer2DModel:
  config: {<<: *base, patch_size: 2, num_layers: 1, num_single_layers: 1, caption_channels: [8, 4], text_emb_dim: 8,
    num_routed_experts: 2, num_activated_experts: 2, axes_dims_rope: [4, 2, 2], llama_layers: [0, 1],
    force_inference_output: true}
  inputs: {hidden_states: normal 2 in_channels 2*w 2*w, encoder_hidden_states_t5: normal 2 t 8,
    encoder_hidden_states_llama3: normal 2 2 t 4, pooled_embeds: normal 2 text_emb_dim, timesteps: below 1000 2}
DiTTransformer2DModel:
  config: {<<: *base, sample_size: 14, num_embeds_ada_norm: 8}
  inputs: {<<: *time, hidden_states: normal 2 in_channels 2*w 2*w, class_labels: below 8 2}
PixArtTransformer2DModel:
  config: {<<: *ltx, sample_size: 14, use_additional_conditions: false}
  inputs: &pixart {<<: *time, hidden_states: normal 2 in_channels 2*h 2*w, encoder_attention_mask: mask 2 t,
    encoder_hidden_states: normal 2 t caption_channels}
SanaTransformer2DModel:
  config: &sana {<<: *ltx, num_cross_attention_heads: 2, cross_attention_head_dim: 8}
  inputs: {<<: *pixart, hidden_states: normal 2 in_channels h w}
SanaVideoTransformer3DModel:
  config: {<<: *sana, attention_head_dim: 12, cross_attention_head_dim: 12, cross_attention_dim: 24, rope_max_seq_len: 64}
  inputs: &captioned {<<: *pixart, hidden_states: normal 2 in_channels f 2*h 2*w}
SanaWMTransformer3DModel:
  config: {in_channels: 4, num_layers: 2, hidden_size: 32, num_attention_heads: 2, softmax_every_n: 2, linear_head_dim: 16,
    caption_channels: 16, chunk_plucker_channels: 4, chunk_plucker_post_attn_blocks: 2}
  inputs: {hidden_states: normal 1 in_channels f h w, timestep: "below:float32 1000 1 1 f",
    encoder_hidden_states: normal 1 1 t caption_channels, encoder_attention_mask: mask 1 t,
    chunk_plucker: normal 1 chunk_plucker_channels f h w}
AllegroTransformer3DModel:
  config: {<<: *ltx, sample_width: 14, sample_height: 10}
  inputs: *captioned
LatteTransformer3DModel:
  config: {<<: *ltx, sample_size: 14, patch_size: 2, norm_type: ada_norm_single, num_embeds_ada_norm: 1000, video_length: 5}
  inputs: {<<: *time, hidden_states: normal 2 in_channels video_length 2*w 2*w,
    encoder_hidden_states: normal 2 t caption_channels}
TransformerTemporalModel:
  config: {<<: *base, norm_num_groups: 1}
  inputs: {hidden_states: normal 2*f in_channels h w, num_frames: f}
Transformer2DModel:
  config: &spatial {<<: *heads, num_layers: 2, in_channels: 4, norm_num_groups: 1, cross_attention_dim: 8, norm_type: layer_norm}
  inputs: &spatial_inputs {hidden_states: normal 2 in_channels h w, encoder_attention_mask: mask 2 t,
    encoder_hidden_states: normal 2 t cross_attention_dim}
DreamLiteTransformer2DModel: {config: *spatial, inputs: *spatial_inputs}
PriorTransformer:
  config: {<<: *heads, num_layers: 2, embedding_dim: 8, num_embeddings: 31}
  inputs: {<<: *time, hidden_states: normal 2 embedding_dim, proj_embedding: normal 2 embedding_dim,
    encoder_hidden_states: normal 2 num_embeddings embedding_dim, attention_mask: mask 2 num_embeddings}

LuminaNextDiT2DModel:
  config: {in_channels: 4, hidden_size: 24, num_layers: 2, num_attention_heads: 3, num_kv_heads: 1, multiple_of: 16,
    cross_attention_dim: 16}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels 2*h 2*w, encoder_mask: mask 2 t, cross_attention_kwargs: {},
    encoder_hidden_states: normal 2 t cross_attention_dim, image_rotary_emb: "normal:complex64 h w 4"}
Lumina2Transformer2DModel:
  config: {in_channels: 4, hidden_size: 24, num_layers: 2, num_refiner_layers: 1, num_attention_heads: 3, num_kv_heads: 1,
    multiple_of: 2, axes_dim_rope: [4, 2, 2], cap_feat_dim: 16}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels 2*h 2*w, encoder_hidden_states: normal 2 t cap_feat_dim,
    encoder_attention_mask: mask 2 t}
ZImageTransformer2DModel:
  config: &z {in_channels: 4, dim: 16, n_layers: 2, n_refiner_layers: 1, n_heads: 2, cap_feat_dim: 16, axes_dims: [4, 2, 2]}
  inputs: {x: [normal in_channels 1 2*h 2*w], cap_feats: [normal t cap_feat_dim], t: normal 1}
BriaFibo2Transformer2DModel:
  config: {<<: *z, injection_layer_ids: [1], perceiver_num_layers: 1, min_num_gist_tokens: 4, max_num_gist_tokens: 8,
    gist_step: 2, gist_min_text_len: 4, gist_max_text_len: 32}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels 2*h 2*w, encoder_hidden_states: normal 2 2 t cap_feat_dim,
    encoder_attention_mask: mask 2 t}
ErnieImageTransformer2DModel:
  config: {hidden_size: 16, num_attention_heads: 2, num_layers: 2, ffn_hidden_size: 16, in_channels: 4, out_channels: 4,
    text_in_dim: 16, rope_axes_dim: [4, 2, 2]}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels h w, text_bth: normal 2 t text_in_dim, text_lens: range 7 9}
OmniGenTransformer2DModel:
  config: {hidden_size: 16, num_attention_heads: 4, num_key_value_heads: 4, intermediate_size: 32, num_layers: 2,
    pad_token_id: 0, vocab_size: 32, time_step_dim: 4, rope_scaling: {long_factor: [1, 2], short_factor: [1, 2]}}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels 2*h 2*w, input_ids: below vocab_size 2 t, input_img_latents: [],
    input_image_sizes: {}, attention_mask: ones 2 t+1+h*w t+1+h*w, position_ids: below 99 2 t+1+h*w}
PRXTransformer2DModel:
  config: {in_channels: 4, context_in_dim: 16, hidden_size: 16, num_heads: 2, depth: 2, axes_dim: [4, 4]}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels 2*h 2*w, encoder_hidden_states: normal 2 t context_in_dim,
    attention_mask: mask 2 t}
Ideogram4Transformer2DModel:
  config: {<<: *heads, in_channels: 4, num_layers: 2, intermediate_size: 32, adaln_dim: 16, llm_features_dim: 8,
    mrope_section: [2, 1, 1]}
  inputs: {<<: *fraction, hidden_states: normal 2 h*w in_channels, encoder_hidden_states: normal 2 h*w llm_features_dim,
    position_ids: below 9 2 h*w 3, segment_ids: below 2 2 h*w, indicator: below 4 2 h*w}
Krea2Transformer2DModel:
  config: {<<: *heads, in_channels: 4, num_layers: 2, num_key_value_heads: 1, intermediate_size: 32, timestep_embed_dim: 8,
    text_hidden_dim: 16, num_text_layers: 3, text_num_attention_heads: 2, text_num_key_value_heads: 1,
    text_intermediate_size: 16, num_layerwise_text_blocks: 1, num_refiner_text_blocks: 1, axes_dims_rope: [4, 2, 2]}
  inputs: {<<: *fraction, hidden_states: normal 2 h*w in_channels, position_ids: below 9 t+h*w 3,
    encoder_hidden_states: normal 2 t num_text_layers text_hidden_dim, encoder_attention_mask: mask 2 t}
MiniMaxH3Transformer3DModel:
  config: {<<: &h3 {num_attention_heads: 2, attention_head_dim: 16, hidden_size: 24, num_layers: 2, num_refiner_layers: 1,
    ffn_dim: 32, in_channels: 2, text_dim: 8, freq_dim: 8, time_embed_hidden_dim: 24, time_embed_dim: 16,
    rope_freq_dim: 2}, audio_in_channels: 6}
  inputs: {<<: &h3_inputs {timestep: normal 2, hidden_states: normal 2 h*w 4*in_channels, text_indices: range t,
    encoder_hidden_states: normal 2 t text_dim}, audio_hidden_states: normal 2 7 audio_in_channels,
    timestep_indices: below 2 t+7+h*w, token_tags: below 3 t+7+h*w, position_ids: "below:float32 9 t+7+h*w 3",
    audio_indices: range t t+7, video_indices: range t+7 t+7+h*w}
MiniMaxH3ImageTransformer2DModel:
  config: *h3
  inputs: {<<: *h3_inputs, timestep_indices: below 2 t+h*w, token_tags: below 2 t+h*w, image_indices: range t t+h*w,
    position_ids: "below:float32 9 t+h*w 3", pdd_step_index: 0}
Kandinsky5Transformer3DModel:
  config: &kandinsky {in_visual_dim: 4, out_visual_dim: 4, in_text_dim: 8, in_text_dim2: 8, time_dim: 16, model_dim: 24,
    ff_dim: 32, num_text_blocks: 1, num_visual_blocks: 2, axes_dims: [4, 4, 4], visual_cond: false}
  inputs: {<<: &kandinsky_inputs {timestep: normal 2, hidden_states: normal 2 f 2*h 2*w in_visual_dim,
    encoder_hidden_states: normal 2 t in_text_dim, pooled_projections: normal 2 in_text_dim2},
    visual_rope_pos: [range f, range h, range w], text_rope_pos: range t}
Kandinsky6Transformer3DModel:
  config: *kandinsky
  inputs: {<<: *kandinsky_inputs, audio_hidden_states: normal 2 13 in_audio_dim}

AceStepTransformer1DModel:
  config: {hidden_size: 32, intermediate_size: 32, num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2,
    head_dim: 8, in_channels: 24, audio_acoustic_hidden_dim: 8, sliding_window: 6}
  inputs: {<<: *fraction, hidden_states: normal 2 2*h*w audio_acoustic_hidden_dim, timestep_r: normal 2,
    encoder_hidden_states: normal 2 t hidden_size, context_latents: normal 2 2*h*w 2*audio_acoustic_hidden_dim}
LongCatAudioDiTTransformer:
  config: {dit_dim: 32, dit_depth: 2, dit_heads: 2, dit_text_dim: 16, latent_dim: 8}
  inputs: {<<: *fraction, hidden_states: normal 2 h*w latent_dim, encoder_hidden_states: normal 2 t dit_text_dim,
    encoder_attention_mask: mask 2 t, attention_mask: mask 2 h*w}
MiniMaxMusic3Transformer1DModel:
  config: {<<: *heads, in_channels: 8, condition_dim: 16, num_layers: 2, ff_inner_dim: 32, rotary_dim: 4,
    fourier_embedding_dim: 8}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels h*w, encoder_hidden_states: normal 2 h*w condition_dim}
MiniMaxMusic3RVQDepthDecoder:
  config: {hidden_size: 16, num_layers: 2, num_attention_heads: 2, intermediate_size: 32, audio_vocab_size: 16}
  inputs: {inputs_embeds: normal 2 13 hidden_size}
StableAudioDiTModel:
  config: {<<: *base, num_key_value_attention_heads: 1, cross_attention_dim: 8, time_proj_dim: 8, global_states_input_dim: 8,
    cross_attention_input_dim: 8}
  inputs: {<<: *fraction, hidden_states: normal 2 in_channels h*w, global_hidden_states: normal 2 1 global_states_input_dim,
    encoder_hidden_states: normal 2 t cross_attention_input_dim, rotary_embedding: [normal h*w+1 4, normal h*w+1 4]}
StableAudio3DiTModel:
  config: {io_channels: 8, embed_dim: 32, depth: 2, num_heads: 4, cond_token_dim: 16, global_cond_dim: 12,
    local_add_cond_dim: 5, timestep_features_dim: 16, num_memory_tokens: 2}
  inputs: {<<: *fraction, hidden_states: normal 2 io_channels h*w, encoder_hidden_states: normal 2 t cond_token_dim,
    global_hidden_states: normal 2 global_cond_dim}
T5FilmDecoder:
  config: {input_dims: 8, targets_length: 2048, d_model: 16, num_layers: 2, num_heads: 2, d_kv: 8, d_ff: 32}
  inputs: {encodings_and_masks: [[normal 2 t d_model, "mask:float32 2 t"]], decoder_input_tokens: normal 2 h*w input_dims,
    decoder_noise_time: normal 2}

QwenImage21Transformer2DModel:
  config: {<<: *base, context_in_dim: 16, axes_dims_rope: [4, 2, 2]}
  inputs: {<<: *fraction, hidden_states: normal 2 4*h*w in_channels, encoder_hidden_states: normal 2 t context_in_dim,
    img_shapes: [[[1, 2*h, 2*w]], [[1, 2*h, 2*w]]], img_mask: "after t 2 t+h*w", encoder_hidden_states_mask: mask 2 t}
