//! `INFO`. Keys are those of the whole cluster, and all else is this node's. A figure that has no meaning
//! here is left out.

use std::fmt::{Display, Write};
use std::time::Duration;

use futures_util::future::{BoxFuture, try_join_all};
use ringkeep_commands::families::keyspace::{DATABASES, namespace_of};
use ringkeep_commands::families::others::versions;
use ringkeep_commands::reply::Reply;
use ringkeep_proto::namespace_or_default;
use ringkeep_proto::v1::{self, CommandStats, Level, NamespaceSettings, Policy};
use ringkeep_routing::commit::Shards;

use super::cluster::{long_id, split_address};
use super::keyspace::count_keys;
use crate::Shared;
use crate::call::{Answer, Call, word};
use crate::context::ClientContext;

/// Clients ask for `INFO` as they connect, so it does without the counts rather than wait for a shard.
const COUNT_TIMEOUT: Duration = Duration::from_millis(300);

#[derive(Default)]
struct Lines(String);

/// What each shard has reported, or nothing if one has not.
struct Usage(Vec<v1::ReadUsageResponse>);

impl Lines {
    fn add(&mut self, name: &str, value: impl Display) -> &mut Self {
        let _ = writeln!(self.0, "{name}:{value}");
        self
    }

    fn add_bytes(&mut self, name: &str, bytes: u64) -> &mut Self {
        let units = [(30, "G"), (20, "M"), (10, "K"), (0, "B")];
        let (shift, unit) =
            units.into_iter().find(|&(shift, _)| bytes >> shift > 0).unwrap_or(units[3]);
        let human = format_args!("{:.2}{unit}", bytes as f64 / (1u64 << shift) as f64).to_string();
        self.add(name, bytes).add(&format!("{name}_human"), human)
    }
}

impl Usage {
    async fn read(call: &Call) -> Answer<Self> {
        let client = call.client()?.with_timeout(COUNT_TIMEOUT);
        let read = |shard| client.call_shard(shard, v1::ReadUsageRequest::default().into());
        Ok(Self(try_join_all((0..client.count()).map(read)).await?))
    }

    /// With their shards.
    fn of<'a>(
        &'a self,
        name: &'a str,
    ) -> impl Iterator<Item = (u32, &'a v1::Usage, &'a v1::Namespace)> {
        let all = (0..)
            .zip(&self.0)
            .flat_map(|(shard, own)| own.namespaces.iter().map(move |u| (shard, u)));
        let all = all.filter_map(|(shard, usage)| Some((shard, usage, usage.namespace.as_ref()?)));
        all.filter(move |(.., own)| own.name == namespace_or_default(name))
    }
}

pub fn info(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let asked: Vec<_> = call.args[1..].iter().map(|section| word(section)).collect();
        let is_asked = |section: &str| {
            let is_named = |name: &str| asked.contains(&word(name.as_bytes()));
            let is_default = asked.is_empty() || is_named("default");
            [section, "all", "everything"].into_iter().any(is_named)
                || (is_default && section != "Commandstats")
        };
        let usage = match ["Memory", "Stats", "Keyspace"].into_iter().any(is_asked) {
            true => Usage::read(&call).await.unwrap_or(Usage(Vec::new())),
            false => Usage(Vec::new()),
        };
        let (shared, mut sections) = (&call.origin.shared, Vec::new());
        let mut add = |name: &str, fill: &dyn Fn(&mut Lines)| {
            if is_asked(name) {
                let mut lines = Lines(format!("# {name}\n"));
                fill(&mut lines);
                sections.push(lines.0);
            }
        };
        add("Server", &|lines| server(lines, shared));
        add("Clients", &|lines| clients(lines, shared));
        add("Memory", &|lines| memory(lines, &call, &usage));
        add("Persistence", &|lines| _ = lines.add("loading", 0).add("aof_enabled", 1));
        add("Stats", &|lines| stats(lines, shared, &usage));
        add("Replication", &|lines| _ = lines.add("role", "master").add("connected_slaves", 0));
        add("CPU", &cpu);
        add("Commandstats", &|lines| commands(lines, shared));
        add("Errorstats", &|lines| {
            for (code, count) in shared.stats.errors() {
                lines.add(&format!("errorstat_{code}"), format_args!("count={count}"));
            }
        });
        add("Cluster", &|lines| {
            _ = lines.add("cluster_enabled", u8::from(context.is_on_cluster_port))
        });
        if is_asked("Keyspace") {
            sections.push(keyspace(&call, &usage).await.0);
        }
        Ok(Reply::Text(sections.join("\n").replace('\n', "\r\n")))
    })
}

fn server(lines: &mut Lines, shared: &Shared) {
    let uptime = shared.started_at.elapsed().as_secs();
    lines.0 += &versions();
    lines
        .add("arch_bits", usize::BITS)
        .add("process_id", std::process::id())
        .add("run_id", long_id(shared.host.node_id()))
        .add("tcp_port", split_address(shared.host.resp_address()).map_or(0, |(_, port)| port))
        .add("server_time_usec", shared.host.cluster_time_us())
        .add("uptime_in_seconds", uptime)
        .add("uptime_in_days", uptime / 86_400);
}

