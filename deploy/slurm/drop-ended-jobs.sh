#!/bin/bash
# drop-ended-jobs.sh DIR: removes from DIR/targets the jobs that were killed before they could.
#
# monitoring.sh runs it every minute. With a Prometheus of your own, run it from cron.
set -euo pipefail
shopt -s nullglob

if [[ $# -ne 1 || ! -d $1/targets ]]; then
    echo "drop-ended-jobs: usage: $0 DIR, where DIR/targets holds the target files" >&2
    exit 1
fi
# Listed before Slurm is asked, so that a job which starts meanwhile is not taken for ended.
files=("$1"/targets/slurm-[0-9]*-*.json)
[[ ${#files[@]} -gt 0 ]] || exit 0
# A filter from the user's environment would hide jobs that run.
unset "${!SQUEUE_@}"
if ! queue=$(squeue --all --noheader --format='%A %T'); then
    echo "drop-ended-jobs: squeue failed, so every target is kept" >&2
    exit 1
fi
# A job that was requeued keeps its id, and waits.
running=$(grep -v PENDING <<<"$queue" || true)
for file in "${files[@]}"; do
    job=${file##*/slurm-}
    grep -qwF -- "${job%%-*}" <<<"$running" || rm -f -- "$file"
done
