//! Leader election: the leader is whoever holds a lock.

use bytes::Bytes;

use super::{Acquire, Holder};
use crate::{Client, DEFAULT_TIMEOUT, ErrorCode, IntoBytes, Result};

impl Client {
    /// An election, which shares its name and its queue with the lock of that name.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = ringkeep_node::LocalCluster::start(1).await?;
    /// # let client = ringkeep_client::Client::connect(cluster.endpoints()).await?;
    /// let election = client.election("scheduler");
    /// let mut observer = election.observe();
    ///
    /// let leadership = election.campaign("10.0.0.7:9000").await?;
    /// assert_eq!(observer.next().await?.expect("a leader").value, "10.0.0.7:9000");
    ///
    /// leadership.release().await?;
    /// assert_eq!(observer.next().await?, None);
    /// # Ok(())
    /// # }
    /// ```
    pub fn election(&self, name: impl IntoBytes) -> Election {
        Election { client: self.clone(), name: name.into_bytes() }
    }
}

/// See [`Client::election`].
#[derive(Clone, Debug)]
pub struct Election {
    client: Client,
    name: Bytes,
}

impl Election {
    /// Waits to become the leader, in the order of arrival, and publishes `value` then. The guard
    /// is the leadership: its token numbers the term, and releasing it resigns.
    pub fn campaign(&self, value: impl IntoBytes) -> Acquire<'_> {
        self.client.lock(self.name.clone()).value(value)
    }

    /// The present leader, if there is one. One that has died is shown until its TTL has run.
    pub async fn leader(&self) -> Result<Option<Holder>> {
        self.leader_after(None).await
    }

    /// Follows the leader, without campaigning or polling.
    pub fn observe(&self) -> Observer {
        // The cluster holds each reply back for a while, which a short timeout would not allow.
        let client = self.client.with_timeout(self.client.wire.timeout().max(DEFAULT_TIMEOUT));
        Observer { election: Self { client, name: self.name.clone() }, token: None }
    }

    async fn leader_after(&self, token: Option<u64>) -> Result<Option<Holder>> {
        let lock = self.client.describe_lock_after(self.name.clone(), token).await?;
        Ok(lock.and_then(|lock| lock.holders.into_iter().next()).filter(|first| !first.broken))
    }
}

/// See [`Election::observe`].
#[derive(Debug)]
pub struct Observer {
    election: Election,
    /// Of the leader last returned, or 0 for none.
    token: Option<u64>,
}

impl Observer {
    /// The first call returns the present leader. Each later one waits, through any outage, until
    /// that is another, or `None` for no leader. Leaders that came and went in between are
    /// skipped. Cancelling it is safe.
    pub async fn next(&mut self) -> Result<Option<Holder>> {
        loop {
            match self.election.leader_after(self.token).await {
                Ok(leader) => {
                    let token = Some(leader.as_ref().map_or(0, |leader| leader.token));
                    if std::mem::replace(&mut self.token, token) != token {
                        return Ok(leader);
                    }
                }
                Err(error)
                    if self.token.is_some()
                        && matches!(error.code(), ErrorCode::Unavailable | ErrorCode::Busy)
                        && self.election.client.wire.is_running() => {}
                Err(error) => return Err(error),
            }
        }
    }
}
