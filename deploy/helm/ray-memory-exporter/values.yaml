# files/ holds symbolic links, so use `helm package` to take this chart out of the repository.

# No image is published: build deploy/Dockerfile and push it. Only the DaemonSet needs it.
image:
  repository: ""
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

# One exporter on each node, which sees every Ray pod there. Switch it off if you use sidecars.
daemonset:
  enabled: true
  # GPU Operator 25.10 and later need "nvidia", unless its NRI plugin is on.
  runtimeClassName: ""
  nodeSelector: {}
  # The chart adds a rule by which GPU Operator can clear a node for a driver upgrade.
  affinity: {}
  tolerations:
    - operator: Exists
  priorityClassName: ""
  podAnnotations: {}
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 256Mi}
  # Patient: a node that is short of memory is slow, and that is when the exporter matters.
  livenessProbe:
    httpGet: {path: /-/healthy, port: ray-memory}
    periodSeconds: 30
    timeoutSeconds: 10
    failureThreshold: 10
  securityContext:
    # Added capabilities take effect only for root. These two open /proc/PID of other users.
    runAsUser: 0
    runAsGroup: 0
    capabilities:
      drop: [ALL]
      add: [SYS_PTRACE, DAC_READ_SEARCH]
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    seccompProfile: {type: RuntimeDefault}
    # The runtime's profile would refuse it a privileged Ray pod. Set null before Kubernetes 1.30.
    appArmorProfile: {type: Unconfined}
  # A node can hold pods of several Ray clusters, so by default its series have no ray_io_cluster.
  # Where each node serves one, name it, or name a label of the nodes that does. The label wins.
  rayCluster: ""
  rayClusterNodeLabel: ""
  # The guard; see docs/guard.md. Naming a class to restart adds the capability KILL.
  guard: {restart: [], assumeRestartable: [], dryRun: false}
  # The folder on each node that keeps incident files and the history.
  stateHostPath: /var/lib/ray-memory-exporter
  # For a config file, or for the driver's libraries where the runtime does not mount them.
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

sidecar:
  # Where your Ray pods with a sidecar run. Empty: the release's namespace. ["*"]: everywhere.
  # Their alerts then need `alertmanagerConfigMatcherStrategy: {type: None}` on your Alertmanager.
  namespaces: []

# Labels by which your Prometheus and Alertmanager select their resources. kube-prometheus-stack
# wants the name of its own Helm release.
monitoringLabels:
  release: prometheus

podMonitors:
  enabled: true
  interval: 15s
  # A scrape with more samples fails as a whole. Raise this if you raise --max-processes.
  sampleLimit: 50000

rules:
  enabled: true
  # Grafana as your browser reaches it, for the alerts' links.
  grafanaUrl: ""
  # Rules with your own thresholds, from `ray-memory-exporter bundle DIR`:
  #   --set-file rules.file=DIR/ray-memory.rules.yml
  file: ""
  # The severity of RayTokenClipRatioHigh and of caught GPU errors. kube-prometheus-stack mutes "info".
  infoSeverity: info

dashboards:
  enabled: true
  # What Grafana's dashboard sidecar looks for, and where. Empty: the release's namespace.
  labels:
    grafana_dashboard: "1"
  namespace: ""
  # The name of Grafana's data source for this Prometheus, if it is not the default one.
  datasource: ""

slack:
  enabled: true
  # Holds the webhook's URL. Create it in the release's namespace and each of sidecar.namespaces.
  secretName: ray-memory-slack
  secretKey: webhook-url
  # The DaemonSet's exporters post to Slack themselves, in the place of Alertmanager.
  direct: false
  # The title links to the dashboard. Prometheus Operator 0.88.0, and no other, needs false.
  titleLink: true
