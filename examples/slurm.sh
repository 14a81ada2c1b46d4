#!/usr/bin/env bash
# One run over several machines:  sbatch examples/slurm.sh CONFIG [key=value ...]
# Five minutes before the time limit the ranks save and stop. Submit the same line again to resume.
#SBATCH --job-name=seqpar
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# How long torchrun lets its ranks save after a signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
  -m seqpar train "$@"
