//! What a node knows of its neighbours, apart from their clocks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::wire::{Health, Hello};

/// Several pings. A member that is silent for longer counts as down.
const DOWN_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Peers(BTreeMap<u64, Peer>);

struct Peer {
    /// Or when it became known, which gives a new member the benefit of the doubt.
    heard_at: Duration,
    up_since: Duration,
    hello: Hello,
}

impl Peers {
    pub fn set(&mut self, node_ids: impl Iterator<Item = u64>, now: Duration) {
        let mut known = std::mem::take(&mut self.0);
        let new = || Peer { heard_at: now, up_since: Duration::MAX, hello: Hello::default() };
        self.0 = node_ids.map(|id| (id, known.remove(&id).unwrap_or_else(new))).collect();
    }

    pub fn hear(&mut self, node_id: u64, hello: Hello, now: Duration) {
        let Some(peer) = self.0.get_mut(&node_id) else { return };
        if now > peer.heard_at + DOWN_AFTER || peer.up_since > now {
            peer.up_since = now;
        }
        if !peer.hello.release.is_empty() && peer.hello.release != hello.release {
            tracing::info!(peer = ?hello.address, release = ?hello.release, "a peer runs another release now");
        }
        (peer.heard_at, peer.hello) = (now, hello);
    }

    pub fn is_down(&self, node_id: u64, now: Duration) -> bool {
        self.0.get(&node_id).is_some_and(|peer| now > peer.heard_at + DOWN_AFTER)
    }

    /// Unlike a member that is not down, one that has never spoken is not heard.
    pub fn is_heard(&self, node_id: u64, now: Duration) -> bool {
        self.0.get(&node_id).is_some_and(|peer| peer.up_since <= now) && !self.is_down(node_id, now)
    }

    pub fn is_stopping(&self, node_id: u64) -> bool {
        self.0.get(&node_id).is_some_and(|peer| peer.hello.stopping)
    }

    pub fn health(&self, node_id: u64, now: Duration) -> Option<&Health> {
        self.0.get(&node_id).filter(|peer| now <= peer.heard_at + DOWN_AFTER)?.hello.health.as_ref()
    }

    pub fn down(&self, now: Duration) -> BTreeSet<u64> {
        self.down_for(Duration::ZERO, now)
    }

    pub fn down_for(&self, span: Duration, now: Duration) -> BTreeSet<u64> {
        self.those(|peer| now.saturating_sub(peer.heard_at) > span.max(DOWN_AFTER))
    }

    pub fn up_for(&self, span: Duration, now: Duration) -> BTreeSet<u64> {
        self.those(|peer| {
            now <= peer.heard_at + DOWN_AFTER && now.saturating_sub(peer.up_since) >= span
        })
    }

    /// The level that each agrees to. One that is away or stopping agrees to none, since it may come
    /// back with an older release.
    pub fn levels_offered(&self, now: Duration) -> impl Iterator<Item = u32> {
        let is_there = move |peer: &Peer| now <= peer.heard_at + DOWN_AFTER && !peer.hello.stopping;
        self.0.values().map(move |peer| if is_there(peer) { peer.hello.feature_level } else { 0 })
    }

    fn those(&self, test: impl Fn(&Peer) -> bool) -> BTreeSet<u64> {
        self.0.iter().filter(|(_, peer)| test(peer)).map(|(&id, _)| id).collect()
    }
}
