apiVersion: v2
name: ray-memory-exporter
description: Names the Ray actor that is filling a node's memory, GPU or disk, and alerts in Slack
type: application
version: 0.3.0
appVersion: "0.3.0"
keywords: [ray, prometheus, memory, gpu]
