# The template of ray-memory.rules.yml. rules.py fills in each <<name>>, and drops all that
# stands above the line of three dashes. A name is one of these:
#
#   a threshold      <<event_seconds>> is a number, and <<event_duration>> the same as `15m`
#   a derived one    such as <<peak_duration>>; rules.py lists them
#   of the alert     <<severity>> and <<summary>> from notices/kinds.py, and <<runbook_url>>
#   a snippet        below; most are pieces of Prometheus's template language
#
# Matching names the exporter's labels to leave out (`ignoring`, `without`), never those to keep,
# so that a target's labels survive. Where a target has a `role` or `group` of its own, ours arrive
# as `exported_role` and `exported_group`.
#
# What can change while an alert fires, such as the largest holder, is looked up by `query` and is
# no label, since a new label value would be a new alert. Any lookup may find nothing. Label values
# reach a query only through `%q`, so a class name with quotes in it stays a string.

# The seconds left under each of the exporter's warnings that has the alert's name. A warning
# outlasts a missed scrape, and ends as soon as a newer forecast lacks it.
seconds_left: |-
  clamp_min(last_over_time(raymem_warning_exhaustion_timestamp_seconds{alertname="<<alert>>"}[<<scrape_gap_duration>>]) - time(), 0)
  unless
    last_over_time(raymem_warning_timestamp_seconds{alertname="<<alert>>"}[<<scrape_gap_duration>>])
    < ignoring (alertname, scope, ray_session, role, group, node_id, pid, actor_id, gpu, uuid, device, exported_role, exported_group) group_left ()
    max without (role, group) (last_over_time(raymem_forecast_timestamp_seconds[<<scrape_gap_duration>>]))

