//! Keeps a node from filling its disk.
//!
//! The node measures its disk twice a second, and at each tick works out how much data fits beside
//! its log and its engine's compactions (`limits.rs`). It tells its neighbours what follows from that.
//! Each leader then obeys the strictest of its shard's nodes: it evicts caches, and notes in its
//! entries that writes which add data must wait or be refused.
//!
//! The engine reclaims space on the thread that writes checkpoints. One that falls behind therefore
//! holds checkpoints up, and that slows the writers.

mod limits;

use std::sync::Arc;
use std::time::Duration;

use ringkeep_proto::v1::DiskStatus;
use ringkeep_shard::{Growth, Size};
use ringkeep_storage::{Disk, Volume};

pub use self::limits::Footprint;
use self::limits::{Limits, Reserve};
use super::jobs::Work;
use super::{Config, Core, Storage};
use crate::Error;
use crate::wire::Health;

const MEASURE_INTERVAL: Duration = Duration::from_millis(500);
/// A measure looks at every file, so the interval grows by a millisecond for each this many bytes.
const BYTES_PER_EXTRA_MS: u64 = 100 << 20;
/// A snapshot that has pulled nothing for this long lets another have its turn.
const SOLE_PULL_GAP: Duration = Duration::from_secs(5);
/// With less free space than this, an engine that does not answer has met a full disk.
const FULL_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Measure {
    volume: Volume,
    log_bytes: u64,
    spool_bytes: u64,
    engine_bytes: u64,
}

impl Measure {
    pub fn take(storage: &Storage, log: &dyn Disk) -> Result<Self, Error> {
        Ok(Self {
            log_bytes: log.file_bytes()?,
            spool_bytes: storage.spool.file_bytes()?,
            engine_bytes: storage.engine.space().file_bytes()?,
            volume: log.volume()?,
        })
    }

    fn own_bytes(&self) -> u64 {
        self.log_bytes + self.spool_bytes + self.engine_bytes
    }

    /// What the node has, and could have.
    fn usable_bytes(&self) -> u64 {
        self.own_bytes() + self.volume.free_bytes
    }
}

pub enum Room {
    Now,
    Later,
    /// What has been pulled so far should make way.
    None,
}

/// The bytes of snapshots' chunks that the last measure may lack.
#[derive(Default)]
struct Staged {
    before_measure: u64,
    since_measure: u64,
    awaiting_engine: u64,
}

impl Staged {
    fn total(&self) -> u64 {
        self.before_measure + self.since_measure + self.awaiting_engine
    }
}

pub struct Space {
    log: Arc<dyn Disk>,
    measure: Measure,
    /// The last few. Files come and go during a measure, so their median is used.
    usable_bytes: [u64; 3],
    /// `None` while a job takes one.
    next_measure_at: Option<Duration>,
    is_reclaiming: bool,
    /// Stores have been refused, and not allowed since.
    has_filled: bool,
    staged: Staged,
    /// The group that last pulled while room was scarce, and when.
    sole_pull: Option<(u32, Duration)>,
    /// As of the last job that wrote to the engine, and so of every replica's last checkpoint.
    pub engine_data_bytes: u64,
    pub reserve: Reserve,
    pub limits: Limits,
}

impl Space {
    pub fn open(config: &Config, storage: &Storage, log: Arc<dyn Disk>) -> Result<Self, Error> {
        let measure = Measure::take(storage, &*log)?;
        Ok(Self {
            log,
            measure,
            usable_bytes: [measure.usable_bytes(); 3],
            next_measure_at: Some(Duration::ZERO),
            is_reclaiming: false,
            has_filled: false,
            staged: Staged::default(),
            sole_pull: None,
            engine_data_bytes: storage.engine.space().data_bytes(),
            reserve: Reserve::within(measure.usable_bytes(), config),
            limits: Limits::default(),
        })
    }

    pub fn log_file_bytes(&self) -> u64 {
        self.measure.log_bytes
    }

