//! A node's metrics, read from its core at each scrape. Dashboards and alerts depend on the names.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use ringkeep_proto::META_GROUP;
use ringkeep_proto::schedule::BackupStatus;
use ringkeep_proto::v1::{
    CommandStats, Error, ErrorCode, FollowerStatus, Namespace, Policy, ReplicaStatus,
    StatusResponse,
};

use super::followers::ASK_TIMEOUT;
use crate::server::Services;

/// Values are names from this program, or namespaces, none of which needs escaping.
type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Scrape {
    status: StatusResponse,
    /// Each with its name and help.
    gauges: Vec<(&'static str, &'static str, f64)>,
    refusals: u64,
    followers: Vec<(String, FollowerStatus)>,
    budgets: Vec<Namespace>,
}

pub async fn render(services: &Services) -> Result<String, Error> {
    let from_core = services.node.visit(|core, now| {
        let (map, usage) = (core.map().cloned().unwrap_or_default(), core.usage());
        let (holders, waiters) = core.claim_counts();
        let gauges = [
            ("lock_holders", "Holders of locks on the shards that this node leads.", holders),
            ("lock_waiters", "Waiters for those locks.", waiters),
            ("ready", "1 if the node should be sent calls.", core.readiness().is_ok().into()),
            ("members", "Members in this node's map.", map.members.len()),
            (
                "members_down",
                "Neighbours that are silent, unless away or leaving.",
                core.members_down(now),
            ),
            ("map_version", "The version of this node's map.", map.version as usize),
            ("feature_level", "The cluster's feature level.", map.feature_level as usize),
            ("moving_shards", "Shards whose replicas are moving.", map.moving_groups().count()),
            ("pending_calls", "Calls that are taken and not answered.", core.pending_calls()),
            ("log_memory_bytes", "Log entries in memory.", usage.log),
            ("unsaved_memory_bytes", "Changes that await a checkpoint.", usage.dirty),
        ];
        Ok(gauges.map(|(name, help, value)| (name, help, value as f64)))
    });
    let (mut gauges, status) = (from_core.await?.to_vec(), services.admin.report(true).await?);
    let (connections, max_connections) = services.listener.occupancy();
    let reload_failed =
        services.listener.certificates.as_ref().is_some_and(|c| c.reload_failed.load(Relaxed));
    gauges.extend([
        ("connections", "Clients' connections.", connections as f64),
        ("max_connections", "The limit on clients' connections.", max_connections as f64),
        (
            "tls_reload_failed",
            "1 if the certificate files have changed and are unusable.",
            reload_failed.into(),
        ),
        ("uptime_seconds", "Time since the node started.", status.uptime_ms as f64 / 1e3),
        (
            "wall_clock_offset_seconds",
            "The wall clock minus cluster time.",
            status.wall_clock_offset_ms as f64 / 1e3,
        ),
    ]);

    let disk = status.disk.unwrap_or_default();
    let counts = [
        ("disk_total_bytes", "The size of the data directory's file system.", disk.total_bytes),
        ("disk_free_bytes", "What is free of it.", disk.free_bytes),
        ("disk_used_bytes", "What the node's files take of it.", disk.used_bytes),
        ("disk_store_bytes", "The node's data outside caches.", disk.data_bytes - disk.cache_bytes),
        (
            "disk_store_limit_bytes",
            "Where it refuses writes that add to that.",
            disk.store_limit_bytes,
        ),
        ("disk_cache_bytes", "The node's data in caches.", disk.cache_bytes),
        ("disk_cache_limit_bytes", "Where caches evict for the disk.", disk.cache_limit_bytes),
        ("disk_full", "1 while it refuses writes that add to a store.", disk.full.into()),
        ("engine_stalled", "1 while the engine does not answer.", status.engine_stalled.into()),
        (
            "set_aside_directories",
            "Damaged directories that it keeps from its repairs.",
            status.set_aside.into(),
        ),
        ("memory_budget_bytes", "Its --memory.", services.admin.options.memory_bytes),
    ];
    let resident = resident_bytes()
        .map(|bytes| ("memory_resident_bytes", "What its process has in memory.", bytes));
    let expiry = Some(status.certificate_expires_at_s)
        .filter(|&at_s| at_s != 0)
        .map(|at_s| ("tls_expiry_timestamp_seconds", "When its first certificate runs out.", at_s));
    gauges.extend(
        counts
            .into_iter()
            .chain(expiry)
            .chain(resident)
            .map(|(name, help, n)| (name, help, n as f64)),
    );

    let (mut registry, mut output) = (Registry::with_prefix("ringkeep"), String::new());
    let refusals = services.gate.refusals.load(Relaxed);
    let (followers, budgets, backups) =
        tokio::join!(super::followers::list(services), budgets(services), backups(services));
    gauges.extend(backups.into_iter().flatten());
    let help = "How long a write to the log takes, with its sync";
    registry.register("log_sync_seconds", help, services.node.sync_seconds.clone());
    registry.register_collector(Box::new(Scrape { status, gauges, refusals, followers, budgets }));
    text::encode(&mut output, &registry)
        .map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))?;
    Ok(output)
}

