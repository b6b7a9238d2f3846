#!/bin/sh
# keep-running COMMAND...: starts the command again whenever it ends, until SIGTERM.
#
# A pod is unready while any of its containers is down. So a sidecar that cannot start (a wrong
# flag, a port in use) must say so in its log and stay up, or it would stop Ray's job.
if [ $# -gt 0 ]; then
    # The command moves into the environment. On our command line, its words would be a match for
    # a job's `pkill -f ray`.
    count=0 words=
    for word; do
        count=$((count + 1))
        export "KEEP_RUNNING_$count=$word"
        words="$words \"\$KEEP_RUNNING_$count\""
    done
    KEEP_RUNNING=$words exec /bin/sh -s <"$0"
fi
eval "set -- ${KEEP_RUNNING:?usage: keep-running COMMAND...}"
trap 'kill "$!" 2>/dev/null; wait; exit 0' TERM INT
while :; do
    "$@" &
    wait "$!"
    echo "keep-running: $1 ended with status $?; starting it again in 5 s" >&2
    sleep 5 &
    wait "$!"
done
