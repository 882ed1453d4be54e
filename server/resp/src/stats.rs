//! Counts what this node's Redis port has been sent.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringkeep_commands::reply::Reply;
use ringkeep_proto::v1::{CommandStats, Level};

use crate::lock;
use crate::table::{self, Row};

/// Scripts can make up error codes.
const MAX_ERROR_CODES: usize = 128;
const MAX_ERROR_CODE_BYTES: usize = 32;
const SAMPLE_EVERY: Duration = Duration::from_secs(1);

pub struct Stats {
    /// By their rows' numbers.
    commands: Vec<Counts>,
    errors: Mutex<BTreeMap<String, u64>>,
    pub error_replies: Counter,
    pub connections: Counter,
    pub rejected_connections: Counter,
    pub input_bytes: Counter,
    pub output_bytes: Counter,
    /// Of the keys of `GET` and `MGET`.
    pub hits: Counter,
    pub misses: Counter,
    pub commands_per_second: Counter,
}

#[derive(Default)]
pub struct Counter(AtomicU64);

#[derive(Default)]
struct Counts {
    calls: Counter,
    total_ns: Counter,
    failed: Counter,
    rejected: Counter,
}

impl Counter {
    pub fn add(&self, count: u64) {
        if count > 0 {
            self.0.fetch_add(count, Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Default for Stats {
    fn default() -> Self {
        let new = Counter::default;
        Self {
            commands: table::all().iter().map(|_| Counts::default()).collect(),
            errors: Mutex::default(),
            error_replies: new(),
            connections: new(),
            rejected_connections: new(),
            input_bytes: new(),
            output_bytes: new(),
            hits: new(),
            misses: new(),
            commands_per_second: new(),
        }
    }
}

impl Stats {
    /// Of commands that have run together, and so share their time.
    pub fn count(&self, rows: &[&'static Row], replies: &[Reply], took: Duration) {
        let (each_ns, mut replies) = (took.as_nanos() as u64 / rows.len().max(1) as u64, replies);
        for same in rows.chunk_by(|a, b| a.number == b.number) {
            let own = replies.split_off(..same.len()).unwrap_or_default();
            let (command, counts) = (&same[0].command, &self.commands[same[0].number]);
            counts.calls.add(same.len() as u64);
            counts.total_ns.add(each_ns * same.len() as u64);
            counts
                .failed
                .add(own.iter().filter(|reply| reply.error_code().is_some()).count() as u64);
            if command.level == Level::Read && (command.is_plain)(&[]) {
                self.count_hits(own);
            }
        }
    }

    fn count_hits(&self, replies: &[Reply]) {
        let (mut hits, mut misses) = (0, 0);
        for reply in replies {
            match reply {
                Reply::Array(values) => self.count_hits(values),
                _ if reply.is_nil() => misses += 1,
                _ => hits += u64::from(reply.error_code().is_none()),
            }
        }
        self.hits.add(hits);
        self.misses.add(misses);
    }

    pub fn count_rejected(&self, row: &Row) {
        self.commands[row.number].rejected.add(1);
    }

    pub fn count_error(&self, code: &[u8]) {
        self.error_replies.add(1);
        let is_word =
            code.len() <= MAX_ERROR_CODE_BYTES && code.iter().all(u8::is_ascii_alphanumeric);
        let (code, mut errors) = (String::from_utf8_lossy(code), lock(&self.errors));
        let has_room = errors.len() < MAX_ERROR_CODES || errors.contains_key(&*code);
        *errors.entry(if is_word && has_room { code.into() } else { "ERR".into() }).or_default() +=
            1;
    }

    pub fn errors(&self) -> BTreeMap<String, u64> {
        lock(&self.errors).clone()
    }

    /// Of those that have been sent.
    pub fn commands(&self) -> Vec<CommandStats> {
        let all = table::all().iter().zip(&self.commands).map(|(row, counts)| CommandStats {
            name: row.command.name.into(),
            calls: counts.calls.get(),
            total_us: counts.total_ns.get() / 1_000,
            failed: counts.failed.get(),
            rejected: counts.rejected.get(),
        });
        all.filter(|stats| stats.calls + stats.rejected > 0).collect()
    }

    pub fn calls(&self) -> u64 {
        self.commands.iter().map(|counts| counts.calls.get()).sum()
    }

    /// It never ends.
    pub async fn keep_sampling(&self) {
        loop {
            let (began, before) = (Instant::now(), self.calls());
            tokio::time::sleep(SAMPLE_EVERY).await;
            let rate = (self.calls() - before) as f64 / began.elapsed().as_secs_f64();
            self.commands_per_second.0.store(rate.round() as u64, Relaxed);
        }
    }
}
