{{/* Short enough to take a suffix within Kubernetes' 63 characters. */}}
{{- define "raymem.name" -}}
{{- $name := contains "ray-memory" .Release.Name | ternary .Release.Name (printf "%s-ray-memory" .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "raymem.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the chart's context and a map of further labels. */}}
{{- define "raymem.labels" -}}
{{- $ := first . -}}
{{ include "raymem.selector" $ }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- with last . }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/*
The namespaces whose alerts go to Slack, as words. The operator confines an AlertmanagerConfig to
the alerts of its own namespace, so each needs one.
*/}}
{{- define "raymem.slackNamespaces" -}}
{{- without (prepend (.Values.sidecar.namespaces | default list) .Release.Namespace) "*" | uniq | join " " -}}
{{- end -}}

{{/*
The text of a file that is a symbolic link into the repository. Where git made no links, as on
Windows, the file holds only its target's path.
*/}}
{{- define "raymem.linkedFile" -}}
{{- $text := (first .).Files.Get (last .) -}}
{{- if or (not $text) (hasPrefix "../" $text) -}}
{{- fail (printf "%s is not the file that it links to; clone with git -c core.symlinks=true, or use the archive from helm package" (last .)) -}}
{{- end -}}
{{- $text -}}
{{- end -}}

{{/*
The DaemonSet's affinity: the user's, and off any node that GPU Operator has asked its GPU clients
to leave. A node without the label matches NotIn. Terms are alternatives, so each gets the rule.
*/}}
{{- define "raymem.affinity" -}}
{{- $rule := dict "key" "nvidia.com/gpu.deploy.client" "operator" "NotIn" "values" (list "false" "paused-for-driver-upgrade" "paused-for-mig-change") }}
{{- $affinity := deepCopy (.affinity | default dict) }}
{{- $node := $affinity.nodeAffinity | default dict }}
{{- $required := $node.requiredDuringSchedulingIgnoredDuringExecution | default dict }}
{{- $terms := $required.nodeSelectorTerms | default (list dict) }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $rule) }}
{{- end }}
{{- $_ := set $node "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- toYaml (set $affinity "nodeAffinity" $node) }}
{{- end }}
