apiVersion: 1
providers:
  - name: ray-memory
    folder: Ray memory
    type: file
    options:
      path: "/var/lib/grafana/dashboards/ray-memory"
