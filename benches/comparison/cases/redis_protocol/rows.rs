//! The loads, what each is compared with, and the ratio that it should reach.

use super::data::{Collection, HASH, LIMITER, LIST, SET, SORTED_SET};
use Call::{BullMq, LargeMset, LargeSets, Limiter, Plain, Pop, Range};

const INCR_ONE_KEY: Call = Plain("INCR counter");
/// These keys sort among the stored ones, so that no engine can rule them out by their range.
const GET_ABSENT: Call = Plain("GET key:__rand_int__-absent");

/// In the order in which they run. A row that is compared with another runs right after it, so that
/// both meet the same machine. Large values come last, since they leave background work behind.
pub const ALL: &[Row] = &[
    Row::new("set-1", "SET", Plain("-t set")).one_connection().versus_valkey(0.8),
    Row::new("get-1", "GET", Plain("-t get")).one_connection().versus_valkey(0.45),
    Row::new("set-50", "SET", Plain("-t set")).versus_valkey(0.65),
    Row::new("get-50", "GET", Plain("-t get")).versus_valkey(0.65),
    Row::new("get-absent", "GET of absent keys", GET_ABSENT).versus_row("get-50", Some(1.0)),
    Row::new("set-pipeline", "SET", Plain("-t set")).pipeline(16).versus_valkey(0.6),
    Row::new("get-pipeline", "GET", Plain("-t get")).pipeline(16).versus_valkey(0.45),
    Row::new("incr-50", "INCR", Plain("-t incr")).versus_valkey(0.65),
    Row::new("incr-one-key", "INCR of one key", INCR_ONE_KEY).on("counter"),
    Row::new("incr-three-nodes", "INCR of one key", INCR_ONE_KEY)
        .three_nodes()
        .versus_row("incr-one-key", Some(0.8)),
    Row::new("lpush-50", "LPUSH", Plain("-t lpush")).on(LIST).versus_valkey(0.65),
    Row::new("lpush-three-nodes", "LPUSH", Plain("-t lpush"))
        .three_nodes()
        .versus_row("lpush-50", Some(0.8)),
    Row::new("lpop-50", "LPOP", Pop(Collection::List)).on(LIST).versus_valkey(0.65),
    Row::new("sadd-50", "SADD", Plain("-t sadd")).on(SET).versus_valkey(0.65),
    Row::new("hset-50", "HSET", Plain("-t hset")).on(HASH).versus_valkey(0.65),
    Row::new("spop-50", "SPOP", Pop(Collection::Set)).on(SET).versus_valkey(0.5),
    Row::new("lrange-50", "LRANGE_100", Range).on(LIST).versus_valkey(0.5),
    Row::new("mset-50", "MSET of 10", Plain("-t mset")).versus_valkey(0.35),
    Row::new("script-50", "Rate limiter", Limiter).on(LIMITER).versus_valkey(0.5),
    Row::new("script-three-nodes", "Rate limiter", Limiter)
        .three_nodes()
        .versus_row("script-50", Some(0.8)),
    Row::new("zadd-50", "ZADD", Plain("ZADD myzset __rand_int__ element:__rand_int__"))
        .on(SORTED_SET)
        .versus_valkey(0.6)
        .beside_kvrocks(),
    Row::new("zpopmin-50", "ZPOPMIN", Pop(Collection::SortedSet))
        .on(SORTED_SET)
        .versus_valkey(0.6)
        .beside_kvrocks(),
    Row::new("xadd-50", "XADD", Plain("-t xadd"))
        .on("mystream")
        .versus_valkey(0.6)
        .beside_kvrocks(),
    Row::new("bullmq-tagged", "BullMQ with a hash tag", BullMq("{bull}")).versus_valkey(0.5),
    Row::new("bullmq-plain", "BullMQ with default names", BullMq("bull")).versus_valkey(0.2),
    Row::new("large-mset", "MSET of 100 values of 8 KiB", LargeMset).one_connection(),
    Row::new("large-pipeline", "Pipeline of 100 SETs of 8 KiB", LargeSets)
        .one_connection()
        .versus_row("large-mset", None),
];

