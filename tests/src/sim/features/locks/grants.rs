//! What a shard's revisions say about one lock: tokens, the queue's order, and fenced writes.

use std::collections::BTreeMap;

use bytes::Bytes;
use ringkeep_proto::v1::{ClaimRequest, Terms};

use crate::sim::Checked;

/// More than the shared holders that any workload has.
const LOCK_CAPACITY: u32 = 1_000;

#[derive(Default)]
pub struct Grants {
    capacity: u32,
    /// By token.
    holds: BTreeMap<u64, Granted>,
    /// The revision of each claim's grant, by that of its arrival.
    turns: BTreeMap<u64, u64>,
    /// The highest version written with each token.
    writes: BTreeMap<u64, u64>,
}

struct Granted {
    weight: u32,
    lease_id: u64,
    claim_id: u64,
    owner: Bytes,
}

pub fn capacity(terms: &Terms) -> u32 {
    if terms.size == 0 { LOCK_CAPACITY } else { terms.size }
}

pub fn weight(terms: &Terms) -> u32 {
    if terms.size == 0 && !terms.shared { LOCK_CAPACITY } else { terms.permits.max(1) }
}

impl Grants {
    /// Returns whether the claim has re-entered another's hold.
    pub fn granted(&mut self, claim: &ClaimRequest, token: u64) -> Checked<bool> {
        let terms = claim.terms.clone().unwrap_or_default();
        let (lease_id, claim_id, weight) = (claim.lease_id, claim.claim_id, weight(&terms));
        self.capacity = capacity(&terms);
        let first = Granted { weight, lease_id, claim_id, owner: terms.owner.clone() };
        let hold = self.holds.entry(token).or_insert(first);
        hold.weight = hold.weight.max(weight);
        let same_owner = !terms.owner.is_empty() && hold.owner == terms.owner;
        if hold.lease_id != lease_id || (hold.claim_id != claim_id && !same_owner) {
            return Err(format!("token {token} was granted twice, the second time to {claim:?}"));
        }
        Ok(hold.claim_id != claim_id)
    }

    pub fn took_turn(&mut self, arrived: u64, granted: u64) {
        self.turns.insert(arrived, granted);
    }

    pub fn written(&mut self, token: u64, version: u64) {
        let highest = self.writes.entry(token).or_default();
        *highest = version.max(*highest);
    }

    pub fn highest_token(&self) -> u64 {
        self.holds.last_key_value().map_or(0, |(&token, _)| token)
    }

    pub fn tokens_from(&self, token: u64) -> impl Iterator<Item = u64> {
        self.holds.range(token..).map(|(&token, _)| token)
    }

    /// Whether these distinct tokens may be held at once.
    pub fn fit(&self, tokens: impl IntoIterator<Item = u64>) -> bool {
        tokens.into_iter().map(|token| self.holds[&token].weight).sum::<u32>() <= self.capacity
    }

    pub fn check(&self) -> Checked {
        for (first, second) in self.turns.iter().zip(self.turns.iter().skip(1)) {
            if first.1 >= second.1 {
                return Err(format!("{second:?} passed {first:?} in the queue (arrival, grant)"));
            }
        }
        for (&token, &version) in &self.writes {
            // A hold that was written under lasted from its token to that version.
            let mut later = self.tokens_from(token + 1).take_while(|&later| later < version);
            if let Some(later) = later.find(|&later| !self.fit([token, later])) {
                return Err(format!(
                    "a write fenced by {token} was applied at {version}, after the grant of {later}"
                ));
            }
        }
        Ok(())
    }
}
