# For `promtool test rules`: all is well for 150 minutes, and then everything goes wrong.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="ringkeep",instance="a"}
        values: 1x150 0x150
      - series: ringkeep_members_down{instance="a"}
        values: 0x150 1x150
      - series: ringkeep_shard_leader{instance="a",shard="0"}
        values: 1x150 0x150
      - series: ringkeep_shard_applied_index{instance="a",shard="0"}
        values: 0+10000x300
      - series: ringkeep_shard_applied_index{instance="b",shard="0"}
        values: 0+10000x150 1500000x150
      - series: ringkeep_shard_voter{instance="b",shard="0"}
        values: 1x300
      - series: ringkeep_events_total{instance="a",event="step_downs"}
        values: 0x150 0+1x150
      - series: ringkeep_operation_seconds_bucket{instance="a",le="0.1"}
        values: 0+100x150 15000x150
      - series: ringkeep_operation_seconds_bucket{instance="a",le="1"}
        values: 0+100x300
      - series: ringkeep_operation_seconds_bucket{instance="a",le="+Inf"}
        values: 0+100x300
      - series: ringkeep_errors_total{instance="a",code="busy"}
        values: 0x150 0+600x150
      - series: ringkeep_moving_shards{instance="a"}
        values: 1x300
      - series: ringkeep_map_version{instance="a"}
        values: 0+1x150 150x150
      - series: ringkeep_wall_clock_offset_seconds{instance="a"}
        values: 0x150 -2x150
      - series: ringkeep_connections{instance="a"}
        values: 10x150 90x150
      - series: ringkeep_max_connections{instance="a"}
        values: 100x300
      - series: ringkeep_tls_reload_failed{instance="a"}
        values: 0x150 1x150
      - series: ringkeep_tls_expiry_timestamp_seconds{instance="a"}
        values: 2601000x300
      - series: ringkeep_disk_store_bytes{instance="a"}
        values: 70x150 90x150
      - series: ringkeep_disk_store_limit_bytes{instance="a"}
        values: 100x300
      - series: ringkeep_disk_full{instance="a"}
        values: 0x150 1x150
      - series: ringkeep_engine_stalled{instance="a"}
        values: 0x150 1x150
      - series: ringkeep_follower_lag_seconds{instance="a",follower="shop"}
        values: 0x150 60x150
      - series: ringkeep_log_sync_seconds_bucket{instance="a",le="0.01"}
        values: 0+100x150 15000x150
      - series: ringkeep_log_sync_seconds_bucket{instance="a",le="1"}
        values: 0+100x300
      - series: ringkeep_log_sync_seconds_bucket{instance="a",le="+Inf"}
        values: 0+100x300
      - series: ringkeep_memory_resident_bytes{instance="a"}
        values: 500000000x150 900000000x150
      - series: ringkeep_memory_budget_bytes{instance="a"}
        values: 268435456x300
      - series: ringkeep_namespace_bytes{instance="a",namespace="shop",policy="store"}
        values: 80x150 95x150
      - series: ringkeep_namespace_budget_bytes{instance="a",namespace="shop",policy="store"}
        values: 100x300
      - series: ringkeep_namespace_bytes{instance="a",namespace="cache",policy="cache"}
        values: 100x300
      - series: ringkeep_namespace_budget_bytes{instance="a",namespace="cache",policy="cache"}
        values: 100x300
      - series: ringkeep_backup_age_seconds{instance="a"}
        values: 0+60x300
      - series: ringkeep_backup_max_age_seconds{instance="a"}
        values: 9000x300
      - series: ringkeep_backup_failed{instance="a"}
        values: 0x150 1x150
      - series: ringkeep_set_aside_directories{instance="a"}
        values: 0x150 1x150
      - series: ringkeep_events_total{instance="a",event="slices_differing"}
        values: 0x150 0+1x150
      - series: ringkeep_lock_waiters{instance="a"}
        values: 10x150 2000x150
      - series: ringkeep_events_total{instance="a",event="lease_expiries_logged"}
        values: 0x150 0+60x150
    promql_expr_test:
      - expr: ALERTS
        eval_time: 145m
        exp_samples: []
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 295m
        exp_samples: [{ labels: "{}", value: 25 }]
