# Alerts for ray-memory-exporter, for Prometheus 2.42 or newer. Generated: to change a
# threshold or a link, write your own copy with `ray-memory-exporter bundle`.
groups:
  - name: ray-memory-leaks
    rules:
      # What is left between the recent peak and the kill threshold.
      - record: scope:raymem_memory_room:bytes
        expr: |-
          clamp_min(last_over_time(raymem_memory_kill_threshold_bytes[15m])
            - max_over_time(raymem_memory_peak_bytes[30m]), 0)

      - record: scope:raymem_memory_room_now:bytes
        expr: |-
          clamp_min(raymem_memory_kill_threshold_bytes - raymem_memory_used_bytes, 0)

      - record: scope:raymem_job_age:seconds
        expr: |-
          time() - (
            min without (ray_session, role, group, node_id, pid, actor_id) (raymem_process_start_timestamp_seconds{role=~"actor|driver|task"})
            or min without (ray_session, role, group) (raymem_group_start_timestamp_seconds)
          )

      # An earlier peak excuses nothing if another job made it, or if it ended in a kill.
      - record: scope:raymem_forget_peaks:bool
        expr: |-
          (
            scope:raymem_job_age:seconds < bool 300
            and ignoring (ray_session, role, group, node_id, pid, actor_id) raymem_process_start_timestamp_seconds{role=~"actor|driver"}
          ) == 1
          or (max_over_time(raymem_memory_peak_bytes[5m]) >= bool raymem_memory_kill_threshold_bytes) == 1

      # The earlier peak. The rule reads its own last value, which only rises until it expires.
      - record: group:raymem_memory_earlier_peak:bytes
        expr: |-
          (
            max_over_time(raymem_group_memory_bytes[9h]) <= group:raymem_memory_earlier_peak:bytes
            or max_over_time(raymem_group_memory_bytes[1m]) > group:raymem_memory_earlier_peak:bytes
            or group:raymem_memory_earlier_peak:bytes and last_over_time(raymem_group_memory_bytes[5m])
          ) unless ignoring (ray_session, role, group) scope:raymem_forget_peaks:bool
          or max_over_time(raymem_group_memory_bytes[1m])

      # Runaways, in windows of 30s.
      - record: group:raymem_runaway:bytes_per_second
        labels: {"raymem_window": "30s"}
        expr: |-
          (min_over_time(raymem_group_memory_bytes[30s]) - min_over_time(raymem_group_memory_bytes[30s] offset 90s)) / 90
          and (
            (
              0.35 * (min_over_time(raymem_group_memory_bytes[30s]) - min_over_time(raymem_group_memory_bytes[30s] offset 90s)) / 3
              > 0.01 * min_over_time(raymem_group_memory_bytes[30s]) + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room_now:bytes / raymem_memory_limit_bytes / 3, 0.02)
              or 0.01 * min_over_time(raymem_group_memory_bytes[30s]) + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room_now:bytes / raymem_memory_limit_bytes / 3, 0.02)
            )
            < min_over_time(raymem_group_memory_bytes[30s]) - min_over_time(raymem_group_memory_bytes[30s] offset 30s)
            < min_over_time(raymem_group_memory_bytes[30s] offset 30s) - min_over_time(raymem_group_memory_bytes[30s] offset 1m)
            < min_over_time(raymem_group_memory_bytes[30s] offset 1m) - min_over_time(raymem_group_memory_bytes[30s] offset 90s)
            < max_over_time(raymem_group_memory_bytes[30s]) - max_over_time(raymem_group_memory_bytes[30s] offset 30s)
          )
          and max_over_time(raymem_group_memory_bytes[30s]) - group:raymem_memory_earlier_peak:bytes offset 90s
            > 1.5 * (min_over_time(raymem_group_memory_bytes[30s]) - min_over_time(raymem_group_memory_bytes[30s] offset 90s)) / 3
          and (min_over_time(raymem_group_memory_bytes[30s]) - min_over_time(raymem_group_memory_bytes[30s] offset 90s)) / 90
            > ignoring (ray_session, role, group) group_left () 0.85
              * (min_over_time(raymem_memory_used_bytes[30s]) - min_over_time(raymem_memory_used_bytes[30s] offset 90s)) / 90
          and ignoring (ray_session, role, group) scope:raymem_job_age:seconds > 420

      - record: process:raymem_runaway_suspect:bytes_per_second
        labels: {"raymem_window": "30s"}
        expr: |-
          (min_over_time(raymem_process_memory_bytes[30s]) - min_over_time(raymem_process_memory_bytes[30s] offset 1m)) / 60
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (min_over_time(raymem_group_memory_bytes[30s]) - min_over_time(raymem_group_memory_bytes[30s] offset 1m)) / 60
            and ignoring (raymem_window) group:raymem_runaway:bytes_per_second{raymem_window="30s"}
          )

      # Runaways, in windows of 1m.
      - record: group:raymem_runaway:bytes_per_second
        labels: {"raymem_window": "1m"}
        expr: |-
          (min_over_time(raymem_group_memory_bytes[1m]) - min_over_time(raymem_group_memory_bytes[1m] offset 3m)) / 180
          and (
            (
              0.35 * (min_over_time(raymem_group_memory_bytes[1m]) - min_over_time(raymem_group_memory_bytes[1m] offset 3m)) / 3
              > 0.01 * min_over_time(raymem_group_memory_bytes[1m]) + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room_now:bytes / raymem_memory_limit_bytes / 6, 0.02)
              or 0.01 * min_over_time(raymem_group_memory_bytes[1m]) + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room_now:bytes / raymem_memory_limit_bytes / 6, 0.02)
            )
            < min_over_time(raymem_group_memory_bytes[1m]) - min_over_time(raymem_group_memory_bytes[1m] offset 1m)
            < min_over_time(raymem_group_memory_bytes[1m] offset 1m) - min_over_time(raymem_group_memory_bytes[1m] offset 2m)
            < min_over_time(raymem_group_memory_bytes[1m] offset 2m) - min_over_time(raymem_group_memory_bytes[1m] offset 3m)
            < max_over_time(raymem_group_memory_bytes[1m]) - max_over_time(raymem_group_memory_bytes[1m] offset 1m)
          )
          and max_over_time(raymem_group_memory_bytes[1m]) - group:raymem_memory_earlier_peak:bytes offset 3m
            > 1.5 * (min_over_time(raymem_group_memory_bytes[1m]) - min_over_time(raymem_group_memory_bytes[1m] offset 3m)) / 3
          and (min_over_time(raymem_group_memory_bytes[1m]) - min_over_time(raymem_group_memory_bytes[1m] offset 3m)) / 180
            > ignoring (ray_session, role, group) group_left () 0.85
              * (min_over_time(raymem_memory_used_bytes[1m]) - min_over_time(raymem_memory_used_bytes[1m] offset 3m)) / 180
          and ignoring (ray_session, role, group) scope:raymem_job_age:seconds > 540

      - record: process:raymem_runaway_suspect:bytes_per_second
        labels: {"raymem_window": "1m"}
        expr: |-
          (min_over_time(raymem_process_memory_bytes[1m]) - min_over_time(raymem_process_memory_bytes[1m] offset 2m)) / 120
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (min_over_time(raymem_group_memory_bytes[1m]) - min_over_time(raymem_group_memory_bytes[1m] offset 2m)) / 120
            and ignoring (raymem_window) group:raymem_runaway:bytes_per_second{raymem_window="1m"}
          )

      # Runaways, in windows of 3m.
      - record: group:raymem_runaway:bytes_per_second
        labels: {"raymem_window": "3m"}
        expr: |-
          (min_over_time(raymem_group_memory_bytes[3m]) - min_over_time(raymem_group_memory_bytes[3m] offset 9m)) / 540
          and (
            (
              0.35 * (min_over_time(raymem_group_memory_bytes[3m]) - min_over_time(raymem_group_memory_bytes[3m] offset 9m)) / 3
              > 0.01 * min_over_time(raymem_group_memory_bytes[3m]) + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room_now:bytes / raymem_memory_limit_bytes / 6, 0.02)
              or 0.01 * min_over_time(raymem_group_memory_bytes[3m]) + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room_now:bytes / raymem_memory_limit_bytes / 6, 0.02)
            )
            < min_over_time(raymem_group_memory_bytes[3m]) - min_over_time(raymem_group_memory_bytes[3m] offset 3m)
            < min_over_time(raymem_group_memory_bytes[3m] offset 3m) - min_over_time(raymem_group_memory_bytes[3m] offset 6m)
            < min_over_time(raymem_group_memory_bytes[3m] offset 6m) - min_over_time(raymem_group_memory_bytes[3m] offset 9m)
            < max_over_time(raymem_group_memory_bytes[3m]) - max_over_time(raymem_group_memory_bytes[3m] offset 3m)
          )
          and max_over_time(raymem_group_memory_bytes[3m]) - group:raymem_memory_earlier_peak:bytes offset 9m
            > 1.5 * (min_over_time(raymem_group_memory_bytes[3m]) - min_over_time(raymem_group_memory_bytes[3m] offset 9m)) / 3
          and (min_over_time(raymem_group_memory_bytes[3m]) - min_over_time(raymem_group_memory_bytes[3m] offset 9m)) / 540
            > ignoring (ray_session, role, group) group_left () 0.85
              * (min_over_time(raymem_memory_used_bytes[3m]) - min_over_time(raymem_memory_used_bytes[3m] offset 9m)) / 540
          and ignoring (ray_session, role, group) scope:raymem_job_age:seconds > 1020

      - record: process:raymem_runaway_suspect:bytes_per_second
        labels: {"raymem_window": "3m"}
        expr: |-
          (min_over_time(raymem_process_memory_bytes[3m]) - min_over_time(raymem_process_memory_bytes[3m] offset 6m)) / 360
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (min_over_time(raymem_group_memory_bytes[3m]) - min_over_time(raymem_group_memory_bytes[3m] offset 6m)) / 360
            and ignoring (raymem_window) group:raymem_runaway:bytes_per_second{raymem_window="3m"}
          )

      # The suspects, less those that grow far slower than another of their group.
      - record: process:raymem_runaway:bytes_per_second
        expr: |-
          process:raymem_runaway_suspect:bytes_per_second
          > ignoring (node_id, pid, actor_id) group_left () 0.5
            * max without (node_id, pid, actor_id) (process:raymem_runaway_suspect:bytes_per_second)

      # The floor of each process that is large and old enough to be named, or is running away. Long
      # windows read this, and so never meet the thousands of actors that come and go.
      - record: process:raymem_memory_large:bytes
        expr: |-
          min_over_time(raymem_process_memory_bytes[1m])
          > ignoring (ray_session, role, group, node_id, pid, actor_id) group_left () 0.005 * raymem_memory_limit_bytes
          and raymem_process_memory_bytes
          and ignoring (raymem_window) (
            last_over_time(raymem_process_memory_bytes[5m] offset 8m)
            or last_over_time(process:raymem_runaway:bytes_per_second[8m])
          )

      # Leaks, in windows of 8m.
      - record: group:raymem_memory_floor:min8m
        expr: |-
          min_over_time(raymem_group_memory_bytes[8m])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "8m"}
        expr: |-
          (group:raymem_memory_floor:min8m - group:raymem_memory_floor:min8m offset 24m) / 1440
          and (
            (
              0.7 * (group:raymem_memory_floor:min8m - group:raymem_memory_floor:min8m offset 24m) / 3
              > 0.01 * group:raymem_memory_floor:min8m + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 42, 0.005)
              or 0.01 * group:raymem_memory_floor:min8m + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 42, 0.005)
            )
            < group:raymem_memory_floor:min8m - group:raymem_memory_floor:min8m offset 8m
            < group:raymem_memory_floor:min8m offset 8m - group:raymem_memory_floor:min8m offset 16m
            < group:raymem_memory_floor:min8m offset 16m - group:raymem_memory_floor:min8m offset 24m
            < max_over_time(raymem_group_memory_bytes[8m]) - max_over_time(raymem_group_memory_bytes[8m] offset 8m)
          )
          and max_over_time(raymem_group_memory_bytes[8m]) - group:raymem_memory_earlier_peak:bytes offset 24m
            > 1.5 * (group:raymem_memory_floor:min8m - group:raymem_memory_floor:min8m offset 24m) / 3
          and (group:raymem_memory_floor:min8m - group:raymem_memory_floor:min8m offset 24m) / 1440
            > ignoring (ray_session, role, group) group_left () 0.5 * max without (ray_session, role, group) (
              (group:raymem_memory_floor:min8m - group:raymem_memory_floor:min8m offset 24m) / 1440)
          and group:raymem_memory_floor:min8m offset 24m > 0
          and group:raymem_memory_floor:min8m offset 36m

      - record: process:raymem_growth_suspect:bytes_per_second
        labels: {"raymem_window": "8m"}
        expr: |-
          (min_over_time(process:raymem_memory_large:bytes[7m]) - min_over_time(process:raymem_memory_large:bytes[7m] offset 16m)) / 960
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (group:raymem_memory_floor:min8m - group:raymem_memory_floor:min8m offset 16m) / 960
            and ignoring (raymem_window) group:raymem_growth:bytes_per_second{raymem_window="8m"}
          )

      # Leaks, in windows of 16m.
      - record: group:raymem_memory_floor:min16m
        expr: |-
          min_over_time(raymem_group_memory_bytes[16m])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "16m"}
        expr: |-
          (group:raymem_memory_floor:min16m - group:raymem_memory_floor:min16m offset 48m) / 2880
          and (
            (
              0.35 * (group:raymem_memory_floor:min16m - group:raymem_memory_floor:min16m offset 48m) / 3
              > 0.01 * group:raymem_memory_floor:min16m + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 42, 0.005)
              or 0.01 * group:raymem_memory_floor:min16m + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 42, 0.005)
            )
            < group:raymem_memory_floor:min16m - group:raymem_memory_floor:min16m offset 16m
            < group:raymem_memory_floor:min16m offset 16m - group:raymem_memory_floor:min16m offset 32m
            < group:raymem_memory_floor:min16m offset 32m - group:raymem_memory_floor:min16m offset 48m
            < max_over_time(raymem_group_memory_bytes[16m]) - max_over_time(raymem_group_memory_bytes[16m] offset 16m)
          )
          and max_over_time(raymem_group_memory_bytes[16m]) - group:raymem_memory_earlier_peak:bytes offset 48m
            > 1.5 * (group:raymem_memory_floor:min16m - group:raymem_memory_floor:min16m offset 48m) / 3
          and (group:raymem_memory_floor:min16m - group:raymem_memory_floor:min16m offset 48m) / 2880
            > ignoring (ray_session, role, group) group_left () 0.5 * max without (ray_session, role, group) (
              (group:raymem_memory_floor:min16m - group:raymem_memory_floor:min16m offset 48m) / 2880)
          and group:raymem_memory_floor:min16m offset 48m > 0
          and group:raymem_memory_floor:min16m offset 72m

      - record: process:raymem_growth_suspect:bytes_per_second
        labels: {"raymem_window": "16m"}
        expr: |-
          (min_over_time(process:raymem_memory_large:bytes[15m]) - min_over_time(process:raymem_memory_large:bytes[15m] offset 32m)) / 1920
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (group:raymem_memory_floor:min16m - group:raymem_memory_floor:min16m offset 32m) / 1920
            and ignoring (raymem_window) group:raymem_growth:bytes_per_second{raymem_window="16m"}
          )

      # Leaks, in windows of 30m.
      - record: group:raymem_memory_floor:min30m
        expr: |-
          min_over_time(raymem_group_memory_bytes[30m])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "30m"}
        expr: |-
          (group:raymem_memory_floor:min30m - group:raymem_memory_floor:min30m offset 90m) / 5400
          and (
            (
              0.35 * (group:raymem_memory_floor:min30m - group:raymem_memory_floor:min30m offset 90m) / 3
              > 0.01 * group:raymem_memory_floor:min30m + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 42, 0.005)
              or 0.01 * group:raymem_memory_floor:min30m + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 42, 0.005)
            )
            < group:raymem_memory_floor:min30m - group:raymem_memory_floor:min30m offset 30m
            < group:raymem_memory_floor:min30m offset 30m - group:raymem_memory_floor:min30m offset 1h
            < group:raymem_memory_floor:min30m offset 1h - group:raymem_memory_floor:min30m offset 90m
            < max_over_time(raymem_group_memory_bytes[30m]) - max_over_time(raymem_group_memory_bytes[30m] offset 30m)
          )
          and max_over_time(raymem_group_memory_bytes[30m]) - group:raymem_memory_earlier_peak:bytes offset 90m
            > 1.5 * (group:raymem_memory_floor:min30m - group:raymem_memory_floor:min30m offset 90m) / 3
          and (group:raymem_memory_floor:min30m - group:raymem_memory_floor:min30m offset 90m) / 5400
            > ignoring (ray_session, role, group) group_left () 0.5 * max without (ray_session, role, group) (
              (group:raymem_memory_floor:min30m - group:raymem_memory_floor:min30m offset 90m) / 5400)
          and group:raymem_memory_floor:min30m offset 90m > 0
          and group:raymem_memory_floor:min30m offset 135m

      - record: process:raymem_growth_suspect:bytes_per_second
        labels: {"raymem_window": "30m"}
        expr: |-
          (min_over_time(process:raymem_memory_large:bytes[29m]) - min_over_time(process:raymem_memory_large:bytes[29m] offset 1h)) / 3600
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (group:raymem_memory_floor:min30m - group:raymem_memory_floor:min30m offset 1h) / 3600
            and ignoring (raymem_window) group:raymem_growth:bytes_per_second{raymem_window="30m"}
          )

      # Leaks, in windows of 1h.
      - record: group:raymem_memory_floor:min1h
        expr: |-
          min_over_time(raymem_group_memory_bytes[1h])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "1h"}
        expr: |-
          (group:raymem_memory_floor:min1h - group:raymem_memory_floor:min1h offset 3h) / 10800
          and (
            (
              0.35 * (group:raymem_memory_floor:min1h - group:raymem_memory_floor:min1h offset 3h) / 3
              > 0.01 * group:raymem_memory_floor:min1h + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 42, 0.005)
              or 0.01 * group:raymem_memory_floor:min1h + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 42, 0.005)
            )
            < group:raymem_memory_floor:min1h - group:raymem_memory_floor:min1h offset 1h
            < group:raymem_memory_floor:min1h offset 1h - group:raymem_memory_floor:min1h offset 2h
            < group:raymem_memory_floor:min1h offset 2h - group:raymem_memory_floor:min1h offset 3h
            < max_over_time(raymem_group_memory_bytes[1h]) - max_over_time(raymem_group_memory_bytes[1h] offset 1h)
          )
          and max_over_time(raymem_group_memory_bytes[1h]) - group:raymem_memory_earlier_peak:bytes offset 3h
            > 1.5 * (group:raymem_memory_floor:min1h - group:raymem_memory_floor:min1h offset 3h) / 3
          and (group:raymem_memory_floor:min1h - group:raymem_memory_floor:min1h offset 3h) / 10800
            > ignoring (ray_session, role, group) group_left () 0.5 * max without (ray_session, role, group) (
              (group:raymem_memory_floor:min1h - group:raymem_memory_floor:min1h offset 3h) / 10800)
          and group:raymem_memory_floor:min1h offset 3h > 0
          and group:raymem_memory_floor:min1h offset 260m

      - record: process:raymem_growth_suspect:bytes_per_second
        labels: {"raymem_window": "1h"}
        expr: |-
          (min_over_time(process:raymem_memory_large:bytes[59m]) - min_over_time(process:raymem_memory_large:bytes[59m] offset 2h)) / 7200
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (group:raymem_memory_floor:min1h - group:raymem_memory_floor:min1h offset 2h) / 7200
            and ignoring (raymem_window) group:raymem_growth:bytes_per_second{raymem_window="1h"}
          )

      # Leaks, in windows of 2h.
      - record: group:raymem_memory_floor:min2h
        expr: |-
          min_over_time(raymem_group_memory_bytes[2h])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "2h"}
        expr: |-
          (group:raymem_memory_floor:min2h - group:raymem_memory_floor:min2h offset 6h) / 21600
          and (
            (
              0.35 * (group:raymem_memory_floor:min2h - group:raymem_memory_floor:min2h offset 6h) / 3
              > 0.01 * group:raymem_memory_floor:min2h + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 24, 0.005)
              or 0.01 * group:raymem_memory_floor:min2h + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 24, 0.005)
            )
            < group:raymem_memory_floor:min2h - group:raymem_memory_floor:min2h offset 2h
            < group:raymem_memory_floor:min2h offset 2h - group:raymem_memory_floor:min2h offset 4h
            < group:raymem_memory_floor:min2h offset 4h - group:raymem_memory_floor:min2h offset 6h
            < max_over_time(raymem_group_memory_bytes[2h]) - max_over_time(raymem_group_memory_bytes[2h] offset 2h)
          )
          and (group:raymem_memory_floor:min2h - group:raymem_memory_floor:min2h offset 6h) / 21600
            > ignoring (ray_session, role, group) group_left () 0.5 * max without (ray_session, role, group) (
              (group:raymem_memory_floor:min2h - group:raymem_memory_floor:min2h offset 6h) / 21600)
          and group:raymem_memory_floor:min2h offset 6h > 0
          and group:raymem_memory_floor:min2h offset 500m

      - record: process:raymem_growth_suspect:bytes_per_second
        labels: {"raymem_window": "2h"}
        expr: |-
          (min_over_time(process:raymem_memory_large:bytes[119m]) - min_over_time(process:raymem_memory_large:bytes[119m] offset 4h)) / 14400
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (group:raymem_memory_floor:min2h - group:raymem_memory_floor:min2h offset 4h) / 14400
            and ignoring (raymem_window) group:raymem_growth:bytes_per_second{raymem_window="2h"}
          )

      # Leaks, in windows of 4h.
      - record: group:raymem_memory_floor:min4h
        expr: |-
          min_over_time(raymem_group_memory_bytes[4h])

      - record: group:raymem_growth:bytes_per_second
        labels: {"raymem_window": "4h"}
        expr: |-
          (group:raymem_memory_floor:min4h - group:raymem_memory_floor:min4h offset 12h) / 43200
          and (
            (
              0.35 * (group:raymem_memory_floor:min4h - group:raymem_memory_floor:min4h offset 12h) / 3
              > 0.01 * group:raymem_memory_floor:min4h + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 12, 0.005)
              or 0.01 * group:raymem_memory_floor:min4h + ignoring (ray_session, role, group) group_left ()
                raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 12, 0.005)
            )
            < group:raymem_memory_floor:min4h - group:raymem_memory_floor:min4h offset 4h
            < group:raymem_memory_floor:min4h offset 4h - group:raymem_memory_floor:min4h offset 8h
            < group:raymem_memory_floor:min4h offset 8h - group:raymem_memory_floor:min4h offset 12h
            < max_over_time(raymem_group_memory_bytes[4h]) - max_over_time(raymem_group_memory_bytes[4h] offset 4h)
          )
          and (group:raymem_memory_floor:min4h - group:raymem_memory_floor:min4h offset 12h) / 43200
            > ignoring (ray_session, role, group) group_left () 0.5 * max without (ray_session, role, group) (
              (group:raymem_memory_floor:min4h - group:raymem_memory_floor:min4h offset 12h) / 43200)
          and group:raymem_memory_floor:min4h offset 12h > 0
          and group:raymem_memory_floor:min4h offset 980m

      - record: process:raymem_growth_suspect:bytes_per_second
        labels: {"raymem_window": "4h"}
        expr: |-
          (min_over_time(process:raymem_memory_large:bytes[239m]) - min_over_time(process:raymem_memory_large:bytes[239m] offset 8h)) / 28800
          > ignoring (node_id, pid, actor_id) group_left () (
            0.3 * (group:raymem_memory_floor:min4h - group:raymem_memory_floor:min4h offset 8h) / 28800
            and ignoring (raymem_window) group:raymem_growth:bytes_per_second{raymem_window="4h"}
          )

      # The suspects, less those that grow far slower than another of their group.
      - record: process:raymem_growth:bytes_per_second
        expr: |-
          process:raymem_growth_suspect:bytes_per_second
          > ignoring (node_id, pid, actor_id) group_left () 0.5
            * max without (node_id, pid, actor_id) (process:raymem_growth_suspect:bytes_per_second)

      # The size when the alert began. It stays until the memory is freed, its holder is gone, or
      # the growth has stopped, so that one leak is one notification.
      - record: process:raymem_leak_start:bytes
        expr: |-
          (
            process:raymem_leak_start:bytes <= max_over_time(process:raymem_memory_large:bytes[30m]) / 0.9
            and max_over_time(process:raymem_memory_large:bytes[15m]) > 0
            and ignoring (raymem_window) (
              last_over_time(process:raymem_growth:bytes_per_second[6h])
              or last_over_time(process:raymem_runaway:bytes_per_second[30m])
            )
          )
          or (
            min_over_time(process:raymem_memory_large:bytes[5m]) and process:raymem_memory_large:bytes
            and ignoring (raymem_window) (
              process:raymem_growth:bytes_per_second
              or process:raymem_runaway:bytes_per_second
                and ignoring (ray_session, role, group, node_id, pid, actor_id, raymem_window) scope:raymem_job_age:seconds > 1920
            )
          )

      - record: process:raymem_leak:bytes_per_second
        expr: |-
          (
            max without (raymem_window) (process:raymem_growth:bytes_per_second or process:raymem_runaway:bytes_per_second)
            or process:raymem_leak:bytes_per_second
          )
          and process:raymem_leak_start:bytes

      # The value is the seconds left.
      - alert: RayProcessMemoryLeak
        expr: |-
          scope:raymem_memory_room:bytes / sum without (ray_session, role, group, node_id, pid, actor_id) (process:raymem_leak:bytes_per_second)
          + ignoring (ray_session, role, group, node_id, pid, actor_id) group_right () 0 * process:raymem_leak:bytes_per_second
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "One process's memory grows steadily and will get workers killed."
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
            {{ template "process" $labels }}
            on {{ with printf `last_over_time(raymem_scope_info{%s}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} holds
            {{ with printf `last_over_time(raymem_process_memory_bytes{%s}[15m])` $process | query }}{{ template "size" (. | first | value) }}{{ end }}
            and grows
            {{ with printf `3600 * process:raymem_leak:bytes_per_second{%s}` $process | query }}{{ template "size" (. | first | value) }}{{ end }}
            an hour. Ray will start killing in {{ template "time" $value }}.
            {{- with printf `max_over_time(raymem_process_memory_bytes{%s}[2h]) <= 1.002 * max_over_time(raymem_process_memory_bytes{%s}[2h] offset 2h)` $process $process | query }} That is if the growth resumes: it has set no new high for 2 h.{{ end }}
            {{- with printf `raymem_process_children_memory_bytes{%s} > 0.1 * raymem_process_memory_bytes{%s}` $process $process | query }} Its child processes hold {{ template "size" (. | first | value) }} of that.{{ end }}
            {{- with printf `raymem_process_info{%s}` $process | query }}{{ with . | first | label "actor_name" }} Its name is {{ . }}.{{ end }}{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayProcessMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      # The size when the alert began. It stays until the memory is freed, its holder is gone, or
      # the growth has stopped, so that one leak is one notification.
      - record: group:raymem_leak_start:bytes
        expr: |-
          (
            group:raymem_leak_start:bytes <= max_over_time(raymem_group_memory_bytes[30m]) / 0.9
            and max_over_time(raymem_group_memory_bytes[15m]) > 0
            and ignoring (raymem_window) (
              last_over_time(group:raymem_growth:bytes_per_second[6h])
              or last_over_time(group:raymem_runaway:bytes_per_second[30m])
            )
          )
          or (
            min_over_time(raymem_group_memory_bytes[5m]) and raymem_group_memory_bytes
            and ignoring (raymem_window) (
              group:raymem_growth:bytes_per_second
              or group:raymem_runaway:bytes_per_second
                and ignoring (ray_session, role, group, node_id, pid, actor_id, raymem_window) scope:raymem_job_age:seconds > 1920
            )
            and ignoring (raymem_window) (
              last_over_time(group:raymem_growth:bytes_per_second[5m] offset 1m)
              or last_over_time(group:raymem_runaway:bytes_per_second[5m] offset 1m)
            )
            unless ignoring (node_id, pid, actor_id) process:raymem_leak:bytes_per_second
            unless (
              sum without (node_id) (raymem_object_store_capacity_bytes)
              - ignoring (role, group) group_right () raymem_group_memory_bytes{role="object_store"}
              < ignoring (ray_session, role, group) group_left () scope:raymem_memory_room:bytes
            )
            unless ignoring (ray_session, role) (
              label_replace(label_replace(scope:raymem_memory_room:bytes{scope!="host"},
                "group", "$1", "scope", "(.+)"), "scope", "host", "", "")
              < ignoring (group) group_left () scope:raymem_memory_room:bytes{scope="host"}
            )
          )

      - record: group:raymem_leak:bytes_per_second
        expr: |-
          (
            max without (raymem_window) (group:raymem_growth:bytes_per_second or group:raymem_runaway:bytes_per_second)
            or group:raymem_leak:bytes_per_second
          )
          and group:raymem_leak_start:bytes

      # The value is the seconds left.
      - alert: RayGroupMemoryLeak
        expr: |-
          scope:raymem_memory_room:bytes / sum without (ray_session, role, group) (group:raymem_leak:bytes_per_second)
          + ignoring (ray_session, role, group) group_right () 0 * group:raymem_leak:bytes_per_second
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A whole group's memory grows steadily and will get workers killed."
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
            {{ if eq $labels.role "unattributed" }}Something outside every visible process
            (the kernel, tmpfs or another tenant){{ else }}{{ $labels.group }}{{ end }}
            on {{ with printf `last_over_time(raymem_scope_info{%s}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} holds
            {{ with printf `last_over_time(raymem_group_memory_bytes{%s}[15m])` $group | query }}{{ template "size" (. | first | value) }}{{ end }}
            and grows
            {{ with printf `3600 * group:raymem_leak:bytes_per_second{%s}` $group | query }}{{ template "size" (. | first | value) }}{{ end }}
            an hour. Ray will start killing in {{ template "time" $value }}.
            {{- with printf `max_over_time(raymem_group_memory_bytes{%s}[2h]) <= 1.002 * max_over_time(raymem_group_memory_bytes{%s}[2h] offset 2h)` $group $group | query }} That is if the growth resumes: it has set no new high for 2 h.{{ end }}
            {{- with printf `raymem_group_processes{%s} > 1` $group | query }} No single one of its {{ . | first | value | printf "%.0f" }} processes stands out.{{ end }}
            {{- with printf `min_over_time(raymem_group_processes{%s}[1h]) - min_over_time(raymem_group_processes{%s}[1h] offset 1h) > 0` $group $group | query }} It has {{ . | first | value | printf "%.0f" }} more of them than 1 h ago: are they ever released?{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGroupMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      # The earlier peak. The rule reads its own last value, which only rises until it expires.
      - record: scope:raymem_memory_earlier_peak:bytes
        expr: |-
          (
            max_over_time(raymem_memory_peak_bytes[9h]) <= scope:raymem_memory_earlier_peak:bytes
            or max_over_time(raymem_memory_peak_bytes[1m]) > scope:raymem_memory_earlier_peak:bytes
            or scope:raymem_memory_earlier_peak:bytes and last_over_time(raymem_memory_peak_bytes[5m])
          ) unless scope:raymem_forget_peaks:bool
          or max_over_time(raymem_memory_peak_bytes[1m])

      # Growing peaks, in windows of 16m.
      - record: scope:raymem_memory_ceiling:max16m
        expr: |-
          max_over_time(raymem_memory_peak_bytes[16m])

      - record: scope:raymem_growth:bytes_per_second
        labels: {"raymem_window": "16m"}
        expr: |-
          (scope:raymem_memory_ceiling:max16m - scope:raymem_memory_ceiling:max16m offset 48m) / 2880
          and (
            (
              0.65 * (scope:raymem_memory_ceiling:max16m - scope:raymem_memory_ceiling:max16m offset 48m) / 3
              > 0.01 * scope:raymem_memory_ceiling:max16m
                + raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 6, 0.01)
              or 0.01 * scope:raymem_memory_ceiling:max16m
                + raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 6, 0.01)
            )
            < scope:raymem_memory_ceiling:max16m - scope:raymem_memory_ceiling:max16m offset 16m
            < scope:raymem_memory_ceiling:max16m offset 16m - scope:raymem_memory_ceiling:max16m offset 32m
            < scope:raymem_memory_ceiling:max16m offset 32m - scope:raymem_memory_ceiling:max16m offset 48m
          )
          and scope:raymem_memory_ceiling:max16m - scope:raymem_memory_earlier_peak:bytes offset 48m
            > 1.5 * (scope:raymem_memory_ceiling:max16m - scope:raymem_memory_ceiling:max16m offset 48m) / 3
          and scope:raymem_memory_ceiling:max16m offset 72m

      # Growing peaks, in windows of 1h.
      - record: scope:raymem_memory_ceiling:max1h
        expr: |-
          max_over_time(raymem_memory_peak_bytes[1h])

      - record: scope:raymem_growth:bytes_per_second
        labels: {"raymem_window": "1h"}
        expr: |-
          (scope:raymem_memory_ceiling:max1h - scope:raymem_memory_ceiling:max1h offset 3h) / 10800
          and (
            (
              0.65 * (scope:raymem_memory_ceiling:max1h - scope:raymem_memory_ceiling:max1h offset 3h) / 3
              > 0.01 * scope:raymem_memory_ceiling:max1h
                + raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 6, 0.01)
              or 0.01 * scope:raymem_memory_ceiling:max1h
                + raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 6, 0.01)
            )
            < scope:raymem_memory_ceiling:max1h - scope:raymem_memory_ceiling:max1h offset 1h
            < scope:raymem_memory_ceiling:max1h offset 1h - scope:raymem_memory_ceiling:max1h offset 2h
            < scope:raymem_memory_ceiling:max1h offset 2h - scope:raymem_memory_ceiling:max1h offset 3h
          )
          and scope:raymem_memory_ceiling:max1h - scope:raymem_memory_earlier_peak:bytes offset 3h
            > 1.5 * (scope:raymem_memory_ceiling:max1h - scope:raymem_memory_ceiling:max1h offset 3h) / 3
          and scope:raymem_memory_ceiling:max1h offset 260m

      # Growing peaks, in windows of 4h.
      - record: scope:raymem_memory_ceiling:max4h
        expr: |-
          max_over_time(raymem_memory_peak_bytes[4h])

      - record: scope:raymem_growth:bytes_per_second
        labels: {"raymem_window": "4h"}
        expr: |-
          (scope:raymem_memory_ceiling:max4h - scope:raymem_memory_ceiling:max4h offset 12h) / 43200
          and (
            (
              0.35 * (scope:raymem_memory_ceiling:max4h - scope:raymem_memory_ceiling:max4h offset 12h) / 3
              > 0.01 * scope:raymem_memory_ceiling:max4h
                + raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 4, 0.01)
              or 0.01 * scope:raymem_memory_ceiling:max4h
                + raymem_memory_limit_bytes * clamp_min(scope:raymem_memory_room:bytes / raymem_memory_limit_bytes / 4, 0.01)
            )
            < scope:raymem_memory_ceiling:max4h - scope:raymem_memory_ceiling:max4h offset 4h
            < scope:raymem_memory_ceiling:max4h offset 4h - scope:raymem_memory_ceiling:max4h offset 8h
            < scope:raymem_memory_ceiling:max4h offset 8h - scope:raymem_memory_ceiling:max4h offset 12h
          )
          and scope:raymem_memory_ceiling:max4h offset 980m

      # One process runs away while the job may still be loading.
      - record: scope:raymem_runaway:bytes_per_second
        labels: {"raymem_window": "early"}
        expr: |-
          max without (ray_session, role, group, node_id, pid, actor_id, raymem_window) (
            process:raymem_runaway:bytes_per_second
            > ignoring (node_id, pid, actor_id) group_left ()
              0.75 * group:raymem_runaway:bytes_per_second
          )
          > scope:raymem_memory_room_now:bytes / 300
          and scope:raymem_job_age:seconds <= 1920

      # A surge: a climb that is too fast for three windows and too large for a normal step.
      - record: scope:raymem_runaway:bytes_per_second
        labels: {"raymem_window": "surge"}
        expr: |-
          (raymem_memory_used_bytes - raymem_memory_used_bytes offset 30s) / 30
          and 0.1 * scope:raymem_memory_room_now:bytes
            < raymem_memory_used_bytes - raymem_memory_used_bytes offset 15s
            < raymem_memory_used_bytes offset 15s - raymem_memory_used_bytes offset 30s
          and 2 * raymem_memory_used_bytes - min_over_time(raymem_memory_used_bytes[5m]) - raymem_memory_used_bytes offset 30s
            > 0.35 * raymem_memory_kill_threshold_bytes + 0.5 * scope:raymem_memory_room_now:bytes
          and raymem_memory_used_bytes - scope:raymem_memory_earlier_peak:bytes offset 5m
            > 0.1 * raymem_memory_kill_threshold_bytes
          and scope:raymem_job_age:seconds > 600

      # The size when the alert began. It stays until the memory is freed, its holder is gone, or
      # the growth has stopped, so that one leak is one notification.
      - record: scope:raymem_running_out_start:bytes
        expr: |-
          (
            scope:raymem_running_out_start:bytes <= max_over_time(raymem_memory_peak_bytes[30m]) / 0.9
            and max_over_time(raymem_memory_peak_bytes[15m]) > 0
            and ignoring (raymem_window) (
              last_over_time(scope:raymem_growth:bytes_per_second[6h])
              or last_over_time(scope:raymem_runaway:bytes_per_second[30m])
            )
          )
          or (
            min_over_time(raymem_memory_peak_bytes[5m]) and raymem_memory_peak_bytes
            and ignoring (raymem_window) (scope:raymem_growth:bytes_per_second or scope:raymem_runaway:bytes_per_second)
            unless ignoring (ray_session, role, group, node_id, pid, actor_id) process:raymem_leak:bytes_per_second
            unless ignoring (ray_session, role, group, node_id, pid, actor_id) group:raymem_leak:bytes_per_second
          )

      - record: scope:raymem_running_out:bytes_per_second
        expr: |-
          (
            max without (raymem_window) (scope:raymem_growth:bytes_per_second or scope:raymem_runaway:bytes_per_second)
            or scope:raymem_running_out:bytes_per_second
          )
          and scope:raymem_running_out_start:bytes

      - alert: RayMemoryRunningOut
        expr: |-
          scope:raymem_memory_room:bytes / scope:raymem_running_out:bytes_per_second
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
            Memory on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            {{- with printf `60 * scope:raymem_running_out:bytes_per_second{%s} and on () last_over_time(scope:raymem_runaway:bytes_per_second{%s}[30m])` $scope $scope | query }} climbs {{ template "size" (. | first | value) }} a minute.{{ end }}
            {{- with printf `3600 * scope:raymem_running_out:bytes_per_second{%s} unless on () last_over_time(scope:raymem_runaway:bytes_per_second{%s}[30m])` $scope $scope | query }} peaks {{ template "size" (. | first | value) }} higher each hour.{{ end }}
            Ray will start killing in {{ template "time" $value }}.
            {{- with printf `topk(1, raymem_process_memory_bytes{%s} - min_over_time(raymem_process_memory_bytes{%s}[5m]) > 0) and on () last_over_time(scope:raymem_runaway:bytes_per_second{%s}[30m])` $scope $scope $scope | query }} {{ template "process" (. | first).Labels }} grew most, by {{ template "size" (. | first | value) }} in 5 min.{{ end }}
            {{- with printf `topk(1, max_over_time(process:raymem_memory_large:bytes{%s}[1h]) - max_over_time(process:raymem_memory_large:bytes{%s}[1h] offset 1h) > 0) unless on () last_over_time(scope:raymem_runaway:bytes_per_second{%s}[30m])` $scope $scope $scope | query }} The peak of {{ template "process" (. | first).Labels }} grew most, by {{ template "size" (. | first | value) }} in 1 h.{{ end }}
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
            Memory on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} reached {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}%
            {{- with printf `last_over_time(raymem_memory_limit_bytes{%s}[5m])` $scope | query }} of {{ template "size" (. | first | value) }}{{ end }}.
            {{- with printf `100 * last_over_time(raymem_memory_kill_threshold_bytes{%s}[5m]) / last_over_time(raymem_memory_limit_bytes{%s}[5m])` $scope $scope | query }} Killing starts at {{ . | first | value | printf "%.3g" }}%.{{ end }}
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
            Memory on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} reached {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}%
            {{- with printf `last_over_time(raymem_memory_limit_bytes{%s}[5m])` $scope | query }} of {{ template "size" (. | first | value) }}{{ end }}.
            {{- with printf `100 * last_over_time(raymem_memory_kill_threshold_bytes{%s}[5m]) / last_over_time(raymem_memory_limit_bytes{%s}[5m])` $scope $scope | query }} Killing starts at {{ . | first | value | printf "%.3g" }}%.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_process_memory_bytes{%s}[5m]))` $scope | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_group_memory_bytes{%s}[5m])) > 1.2 * scalar(max(max_over_time(raymem_process_memory_bytes{%s}[5m])) or vector(0))` $scope $scope | query }} The largest group is {{ . | first | label "group" }} with {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayMemoryHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-gpu
    rules:
      - record: gpu:raymem_gpu_memory_room:bytes
        expr: |-
          clamp_min(last_over_time(raymem_gpu_memory_capacity_bytes[15m])
            - max_over_time(raymem_gpu_memory_used_bytes[30m]), 0)

      # The earlier peak. The rule reads its own last value, which only rises until it expires.
      - record: process:raymem_gpu_memory_earlier_peak:bytes
        expr: |-
          (
            max_over_time(raymem_process_gpu_memory_bytes[9h]) <= process:raymem_gpu_memory_earlier_peak:bytes
            or max_over_time(raymem_process_gpu_memory_bytes[1m]) > process:raymem_gpu_memory_earlier_peak:bytes
            or process:raymem_gpu_memory_earlier_peak:bytes and last_over_time(raymem_process_gpu_memory_bytes[5m])
          )
          or max_over_time(raymem_process_gpu_memory_bytes[1m])

      - record: process:raymem_gpu_memory_floor:min10m
        expr: |-
          min_over_time(raymem_process_gpu_memory_bytes[10m])
          and last_over_time(raymem_process_gpu_memory_bytes[5m])

      - record: process:raymem_gpu_growth:bytes_per_second
        labels: {"raymem_window": "10m"}
        expr: |-
          (process:raymem_gpu_memory_floor:min10m - process:raymem_gpu_memory_floor:min10m offset 30m) / 1800
          and (
            (
              0.65 * (process:raymem_gpu_memory_floor:min10m - process:raymem_gpu_memory_floor:min10m offset 30m) / 3
              > 0 * process:raymem_gpu_memory_floor:min10m + ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left ()
                raymem_gpu_memory_capacity_bytes * clamp_min(gpu:raymem_gpu_memory_room:bytes / raymem_gpu_memory_capacity_bytes / 36, 0.005)
              or 0 * process:raymem_gpu_memory_floor:min10m + ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left ()
                raymem_gpu_memory_capacity_bytes * clamp_min(gpu:raymem_gpu_memory_room:bytes / raymem_gpu_memory_capacity_bytes / 36, 0.005)
            )
            < process:raymem_gpu_memory_floor:min10m - process:raymem_gpu_memory_floor:min10m offset 10m
            < process:raymem_gpu_memory_floor:min10m offset 10m - process:raymem_gpu_memory_floor:min10m offset 20m
            < process:raymem_gpu_memory_floor:min10m offset 20m - process:raymem_gpu_memory_floor:min10m offset 30m
            < max_over_time(raymem_process_gpu_memory_bytes[10m]) - max_over_time(raymem_process_gpu_memory_bytes[10m] offset 10m)
          )
          and max_over_time(raymem_process_gpu_memory_bytes[10m]) - process:raymem_gpu_memory_earlier_peak:bytes offset 30m
            > 1.5 * (process:raymem_gpu_memory_floor:min10m - process:raymem_gpu_memory_floor:min10m offset 30m) / 3
          and process:raymem_gpu_memory_floor:min10m offset 45m

      - record: process:raymem_gpu_memory_floor:min40m
        expr: |-
          min_over_time(raymem_process_gpu_memory_bytes[40m])
          and last_over_time(raymem_process_gpu_memory_bytes[5m])

      - record: process:raymem_gpu_growth:bytes_per_second
        labels: {"raymem_window": "40m"}
        expr: |-
          (process:raymem_gpu_memory_floor:min40m - process:raymem_gpu_memory_floor:min40m offset 2h) / 7200
          and (
            (
              0.5 * (process:raymem_gpu_memory_floor:min40m - process:raymem_gpu_memory_floor:min40m offset 2h) / 3
              > 0 * process:raymem_gpu_memory_floor:min40m + ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left ()
                raymem_gpu_memory_capacity_bytes * clamp_min(gpu:raymem_gpu_memory_room:bytes / raymem_gpu_memory_capacity_bytes / 36, 0.005)
              or 0 * process:raymem_gpu_memory_floor:min40m + ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left ()
                raymem_gpu_memory_capacity_bytes * clamp_min(gpu:raymem_gpu_memory_room:bytes / raymem_gpu_memory_capacity_bytes / 36, 0.005)
            )
            < process:raymem_gpu_memory_floor:min40m - process:raymem_gpu_memory_floor:min40m offset 40m
            < process:raymem_gpu_memory_floor:min40m offset 40m - process:raymem_gpu_memory_floor:min40m offset 80m
            < process:raymem_gpu_memory_floor:min40m offset 80m - process:raymem_gpu_memory_floor:min40m offset 2h
            < max_over_time(raymem_process_gpu_memory_bytes[40m]) - max_over_time(raymem_process_gpu_memory_bytes[40m] offset 40m)
          )
          and process:raymem_gpu_memory_floor:min40m offset 3h

      - record: process:raymem_gpu_memory_floor:min2h
        expr: |-
          min_over_time(raymem_process_gpu_memory_bytes[2h])
          and last_over_time(raymem_process_gpu_memory_bytes[5m])

      - record: process:raymem_gpu_growth:bytes_per_second
        labels: {"raymem_window": "2h"}
        expr: |-
          (process:raymem_gpu_memory_floor:min2h - process:raymem_gpu_memory_floor:min2h offset 6h) / 21600
          and (
            (
              0.5 * (process:raymem_gpu_memory_floor:min2h - process:raymem_gpu_memory_floor:min2h offset 6h) / 3
              > 0 * process:raymem_gpu_memory_floor:min2h + ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left ()
                raymem_gpu_memory_capacity_bytes * clamp_min(gpu:raymem_gpu_memory_room:bytes / raymem_gpu_memory_capacity_bytes / 12, 0.005)
              or 0 * process:raymem_gpu_memory_floor:min2h + ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_left ()
                raymem_gpu_memory_capacity_bytes * clamp_min(gpu:raymem_gpu_memory_room:bytes / raymem_gpu_memory_capacity_bytes / 12, 0.005)
            )
            < process:raymem_gpu_memory_floor:min2h - process:raymem_gpu_memory_floor:min2h offset 2h
            < process:raymem_gpu_memory_floor:min2h offset 2h - process:raymem_gpu_memory_floor:min2h offset 4h
            < process:raymem_gpu_memory_floor:min2h offset 4h - process:raymem_gpu_memory_floor:min2h offset 6h
            < max_over_time(raymem_process_gpu_memory_bytes[2h]) - max_over_time(raymem_process_gpu_memory_bytes[2h] offset 2h)
          )
          and process:raymem_gpu_memory_floor:min2h offset 500m

      # The size when the alert began. It stays until the memory is freed, its holder is gone, or
      # the growth has stopped, so that one leak is one notification.
      - record: process:raymem_gpu_leak_start:bytes
        expr: |-
          (
            process:raymem_gpu_leak_start:bytes <= max_over_time(raymem_process_gpu_memory_bytes[30m]) / 0.9
            and max_over_time(raymem_process_gpu_memory_bytes[15m]) > 0
            and ignoring (raymem_window) (
              last_over_time(process:raymem_gpu_growth:bytes_per_second[3h])
            )
          )
          or (
            min_over_time(raymem_process_gpu_memory_bytes[5m]) and raymem_process_gpu_memory_bytes
            and ignoring (raymem_window) process:raymem_gpu_growth:bytes_per_second
          )

      - record: process:raymem_gpu_leak:bytes_per_second
        expr: |-
          (
            max without (raymem_window) (process:raymem_gpu_growth:bytes_per_second)
            or process:raymem_gpu_leak:bytes_per_second
          )
          and process:raymem_gpu_leak_start:bytes

      # The value is the seconds left.
      - alert: RayGpuMemoryLeak
        expr: |-
          gpu:raymem_gpu_memory_room:bytes
          / ignoring (scope, ray_session, role, group, node_id, pid, actor_id) group_right () process:raymem_gpu_leak:bytes_per_second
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
            {{- $process_on_gpu := printf "job=%q,instance=%q,scope=%q,ray_session=%q,role=%q,group=%q,pid=%q,actor_id=%q,uuid=%q" $labels.job $labels.instance $labels.scope $labels.ray_session $labels.role $labels.group $labels.pid $labels.actor_id $labels.uuid -}}
            {{ template "process" $labels }} on {{ with printf `last_over_time(raymem_scope_info{%s}[15m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} holds
            {{ with printf `last_over_time(raymem_process_gpu_memory_bytes{%s}[15m])` $process_on_gpu | query }}{{ template "size" (. | first | value) }}{{ end }}
            of GPU {{ $labels.gpu }} and grows
            {{ with printf `3600 * process:raymem_gpu_leak:bytes_per_second{%s}` $process_on_gpu | query }}{{ template "size" (. | first | value) }}{{ end }}
            an hour. The GPU will be full in {{ template "time" $value }}.
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryLeak.md"
          dashboard_url: "http://localhost:3000/d/raymem-actor?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}{{ with $labels.pid }}&var-pid={{ urlquery . }}{{ end }}"

      - alert: RayGpuMemoryHigh
        expr: |-
          (
            min_over_time(raymem_gpu_memory_used_bytes[5m])
            and raymem_gpu_memory_used_bytes
            and last_over_time(raymem_gpu_memory_used_bytes[5m] offset 5m)
          ) / (raymem_gpu_memory_capacity_bytes > 0) >= 0.97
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
            GPU {{ $labels.gpu }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            has been {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}% full for 5 min.
            {{- with printf `topk(1, raymem_process_gpu_memory_bytes{%s})` $gpu | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `sum(raymem_gpu_memory_used_bytes{%s}) - (sum(raymem_process_gpu_memory_bytes{%s}) or vector(0)) > sum(raymem_gpu_memory_used_bytes{%s}) / 4` $gpu $gpu $gpu | query }} Processes out of the exporter's sight hold {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayGpuMemoryHigh.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

  - name: ray-memory-storage
    rules:
      - record: device:raymem_disk_used:bytes
        expr: |-
          last_over_time(raymem_disk_capacity_bytes[5m]) - last_over_time(raymem_disk_available_bytes[5m])

      - record: device:raymem_disk_used:ratio
        expr: |-
          device:raymem_disk_used:bytes / (last_over_time(raymem_disk_capacity_bytes[5m]) > 0)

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
            {{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}
            {{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB
            {{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB
            {{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB
            {{- end }}{{ end -}}
            {{- define "time" }}{{ if lt . 60.0 }}under a minute
            {{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value | printf "%.0f" }} min
            {{- else }}about {{ printf "%f / 3600" . | query | first | value | printf "%.0f" }} h
            {{- end }}{{ end -}}
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            {{- $disk := printf "job=%q,instance=%q,device=%q" $labels.job $labels.instance $labels.device -}}
            Disk {{ $labels.device }}
            {{- with printf `topk(1, raymem_disk_info{%s})` $disk | query }} ({{ . | first | label "path" }}){{ end }}
            on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            is {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}% full
            {{- with printf `last_over_time(raymem_disk_available_bytes{%s}[5m])` $disk | query }} with {{ template "size" (. | first | value) }} free{{ end }}.
            {{- with printf `abs(-deriv(raymem_disk_available_bytes{%s}[15m])) <= 0.0001 * raymem_disk_capacity_bytes{%s} / 900` $disk $disk | query }} It is not moving.{{ end }}
            {{- with printf `3600 * (-deriv(raymem_disk_available_bytes{%s}[15m]) > 0.0001 * raymem_disk_capacity_bytes{%s} / 900)` $disk $disk | query }} It fills by {{ template "size" (. | first | value) }} an hour{{ end }}
            {{- with printf `raymem_disk_available_bytes{%s} / (-deriv(raymem_disk_available_bytes{%s}[15m]) > 0.0001 * raymem_disk_capacity_bytes{%s} / 900)` $disk $disk $disk | query }} and will be full in {{ template "time" (. | first | value) }}.{{ end }}
            {{- with printf `-deriv(raymem_disk_available_bytes{%s}[15m]) < -0.0001 * raymem_disk_capacity_bytes{%s} / 900` $disk $disk | query }} Space is being freed.{{ end }}
            {{- with printf `100 * raymem_disk_threshold_ratio{%s}` $disk | query }} Above {{ . | first | value | printf "%.3g" }}%, tasks fail if Ray must spill.{{ end }}
            {{- with printf `sum(raymem_spill_bytes{%s})` $disk | query }} Ray's spill files hold {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayDiskCritical.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - record: device:raymem_disk_room:bytes
        expr: |-
          clamp_min(last_over_time(raymem_disk_threshold_ratio[5m]) * last_over_time(raymem_disk_capacity_bytes[5m])
            - max_over_time(device:raymem_disk_used:bytes[30m]), 0)

      # The earlier peak. The rule reads its own last value, which only rises until it expires.
      - record: device:raymem_disk_earlier_peak:bytes
        expr: |-
          (
            max_over_time(device:raymem_disk_used:bytes[9h]) <= device:raymem_disk_earlier_peak:bytes
            or max_over_time(device:raymem_disk_used:bytes[1m]) > device:raymem_disk_earlier_peak:bytes
            or device:raymem_disk_earlier_peak:bytes and last_over_time(device:raymem_disk_used:bytes[5m])
          )
          or max_over_time(device:raymem_disk_used:bytes[1m])

      - record: device:raymem_disk_floor:min5m
        expr: |-
          min_over_time(device:raymem_disk_used:bytes[5m])

      - record: device:raymem_disk_growth:bytes_per_second
        labels: {"raymem_window": "5m"}
        expr: |-
          (device:raymem_disk_floor:min5m - device:raymem_disk_floor:min5m offset 15m) / 900
          and (
            (
              0.5 * (device:raymem_disk_floor:min5m - device:raymem_disk_floor:min5m offset 15m) / 3
              > raymem_disk_capacity_bytes * clamp_min(device:raymem_disk_room:bytes / raymem_disk_capacity_bytes / 18, 0.001)
              or raymem_disk_capacity_bytes * clamp_min(device:raymem_disk_room:bytes / raymem_disk_capacity_bytes / 18, 0.001)
            )
            < device:raymem_disk_floor:min5m - device:raymem_disk_floor:min5m offset 5m
            < device:raymem_disk_floor:min5m offset 5m - device:raymem_disk_floor:min5m offset 10m
            < device:raymem_disk_floor:min5m offset 10m - device:raymem_disk_floor:min5m offset 15m
            < max_over_time(device:raymem_disk_used:bytes[5m]) - max_over_time(device:raymem_disk_used:bytes[5m] offset 5m)
          )
          and max_over_time(device:raymem_disk_used:bytes[5m]) - device:raymem_disk_earlier_peak:bytes offset 15m
            > 1.5 * (device:raymem_disk_floor:min5m - device:raymem_disk_floor:min5m offset 15m) / 3

      - record: device:raymem_disk_floor:min20m
        expr: |-
          min_over_time(device:raymem_disk_used:bytes[20m])

      - record: device:raymem_disk_growth:bytes_per_second
        labels: {"raymem_window": "20m"}
        expr: |-
          (device:raymem_disk_floor:min20m - device:raymem_disk_floor:min20m offset 1h) / 3600
          and (
            (
              0.5 * (device:raymem_disk_floor:min20m - device:raymem_disk_floor:min20m offset 1h) / 3
              > raymem_disk_capacity_bytes * clamp_min(device:raymem_disk_room:bytes / raymem_disk_capacity_bytes / 24, 0.001)
              or raymem_disk_capacity_bytes * clamp_min(device:raymem_disk_room:bytes / raymem_disk_capacity_bytes / 24, 0.001)
            )
            < device:raymem_disk_floor:min20m - device:raymem_disk_floor:min20m offset 20m
            < device:raymem_disk_floor:min20m offset 20m - device:raymem_disk_floor:min20m offset 40m
            < device:raymem_disk_floor:min20m offset 40m - device:raymem_disk_floor:min20m offset 1h
            < max_over_time(device:raymem_disk_used:bytes[20m]) - max_over_time(device:raymem_disk_used:bytes[20m] offset 20m)
          )
          and max_over_time(device:raymem_disk_used:bytes[20m]) - device:raymem_disk_earlier_peak:bytes offset 1h
            > 1.5 * (device:raymem_disk_floor:min20m - device:raymem_disk_floor:min20m offset 1h) / 3

      - record: device:raymem_disk_floor:min2h
        expr: |-
          min_over_time(device:raymem_disk_used:bytes[2h])

      - record: device:raymem_disk_growth:bytes_per_second
        labels: {"raymem_window": "2h"}
        expr: |-
          (device:raymem_disk_floor:min2h - device:raymem_disk_floor:min2h offset 6h) / 21600
          and (
            (
              0.5 * (device:raymem_disk_floor:min2h - device:raymem_disk_floor:min2h offset 6h) / 3
              > raymem_disk_capacity_bytes * clamp_min(device:raymem_disk_room:bytes / raymem_disk_capacity_bytes / 12, 0.001)
              or raymem_disk_capacity_bytes * clamp_min(device:raymem_disk_room:bytes / raymem_disk_capacity_bytes / 12, 0.001)
            )
            < device:raymem_disk_floor:min2h - device:raymem_disk_floor:min2h offset 2h
            < device:raymem_disk_floor:min2h offset 2h - device:raymem_disk_floor:min2h offset 4h
            < device:raymem_disk_floor:min2h offset 4h - device:raymem_disk_floor:min2h offset 6h
            < max_over_time(device:raymem_disk_used:bytes[2h]) - max_over_time(device:raymem_disk_used:bytes[2h] offset 2h)
          )
          and max_over_time(device:raymem_disk_used:bytes[2h]) - device:raymem_disk_earlier_peak:bytes offset 6h
            > 1.5 * (device:raymem_disk_floor:min2h - device:raymem_disk_floor:min2h offset 6h) / 3

      # The size when the alert began. It stays until the memory is freed, its holder is gone, or
      # the growth has stopped, so that one leak is one notification.
      - record: device:raymem_disk_filling_start:bytes
        expr: |-
          (
            device:raymem_disk_filling_start:bytes <= max_over_time(device:raymem_disk_used:bytes[30m]) / 0.9
            and max_over_time(device:raymem_disk_used:bytes[15m]) > 0
            and ignoring (raymem_window) (
              last_over_time(device:raymem_disk_growth:bytes_per_second[3h])
            )
          )
          or (
            min_over_time(device:raymem_disk_used:bytes[5m]) and device:raymem_disk_used:bytes
            and ignoring (raymem_window) device:raymem_disk_growth:bytes_per_second
            and device:raymem_disk_room:bytes > 0
          )

      - record: device:raymem_disk_filling:bytes_per_second
        expr: |-
          (
            max without (raymem_window) (device:raymem_disk_growth:bytes_per_second)
            or device:raymem_disk_filling:bytes_per_second
          )
          and device:raymem_disk_filling_start:bytes

      # The value is the seconds left.
      - alert: RayDiskRunningOut
        expr: |-
          device:raymem_disk_room:bytes / device:raymem_disk_filling:bytes_per_second
        labels: {severity: warning, component: ray-memory}
        annotations:
          summary: "A disk fills steadily and will reach Ray's threshold."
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
            {{- $target := printf "job=%q,instance=%q" $labels.job $labels.instance -}}
            {{- $disk := printf "job=%q,instance=%q,device=%q" $labels.job $labels.instance $labels.device -}}
            Disk {{ $labels.device }}
            {{- with printf `topk(1, raymem_disk_info{%s})` $disk | query }} ({{ . | first | label "path" }}){{ end }}
            on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $target | query }}{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }}
            fills by
            {{ with printf `3600 * device:raymem_disk_filling:bytes_per_second{%s}` $disk | query }}{{ template "size" (. | first | value) }}{{ end }}
            an hour. In {{ template "time" $value }} Ray can no longer spill to it.
            {{- with printf `sum(raymem_spill_bytes{%s})` $disk | query }} Ray's spill files hold {{ template "size" (. | first | value) }}.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayDiskRunningOut.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayObjectStoreFull
        expr: |-
          (
            min_over_time(raymem_object_store_used_bytes[10m])
            and raymem_object_store_used_bytes
            and last_over_time(raymem_object_store_used_bytes[5m] offset 10m)
          ) / (raymem_object_store_capacity_bytes > 0) >= 0.95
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
            The object store on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} has been {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}% full for 10 min.
            {{ with printf `topk(1, sum without (location) (raymem_process_object_store_bytes{%s}) > 0)` $scope | query }}The largest owner on this node is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }} of objects.{{ else }}No owner of the objects is known on this node.{{ end }}
          runbook_url: "http://{{ $labels.instance }}/runbooks/RayObjectStoreFull.md"
          dashboard_url: "http://localhost:3000/d/raymem-node?var-instance={{ urlquery $labels.instance }}{{ with $labels.job }}&var-job={{ urlquery . }}{{ end }}{{ with $labels.scope }}&var-scope={{ urlquery . }}{{ end }}"

      - alert: RayObjectStoreSpilling
        expr: |-
          deriv(raymem_spill_bytes[5m]) >= 20971520
          and last_over_time(raymem_spill_bytes[5m]) > 0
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
            {{- with printf `topk(1, max_over_time(raymem_process_memory_bytes{%s}[20m]))` $scope | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_group_memory_bytes{%s}[20m])) > 1.2 * scalar(max(max_over_time(raymem_process_memory_bytes{%s}[20m])) or vector(0))` $scope $scope | query }} The largest group is {{ . | first | label "group" }} with {{ template "size" (. | first | value) }}.{{ end }}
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
            {{- with printf `topk(1, max_over_time(raymem_process_memory_bytes{%s}[20m]))` $scope | query }} The largest process is {{ template "process" (. | first).Labels }} with {{ template "size" (. | first | value) }}.{{ end }}
            {{- with printf `topk(1, max_over_time(raymem_group_memory_bytes{%s}[20m])) > 1.2 * scalar(max(max_over_time(raymem_process_memory_bytes{%s}[20m])) or vector(0))` $scope $scope | query }} The largest group is {{ . | first | label "group" }} with {{ template "size" (. | first | value) }}.{{ end }}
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
          unless raymem_group_processes{role!="other"} == 0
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
          (
            min_over_time(raymem_group_token_clip_ratio[15m])
            and raymem_group_token_clip_ratio
            and last_over_time(raymem_group_token_clip_ratio[5m] offset 15m)
          ) >= 0.2
          unless ignoring (sequence) raymem_group_processes{role!="other"} == 0
        keep_firing_for: 15m
        labels: {severity: info, component: ray-memory}
        annotations:
          summary: "Many sequences are cut at the length limit."
          description: >-
            {{- $scope := printf "job=%q,instance=%q,scope=%q" $labels.job $labels.instance $labels.scope -}}
            {{ $labels.group }} on {{ with printf `last_over_time(raymem_scope_info{%s}[5m])` $scope | query }}{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}{{ end }}{{ end }}{{ else }}{{ $labels.instance }}{{ end }} cuts at least {{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}% of its
            {{ $labels.sequence }}s at the length limit, step after step.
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
          or (1 + up{job=~".*ray-memory.*"} == 1)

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
          (
            max_over_time(raymem_collector_success[10m])
            and raymem_collector_success
            and last_over_time(raymem_collector_success[5m] offset 10m)
          ) == 0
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
