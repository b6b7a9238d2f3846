#!/bin/bash
# monitoring.sh DIR [BUNDLE FLAGS]: Prometheus and Alertmanager, with no root and no Docker.
#
# They scrape the exporters named in DIR/targets/*.json and send alerts to the Slack webhook in
# DIR/slack-webhook-url, until Ctrl-C. Both listen on loopback, at PROMETHEUS_PORT (9090) and
# ALERTMANAGER_PORT (9093). The flags are those of `ray-memory-exporter bundle`.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
PATH=$PATH:$here/../../.tools/bin
prometheus_address=127.0.0.1:${PROMETHEUS_PORT:-9090}
alertmanager_address=127.0.0.1:${ALERTMANAGER_PORT:-9093}

fail() {
    echo "monitoring: $1" >&2
    exit 1
}

missing() {
    fail "$1 is not on PATH; on Debian, run scripts/fetch-tools.sh prometheus prometheus-alertmanager"
}

[[ $# -ge 1 && $1 != -* ]] || fail "usage: $0 DIR [FLAGS OF ray-memory-exporter bundle]"
directory=$1
shift
command -v ray-memory-exporter >/dev/null || fail "ray-memory-exporter is not on PATH"
prometheus=$(command -v prometheus) || missing prometheus
alertmanager=$(command -v alertmanager || command -v prometheus-alertmanager) || missing alertmanager
# Alertmanager itself would not notice until its first alert was lost.
[[ $* == *--slack-webhook-file* ]] || grep -qs '^ *https\?://' "$directory/slack-webhook-url" ||
    fail "save your Slack webhook's URL in $directory/slack-webhook-url first"

ray-memory-exporter bundle --prometheus-url="http://$prometheus_address" "$@" -- "$directory" >/dev/null
data=$directory/data
mkdir -p "$directory/targets" "$data"
cat >"$data/prometheus.yml" <<CONFIG
# monitoring.sh writes this at each start.
global: {scrape_interval: 15s, evaluation_interval: 30s}
rule_files: [../ray-memory.rules.yml]
alerting: {alertmanagers: [{static_configs: [{targets: ["$alertmanager_address"]}]}]}
scrape_configs:
  - job_name: ray-memory-exporter
    # A shared filesystem does not announce what other machines write.
    file_sd_configs: [{files: ["../targets/*.json"], refresh_interval: 15s}]
CONFIG

servers=()
trap 'kill "${servers[@]}" 2>/dev/null || true; wait' EXIT
trap 'exit 0' TERM INT HUP
"$alertmanager" --log.level=warn --web.listen-address="$alertmanager_address" \
    --cluster.listen-address= --config.file="$directory/alertmanager.yml" \
    --storage.path="$data/alertmanager" &
servers+=($!)
"$prometheus" --log.level=warn --web.listen-address="$prometheus_address" \
    --config.file="$data/prometheus.yml" --storage.tsdb.path="$data/prometheus" \
    --storage.tsdb.retention.size=5GB &
servers+=($!)
echo "Prometheus: http://$prometheus_address  Alertmanager: http://$alertmanager_address"

for ((second = 0; ; second++)); do
    if ((second % 60 == 0)) && command -v squeue >/dev/null; then
        "$here/drop-ended-jobs.sh" "$directory" || true
    fi
    kill -0 "${servers[0]}" 2>/dev/null || fail "Alertmanager ended; its reason is above"
    kill -0 "${servers[1]}" 2>/dev/null || fail "Prometheus ended; its reason is above"
    sleep 1
done
