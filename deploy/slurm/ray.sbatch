#!/bin/bash
# A Ray job with the exporter on each of its nodes:  sbatch ray.sbatch python train.py
#SBATCH --job-name=ray
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
set -u
if [[ $# -eq 0 ]]; then
    echo "usage: sbatch ray.sbatch COMMAND..." >&2
    exit 2
fi

# ---- The exporter. Copy this block to the top of a job script of your own.
monitoring=${RAY_MEMORY_DIR:-$HOME/ray-memory} # shared by all nodes; holds run-exporter.sh
# --overlap takes no CPU, memory or GPU from Ray's steps. With the two zeros, the end of one node's
# exporter does not end the others. RAY_MEMORY_FLAGS may hold flags, such as --guard.restart=Env.
# The folder and the flags stay off srun's command line, where `pkill -f ray` would match them.
# shellcheck disable=SC2016
EXPORTER_DIR=$monitoring EXPORTER_FLAGS=${RAY_MEMORY_FLAGS:-} srun --overlap --export=ALL \
    --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    --kill-on-bad-exit=0 --wait=0 \
    bash -fc 'exec "$EXPORTER_DIR/run-exporter.sh" "$EXPORTER_DIR" $EXPORTER_FLAGS' &
end_monitoring() {
    # Slurm ends the exporters with this script. After a failure, let Prometheus see why first.
    [[ $1 -eq 0 ]] || sleep "${RAY_MEMORY_LINGER:-60}"
    rm -f "$monitoring/targets/slurm-$SLURM_JOB_ID"-*.json
}
trap 'end_monitoring $?' EXIT
# ----

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export RAY_ADDRESS=${nodes[0]}:6379
# Newer Ray will not start without a token. It goes into the environment, where an exporter that
# runs as a service can read it. A home folder on NFS would be closed to that service.
if token=$(ray get-auth-token --generate 2>/dev/null); then
    export RAY_AUTH_TOKEN=$token
fi
srun --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" ray start --block --head --port=6379 &
for node in "${nodes[@]:1}"; do
    srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" \
        ray start --block --address="$RAY_ADDRESS" &
done
timeout 600 python -c "
import time, ray
ray.init()
while sum(node['Alive'] for node in ray.nodes()) < ${#nodes[@]}:
    time.sleep(1)
" || exit 1

"$@"
