//! One replica of one Raft group. The `raft` crate decides what to append, send and commit, and
//! does none of it. [`Replica`] does, in a safe order: it hands entries and votes to the node's
//! log, sends messages, and queues committed entries to be applied.
//!
//! Each submodule adds one concern: `writes` and `reads` serve clients, `election` decides when to
//! lead, `moves` and [`roster`] change the voters, `snapshot_in`, `snapshot_out` and `throttle` let
//! a replica catch up, and `leases` and [`timers`] end leases. [`message`] and `inbox` check what
//! peers send before Raft sees it.
//!
//! A vote, or a follower's acknowledgement, must not leave before its frame of the log is synced. A
//! write is answered only once it is committed and applied. A linearizable read is answered only if
//! this replica is known to have led after the read arrived.

mod applying;
mod election;
mod exports;
mod inbox;
mod key_scans;
mod leases;
pub mod message;
mod moves;
mod reads;
pub mod roster;
pub mod scrub;
mod shortage;
mod snapshot_in;
mod snapshot_out;
mod throttle;
pub mod timers;
mod units;
mod writes;

use std::collections::VecDeque;
use std::time::Duration;

use raft::eraftpb::{HardState, Message, MessageType};
use raft::{RawNode, Ready};
use ringkeep_proto::checksum;
use ringkeep_proto::v1::ReplicaStatus;

use self::applying::Applier;
use self::election::{Election, Handovers, Lead, STEADY_GAP};
use self::exports::Export;
use self::message::wire_entry;
pub use self::moves::Logged;
use self::snapshot_in::Incoming;
use self::snapshot_out::Outgoing;
use self::timers::Timers;
use super::apply::state::ShardState;
use super::config::{ELECTION_TICKS, HEARTBEAT_TICKS};
use super::env::{Env, Usage};
use super::jobs::ForReplica;
use super::log::memlog::MemLog;
use super::log::recovery::Recovered;
use crate::Error;
use crate::wire::{
    Checkpoint, ConfigChange, Entry, GroupRecord, Kind, RaftMessage, ReplicaRef, Roster,
};

/// Appends on their way to one peer.
const MAX_INFLIGHT_APPENDS: usize = 256;
/// Raft repeats a probing append at every heartbeat. One of this size is repeated no faster than
/// a slow link would carry it.
const LARGE_APPEND_BYTES: usize = 64 << 10;
const SLOW_LINK_BYTES_PER_MS: usize = 1_000;
/// A peer that has been silent for this long no longer holds back the log.
const PEER_PATIENCE: Duration = Duration::from_secs(3);

pub struct Replica {
    group: u32,
    raw: RawNode<MemLog>,
    /// The latest that is known to be committed, and then those after it in the log.
    rosters: Vec<Logged>,
    /// The other replicas, in the placement's order.
    peers: Vec<Peer>,
    /// Its own place in that order. The first is the preferred leader.
    rank: usize,
    generation: u64,
    /// The engine has synced the state up to here.
    checkpoint_index: u64,
    /// No entry after this one is in a frame that the next purge drops.
    watermark_index: u64,
    unsynced: VecDeque<Unsynced>,
    election: Election,
    handovers: Handovers,
    lead: Option<Lead>,
    applier: Applier,
    timers: Timers,
    park_period: u128,
    unpark_due: bool,
    outgoing: Outgoing,
    incoming: Option<Incoming>,
    export: Option<Export>,
    usage: Usage,
    /// Since `usage` was last counted.
    has_taken_append: bool,
}

struct Peer {
    replica: ReplicaRef,
    heard_at: Option<Duration>,
    /// Since when it has been heard without a gap.
    steady_since: Duration,
    /// The last large append's index, and when it may be repeated.
    large_append: Option<(u64, Duration)>,
}

impl Peer {
    fn heard_within(&self, span: Duration, now: Duration) -> bool {
        self.heard_at.is_some_and(|at| now <= at + span)
    }

    fn is_steady(&self, now: Duration) -> bool {
        self.heard_within(STEADY_GAP, now)
    }
}

/// What waits for a frame to be durable.
struct Unsynced {
    frame: u64,
    ready_number: u64,
    messages: Vec<Message>,
    /// The generation that a snapshot in this frame replaces.
    replaced_generation: Option<u64>,
}

