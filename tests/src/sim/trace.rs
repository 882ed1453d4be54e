//! A run's story. It is written only on request, since a failing seed can be run again for it.

use std::fmt::Write;
use std::time::Duration;

use ringkeep_node::wire::PeerBatch;

use super::Sim;

pub struct Trace {
    /// Each line, and whether it tells of a fault or a restart.
    pub lines: Option<Vec<(bool, String)>>,
    /// Of every event's time. Two runs that differ at all soon differ here.
    pub fingerprint: u64,
}

impl Trace {
    pub fn new(traced: bool) -> Self {
        Self { lines: traced.then(Vec::new), fingerprint: 0 }
    }

    pub fn mix(&mut self, at: Duration) {
        self.fingerprint =
            (self.fingerprint ^ at.as_micros() as u64).wrapping_mul(0x0100_0000_01B3);
    }
}

impl Sim {
    pub(super) fn note(&mut self, line: impl FnOnce() -> String) {
        self.add_line(false, line);
    }

    pub(super) fn headline(&mut self, line: impl FnOnce() -> String) {
        self.add_line(true, line);
    }

    fn add_line(&mut self, headline: bool, line: impl FnOnce() -> String) {
        if let Some(lines) = &mut self.trace.lines {
            lines.push((headline, format!("{:10.6} {}", self.now.as_secs_f64(), line())));
        }
    }
}

pub fn describe_batch(batch: &PeerBatch) -> String {
    let mut text = String::new();
    for m in &batch.raft {
        let (group, kind, term, index, commit) = (m.group, m.kind(), m.term, m.index, m.commit);
        let (entries, verdict) = (m.entries.len(), if m.reject { " rejected" } else { "" });
        let _ = write!(text, " [g{group} {kind:?} t{term} i{index}+{entries} c{commit}{verdict}]");
    }
    let chunks = batch.pulled.iter().filter_map(|pulled| pulled.pull.as_ref());
    for (what, pull) in batch.pulls.iter().map(|p| ("pull", p)).chain(chunks.map(|p| ("chunk", p)))
    {
        let _ = write!(text, " [g{} {what} at {}]", pull.group, pull.offset);
    }
    text + if batch.ping.is_some() { " ping" } else { "" }
        + if batch.pong.is_some() { " pong" } else { "" }
}
