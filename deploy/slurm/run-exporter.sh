#!/bin/bash
# run-exporter.sh DIR [EXPORTER FLAGS]: one node's exporter in a Slurm job; start it with srun.
#
# It takes a free port, and names it in DIR/targets for Prometheus while it runs. Each node of each
# job has a file of its own there, so nothing needs a lock on the shared filesystem.
set -u

fail() {
    echo "run-exporter: $1" >&2
    exit 1
}

# It starts again with its arguments in the environment. On its command line, they and its own path
# would be a match for a job's `pkill -f ray`.
if [[ $# -gt 0 ]]; then
    KEEPER_WORDS=$(printf '%q ' "$@") exec -a memory-exporter-keeper bash /dev/fd/9 9<"$0"
fi
eval "set -- ${KEEPER_WORDS:-}"

[[ $# -ge 1 && $1 != -* ]] || fail "usage: run-exporter.sh DIR [EXPORTER FLAGS]"
[[ ${SLURM_JOB_ID:-} =~ ^[0-9]+$ ]] || fail "SLURM_JOB_ID is not set; run this with srun in a job"
command -v ray-memory-exporter >/dev/null || fail "ray-memory-exporter is not on PATH on $HOSTNAME"
directory=$1
shift
export NODE_NAME=${SLURMD_NODENAME:-$HOSTNAME}
target=$directory/targets/slurm-$SLURM_JOB_ID-$NODE_NAME.json
mkdir -p "$directory/targets" || exit 1
# The history only has to outlast a crash of the exporter, so it stays on the node.
history=$(mktemp -d) || exit 1

publish() {
    # Slack gets one message for each value of ray_io_cluster, and shows it in the title.
    printf '[{"targets": ["%s:%s"], "labels": {"ray_io_cluster": "slurm-%s"}}]\n' \
        "$HOSTNAME" "$1" "$SLURM_JOB_ID" >"$target.new" && mv -f "$target.new" "$target"
}

child=
clean_up() {
    rm -f "$target"
    # It saves its history as it ends, and its output closes only then.
    [[ -n $child ]] && kill "$child" 2>/dev/null && timeout 10 cat <&3 >&2
    rm -rf "$history"
}
trap clean_up EXIT
trap 'exit 0' TERM INT HUP
port=0
while :; do
    # After a crash it asks for the same port, so that its series keep their history.
    exec 3< <(exec ray-memory-exporter --web.listen-address=":$port" --history.directory="$history" \
        --incidents.directory="$directory/incidents/$SLURM_JOB_ID/$NODE_NAME" "$@" \
        --log.level=info 2>&1) # A line of that level gives the port.
    child=$!
    asked=$port
    port=0
    while IFS= read -r line <&3; do
        printf '%s\n' "$line" >&2
        if [[ $port == 0 && $line =~ \ is\ listening\ on\ .*:([0-9]+)$ ]]; then
            port=${BASH_REMATCH[1]}
            publish "$port"
        fi
    done
    child=
    [[ $port != 0 || $asked != 0 ]] || fail "the exporter did not start on $HOSTNAME"
    sleep 2
done
