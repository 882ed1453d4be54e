//! The leases of a shard. One that has ended stays, unusable, until its keys are swept.

use std::collections::BTreeSet;

use prost::Message;
use ringkeep_proto::v1::{Error, ErrorCode, GrantLeaseRequest};

use crate::format::layout::LEASES;
use crate::format::rows::Rows;
use crate::{Fault, Table, Timer};

/// A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Lease {
    #[prost(uint64, tag = "1")]
    pub ttl_ms: u64,
    #[prost(uint64, tag = "2")]
    renewals: u64,
    #[prost(uint64, tag = "3")]
    renewed_at_us: u64,
    #[prost(string, tag = "4")]
    pub label: String,
    #[prost(bool, tag = "5")]
    end_on_disconnect: bool,
    #[prost(bool, tag = "6")]
    pub for_one_claim: bool,
    /// It has had an ephemeral key, and may still.
    #[prost(bool, tag = "7")]
    has_keys: bool,
    #[prost(bool, tag = "8")]
    ended: bool,
    /// 0 unless a user took it.
    #[prost(fixed64, tag = "9")]
    pub user_id: u64,
}

impl Lease {
    pub fn timer(&self) -> Timer {
        let Self { ttl_ms, renewals, end_on_disconnect, user_id, .. } = *self;
        Timer { ttl_ms, started_at_us: self.renewed_at_us, renewals, end_on_disconnect, user_id }
    }
}

#[derive(Default)]
pub struct Leases {
    rows: Rows<LEASES, u64, Lease>,
    unswept: BTreeSet<u64>,
}

pub fn ended() -> Error {
    let message = "the lease has ended, and its locks and ephemeral keys are gone; take a new one";
    Error::new(ErrorCode::LeaseEnded, message)
}

impl Leases {
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let rows: Rows<LEASES, u64, Lease> = Rows::open(table)?;
        let unswept = rows.range(..).filter(|(_, lease)| lease.ended).map(|(id, _)| id).collect();
        Ok(Self { rows, unswept })
    }

    pub fn save(&mut self, table: &mut impl Table) {
        self.rows.save(table);
    }

    /// Ended ones included.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn live(&self, id: u64) -> Option<&Lease> {
        self.rows.get(id).filter(|lease| !lease.ended)
    }

    pub fn all_live(&self) -> impl Iterator<Item = (u64, &Lease)> {
        self.rows.range(..).filter(|(_, lease)| !lease.ended)
    }

    pub fn grant(
        &mut self,
        id: u64,
        request: &GrantLeaseRequest,
        user_id: u64,
        now_us: u64,
    ) -> Timer {
        let GrantLeaseRequest { ttl_ms, end_on_disconnect, for_one_claim, .. } = *request;
        let lease = Lease {
            ttl_ms,
            renewed_at_us: now_us,
            label: request.label.clone(),
            end_on_disconnect,
            for_one_claim,
            user_id,
            ..Default::default()
        };
        let timer = lease.timer();
        self.rows.insert(id, lease);
        timer
    }

    pub fn renew(&mut self, id: u64, now_us: u64) -> Option<Timer> {
        let lease = self.rows.get_mut(id).filter(|lease| !lease.ended)?;
        (lease.renewals, lease.renewed_at_us) = (lease.renewals.wrapping_add(1), now_us);
        Some(lease.timer())
    }

    pub fn note_key(&mut self, id: u64) {
        if let Some(lease) = self.rows.get_mut(id) {
            lease.has_keys = true;
        }
    }

    pub fn end(&mut self, id: u64) {
        match self.rows.get_mut(id) {
            Some(lease) if lease.has_keys => {
                lease.ended = true;
                self.unswept.insert(id);
            }
            _ => self.forget(id),
        }
    }

    pub fn next_unswept(&self) -> Option<u64> {
        self.unswept.first().copied()
    }

    pub fn forget(&mut self, id: u64) {
        self.rows.remove(id);
        self.unswept.remove(&id);
    }
}
