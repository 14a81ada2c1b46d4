#!/usr/bin/env bash
# Creates .venv and installs seqpar in it. With "dev", also the test tools and DeepSpeed, which the tests compare with.
# PYTHON picks the interpreter, and VENV the folder.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
target=.
[ "${1:-}" != dev ] || target=".[dev]"
stamp="$venv/installed-${1:-user}"
wanted=$(cat pyproject.toml constraints.txt | cksum)
[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || exit 0

[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/python" -m pip install --quiet --constraint constraints.txt "$@"; }
echo "Installing seqpar and its dependencies in $venv" >&2
install --editable "$target"
if [ "${1:-}" = dev ]; then
  # DeepSpeed's build imports torch.
  install --upgrade setuptools wheel ninja
  install --no-build-isolation deepspeed
fi
echo "$wanted" >"$stamp"