# Each of these sets $this to the label matchers of what the alert is about.
about_scope: >-
  {{ $this := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
about_gpu: >-
  {{ $this := printf "job=%q,instance=%q,gpu=%q" $labels.job $labels.instance $labels.gpu -}}
about_disk: >-
  {{ $this := printf "job=%q,instance=%q,device=%q" $labels.job $labels.instance $labels.device -}}
about_holder: >-
  {{ $this := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,exported_role=%q,group=%q,exported_group=%q,pid=%q,gpu=%q"
  $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.exported_role $labels.group $labels.exported_group $labels.pid $labels.gpu -}}

group: "{{ or $labels.exported_group $labels.group }}"
process: >-
  {{ or $labels.exported_group $labels.group }}{{ with $labels.pid }} (pid {{ . }}{{ with $labels.actor_id }}, actor {{ printf "%.8s" . }}{{ end }}){{ end }}
place: >-
  {{ with printf "last_over_time(raymem_place_info{job=%q,instance=%q,scope=%q}[<<place_duration>>])" $labels.job $labels.instance $labels.scope | query }}
  {{- . | first | label "place" }}{{ else }}{{ $labels.instance }}{{ end }}
disk: >-
  Disk {{ $labels.device }}{{ with printf "raymem_disk_info{%s}" $this | query }} ({{ . | first | label "path" }}){{ end }}
# What a lookup found, as a size.
size: "{{ . | first | value | humanize1024 }}B"
# The alert's value, to its two largest units: `4h 10m`.
time_left: >-
  {{ if lt $value 60.0 }}under a minute{{ else }}about {{ humanizeDuration $value | reReplaceAll `^(\S+ \S+) .*` "$1" }}{{ end }}
# One series of raymem_largest_holder_bytes, as the end of a sentence.
holder: "{{ .Labels.holder }} with {{ humanize1024 .Value }}B"
# Lookups among the series of the alert's own warning.
held: >-
  printf "last_over_time(raymem_warning_held_bytes{alertname='<<alert>>',%s}[<<scrape_gap_duration>>])" $this | query
growth: >-
  last_over_time(raymem_warning_growth_bytes_per_second{alertname='<<alert>>',%s}[<<scrape_gap_duration>>])
hint: >-
  {{- with printf "raymem_warning_hint_info{alertname='<<alert>>',%s}" $this | query }} {{ . | first | label "hint" }}{{ end }}
# The phase that the warning is about, if it is about one, and that phase in the words of
# notices/phases.py.
phase: >-
  {{ $own := printf "{alertname='<<alert>>',%s}[<<scrape_gap_duration>>]" $this -}}
  {{ with printf "last_over_time(raymem_warning_phase_rise_bytes%s)" $own | query }}
phase_text: >-
  {{ . | first | label "phase" }} on <<place>> adds <<size>>
  {{- with printf "last_over_time(raymem_warning_phase_growth_bytes%s) > 0" $own | query }}, and <<size>> more each time{{ end }}.
  {{- range printf "min(last_over_time(raymem_warning_phase_spare_bytes%s))" $own | query }} The next call
  {{ if lt .Value 0.0 }}will not fit: it is {{ humanize1024 .Value | reReplaceAll "-" "" }}B short{{ else }}fits, with {{ humanize1024 .Value }}B to spare{{ end }}.{{ end }}
  {{- range printf "min(last_over_time(raymem_warning_phase_calls_left%s)) > 0" $own | query }}{{ $left := printf "%.0f" .Value }}
  {{ with index (args <<ordinals>>) (print "arg" $left) }}The {{ . }} from now will not.{{ else }}About {{ $left }} more will.{{ end }}{{ end }}
# One that holds less than has been freed since the peak, as by a kill, is only a survivor.
largest: >-
  {{- range printf "sort(raymem_largest_holder_bytes{resource='memory',%[1]s} unless raymem_largest_holder_bytes{%[1]s}
  < scalar(raymem_memory_peak_bytes{%[1]s} - raymem_memory_used_bytes{%[1]s}))" $this | query }} The largest {{ .Labels.holder_kind }} is <<holder>>.{{ end }}
largest_owner: >-
  {{- range printf "raymem_holder_growth_bytes_per_second{resource='object_store',%s}" $this | query }} The objects of {{ .Labels.holder }} grow {{ humanize1024 .Value }}B a second.{{ end }}
  {{- range printf "raymem_largest_holder_bytes{resource='object_store',%s}" $this | query }} The largest owner on this node is <<holder>>.{{ end }}
writer: >-
  {{- with printf "raymem_disk_burst_bytes{%s}" $this | query }} {{ . | first | label "writer" }} writes <<size>> to it at a time.{{ end }}
spill_files: >-
  {{- with printf "sum(raymem_spill_bytes{%s})" $this | query }} Ray's spill files hold <<size>>.{{ end }}
# The alert's value is the time at which the exporter learnt of the kill, up to 5 s late. A node
# near its end often misses a scrape, hence the second lookup.
largest_before_kill: >-
  {{- range or (printf "sort(raymem_largest_holder_bytes{resource='memory',%s} @ %f offset 5s)" $this $value | query)
  (printf "topk by (holder_kind) (1, last_over_time(raymem_largest_holder_bytes{resource='memory',%s}[2m] @ %f))" $this $value | query) }}
  Before the kill, the largest {{ .Labels.holder_kind }} was <<holder>>.{{ end }}
# An error that has left its Ray call is "unknown" for under a minute, while its caller may catch it.
# If the exporter goes meanwhile, as when its pod ends with the job, it counts as not caught.
undecided_error: |-
  raymem_last_gpu_error_timestamp_seconds{caught="unknown"} > time() - 90
uncaught_error: |-
  max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="false"}[<<event_duration>>]) > time() - <<event_seconds>>
only_caught_errors: |-
  max without (caught) (max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="true"}[<<event_duration>>])) > time() - <<event_seconds>>
  unless ignoring (caught) <<uncaught_error>>
  unless ignoring (caught) (
    max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="unknown"}[<<event_duration>>])
    >= ignoring (caught) max_over_time(raymem_last_gpu_error_timestamp_seconds{caught="true"}[<<event_duration>>])
    unless <<undecided_error>>
  )
