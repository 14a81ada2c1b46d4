#!/usr/bin/env bash
# Runs the CUDA paths on one GPU or several, and writes gpu-report.txt to paste into a bug.
# It uses the current Python environment (or PYTHON), which needs seqpar's dependencies, pytest, pytest-timeout and
# hypothesis. It downloads nothing, and each part has a time limit: about 10 minutes in all.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
report=${1:-gpu-report.txt}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())') || exit 1
[ "$gpus" -gt 0 ] || { echo "torch sees no CUDA device. Run this on a machine with an NVIDIA GPU." >&2; exit 1; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
: >"$report" || exit 1

verdicts=()
part() {
  local name=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  printf '\n== %s\n' "$name" | tee -a "$report"
  timeout --kill-after 5 "$limit" "$@" 2>&1 | tail -n 120 | tee -a "$report"
  case ${PIPESTATUS[0]} in 0) ;; 124 | 137) verdict="FAILED: no end after $limit s" ;; *) verdict=FAILED ;; esac
  verdicts+=("$name: $verdict ($((SECONDS - start)) s)")
}

part versions 20 "$python" -m tests.on_devices versions
part "kernels and offload" 220 "$python" -m pytest -m gpu -q -rfE --tb=short tests/kernels tests/memory
# Two ranks share a single GPU over gloo.
part "every route, overlap and tiles" 150 \
  "$python" -m torch.distributed.run --standalone --nproc-per-node $((gpus > 1 ? gpus : 2)) -m tests.on_devices
part training 110 "$python" -m tests.on_devices train "$scratch" "$gpus"
part benchmark 110 "$python" -m seqpar bench --nproc "$gpus" --dtype bfloat16 --seconds 1 --routes

[ "$gpus" -gt 1 ] || verdicts+=("With one GPU, messages went through the host: NCCL did not run, and no route was timed.")
printf '%s\n' "" "== summary" "${verdicts[@]}" | tee -a "$report"
echo "The report is in $report"
[[ ${verdicts[*]} != *FAILED* ]]
