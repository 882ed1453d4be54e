//! The retry table, which makes a repeated write take effect once.
//!
//! An outcome is forgotten only when a repeat would be refused anyway: its write id has expired,
//! or is below its client's floor. A floor is kept until every id that was applied has expired.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use prost::Message;
use ringkeep_proto::limits::MAX_WRITE_ID_LIFE_US;
use ringkeep_proto::v1::{Error, ErrorCode, Outcome, WriteId};

use crate::format::layout::{CLIENTS, client_key, split_numbered};
use crate::format::refusals;
use crate::{Fault, Limits, Table};

/// The outcome of a plain write is smaller. Changing it changes what a log means.
const SMALL_OUTCOME_BYTES: u32 = 32;

#[derive(Default)]
pub struct RetryTable {
    clients: BTreeMap<u64, Client>,
    /// Clients that changed since the last save.
    unsaved: BTreeSet<u64>,
    outcomes: usize,
    bytes: usize,
    /// Nothing expires earlier. Only a hint to the leader, so it may differ between replicas.
    next_expiry_us: Option<u64>,
}

#[derive(Default)]
struct Client {
    floor: u64,
    /// The latest expiry of any write that was applied.
    expires_at_us: u64,
    /// In the order of their sequences. Nearly all join at the back, and leave at the front.
    applied: VecDeque<(u64, Applied)>,
}

/// A stored format.
#[derive(Clone, PartialEq, Message)]
struct StoredClient {
    #[prost(uint64, tag = "1")]
    floor: u64,
    #[prost(uint64, tag = "2")]
    expires_at_us: u64,
    /// By sequence.
    #[prost(btree_map = "uint64, message", tag = "3")]
    applied: BTreeMap<u64, Applied>,
}

#[derive(Clone, PartialEq, Message)]
struct Applied {
    #[prost(uint64, tag = "1")]
    expires_at_us: u64,
    #[prost(message, required, tag = "2")]
    outcome: Outcome,
}

impl Client {
    /// Where the outcome of `sequence` is, or else where it would go.
    fn find(&self, sequence: u64) -> Result<usize, usize> {
        match self.applied.back().is_some_and(|&(last, _)| last >= sequence) {
            true => self.applied.binary_search_by_key(&sequence, |&(own, _)| own),
            false => Err(self.applied.len()),
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let (floor, expires_at_us) = (self.floor, self.expires_at_us);
        StoredClient { floor, expires_at_us, applied: self.applied.iter().cloned().collect() }
            .encode_to_vec()
    }
}

impl RetryTable {
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let mut retries = Self::default();
        for pair in table.range(&[CLIENTS], &[CLIENTS + 1])? {
            let (key, bytes) = pair?;
            let StoredClient { floor, expires_at_us, applied } =
                StoredClient::decode(&bytes[..])
                    .map_err(|_| Fault::Malformed("the retry table cannot be decoded"))?;
            let client = Client { floor, expires_at_us, applied: applied.into_iter().collect() };
            retries.clients.insert(split_numbered(key)?.0, client);
        }
        retries.recount();
        Ok(retries)
    }

    pub fn save(&mut self, table: &mut impl Table) {
        for id in std::mem::take(&mut self.unsaved) {
            let Some(client) = self.clients.get_mut(&id) else {
                table.delete(client_key(id));
                continue;
            };
            // The bounds count outcomes, so the room of a past burst must not stay.
            client.applied.shrink_to_fit();
            table.put(client_key(id), client.to_bytes().into());
        }
    }

