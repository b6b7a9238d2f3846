#!/bin/sh
# What the guest does: one scenario, and then it saves the logs.
export PATH=/opt/ray/bin:/opt/ray-memory-exporter/bin:"$PATH" PYTHONDONTWRITEBYTECODE=1
cd /lab/src || exit 1
cp -r lab/etc /
# Ray and the kubelet want an address other than loopback. This one leads nowhere.
ip link add lab0 up type bridge
ip address add 10.0.0.1/24 dev lab0
ip route add default dev lab0
# A cached file counts against whoever read it first. Were that a job at its memory limit, the
# kernel would evict and reread Ray's programs for many minutes of emulation before it killed.
find /opt/ray*/lib/*/site-packages/ray -type f -size +2M ! -name '*.jar' -exec cat {} + >/dev/null

timeout 1800 /usr/bin/python -u -m "lab.scenarios.${SCENARIO%:*}" && touch /results/passed

journalctl --no-pager --output=short-monotonic >/results/journal.log
ps -eo pid,user,time,rss,cgroup:90,args >/results/processes.txt
find /tmp/ray /var/lib/ray-memory-exporter /var/lib/private /var/log /home/ray /run/lab \
    /var/lib/kubelet/pods/*/volumes /var/lib/docker/volumes /var/lib/docker/containers \
    -path /var/log/journal -prune \
    -o -type f -size -4M -print0 2>/dev/null | xargs -0 cp --parents --target-directory=/results
sync
