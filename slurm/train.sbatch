#!/bin/bash
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Each task of this array trains one job: the runs of one size and seed, frozen in SUBMISSION/ARRAY/<index>.json.
# Before its time limit (--signal) and on preemption, it checkpoints and puts itself back in the queue.
#
#     sbatch --array=0-5 --gres=gpu:1 --time=60 --signal=B:USR1@120 train.sbatch SUBMISSION train1
#
# SUBMISSION is a folder that `isoflop run launcher=slurm` writes. Its submit.sh has this call with all its options.

trap '' USR1  # Slurm's warning of the time limit must not kill the job before Python listens for it
source "${1:?give the folder of a submission}/setup.sh" || exit
exec "$ISOFLOP_PYTHON" -P -m isoflop.slurm.train_job "$1" "${2:?name an array}" "${SLURM_ARRAY_TASK_ID:-0}"
