//! The statuses that followers of databases have written.

use std::time::Duration;

use ringkeep_proto::follower::{NAMESPACE, STATUS_PREFIX};
use ringkeep_proto::v1::{FollowerStatus, Item, ScanRequest};

use crate::server::Services;

const MAX_FOLLOWERS: u32 = 256;
pub const ASK_TIMEOUT: Duration = Duration::from_millis(500);

/// Each with its name, which needs no escaping. Empty while a shard is without a leader.
pub async fn list(services: &Services) -> Vec<(String, FollowerStatus)> {
    try_list(services).await.unwrap_or_default()
}

/// The same, but `None` if they cannot be read.
pub async fn try_list(services: &Services) -> Option<Vec<(String, FollowerStatus)>> {
    let client = services.forwarder.own_client().ok()?;
    let request = ScanRequest {
        namespace: NAMESPACE.into(),
        prefix: STATUS_PREFIX.into(),
        limit: MAX_FOLLOWERS,
        ..Default::default()
    };
    let page = client.with_timeout(ASK_TIMEOUT).forward_scan(request).await.ok()?;
    let follower = |item: Item| {
        let name = str::from_utf8(&item.key).ok()?.strip_prefix(STATUS_PREFIX)?;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let record = item.record.unwrap_or_default();
        let ttl = record.ttl_ms.map(Duration::from_millis);
        is_plain.then(|| (name.into(), FollowerStatus::aged(&record.value, ttl)))
    };
    Some(page.items.into_iter().filter_map(follower).collect())
}
