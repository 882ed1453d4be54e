//! The core's side of the write-ahead log: the frame being gathered, and those not yet synced.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;

use crate::core::cluster::clock::Clock;
use crate::core::config::MAX_SYNC_WAIT;
use crate::core::{LogWrite, Now};
use crate::wire::{Frame, GroupRecord};

/// An idle node logs its wall clock's offset again once it has moved this far.
pub const OFFSET_TOLERANCE_US: u64 = 25_000;

/// What a disk is expected to sync each second, beside the engine's writes.
const SYNCED_BYTES_PER_SECOND: f64 = 16e6;
const MAX_LOAD_ALLOWANCE: Duration = Duration::from_secs(5);

pub struct LogBuffer {
    frame: Frame,
    purge_before: Option<u64>,
    next_frame: u64,
    unsynced: VecDeque<Unsynced>,
    unsynced_bytes: usize,
    /// Written since the last purge, without what that purge restated.
    grown_bytes: usize,
    logged_offset_us: Option<i64>,
    /// The latest frame that had to have the offset.
    offset_frame: Option<u64>,
    /// When such a disk would have caught up. Until then a slow sync is the load's doing, and
    /// another leader would be no faster.
    loaded_until: Duration,
}

struct Unsynced {
    number: u64,
    overdue_at: Duration,
    bytes: usize,
    groups: Vec<u32>,
}

impl LogBuffer {
    pub fn new(next_frame: u64, replayed_bytes: usize) -> Self {
        Self {
            frame: Frame::default(),
            purge_before: None,
            next_frame,
            unsynced: VecDeque::new(),
            loaded_until: Duration::ZERO,
            unsynced_bytes: 0,
            grown_bytes: replayed_bytes,
            logged_offset_us: None,
            offset_frame: None,
        }
    }

    /// The number of the frame being gathered.
    pub fn open_frame(&self) -> u64 {
        self.next_frame
    }

    pub fn is_synced(&self, frame: u64) -> bool {
        frame < self.unsynced.front().map_or(self.next_frame, |oldest| oldest.number)
    }

    pub fn is_syncing(&self) -> bool {
        !self.unsynced.is_empty()
    }

    pub fn is_stalled(&self, now: Duration) -> bool {
        self.unsynced.front().is_some_and(|oldest| now > oldest.overdue_at)
    }

    pub fn unsynced_bytes(&self) -> usize {
        self.unsynced_bytes
    }

    pub fn grown_bytes(&self) -> usize {
        self.grown_bytes
    }

    pub fn record(&mut self, record: GroupRecord) {
        self.frame.groups.push(record);
    }

    pub fn record_meta(&mut self, meta: Bytes, node_id: u64) {
        (self.frame.meta, self.frame.node_id) = (meta, node_id);
    }

    /// Has the open frame written for its clock's offset, if for nothing else.
    pub fn record_offset(&mut self) {
        (self.logged_offset_us, self.offset_frame) = (None, Some(self.next_frame));
    }

    pub fn is_offset_synced(&self) -> bool {
        self.offset_frame.is_none_or(|frame| self.is_synced(frame))
    }

    /// The open frame restates everything that is still needed from before `frame`.
    pub fn purge_before(&mut self, frame: u64) {
        self.purge_before = Some(frame);
    }

    /// Closes the open frame, if there is anything to write.
    pub fn close_frame(&mut self, now: Now, clock: &Clock, feature_level: u32) -> Option<LogWrite> {
        let logged = clock.to_log(now);
        let offset_us = clock.time_us(now.mono).map(|_| logged.offset_us);
        let offset_moved = offset_us.is_some_and(|offset| {
            self.logged_offset_us.is_none_or(|old| old.abs_diff(offset) > OFFSET_TOLERANCE_US)
        });
        if self.frame.groups.is_empty() && self.frame.meta.is_empty() && !offset_moved {
            return None;
        }
        self.logged_offset_us = offset_us;
        let frame = Frame {
            format_version: feature_level,
            cluster_time_us: logged.time_us,
            clock_offset_us: logged.offset_us,
            stepped_to_us: logged.stepped_to_us,
            ..std::mem::take(&mut self.frame)
        };
        let (number, bytes) = (self.next_frame, frame.encoded_len());
        let groups = frame.groups.iter().map(|record| record.group).collect();
        let purge_before = self.purge_before.take();
        self.next_frame += 1;
        let work = Duration::from_secs_f64(bytes as f64 / SYNCED_BYTES_PER_SECOND);
        self.loaded_until =
            (self.loaded_until.max(now.mono) + work).min(now.mono + MAX_LOAD_ALLOWANCE);
        let overdue_at = self.loaded_until + MAX_SYNC_WAIT;
        self.unsynced.push_back(Unsynced { number, overdue_at, bytes, groups });
        self.unsynced_bytes += bytes;
        self.grown_bytes = if purge_before.is_some() { 0 } else { self.grown_bytes + bytes };
        Some(LogWrite { number, frame, purge_before })
    }

    /// Notes that all frames up to `number` are durable, and returns the groups that wrote them.
    pub fn synced(&mut self, number: u64) -> Vec<u32> {
        let mut groups = Vec::new();
        while let Some(frame) = self.unsynced.pop_front_if(|frame| frame.number <= number) {
            self.unsynced_bytes -= frame.bytes;
            groups.extend(frame.groups);
        }
        groups
    }
}
