# Alerts for ray-memory-exporter 0.2 or newer, on Prometheus 2.42 or newer. Generated: to
# change a threshold or a link, write your own copy with `ray-memory-exporter bundle`.
groups:
  - name: ray-memory-leaks
    rules:
      # One process grows steadily, and will take its scope to the kill threshold within 48 h. The
      # value is the seconds left. The warning outlasts a missed scrape, and ends at the first
      # scrape that lacks it.
      - alert: RayProcessMemoryLeak
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayProcessMemoryLeak"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayProcessMemoryLeak"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "One process's memory grows steadily and will get workers killed."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{- $this := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,group=%q,node_id=%q,pid=%q,actor_id=%q,exported_role=%q,exported_group=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.group $labels.node_id $labels.pid $labels.actor_id $labels.exported_role $labels.exported_group -}}
            {{ template "holder" $labels }} on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            holds {{ with printf `last_over_time(raymem_warning_held_bytes{alertname="RayProcessMemoryLeak",%v}[5m])` $this | query }}{{ template "size" (. | first | value) }}{{ end }}
            and {{ with printf `3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname="RayProcessMemoryLeak",%v}[5m])` $this | query }}grows {{ template "size" (. | first | value) }} an hour. Ray will start killing in {{ template "time" $value }}.{{ end }}
            {{- with printf `raymem_process_children_memory_bytes{%v} > 0.1 * raymem_process_memory_bytes{%v}` $this $this | query }} Its child processes hold {{ template "size" (. | first | value) }} of that.{{ end }}
            {{- with printf `raymem_process_info{%v}` $this | query }}{{ with . | first | label "actor_name" }} Its name is {{ . }}.{{ end }}{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "time" -}}
            {{ if lt . 60.0 }}under a minute
            {{- else if lt . 90.0 }}about {{ printf "%.0f" . }} s
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else if lt . 172800.0 }}about {{ printf "%f / 3600" . | query | first | value | printf "%.1f" }} h
            {{- else }}about {{ printf "%f / 86400" . | query | first | value | printf "%.1f" }} days{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayProcessMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with or $labels.exported_group $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      # A whole group does so, with no single culprit: equal workers, actors that are never
      # released, or memory outside any process. The value is the seconds left. The warning outlasts
      # a missed scrape, and ends at the first scrape that lacks it.
      - alert: RayGroupMemoryLeak
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayGroupMemoryLeak"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayGroupMemoryLeak"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A whole group's memory grows steadily and will get workers killed."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{- $this := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,group=%q,exported_role=%q,exported_group=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.group $labels.exported_role $labels.exported_group -}}
            {{ if eq (or $labels.exported_role $labels.role) "unattributed" }}Something outside
            every visible process (the kernel, tmpfs or another tenant)
            {{- else }}{{ template "holder" $labels }}{{ end }} on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            holds {{ with printf `last_over_time(raymem_warning_held_bytes{alertname="RayGroupMemoryLeak",%v}[5m])` $this | query }}{{ template "size" (. | first | value) }}{{ end }}
            and {{ with printf `3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname="RayGroupMemoryLeak",%v}[5m])` $this | query }}grows {{ template "size" (. | first | value) }} an hour. Ray will start killing in {{ template "time" $value }}.{{ end }}
            {{- with printf `raymem_group_processes{%v} > 1` $this | query }} No single one of its {{ . | first | value | printf "%.0f" }} processes stands out.{{ end }}
            {{- with printf `min_over_time(raymem_group_processes{%v}[1h]) - min_over_time(raymem_group_processes{%v}[1h] offset 1h) > 0` $this $this | query }} It has {{ . | first | value | printf "%.0f" }} more of them than 1 h ago: are they ever released?{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "time" -}}
            {{ if lt . 60.0 }}under a minute
            {{- else if lt . 90.0 }}about {{ printf "%.0f" . }} s
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else if lt . 172800.0 }}about {{ printf "%f / 3600" . | query | first | value | printf "%.1f" }} h
            {{- else }}about {{ printf "%f / 86400" . | query | first | value | printf "%.1f" }} days{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGroupMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with or $labels.exported_group $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      # The scope will get there another way, such as by growing peaks or a sudden surge. The value
      # is the seconds left. The warning outlasts a missed scrape, and ends at the first scrape that
      # lacks it.
      - alert: RayMemoryRunningOut
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayMemoryRunningOut"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayMemoryRunningOut"}[5m])
            < ignoring (alertname, scope, role, group, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Memory will reach the level at which Ray kills workers."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{- $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Memory on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            {{ with printf `60 * last_over_time(raymem_warning_growth_bytes_per_second{alertname="RayMemoryRunningOut",%v}[5m])` $this | query }}climbs {{ template "size" (. | first | value) }} a minute. Ray will start killing in {{ template "time" $value }}.{{ end }}
            {{- with printf `raymem_warning_suspect_info{alertname="RayMemoryRunningOut",%v}` $scope | query }} {{ template "holder" (. | first).Labels }} grew most.{{ end }}
            {{- with printf `topk(1, raymem_process_memory_bytes{%v})` $scope | query }} The largest process is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, raymem_group_memory_bytes{%v}) > 1.2 * scalar(max(raymem_process_memory_bytes{%v}) or vector(0))` $scope $scope | query }} The largest group is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "time" -}}
            {{ if lt . 60.0 }}under a minute
            {{- else if lt . 90.0 }}about {{ printf "%.0f" . }} s
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else if lt . 172800.0 }}about {{ printf "%f / 3600" . | query | first | value | printf "%.1f" }} h
            {{- else }}about {{ printf "%f / 86400" . | query | first | value | printf "%.1f" }} days{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryRunningOut.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-levels
    rules:
      # Peak usage touches the kill threshold or 95% of the limit, whichever is lower, even between
      # two scrapes. No `for`: Ray kills within a second, and usage then falls.
      - alert: RayMemoryCritical
        expr: |-
          max_over_time(raymem_memory_peak_bytes[20m])
          / (last_over_time(raymem_memory_limit_bytes[20m]) > 0)
          >= 0.999999 * clamp_max(
            last_over_time(raymem_memory_kill_threshold_bytes[20m])
            / last_over_time(raymem_memory_limit_bytes[20m]),
            0.95
          )
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "Memory has reached the level at which Ray kills workers."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Memory on {{ with printf `last_over_time(raymem_scope_info{%v}[20m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            reached {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}%
            {{- with printf `last_over_time(raymem_memory_limit_bytes{%v}[20m])` $scope | query }} of {{ template "size" (. | first | value) }}{{ end }}.
            {{- with printf `100 * last_over_time(raymem_memory_kill_threshold_bytes{%v}[20m]) / last_over_time(raymem_memory_limit_bytes{%v}[20m])` $scope $scope | query }} Killing starts at {{ . | first | value | printf "%.3g" }}%.{{ end }}
            {{- with printf `100 * (raymem_memory_used_bytes{%v} / last_over_time(raymem_memory_limit_bytes{%v}[20m]) < %v - 0.05)` $scope $scope $value | query }} It has fallen to {{ . | first | value | printf "%.1f" }}%.{{ end }}
            {{- with printf `topk(1, raymem_process_memory_bytes{%v})` $scope | query }} The largest process is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, raymem_group_memory_bytes{%v}) > 1.2 * scalar(max(raymem_process_memory_bytes{%v}) or vector(0))` $scope $scope | query }} The largest group is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryCritical.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # Peak usage is within 5 points of that line.
      - alert: RayMemoryHigh
        expr: |-
          max_over_time(raymem_memory_peak_bytes[20m])
          / (last_over_time(raymem_memory_limit_bytes[20m]) > 0)
          >= 0.999999 * (clamp_max(
            last_over_time(raymem_memory_kill_threshold_bytes[20m])
            / last_over_time(raymem_memory_limit_bytes[20m]),
            0.95
          ) - 0.05)
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Memory is close to the level at which Ray kills workers."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Memory on {{ with printf `last_over_time(raymem_scope_info{%v}[20m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            reached {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}%
            {{- with printf `last_over_time(raymem_memory_limit_bytes{%v}[20m])` $scope | query }} of {{ template "size" (. | first | value) }}{{ end }}.
            {{- with printf `100 * last_over_time(raymem_memory_kill_threshold_bytes{%v}[20m]) / last_over_time(raymem_memory_limit_bytes{%v}[20m])` $scope $scope | query }} Killing starts at {{ . | first | value | printf "%.3g" }}%.{{ end }}
            {{- with printf `100 * (raymem_memory_used_bytes{%v} / last_over_time(raymem_memory_limit_bytes{%v}[20m]) < %v - 0.05)` $scope $scope $value | query }} It has fallen to {{ . | first | value | printf "%.1f" }}%.{{ end }}
            {{- with printf `topk(1, raymem_process_memory_bytes{%v})` $scope | query }} The largest process is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, raymem_group_memory_bytes{%v}) > 1.2 * scalar(max(raymem_process_memory_bytes{%v}) or vector(0))` $scope $scope | query }} The largest group is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-gpu
    rules:
      # One process's GPU memory grows steadily, and will fill the device within 24 h. The value is
      # the seconds left. The warning outlasts a missed scrape, and ends at the first scrape that
      # lacks it.
      - alert: RayGpuMemoryLeak
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayGpuMemoryLeak"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayGpuMemoryLeak"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, gpu, uuid, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A process's GPU memory grows steadily and will fill the device."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{- $this := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,group=%q,node_id=%q,pid=%q,actor_id=%q,gpu=%q,uuid=%q,exported_role=%q,exported_group=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.group $labels.node_id $labels.pid $labels.actor_id $labels.gpu $labels.uuid $labels.exported_role $labels.exported_group -}}
            {{ template "holder" $labels }} on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            holds {{ with printf `last_over_time(raymem_warning_held_bytes{alertname="RayGpuMemoryLeak",%v}[5m])` $this | query }}{{ template "size" (. | first | value) }}{{ end }} of GPU {{ $labels.gpu }}
            and {{ with printf `3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname="RayGpuMemoryLeak",%v}[5m])` $this | query }}grows {{ template "size" (. | first | value) }} an hour. The GPU will be full in {{ template "time" $value }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "time" -}}
            {{ if lt . 60.0 }}under a minute
            {{- else if lt . 90.0 }}about {{ printf "%.0f" . }} s
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else if lt . 172800.0 }}about {{ printf "%f / 3600" . | query | first | value | printf "%.1f" }} h
            {{- else }}about {{ printf "%f / 86400" . | query | first | value | printf "%.1f" }} days{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with or $labels.exported_group $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      # A GPU stays 97% full for 5 min.
      - alert: RayGpuMemoryHigh
        expr: |-
          last_over_time((
            min_over_time(raymem_gpu_memory_used_bytes[5m])
              / (raymem_gpu_memory_capacity_bytes > 0) >= 0.97
            and raymem_gpu_memory_used_bytes
            and last_over_time(raymem_gpu_memory_used_bytes[5m] offset 5m)
          )[15m:1m])
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A GPU's memory is nearly full."
          description: >-
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            {{- $this := printf "job=%q,instance=%q,gpu=%q,uuid=%q" $labels.job $labels.instance $labels.gpu $labels.uuid -}}
            GPU {{ $labels.gpu }} on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            has been {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}% full for 5 min.
            {{- with printf `100 * (raymem_gpu_memory_used_bytes{%v} / raymem_gpu_memory_capacity_bytes{%v} < 0.97)` $this $this | query }} It has fallen to {{ . | first | value | printf "%.1f" }}%.{{ end }}
            {{- with printf `topk(1, raymem_process_gpu_memory_bytes{%v})` $this | query }} The largest process is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `sum(raymem_gpu_memory_used_bytes{%v}) - (sum(raymem_process_gpu_memory_bytes{%v}) or vector(0)) > sum(raymem_gpu_memory_used_bytes{%v}) / 4` $this $this $this | query }} Processes out of the exporter's sight hold {{ template "size" (. | first | value) }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-storage
    rules:
      # A spill, fallback or log disk reaches Ray's disk threshold or 95%, whichever is lower.
      - alert: RayDiskCritical
        expr: |-
          1 - last_over_time(raymem_disk_available_bytes[5m]) / (last_over_time(raymem_disk_capacity_bytes[5m]) > 0)
          >= 0.999999 * clamp_max(last_over_time(raymem_disk_threshold_ratio[5m]), 0.95)
        for: 1m
        keep_firing_for: 15m
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "A disk is too full for Ray to spill objects to it."
          description: >-
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            {{- $this := printf "job=%q,instance=%q,device=%q" $labels.job $labels.instance $labels.device -}}
            Disk {{ $labels.device }}
            {{- with printf `topk(1, raymem_disk_info{%v})` $this | query }} ({{ . | first | label "path" }}){{ end }}
            on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            is {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}% full
            {{- with printf `last_over_time(raymem_disk_available_bytes{%v}[5m])` $this | query }} with {{ template "size" (. | first | value) }} free{{ end }}.
            {{- with printf `raymem_disk_growth_bytes_per_second{%v} == 0` $this | query }} It is not growing.{{ end }}
            {{- with printf `3600 * raymem_disk_growth_bytes_per_second{%v} > 0` $this | query }} It fills by {{ template "size" (. | first | value) }} an hour.{{ end }}
            {{- with printf `100 * raymem_disk_threshold_ratio{%v}` $this | query }} Above {{ . | first | value | printf "%.3g" }}%, tasks fail if Ray must spill.{{ end }}
            {{- with printf `sum(raymem_spill_bytes{%v})` $this | query }} Ray's spill files hold {{ template "size" (. | first | value) }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayDiskCritical.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # Such a disk fills steadily, and will reach Ray's threshold within 24 h. The value is the
      # seconds left. The warning outlasts a missed scrape, and ends at the first scrape that lacks
      # it.
      - alert: RayDiskRunningOut
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayDiskRunningOut"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayDiskRunningOut"}[5m])
            < ignoring (alertname, device, role, group, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A disk fills steadily and will reach Ray's threshold."
          description: >-
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            {{- $this := printf "job=%q,instance=%q,device=%q" $labels.job $labels.instance $labels.device -}}
            Disk {{ $labels.device }}
            {{- with printf `topk(1, raymem_disk_info{%v})` $this | query }} ({{ . | first | label "path" }}){{ end }}
            on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            {{ with printf `3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname="RayDiskRunningOut",%v}[5m])` $this | query }}fills by {{ template "size" (. | first | value) }} an hour. It will be too full for Ray to spill to in {{ template "time" $value }}.{{ end }}
            {{- with printf `sum(raymem_spill_bytes{%v})` $this | query }} Ray's spill files hold {{ template "size" (. | first | value) }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "time" -}}
            {{ if lt . 60.0 }}under a minute
            {{- else if lt . 90.0 }}about {{ printf "%.0f" . }} s
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else if lt . 172800.0 }}about {{ printf "%f / 3600" . | query | first | value | printf "%.1f" }} h
            {{- else }}about {{ printf "%f / 86400" . | query | first | value | printf "%.1f" }} days{{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayDiskRunningOut.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # The object store stays 95% full for 10 min.
      - alert: RayObjectStoreFull
        expr: |-
          last_over_time((
            min_over_time(raymem_object_store_used_bytes[10m])
              / (raymem_object_store_capacity_bytes > 0) >= 0.95
            and raymem_object_store_used_bytes
            and last_over_time(raymem_object_store_used_bytes[5m] offset 10m)
          )[15m:1m])
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Ray's object store stays full."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{- $this := printf "job=%q,instance=%q,scope=%q,ray_session=%q,node_id=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.node_id -}}
            The object store on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            has been {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}% full for 10 min.
            {{- with printf `100 * (raymem_object_store_used_bytes{%v} / raymem_object_store_capacity_bytes{%v} < 0.95)` $this $this | query }} It has fallen to {{ . | first | value | printf "%.1f" }}%.{{ end }}
            {{ with printf `topk(1, sum without (location) (raymem_process_object_store_bytes{%v}) > 0)` $scope | query }}The largest owner on this node is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }} of objects.{{ else }}No owner of the objects is known on this node.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayObjectStoreFull.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # Spill files grow by 20.0 MiB a second for 10 min.
      - alert: RayObjectStoreSpilling
        expr: |-
          last_over_time((
            min_over_time(raymem_spill_growth_bytes_per_second[10m])
              >= 20971520
            and raymem_spill_growth_bytes_per_second
            and last_over_time(raymem_spill_growth_bytes_per_second[5m] offset 10m)
          )[15m:1m])
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Ray keeps spilling objects to disk."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Ray on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            spills {{ template "size" $value }} a second to {{ $labels.device }}.
            {{ with printf `topk(1, sum without (location) (raymem_process_object_store_bytes{%v}) > 0)` $scope | query }}The largest owner on this node is {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }} of objects.{{ else }}No owner of the objects is known on this node.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayObjectStoreSpilling.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-events
    rules:
      # Ray killed a worker for memory.
      - alert: RayOomKill
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="ray_oom_kill"}[15m]))
          > 0 > time() - 900
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "Ray killed a worker because memory ran out."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Ray killed a worker on {{ with printf `last_over_time(raymem_scope_info{%v}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} because memory ran out.
            The victim is often a bystander.
            {{- with printf `topk(1, (max_over_time(raymem_process_memory_bytes{%v}[5s] @ %v) or raymem_process_memory_bytes{%v} @ %v offset 5s or last_over_time(raymem_process_memory_bytes{%v}[2m] @ %v) unless on () raymem_process_memory_bytes{%v} @ %v offset 5s))` $scope $value $scope $value $scope $value $scope $value | query }} Before the kill, the largest process was {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, (max_over_time(raymem_group_memory_bytes{%v}[5s] @ %v) or raymem_group_memory_bytes{%v} @ %v offset 5s or last_over_time(raymem_group_memory_bytes{%v}[2m] @ %v) unless on () raymem_group_memory_bytes{%v} @ %v offset 5s)) > 1.2 * scalar(max((max_over_time(raymem_process_memory_bytes{%v}[5s] @ %v) or raymem_process_memory_bytes{%v} @ %v offset 5s or last_over_time(raymem_process_memory_bytes{%v}[2m] @ %v) unless on () raymem_process_memory_bytes{%v} @ %v offset 5s)) or vector(0))` $scope $value $scope $value $scope $value $scope $value $scope $value $scope $value $scope $value $scope $value | query }} The largest group was {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayOomKill.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # The kernel killed a process for memory.
      - alert: RayKernelOomKill
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="kernel_oom_kill"}[15m]))
          > 0 > time() - 900
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "The kernel killed a process because memory ran out."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            The kernel killed a process on {{ with printf `last_over_time(raymem_scope_info{%v}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} because memory ran out.
            Ray reports this only as a worker that died.
            {{- with printf `topk(1, (max_over_time(raymem_process_memory_bytes{%v}[5s] @ %v) or raymem_process_memory_bytes{%v} @ %v offset 5s or last_over_time(raymem_process_memory_bytes{%v}[2m] @ %v) unless on () raymem_process_memory_bytes{%v} @ %v offset 5s))` $scope $value $scope $value $scope $value $scope $value | query }} Before the kill, the largest process was {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, (max_over_time(raymem_group_memory_bytes{%v}[5s] @ %v) or raymem_group_memory_bytes{%v} @ %v offset 5s or last_over_time(raymem_group_memory_bytes{%v}[2m] @ %v) unless on () raymem_group_memory_bytes{%v} @ %v offset 5s)) > 1.2 * scalar(max((max_over_time(raymem_process_memory_bytes{%v}[5s] @ %v) or raymem_process_memory_bytes{%v} @ %v offset 5s or last_over_time(raymem_process_memory_bytes{%v}[2m] @ %v) unless on () raymem_process_memory_bytes{%v} @ %v offset 5s)) or vector(0))` $scope $value $scope $value $scope $value $scope $value $scope $value $scope $value $scope $value $scope $value | query }} The largest group was {{ template "holder" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- define "size" -}}
            {{ if ge . 10737418240.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.0f" }} GiB
            {{- else if ge . 1073741824.0 }}{{ printf "%f / 2^30" . | query | first | value | printf "%.1f" }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB{{ end }}{{ end }}
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayKernelOomKill.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # A worker died unexpectedly, and its job was still running 3 min later. Good runs often end
      # with a worker's death. So an actor or driver from before the crash must outlive it or, on a
      # node that runs only tasks, a task worker.
      - alert: RayWorkerCrash
        expr: |-
          (
            max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="worker_crash"}[15m]))
            > 0 > time() - 900
            > ignoring (role, group) group_left () min without (ray_session, role, group, node_id, pid, actor_id, exported_role, exported_group)
              (raymem_process_start_timestamp_seconds{role=~"actor|driver", exported_role=""} or raymem_process_start_timestamp_seconds{exported_role=~"actor|driver"})
          ) or (
            max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="worker_crash"}[15m]))
            > 0 > time() - 900
            and ignoring (ray_session, role, group, exported_role, exported_group)
              (raymem_group_processes{role=~"task", exported_role=""} or raymem_group_processes{exported_role=~"task"}) > 0
            unless ignoring (ray_session, role, group, exported_role, exported_group)
              (max_over_time(raymem_group_processes{role=~"actor|driver", exported_role=""}[20m]) or max_over_time(raymem_group_processes{exported_role=~"actor|driver"}[20m])) > 0
          )
        for: 3m
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A Ray worker died unexpectedly while its job was running."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            A Ray worker on {{ with printf `last_over_time(raymem_scope_info{%v}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} died unexpectedly, and the job went on.
            Run `ray-memory-exporter explain` on the job's log to learn why.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayWorkerCrash.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # A raylet vanished without a clean stop, and its node was still scraped 3 min later. After a
      # clean stop the series is absent, and in a scale-down the target goes too.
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
            on {{ with printf `last_over_time(raymem_scope_info{%v}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} vanished without a clean stop, and its workers with it.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayletGone.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # The guard no longer restarts a leaking class.
      - alert: RayMemoryGuardGaveUp
        expr: |-
          last_over_time(raymem_guard_gave_up[5m]) == 1
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "The guard has stopped restarting a leaking class."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            The guard on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} no longer restarts {{ template "holder" $labels }},
            so nothing stands between its leak and a kill. The exporter's log says why.
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryGuardGaveUp.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with or $labels.exported_group $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      # A group's token overflows average 1 a minute over 15 min.
      - alert: RayTokenOverflowRateHigh
        expr: |-
          60 * rate(raymem_group_token_overflows_total[15m]) >= 1
          unless raymem_group_processes{role!="other", exported_role!="other"} == 0
        for: 5m
        keep_firing_for: 15m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Sequences keep overflowing the model's context."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{ template "holder" $labels }} on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            logs {{ printf "%.1f" $value }} token overflows a minute.
            Each one ends a trajectory or fails a request; none uses up memory.
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayTokenOverflowRateHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with or $labels.exported_group $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      # 20% of a group's prompts or responses are cut short for 15 min.
      - alert: RayTokenClipRatioHigh
        expr: |-
          min_over_time(raymem_group_token_clip_ratio[15m])
            >= 0.2
          and raymem_group_token_clip_ratio
          and last_over_time(raymem_group_token_clip_ratio[5m] offset 15m)
          unless ignoring (sequence) raymem_group_processes{role!="other", exported_role!="other"} == 0
        keep_firing_for: 15m
        labels: {severity: info, component: ray-memory}
        annotations:
          summary: "Many sequences are cut at the length limit."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{ template "holder" $labels }} on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            cuts at least {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}% of its
            {{ $labels.sequence }}s at the length limit, step after step.
            {{- define "holder" -}}
            {{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}
            {{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayTokenClipRatioHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with or $labels.exported_group $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

  - name: ray-memory-exporter
    rules:
      # Prometheus could not scrape the exporter for 10 min. A target that has not answered lately
      # is known only by its job's name. An exporter may end with its job: the last part spares one
      # that outlived its Ray's clean stop only briefly.
      - alert: RayMemoryExporterDown
        expr: |-
          up == 0
          and ignoring (version) (last_over_time(raymem_build_info[6h]) or up{job=~".*ray-memory.*"})
          unless (
            max without (version) (last_over_time((raymem_build_info * time())[380m:1m]))
            - max without (scope, ray_session, node_id) (last_over_time((raymem_raylet_up * time())[380m:1m]))
          ) > 0 <= 600
        for: 10m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Prometheus cannot scrape the exporter."
          description: >-
            Prometheus cannot scrape the exporter at {{ $labels.instance }},
            so no memory alert can fire for that node.
            Prometheus's Targets page has the error.
            If the node died, look at its last minutes on the dashboard.
          runbook_url: "{{ with printf `topk(1, raymem_build_info{job=%q,instance!=%q,version!=\"\"})` $labels.job $labels.instance | query }}http://{{ . | first | label \"instance\" }}/runbooks/RayMemoryExporterDown.md{{ end }}"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # One of the exporter's collectors failed for 10 min.
      - alert: RayMemoryExporterBlind
        expr: |-
          max_over_time(raymem_collector_success[10m])
            == 0
          and raymem_collector_success
          and last_over_time(raymem_collector_success[5m] offset 10m)
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "The exporter cannot read one of its sources."
          description: >-
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            {{- $this := printf "job=%q,instance=%q,collector=%q" $labels.job $labels.instance $labels.collector -}}
            The {{ $labels.collector }} collector on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} fails
            {{- with printf `raymem_blind_spot_info{%v}` $this | query }}{{ range . }} ({{ .Labels.reason }}){{ end }}{{ end }},
            so the alerts that need it cannot fire.
            `ray-memory-exporter status` on that node says how to mend it.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryExporterBlind.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # An exporter is older than 0.2, and so publishes no forecast.
      - alert: RayMemoryExporterOutdated
        expr: |-
          last_over_time(raymem_build_info{version=~"0[.][01]([.].*)?"}[5m])
          unless ignoring (version) raymem_build_info{version!~"0[.][01]([.].*)?"}
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "An exporter is too old for these rules."
          description: >-
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            The exporter on {{ with printf `last_over_time(raymem_scope_info{%v}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} is version {{ $labels.version }},
            so no leak or running-out alert can fire for that node.
            Upgrade it to 0.2 or newer.
          runbook_url: "{{ with printf `topk(1, raymem_build_info{job=%q,instance!=%q,version!~\"0[.][01]([.].*)?\"})` $labels.job $labels.instance | query }}http://{{ . | first | label \"instance\" }}/runbooks/RayMemoryExporterOutdated.md{{ end }}"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"
