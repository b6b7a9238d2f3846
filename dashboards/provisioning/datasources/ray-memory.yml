# Not needed where Grafana already has this Prometheus: name it with `bundle --grafana-datasource`.
apiVersion: 1
datasources:
  - name: Prometheus (Ray memory)
    uid: raymem-prometheus
    type: prometheus
    access: proxy
    url: "http://localhost:9090"
