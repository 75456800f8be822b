#!/bin/bash
# A job array with a worker in each element, so the pool grows as Slurm finds room.
#
#   sbatch --array=1-20 --time=8:00:00 workers.sbatch worker.join [FLAGS OF towline worker]
#
#SBATCH --job-name=towline
#SBATCH --array=1-4
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --requeue
# The worker drains before the time limit, and tasks that outlast --grace run elsewhere.
#SBATCH --signal=B:TERM@330
set -euo pipefail

join=${1:?usage: sbatch workers.sbatch JOIN_FILE [FLAGS]}

# With exec the signal reaches the worker. It takes its GPUs from $CUDA_VISIBLE_DEVICES.
exec towline worker --exec --join "$join" --grace 5m --slots "$SLURM_CPUS_PER_TASK" \
  --name "slurm-$SLURM_JOB_ID" "${@:2}"
