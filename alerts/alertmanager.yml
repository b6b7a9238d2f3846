# Sends ray-memory-exporter's alerts to Slack. For Alertmanager 0.25 or newer.
# `ray-memory-exporter bundle` writes a copy with your own paths.

templates: [slack.tmpl]

route:
  receiver: ray-memory-slack
  # The same trouble on many nodes of one cluster is one message.
  group_by: [alertname, job, cluster, namespace, ray_io_cluster]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 24h
  routes:
    # An error that the job caught is in no hurry, and shares no message with one that it did not.
    - matchers: ['alertname="RayGpuOutOfMemory"', 'severity!="critical"']
      receiver: ray-memory-slack-events
    # A death is not undone when its alert ends, so these get no "resolved" notice.
    - matchers: ['alertname=~"RayOomKill|RayKernelOomKill|RayGpuOutOfMemory|RayWorkerCrash|RayletGone"']
      receiver: ray-memory-slack-events
      group_wait: 10s
      group_interval: 1m
    # Only minutes may be left.
    - matchers: ['alertname=~"RayMemoryCritical|RayMemoryRunningOut|RayGpuMemoryRunningOut|RayMemoryGuardGaveUp"']
      group_wait: 10s
      group_interval: 1m
      repeat_interval: 4h
    # A message that Slack refuses as one too many (429) is not retried before the next interval,
    # and a fast leak cannot wait long.
    - matchers: ['alertname=~"RayProcessMemoryLeak|RayGroupMemoryLeak|RayGpuMemoryLeak"']
      group_interval: 1m

# An alert is muted only by one that says more about the same resource of the same node.
inhibit_rules:
  # The same memory, at a higher level.
  - source_matchers: ['alertname="RayMemoryCritical"', 'instance=~".+"', 'scope=~".+"']
    target_matchers: ['alertname="RayMemoryHigh"']
    equal: [job, cluster, namespace, ray_io_cluster, instance, scope]
  # A leak alert gives the same forecast, and names who is growing.
  - source_matchers: ['alertname=~"RayProcessMemoryLeak|RayGroupMemoryLeak"', 'instance=~".+"', 'scope=~".+"']
    target_matchers: ['alertname="RayMemoryRunningOut"']
    equal: [job, cluster, namespace, ray_io_cluster, instance, scope]
  # The group's leak has been traced to one of its processes.
  - source_matchers: ['alertname="RayProcessMemoryLeak"', 'instance=~".+"', 'group=~".+"']
    target_matchers: ['alertname="RayGroupMemoryLeak"']
    equal: [job, cluster, namespace, ray_io_cluster, instance, group, scope, ray_session, role, exported_group, exported_role]
  # The forecast has come true.
  - source_matchers: ['alertname="RayDiskCritical"', 'instance=~".+"', 'device=~".+"']
    target_matchers: ['alertname="RayDiskRunningOut"']
    equal: [job, cluster, namespace, ray_io_cluster, instance, device]
  # Ray sees the kernel's kill as a crash.
  - source_matchers: ['alertname="RayKernelOomKill"', 'instance=~".+"', 'scope=~".+"']
    target_matchers: ['alertname="RayWorkerCrash"']
    equal: [job, cluster, namespace, ray_io_cluster, instance, scope]

# `api_url_file` holds the webhook's URL and nothing else. It is read at each send.
# `mrkdwn_in` leaves out the text, so that a name such as __main__ is shown as it is.
receivers:
  - name: ray-memory-slack
    slack_configs:
      - api_url_file: "/etc/alertmanager/slack-webhook-url"
        send_resolved: true
        color: '{{ template "raymem.slack.color" . }}'
        title: '{{ template "raymem.slack.title" . }}'
        title_link: '{{ template "raymem.slack.title_link" . }}'
        fallback: '{{ template "raymem.slack.fallback" . }}'
        text: '{{ template "raymem.slack.text" . }}'
        mrkdwn_in: [pretext]
  - name: ray-memory-slack-events
    slack_configs:
      - api_url_file: "/etc/alertmanager/slack-webhook-url"
        send_resolved: false
        color: '{{ template "raymem.slack.color" . }}'
        title: '{{ template "raymem.slack.title" . }}'
        title_link: '{{ template "raymem.slack.title_link" . }}'
        fallback: '{{ template "raymem.slack.fallback" . }}'
        text: '{{ template "raymem.slack.text" . }}'
        mrkdwn_in: [pretext]
