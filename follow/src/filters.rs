//! Builds the rules' Bloom filters from their tables, and vouches for them while they are current.
//!
//! A build starts before its snapshot is taken. A row that the snapshot lacks is added from the log
//! later than that, and so reaches the build. A gap deletes the filter, which also ends a build.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use ringkeep_proto::limits::MAX_KEY_BYTES;
use tokio::time::sleep;

use crate::database::Database;
use crate::invalidate::Invalidator;
use crate::rules::Filter;

/// With the next, how long a filter can call a committed row absent.
const MAX_LAG: Duration = Duration::from_secs(1);
const VOUCHED_FOR: Duration = Duration::from_secs(2);
const VOUCH_EVERY: Duration = Duration::from_millis(500);
/// A build has room for twice its table's rows, and at least this many.
const MIN_CAPACITY: u64 = 10_000;
/// After a build, the table is left alone for so many times as long as that took.
const REST_FACTOR: u32 = 4;

pub async fn keep(
    invalidator: &Invalidator,
    database: &dyn Database,
    rules: impl Iterator<Item = usize>,
) -> Infallible {
    let filters =
        rules.filter_map(|rule| Some((rule, invalidator.rules.all[rule].filter.as_ref()?)));
    let keepers = filters.map(|(rule, filter)| Keeper { invalidator, database, rule, filter });
    join_all(keepers.map(async |keeper| tokio::join!(keeper.build_when_due(), keeper.vouch())))
        .await;
    std::future::pending().await
}

struct Keeper<'a> {
    invalidator: &'a Invalidator,
    database: &'a dyn Database,
    rule: usize,
    filter: &'a Filter,
}

impl Keeper<'_> {
    async fn vouch(&self) {
        loop {
            if self.invalidator.progress.is_within(MAX_LAG, Instant::now()) {
                // If this fails, the filter is bypassed. One that came late would vouch for too long.
                let client = self.invalidator.client.with_timeout(VOUCH_EVERY);
                let _ = client.bloom_filter(self.filter.name.clone()).vouch(VOUCHED_FOR).await;
            }
            sleep(VOUCH_EVERY).await;
        }
    }

    async fn build_when_due(&self) {
        loop {
            let began = Instant::now();
            if let Err(error) = self.build().await {
                let name = &self.filter.name;
                self.invalidator
                    .progress
                    .note_problem(format!("cannot build the filter {name:?}: {error:#}"));
            }
            sleep(VOUCH_EVERY.max(REST_FACTOR * began.elapsed())).await;
        }
    }

    async fn build(&self) -> Result<()> {
        let Filter { name, item, error_rate } = self.filter;
        let handle = self.invalidator.client.bloom_filter(name.clone());
        if handle
            .info()
            .await?
            .is_some_and(|info| info.needs_vouching && info.items <= info.capacity)
        {
            return Ok(());
        }
        let capacity = MIN_CAPACITY.max(2 * self.database.count_rows(self.rule).await?);
        let build = handle.rebuild_vouched(capacity, *error_rate).await?;
        let (mut pages, mut count) = (self.database.list_rows(self.rule).await?, 0);
        while let Some(rows) = pages.try_next().await? {
            let mut items = Vec::new();
            for row in &rows {
                let Ok(item) = item.render(row) else {
                    anyhow::bail!("a column has no one spelling")
                };
                items.extend(item.filter(|item| item.len() <= MAX_KEY_BYTES));
            }
            count += items.len();
            build.add_many(items).await?;
        }
        build.finish().await?;
        tracing::info!("built the filter {name:?} from {count} rows");
        Ok(())
    }
}
