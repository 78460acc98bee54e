#!/usr/bin/env bash
# From the repository's root, with the environment active:
#   sbatch --nodes 2 --gpus-per-node 8 train/slurm.sh recipe=qwen3_8b output_dir=/shared/run
# A pre-empted job is queued again and resumes. Slurm may pick other nodes, so output_dir must be on a shared disk.
#SBATCH --job-name=draftsmith
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110 # the time to save after that signal; torch 2.11 always allows 30 seconds

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Each task reads its own SLURM_NODEID, hence the inner shell.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "${CONFIG:-train/nodes.yaml}" \
  --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$first_node" --main_process_port "${PORT:-29500}" \
  train/eagle3.py "$@"