impl Replica {
    /// The replicas of a new group all start with its roster as their first entry. One that joins
    /// later starts with nothing, and waits for the leader.
    pub fn create(group: u32, replica_id: u64, env: &mut Env) -> Result<Self, Error> {
        let first = env.map.placement(group).and_then(Roster::first).map(|roster| {
            let config_change =
                checksum::encode(&ConfigChange { roster: Some(roster), ..Default::default() });
            Entry { term: 1, config_change, ..Default::default() }
        });
        let (start, generation) = (u64::from(first.is_some()), env.new_generation());
        let state = GroupRecord {
            group,
            replica_id,
            generation,
            term: start,
            commit_index: start,
            ..Default::default()
        };
        let (generation, cache) = (env.storage.generation(generation), env.storage.cache.clone());
        let shard_state = ShardState::open(generation, cache, Checkpoint::default())?;
        let mut log = MemLog::new(0, 0);
        log.append(1, first.clone());
        let entries = first.into_iter().collect();
        env.log_buffer.record(GroupRecord {
            reset: true,
            first_index: 1,
            entries,
            ..state.clone()
        });
        let mut replica = Self::recover(Recovered { state, log, shard_state }, env)?;
        replica.election = Election::first(replica.rank);
        Ok(replica)
    }

    pub fn recover(recovered: Recovered, env: &mut Env) -> Result<Self, Error> {
        let Recovered { state, mut log, shard_state } = recovered;
        let applied = Logged::at(&shard_state.applied);
        let later =
            Logged::among(shard_state.applied.index, log.entries_after(shard_state.applied.index));
        env.offer_meta(&shard_state.applied.meta);
        let (term, vote, commit) = (state.term, state.vote, state.commit_index);
        log.set_initial(
            HardState { term, vote, commit, ..Default::default() },
            applied.roster.conf_state(state.replica_id),
        );
        let config = raft::Config {
            id: state.replica_id,
            applied: shard_state.applied.index,
            heartbeat_tick: HEARTBEAT_TICKS,
            election_tick: ELECTION_TICKS,
            // The library never times out by itself: we campaign, with our own randomness.
            min_election_tick: usize::MAX - 1,
            max_election_tick: usize::MAX,
            pre_vote: true,
            check_quorum: true,
            skip_bcast_commit: true,
            max_size_per_msg: env.config.entry_bytes as u64,
            max_inflight_msgs: MAX_INFLIGHT_APPENDS,
            max_committed_size_per_ready: 8 * env.config.entry_bytes as u64,
            ..Default::default()
        };
        let watermark_index = log.end_index();
        let raw = RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!()))
            .map_err(|error| Error::damaged(format!("group {}: {error}", state.group)))?;
        let mut replica = Self {
            group: state.group,
            raw,
            rosters: vec![applied],
            peers: Vec::new(),
            rank: 0,
            generation: state.generation,
            checkpoint_index: state.checkpoint_index,
            watermark_index,
            unsynced: VecDeque::new(),
            election: Election::default(),
            handovers: Handovers::default(),
            lead: None,
            timers: Timers::of(shard_state.shard.timers(), env.now.mono),
            applier: Applier::new(shard_state, state.replica_id),
            park_period: 0,
            unpark_due: false,
            outgoing: Outgoing::default(),
            incoming: None,
            export: None,
            usage: Usage::default(),
            has_taken_append: false,
        };
        replica.follow_rosters(later, env);
        replica.meet_peers(env);
        // It may have answered a leader just before it stopped.
        replica.heard_leader(env);
        Ok(replica)
    }

    pub fn id(&self) -> u64 {
        self.raw.raft.id
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// No job is using the shard state or its generation.
    pub fn is_at_rest(&self) -> bool {
        self.applier.is_at_rest() && !self.outgoing.is_spooling() && !self.is_exporting()
    }

    pub fn tick(&mut self, env: &mut Env) {
        env.clock.note_committed(self.applier.seen.time_us);
        self.applier.tick();
        self.raw.tick();
        self.notice_role(env);
        self.tick_election(env);
        self.tick_move(env);
        self.tick_windows(env);
        self.tick_laggards(env);
        self.tick_writes(env);
        self.tick_parked(env);
        self.tick_outgoing(env);
        self.tick_incoming(env);
    }

    pub fn job_done(&mut self, result: ForReplica, env: &mut Env) {
        match result {
            ForReplica::ShardState(loan) => self.shard_returned(loan, env),
            ForReplica::Digest(digest) => self.applier.digest_done(digest),
            ForReplica::Slice { own, next_key } => self.slice_hashed(own, next_key, env),
            ForReplica::KeyFilter { generation, filter } => {
                self.applier.key_scans.finish(generation, filter);
            }
            ForReplica::Exported(result) => self.exported(result, env),
            ForReplica::Spooled { snapshot_id, end } => self.spooled(snapshot_id, end, env),
            ForReplica::Chunk { to_node_id, pulled } => self.chunk_read(to_node_id, pulled, env),
            ForReplica::Staged { generation, staged } => self.chunk_staged(generation, staged, env),
        }
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, env: &mut Env) -> Result<(), Error> {
        while let Some(synced) = self.unsynced.pop_front_if(|u| env.log_buffer.is_synced(u.frame)) {
            self.raw.on_persist_ready(synced.ready_number);
            self.send_all(synced.messages, env);
            synced.replaced_generation.inspect(|&old| env.remove_generation(old));
        }
        self.judge_slice(env)?;
        // Applying can call for another proposal: the time that an expired key needs.
        loop {
            self.unpark(env);
            self.propose_queued(env);
            self.confirm_reads(env);
            self.install_snapshot(env)?;
            while self.raw.has_ready() {
                let ready = self.raw.ready();
                self.handle_ready(ready, env);
            }
            self.run_units(env);
            self.run_shard(env)?;
            if !self.raw.has_ready()
                && !self.should_propose(env)
                && !self.can_start_round()
                && !self.can_run_units()
            {
                break;
            }
        }
        if self.can_propose() && env.log_buffer.is_syncing() {
            env.awaiting_sync.insert(self.group);
        }
        self.account(env);
        Ok(())
    }

    fn handle_ready(&mut self, mut ready: Ready, env: &mut Env) {
        // A leader's appends go out while it syncs them itself (Raft dissertation, 10.2.1). Not a
        // sole voter's: if it lost the entry that drops the other, neither could be elected.
        let mut held = ready.take_messages();
        if !self.is_sole_voter() {
            self.send_all(std::mem::take(&mut held), env);
        }
        let replaced_generation =
            (!ready.snapshot().is_empty()).then(|| self.switch_generation(env));

        let must_sync = ready.must_sync();
        if must_sync {
            let first_index = ready.entries().first().map_or(0, |entry| entry.index);
            let entries: Vec<_> = ready.take_entries().into_iter().map(wire_entry).collect();
            if !entries.is_empty() {
                self.raw.mut_store().append(first_index, entries.iter().cloned());
            }
            let reset = replaced_generation.is_some();
            env.log_buffer.record(GroupRecord { reset, first_index, entries, ..self.record() });
        }
        // A heartbeat's answer vouches for nothing on disk, and leadership depends on its speed.
        let (at_once, messages): (Vec<_>, Vec<_>) =
            (held.into_iter().chain(ready.take_persisted_messages()))
                .partition(|message| message.msg_type == MessageType::MsgHeartbeatResponse);
        self.send_all(at_once, env);
        for state in ready.take_read_states() {
            self.round_confirmed(state);
        }
        for entry in ready.take_committed_entries() {
            self.queue_committed(entry, env);
        }

        let ready_number = ready.number();
        self.raw.advance_append_async(ready);
        if must_sync {
            let frame = env.log_buffer.open_frame();
            self.unsynced.push_back(Unsynced {
                frame,
                ready_number,
                messages,
                replaced_generation,
            });
        } else if let Some(last) = self.unsynced.back_mut() {
            last.ready_number = ready_number;
            last.messages.extend(messages);
        } else {
            self.raw.on_persist_ready(ready_number);
            self.send_all(messages, env);
        }
    }

    fn record(&self) -> GroupRecord {
        let raft = &self.raw.raft;
        GroupRecord {
            group: self.group,
            replica_id: raft.id,
            term: raft.term,
            vote: raft.vote,
            // Entries that Raft has not handed over yet are not in this record or any before it.
            commit_index: raft
                .raft_log
                .committed
                .min(self.log().end_index())
                .min(raft.raft_log.persisted),
            generation: self.generation,
            checkpoint_index: self.checkpoint_index,
            ..Default::default()
        }
    }

    /// Writes again what the frames before the last watermark hold of this replica, and sets the
    /// next one here.
    pub fn restate(&mut self, env: &mut Env) {
        let mut record = self.record();
        if self.watermark_index > self.checkpoint_index {
            record.first_index = self.checkpoint_index + 1;
            record.entries = self.log().entries_after(self.checkpoint_index).cloned().collect();
            env.count("entries_restated");
        }
        env.log_buffer.record(record);
        self.watermark_index = self.log().end_index();
    }

    /// Drops checkpointed entries from memory. With `spare_peers`, a leader keeps those that a
    /// live peer still needs.
    pub fn compact(&mut self, spare_peers: bool, env: &mut Env) {
        let mut index = self.checkpoint_index.min(self.raw.raft.raft_log.applied);
        if spare_peers && self.lead.is_some() {
            let base = self.log().base_index();
            let live = self.peers.iter().filter(|p| p.heard_within(PEER_PATIENCE, env.now.mono));
            let matched =
                live.filter_map(|p| Some(self.raw.raft.prs().get(p.replica.replica_id)?.matched));
            let needed = matched.chain(self.outgoing.needed()).filter(|&needed| needed >= base);
            index = needed.fold(index, u64::min);
        }
        self.raw.mut_store().compact(index);
        self.drop_outdated_spool(env);
        self.account(env);
    }

    fn account(&mut self, env: &mut Env) {
        let uncommitted = self.log().bytes_after(self.raw.raft.raft_log.committed);
        let usage = Usage {
            log: self.log().bytes_after(0),
            unsaved: self.log().bytes_after(self.checkpoint_index) - uncommitted,
            uncommitted,
            dirty: self.applier.seen.dirty_bytes,
        };
        env.usage.update(std::mem::replace(&mut self.usage, usage), usage);
        self.has_taken_append = false;
    }

    fn send_all(&mut self, messages: Vec<Message>, env: &mut Env) {
        let group = self.group;
        for message in messages.into_iter().filter_map(|m| RaftMessage::from_raft(group, m)) {
            self.send(message, env);
        }
    }

    fn send(&mut self, mut message: RaftMessage, env: &mut Env) {
        if message.kind() == Kind::Snapshot {
            let Some(offer) = &self.log().offer else { return };
            message.offer = Some(offer.clone());
        }
        let Some(peer) = self.peers.iter_mut().find(|p| p.replica.replica_id == message.to) else {
            return;
        };
        let (bytes, now) = (message.entry_bytes(), env.now.mono);
        if bytes >= LARGE_APPEND_BYTES {
            if peer.large_append.is_some_and(|(index, until)| index == message.index && now < until)
            {
                return;
            }
            let transit = Duration::from_millis((bytes / SLOW_LINK_BYTES_PER_MS) as u64);
            peer.large_append = Some((message.index, now + transit));
        }
        env.batch_to(peer.replica.node_id, message.class()).raft.push(message);
    }

    fn log(&self) -> &MemLog {
        self.raw.store()
    }

    /// 0 if there is no such replica.
    fn node_of(&self, replica_id: u64) -> u64 {
        let mut replicas =
            self.peers.iter().map(|peer| &peer.replica).chain(self.roster().replicas());
        replicas
            .find(|replica| replica.replica_id == replica_id)
            .map_or(0, |replica| replica.node_id)
    }

    pub fn status(&self, now: Duration) -> ReplicaStatus {
        let (raft, seen) = (&self.raw.raft, &self.applier.seen);
        ReplicaStatus {
            group: self.group,
            term: raft.term,
            leader_node_id: self.node_of(raft.leader_id),
            serving: self.is_caught_up_leader() && !self.needs_taker_for_majority(now),
            commit_index: raft.raft_log.committed,
            applied_index: seen.index,
            keys: seen.keys,
            bytes: seen.bytes,
            digest: self.applier.digest,
            replica_id: raft.id,
            voter: self.is_voter(),
            voters: self.roster().voters.len() as u32,
            last_term: raft.raft_log.last_term(),
            last_index: raft.raft_log.last_index(),
        }
    }
}