#[derive(Clone, Copy)]
pub enum Call {
    /// Arguments of `valkey-benchmark`: one of its tests, or a command.
    Plain(&'static str),
    Pop(Collection),
    Range,
    Limiter,
    /// Empty jobs, with this prefix. A job counts as one call.
    BullMq(&'static str),
    LargeMset,
    /// The keys and values of `LargeMset` as one pipeline, which counts as one call.
    LargeSets,
}

/// What Ringkeep's rate is divided by.
#[derive(Clone, Copy, PartialEq)]
pub enum Baseline {
    /// Valkey's rate in the same row.
    Valkey,
    /// Its own rate in the row of this name.
    Row(&'static str),
}

pub struct Row {
    /// For `--rows`. No name starts with another, so that each row can be chosen alone.
    pub name: &'static str,
    label: &'static str,
    pub call: Call,
    /// The key of every call, if they share one and go through one node.
    pub only_key: Option<&'static str>,
    /// To all `nodes` together.
    pub connections: usize,
    pub pipeline: usize,
    pub nodes: usize,
    /// None for a row that is only another's baseline.
    pub baseline: Option<Baseline>,
    pub target: Option<f64>,
    pub is_for_kvrocks: bool,
}

/// The rows whose names start with one of `prefixes`, and their baselines. No prefix means all.
pub fn chosen(prefixes: &[String]) -> Vec<&'static Row> {
    let is_named = |row: &Row| {
        prefixes.is_empty() || prefixes.iter().any(|prefix| row.name.starts_with(prefix))
    };
    let is_needed = |row: &Row| {
        ALL.iter().any(|other| is_named(other) && other.baseline == Some(Baseline::Row(row.name)))
    };
    ALL.iter().filter(|row| is_named(row) || is_needed(row)).collect()
}

/// Checks a value of `--rows`.
pub fn parse_prefix(prefix: &str) -> Result<String, String> {
    if ALL.iter().any(|row| row.name.starts_with(prefix)) {
        return Ok(prefix.to_owned());
    }
    let names = Vec::from_iter(ALL.iter().map(|row| row.name));
    Err(format!("no row's name starts with that; the rows are {}", names.join(", ")))
}

impl Row {
    pub fn is_against_valkey(&self) -> bool {
        self.baseline == Some(Baseline::Valkey)
    }

    pub fn title(&self) -> String {
        let mut title = match self.connections {
            _ if matches!(self.call, BullMq(_)) => format!("{}, 4 workers of 16", self.label),
            1 => format!("{}, one connection", self.label),
            count => format!("{}, {count} connections", self.label),
        };
        if self.pipeline > 1 {
            title += &format!(", pipeline {}", self.pipeline);
        }
        if self.nodes > 1 {
            title += &format!(", through {} nodes", self.nodes);
        }
        title
    }

    const fn new(name: &'static str, label: &'static str, call: Call) -> Self {
        Self {
            name,
            label,
            call,
            only_key: None,
            connections: 50,
            pipeline: 1,
            nodes: 1,
            baseline: None,
            target: None,
            is_for_kvrocks: false,
        }
    }

    const fn on(self, key: &'static str) -> Self {
        Self { only_key: Some(key), ..self }
    }

    const fn beside_kvrocks(self) -> Self {
        Self { is_for_kvrocks: true, ..self }
    }

    const fn one_connection(self) -> Self {
        Self { connections: 1, ..self }
    }

    const fn pipeline(self, pipeline: usize) -> Self {
        Self { pipeline, ..self }
    }

    const fn three_nodes(self) -> Self {
        Self { nodes: 3, ..self }
    }

    const fn versus_valkey(self, target: f64) -> Self {
        Self { baseline: Some(Baseline::Valkey), target: Some(target), ..self }
    }

    const fn versus_row(self, name: &'static str, target: Option<f64>) -> Self {
        Self { baseline: Some(Baseline::Row(name)), target, ..self }
    }
}
