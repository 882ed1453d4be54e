//! Lets a replica that is behind catch up: appends come no faster than it takes them, and writers
//! are slowed when they outrun a snapshot, which would otherwise never end.
//!
//! A spool grows by the changes of each checkpoint while it is pulled. Once those are larger than the
//! state and the log in memory together, writes are taken at a fraction of the pace of the slowest
//! replica that is pulling. One that has stopped pulling holds up no one.
//!
//! On a nearly full disk the spool may run out of room before that, and the snapshot starts over. The
//! next one then slows the writes from its start, and twice as much after each such setback.

use std::collections::BTreeMap;
use std::time::Duration;

use super::election::Lead;
use super::{MAX_INFLIGHT_APPENDS, Replica};
use crate::core::env::Env;
use crate::wire::ReplicaRef;

/// A write can add a few times its size to a spool: its indexes, its outcome, and its change.
const PULLED_BYTES_PER_WRITTEN_BYTE: usize = 4;
const MAX_SETBACKS: u32 = 6;
const PULL_PATIENCE: Duration = Duration::from_secs(10);
/// How long a learner may stay far behind in the log before writers are slowed for it.
const LAG_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Throttle {
    is_on: bool,
    /// How many snapshots in a row have started over.
    setbacks: u32,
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
            let divisor = PULLED_BYTES_PER_WRITTEN_BYTE << self.setbacks.saturating_sub(1);
            let earned = ((offsets.end - offsets.start) as usize).div_ceil(divisor);
            self.credit_bytes = self.credit_bytes.min(0) + earned as isize;
        }
    }

    fn note_offset(&mut self, node_id: u64, offset: u64, env: &Env) {
        let before = self.takers.get(&node_id).map_or(offset, |&(before, _)| before);
        self.note_pull(node_id, before.min(offset)..offset, env);
    }

    pub fn turn_on(&mut self, group: u32, env: &mut Env) {
        if !std::mem::replace(&mut self.is_on, true) {
            tracing::warn!(
                group,
                "slowing writes for a replica that catches up; it needs a faster link or disk, or a higher --move-rate"
            );
            env.count("writers_slowed");
        }
    }

    /// For the snapshot that replaces one which was outrun.
    pub fn after_setback(&self, group: u32, env: &mut Env) -> Self {
        let mut next = Self { setbacks: MAX_SETBACKS.min(self.setbacks + 1), ..Self::default() };
        next.turn_on(group, env);
        next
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

/// Learners that take entries. A move ends only when its learner has caught up.
#[derive(Default)]
pub struct Laggards {
    pub throttle: Throttle,
    /// Since when one has been far behind.
    since: Option<Duration>,
}

impl Replica {
    pub(super) fn tick_laggards(&mut self, env: &mut Env) {
        let learners = self.roster().learners.clone();
        let Some(Lead { laggards, .. }) = &mut self.lead else { return };
        let (raft, mut is_far) = (&self.raw.raft, false);
        for ReplicaRef { replica_id, node_id } in learners {
            let progress = raft.prs().get(replica_id);
            let log = raft.store();
            match progress.map(|progress| progress.matched).filter(|&matched| {
                matched >= log.base_index() && log.bytes_after(matched) > env.backlog_bytes() / 4
            }) {
                Some(matched) => {
                    is_far = true;
                    laggards.throttle.note_offset(node_id, log.offset_of(matched) as u64, env);
                }
                None => laggards.throttle.forget(node_id),
            }
        }
        if !is_far {
            *laggards = Laggards::default();
        } else if env.now.mono > *laggards.since.get_or_insert(env.now.mono) + LAG_PATIENCE {
            laggards.throttle.turn_on(self.group, env);
        }
    }

    /// A follower drops the appends that pass its backlog, and finding that out takes the leader so
    /// long that the writers can stay ahead for good.
    pub(super) fn tick_windows(&mut self, env: &Env) {
        if self.lead.is_none() {
            return;
        }
        let (raft, window_bytes) = (&self.raw.raft, env.backlog_bytes() / 4);
        let window = |matched: u64| {
            let bytes = raft.store().bytes_after(matched);
            if bytes <= window_bytes {
                return MAX_INFLIGHT_APPENDS;
            }
            let entries = raft.raft_log.last_index().saturating_sub(matched).max(1) as usize;
            let append_bytes = env.config.entry_bytes.max(bytes / entries);
            (window_bytes / append_bytes).clamp(2, MAX_INFLIGHT_APPENDS)
        };
        let windows: Vec<_> =
            raft.prs().iter().map(|(&id, progress)| (id, window(progress.matched))).collect();
        for (id, appends) in windows {
            let Some(progress) = self.raw.raft.mut_prs().get_mut(id) else { continue };
            progress.ins.set_cap(appends);
            // If those past the window were lost, Raft would forget only one for each heartbeat.
            while progress.ins.count() > appends {
                progress.ins.free_first_one();
            }
        }
    }

    /// Other shards bring checkpoints about too, and each adds to the spool however little this one
    /// has changed. So it sits them out for as long as it holds little memory.
    pub(super) fn spares_slow_taker(&self, env: &Env) -> bool {
        self.outgoing.throttle.applies(env)
            && self.usage.unsaved < env.backlog_bytes() / 2
            && self.usage.dirty < env.dirty_bytes() / 4
    }
}
