#!/bin/bash
# One torchrun for each machine. Submit it as: sbatch torchrun.sbatch train.py [arguments]
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# USR1 reaches only this script, 5 minutes before the time limit. The ranks then get one SIGTERM.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# SLURM itself sends SIGTERM to the ranks of a job that is cancelled.
trap 'out_of_time=false; trap "" USR1' TERM

# This is torchrun's --shutdown-timeout. torch 2.11 would refuse the option, and ignores the variable.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((10000 + SLURM_JOB_ID * 997 % 19000))

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$head:$port" --rdzv-id "$SLURM_JOB_ID" \
    --max-restarts 3 "$@" &
step=$!
# A signal ends `wait` early.
while kill -0 "$step" 2> /dev/null; do wait "$step"; done
wait "$step"
status=$?

if $out_of_time && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