    /// Returns the answer to a write that must not run: its first outcome, or a refusal.
    pub fn screen(&mut self, id: &WriteId, now_us: u64, limits: &Limits) -> Option<Outcome> {
        let refuse = |code, message: &str| Some(Error::new(code, message).into());
        let mut floor = id.floor;
        let mut predecessor_applied = false;
        if let Some(client) = self.clients.get_mut(&id.client) {
            if id.floor > client.floor {
                client.floor = id.floor;
                while let Some((_, first)) = client.applied.pop_front_if(|(own, _)| *own < floor) {
                    self.outcomes -= 1;
                    self.bytes -= charge(&first.outcome);
                }
                self.unsaved.insert(id.client);
            }
            if let Ok(at) = client.find(id.sequence) {
                return Some(refusals::with_words(client.applied[at].1.outcome.clone()));
            }
            floor = client.floor;
            predecessor_applied = id.predecessor != 0 && client.find(id.predecessor).is_ok();
        }

        if id.sequence < floor {
            return refuse(ErrorCode::StaleWriteId, "the write id is below its client's floor");
        }
        if id.expires_at_us <= now_us {
            return refuse(ErrorCode::StaleWriteId, "the write id has expired");
        }
        if id.expires_at_us - now_us > MAX_WRITE_ID_LIFE_US {
            let message = "the write id expires more than 60 s ahead of cluster time";
            return refuse(ErrorCode::StaleWriteId, message);
        }
        if id.predecessor != 0 && id.predecessor >= floor && !predecessor_applied {
            return refuse(ErrorCode::OutOfOrder, "the write's predecessor has not been applied");
        }
        let is_full = self.clients.len() + self.outcomes >= limits.retry_entries as usize;
        (is_full && !self.is_oldest(id)).then(|| full().into())
    }

    /// A client's outcomes go only when its oldest write has ended, so that one needs extra room.
    fn is_oldest(&self, id: &WriteId) -> bool {
        self.clients.get(&id.client).is_some_and(|client| client.floor == id.sequence)
    }

    /// Refuses a large outcome while others fill the table. The write must then not be committed.
    pub fn check_room(
        &self,
        id: &WriteId,
        outcome: &Outcome,
        limits: &Limits,
    ) -> Result<(), Error> {
        // Within an entry's even share, the number of entries bounds the bytes.
        let share = (limits.retry_bytes / limits.retry_entries.max(1)).max(SMALL_OUTCOME_BYTES);
        let is_full =
            || self.bytes >= (limits.retry_bytes as usize) << u8::from(self.is_oldest(id));
        match outcome.encoded_len() > share as usize && is_full() {
            true => Err(full()),
            false => Ok(()),
        }
    }

    /// Keeps the outcome of a write that passed [`Self::screen`].
    pub fn record(&mut self, id: &WriteId, outcome: Outcome) {
        let expires_at_us = id.expires_at_us;
        self.outcomes += 1;
        self.bytes += charge(&outcome);
        self.next_expiry_us = Some(self.next_expiry_us.unwrap_or(u64::MAX).min(expires_at_us));
        self.unsaved.insert(id.client);
        let client = self.clients.entry(id.client).or_default();
        client.floor = client.floor.max(id.floor);
        client.expires_at_us = client.expires_at_us.max(expires_at_us);
        let at = client.find(id.sequence).expect_err("a repeat does not pass");
        client.applied.insert(at, (id.sequence, Applied { expires_at_us, outcome }));
    }

    pub fn expire(&mut self, now_us: u64) {
        if self.next_expiry_us.is_none_or(|next| next > now_us) {
            return;
        }
        self.clients.retain(|&id, client| {
            let before = client.applied.len();
            client.applied.retain(|(_, applied)| applied.expires_at_us > now_us);
            let keep = client.expires_at_us > now_us;
            if !keep || client.applied.len() < before {
                self.unsaved.insert(id);
            }
            keep
        });
        self.recount();
    }

    pub fn next_expiry_us(&self) -> Option<u64> {
        self.next_expiry_us
    }

    fn recount(&mut self) {
        let applied =
            || self.clients.values().flat_map(|client| &client.applied).map(|(_, one)| one);
        self.outcomes = applied().count();
        self.bytes = applied().map(|applied| charge(&applied.outcome)).sum();
        let floors = self.clients.values().map(|client| client.expires_at_us);
        self.next_expiry_us = applied().map(|applied| applied.expires_at_us).chain(floors).min();
    }
}

/// Small outcomes and errors are never refused room, so they must not use up that of the others.
/// The number of entries bounds them.
fn charge(outcome: &Outcome) -> usize {
    let bytes = outcome.encoded_len();
    if outcome.error().is_none() && bytes > SMALL_OUTCOME_BYTES as usize { bytes } else { 0 }
}

fn full() -> Error {
    Error::new(ErrorCode::Busy, "the shard's retry table is full; try again shortly")
}
