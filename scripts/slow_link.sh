#!/usr/bin/env bash
# Runs `seqpar bench` over a rate-limited loopback, in a network namespace of its own that ends with it.
#   scripts/slow_link.sh 512mbit --suite overlap
#   scripts/slow_link.sh 512mbit -- COMMAND...    # any other command
# The rate is shared by both directions. Needs Linux, iproute2, and root or unprivileged user namespaces.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 RATE [arguments of seqpar bench]" >&2; exit 2; }
command=("${PYTHON:-python3}" -m seqpar bench "${@:2}")
[ "${2:-}" != -- ] || command=("${@:3}")
own=(--net)
[ "$(id -u)" = 0 ] || own+=(--map-root-user)
PATH=$PATH:/usr/sbin:/sbin GLOO_SOCKET_IFNAME=lo CUDA_VISIBLE_DEVICES= exec unshare "${own[@]}" bash -euc '
  ip link set lo up
  tc qdisc add dev lo root tbf rate "$0" burst 256kb latency 400ms
  exec "$@"' "$1" "${command[@]}"
