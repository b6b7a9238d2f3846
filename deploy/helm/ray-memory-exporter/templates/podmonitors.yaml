{{- define "raymem.scrape" -}}
sampleLimit: {{ int .Values.podMonitors.sampleLimit }}
podMetricsEndpoints:
  # Not "metrics", which KubeRay's own PodMonitors would scrape a second time.
  - port: ray-memory
    interval: {{ .Values.podMonitors.interval }}
    relabelings:
      # The rules know a target that has never answered by this name.
      - {action: replace, targetLabel: job, replacement: ray-memory-exporter}
      - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}

{{- if .Values.podMonitors.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "raymem.name" . }}-sidecar
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "raymem.labels" (list . .Values.monitoringLabels) | nindent 4 }}
spec:
  {{- $namespaces := .Values.sidecar.namespaces | default (list .Release.Namespace) }}
  namespaceSelector:
    {{- if has "*" $namespaces }}
    any: true
    {{- else }}
    matchNames: {{ toJson $namespaces }}
    {{- end }}
  selector:
    matchLabels:
      ray.io/is-ray-node: "yes"
  {{- include "raymem.scrape" . | nindent 2 }}
        - action: replace
          targetLabel: ray_io_cluster
          sourceLabels: [__meta_kubernetes_pod_label_ray_io_cluster]
{{- if .Values.daemonset.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "raymem.name" . }}-daemonset
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "raymem.labels" (list . .Values.monitoringLabels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "raymem.selector" . | nindent 6 }}
  {{- include "raymem.scrape" . | nindent 2 }}
  {{- with .Values.daemonset.rayCluster }}
        - {action: replace, targetLabel: ray_io_cluster, replacement: {{ quote . }}}
  {{- end }}
  {{- with .Values.daemonset.rayClusterNodeLabel }}
        - action: replace
          targetLabel: ray_io_cluster
          sourceLabels: [__meta_kubernetes_node_label_{{ regexReplaceAll "[^A-Za-z0-9_]" . "_" }}]
          regex: (.+)
  attachMetadata: {node: true}
  {{- end }}
{{- end }}
{{- end }}