/// Only Linux tells.
fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_whitespace().skip_while(|&word| word != "VmRSS:").nth(1)?;
    Some(kib.parse::<u64>().ok()? << 10)
}

/// The namespaces that have a budget. Only the node that divides budgets has them, so that a scrape
/// of the cluster asks each shard once.
async fn budgets(services: &Services) -> Vec<Namespace> {
    let divides = services.node.visit(|core, _| Ok(core.divides_budgets())).await;
    let (Ok(true), Ok(client)) = (divides, services.forwarder.own_client()) else {
        return Vec::new();
    };
    let listed = client.with_timeout(ASK_TIMEOUT).forward_list_namespaces().await;
    let mut all = listed.unwrap_or_default().namespaces;
    all.retain(|namespace| budget_of(namespace) > 0);
    all
}

fn budget_of(namespace: &Namespace) -> u64 {
    namespace.settings.unwrap_or_default().max_bytes
}

async fn backups(services: &Services) -> Option<[(&'static str, &'static str, f64); 4]> {
    let client = services.forwarder.own_client().ok()?.with_timeout(ASK_TIMEOUT);
    let status = BackupStatus::found_in(client.forward(BackupStatus::read()).await)?;
    let (age_us, has_failed) =
        (status.age_us(services.node.cluster_time_us()), !status.problem.is_empty());
    Some([
        (
            "backup_age_seconds",
            "Of the latest scheduled backup that is whole.",
            age_us as f64 / 1e6,
        ),
        (
            "backup_max_age_seconds",
            "The age at which that is too old.",
            status.max_age_us() as f64 / 1e6,
        ),
        ("backup_bytes", "Its size.", status.latest_bytes as f64),
        ("backup_failed", "1 if the last attempt has failed.", has_failed.into()),
    ])
}

fn counters(
    encoder: &mut DescriptorEncoder,
    (name, help): (&str, &str),
    series: impl IntoIterator<Item = (Labels, u64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
    series.into_iter().try_for_each(|(labels, count)| {
        family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&count, None)
    })
}

impl Scrape {
    fn replicas(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        type Reading = fn(&ReplicaStatus) -> u64;
        let gauges: [(&str, &str, Reading); 6] = [
            ("shard_leader", "1 if this replica leads and serves.", |r| r.serving.into()),
            ("shard_has_leader", "1 if this replica hears a leader.", |r| {
                (r.leader_node_id != 0).into()
            }),
            ("shard_voter", "0 while this replica only learns.", |r| r.voter.into()),
            ("shard_applied_index", "The last entry that this replica has applied.", |r| {
                r.applied_index
            }),
            ("shard_keys", "Keys in this replica.", |r| r.keys),
            ("shard_bytes", "Bytes of keys and values in this replica.", |r| r.bytes),
        ];
        for (name, help, read) in gauges {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for replica in &self.status.replicas {
                let shard = if replica.group == META_GROUP {
                    "meta".into()
                } else {
                    replica.group.to_string()
                };
                family.encode_family(&[("shard", shard)])?.encode_gauge(&read(replica))?;
            }
        }
        Ok(())
    }

