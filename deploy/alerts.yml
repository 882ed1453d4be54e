# Prometheus alerts for one cluster, scraped as the job "ringkeep". Tune the thresholds to yours.
groups:
  - name: ringkeep
    rules:
      - alert: RingkeepNodeDown
        expr: up{job="ringkeep"} == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}. Run `ringkeep cluster status`."
      - alert: RingkeepMemberDown
        expr: max(ringkeep_members_down) > 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "The nodes do not hear from a member. Run `ringkeep cluster status`."
      - alert: RingkeepShardWithoutLeader
        expr: max by (shard) (ringkeep_shard_leader) == 0
        for: 30s
        labels: { severity: page }
        annotations:
          summary: "Shard {{ $labels.shard }} has no leader. Run `ringkeep cluster status`."
      - alert: RingkeepReplicaLags
        expr: max by (shard) (ringkeep_shard_applied_index) - min by (shard) (ringkeep_shard_applied_index and ringkeep_shard_voter == 1) > 100000
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "A replica of shard {{ $labels.shard }} is far behind. Check its disk."
      - alert: RingkeepManyElections
        expr: sum(increase(ringkeep_events_total{event="step_downs"}[15m])) > 2 * count(ringkeep_shard_leader)
        labels: { severity: ticket }
        annotations:
          summary: "Leaders keep stepping down. Check the disks, the CPUs and the network."
      - alert: RingkeepSlowCalls
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(ringkeep_operation_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "Calls are slow at {{ $labels.instance }}. Run `ringkeep cluster top`."
      - alert: RingkeepOverloaded
        expr: rate(ringkeep_errors_total{code="busy"}[5m]) > 1
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} turns calls away. Add nodes, or send less."
      - alert: RingkeepMoveStuck
        expr: max(ringkeep_moving_shards) > 0 and max(changes(ringkeep_map_version[1h])) == 0
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: "No move has finished for an hour. Run `ringkeep cluster status`."
      - alert: RingkeepClockWrong
        expr: abs(ringkeep_wall_clock_offset_seconds) > 1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The clock of {{ $labels.instance }} is wrong. Check NTP."
      - alert: RingkeepConnectionsRunOut
        expr: ringkeep_connections / ringkeep_max_connections > 0.8
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} is near its --max-connections."
      - alert: RingkeepCertificatesUnusable
        expr: ringkeep_tls_reload_failed == 1
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} cannot use its certificate files, and would not start again. Its log says why."
      - alert: RingkeepCertificateRunsOut
        expr: ringkeep_tls_expiry_timestamp_seconds - time() < 30 * 86400
        labels: { severity: ticket }
        annotations:
          summary: "A certificate of {{ $labels.instance }} runs out within 30 days. Renew it with `ringkeep certs`."
      - alert: RingkeepDiskFilling
        expr: ringkeep_disk_store_bytes > 0.8 * ringkeep_disk_store_limit_bytes
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The disk of {{ $labels.instance }} is filling. See 'A disk is filling' in the runbook."
      - alert: RingkeepDiskFull
        expr: ringkeep_disk_full == 1
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "The disk of {{ $labels.instance }} is full, and writes are refused. See 'A disk is filling' in the runbook."
      - alert: RingkeepEngineStalled
        expr: ringkeep_engine_stalled == 1
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "The engine of {{ $labels.instance }} does not answer. Check its disk, and restart it."
      - alert: RingkeepFollowerLags
        expr: max by (follower) (ringkeep_follower_lag_seconds) > 30
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "The cache is stale: the follower {{ $labels.follower }} lags or is not running. The dashboard says why."
      - alert: RingkeepSlowSyncs
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(ringkeep_log_sync_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The disk of {{ $labels.instance }} is slow to sync, and every write waits for that."
      - alert: RingkeepMemoryHigh
        expr: ringkeep_memory_resident_bytes > 2 * ringkeep_memory_budget_bytes + 256 * 1024 * 1024
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} takes far more than its --memory. Look for very large commands with `ringkeep cluster top`."
      - alert: RingkeepBudgetRunsOut
        expr: max by (namespace) (ringkeep_namespace_bytes{policy="store"} / ringkeep_namespace_budget_bytes) > 0.9
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The store {{ $labels.namespace }} is near its budget, past which writes are refused."
      - alert: RingkeepBackupTooOld
        expr: max(ringkeep_backup_age_seconds) > max(ringkeep_backup_max_age_seconds)
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "The latest scheduled backup is too old. `ringkeep cluster status` says why."
      - alert: RingkeepBackupFails
        expr: max(ringkeep_backup_failed) == 1
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Scheduled backups keep failing. `ringkeep cluster status` says why."
      - alert: RingkeepNodeRepaired
        expr: ringkeep_set_aside_directories > 0
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} has found damage, and mended itself. Check its disk."
      - alert: RingkeepReplicasDiffer
        expr: increase(ringkeep_events_total{event="slices_differing"}[1h]) > 0
        labels: { severity: page }
        annotations:
          summary: "The scrub of {{ $labels.instance }} has found replicas that differ. Run `ringkeep cluster verify`."
      - alert: RingkeepLockQueuesGrow
        expr: sum(ringkeep_lock_waiters) > 1000
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "Many clients wait for locks. Run `ringkeep locks`."
      - alert: RingkeepLeasesLapse
        expr: sum(rate(ringkeep_events_total{event="lease_expiries_logged"}[10m])) > 0.1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "Leases keep running out: holders of locks die, pause or lose their connections."
