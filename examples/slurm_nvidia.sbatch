#!/bin/bash
# One task for each NVIDIA GPU. Submit it from the checkout, with devkit's environment active; flags go to the recipe:
#   sbatch examples/slurm_nvidia.sbatch --config examples/configs/llama3-8b-slurm.toml
# The run saves ahead of the time limit, puts the job back in the queue, and resumes when the job starts again.
#SBATCH --job-name=devkit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# --gpus-per-task would hide a node's other GPUs from NCCL. Slurm 22.05 does not pass --cpus-per-task on to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python recipes/parallel3d.py --backend cuda --requeue "$@"
