# LoRA on chats about long videos and many images, with the tower's adapters at a lower rate. Written for 8 GPUs.
# Each line of the file has "messages", and "videos" or "images". It needs seqpar[vision].
#   seqpar train --nproc 8 video-chat data.files=chats.jsonl
model:
  name: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 16, alpha: 32}
  tower: trained
data:
  files: chats.jsonl
  seq_len: 128k
  packing: best_fit
  video_options: {fps: 2}
parallel:
  engine: fsdp
train:
  steps: 500
  batch_size: 4
  lr: 1e-4
  tower_lr: 2e-5
  warmup_steps: 20
  schedule: cosine
  dtype: bfloat16
memory: {save: auto}
output: runs/video-chat
