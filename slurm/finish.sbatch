#!/bin/bash
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Follows a round's arrays, however they ended. It submits the next round if there is one. Otherwise it fits the law,
# writes the report and the offline W&B runs, and runs launcher.on_finish. It needs no GPU and no network.
#
#     sbatch --dependency=afterany:JOB finish.sbatch SUBMISSION
#
# SUBMISSION is a folder that `isoflop run launcher=slurm` writes. Its submit.sh has this call with all its options.

trap '' USR1  # Slurm's warning of the time limit must not kill the job before Python listens for it
source "${1:?give the folder of a submission}/setup.sh" || exit
exec "$ISOFLOP_PYTHON" -P -m isoflop.slurm.cpu_jobs finish "$1"