# It leaves a `with` open. The second lookup is for an exporter that ended with its job.
failed_request: |-
  {{- $request := printf "raymem_last_gpu_error_request_bytes{caught=~%q,%s}" $caught $this }}
  {{- with or (query $request) (printf "last_over_time(%s[<<event_duration>>])" $request | query) }}
  {{ . | first | label "caller" }} asked GPU {{ . | first | label "gpu" }} for <<size>>.
  {{- with . | first | label "hint" }} {{ . }}{{ end }}
level_of_memory: |-
  <<about_scope>>
  Memory on <<place>> reached {{ humanizePercentage $value }} of its limit.
  {{- with printf "raymem_memory_used_bytes{%s}" $this | query }} It is now at <<size>>.{{ end }}
  {{- with printf "last_over_time(raymem_memory_kill_threshold_bytes{%s}[<<place_duration>>])" $this | query }} Killing starts at <<size>>.{{ end }}
  <<largest>>

node_dashboard: >-
  <<grafana_url>>/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}
actor_dashboard: >-
  <<grafana_url>>/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}&var-scope={{ urlquery $labels.scope }}&var-group={{ urlquery (or $labels.exported_group $labels.group) }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}
# For an alert whose value is an event's time: the link shows the three hours that led up to it,
# however late it is opened.
until_the_event: >-
  {{ with printf `vector(%f - 3 * 3600)` $value | query }}&from={{ . | first | value | printf `%.0f` }}000{{ end }}{{ with printf `vector(%f + 60)` $value | query }}&to={{ . | first | value | printf `%.0f` }}000{{ end }}
# Without `bundle --runbook-url`, the alert's exporter serves the runbook or, where it cannot, another.
runbook_url: "http://{{ $labels.instance }}/runbooks/<<alert>>.md"
others_runbook_url: >-
  {{ with printf `raymem_thresholds_info{job=%q,instance!=%q}` $labels.job $labels.instance | query }}http://{{ . | first | label `instance` }}/runbooks/<<alert>>.md{{ end }}
