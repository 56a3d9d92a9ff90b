#!/usr/bin/env bash
# Trains stage 1 on this node's cards; under Slurm, ModelArts or Volcano, on the job's. Run it again to continue.
set -euo pipefail
usage="usage: $0 TABLE PIXART_WEIGHTS OUTPUT [--OPTION VALUE ...]"
root=$(cd -- "$(dirname -- "$0")/../.." && pwd)
exec "$root/scripts/launch.sh" -- mindone-opensora train -c "$root/configs/opensora-v1-2/stage1.yaml" --resume auto \
  --csv_path="${1:?$usage}" --pretrained_model_path="${2:?$usage}" --output_path="${3:?$usage}" "${@:4}"
