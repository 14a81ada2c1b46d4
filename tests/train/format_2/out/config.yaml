model:
  name: model
  revision: null
  tokenizer: null
  chat_template: null
  pretrained: false
  trust_remote_code: false
  lora: null
  rope_scaling: null
data:
  files:
  - a.jsonl
  dataset: null
  subset: null
  split: train
  mix: []
  format: null
  delimiter: null
  text_field: text
  fields: {}
  as_chat: false
  template_options: {}
  special_tokens: text
  seq_len: 16
  too_long: truncate
  packing: best_fit
  order: by_cost
  eval_files: []
  eval_split: null
  eval_fraction: 0.0
  cache: null
  workers: null
parallel:
  sp: null
  ring: 1
  overlap: auto
  route: auto
  engine: ddp
  zero_stage: null
  deepspeed_config: null
  timeout: 1800.0
train:
  steps: 5
  epochs: null
  batch_size: 2
  micro_batch_size: 1
  optimizer: adamw
  optimizer_options: {}
  lr: 0.03
  warmup_steps: 0
  warmup_ratio: 0.0
  schedule: constant
  schedule_options: {}
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 0
  dtype: float32
  gradient_checkpointing: false
  compile: false
dpo: null
memory:
  save: false
  tile_loss: null
  tile_layers: null
  head_chunks: null
  checkpoint: null
  offload: null
eval:
  every: null
  max_sequences: null
checkpoint:
  every: 100
  keep: 2
  last: true
log:
  tensorboard: true
  wandb: null
  mlflow: null
output: out
