#!/usr/bin/env bash
# For verifier.states=vllm. The job's first SERVERS nodes serve the verifier, and the others train. From the
# repository's root, with an environment that has vLLM too, and both folders on a disk that all nodes share:
#   STATES_DIR=/shared/states sbatch --nodes 2 --gpus-per-node 8 train/slurm_served.sh \
#     recipe=qwen3_235b_a22b output_dir=/shared/run
#SBATCH --job-name=draftsmith
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110 # the time to save after that signal

joined() {
  local IFS=,
  echo "$*"
}

folder="${STATES_DIR:?must name a folder that all nodes share}/job-$SLURM_JOB_ID"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
servers=("${nodes[@]:0:${SERVERS:-1}}")
trainers=("${nodes[@]:${SERVERS:-1}}")
if ((${#trainers[@]} == 0)); then
  echo "error: no node is left for training. Ask for more nodes than SERVERS." >&2
  exit 2
fi

# The servers listen on the cluster's network. The key travels in the environment, where other users cannot read it.
VLLM_API_KEY=${VLLM_API_KEY:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export VLLM_API_KEY SLURM_EXPORT_ENV=ALL
mkdir -p "$folder"
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$folder"' EXIT
urls=()
for node in "${servers[@]}"; do
  srun --nodes=1 --ntasks=1 --nodelist="$node" \
    draftsmith serve-states "$@" --folder "$folder" --host "$node" --port "${SERVER_PORT:-8000}" &
  urls+=("http://$node:${SERVER_PORT:-8000}")
done

# The trainers wait for the servers for up to engine.retry_seconds. SLURM_PROCID counts the tasks of this step alone.
srun --kill-on-bad-exit --nodes="${#trainers[@]}" --ntasks="${#trainers[@]}" --nodelist="$(joined "${trainers[@]}")" \
  bash -c 'exec accelerate launch --machine_rank "$SLURM_PROCID" "$@"' launch \
  --config_file "${CONFIG:-train/nodes.yaml}" \
  --num_machines "${#trainers[@]}" --num_processes "$((${#trainers[@]} * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "${trainers[0]}" --main_process_port "${PORT:-29500}" \
  train/eagle3.py "$@" verifier.states=vllm "engine.urls=[$(joined "${urls[@]}")]"
