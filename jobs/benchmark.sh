#!/usr/bin/env bash
# Submit a benchmark that spreads its items over the cluster, and wait for it.
# Usage: jobs/benchmark.sh leaderboard|calibration|scale [OPTION]...
# Public cohorts are read from --data, a folder that every node has.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 leaderboard|calibration|scale [OPTION]..." >&2; exit 2; }

here=$(dirname "$0")
upload=$(mktemp -d)
trap 'rm -rf "$upload"' EXIT
mkdir "$upload/tests"
cp -r "$here/../benchmarks" "$upload"
cp -r "$here/../tests/support" "$upload/tests"  # The simulations and the public cohorts' studies.
ray job submit --runtime-env "$here/runtime-env.yaml" --working-dir "$upload" \
  -- python -m "benchmarks.$1" "${@:2}"
