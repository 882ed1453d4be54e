//! Gets what a draft lacks from the shards, for a pass on this task or on a thread of its own.

use std::sync::mpsc::{SyncSender, sync_channel};

use ringkeep_proto::NeedsLevel;
use ringkeep_proto::v1::{Error, TxnRequest};
use ringkeep_routing::commit::{Coordinator, Shards};
use tokio::sync::mpsc::UnboundedSender;

use crate::draft::{Fetched, Source, Wants};

pub struct Fetcher<S> {
    pub coordinator: Coordinator<S>,
    pub only_reads: bool,
    pub feature_level: u32,
}

/// A leader of an older release would drop what it does not know, and has lower limits.
pub fn check(request: &TxnRequest, feature_level: u32) -> Result<(), Error> {
    request.check_level(feature_level)?;
    if feature_level > 1 { request.validate_large() } else { request.validate() }
}

impl<S: Shards> Fetcher<S> {
    pub async fn fetch(&mut self, Wants { prefixes, reads }: Wants) -> Result<Fetched, Error> {
        let mut fetched = Fetched::default();
        for prefix in prefixes {
            let items =
                Box::pin(self.coordinator.list(&prefix.namespace, &prefix.name, true)).await?;
            fetched.lists.push(items.into_iter().map(|item| item.key).collect());
        }
        if reads.is_empty() {
            return Ok(fetched);
        }
        let request = TxnRequest { success: reads, ..Default::default() };
        check(&request, self.feature_level)?;
        let is_single = request.success.len() == 1;
        // Its commit checks a writer's reads anyway, and a reader's pins keep them as they are.
        let is_together = self.only_reads && !self.coordinator.has_pins();
        fetched.is_atomic = is_together || is_single;
        fetched.outcomes = if is_together {
            Box::pin(self.coordinator.run(request)).await?.outcomes
        } else {
            Box::pin(self.coordinator.read_by_shard(request)).await?
        };
        Ok(fetched)
    }
}

/// What a thread wants, and where the answer goes.
pub type Ask = (Wants, SyncSender<Result<Fetched, Error>>);

/// Blocks its thread while the task that has the [`Fetcher`] fetches for it.
pub struct Blocking(pub UnboundedSender<Ask>);

impl Source for Blocking {
    fn is_remote(&self) -> bool {
        true
    }

    fn fetch(&mut self, wants: Wants) -> Result<Fetched, Error> {
        let (answer, answered) = sync_channel(1);
        // If the task is gone, so is `answer`.
        let _ = self.0.send((wants, answer));
        answered.recv().map_err(|_| Error::stopping())?
    }
}
