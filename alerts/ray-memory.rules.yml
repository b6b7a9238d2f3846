# Alerts for ray-memory-exporter 0.3 or newer, on Prometheus 2.42 or newer. Generated: to change a
# threshold or a link, write your own copy with `ray-memory-exporter bundle`.
groups:
  # The exporter's forecast raises and ends these six; its config file has their thresholds. The
  # value is the seconds left. Each outlasts a missed scrape, and ends at the first that lacks it.
  - name: ray-memory-leaks
    rules:
      - alert: RayProcessMemoryLeak
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayProcessMemoryLeak"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayProcessMemoryLeak"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, gpu, uuid, device, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "One process's memory grows steadily and will get workers killed."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,exported_role=%q,group=%q,exported_group=%q,pid=%q,gpu=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.exported_role $labels.group $labels.exported_group $labels.pid $labels.gpu -}}
            {{ or $labels.exported_group $labels.group }}{{ with $labels.pid }} (pid {{ . }}{{ with $labels.actor_id }}, actor {{ printf "%.8s" . }}{{ end }}){{ end }}
            on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            holds {{ with printf "last_over_time(raymem_warning_held_bytes{alertname='RayProcessMemoryLeak',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }}
            and grows {{ with printf "3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname='RayProcessMemoryLeak',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }} an hour.
            Killing starts in {{ if lt $value 60.0 }}under a minute{{ else }}about {{ humanizeDuration $value | reReplaceAll `^(\S+ \S+) .*` "$1" }}{{ end }}.
            {{- with printf "raymem_warning_hint_info{alertname='RayProcessMemoryLeak',%s}" $this | query }} {{ . | first | label "hint" }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayProcessMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}&var-scope={{ urlquery $labels.scope }}&var-group={{ urlquery (or $labels.exported_group $labels.group) }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayGroupMemoryLeak
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayGroupMemoryLeak"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayGroupMemoryLeak"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, gpu, uuid, device, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A whole group's memory grows steadily and will get workers killed."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,exported_role=%q,group=%q,exported_group=%q,pid=%q,gpu=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.exported_role $labels.group $labels.exported_group $labels.pid $labels.gpu -}}
            {{ or $labels.exported_group $labels.group }}
            on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            holds {{ with printf "last_over_time(raymem_warning_held_bytes{alertname='RayGroupMemoryLeak',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }}
            and grows {{ with printf "3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname='RayGroupMemoryLeak',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }} an hour.
            Killing starts in {{ if lt $value 60.0 }}under a minute{{ else }}about {{ humanizeDuration $value | reReplaceAll `^(\S+ \S+) .*` "$1" }}{{ end }}.
            {{- with printf "raymem_warning_hint_info{alertname='RayGroupMemoryLeak',%s}" $this | query }} {{ . | first | label "hint" }}{{ end }}
            {{- with printf "min_over_time(raymem_group_processes{%[1]s}[1h]) - min_over_time(raymem_group_processes{%[1]s}[1h] offset 1h) > 0" $this | query }}
            It has {{ . | first | value }} more processes than an hour ago: are they ever released?{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGroupMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}&var-scope={{ urlquery $labels.scope }}&var-group={{ urlquery (or $labels.exported_group $labels.group) }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayMemoryRunningOut
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayMemoryRunningOut"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayMemoryRunningOut"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, gpu, uuid, device, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Memory will reach the level at which Ray kills workers."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{ $own := printf "{alertname='RayMemoryRunningOut',%s}[5m]" $this -}} {{ with printf "last_over_time(raymem_warning_phase_rise_bytes%s)" $own | query }}{{ . | first | label "phase" }} on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }} adds {{ . | first | value | humanize1024 }}B {{- with printf "last_over_time(raymem_warning_phase_growth_bytes%s) > 0" $own | query }}, and {{ . | first | value | humanize1024 }}B more each time{{ end }}. {{- range printf "min(last_over_time(raymem_warning_phase_spare_bytes%s))" $own | query }} The next call {{ if lt .Value 0.0 }}will not fit: it is {{ humanize1024 .Value | reReplaceAll "-" "" }}B short{{ else }}fits, with {{ humanize1024 .Value }}B to spare{{ end }}.{{ end }} {{- range printf "min(last_over_time(raymem_warning_phase_calls_left%s)) > 0" $own | query }}{{ $left := printf "%.0f" .Value }} {{ with index (args "" "second" "third" "fourth" "fifth" "sixth" "seventh" "eighth" "ninth" "tenth") (print "arg" $left) }}The {{ . }} from now will not.{{ else }}About {{ $left }} more will.{{ end }}{{ end }}
            {{- else -}}
            Memory on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            climbs {{ with printf "60 * last_over_time(raymem_warning_growth_bytes_per_second{alertname='RayMemoryRunningOut',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }} a minute.
            Killing starts in {{ if lt $value 60.0 }}under a minute{{ else }}about {{ humanizeDuration $value | reReplaceAll `^(\S+ \S+) .*` "$1" }}{{ end }}.
            {{- with printf "raymem_warning_hint_info{alertname='RayMemoryRunningOut',%s}" $this | query }} {{ . | first | label "hint" }}{{ end }}
            {{- range printf "sort(raymem_largest_holder_bytes{resource='memory',%[1]s} unless raymem_largest_holder_bytes{%[1]s} < scalar(raymem_memory_peak_bytes{%[1]s} - raymem_memory_used_bytes{%[1]s}))" $this | query }} The largest {{ .Labels.holder_kind }} is {{ .Labels.holder }} with {{ humanize1024 .Value }}B.{{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryRunningOut.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayGpuMemoryLeak
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayGpuMemoryLeak"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayGpuMemoryLeak"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, gpu, uuid, device, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A process's GPU memory grows steadily and will fill the device."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,exported_role=%q,group=%q,exported_group=%q,pid=%q,gpu=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.exported_role $labels.group $labels.exported_group $labels.pid $labels.gpu -}}
            {{ or $labels.exported_group $labels.group }}{{ with $labels.pid }} (pid {{ . }}{{ with $labels.actor_id }}, actor {{ printf "%.8s" . }}{{ end }}){{ end }}
            on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            holds {{ with printf "last_over_time(raymem_warning_held_bytes{alertname='RayGpuMemoryLeak',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }} of GPU {{ $labels.gpu }}
            and grows {{ with printf "3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname='RayGpuMemoryLeak',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }} an hour.
            The GPU will be full in {{ if lt $value 60.0 }}under a minute{{ else }}about {{ humanizeDuration $value | reReplaceAll `^(\S+ \S+) .*` "$1" }}{{ end }}.
            {{- with printf "raymem_warning_hint_info{alertname='RayGpuMemoryLeak',%s}" $this | query }} {{ . | first | label "hint" }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}&var-scope={{ urlquery $labels.scope }}&var-group={{ urlquery (or $labels.exported_group $labels.group) }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayGpuMemoryRunningOut
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayGpuMemoryRunningOut"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayGpuMemoryRunningOut"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, gpu, uuid, device, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A GPU is filling, or a call will soon not fit."
          description: >-
            {{ $this := printf "job=%q,instance=%q,gpu=%q" $labels.job $labels.instance $labels.gpu -}}
            {{ $own := printf "{alertname='RayGpuMemoryRunningOut',%s}[5m]" $this -}} {{ with printf "last_over_time(raymem_warning_phase_rise_bytes%s)" $own | query }}GPU {{ $labels.gpu }} is short of room. {{ . | first | label "phase" }} on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }} adds {{ . | first | value | humanize1024 }}B {{- with printf "last_over_time(raymem_warning_phase_growth_bytes%s) > 0" $own | query }}, and {{ . | first | value | humanize1024 }}B more each time{{ end }}. {{- range printf "min(last_over_time(raymem_warning_phase_spare_bytes%s))" $own | query }} The next call {{ if lt .Value 0.0 }}will not fit: it is {{ humanize1024 .Value | reReplaceAll "-" "" }}B short{{ else }}fits, with {{ humanize1024 .Value }}B to spare{{ end }}.{{ end }} {{- range printf "min(last_over_time(raymem_warning_phase_calls_left%s)) > 0" $own | query }}{{ $left := printf "%.0f" .Value }} {{ with index (args "" "second" "third" "fourth" "fifth" "sixth" "seventh" "eighth" "ninth" "tenth") (print "arg" $left) }}The {{ . }} from now will not.{{ else }}About {{ $left }} more will.{{ end }}{{ end }}
            {{- else -}}
            GPU {{ $labels.gpu }} on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            fills by {{ with printf "3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname='RayGpuMemoryRunningOut',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }} an hour.
            It will be full in {{ if lt $value 60.0 }}under a minute{{ else }}about {{ humanizeDuration $value | reReplaceAll `^(\S+ \S+) .*` "$1" }}{{ end }}.
            {{- with printf "raymem_warning_hint_info{alertname='RayGpuMemoryRunningOut',%s}" $this | query }} {{ . | first | label "hint" }}{{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryRunningOut.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayDiskRunningOut
        expr: |-
          clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="RayDiskRunningOut"}[5m]) - time(), 0)
          unless
            last_over_time(raymem_warning_timestamp_seconds{alertname="RayDiskRunningOut"}[5m])
            < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, gpu, uuid, device, exported_role, exported_group) group_left ()
            max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[5m]))
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A disk will soon have too little room."
          description: >-
            {{ $this := printf "job=%q,instance=%q,device=%q" $labels.job $labels.instance $labels.device -}}
            Disk {{ $labels.device }}{{ with printf "raymem_disk_info{%s}" $this | query }} ({{ . | first | label "path" }}){{ end }}
            {{ $own := printf "{alertname='RayDiskRunningOut',%s}[5m]" $this -}} {{ with printf "last_over_time(raymem_warning_phase_rise_bytes%s)" $own | query }}is short of room. {{ . | first | label "phase" }} on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }} adds {{ . | first | value | humanize1024 }}B {{- with printf "last_over_time(raymem_warning_phase_growth_bytes%s) > 0" $own | query }}, and {{ . | first | value | humanize1024 }}B more each time{{ end }}. {{- range printf "min(last_over_time(raymem_warning_phase_spare_bytes%s))" $own | query }} The next call {{ if lt .Value 0.0 }}will not fit: it is {{ humanize1024 .Value | reReplaceAll "-" "" }}B short{{ else }}fits, with {{ humanize1024 .Value }}B to spare{{ end }}.{{ end }} {{- range printf "min(last_over_time(raymem_warning_phase_calls_left%s)) > 0" $own | query }}{{ $left := printf "%.0f" .Value }} {{ with index (args "" "second" "third" "fourth" "fifth" "sixth" "seventh" "eighth" "ninth" "tenth") (print "arg" $left) }}The {{ . }} from now will not.{{ else }}About {{ $left }} more will.{{ end }}{{ end }}
            {{- else -}}
            on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            fills by {{ with printf "3600 * last_over_time(raymem_warning_growth_bytes_per_second{alertname='RayDiskRunningOut',%s}[5m])" $this | query }}{{ . | first | value | humanize1024 }}B{{ end }} an hour.
            It will be {{ if printf "last_over_time(raymem_disk_threshold_ratio{%s}[5m])" $this | query }}too full for Ray to spill to{{ else }}full{{ end }} in {{ if lt $value 60.0 }}under a minute{{ else }}about {{ humanizeDuration $value | reReplaceAll `^(\S+ \S+) .*` "$1" }}{{ end }}.
            {{- with printf "raymem_disk_burst_bytes{%s}" $this | query }} {{ . | first | label "writer" }} writes {{ . | first | value | humanize1024 }}B to it at a time.{{ end }}
            {{- with printf "sum(raymem_spill_bytes{%s})" $this | query }} Ray's spill files hold {{ . | first | value | humanize1024 }}B.{{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayDiskRunningOut.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  # The factor 0.999999 keeps "exactly at the line" on the firing side of rounding.
  - name: ray-memory-levels
    rules:
      # The peak touches the kill threshold or a share of the limit, whichever is lower. There is no
      # `for`: Ray kills within a second, and usage then falls.
      - alert: RayMemoryCritical
        expr: |-
          max_over_time(raymem_memory_peak_bytes[20m]) / (last_over_time(raymem_memory_limit_bytes[20m]) > 0)
          >= 0.999999 * clamp_max(
            last_over_time(raymem_memory_kill_threshold_bytes[20m]) / last_over_time(raymem_memory_limit_bytes[20m]),
            0.95
          )
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "Memory has reached the level at which Ray kills workers."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Memory on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }} reached {{ humanizePercentage $value }} of its limit.
            {{- with printf "raymem_memory_used_bytes{%s}" $this | query }} It is now at {{ . | first | value | humanize1024 }}B.{{ end }}
            {{- with printf "last_over_time(raymem_memory_kill_threshold_bytes{%s}[20m])" $this | query }} Killing starts at {{ . | first | value | humanize1024 }}B.{{ end }}
            {{- range printf "sort(raymem_largest_holder_bytes{resource='memory',%[1]s} unless raymem_largest_holder_bytes{%[1]s} < scalar(raymem_memory_peak_bytes{%[1]s} - raymem_memory_used_bytes{%[1]s}))" $this | query }} The largest {{ .Labels.holder_kind }} is {{ .Labels.holder }} with {{ humanize1024 .Value }}B.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryCritical.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # The peak is within a margin of that line.
      - alert: RayMemoryHigh
        expr: |-
          max_over_time(raymem_memory_peak_bytes[20m]) / (last_over_time(raymem_memory_limit_bytes[20m]) > 0)
          >= 0.999999 * (clamp_max(
            last_over_time(raymem_memory_kill_threshold_bytes[20m]) / last_over_time(raymem_memory_limit_bytes[20m]),
            0.95
          ) - 0.05)
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Memory is close to the level at which Ray kills workers."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Memory on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }} reached {{ humanizePercentage $value }} of its limit.
            {{- with printf "raymem_memory_used_bytes{%s}" $this | query }} It is now at {{ . | first | value | humanize1024 }}B.{{ end }}
            {{- with printf "last_over_time(raymem_memory_kill_threshold_bytes{%s}[20m])" $this | query }} Killing starts at {{ . | first | value | humanize1024 }}B.{{ end }}
            {{- range printf "sort(raymem_largest_holder_bytes{resource='memory',%[1]s} unless raymem_largest_holder_bytes{%[1]s} < scalar(raymem_memory_peak_bytes{%[1]s} - raymem_memory_used_bytes{%[1]s}))" $this | query }} The largest {{ .Labels.holder_kind }} is {{ .Labels.holder }} with {{ humanize1024 .Value }}B.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # A GPU stays nearly full. Unlike `for`, the inner part does not start again after a missed
      # scrape. Unlike `keep_firing_for`, the subquery keeps the message current, so it names no
      # process that has ended. The object store's two rules have the same form. A GPU is left out
      # if PyTorch's cache is what fills it, or if it was as full long ago and so is full by design.
      - alert: RayGpuMemoryHigh
        expr: |-
          last_over_time((
            min_over_time(raymem_gpu_memory_used_bytes[5m]) / (raymem_gpu_memory_capacity_bytes > 0) >= 0.97
            and raymem_gpu_memory_used_bytes
            and last_over_time(raymem_gpu_memory_used_bytes[5m] offset 5m)
            unless (raymem_gpu_memory_used_bytes - raymem_gpu_memory_cache_bytes) / raymem_gpu_memory_capacity_bytes < 0.97
          )[15m:1m])
          unless
            max_over_time(raymem_gpu_memory_used_bytes[3h] offset 1h)
            / last_over_time(raymem_gpu_memory_capacity_bytes[20m]) >= 0.97
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A GPU's memory is nearly full."
          description: >-
            {{ $this := printf "job=%q,instance=%q,gpu=%q" $labels.job $labels.instance $labels.gpu -}}
            GPU {{ $labels.gpu }} on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            has been {{ humanizePercentage $value }} full for 5m.
            {{- with printf "raymem_gpu_memory_used_bytes{%s}" $this | query }} It is now at {{ . | first | value | humanize1024 }}B.{{ end }}
            {{- range printf "raymem_holder_growth_bytes_per_second{resource='gpu',%s}" $this | query }} {{ .Labels.holder }} grows {{ humanize1024 .Value }}B a second.{{ end }}
            {{- range printf "sort(raymem_largest_holder_bytes{resource='gpu',%s})" $this | query }} The largest {{ .Labels.holder_kind }} is {{ .Labels.holder }} with {{ humanize1024 .Value }}B.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # A disk reaches Ray's threshold or a share of its size, whichever is lower.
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
            {{ $this := printf "job=%q,instance=%q,device=%q" $labels.job $labels.instance $labels.device -}}
            Disk {{ $labels.device }}{{ with printf "raymem_disk_info{%s}" $this | query }} ({{ . | first | label "path" }}){{ end }}
            on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            is {{ humanizePercentage $value }} full
            {{- with printf "raymem_disk_available_bytes{%s}" $this | query }} with {{ . | first | value | humanize1024 }}B free{{ end }}.
            {{- with printf "3600 * raymem_disk_growth_bytes_per_second{%s}" $this | query }}
            It {{ if . | first | value }}fills by {{ . | first | value | humanize1024 }}B an hour{{ else }}is not growing{{ end }}.{{ end }}
            Above Ray's threshold, tasks fail if it must spill.
            {{- with printf "raymem_disk_burst_bytes{%s}" $this | query }} {{ . | first | label "writer" }} writes {{ . | first | value | humanize1024 }}B to it at a time.{{ end }}
            {{- with printf "sum(raymem_spill_bytes{%s})" $this | query }} Ray's spill files hold {{ . | first | value | humanize1024 }}B.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayDiskCritical.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayObjectStoreFull
        expr: |-
          last_over_time((
            min_over_time(raymem_object_store_used_bytes[10m]) / (raymem_object_store_capacity_bytes > 0) >= 0.95
            and raymem_object_store_used_bytes
            and last_over_time(raymem_object_store_used_bytes[5m] offset 10m)
          )[15m:1m])
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Ray's object store stays full."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            The object store on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            has been {{ humanizePercentage $value }} full for 10m.
            {{- range printf "raymem_holder_growth_bytes_per_second{resource='object_store',%s}" $this | query }} The objects of {{ .Labels.holder }} grow {{ humanize1024 .Value }}B a second.{{ end }} {{- range printf "raymem_largest_holder_bytes{resource='object_store',%s}" $this | query }} The largest owner on this node is {{ .Labels.holder }} with {{ humanize1024 .Value }}B.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayObjectStoreFull.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayObjectStoreSpilling
        expr: |-
          last_over_time((
            min_over_time(raymem_spill_growth_bytes_per_second[10m]) >= 20971520
            and raymem_spill_growth_bytes_per_second
            and last_over_time(raymem_spill_growth_bytes_per_second[5m] offset 10m)
          )[15m:1m])
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "Ray keeps spilling objects to disk."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Ray on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            spills {{ humanize1024 $value }}B a second to {{ $labels.device }}.
            {{- range printf "raymem_holder_growth_bytes_per_second{resource='object_store',%s}" $this | query }} The objects of {{ .Labels.holder }} grow {{ humanize1024 .Value }}B a second.{{ end }} {{- range printf "raymem_largest_holder_bytes{resource='object_store',%s}" $this | query }} The largest owner on this node is {{ .Labels.holder }} with {{ humanize1024 .Value }}B.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayObjectStoreSpilling.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-events
    rules:
      # The value is the time of the last kill. A counter would miss a series that is born above 0.
      - alert: RayOomKill
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="ray_oom_kill"}[15m]))
          > 0 > time() - 900
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "Ray killed a worker because memory ran out."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            Ray killed a worker on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            because memory ran out. The victim is often a bystander.
            {{- range or (printf "sort(raymem_largest_holder_bytes{resource='memory',%s} @ %f offset 5s)" $this $value | query) (printf "topk by (holder_kind) (1, last_over_time(raymem_largest_holder_bytes{resource='memory',%s}[2m] @ %f))" $this $value | query) }} Before the kill, the largest {{ .Labels.holder_kind }} was {{ .Labels.holder }} with {{ humanize1024 .Value }}B.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayOomKill.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with printf `vector(%f - 3 * 3600)` $value | query }}&from={{ . | first | value | printf `%.0f` }}000{{ end }}{{ with printf `vector(%f + 60)` $value | query }}&to={{ . | first | value | printf `%.0f` }}000{{ end }}"

      - alert: RayKernelOomKill
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="kernel_oom_kill"}[15m]))
          > 0 > time() - 900
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "The kernel killed a process because memory ran out."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            The kernel killed a process on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            because memory ran out. Ray reports this only as a worker that died.
            {{- range or (printf "sort(raymem_largest_holder_bytes{resource='memory',%s} @ %f offset 5s)" $this $value | query) (printf "topk by (holder_kind) (1, last_over_time(raymem_largest_holder_bytes{resource='memory',%s}[2m] @ %f))" $this $value | query) }} Before the kill, the largest {{ .Labels.holder_kind }} was {{ .Labels.holder }} with {{ humanize1024 .Value }}B.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayKernelOomKill.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with printf `vector(%f - 3 * 3600)` $value | query }}&from={{ . | first | value | printf `%.0f` }}000{{ end }}{{ with printf `vector(%f + 60)` $value | query }}&to={{ . | first | value | printf `%.0f` }}000{{ end }}"

      # The job caught every recent error, as a search for the largest batch does.
      - alert: RayGpuOutOfMemory
        expr: |-
          max without (caught) (max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="true"}[15m])) > time() - 900
          unless ignoring (caught) max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="false"}[15m]) > time() - 900
          unless ignoring (caught) (
            max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="unknown"}[15m])
            >= ignoring (caught) max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="true"}[15m])
            unless raymem_last_gpu_error_timestamp_seconds{caught="unknown"} > time() - 90
          )
        labels: {severity: info, component: ray-memory}
        annotations:
          summary: "An allocation on a GPU failed."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            An allocation failed on a GPU of {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}, and the job caught the error.
            {{- $caught := "true" }}
            {{- $request := printf "raymem_last_gpu_error_request_bytes{caught=~%q,%s}" $caught $this }}
            {{- with or (query $request) (printf "last_over_time(%s[15m])" $request | query) }}
            {{ . | first | label "caller" }} asked GPU {{ . | first | label "gpu" }} for {{ . | first | value | humanize1024 }}B.
            {{- with . | first | label "hint" }} {{ . }}{{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuOutOfMemory.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with printf `vector(%f - 3 * 3600)` $value | query }}&from={{ . | first | value | printf `%.0f` }}000{{ end }}{{ with printf `vector(%f + 60)` $value | query }}&to={{ . | first | value | printf `%.0f` }}000{{ end }}"

      - alert: RayGpuOutOfMemory
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="gpu_oom"}[15m]))
          > 0 > time() - 900
          unless (
            max without (caught) (max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="true"}[15m])) > time() - 900
            unless ignoring (caught) max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="false"}[15m]) > time() - 900
            unless ignoring (caught) (
              max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="unknown"}[15m])
              >= ignoring (caught) max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="true"}[15m])
              unless raymem_last_gpu_error_timestamp_seconds{caught="unknown"} > time() - 90
            )
          )
          unless ignoring (caught) (raymem_last_gpu_error_timestamp_seconds{caught="unknown"} > time() - 90 unless ignoring (caught) max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="false"}[15m]) > time() - 900)
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "An allocation on a GPU failed."
          description: >-
            {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            An allocation failed on a GPU of {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}.
            {{- $caught := "false|unknown" }}
            {{- $request := printf "raymem_last_gpu_error_request_bytes{caught=~%q,%s}" $caught $this }}
            {{- with or (query $request) (printf "last_over_time(%s[15m])" $request | query) }}
            {{ . | first | label "caller" }} asked GPU {{ . | first | label "gpu" }} for {{ . | first | value | humanize1024 }}B.
            {{- with . | first | label "hint" }} {{ . }}{{ end }}{{ else }} `ray-memory-exporter status` on that node says more.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuOutOfMemory.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with printf `vector(%f - 3 * 3600)` $value | query }}&from={{ . | first | value | printf `%.0f` }}000{{ end }}{{ with printf `vector(%f + 60)` $value | query }}&to={{ . | first | value | printf `%.0f` }}000{{ end }}"

      # Good runs often end with a worker's death. So an actor or driver from before the crash must
      # outlive it or, on a node that runs only tasks, a task worker.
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
              (raymem_group_processes{role="task", exported_role=""} or raymem_group_processes{exported_role="task"}) > 0
            unless ignoring (ray_session, role, group, exported_role, exported_group)
              (max_over_time(raymem_group_processes{role=~"actor|driver", exported_role=""}[20m]) or max_over_time(raymem_group_processes{exported_role=~"actor|driver"}[20m])) > 0
          )
        for: 3m
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A Ray worker died unexpectedly while its job was running."
          description: >-
            A Ray worker on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            died unexpectedly, and the job went on. Run `ray-memory-exporter explain` on the job's log to learn why.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayWorkerCrash.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with printf `vector(%f - 3 * 3600)` $value | query }}&from={{ . | first | value | printf `%.0f` }}000{{ end }}{{ with printf `vector(%f + 60)` $value | query }}&to={{ . | first | value | printf `%.0f` }}000{{ end }}"

      # After a clean stop the series is absent, and in a scale-down the target goes too.
      - alert: RayletGone
        expr: raymem_raylet_up == 0
        for: 3m
        keep_firing_for: 5m
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "A raylet vanished without a clean stop."
          description: >-
            The raylet of node {{ printf "%.8s" $labels.node_id }}...
            on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            vanished without a clean stop, and its workers with it.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayletGone.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayMemoryGuardGaveUp
        expr: last_over_time(raymem_guard_gave_up[5m]) == 1
        labels: {severity: critical, component: ray-memory}
        annotations:
          summary: "The guard has stopped restarting a leaking class."
          description: >-
            The guard on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            no longer restarts {{ or $labels.exported_group $labels.group }},
            so nothing stands between its leak and a kill. The exporter's log says why.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryGuardGaveUp.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}&var-scope={{ urlquery $labels.scope }}&var-group={{ urlquery (or $labels.exported_group $labels.group) }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      # A group whose processes have ended is left out. One of the role `other` is a log file.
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
            {{ or $labels.exported_group $labels.group }}
            on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            logs {{ printf "%.1f" $value }} token overflows a minute.
            Each one ends a trajectory or fails a request; none uses up memory.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayTokenOverflowRateHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}&var-scope={{ urlquery $labels.scope }}&var-group={{ urlquery (or $labels.exported_group $labels.group) }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayTokenClipRatioHigh
        expr: |-
          min_over_time(raymem_group_token_clip_ratio[15m]) >= 0.2
          and raymem_group_token_clip_ratio
          and last_over_time(raymem_group_token_clip_ratio[5m] offset 15m)
          unless ignoring (sequence) raymem_group_processes{role!="other", exported_role!="other"} == 0
        keep_firing_for: 15m
        labels: {severity: info, component: ray-memory}
        annotations:
          summary: "Many sequences are cut at the length limit."
          description: >-
            {{ or $labels.exported_group $labels.group }}
            on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
            cuts at least {{ humanizePercentage $value }} of its {{ $labels.sequence }}s at the length limit, step after step.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayTokenClipRatioHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}&var-scope={{ urlquery $labels.scope }}&var-group={{ urlquery (or $labels.exported_group $labels.group) }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

  # While one of these fires, the other alerts' silence means little.
  - name: ray-memory-exporter
    rules:
      # A target that has not answered lately is known only by its job's name. An exporter may end
      # with its job: the last part spares one that outlived its Ray's clean stop only briefly.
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
            Prometheus cannot scrape the exporter at {{ $labels.instance }}, so no memory alert can fire for that node.
            Prometheus's Targets page has the error. If the node died, look at its last minutes on the dashboard.
          runbook_url: "{{ with printf `raymem_thresholds_info{job=%q,instance!=%q}` $labels.job $labels.instance | query }}http://{{ . | first | label `instance` }}/runbooks/RayMemoryExporterDown.md{{ end }}"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayMemoryExporterBlind
        expr: |-
          max_over_time(raymem_collector_success[10m]) == 0
          and raymem_collector_success
          and last_over_time(raymem_collector_success[5m] offset 10m)
        keep_firing_for: 5m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "The exporter cannot read one of its sources."
          description: >-
            The {{ $labels.collector }} collector on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }} fails
            {{- range printf "raymem_blind_spot_info{job=%q,instance=%q,collector=%q}" $labels.job $labels.instance $labels.collector | query }} ({{ .Labels.reason }}){{ end }},
            so the alerts that need it cannot fire. `ray-memory-exporter status` on that node says how to mend it.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryExporterBlind.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayMemoryExporterOutdated
        expr: |-
          last_over_time(raymem_build_info{version=~"0[.][012]([.].*)?"}[5m])
          unless ignoring (version) raymem_build_info{version!~"0[.][012]([.].*)?"}
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "An exporter is too old for these rules."
          description: >-
            The exporter at {{ $labels.instance }} is version {{ $labels.version }},
            so {{ if match "^0[.]2" $labels.version }}its alerts name neither the node nor the largest holder{{ else }}no leak or running-out alert can fire for that node{{ end }}.
            Upgrade it to 0.3 or newer.
          runbook_url: "{{ with printf `raymem_thresholds_info{job=%q,instance!=%q}` $labels.job $labels.instance | query }}http://{{ . | first | label `instance` }}/runbooks/RayMemoryExporterOutdated.md{{ end }}"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      # The exporter's config file and these rules must change the same thresholds. Those of the
      # forecast are compared only if `bundle` was given some.
      - alert: RayMemoryThresholdsDiffer
        expr: |-
          max without (alerts, forecast) (last_over_time(raymem_thresholds_info[5m]))
          unless ignoring (alerts, forecast)
            last_over_time(raymem_thresholds_info{alerts="", forecast=~`.*`}[5m])
        for: 10m
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "An exporter was not given the same thresholds as these rules."
          description: >-
            These rules were written with the default thresholds, but the exporter on {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[20m])" $labels.job $labels.instance $labels.scope | query }} {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }} has others
            {{- with printf "raymem_thresholds_info{job=%q,instance=%q}" $labels.job $labels.instance | query }}{{ with (first .).Labels }}:
            {{ if and .alerts .forecast }}{{ .alerts }} {{ .forecast }}{{ else }}{{ or .alerts .forecast "the defaults" }}{{ end }}{{ end }}{{ end }}.
            Give it and `ray-memory-exporter bundle` the same --config.file.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryThresholdsDiffer.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"
