//! Splits a transaction into a part for each shard, and makes one response of the parts' votes.

use std::collections::BTreeMap;

use prost::Message;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::slot::{shard_of, shards_of_prefix};
use ringkeep_proto::v1::{self, Error, ErrorCode, Operation, TxnRequest, TxnResponse, Vote};

pub struct Parts {
    pub by_shard: BTreeMap<u32, TxnRequest>,
    /// Of the success branch, and of the failure branch.
    steps: [Vec<OperationPart>; 2],
}

/// One shard's share of an operation.
struct OperationPart {
    shard: u32,
    /// Its outcome is the operation's.
    is_last: bool,
}

pub type Votes = BTreeMap<u32, Vote>;

impl Parts {
    /// Of guards, operations and elements.
    pub fn items(&self) -> usize {
        self.by_shard.values().map(crate::work::items_of).sum()
    }

    /// `request` is valid.
    pub fn split(request: TxnRequest, shards: u32) -> Result<Self, Error> {
        let TxnRequest { guards, success, failure, fence, range_guards } = request;
        let mut by_shard: BTreeMap<u32, TxnRequest> = BTreeMap::new();
        if let Some(fence) = fence {
            let shard = shard_of(&fence.name, shards);
            by_shard.entry(shard).or_default().fence = Some(fence);
        }
        for guard in guards {
            by_shard.entry(shard_of(&guard.key, shards)).or_default().guards.push(guard);
        }
        for mut guard in range_guards {
            let mut keys: BTreeMap<u32, Vec<_>> = BTreeMap::new();
            for key in std::mem::take(&mut guard.keys) {
                keys.entry(shard_of(&key, shards)).or_default().push(key);
            }
            for shard in shards_of_prefix(&guard.prefix, shards) {
                let own = v1::RangeGuard {
                    keys: keys.remove(&shard).unwrap_or_default(),
                    ..guard.clone()
                };
                by_shard.entry(shard).or_default().range_guards.push(own);
            }
        }
        let mut steps = [Vec::new(), Vec::new()];
        for (branch, operations) in [success, failure].into_iter().enumerate() {
            let mut add = |shard: u32, operation: Operation, is_last: bool| {
                let part = by_shard.entry(shard).or_default();
                if branch == 0 { &mut part.success } else { &mut part.failure }.push(operation);
                steps[branch].push(OperationPart { shard, is_last });
            };
            for mut operation in operations {
                if let Some(fence) = operation.take_fence() {
                    let shard = shard_of(&fence.name, shards);
                    add(shard, v1::CheckFenceRequest { fence: Some(fence) }.into(), false);
                }
                match operation.touch().filter(|touch| touch.is_prefix) {
                    None => add(operation.shard(shards)?.unwrap_or(0), operation, true),
                    Some(prefix) => {
                        let all = shards_of_prefix(prefix.key, shards);
                        all.clone().for_each(|s| add(s, operation.clone(), s + 1 == all.end));
                    }
                }
            }
        }
        Ok(Self { by_shard, steps })
    }

    /// Once a guard has failed, nothing else can change the response.
    pub fn ends_at_failed_guard(&self) -> bool {
        self.by_shard.values().all(|part| part.failure.is_empty() && part.fence.is_none())
    }

    pub fn merge(&self, votes: Votes) -> Result<TxnResponse, Error> {
        let succeeded = votes.values().all(|vote| vote.guards_hold);
        let branch = |vote: Vote| if succeeded { vote.success } else { vote.failure }.into_iter();
        let mut given: BTreeMap<_, _> =
            votes.into_iter().map(|(s, vote)| (s, branch(vote))).collect();
        let mut outcomes = Vec::new();
        for step in &self.steps[usize::from(!succeeded)] {
            let outcome = given.get_mut(&step.shard).and_then(Iterator::next).ok_or_else(|| {
                Error::new(ErrorCode::OutcomeUnknown, "a shard's vote does not match its part")
            })?;
            if let Some(error) = outcome.error() {
                return Err(error.clone());
            }
            outcomes.extend(step.is_last.then_some(outcome));
        }
        Ok(TxnResponse { succeeded, outcomes })
    }
}

/// The bytes that a branch's outcomes leave for the primary's, or `None` if one is an error.
pub fn room_after<'a>(mut outcomes: impl Iterator<Item = &'a v1::Outcome>) -> Option<u32> {
    outcomes.try_fold(MAX_REQUEST_BYTES as u32, |room, outcome| {
        outcome.error().is_none().then(|| room.saturating_sub(outcome.encoded_len() as u32))
    })
}
