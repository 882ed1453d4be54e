// What the page reads of dashboard/overview.json.

type Health = "healthy" | "degraded" | "unavailable";

interface Replica {
  address: string;
  state: string;
  leaving: boolean;
  voter?: boolean;
  lag?: number;
}

interface Group {
  group: number;
  health: Health;
  leader_address: string | null;
  keys: number;
  replicas: Replica[];
}

interface Member {
  node_id: string;
  address: string;
  zone: string;
  state: string;
  membership: string;
  replicas: number;
  version?: string;
  uptime_ms?: number;
  leaders?: number;
  bytes?: number;
  disk?: { percent_full: number } | null;
}

interface Overview {
  at_ms: number;
  served_by: string;
  margin: string;
  report: {
    cluster_id: string;
    health: Health;
    problems: string[];
    warnings: string[];
    next_steps: string[];
    moving: number[];
    replicas: number;
    keys: number;
    nodes: Member[];
    shards: Group[];
    meta: Group;
  };
  activity: {
    calls_by_node: Record<string, number>;
    bucket_bounds_us: number[];
    buckets: number[];
    reads: Record<string, { hits: number; misses: number }>;
    hot_keys: { namespace: string; key: string; calls_per_second: number }[];
    redis_commands: Record<string, { calls: number; total_us: number; errors: number }>;
    slow_operations: {
      operation: string;
      shard: number;
      namespace: string;
      key: string;
      took_us: number;
      ended_at_us: number;
    }[];
  };
  ring: { addresses: string[]; nodes: number[]; shards: number[] };
  followers: { name: string; lag_ms: number; problem: string; rows: number; gaps: number; last_gap: string }[] | null;
  contents: {
    is_usage_whole: boolean;
    namespaces: { name: string; policy: string; max_bytes: number; keys: number; bytes: number }[];
    locks: {
      namespace: string;
      name: string;
      holder: string;
      age_ms: number;
      /** Those that are not broken. */
      holders: number;
      waiters: number;
    }[];
    more_locks: boolean;
    searched_in_turns: boolean;
    silent_shards: number;
  };
}
