//! Slows a shard's writers when they outrun a snapshot, which would otherwise never end.
//!
//! A spool grows by the changes of each checkpoint while it is pulled. Once those are larger than the
//! state and the log in memory together, writes are taken at a fraction of the pace of the slowest
//! replica that is pulling. One that has stopped pulling holds up no one.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Replica;
use crate::core::env::Env;

/// A write can add a few times its size to a spool: its indexes, its outcome, and its change.
const PULLED_BYTES_PER_WRITTEN_BYTE: usize = 4;
const PULL_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Throttle {
    pub is_on: bool,
    /// By node: how far it has pulled, and when it last got further.
    takers: BTreeMap<u64, (u64, Duration)>,
    /// What may be written before the next chunk is pulled. One write may overdraw it.
    credit_bytes: isize,
}

impl Throttle {
    pub fn note_pull(&mut self, node_id: u64, offsets: std::ops::Range<u64>, env: &Env) {
        let slowest = self.slowest(env);
        let (offset, at) = self.takers.entry(node_id).or_default();
        if *offset == offsets.end {
            return;
        }
        (*offset, *at) = (offsets.end, env.now.mono);
        if self.is_on && slowest.is_none_or(|slowest| slowest == node_id) {
            let earned = (offsets.end - offsets.start) as usize / PULLED_BYTES_PER_WRITTEN_BYTE;
            self.credit_bytes = self.credit_bytes.min(0) + earned as isize;
        }
    }

    /// The node has all that it needs.
    pub fn forget(&mut self, node_id: u64) {
        self.takers.remove(&node_id);
    }

    fn slowest(&self, env: &Env) -> Option<u64> {
        let pulling = self.takers.iter().filter(|&(&node_id, &(_, at))| {
            env.now.mono < at + PULL_PATIENCE && !env.peers.is_down(node_id, env.now.mono)
        });
        pulling.min_by_key(|(_, (offset, _))| offset).map(|(&node_id, _)| node_id)
    }

    fn applies(&self, env: &Env) -> bool {
        self.is_on && self.slowest(env).is_some()
    }

    /// Whether a write of this size may go ahead.
    pub fn admit(&mut self, bytes: usize, env: &Env) -> bool {
        if !self.applies(env) {
            return true;
        }
        let has_credit = self.credit_bytes > 0;
        self.credit_bytes -= if has_credit { bytes as isize } else { 0 };
        has_credit
    }
}

impl Replica {
    /// Other shards bring checkpoints about too, and each adds to the spool however little this one
    /// has changed. So it sits them out for as long as it holds little memory.
    pub(super) fn spares_slow_taker(&self, env: &Env) -> bool {
        self.outgoing.throttle.applies(env)
            && self.usage.unsaved < env.backlog_bytes() / 2
            && self.usage.dirty < env.config.dirty_bytes / 4
    }
}
