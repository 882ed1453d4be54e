//! The last step of an attempt: telling its participants the verdict.

use std::collections::BTreeSet;
use std::time::Duration;

use ringkeep_proto::v1::{FinishRequest, Verdict};

use super::Shards;

/// A shard that takes longer is finished by its node.
const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Finish {
    pub(super) attempt: u64,
    pub(super) primary: u32,
    pub(super) participants: BTreeSet<u32>,
    pub(super) verdict: Verdict,
}

impl Finish {
    pub async fn run(self, shards: &impl Shards) {
        self.run_in_rounds(shards, usize::MAX, TIMEOUT).await;
    }

    /// For a transaction of which each shard has much to do.
    pub(super) async fn run_one_by_one(self, shards: &impl Shards) {
        self.run_in_rounds(shards, 1, 3 * TIMEOUT).await;
    }

    async fn run_in_rounds(self, shards: &impl Shards, at_once: usize, timeout: Duration) {
        let request = FinishRequest { attempt: self.attempt, verdict: self.verdict.into() };
        let mut outcomes = Vec::new();
        for round in Vec::from_iter(&self.participants).chunks(at_once) {
            let calls = round.iter().map(|&&shard| (shard, request.into())).collect();
            outcomes.extend(shards.call_all(calls, shards.now() + timeout).await);
        }
        let has_decision = self.verdict != Verdict::Aborted && !self.participants.is_empty();
        if has_decision && outcomes.iter().all(|outcome| outcome.error().is_none()) {
            shards.note_finished(self.primary, self.attempt);
        }
    }
}
