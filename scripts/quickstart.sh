#!/usr/bin/env bash
# Sets everything up and fine-tunes a small model with each sequence split over two ranks. Arguments are overrides.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
bin=${VENV:-.venv}/bin
# Two ranks need two GPUs, or none.
if [ "$("$bin/python" -c 'import torch; print(torch.cuda.device_count())')" = 1 ]; then
  echo "This machine has one GPU, so the two ranks run on the CPU. For the GPU alone: $bin/seqpar train quickstart" >&2
  export CUDA_VISIBLE_DEVICES=
fi
exec "$bin/seqpar" train --nproc 2 configs/quickstart.yaml "$@"
