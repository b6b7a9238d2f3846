global:
  scrape_interval: 15s
  evaluation_interval: 30s
rule_files: [ray-memory.rules.yml]
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
scrape_configs:
  - job_name: ray-memory-exporter
    static_configs:
      - targets: ["127.0.0.1:20265"]
