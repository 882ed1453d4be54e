//! What the core asks its driver to do. Effects may be carried out in any order: whatever must
//! wait for the disk is held back in the core until the driver reports that it is done.

use std::collections::BTreeMap;

use prost::Message;
use ringkeep_proto::internal::UnitRequest;
use ringkeep_proto::v1::{Reply, WriteId};
use ringkeep_storage::Log;

use super::Job;
use super::env::Caller;
use crate::{Error, wire};

/// The driver's number for a client's connection. Not 0.
pub type ConnectionId = u64;

/// A separate connection to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TrafficClass {
    /// Small messages on which leadership depends.
    Control,
    /// Entries and snapshot chunks.
    Bulk,
}

#[derive(Default)]
pub struct Effects {
    /// By node id. May be lost.
    pub messages: BTreeMap<(u64, TrafficClass), wire::PeerBatch>,
    /// Of those among them that the map may lack.
    pub addresses: BTreeMap<u64, String>,
    pub replies: BTreeMap<ConnectionId, Vec<Reply>>,
    /// For [`write_log`], in order. Then call [`super::Core::log_synced`].
    pub log: Option<LogWrite>,
    /// To [run](Job::run). Then call [`super::Core::job_done`].
    pub jobs: Vec<Job>,
    /// To run as transactions. Then call [`super::Core::unit_ended`].
    pub units: Vec<SpanningUnit>,
    /// To drop on another thread. Freeing a million keys takes long enough to cause an election.
    pub garbage: Vec<Box<dyn Send>>,
}

/// Forwarded Redis commands that span shards.
#[derive(Clone, Debug)]
pub struct SpanningUnit {
    /// It must be the primary.
    pub shard: u32,
    pub id: WriteId,
    pub request: UnitRequest,
    pub(super) caller: Caller,
}

pub struct LogWrite {
    pub(super) number: u64,
    pub(super) frame: wire::Frame,
    /// This frame restates all that is still needed of those before that number.
    pub(super) purge_before: Option<u64>,
}

/// Makes `writes` durable with one sync, and returns the number of the last synced frame.
pub fn write_log(log: &mut Log, writes: impl IntoIterator<Item = LogWrite>) -> Result<u64, Error> {
    let mut purge_before = None;
    for write in writes {
        assert_eq!(write.number, log.next_frame(), "frames are written in order");
        log.append(&write.frame.encode_to_vec())?;
        purge_before = purge_before.max(write.purge_before);
    }
    log.sync()?;
    if let Some(frame) = purge_before {
        log.release_before(frame)?;
    }
    Ok(log.next_frame() - 1)
}
