{{- if .Values.daemonset.enabled }}
{{- $values := .Values.daemonset }}
{{- /* `helm upgrade --reuse-values` from 0.1 has no such key. */}}
{{- $guard := $values.guard | default dict }}
{{- $context := deepCopy $values.securityContext }}
{{- if and $guard.restart (not $guard.dryRun) }}
{{- $_ := set $context.capabilities "add" (append $context.capabilities.add "KILL") }}
{{- end }}
{{- $postsToSlack := and .Values.slack.enabled .Values.slack.direct }}
{{- $repository := required "set image.repository to your build of deploy/Dockerfile, or daemonset.enabled=false if you use sidecars" .Values.image.repository }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "raymem.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "raymem.labels" (list . dict) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "raymem.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 25%
  template:
    metadata:
      labels: {{- include "raymem.labels" (list . dict) | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {{- merge dict ($values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 8 }}
      affinity: {{- include "raymem.affinity" $values | nindent 8 }}
      {{- range $key := list "runtimeClassName" "priorityClassName" "tolerations" }}
      {{- with get $values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: ray-memory-exporter
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --incidents.directory=/var/lib/ray-memory-exporter/incidents
            - --history.directory=/var/lib/ray-memory-exporter/history
            {{- if $postsToSlack }}
            - --slack.webhook-file=/etc/ray-memory-slack/{{ .Values.slack.secretKey }}
            {{- end }}
            {{- range $guard.restart }}
            - {{ printf "--guard.restart=%s" . | quote }}
            {{- end }}
            {{- range $guard.assumeRestartable }}
            - {{ printf "--guard.assume-restartable=%s" . | quote }}
            {{- end }}
            {{- if $guard.dryRun }}
            - --guard.dry-run
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # NVML on every GPU, without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: ray-memory, containerPort: 20265}
          {{- with $values.livenessProbe }}
          livenessProbe: {{- toYaml . | nindent 12 }}
          {{- end }}
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext: {{- toYaml $context | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/ray-memory-exporter}
            {{- if $postsToSlack }}
            - {name: slack, mountPath: /etc/ray-memory-slack, readOnly: true}
            {{- end }}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: state
          hostPath: {path: {{ quote $values.stateHostPath }}, type: DirectoryOrCreate}
        {{- if $postsToSlack }}
        - name: slack
          secret: {secretName: {{ quote .Values.slack.secretName }}}
        {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
