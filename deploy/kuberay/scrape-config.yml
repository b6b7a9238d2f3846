# For a Prometheus in Kubernetes without the Prometheus Operator: add this job to its scrape_configs.
# It finds both the sidecars and the DaemonSet, by the name of their port.
scrape_configs:
  - job_name: ray-memory-exporter
    scrape_interval: 15s
    sample_limit: 50000
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: ray-memory}
      # An ended pod keeps its address, and would be reported as an exporter that is down.
      - {action: drop, source_labels: [__meta_kubernetes_pod_phase], regex: Failed|Succeeded}
      - {target_label: namespace, source_labels: [__meta_kubernetes_namespace]}
      - {target_label: pod, source_labels: [__meta_kubernetes_pod_name]}
      - {target_label: node, source_labels: [__meta_kubernetes_pod_node_name]}
      - {target_label: ray_io_cluster, source_labels: [__meta_kubernetes_pod_label_ray_io_cluster]}
