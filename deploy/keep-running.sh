#!/bin/sh
# keep-running COMMAND...: starts the command again whenever it ends, until SIGTERM.
#
# A pod is unready while any of its containers is down. So a sidecar that cannot start (a wrong
# flag, a port in use) must say so in its log and stay up, or it would stop Ray's job.
trap 'kill "$!" 2>/dev/null; wait; exit 0' TERM INT
while :; do
    "$@" &
    wait "$!"
    echo "keep-running: $1 ended with status $?; starting it again in 5 s" >&2
    sleep 5 &
    wait "$!"
done
