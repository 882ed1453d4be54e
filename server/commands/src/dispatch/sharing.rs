//! What keeps connections that share a transaction from sharing each other's troubles.
//!
//! They share one only if its primary is a shard that each of them needs anyway. Any other shard gets
//! little time. If that runs out, nothing has been decided, and each connection goes on alone.

use std::time::Duration;

use prost::Message;
use ringkeep_proto::v1::{Operation, Outcome, operation::Kind};
use ringkeep_routing::commit::{Finish, Shards};
use ringkeep_routing::work;

/// For telling shards of an abort, when the one that caused it will not answer.
const ABORT_TIMEOUT: Duration = Duration::from_millis(100);
/// Large calls get more time.
const BYTES_PER_EXTRA_US: usize = 10;

/// Shards, of which only the primary may take long.
#[derive(Clone)]
pub struct Impatient<S> {
    pub shards: S,
    pub primary: u32,
    pub timeout: Duration,
}

impl<S: Shards> Shards for Impatient<S> {
    fn count(&self) -> u32 {
        self.shards.count()
    }

    fn now(&self) -> Duration {
        self.shards.now()
    }

    fn stopwatch(&self) -> Duration {
        self.shards.stopwatch()
    }

    fn random(&self) -> u64 {
        self.shards.random()
    }

    fn sleep(&self, span: Duration) -> impl Future<Output = ()> {
        self.shards.sleep(span)
    }

    fn call_all(
        &self,
        calls: Vec<(u32, Operation)>,
        deadline: Duration,
    ) -> impl Future<Output = Vec<Outcome>> {
        let bytes: usize =
            calls.iter().map(|(_, call)| call.encoded_len() + work::extra_bytes(call)).sum();
        let timeout = match calls.first().and_then(|(_, call)| call.kind.as_ref()) {
            _ if calls.iter().all(|&(shard, _)| shard == self.primary) => Duration::MAX,
            Some(Kind::Finish(_)) => ABORT_TIMEOUT,
            _ => self.timeout + Duration::from_micros((bytes / BYTES_PER_EXTRA_US) as u64),
        };
        self.shards.call_all(calls, deadline.min(self.now().saturating_add(timeout)))
    }

    fn finish_later(&self, finish: Finish) {
        self.shards.finish_later(finish);
    }

    fn note_finished(&self, primary: u32, attempt: u64) {
        self.shards.note_finished(primary, attempt);
    }

    fn take_finished(&self, primary: u32) -> Vec<u64> {
        self.shards.take_finished(primary)
    }
}
