//! A follower's side of a snapshot.
//!
//! It pulls the chunks into a new generation and syncs the engine. Only then does Raft see the
//! offer. If Raft takes it, one record in the log switches the generation and resets the entries,
//! and the old generation is removed when that record is durable. A crash before then leaves the
//! replica as it was.

use std::time::Duration;

use super::timers::Timers;
use super::{Logged, Replica};
use crate::Error;
use crate::core::apply::state::ShardState;
use crate::core::env::Env;
use crate::core::jobs::{Staged, Work};
use crate::core::log::memlog::MemLog;
use crate::core::space::Room;
use crate::core::{TICK, TrafficClass};
use crate::wire::{Pull, Pulled, RaftMessage};

/// A pull is repeated after this long, and twice as long each time, since on a slow link a
/// repeated chunk only adds to the queue.
const FIRST_PULL_WAIT: Duration = Duration::from_secs(1);
const MAX_PULL_WAIT: Duration = Duration::from_secs(8);
/// A transfer is given up when the leader has stopped offering it for this long.
const OFFER_PATIENCE: Duration = Duration::from_secs(5);

pub struct Incoming {
    offer: RaftMessage,
    offered_at: Duration,
    generation: u64,
    /// The chunk that comes next.
    pull: Pull,
    /// Changes are not paced: they come no faster than the writes, and must not come slower.
    has_state: bool,
    has_warned: bool,
    stage: Stage,
}

enum Stage {
    Pulling { again_at: Duration, wait: Duration },
    Writing,
    Complete(Box<ShardState>),
}

impl Incoming {
    pub fn is_complete(&self) -> bool {
        matches!(self.stage, Stage::Complete(_))
    }

    fn put_off(&mut self, env: &mut Env) {
        let wait = FIRST_PULL_WAIT / 2;
        self.stage = Stage::Pulling { again_at: env.now.mono + wait, wait };
        env.count("pulls_put_off");
    }
}

impl Replica {
    pub(super) fn consider_offer(&mut self, message: RaftMessage, env: &mut Env) {
        let (Some(offer), Some(checkpoint)) = (&message.offer, message.offered()) else { return };
        let (raft, snapshot_id) = (&self.raw.raft, offer.snapshot_id);
        if message.term < raft.term || (message.term == raft.term && self.lead.is_some()) {
            return;
        }
        // Raft answers these from the log that it has, without restoring.
        if checkpoint.index < raft.raft_log.committed
            || raft.raft_log.match_term(checkpoint.index, checkpoint.term)
        {
            return self.step(message, env);
        }
        if let Some(same) = self.incoming.as_mut().filter(|i| i.pull.snapshot_id == snapshot_id) {
            same.offered_at = env.now.mono;
            return;
        }
        self.abandon_incoming(env);
        self.incoming = Some(Incoming {
            offer: message,
            offered_at: env.now.mono,
            generation: env.new_generation(),
            pull: Pull { group: self.group, snapshot_id, offset: 0 },
            has_state: false,
            has_warned: false,
            stage: Stage::Writing,
        });
        self.pull(FIRST_PULL_WAIT, env);
    }

    /// Whether what has come of the snapshot is still less than what it replaces.
    fn may_shrink(&self) -> bool {
        self.incoming
            .as_ref()
            .is_some_and(|incoming| incoming.pull.offset < self.applier.seen.bytes)
    }

    fn pull(&mut self, wait: Duration, env: &mut Env) {
        let Some(from) = self.incoming.as_ref().map(|i| self.node_of(i.offer.from)) else { return };
        let (replaced, may_shrink) = (self.footprint().saved, self.may_shrink());
        if let Some(incoming) = &mut self.incoming {
            incoming.stage = Stage::Pulling { again_at: env.now.mono + wait, wait };
            let replaced = (env.storage.engine.space(), replaced);
            let room = env.space.room_for_snapshot(self.group, replaced, may_shrink, env.now.mono);
            if matches!(room, Room::None) && !std::mem::replace(&mut incoming.has_warned, true) {
                tracing::warn!(group = self.group, "the disk has no room for a snapshot");
            }
            match room {
                Room::Now => env.batch_to(from, TrafficClass::Control).pulls.push(incoming.pull),
                Room::None if incoming.pull.offset > 0 => self.abandon_incoming(env),
                Room::Later | Room::None => incoming.put_off(env),
            }
        }
    }

