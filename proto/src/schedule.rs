//! What the nodes that take scheduled backups tell each other, `cluster status` and the metrics.

use prost::Message;

use crate::v1::{GetRequest, GetResponse, Operation, Outcome};

/// Has the lock under which a backup is taken, and the status.
pub const NAMESPACE: &str = "_backups";
pub const STATUS_KEY: &str = "status";
/// A backup may take this long beyond its period, however short that is.
const MIN_GRACE_US: u64 = 60_000_000;

/// A stored format. Its times are cluster times.
#[derive(Clone, PartialEq, Message)]
pub struct BackupStatus {
    #[prost(uint64, tag = "1")]
    pub every_us: u64,
    /// When the schedule was first seen.
    #[prost(uint64, tag = "2")]
    pub since_us: u64,
    /// When the latest backup that passed its check was begun, or 0.
    #[prost(uint64, tag = "3")]
    pub latest_at_us: u64,
    #[prost(string, tag = "4")]
    pub latest: String,
    #[prost(uint64, tag = "5")]
    pub latest_bytes: u64,
    /// Why the last attempt failed, if it did.
    #[prost(string, tag = "6")]
    pub problem: String,
    /// The name of a backup that was begun and not checked, and the id of its upload.
    #[prost(string, tag = "7")]
    pub unfinished: String,
    #[prost(string, tag = "8")]
    pub upload_id: String,
}

impl BackupStatus {
    pub fn read() -> Operation {
        GetRequest { namespace: NAMESPACE.into(), key: STATUS_KEY.into(), ..Default::default() }
            .into()
    }

    /// Of the outcome of [`Self::read`]. `None` without a schedule, or without an answer.
    pub fn found_in(outcome: Outcome) -> Option<Self> {
        Self::decode(GetResponse::try_from(outcome).ok()?.record?.value).ok()
    }

    pub fn is_due(&self, now_us: u64) -> bool {
        self.latest_at_us == 0 || now_us >= self.latest_at_us.saturating_add(self.every_us)
    }

    /// Of the latest backup, or else of the schedule.
    pub fn age_us(&self, now_us: u64) -> u64 {
        now_us.saturating_sub(if self.latest_at_us > 0 { self.latest_at_us } else { self.since_us })
    }

    /// The age at which the latest backup is too old.
    pub fn max_age_us(&self) -> u64 {
        self.every_us.saturating_add((self.every_us / 2).max(MIN_GRACE_US))
    }
}
