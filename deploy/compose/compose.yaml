# The exporter, Prometheus, Alertmanager and Grafana for one Linux machine.
# See docs/deploy.md#docker-compose.
# All four use the host's network, where Ray's own ports are, and listen on its loopback only.
name: ray-memory

x-service: &service
  network_mode: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # it rotates

services:
  exporter:
    <<: *service
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command:
      - --web.listen-address=127.0.0.1:20265
      - --incidents.directory=/var/lib/ray-memory-exporter/incidents
      - --history.directory=/var/lib/ray-memory-exporter/history
    # To see Ray on the host and in other containers. Added capabilities take effect only for root,
    # and Docker's AppArmor profile would refuse it the host's processes.
    pid: host
    user: "0:0"
    cap_add: [SYS_PTRACE, DAC_READ_SEARCH]
    security_opt: ["no-new-privileges:true", "apparmor=unconfined"]
    read_only: true
    mem_limit: 256m
    volumes:
      - exporter:/var/lib/ray-memory-exporter
    deploy: # Delete this block on a machine without NVIDIA's container toolkit.
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --web.listen-address=127.0.0.1:9090
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=5GB
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ${RULES_FILE:-../../alerts/ray-memory.rules.yml}:/etc/prometheus/ray-memory.rules.yml:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    command:
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address= # or it would listen for peers on every interface
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
    volumes:
      - ../../alerts/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - ../../alerts/slack.tmpl:/etc/alertmanager/slack.tmpl:ro
      - alertmanager:/alertmanager
    secrets:
      - {source: slack-webhook-url, target: /etc/alertmanager/slack-webhook-url}

  grafana:
    <<: *service
    image: grafana/grafana:12.4.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose one and put it in deploy/compose/.env}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/ray-memory/fleet.json
    volumes:
      - ../../dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../dashboards/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../dashboards:/var/lib/grafana/dashboards/ray-memory:ro
      - grafana:/var/lib/grafana

secrets:
  # From a variable: a file would keep its owner and mode, and Alertmanager runs as nobody.
  slack-webhook-url:
    environment: SLACK_WEBHOOK_URL

volumes:
  exporter:
  prometheus:
  alertmanager:
  grafana:
