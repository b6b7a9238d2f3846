{{- if .Values.rules.enabled }}
{{- $text := .Values.rules.file | default (include "raymem.linkedFile" (list . "files/ray-memory.rules.yml")) }}
{{- with .Values.rules.grafanaUrl }}
{{- $text = regexReplaceAllLiteral `dashboard_url: "\S+?/d/raymem-` $text (printf `dashboard_url: "%s/d/raymem-` (trimSuffix "/" .)) }}
{{- end }}
{{- with .Values.rules.infoSeverity }}
{{- $text = replace "{severity: info," (printf "{severity: %s," .) $text }}
{{- end }}
{{- $groups := (fromYaml $text).groups }}
{{- if not $groups }}
{{- fail "rules.file holds no rule groups; pass it with --set-file rules.file=DIR/ray-memory.rules.yml" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "raymem.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "raymem.labels" (list . .Values.monitoringLabels) | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