fn clients(lines: &mut Lines, shared: &Shared) {
    let (all, mut counts) = (shared.clients.all(), [0; 3]);
    for state in all.iter().map(|client| client.state()) {
        counts[0] += usize::from(state.unblock.is_some());
        counts[1] += usize::from(state.is_tracking);
        counts[2] += usize::from(state.subscriptions != [0; 3]);
    }
    lines.add("connected_clients", all.len()).add("maxclients", shared.host.occupancy().1);
    for (name, count) in
        ["blocked_clients", "tracking_clients", "pubsub_clients"].iter().zip(counts)
    {
        lines.add(name, count);
    }
}

/// In Valkey's words, of the connection's namespace.
fn eviction_policy(settings: NamespaceSettings) -> &'static str {
    if settings.policy() == Policy::Cache { "allkeys-lfu" } else { "noeviction" }
}

fn memory(lines: &mut Lines, call: &Call, usage: &Usage) {
    if let Some(own) = memory_stats::memory_stats() {
        lines.add_bytes("used_memory", own.physical_mem as u64);
        lines.add_bytes("used_memory_rss", own.physical_mem as u64);
    }
    if !usage.0.is_empty() {
        let set = usage.of(&call.namespace).max_by_key(|(_, usage, _)| usage.version);
        let settings = set.and_then(|(.., own)| own.settings);
        let settings = settings.unwrap_or_else(|| NamespaceSettings::initial(&call.namespace));
        lines.add("maxmemory_policy", eviction_policy(settings));
    }
}

fn stats(lines: &mut Lines, shared: &Shared, usage: &Usage) {
    let (stats, (keys, readers)) = (&shared.stats, shared.tracking.size());
    lines
        .add("total_connections_received", stats.connections.get())
        .add("total_commands_processed", stats.calls())
        .add("instantaneous_ops_per_sec", stats.commands_per_second.get())
        .add("total_net_input_bytes", stats.input_bytes.get())
        .add("total_net_output_bytes", stats.output_bytes.get())
        .add("rejected_connections", stats.rejected_connections.get())
        .add("keyspace_hits", stats.hits.get())
        .add("keyspace_misses", stats.misses.get())
        .add("total_error_replies", stats.error_replies.get())
        .add("tracking_total_keys", keys)
        .add("tracking_total_items", readers);
    let names = ["pubsub_channels", "pubsub_patterns", "pubsubshard_channels"];
    names.iter().zip(shared.hub.counts()).for_each(|(name, count)| _ = lines.add(name, count));
    if !usage.0.is_empty() {
        lines.add("expired_keys", usage.0.iter().map(|shard| shard.expired_keys).sum::<u64>());
        lines.add("evicted_keys", usage.0.iter().map(|shard| shard.evicted_keys).sum::<u64>());
    }
}

/// Only Linux has this file. It counts in hundredths of a second.
fn cpu(lines: &mut Lines) {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let times = after_name.skip(11).map_while(|ticks| ticks.parse::<u64>().ok());
    for (name, ticks) in ["used_cpu_user", "used_cpu_sys"].into_iter().zip(times) {
        lines.add(name, format_args!("{}.{:02}", ticks / 100, ticks % 100));
    }
}

fn commands(lines: &mut Lines, shared: &Shared) {
    for CommandStats { name, calls, total_us, failed, rejected } in shared.stats.commands() {
        let each = total_us as f64 / calls.max(1) as f64;
        let counts = format!(
            "calls={calls},usec={total_us},usec_per_call={each:.2},rejected_calls={rejected},failed_calls={failed}"
        );
        lines.add(&format!("cmdstat_{name}"), counts);
    }
}

async fn keyspace(call: &Call, usage: &Usage) -> Lines {
    let mut lines = Lines("# Keyspace\n".into());
    for number in 0..DATABASES {
        let namespace = namespace_of(number, &call.origin.home);
        if call.origin.permit(Level::Read, &namespace).is_err() {
            continue;
        }
        let (mut keys, mut expiring) = (0, 0);
        for (shard, usage, own) in usage.of(&namespace) {
            let count = match usage.sweeping {
                true => count_briefly(call, shard, &namespace).await.unwrap_or(own.keys),
                false => own.keys,
            };
            (keys, expiring) = (keys + count, expiring + own.expiring_keys.min(count));
        }
        if keys > 0 {
            lines.add(&format!("db{number}"), format_args!("keys={keys},expires={expiring}"));
        }
    }
    lines
}

/// Without the keys of a flush that are still being swept.
async fn count_briefly(call: &Call, shard: u32, namespace: &str) -> Option<u64> {
    let client = call.client().ok()?;
    let counting = count_keys(&client, shard, namespace);
    tokio::time::timeout(COUNT_TIMEOUT / client.count(), counting).await.ok()?.ok()
}
