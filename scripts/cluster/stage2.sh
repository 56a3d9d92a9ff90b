#!/usr/bin/env bash
# Trains stage 2 on this node's cards; under Slurm, ModelArts or Volcano, on the job's. Run it again to continue.
set -euo pipefail
usage="usage: $0 TABLE STAGE_1_RUN OUTPUT [--OPTION VALUE ...]"
root=$(cd -- "$(dirname -- "$0")/../.." && pwd)
resume=--resume=auto
for word in "${@:4}"; do [[ ${word%%=*} == --resume || ${word%%=*} == --resume_from_checkpoint ]] && resume=; done
exec "$root/scripts/launch.sh" --max_restarts="${MAX_RESTARTS:-0}" -- \
  mindone-opensora train -c "$root/configs/opensora-v1-2/stage2.yaml" $resume \
  --csv_path="${1:?$usage}" --pretrained_model_path="${2:?$usage}" --output_path="${3:?$usage}" "${@:4}"