    /// Once a node has used most of its room, writers can take the rest within one interval, since
    /// snapshots leave them little. So each checkpoint then brings the next measure forward.
    pub fn note_checkpoint(&mut self) {
        if self.measure.own_bytes() > self.measure.volume.free_bytes {
            let sooner = |at: Duration| at.saturating_sub(MEASURE_INTERVAL);
            self.next_measure_at = self.next_measure_at.map(sooner);
        }
    }

    /// Writes are delayed then.
    pub fn is_short(&self) -> bool {
        self.measure.volume.free_bytes < self.reserve.min_free_bytes
    }

    /// What a spool must leave free. The log and the engine may be about to take more than they have.
    pub fn free_beside_spools_bytes(&self) -> u64 {
        let for_log_bytes = self.reserve.log_bytes.saturating_sub(self.measure.log_bytes);
        self.reserve.free_beside_snapshots_bytes + self.unsaved_bytes() + for_log_bytes
    }

    /// The least that any snapshot's chunk must leave free as it is written.
    pub fn free_beside_chunks_bytes(&self) -> u64 {
        self.reserve.free_beside_snapshots_bytes / 2 + self.unsaved_bytes()
    }

    /// What the next checkpoints will add to the engine.
    fn unsaved_bytes(&self) -> u64 {
        self.limits.data_bytes.saturating_sub(self.engine_data_bytes)
    }

    /// A snapshot needs room beside the replica that it replaces, and no leader limits its size.
    /// When that is scarce, one goes on alone, or several could each wait for the others' room.
    ///
    /// One that `may_shrink` its replica goes on past the limits. A node that is too full may get
    /// rid of what its leaders have deleted in no other way.
    pub fn room_for_snapshot(
        &mut self,
        group: u32,
        (engine, replaced): (&dyn ringkeep_storage::Space, Size),
        may_shrink: bool,
        now: Duration,
    ) -> Room {
        let Limits { data_bytes, engine_capacity_bytes, .. } = self.limits;
        let sole = self.sole_pull.filter(|&(_, at)| now < at + SOLE_PULL_GAP).map(|(sole, _)| sole);
        let taken_bytes = self.staged.total() + self.reserve.min_free_bytes;
        let spare_bytes = self.measure.volume.free_bytes.saturating_sub(taken_bytes);
        let is_overfull = self.limits.is_overfull(engine, replaced, spare_bytes);
        if !self.has_free(0, may_shrink) || is_overfull && !may_shrink {
            let is_passing = self.staged.total() > 0;
            return if sole == Some(group) || is_passing { Room::Later } else { Room::None };
        }
        if data_bytes >= engine_capacity_bytes {
            if sole.is_some_and(|sole| sole != group) {
                return Room::Later;
            }
            self.sole_pull = Some((group, now));
        }
        Room::Now
    }

    /// The group's snapshot is installed or given up, so the next need not wait for its turn.
    pub fn end_pull(&mut self, group: u32) {
        self.sole_pull.take_if(|(sole, _)| *sole == group);
    }

    /// Counts a snapshot's chunk as written, if it fits.
    pub fn take_chunk(&mut self, bytes: u64, may_shrink: bool) -> bool {
        let fits = self.has_free(bytes, may_shrink);
        self.staged.awaiting_engine += if fits { bytes } else { 0 };
        fits
    }

    pub fn note_staged(&mut self, bytes: u64) {
        self.staged.awaiting_engine -= bytes;
        self.staged.since_measure += bytes;
    }

    fn has_free(&self, bytes: u64, may_shrink: bool) -> bool {
        let is_past_capacity = self.limits.data_bytes >= self.limits.engine_capacity_bytes;
        let share = if may_shrink && is_past_capacity { 2 } else { 1 };
        let taken_bytes = self.staged.total() + self.unsaved_bytes() + bytes;
        self.measure.volume.free_bytes
            >= self.reserve.free_beside_snapshots_bytes / share + taken_bytes
    }
}