---
# Alerts for ray-memory-exporter 0.3 or newer, on Prometheus 2.42 or newer. Generated: to change a
# threshold or a link, write your own copy with `ray-memory-exporter bundle`.
groups:
  # The exporter's forecast raises and ends these six; its config file has their thresholds. The
  # value is the seconds left. Each outlasts a missed scrape, and ends at the first that lacks it.
  - name: ray-memory-leaks
    rules:
      - alert: RayProcessMemoryLeak
        expr: |-
          <<seconds_left>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_holder>>
            <<process>>
            on <<place>>
            holds {{ with <<held>> }}<<size>>{{ end }}
            and grows {{ with printf "3600 * <<growth>>" $this | query }}<<size>>{{ end }} an hour.
            Killing starts in <<time_left>>.
            <<hint>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<actor_dashboard>>"

      - alert: RayGroupMemoryLeak
        expr: |-
          <<seconds_left>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_holder>>
            <<group>>
            on <<place>>
            holds {{ with <<held>> }}<<size>>{{ end }}
            and grows {{ with printf "3600 * <<growth>>" $this | query }}<<size>>{{ end }} an hour.
            Killing starts in <<time_left>>.
            <<hint>>
            {{- with printf "min_over_time(raymem_group_processes{%[1]s}[1h]) - min_over_time(raymem_group_processes{%[1]s}[1h] offset 1h) > 0" $this | query }}
            It has {{ . | first | value }} more processes than an hour ago: are they ever released?{{ end }}
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<actor_dashboard>>"

      - alert: RayMemoryRunningOut
        expr: |-
          <<seconds_left>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_scope>>
            <<phase>><<phase_text>>
            {{- else -}}
            Memory on <<place>>
            climbs {{ with printf "60 * <<growth>>" $this | query }}<<size>>{{ end }} a minute.
            Killing starts in <<time_left>>.
            <<hint>>
            <<largest>>{{ end }}
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      - alert: RayGpuMemoryLeak
        expr: |-
          <<seconds_left>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_holder>>
            <<process>>
            on <<place>>
            holds {{ with <<held>> }}<<size>>{{ end }} of GPU {{ $labels.gpu }}
            and grows {{ with printf "3600 * <<growth>>" $this | query }}<<size>>{{ end }} an hour.
            The GPU will be full in <<time_left>>.
            <<hint>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<actor_dashboard>>"

      - alert: RayGpuMemoryRunningOut
        expr: |-
          <<seconds_left>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_gpu>>
            <<phase>>GPU {{ $labels.gpu }} is short of room. <<phase_text>>
            {{- else -}}
            GPU {{ $labels.gpu }} on <<place>>
            fills by {{ with printf "3600 * <<growth>>" $this | query }}<<size>>{{ end }} an hour.
            It will be full in <<time_left>>.
            <<hint>>{{ end }}
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      - alert: RayDiskRunningOut
        expr: |-
          <<seconds_left>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_disk>>
            <<disk>>
            <<phase>>is short of room. <<phase_text>>
            {{- else -}}
            on <<place>>
            fills by {{ with printf "3600 * <<growth>>" $this | query }}<<size>>{{ end }} an hour.
            It will be {{ if printf "last_over_time(raymem_disk_threshold_ratio{%s}[<<scrape_gap_duration>>])" $this | query }}too full for Ray to spill to{{ else }}full{{ end }} in <<time_left>>.
            <<writer>>
            <<spill_files>>{{ end }}
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

  # The factor 0.999999 keeps "exactly at the line" on the firing side of rounding.
  - name: ray-memory-levels
    rules:
      # The peak touches the kill threshold or a share of the limit, whichever is lower. There is no
      # `for`: Ray kills within a second, and usage then falls.
      - alert: RayMemoryCritical
        expr: |-
          max_over_time(raymem_memory_peak_bytes[<<peak_duration>>]) / (last_over_time(raymem_memory_limit_bytes[<<peak_duration>>]) > 0)
          >= 0.999999 * clamp_max(
            last_over_time(raymem_memory_kill_threshold_bytes[<<peak_duration>>]) / last_over_time(raymem_memory_limit_bytes[<<peak_duration>>]),
            <<memory_critical_ratio>>
          )
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<level_of_memory>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      # The peak is within a margin of that line.
      - alert: RayMemoryHigh
        expr: |-
          max_over_time(raymem_memory_peak_bytes[<<peak_duration>>]) / (last_over_time(raymem_memory_limit_bytes[<<peak_duration>>]) > 0)
          >= 0.999999 * (clamp_max(
            last_over_time(raymem_memory_kill_threshold_bytes[<<peak_duration>>]) / last_over_time(raymem_memory_limit_bytes[<<peak_duration>>]),
            <<memory_critical_ratio>>
          ) - <<memory_high_margin_ratio>>)
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<level_of_memory>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      # A GPU stays nearly full. Unlike `for`, the inner part does not start again after a missed
      # scrape. Unlike `keep_firing_for`, the subquery keeps the message current, so it names no
      # process that has ended. The object store's two rules have the same form. A GPU is left out
      # if PyTorch's cache is what fills it, or if it was as full long ago and so is full by design.
      - alert: RayGpuMemoryHigh
        expr: |-
          last_over_time((
            min_over_time(raymem_gpu_memory_used_bytes[<<gpu_high_for_duration>>]) / (raymem_gpu_memory_capacity_bytes > 0) >= <<gpu_high_ratio>>
            and raymem_gpu_memory_used_bytes
            and last_over_time(raymem_gpu_memory_used_bytes[<<scrape_gap_duration>>] offset <<gpu_high_for_duration>>)
            unless (raymem_gpu_memory_used_bytes - raymem_gpu_memory_cache_bytes) / raymem_gpu_memory_capacity_bytes < <<gpu_high_ratio>>
          )[<<resolve_duration>>:<<resolve_step_duration>>])
          unless
            max_over_time(raymem_gpu_memory_used_bytes[<<gpu_was_full_duration>>] offset <<gpu_by_design_duration>>)
            / last_over_time(raymem_gpu_memory_capacity_bytes[<<place_duration>>]) >= <<gpu_high_ratio>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_gpu>>
            GPU {{ $labels.gpu }} on <<place>>
            has been {{ humanizePercentage $value }} full for <<gpu_high_for_duration>>.
            {{- with printf "raymem_gpu_memory_used_bytes{%s}" $this | query }} It is now at <<size>>.{{ end }}
            {{- range printf "raymem_holder_growth_bytes_per_second{resource='gpu',%s}" $this | query }} {{ .Labels.holder }} grows {{ humanize1024 .Value }}B a second.{{ end }}
            {{- range printf "sort(raymem_largest_holder_bytes{resource='gpu',%s})" $this | query }} The largest {{ .Labels.holder_kind }} is <<holder>>.{{ end }}
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      # A disk reaches Ray's threshold or a share of its size, whichever is lower.
      - alert: RayDiskCritical
        expr: |-
          1 - last_over_time(raymem_disk_available_bytes[<<scrape_gap_duration>>]) / (last_over_time(raymem_disk_capacity_bytes[<<scrape_gap_duration>>]) > 0)
          >= 0.999999 * clamp_max(last_over_time(raymem_disk_threshold_ratio[<<scrape_gap_duration>>]), <<disk_critical_ratio>>)
        for: <<disk_critical_for_duration>>
        keep_firing_for: <<resolve_duration>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_disk>>
            <<disk>>
            on <<place>>
            is {{ humanizePercentage $value }} full
            {{- with printf "raymem_disk_available_bytes{%s}" $this | query }} with <<size>> free{{ end }}.
            {{- with printf "3600 * raymem_disk_growth_bytes_per_second{%s}" $this | query }}
            It {{ if . | first | value }}fills by <<size>> an hour{{ else }}is not growing{{ end }}.{{ end }}
            Above Ray's threshold, tasks fail if it must spill.
            <<writer>>
            <<spill_files>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      - alert: RayObjectStoreFull
        expr: |-
          last_over_time((
            min_over_time(raymem_object_store_used_bytes[<<object_store_for_duration>>]) / (raymem_object_store_capacity_bytes > 0) >= <<object_store_full_ratio>>
            and raymem_object_store_used_bytes
            and last_over_time(raymem_object_store_used_bytes[<<scrape_gap_duration>>] offset <<object_store_for_duration>>)
          )[<<resolve_duration>>:<<resolve_step_duration>>])
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_scope>>
            The object store on <<place>>
            has been {{ humanizePercentage $value }} full for <<object_store_for_duration>>.
            <<largest_owner>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      - alert: RayObjectStoreSpilling
        expr: |-
          last_over_time((
            min_over_time(raymem_spill_growth_bytes_per_second[<<object_store_for_duration>>]) >= <<spill_bytes_per_second>>
            and raymem_spill_growth_bytes_per_second
            and last_over_time(raymem_spill_growth_bytes_per_second[<<scrape_gap_duration>>] offset <<object_store_for_duration>>)
          )[<<resolve_duration>>:<<resolve_step_duration>>])
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_scope>>
            Ray on <<place>>
            spills {{ humanize1024 $value }}B a second to {{ $labels.device }}.
            <<largest_owner>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

  - name: ray-memory-events
    rules:
      # The value is the time of the last kill. A counter would miss a series that is born above 0.
      - alert: RayOomKill
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="ray_oom_kill"}[<<event_duration>>]))
          > 0 > time() - <<event_seconds>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_scope>>
            Ray killed a worker on <<place>>
            because memory ran out. The victim is often a bystander.
            <<largest_before_kill>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>><<until_the_event>>"

      - alert: RayKernelOomKill
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="kernel_oom_kill"}[<<event_duration>>]))
          > 0 > time() - <<event_seconds>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_scope>>
            The kernel killed a process on <<place>>
            because memory ran out. Ray reports this only as a worker that died.
            <<largest_before_kill>>
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>><<until_the_event>>"

      # The job caught every recent error, as a search for the largest batch does.
      - alert: RayGpuOutOfMemory
        expr: |-
          <<only_caught_errors>>
        labels: {severity: info, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_scope>>
            An allocation failed on a GPU of <<place>>, and the job caught the error.
            {{- $caught := "true" }}
            <<failed_request>>{{ end }}
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>><<until_the_event>>"

      - alert: RayGpuOutOfMemory
        expr: |-
          max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="gpu_oom"}[<<event_duration>>]))
          > 0 > time() - <<event_seconds>>
          unless (
            <<only_caught_errors>>
          )
          unless ignoring (caught) (<<undecided_error>> unless ignoring (caught) <<uncaught_error>>)
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<about_scope>>
            An allocation failed on a GPU of <<place>>.
            {{- $caught := "false|unknown" }}
            <<failed_request>>{{ else }} `ray-memory-exporter status` on that node says more.{{ end }}
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>><<until_the_event>>"

      # Good runs often end with a worker's death. So an actor or driver from before the crash must
      # outlive it or, on a node that runs only tasks, a task worker.
      - alert: RayWorkerCrash
        expr: |-
          (
            max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="worker_crash"}[<<event_duration>>]))
            > 0 > time() - <<event_seconds>>
            > ignoring (role, group) group_left () min without (ray_session, role, group, node_id, pid, actor_id, exported_role, exported_group)
              (raymem_process_start_timestamp_seconds{role=~"actor|driver", exported_role=""} or raymem_process_start_timestamp_seconds{exported_role=~"actor|driver"})
          ) or (
            max without (event) (max_over_time(raymem_last_event_timestamp_seconds{event="worker_crash"}[<<event_duration>>]))
            > 0 > time() - <<event_seconds>>
            and ignoring (ray_session, role, group, exported_role, exported_group)
              (raymem_group_processes{role="task", exported_role=""} or raymem_group_processes{exported_role="task"}) > 0
            unless ignoring (ray_session, role, group, exported_role, exported_group)
              (max_over_time(raymem_group_processes{role=~"actor|driver", exported_role=""}[<<crash_duration>>]) or max_over_time(raymem_group_processes{exported_role=~"actor|driver"}[<<crash_duration>>])) > 0
          )
        for: <<shutdown_duration>>
        keep_firing_for: <<scrape_gap_duration>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            A Ray worker on <<place>>
            died unexpectedly, and the job went on. Run `ray-memory-exporter explain` on the job's log to learn why.
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>><<until_the_event>>"

      # After a clean stop the series is absent, and in a scale-down the target goes too.
      - alert: RayletGone
        expr: raymem_raylet_up == 0
        for: <<shutdown_duration>>
        keep_firing_for: <<scrape_gap_duration>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            The raylet of node {{ printf "%.8s" $labels.node_id }}...
            on <<place>>
            vanished without a clean stop, and its workers with it.
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      - alert: RayMemoryGuardGaveUp
        expr: last_over_time(raymem_guard_gave_up[<<scrape_gap_duration>>]) == 1
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            The guard on <<place>>
            no longer restarts <<group>>,
            so nothing stands between its leak and a kill. The exporter's log says why.
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<actor_dashboard>>"

      # A group whose processes have ended is left out. One of the role `other` is a log file.
      - alert: RayTokenOverflowRateHigh
        expr: |-
          60 * rate(raymem_group_token_overflows_total[<<token_window_duration>>]) >= <<least_overflows_per_minute>>
          unless raymem_group_processes{role!="other", exported_role!="other"} == 0
        for: <<token_wait_duration>>
        keep_firing_for: <<resolve_duration>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<group>>
            on <<place>>
            logs {{ printf "%.1f" $value }} token overflows a minute.
            Each one ends a trajectory or fails a request; none uses up memory.
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<actor_dashboard>>"

      - alert: RayTokenClipRatioHigh
        expr: |-
          min_over_time(raymem_group_token_clip_ratio[<<token_window_duration>>]) >= <<token_clip_ratio>>
          and raymem_group_token_clip_ratio
          and last_over_time(raymem_group_token_clip_ratio[<<scrape_gap_duration>>] offset <<token_window_duration>>)
          unless ignoring (sequence) raymem_group_processes{role!="other", exported_role!="other"} == 0
        keep_firing_for: <<resolve_duration>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            <<group>>
            on <<place>>
            cuts at least {{ humanizePercentage $value }} of its {{ $labels.sequence }}s at the length limit, step after step.
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<actor_dashboard>>"

  # While one of these fires, the other alerts' silence means little.
  - name: ray-memory-exporter
    rules:
      # A target that has not answered lately is known only by its job's name. An exporter may end
      # with its job: the last part spares one that outlived its Ray's clean stop only briefly.
      - alert: RayMemoryExporterDown
        expr: |-
          up == 0
          and ignoring (version) (last_over_time(raymem_build_info[<<down_memory_duration>>]) or up{job=~".*ray-memory.*"})
          unless (
            max without (version) (last_over_time((raymem_build_info * time())[<<down_history_duration>>:<<down_step_duration>>]))
            - max without (scope, ray_session, node_id) (last_over_time((raymem_raylet_up * time())[<<down_history_duration>>:<<down_step_duration>>]))
          ) > 0 <= <<exporter_for_seconds>>
        for: <<exporter_for_duration>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            Prometheus cannot scrape the exporter at {{ $labels.instance }}, so no memory alert can fire for that node.
            Prometheus's Targets page has the error. If the node died, look at its last minutes on the dashboard.
          runbook_url: "<<others_runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      - alert: RayMemoryExporterBlind
        expr: |-
          max_over_time(raymem_collector_success[<<exporter_for_duration>>]) == 0
          and raymem_collector_success
          and last_over_time(raymem_collector_success[<<scrape_gap_duration>>] offset <<exporter_for_duration>>)
        keep_firing_for: <<scrape_gap_duration>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            The {{ $labels.collector }} collector on <<place>> fails
            {{- range printf "raymem_blind_spot_info{job=%q,instance=%q,collector=%q}" $labels.job $labels.instance $labels.collector | query }} ({{ .Labels.reason }}){{ end }},
            so the alerts that need it cannot fire. `ray-memory-exporter status` on that node says how to mend it.
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      - alert: RayMemoryExporterOutdated
        expr: |-
          last_over_time(raymem_build_info{version=~"0[.][012]([.].*)?"}[<<scrape_gap_duration>>])
          unless ignoring (version) raymem_build_info{version!~"0[.][012]([.].*)?"}
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            The exporter at {{ $labels.instance }} is version {{ $labels.version }},
            so {{ if match "^0[.]2" $labels.version }}its alerts name neither the node nor the largest holder{{ else }}no leak or running-out alert can fire for that node{{ end }}.
            Upgrade it to 0.3 or newer.
          runbook_url: "<<others_runbook_url>>"
          dashboard_url: "<<node_dashboard>>"

      # The exporter's config file and these rules must change the same thresholds. Those of the
      # forecast are compared only if `bundle` was given some.
      - alert: RayMemoryThresholdsDiffer
        expr: |-
          max without (alerts, forecast) (last_over_time(raymem_thresholds_info[<<scrape_gap_duration>>]))
          unless ignoring (alerts, forecast)
            last_over_time(raymem_thresholds_info{alerts="<<changed_alerts>>", forecast=~`<<changed_forecast_pattern>>`}[<<scrape_gap_duration>>])
        for: <<exporter_for_duration>>
        labels: {severity: <<severity>>, component: ray-memory}
        annotations:
          summary: <<summary>>
          description: >-
            These rules were written with <<changed>>, but the exporter on <<place>> has others
            {{- with printf "raymem_thresholds_info{job=%q,instance=%q}" $labels.job $labels.instance | query }}{{ with (first .).Labels }}:
            {{ if and .alerts .forecast }}{{ .alerts }} {{ .forecast }}{{ else }}{{ or .alerts .forecast "the defaults" }}{{ end }}{{ end }}{{ end }}.
            Give it and `ray-memory-exporter bundle` the same --config.file.
          runbook_url: "<<runbook_url>>"
          dashboard_url: "<<node_dashboard>>"