    pub(super) fn tick_incoming(&mut self, env: &mut Env) {
        let Some(incoming) = &self.incoming else { return };
        let now = env.now.mono;
        if incoming.offer.term < self.raw.raft.term || now > incoming.offered_at + OFFER_PATIENCE {
            self.abandon_incoming(env);
        } else if let Stage::Pulling { again_at, wait } = incoming.stage
            && now >= again_at
        {
            self.pull((wait * 2).min(MAX_PULL_WAIT), env);
        }
    }

    pub fn take_chunk(&mut self, pulled: Pulled, env: &mut Env) {
        let may_shrink = self.may_shrink();
        if let Some(incoming) = self.incoming.as_mut().filter(|i| Some(i.pull) == pulled.pull)
            && let Stage::Pulling { .. } = incoming.stage
            && env.space.take_chunk(pulled.data.len() as u64, may_shrink)
        {
            incoming.stage = Stage::Writing;
            let generation = incoming.generation;
            let min_free_bytes = env.space.free_beside_chunks_bytes();
            env.start_job(Work::StageChunk { generation, pulled, min_free_bytes });
        }
    }

    pub(super) fn chunk_staged(&mut self, generation: u64, staged: Staged, env: &mut Env) {
        let Some(incoming) = self.incoming.as_mut().filter(|i| i.generation == generation) else {
            return;
        };
        match staged {
            Staged::Refused => self.abandon_incoming(env),
            // The next measure tells whether that lasts.
            Staged::NoRoom => incoming.put_off(env),
            Staged::Complete(shard_state) => {
                let offer = incoming.offer.offer.get_or_insert_default();
                offer.checkpoint = Some(shard_state.applied.clone());
                incoming.stage = Stage::Complete(shard_state);
                if !incoming.offer.is_well_formed() {
                    self.abandon_incoming(env);
                }
            }
            Staged::More { next_offset, has_state } if has_state || incoming.has_state => {
                (incoming.pull.offset, incoming.has_state) = (next_offset, true);
                self.pull(FIRST_PULL_WAIT, env);
            }
            Staged::More { next_offset, .. } => {
                let bytes = next_offset - std::mem::replace(&mut incoming.pull.offset, next_offset);
                let cost =
                    Duration::from_secs_f64(bytes as f64 / env.config.move_bytes_per_second as f64);
                // Credit for two ticks, since a pull that waits goes out only at one.
                env.pulled_until =
                    env.pulled_until.max(env.now.mono.saturating_sub(2 * TICK)) + cost;
                if env.pulled_until > env.now.mono {
                    incoming.stage =
                        Stage::Pulling { again_at: env.pulled_until, wait: FIRST_PULL_WAIT / 2 };
                } else {
                    self.pull(FIRST_PULL_WAIT, env);
                }
            }
        }
    }

    /// Shows Raft a complete snapshot, once no job uses the generation that it would replace.
    pub(super) fn install_snapshot(&mut self, env: &mut Env) -> Result<(), Error> {
        let incoming = self.incoming.as_ref().filter(|_| self.is_at_rest());
        let Some(Incoming { offer, stage: Stage::Complete(shard_state), .. }) = incoming else {
            return Ok(());
        };
        env.reach_level(shard_state.shard.feature_level())?;
        self.step(offer.clone(), env);
        if self.raw.snap().is_none() {
            self.abandon_incoming(env);
        }
        Ok(())
    }

    /// Raft has restored from the snapshot. Returns the generation that it replaces.
    pub(super) fn switch_generation(&mut self, env: &mut Env) -> u64 {
        let Some(Incoming { generation, stage: Stage::Complete(shard_state), .. }) =
            self.incoming.take()
        else {
            unreachable!("Raft is shown a snapshot that it needs only when that is complete");
        };
        let (index, term) = (shard_state.applied.index, shard_state.applied.term);
        tracing::info!(group = self.group, index, "installed a snapshot");
        env.count("snapshots_installed");
        env.space.end_pull(self.group);
        *self.raw.mut_store() = MemLog::new(index, term);
        (self.checkpoint_index, self.watermark_index) = (index, index);
        self.timers = Timers::of(shard_state.shard.timers(), env.now.mono);
        self.rosters = vec![Logged::at(&shard_state.applied)];
        self.meet_peers(env);
        env.offer_meta(&shard_state.applied.meta);
        self.applier.replace(shard_state, self.raw.raft.id, env);
        std::mem::replace(&mut self.generation, generation)
    }

    pub(super) fn abandon_incoming(&mut self, env: &mut Env) {
        if let Some(incoming) = self.incoming.take() {
            env.count("snapshots_abandoned");
            env.space.end_pull(self.group);
            env.remove_generation(incoming.generation);
        }
    }
}