impl Core {
    pub(super) fn tick_space(&mut self) {
        let (now, env) = (self.env.now.mono, &mut self.env);
        if env.space.next_measure_at.take_if(|at| now >= *at).is_some() {
            env.start_job(Work::Measure { log: env.space.log.clone() });
        }
        let Space { reserve, measure, engine_data_bytes, .. } = &env.space;
        let footprints = self.replicas.values().map(|replica| replica.footprint());
        let (engine, free_bytes) = (env.storage.engine.space(), measure.volume.free_bytes);
        let mut limits = Limits::of(reserve, free_bytes, (engine, *engine_data_bytes), footprints);
        if env.feature_level == 1 {
            limits.go_by_free_space(
                reserve,
                free_bytes.saturating_sub(env.space.free_beside_spools_bytes()),
            );
        }
        // While a sweep frees space, writes are delayed and refused by turns.
        match (env.space.has_filled, limits.for_stores) {
            (false, Growth::Refused) => {
                tracing::warn!(free_bytes, "the disk is full, so writes that add data are refused");
                env.count("disk_fills");
                env.space.has_filled = true;
            }
            (true, Growth::Allowed) => {
                tracing::info!(free_bytes, "the disk has room again");
                env.space.has_filled = false;
            }
            _ => {}
        }
        env.space.limits = limits;
    }

    pub(super) fn measured(&mut self, measure: Measure) {
        if measure.engine_bytes != self.env.space.measure.engine_bytes {
            self.env.engine_jobs.note_progress();
        }
        let space = &mut self.env.space;
        let extra = Duration::from_millis(measure.engine_bytes / BYTES_PER_EXTRA_MS);
        space.next_measure_at = Some(self.env.now.mono + MEASURE_INTERVAL + extra);
        space.staged.before_measure = std::mem::take(&mut space.staged.since_measure);
        let [_, before, last] = space.usable_bytes;
        (space.measure, space.usable_bytes) = (measure, [before, last, measure.usable_bytes()]);
        let mut sorted = space.usable_bytes;
        sorted.sort_unstable();
        space.reserve = Reserve::within(sorted[1], &self.env.config);

        // sled can hang when one of its own threads finds the disk full.
        let is_full = measure.volume.free_bytes < FULL_BYTES.min(self.env.config.segment_bytes);
        if is_full && self.env.engine_jobs.are_stuck() {
            let path = self.env.space.log.path_of("..");
            self.failure = Some(ringkeep_storage::Error::disk_full(path).into());
        }
        self.reclaim();
    }

    pub(super) fn reclaim(&mut self) {
        let space = &mut self.env.space;
        if !std::mem::replace(&mut space.is_reclaiming, true) {
            let disk_bytes = space.reserve.engine_bytes.saturating_sub(space.measure.spool_bytes);
            self.env.start_job(Work::Reclaim { disk_bytes });
        }
    }

    pub(super) fn reclaimed(&mut self, has_more: bool) {
        self.env.space.is_reclaiming = false;
        if has_more {
            self.reclaim();
        }
    }

    /// What this node's leaders, and its neighbours', go by.
    pub(super) fn health(&self) -> Health {
        let Limits { for_stores, for_caches, shard_cache_bytes, .. } = self.env.space.limits;
        Health {
            store_growth: for_stores as u32,
            cache_growth: for_caches as u32,
            cache_limit_bytes: shard_cache_bytes,
            engine_stalled: self.is_engine_stalled(),
            engine_capacity_bytes: self.env.space.limits.engine_capacity_bytes,
        }
    }

    pub fn disk_status(&self) -> DiskStatus {
        let Space { measure, limits, .. } = &self.env.space;
        DiskStatus {
            total_bytes: measure.volume.total_bytes,
            free_bytes: measure.volume.free_bytes,
            used_bytes: measure.own_bytes(),
            data_bytes: limits.data_bytes,
            cache_bytes: limits.cache_bytes,
            store_limit_bytes: limits.store_limit_bytes,
            cache_limit_bytes: limits.cache_limit_bytes,
            full: limits.for_stores == Growth::Refused,
        }
    }
}
