//! Sends a batch to the cluster.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use ringkeep_client::{Cache, Client, Result};

use crate::batch::{Batch, Target};
use crate::progress::Progress;
use crate::rules::Rules;

const RETRY_AFTER: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Invalidator {
    pub rules: Arc<Rules>,
    /// In the filters' namespace.
    pub client: Client,
    pub cache: Cache,
    pub progress: Arc<Progress>,
}

pub async fn cache_of(rules: &Rules, client: &Client) -> Result<Cache> {
    rules
        .cache
        .iter()
        .fold(Cache::builder(client), |builder, name| builder.namespace(name))
        .build()
        .await
}

impl Invalidator {
    /// Returns once all of it is acknowledged. Starting the log again instead could keep a large
    /// transaction from ever ending.
    pub async fn apply(&self, mut batch: Batch) {
        while let Err(error) = self.attempt(&mut batch).await {
            self.progress.note_problem(format!("cannot invalidate: {error}"));
            tokio::time::sleep(RETRY_AFTER).await;
        }
        self.progress.note_rows(batch.rows);
        for (&rule, cause) in &batch.gaps {
            let rule = &self.rules.all[rule];
            self.progress.note_gap(format!(
                "invalidated all that the rule for {} on line {} covers, since {cause}",
                rule.table, rule.line
            ));
        }
    }

    /// Takes out of the batch what is done.
    async fn attempt(&self, batch: &mut Batch) -> Result<()> {
        // Filters come first, or a reader could miss the cache and still be told "absent".
        let filter = |&rule: &usize| {
            Some(self.client.bloom_filter(self.rules.all[rule].filter.as_ref()?.name.clone()))
        };
        let deletes = batch.spoiled_filters.iter().filter_map(filter);
        try_join_all(deletes.map(async |filter| filter.delete().await)).await?;
        batch.spoiled_filters.clear();
        let adds = batch
            .items
            .iter()
            .filter_map(|(rule, items)| Some((filter(rule)?, Vec::from_iter(items.clone()))));
        try_join_all(adds.map(async |(filter, items)| filter.add_many(items).await)).await?;
        batch.items.clear();

        let mut failure = Ok(());
        for (&delay, targets) in &mut batch.targets {
            let cache = self.cache.with_repeat_after(delay);
            let sent = join_all(targets.clone().into_iter().map(async |target| match target {
                Target::Key(key) => cache.invalidate(key).await,
                Target::Tag(tag) => cache.invalidate_tag(tag).await,
                Target::Prefix(prefix) => cache.invalidate_prefix(prefix).await,
                Target::Everything => cache.invalidate_all().await,
            }));
            let mut results = sent.await.into_iter();
            targets.retain(|_| {
                results.next().and_then(Result::err).map(|error| failure = Err(error)).is_some()
            });
        }
        failure
    }
}
