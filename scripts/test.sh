#!/usr/bin/env bash
# Sets everything up and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
# DeepSpeed looks for ninja on the PATH.
source "${VENV:-.venv}/bin/activate"
exec python -m pytest "$@"