    fn budgets(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        type Reading = fn(&Namespace) -> u64;
        let gauges: [(&str, &str, Reading); 2] = [
            ("namespace_bytes", "Keys and values in a namespace that has a budget.", |n| n.bytes),
            ("namespace_budget_bytes", "That budget.", budget_of),
        ];
        for (name, help, read) in gauges {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for namespace in &self.budgets {
                let is_cache = namespace.settings.unwrap_or_default().policy() == Policy::Cache;
                let policy = if is_cache { "cache" } else { "store" };
                let labels = [("namespace", namespace.name.as_str()), ("policy", policy)];
                family.encode_family(&labels)?.encode_gauge(&read(namespace))?;
            }
        }
        Ok(())
    }

    fn followers(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "The age of the oldest commit that a follower may not have handled.";
        let mut family =
            encoder.encode_descriptor("follower_lag_seconds", help, None, MetricType::Gauge)?;
        for (name, status) in &self.followers {
            family
                .encode_family(&[("follower", name)])?
                .encode_gauge(&(status.lag_ms as f64 / 1e3))?;
        }
        let series = |read: fn(&FollowerStatus) -> u64| {
            self.followers
                .iter()
                .map(move |(name, status)| (vec![("follower", name.clone())], read(status)))
        };
        counters(
            encoder,
            ("follower_rows", "Changed rows that a follower has handled."),
            series(|s| s.rows),
        )?;
        counters(
            encoder,
            ("follower_gaps", "Times that it invalidated all that a rule covers."),
            series(|s| s.gaps),
        )
    }

    fn traffic(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let Some(traffic) = &self.status.traffic else { return Ok(()) };
        let help = "Time from a call's arrival at a replica to its reply.";
        let mut family =
            encoder.encode_descriptor("operation_seconds", help, None, MetricType::Histogram)?;
        let bounds = traffic.bucket_bounds_us.iter().map(|&us| us as f64 / 1e6).chain([f64::MAX]);
        for stats in &traffic.operations {
            let buckets: Vec<_> = bounds.clone().zip(stats.buckets.iter().copied()).collect();
            let (sum, count) = (stats.total_us as f64 / 1e6, stats.buckets.iter().sum());
            let labels = [("operation", stats.name.as_str())];
            family
                .encode_family(&labels)?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        let errors = traffic.errors.iter().map(|(code, &count)| {
            (vec![("code", code.trim_start_matches("ERROR_CODE_").to_lowercase())], count)
        });
        counters(encoder, ("errors", "Errors that replicas answered, retried ones too."), errors)?;
        let reads = traffic.reads.iter().flat_map(|(namespace, reads)| {
            [("hit", reads.hits), ("miss", reads.misses)].map(|(result, count)| {
                (vec![("namespace", namespace.clone()), ("result", result.into())], count)
            })
        });
        counters(encoder, ("reads", "Gets and cache lookups."), reads)?;
        type Reading = fn(&CommandStats) -> u64;
        let of_commands: [(&str, &str, Reading); 3] = [
            ("redis_commands", "Commands that the Redis port has run.", |c| c.calls),
            ("redis_command_errors", "Those that failed or were refused.", |c| {
                c.failed + c.rejected
            }),
            ("redis_command_microseconds", "The time that they have taken.", |c| c.total_us),
        ];
        of_commands.into_iter().try_for_each(|(name, help, read)| {
            let series = |c: &CommandStats| (vec![("command", c.name.clone())], read(c));
            counters(encoder, (name, help), traffic.redis_commands.iter().map(series))
        })
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let StatusResponse { version, engine, counters: events, .. } = &self.status;
        let mut build = encoder.encode_descriptor(
            "build_info",
            "The release and engine.",
            None,
            MetricType::Gauge,
        )?;
        build.encode_family(&[("version", version), ("engine", engine)])?.encode_gauge(&1)?;
        for (name, help, value) in &self.gauges {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(value)?;
        }
        let help = "Requests refused at the gate: for their credentials, or for want of room.";
        (encoder.encode_descriptor("gate_refusals", help, None, MetricType::Counter)?)
            .encode_counter::<NoLabelSet, _, u64>(&self.refusals, None)?;
        let events = events.iter().map(|(event, &count)| (vec![("event", event.clone())], count));
        counters(
            &mut encoder,
            ("events", "Elections, snapshots, checkpoints and the like."),
            events,
        )?;
        self.replicas(&mut encoder)?;
        self.budgets(&mut encoder)?;
        self.followers(&mut encoder)?;
        self.traffic(&mut encoder)
    }
}
