# What the user docs of release 0.2.0 show. It is never edited to pass a test.
# G, P and W are the sets of labels that docs/metrics.md defines.
flags:
  ? ''
  : --capture --collector.disk --collector.gpu --collector.logs --collector.memory --collector.object_store
    --collector.owned_objects --collector.processes --config.file --guard.assume-restartable --guard.cap
    --guard.dry-run --guard.hook --guard.hook-lead --guard.hook-timeout --guard.restart --history.directory
    --incidents.directory --log.level --max-processes --no-capture --no-collector.owned_objects --path.procfs
    --path.sysfs --ray.address --ray.token-file --slack.webhook-file --web.config.file --web.listen-address
  run: --capture --config.file --guard.assume-restartable --guard.cap --guard.dry-run --guard.hook
    --guard.hook-lead --guard.hook-timeout --guard.restart --history.directory --incidents.directory
    --log.level --max-growth --max-processes --memory-limit --no-agent --no-capture --path.procfs
    --path.sysfs --ray.address --ray.token-file --report --slack.webhook-file --web.config.file --web.listen-address
  report: --baseline --json
  status: --config.file --incidents.directory --json --max-processes --path.procfs --path.sysfs --ray.address
    --ray.token-file
  top: ''
  why: --collect --json --no-collect --seconds
  explain: --json
  replay: --json
  slack: --slack.webhook-file
  demo: --duration --slack-webhook-file --slack.webhook-file
  bundle: --grafana-url --prometheus-url --runbook-url --slack-webhook-file --threshold
config_keys: patterns patterns[].regex patterns[].event log_files log_files[].path log_files[].group
  spill_directories disk_threshold forecast.leak_normal_climb_seconds forecast.leak_horizon_seconds
  forecast.leak_least_rise_ratio forecast.leak_hold_seconds forecast.gpu_horizon_seconds forecast.disk_horizon_seconds
  guard guard.hook guard.hook_lead_seconds guard.hook_timeout_seconds guard.restart guard.caps guard.caps[].group
  guard.caps[].size guard.assume_restartable guard.dry_run
tls_keys: cert_file key_file client_ca_file cert key client_ca client_auth_type client_allowed_sans
  min_version max_version cipher_suites prefer_server_cipher_suites curve_preferences
routes:
  /: text/html; charset=utf-8
  /metrics: text/plain; version=0.0.4; charset=utf-8
  /status.json: application/json
  /-/healthy: text/plain; charset=utf-8
  /runbooks/RayOomKill.md: text/plain; charset=utf-8
metrics:
  raymem_scope_info: scope, hostname, ray_pod, ray_namespace
  raymem_memory_used_bytes: scope
  raymem_memory_peak_bytes: scope
  raymem_memory_limit_bytes: scope
  raymem_memory_kill_threshold_bytes: scope
  raymem_group_memory_bytes: G
  raymem_group_processes: G
  raymem_group_start_timestamp_seconds: G
  raymem_group_gpu_memory_bytes: G, gpu, uuid
  raymem_group_token_overflows_total: G
  raymem_group_token_clip_ratio: G, sequence
  raymem_omitted_groups: scope
  raymem_process_memory_bytes: P
  raymem_process_children_memory_bytes: P
  raymem_process_memory_peak_bytes: P
  raymem_process_start_timestamp_seconds: P
  raymem_process_info: P, actor_name, ray_job, rank
  raymem_process_gpu_memory_bytes: P, gpu, uuid
  raymem_process_object_store_bytes: P, location
  raymem_process_token_overflows_total: P
  raymem_omitted_processes: scope
  raymem_gpu_info: gpu, uuid, model, driver_version
  raymem_gpu_memory_used_bytes: gpu, uuid
  raymem_gpu_memory_capacity_bytes: gpu, uuid
  raymem_raylet_up: scope, ray_session, node_id
  raymem_object_store_used_bytes: scope, ray_session, node_id
  raymem_object_store_capacity_bytes: scope, ray_session, node_id
  raymem_spill_bytes: scope, ray_session, node_id, device
  raymem_disk_info: device, path, purpose
  raymem_disk_available_bytes: device
  raymem_disk_capacity_bytes: device
  raymem_disk_threshold_ratio: device
  raymem_events_total: scope, event
  raymem_last_event_timestamp_seconds: scope, event
  raymem_log_read_bytes_total: ''
  raymem_log_lag_bytes: ''
  raymem_collector_success: collector
  raymem_collector_duration_seconds: collector
  raymem_collector_last_success_timestamp_seconds: collector
  raymem_blind_spot_info: collector, reason
  raymem_build_info: version
  raymem_forecast_timestamp_seconds: ''
  raymem_memory_growth_bytes_per_second: scope
  raymem_group_memory_growth_bytes_per_second: G
  raymem_process_memory_growth_bytes_per_second: P
  raymem_memory_exhaustion_timestamp_seconds: scope
  raymem_memory_exhaustion_range_timestamp_seconds: scope, bound
  raymem_gpu_memory_growth_bytes_per_second: gpu, uuid
  raymem_group_gpu_memory_growth_bytes_per_second: G, gpu, uuid
  raymem_process_gpu_memory_growth_bytes_per_second: P, gpu, uuid
  raymem_gpu_memory_exhaustion_timestamp_seconds: gpu, uuid
  raymem_gpu_memory_exhaustion_range_timestamp_seconds: gpu, uuid, bound
  raymem_object_store_growth_bytes_per_second: scope, ray_session, node_id
  raymem_object_store_exhaustion_timestamp_seconds: scope, ray_session, node_id
  raymem_object_store_exhaustion_range_timestamp_seconds: scope, ray_session, node_id, bound
  raymem_spill_growth_bytes_per_second: scope, ray_session, node_id, device
  raymem_disk_growth_bytes_per_second: device
  raymem_disk_exhaustion_timestamp_seconds: device
  raymem_disk_exhaustion_range_timestamp_seconds: device, bound
  raymem_warning_timestamp_seconds: W
  raymem_warning_exhaustion_timestamp_seconds: W
  raymem_warning_held_bytes: W
  raymem_warning_growth_bytes_per_second: W
  raymem_warning_growth_start_timestamp_seconds: W
  raymem_warning_gained_bytes: W
  raymem_warning_suspect_info: alertname, P
  raymem_guard_actions_total: scope, group, action
  raymem_guard_refusals_total: scope, group, reason
  raymem_guard_last_restart_timestamp_seconds: scope, group
  raymem_guard_gave_up: scope, group
