//! How a follower of a database tells the nodes of its state.

use std::time::Duration;

use prost::Message;

use crate::v1::FollowerStatus;

/// Has the followers' locks, positions and statuses.
pub const NAMESPACE: &str = "_followers";
pub const STATUS_PREFIX: &str = "status/";
pub const REPORT_EVERY: Duration = Duration::from_secs(1);
/// What is left of it tells a status's age. A follower that was retired is forgotten after it.
pub const STATUS_TTL: Duration = Duration::from_secs(30 * 24 * 3_600);
const SILENT_AFTER: Duration = Duration::from_secs(3);

impl FollowerStatus {
    /// A stored status as of now: the lag of a follower that has fallen silent goes on growing.
    pub fn aged(value: &[u8], ttl_left: Option<Duration>) -> Self {
        let mut status = Self::decode(value).unwrap_or_default();
        let age = STATUS_TTL.saturating_sub(ttl_left.unwrap_or_default());
        if age > SILENT_AFTER {
            status.lag_ms = status.lag_ms.saturating_add(age.as_millis() as u64);
            status.problem = "no copy of it is running, or can reach the cluster".into();
        }
        status
    }
}
