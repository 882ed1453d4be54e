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
        let request = FinishRequest { attempt: self.attempt, verdict: self.verdict.into() };
        let calls = self.participants.iter().map(|&shard| (shard, request.into())).collect();
        let outcomes = shards.call_all(calls, shards.now() + TIMEOUT).await;
        let has_decision = self.verdict != Verdict::Aborted && !self.participants.is_empty();
        if has_decision && outcomes.iter().all(|outcome| outcome.error().is_none()) {
            shards.note_finished(self.primary, self.attempt);
        }
    }
}
