#!/bin/bash
# One task for each GPU. Submit it as: sbatch srun.sbatch train.py [arguments]
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# USR1 reaches only this script, 5 minutes before the time limit. The ranks then get one SIGTERM.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# SLURM itself sends SIGTERM to the ranks of a job that is cancelled.
trap 'out_of_time=false; trap "" USR1' TERM

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit python "$@" &
step=$!
# A signal ends `wait` early.
while kill -0 "$step" 2> /dev/null; do wait "$step"; done
wait "$step"
status=$?

if $out_of_time && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
