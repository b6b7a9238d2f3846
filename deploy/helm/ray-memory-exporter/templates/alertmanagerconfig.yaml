{{- if and .Values.slack.direct (not .Values.daemonset.enabled) }}
{{- fail "slack.direct is for the DaemonSet; for sidecars, use add_sidecar.py --slack-secret" }}
{{- end }}
{{- if and .Values.slack.enabled (not .Values.slack.direct) }}
{{- $spec := .Files.Get "files/alertmanager-config.yaml" | fromYaml }}
{{- range $spec.receivers }}
{{- range .slackConfigs }}
{{- $_ := set . "apiURL" (dict "name" $.Values.slack.secretName "key" $.Values.slack.secretKey) }}
{{- /* After `helm upgrade --reuse-values` the value is missing, and not false. */}}
{{- if eq (toString $.Values.slack.titleLink) "false" }}{{ $_ := unset . "titleLink" }}{{ end }}
{{- end }}
{{- end }}
{{- range include "raymem.slackNamespaces" . | splitList " " }}
---
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  name: {{ include "raymem.name" $ }}
  namespace: {{ quote . }}
  labels: {{- include "raymem.labels" (list $ $.Values.monitoringLabels) | nindent 4 }}
spec:
  {{- /* Python's YAML reader, and so Ansible's, refuses a bare "=". */}}
  {{- toYaml $spec | replace "matchType: =\n" "matchType: \"=\"\n" | nindent 2 }}
{{- end }}
{{- end }}
