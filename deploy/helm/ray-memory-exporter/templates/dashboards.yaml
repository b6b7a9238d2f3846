{{- if .Values.dashboards.enabled }}
{{- $source := .Values.dashboards.datasource | default "default" | toJson }}
{{- $chosen := printf `{"text": %s, "value": %s}` $source $source }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "raymem.name" $ }}-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels: {{- include "raymem.labels" (list $ $.Values.dashboards.labels) | nindent 4 }}
data:
  # Grafana's sidecar puts every chart's files in one folder, where "node.json" would clash.
  raymem-{{ base $path }}: |
    {{- include "raymem.linkedFile" (list $ $path) | replace `{"text": "default", "value": "default"}` $chosen | trim | nindent 4 }}
{{- end }}
{{- end }}
