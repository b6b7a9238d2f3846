# Not needed where Grafana already has this Prometheus: the dashboards let you choose one.
apiVersion: 1
datasources:
  - name: Prometheus (Ray memory)
    uid: raymem-prometheus
    type: prometheus
    access: proxy
    url: "http://localhost:9090"
