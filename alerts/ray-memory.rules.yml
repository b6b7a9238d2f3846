# Alerts for ray-memory-exporter, for Prometheus 2.42 or newer. Generated: to change a
# threshold or a link, write your own copy with `ray-memory-exporter bundle`.
groups:
  - name: ray-memory-leaks
    rules:
      - record: scope:raymem_memory_room:bytes
        expr: |-
          clamp_min(raymem_memory_kill_threshold_bytes - max_over_time(raymem_memory_used_bytes[5m]), 0)

      - record: group:raymem_memory_floor:10m
        expr: |-
          min_over_time(raymem_group_memory_bytes[10m])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "10m"}
        expr: |-
          (
            (
              (group:raymem_memory_floor:10m - group:raymem_memory_floor:10m offset 30m) / 3
              < (group:raymem_memory_floor:10m - group:raymem_memory_floor:10m offset 10m) / 0.65
              < (group:raymem_memory_floor:10m offset 10m - group:raymem_memory_floor:10m offset 20m) / 0.65
              < (group:raymem_memory_floor:10m offset 20m - group:raymem_memory_floor:10m offset 30m) / 0.65
            )
            > ignoring (ray_session, role, group) group_left () 0.01 * raymem_memory_limit_bytes
          ) / 600 > ignoring (ray_session, role, group) group_left () scope:raymem_memory_room:bytes / 21600

      - record: process:raymem_growth:bytes_per_second
        labels: {"raymem_window": "10m"}
        expr: |-
          (min_over_time(raymem_process_memory_bytes[10m]) - min_over_time(raymem_process_memory_bytes[40m])) / 1800
          > ignoring (node_id, pid, actor_id, raymem_window) group_left ()
          0.35 * group:raymem_growth:bytes_per_second{raymem_window="10m"}
          and raymem_process_memory_bytes

      - record: group:raymem_memory_floor:20m
        expr: |-
          min_over_time(raymem_group_memory_bytes[20m])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "20m"}
        expr: |-
          (
            (
              (group:raymem_memory_floor:20m - group:raymem_memory_floor:20m offset 1h) / 3
              < (group:raymem_memory_floor:20m - group:raymem_memory_floor:20m offset 20m) / 0.65
              < (group:raymem_memory_floor:20m offset 20m - group:raymem_memory_floor:20m offset 40m) / 0.65
              < (group:raymem_memory_floor:20m offset 40m - group:raymem_memory_floor:20m offset 1h) / 0.65
            )
            > ignoring (ray_session, role, group) group_left () 0.01 * raymem_memory_limit_bytes
          ) / 1200 > ignoring (ray_session, role, group) group_left () scope:raymem_memory_room:bytes / 43200

      - record: process:raymem_growth:bytes_per_second
        labels: {"raymem_window": "20m"}
        expr: |-
          (min_over_time(raymem_process_memory_bytes[20m]) - min_over_time(raymem_process_memory_bytes[80m])) / 3600
          > ignoring (node_id, pid, actor_id, raymem_window) group_left ()
          0.35 * group:raymem_growth:bytes_per_second{raymem_window="20m"}
          and raymem_process_memory_bytes

      - record: group:raymem_memory_floor:40m
        expr: |-
          min_over_time(raymem_group_memory_bytes[40m])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "40m"}
        expr: |-
          (
            (
              (group:raymem_memory_floor:40m - group:raymem_memory_floor:40m offset 2h) / 3
              < (group:raymem_memory_floor:40m - group:raymem_memory_floor:40m offset 40m) / 0.65
              < (group:raymem_memory_floor:40m offset 40m - group:raymem_memory_floor:40m offset 80m) / 0.65
              < (group:raymem_memory_floor:40m offset 80m - group:raymem_memory_floor:40m offset 2h) / 0.65
            )
            > ignoring (ray_session, role, group) group_left () 0.01 * raymem_memory_limit_bytes
          ) / 2400 > ignoring (ray_session, role, group) group_left () scope:raymem_memory_room:bytes / 86400

      - record: process:raymem_growth:bytes_per_second
        labels: {"raymem_window": "40m"}
        expr: |-
          (min_over_time(raymem_process_memory_bytes[40m]) - min_over_time(raymem_process_memory_bytes[160m])) / 7200
          > ignoring (node_id, pid, actor_id, raymem_window) group_left ()
          0.35 * group:raymem_growth:bytes_per_second{raymem_window="40m"}
          and raymem_process_memory_bytes

      - record: group:raymem_memory_floor:90m
        expr: |-
          min_over_time(raymem_group_memory_bytes[90m])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "90m"}
        expr: |-
          (
            (
              (group:raymem_memory_floor:90m - group:raymem_memory_floor:90m offset 270m) / 3
              < (group:raymem_memory_floor:90m - group:raymem_memory_floor:90m offset 90m) / 0.65
              < (group:raymem_memory_floor:90m offset 90m - group:raymem_memory_floor:90m offset 3h) / 0.65
              < (group:raymem_memory_floor:90m offset 3h - group:raymem_memory_floor:90m offset 270m) / 0.65
            )
            > ignoring (ray_session, role, group) group_left () 0.01 * raymem_memory_limit_bytes
          ) / 5400 > ignoring (ray_session, role, group) group_left () scope:raymem_memory_room:bytes / 172800

      - record: process:raymem_growth:bytes_per_second
        labels: {"raymem_window": "90m"}
        expr: |-
          (min_over_time(raymem_process_memory_bytes[90m]) - min_over_time(raymem_process_memory_bytes[6h])) / 16200
          > ignoring (node_id, pid, actor_id, raymem_window) group_left ()
          0.35 * group:raymem_growth:bytes_per_second{raymem_window="90m"}
          and raymem_process_memory_bytes

      - record: group:raymem_memory_floor:3h
        expr: |-
          min_over_time(raymem_group_memory_bytes[3h])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "3h"}
        expr: |-
          (
            (
              (group:raymem_memory_floor:3h - group:raymem_memory_floor:3h offset 9h) / 3
              < (group:raymem_memory_floor:3h - group:raymem_memory_floor:3h offset 3h) / 0.65
              < (group:raymem_memory_floor:3h offset 3h - group:raymem_memory_floor:3h offset 6h) / 0.65
              < (group:raymem_memory_floor:3h offset 6h - group:raymem_memory_floor:3h offset 9h) / 0.65
            )
            > ignoring (ray_session, role, group) group_left () 0.01 * raymem_memory_limit_bytes
          ) / 10800 > ignoring (ray_session, role, group) group_left () scope:raymem_memory_room:bytes / 172800

      - record: process:raymem_growth:bytes_per_second
        labels: {"raymem_window": "3h"}
        expr: |-
          (min_over_time(raymem_process_memory_bytes[3h]) - min_over_time(raymem_process_memory_bytes[12h])) / 32400
          > ignoring (node_id, pid, actor_id, raymem_window) group_left ()
          0.35 * group:raymem_growth:bytes_per_second{raymem_window="3h"}
          and raymem_process_memory_bytes

      - record: process:raymem_leak:bytes_per_second
        expr: |-
          max without (raymem_window) (last_over_time(process:raymem_growth:bytes_per_second[6h])) and raymem_process_memory_bytes

      - record: group:raymem_leak:bytes_per_second
        expr: |-
          max without (raymem_window) (last_over_time(group:raymem_growth:bytes_per_second[6h])) and raymem_group_memory_bytes > 0

      - alert: RayProcessMemoryLeak
        expr: |-
          scope:raymem_memory_room:bytes / ignoring (ray_session, role, group, node_id, pid, actor_id) group_right () process:raymem_leak:bytes_per_second
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A process's memory grows steadily and will get workers killed."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "time" }}{{ if lt . 60.0 }}under a minute
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else }}about {{ printf "%f / 3600" . | query | first | value | printf "%.0f" }} h
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{- $process := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,group=%q,pid=%q,actor_id=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.group $labels.pid $labels.actor_id -}}
            {{ template "process" $labels }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} holds
            {{ with printf `raymem_process_memory_bytes{%s}` $process | query }}{{ template "size" (. | first | value) }}{{ end }}
            and grows
            {{ with printf `3600 * process:raymem_leak:bytes_per_second{%s}` $process | query }}{{ template "size" (. | first | value) }}{{ end }}
            an hour. Ray will start killing in {{ template "time" $value }}.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayProcessMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayGroupMemoryLeak
        expr: |-
          scope:raymem_memory_room:bytes / ignoring (ray_session, role, group) group_right () group:raymem_leak:bytes_per_second unless ignoring (node_id, pid, actor_id) max without (raymem_window) (last_over_time(process:raymem_growth:bytes_per_second[6h]))
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A group's memory grows steadily and will get workers killed."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "time" }}{{ if lt . 60.0 }}under a minute
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else }}about {{ printf "%f / 3600" . | query | first | value | printf "%.0f" }} h
            {{- end }}{{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{- $group := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,group=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.group -}}
            {{ $labels.group }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} holds
            {{ with printf `raymem_group_memory_bytes{%s}` $group | query }}{{ template "size" (. | first | value) }}{{ end }}
            and grows
            {{ with printf `3600 * group:raymem_leak:bytes_per_second{%s}` $group | query }}{{ template "size" (. | first | value) }}{{ end }}
            an hour. Ray will start killing in {{ template "time" $value }}.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGroupMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayMemoryRunningOut
        expr: |-
          scope:raymem_memory_room:bytes / (deriv(raymem_memory_used_bytes[5m]) > 0) < 30.0 unless ignoring (ray_session, role, group) group:raymem_leak:bytes_per_second
        keep_firing_for: 15m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Memory will reach the level at which Ray kills workers."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "time" }}{{ if lt . 60.0 }}under a minute
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else }}about {{ printf "%f / 3600" . | query | first | value | printf "%.0f" }} h
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Memory on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} is running out. Ray will start killing in {{ template "time" $value }}.
            {{- with printf `topk(1, max_over_time(raymem_process_memory_bytes{%s}[5m]))` $scope | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_group_memory_bytes{%s}[5m])) > 1.2 * scalar(max(max_over_time(raymem_process_memory_bytes{%s}[5m])) or vector(0))` $scope $scope | query }} The largest group is {{ . | first | label "group" }} with {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryRunningOut.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-levels
    rules:
      # The exporter samples every second, so the peak covers the time between scrapes.
      - record: scope:raymem_memory_peak:ratio
        expr: |-
          max_over_time(raymem_memory_peak_bytes[5m])
          / (last_over_time(raymem_memory_limit_bytes[5m]) > 0)

      - record: scope:raymem_memory_critical:ratio
        expr: |-
          clamp_max(last_over_time(raymem_memory_kill_threshold_bytes[5m])
            / last_over_time(raymem_memory_limit_bytes[5m]), 0.95)

      # No `for`: Ray kills within a second, and usage then falls.
      - alert: RayMemoryCritical
        expr: |-
          scope:raymem_memory_peak:ratio >= 0.999999 * scope:raymem_memory_critical:ratio
        keep_firing_for: 15m
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "Memory has reached the level at which Ray kills workers."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Memory on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} reached {{ $value | humanizePercentage | reReplaceAll `(\.\d)\d+` `$1` }}
            {{ with printf `last_over_time(raymem_memory_limit_bytes{%s}[5m])` $scope | query }}of {{ template "size" (. | first | value) }}{{ end }}.
            {{- with printf `100 * raymem_memory_kill_threshold_bytes{%s} / raymem_memory_limit_bytes{%s}` $scope $scope | query }} Killing starts at {{ . | first | value | printf "%.3g" }}%.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_process_memory_bytes{%s}[5m]))` $scope | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_group_memory_bytes{%s}[5m])) > 1.2 * scalar(max(max_over_time(raymem_process_memory_bytes{%s}[5m])) or vector(0))` $scope $scope | query }} The largest group is {{ . | first | label "group" }} with {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryCritical.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayMemoryHigh
        expr: |-
          scope:raymem_memory_peak:ratio >= 0.999999 * (scope:raymem_memory_critical:ratio - 0.05)
        keep_firing_for: 15m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Memory is close to the level at which Ray kills workers."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Memory on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} reached {{ $value | humanizePercentage | reReplaceAll `(\.\d)\d+` `$1` }}
            {{ with printf `last_over_time(raymem_memory_limit_bytes{%s}[5m])` $scope | query }}of {{ template "size" (. | first | value) }}{{ end }}.
            {{- with printf `100 * raymem_memory_kill_threshold_bytes{%s} / raymem_memory_limit_bytes{%s}` $scope $scope | query }} Killing starts at {{ . | first | value | printf "%.3g" }}%.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_process_memory_bytes{%s}[5m]))` $scope | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_group_memory_bytes{%s}[5m])) > 1.2 * scalar(max(max_over_time(raymem_process_memory_bytes{%s}[5m])) or vector(0))` $scope $scope | query }} The largest group is {{ . | first | label "group" }} with {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-gpu
    rules:
      - record: gpu:raymem_gpu_memory_room:bytes
        expr: |-
          clamp_min(raymem_gpu_memory_capacity_bytes - max_over_time(raymem_gpu_memory_used_bytes[30m]), 0)

      - record: process:raymem_gpu_memory_floor:10m
        expr: |-
          min_over_time(raymem_process_gpu_memory_bytes[10m]) and last_over_time(raymem_process_gpu_memory_bytes[5m])

      - record: process:raymem_gpu_memory_floor:40m
        expr: |-
          min_over_time(raymem_process_gpu_memory_bytes[40m]) and last_over_time(raymem_process_gpu_memory_bytes[5m])

      - record: process:raymem_gpu_memory_floor:2h
        expr: |-
          min_over_time(raymem_process_gpu_memory_bytes[2h]) and last_over_time(raymem_process_gpu_memory_bytes[5m])

      - record: process:raymem_gpu_growth:bytes_per_second
        expr: |-
          (
            (
              (
                (process:raymem_gpu_memory_floor:10m - process:raymem_gpu_memory_floor:10m offset 30m) / 3
                < (process:raymem_gpu_memory_floor:10m - process:raymem_gpu_memory_floor:10m offset 10m) / 0.65
                < (process:raymem_gpu_memory_floor:10m offset 10m - process:raymem_gpu_memory_floor:10m offset 20m) / 0.65
                < (process:raymem_gpu_memory_floor:10m offset 20m - process:raymem_gpu_memory_floor:10m offset 30m) / 0.65
              )
              > ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left () 0.005 * raymem_gpu_memory_capacity_bytes
            ) / 600
            > ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left () gpu:raymem_gpu_memory_room:bytes / 21600
          )
          or (
            (
              (
                (process:raymem_gpu_memory_floor:40m - process:raymem_gpu_memory_floor:40m offset 2h) / 3
                < (process:raymem_gpu_memory_floor:40m - process:raymem_gpu_memory_floor:40m offset 40m) / 0.65
                < (process:raymem_gpu_memory_floor:40m offset 40m - process:raymem_gpu_memory_floor:40m offset 80m) / 0.65
                < (process:raymem_gpu_memory_floor:40m offset 80m - process:raymem_gpu_memory_floor:40m offset 2h) / 0.65
              )
              > ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left () 0.005 * raymem_gpu_memory_capacity_bytes
            ) / 2400
            > ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left () gpu:raymem_gpu_memory_room:bytes / 86400
          )
          or (
            (
              (
                (process:raymem_gpu_memory_floor:2h - process:raymem_gpu_memory_floor:2h offset 6h) / 3
                < (process:raymem_gpu_memory_floor:2h - process:raymem_gpu_memory_floor:2h offset 2h) / 0.65
                < (process:raymem_gpu_memory_floor:2h offset 2h - process:raymem_gpu_memory_floor:2h offset 4h) / 0.65
                < (process:raymem_gpu_memory_floor:2h offset 4h - process:raymem_gpu_memory_floor:2h offset 6h) / 0.65
              )
              > ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left () 0.005 * raymem_gpu_memory_capacity_bytes
            ) / 7200
            > ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left () gpu:raymem_gpu_memory_room:bytes / 86400
          )

      - alert: RayGpuMemoryLeak
        expr: |-
          gpu:raymem_gpu_memory_room:bytes / ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_right ()
          last_over_time(process:raymem_gpu_growth:bytes_per_second[2h]) and raymem_process_gpu_memory_bytes
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A process's GPU memory grows steadily and will fill the device."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "time" }}{{ if lt . 60.0 }}under a minute
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else }}about {{ printf "%f / 3600" . | query | first | value | printf "%.0f" }} h
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{- $process := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,group=%q,pid=%q,actor_id=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.group $labels.pid $labels.actor_id -}}
            {{ template "process" $labels }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} holds
            {{ with printf `raymem_process_gpu_memory_bytes{%s}` $process | query }}{{ template "size" (. | first | value) }}{{ end }}
            of GPU {{ $labels.gpu }} and grows
            {{ with printf `3600 * last_over_time(process:raymem_gpu_growth:bytes_per_second{%s}[2h])` $process | query }}{{ template "size" (. | first | value) }}{{ end }}
            an hour. The GPU will be full in {{ template "time" $value }}.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayGpuMemoryHigh
        expr: |-
          raymem_gpu_memory_used_bytes / (raymem_gpu_memory_capacity_bytes > 0) >= 0.97
        for: 5m
        keep_firing_for: 15m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A GPU's memory is nearly full."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            {{- $gpu := printf "job=%q,instance=%q,gpu=%q,uuid=%q" $labels.job $labels.instance $labels.gpu $labels.uuid -}}
            GPU {{ $labels.gpu }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} is {{ $value | humanizePercentage | reReplaceAll `(\.\d)\d+` `$1` }} full.
            {{ with printf `topk(1, raymem_process_gpu_memory_bytes{%s})` $gpu | query }}The largest holder is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ else }}No process in the exporter's sight holds it.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-storage
    rules:
      - record: device:raymem_disk_used:ratio
        expr: |-
          1 - last_over_time(raymem_disk_available_bytes[5m]) / (last_over_time(raymem_disk_capacity_bytes[5m]) > 0)

      - alert: RayDiskCritical
        expr: |-
          device:raymem_disk_used:ratio >= 0.999999 * last_over_time(raymem_disk_threshold_ratio[5m])
          or device:raymem_disk_used:ratio >= 0.999999 * 0.95
        for: 1m
        keep_firing_for: 15m
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "A disk is too full for Ray to spill objects to it."
          description: >-
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            Disk {{ $labels.device }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} is {{ $value | humanizePercentage | reReplaceAll `(\.\d)\d+` `$1` }} full.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayDiskCritical.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - record: device:raymem_disk_room:bytes
        expr: |-
          raymem_disk_available_bytes - (1 - raymem_disk_threshold_ratio) * raymem_disk_capacity_bytes

      - record: device:raymem_disk_floor:5m
        expr: |-
          raymem_disk_capacity_bytes - max_over_time(raymem_disk_available_bytes[5m])

      - record: device:raymem_disk_floor:20m
        expr: |-
          raymem_disk_capacity_bytes - max_over_time(raymem_disk_available_bytes[20m])

      - record: device:raymem_disk_floor:2h
        expr: |-
          raymem_disk_capacity_bytes - max_over_time(raymem_disk_available_bytes[2h])

      - record: device:raymem_disk_growth:bytes_per_second
        expr: |-
          (
            (
              (device:raymem_disk_floor:5m - device:raymem_disk_floor:5m offset 15m) / 3
              < (device:raymem_disk_floor:5m - device:raymem_disk_floor:5m offset 5m) / 0.5
              < (device:raymem_disk_floor:5m offset 5m - device:raymem_disk_floor:5m offset 10m) / 0.5
              < (device:raymem_disk_floor:5m offset 10m - device:raymem_disk_floor:5m offset 15m) / 0.5
            ) / 300
            > (device:raymem_disk_room:bytes > 0) / 7200
          )
          or (
            (
              (device:raymem_disk_floor:20m - device:raymem_disk_floor:20m offset 1h) / 3
              < (device:raymem_disk_floor:20m - device:raymem_disk_floor:20m offset 20m) / 0.5
              < (device:raymem_disk_floor:20m offset 20m - device:raymem_disk_floor:20m offset 40m) / 0.5
              < (device:raymem_disk_floor:20m offset 40m - device:raymem_disk_floor:20m offset 1h) / 0.5
            ) / 1200
            > (device:raymem_disk_room:bytes > 0) / 28800
          )
          or (
            (
              (device:raymem_disk_floor:2h - device:raymem_disk_floor:2h offset 6h) / 3
              < (device:raymem_disk_floor:2h - device:raymem_disk_floor:2h offset 2h) / 0.5
              < (device:raymem_disk_floor:2h offset 2h - device:raymem_disk_floor:2h offset 4h) / 0.5
              < (device:raymem_disk_floor:2h offset 4h - device:raymem_disk_floor:2h offset 6h) / 0.5
            ) / 7200
            > (device:raymem_disk_room:bytes > 0) / 86400
          )

      - alert: RayDiskRunningOut
        expr: |-
          device:raymem_disk_room:bytes / device:raymem_disk_growth:bytes_per_second
        keep_firing_for: 1h
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A disk fills steadily and will reach Ray's threshold."
          description: >-
            {{- define "time" }}{{ if lt . 60.0 }}under a minute
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else }}about {{ printf "%f / 3600" . | query | first | value | printf "%.0f" }} h
            {{- end }}{{ end -}}
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            Disk {{ $labels.device }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} will reach Ray's threshold in {{ template "time" $value }}.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayDiskRunningOut.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayObjectStoreFull
        expr: |-
          (
            last_over_time(raymem_object_store_used_bytes[5m])
            / (last_over_time(raymem_object_store_capacity_bytes[5m]) > 0)
          ) >= 0.95
        for: 10m
        keep_firing_for: 15m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Ray's object store stays full."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            The object store on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} is {{ $value | humanizePercentage | reReplaceAll `(\.\d)\d+` `$1` }} full.
            {{ with printf `topk(1, sum without (location) (raymem_process_object_store_bytes{%s}) > 0)` $scope | query }}The largest owner on this node is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }} of objects.{{ else }}No owner of the objects is known on this node.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayObjectStoreFull.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayObjectStoreSpilling
        expr: |-
          deriv(raymem_spill_bytes[5m]) >= 20971520
        for: 10m
        keep_firing_for: 15m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Ray keeps spilling objects to disk."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Ray on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} spills
            {{ template "size" $value }} a second to {{ $labels.device }}.
            {{ with printf `topk(1, sum without (location) (raymem_process_object_store_bytes{%s}) > 0)` $scope | query }}The largest owner on this node is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }} of objects.{{ else }}No owner of the objects is known on this node.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayObjectStoreSpilling.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-events
    rules:
      - alert: RayOomKill
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="ray_oom_kill"}[15m]))
          > 0 > time() - 900
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "Ray killed a worker because memory ran out."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Ray killed a worker on {{ with printf `last_over_time(raymem_scope_info{%s}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} because memory ran out.
            The victim is often a bystander.
            {{- with printf `topk(1, max_over_time(raymem_process_memory_bytes{%s}[5m]))` $scope | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_group_memory_bytes{%s}[5m])) > 1.2 * scalar(max(max_over_time(raymem_process_memory_bytes{%s}[5m])) or vector(0))` $scope $scope | query }} The largest group is {{ . | first | label "group" }} with {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayOomKill.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayKernelOomKill
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="kernel_oom_kill"}[15m]))
          > 0 > time() - 900
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "The kernel killed a process because memory ran out."
          description: >-
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "process" }}{{ .group }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            The kernel killed a process on {{ with printf `last_over_time(raymem_scope_info{%s}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} because memory ran out.
            Ray reports this only as a worker that died.
            {{- with printf `topk(1, max_over_time(raymem_process_memory_bytes{%s}[5m]))` $scope | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_group_memory_bytes{%s}[5m])) > 1.2 * scalar(max(max_over_time(raymem_process_memory_bytes{%s}[5m])) or vector(0))` $scope $scope | query }} The largest group is {{ . | first | label "group" }} with {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayKernelOomKill.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # Good runs often end with a worker's death. So an actor or driver from before the crash must
      # outlive it or, on a node that runs only tasks, a task worker.
      - alert: RayWorkerCrash
        expr: |-
          (
            max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="worker_crash"}[15m]))
            > 0 > time() - 900
            > min without (ray_session, role, group, node_id, pid, actor_id) (raymem_process_start_timestamp_seconds{role=~"actor|driver"})
          )
          or (
            max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="worker_crash"}[15m]))
            > 0 > time() - 900
            and ignoring (ray_session, role, group) raymem_group_processes{role="task"} > 0
            unless ignoring (ray_session, role, group) max_over_time(raymem_group_processes{role=~"actor|driver"}[20m]) > 0
          )
        for: 3m
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A Ray worker died unexpectedly while its job was running."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            A Ray worker on {{ with printf `last_over_time(raymem_scope_info{%s}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} died unexpectedly, and the job went on.
            Run `ray-memory-exporter explain` on the job's log to learn why.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayWorkerCrash.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # After a clean stop the series is absent, and in a scale-down the target goes too.
      - alert: RayletGone
        expr: |-
          raymem_raylet_up == 0
        for: 3m
        keep_firing_for: 5m
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "A raylet vanished without a clean stop."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            The raylet of node {{ printf "%.8s" $labels.node_id }}...
            on {{ with printf `last_over_time(raymem_scope_info{%s}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} vanished without a clean stop, and its workers with it.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayletGone.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # The second line keeps one overflow from counting as a rate, whatever the thresholds.
      - alert: RayTokenOverflowRateHigh
        expr: |-
          60 * rate(raymem_group_token_overflows_total[15m]) >= 1
          and increase(raymem_group_token_overflows_total[15m]) >= 3
        for: 5m
        keep_firing_for: 15m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Sequences keep overflowing the model's context."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{ $labels.group }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} logs
            {{ printf "%.1f" $value }} token overflows a minute.
            Each one ends a trajectory or fails a request; none uses up memory.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayTokenOverflowRateHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayTokenClipRatioHigh
        expr: |-
          last_over_time(raymem_group_token_clip_ratio[5m]) >= 0.2
        for: 15m
        keep_firing_for: 15m
        labels: {severity: info, component: ray-memory}
        annotations:
          summary: "Many sequences are cut at the length limit."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{ $labels.group }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} cut {{ $value | humanizePercentage | reReplaceAll `(\.\d)\d+` `$1` }} of the last step's
            {{ $labels.sequence }}s at the length limit.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayTokenClipRatioHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

  - name: ray-memory-exporter
    rules:
      # 1 for a target that is this exporter, and 0 just after its Ray stopped cleanly, when the
      # exporter may end with the job. It keeps its value while the target is down. A target that
      # never answered is known only by its job's name.
      - record: instance:raymem_exporter_expected:bool
        expr: |-
          (
            0 * (up == 1)
            and ignoring (version, scope, ray_session, node_id) last_over_time(raymem_raylet_up[10m]) == 1
            unless ignoring (version, scope, ray_session, node_id) raymem_raylet_up
          )
          or (up == 1 and ignoring (version, scope, ray_session, node_id) raymem_build_info)
          or (last_over_time(instance:raymem_exporter_expected:bool[1h]) and up == 0)
          or (1 + up{job=~".*ray-memory-exporter.*"} == 1)

      - alert: RayMemoryExporterDown
        expr: |-
          up == 0 and instance:raymem_exporter_expected:bool == 1
        for: 10m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Prometheus cannot scrape the exporter."
          description: >-
            Prometheus cannot scrape the exporter at {{ $labels.instance }},
            so no memory alert can fire for that node.
            Prometheus's Targets page has the error.
            If the node died, look at its last minutes on the dashboard.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryExporterDown.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayMemoryExporterBlind
        expr: |-
          last_over_time(raymem_collector_success[5m]) == 0
        for: 10m
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "The exporter cannot read one of its sources."
          description: >-
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            {{- $collector := printf "job=%q,instance=%q,collector=%q" $labels.job $labels.instance $labels.collector -}}
            The {{ $labels.collector }} collector on
            {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} fails{{ with printf `raymem_blind_spot_info{%s}` $collector | query }}{{ range . }} ({{ .Labels.reason }}){{ end }}{{ end }},
            so the alerts that need it cannot fire.
            `ray-memory-exporter status` on that node says how to mend it.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryExporterBlind.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"