alerts:
  RayProcessMemoryLeak: warning, P
  RayGroupMemoryLeak: warning, G
  RayMemoryRunningOut: warning, scope
  RayMemoryCritical: critical, scope
  RayMemoryHigh: warning, scope
  RayGpuMemoryLeak: warning, P, gpu, uuid
  RayGpuMemoryHigh: warning, gpu, uuid
  RayDiskCritical: critical, device
  RayDiskRunningOut: warning, device
  RayObjectStoreFull: warning, scope, ray_session, node_id
  RayObjectStoreSpilling: warning, scope, ray_session, node_id, device
  RayOomKill: critical, scope
  RayKernelOomKill: critical, scope
  RayWorkerCrash: warning, scope
  RayletGone: critical, scope, ray_session, node_id
  RayMemoryGuardGaveUp: critical, scope, group
  RayTokenOverflowRateHigh: warning, G
  RayTokenClipRatioHigh: info, G, sequence
  RayMemoryExporterDown: warning
  RayMemoryExporterBlind: warning, collector
  RayMemoryExporterOutdated: warning, version
thresholds:
  memory_critical_ratio: 0.95
  memory_high_margin_ratio: 0.05
  gpu_high_ratio: 0.97
  gpu_high_for_seconds: 300
  disk_critical_ratio: 0.95
  disk_critical_for_seconds: 60
  object_store_full_ratio: 0.95
  object_store_for_seconds: 600
  spill_bytes_per_second: 20971520
  token_overflows_per_minute: 1
  token_window_seconds: 900
  token_clip_ratio: 0.2
  shutdown_seconds: 180
  resolve_seconds: 900
  leak_normal_climb_seconds: 1200
  leak_horizon_seconds: 172800
  leak_least_rise_ratio: 0.005
  leak_hold_seconds: 21600
  gpu_horizon_seconds: 86400
  disk_horizon_seconds: 86400
  event_seconds: 900
  exporter_for_seconds: 600
  scrape_gap_seconds: 300
bundle_files: alertmanager.yml dashboards/actor.json dashboards/fleet.json dashboards/node.json provisioning/dashboards/ray-memory.yml
  provisioning/datasources/ray-memory.yml ray-memory.rules.yml slack.tmpl
dashboards:
  raymem-actor: datasource job ray_io_cluster instance scope group pid
  raymem-fleet: datasource job ray_io_cluster instance
  raymem-node: datasource job ray_io_cluster instance scope gpu
status_json:
  ? ''
  : blind_spots collectors disks events gpus groups history_times hostname incidents notices processes
    raylets recent_notices scopes time version warnings
  blind_spots: cause collector failure mend reason
  disks: alerts available_bytes capacity_bytes device exhaustion growth_bytes_per_second history_bytes
    paths severity threshold_ratio
  disks.paths: path purpose
  events: count event group node_id pids ray_session runbook scope severity summary time
  gpus: alerts capacity_bytes driver_version exhaustion gpu grower growth_bytes_per_second history_bytes
    largest model severity used_bytes uuid
  gpus.largest: bytes group growth_bytes_per_second name pid ray_session role scope
  groups: gpu_memory group growth_bytes_per_second history_bytes memory_bytes processes ray_session
    role scope token_clip_ratios token_overflow_history token_overflows token_overflows_per_second
  groups.gpu_memory: bytes gpu growth_bytes_per_second history_bytes uuid
  notices: actor_id details group hostname kind pid runbook scope seconds_left severity state summary
    text time
  processes: actor_id actor_name children_memory_bytes gpu_memory group growth_bytes_per_second history_bytes
    memory_bytes node_id owned_object_bytes peak_bytes pid rank ray_job ray_session role scope start_time
    token_overflows
  processes.gpu_memory: bytes gpu growth_bytes_per_second history_bytes uuid
  raylets: actor_names_known node_id object_store object_store_capacity_bytes object_store_used_bytes
    ray_session scope spill spill_bytes up
  raylets.object_store: alerts exhaustion growth_bytes_per_second history_bytes severity
  recent_notices: actor_id details group hostname kind pid runbook scope seconds_left severity state
    summary text time
  scopes: alerts exhaustion grower growth_bytes_per_second history_bytes kill_threshold_bytes largest
    limit_bytes omitted_groups omitted_processes peak_bytes ray_namespace ray_pod scope severity used_bytes
  scopes.alerts: actor_id details group hostname kind pid runbook scope seconds_left severity state
    summary text time
  scopes.exhaustion: earliest growth_bytes_per_second latest seconds_left time time_left
  scopes.grower: bytes group growth_bytes_per_second history_bytes name pid ray_session role scope
  scopes.largest: bytes group growth_bytes_per_second name pid ray_session role scope
  warnings: actor_id began details exhaustion group growth_bytes_per_second held_bytes hostname kind
    pid resource runbook scope seconds_left severity state summary text time
  warnings.exhaustion: earliest growth_bytes_per_second latest seconds_left time time_left
explain_json:
  ? ''
  : also cause culprit_pid victim_pid victims
