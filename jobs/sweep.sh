#!/usr/bin/env bash
# Submit the benchmark sweep and wait for it. Usage: jobs/sweep.sh OUT_URI [OPTION]...
# `python benchmarks/sweep.py --help` lists the options.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 OUT_URI [OPTION]..." >&2; exit 2; }

here=$(dirname "$0")
exec ray job submit --runtime-env "$here/runtime-env.yaml" --working-dir "$here/../benchmarks" \
  -- python sweep.py --out "$1" "${@:2}"
