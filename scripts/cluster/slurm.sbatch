#!/usr/bin/env bash
# Submit it from the project's folder: sbatch scripts/cluster/slurm.sbatch TABLE STAGE_1_RUN OUTPUT
# Add your site's partition and its name for the cards, as in --gres=npu:8.
#SBATCH --job-name=opensora-stage2
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=24:00:00
# Ten minutes before the time is up, the ranks finish their update and save. Submit the same line again to continue.
#SBATCH --signal=TERM@600
#SBATCH --requeue

source /usr/local/Ascend/ascend-toolkit/set_env.sh
export MAX_RESTARTS=${MAX_RESTARTS:-3}  # after a rank has died or is stuck
srun --cpu-bind=none scripts/cluster/stage2.sh "$@"
