#!/usr/bin/env bash
# Submit one run and wait for it. Usage: jobs/run.sh STUDY_URI OUT_URI [--set KEY=VALUE]...
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 STUDY_URI OUT_URI [--set KEY=VALUE]..." >&2; exit 2; }

# `ray job submit` quotes each word for the shell on the head.
exec ray job submit --runtime-env "$(dirname "$0")/runtime-env.yaml" \
  -- raypipe run "$1" --out "$2" "${@:3}"
