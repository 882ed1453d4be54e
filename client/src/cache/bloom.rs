//! Bloom filters that the cluster keeps.

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::limits::MAX_BLOOM_ITEMS;
use ringkeep_proto::v1;

use crate::{Client, IntoBytes, Result};

const DEFAULT_LONGEST_WRITE: Duration = Duration::from_secs(10);

impl Client {
    /// A Bloom filter in the client's namespace. Until it is first [built](BloomFilter::rebuild),
    /// it says that every item may be present. It is never evicted, and clashes with no key.
    pub fn bloom_filter(&self, name: impl IntoBytes) -> BloomFilter {
        BloomFilter {
            client: self.clone(),
            name: name.into_bytes(),
            longest_write: DEFAULT_LONGEST_WRITE,
        }
    }
}

/// A set that can tell for sure only that an item is absent. See [`Client::bloom_filter`].
#[derive(Clone, Debug)]
pub struct BloomFilter {
    client: Client,
    name: Bytes,
    longest_write: Duration,
}

/// What tells a filter from the others in its cluster.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FilterName {
    pub namespace: String,
    pub name: Bytes,
}

impl FilterName {
    pub fn on(self, client: &Client) -> BloomFilter {
        client.with_namespace(self.namespace).bloom_filter(self.name)
    }
}

/// See [`BloomFilter::info`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BloomInfo {
    /// How many items it was built for.
    pub capacity: u64,
    /// The share of absent items that it lets through, at most, while it is within its capacity.
    pub error_rate: f64,
    /// About how many distinct items it has. Past the capacity, rebuild it larger.
    pub items: u64,
    /// The size of its bits.
    pub bytes: u64,
    /// It was made by [`BloomFilter::rebuild_vouched`].
    pub needs_vouching: bool,
}

fn chunks(items: impl IntoIterator<Item = impl IntoBytes>) -> impl Iterator<Item = Vec<Bytes>> {
    let mut items = items.into_iter().map(IntoBytes::into_bytes);
    std::iter::from_fn(move || {
        Some(Vec::from_iter(items.by_ref().take(MAX_BLOOM_ITEMS))).filter(|chunk| !chunk.is_empty())
    })
}

impl BloomFilter {
    /// The longest time from an [`add`](Self::add) to the commit of its row; 10 s unless set.
    #[must_use]
    pub fn longest_write(self, longest_write: Duration) -> Self {
        Self { longest_write, ..self }
    }

    /// Starts a build that replaces the filter when it is [finished](BloomBuild::finish). The old
    /// one answers until then, and every `add` from now on goes to both. List the rows only after
    /// this has returned: it waits until those of earlier adds are [committed](Self::longest_write).
    ///
    /// `error_rate` is a share, such as 0.01. A later rebuild makes this one fail with `StaleToken`.
    pub async fn rebuild(&self, capacity: u64, error_rate: f64) -> Result<BloomBuild> {
        let started = self.start(capacity, error_rate, false).await?;
        let quiet = Duration::from_millis(started.quiet_ms);
        tokio::time::sleep(self.longest_write.saturating_sub(quiet)).await;
        Ok(BloomBuild { filter: self.clone(), id: started.build })
    }

    /// As [`rebuild`](Self::rebuild), for a program that adds items only after their commits, as
    /// `ringkeep follow` does. The filter calls nothing absent unless it is [vouched](Self::vouch) for.
    pub async fn rebuild_vouched(&self, capacity: u64, error_rate: f64) -> Result<BloomBuild> {
        Ok(BloomBuild {
            filter: self.clone(),
            id: self.start(capacity, error_rate, true).await?.build,
        })
    }

    async fn start(
        &self,
        capacity: u64,
        error_rate: f64,
        needs_vouching: bool,
    ) -> Result<v1::StartBloomBuildResponse> {
        let (namespace, name) = (self.client.wire_namespace(), self.name.clone());
        let request =
            v1::StartBloomBuildRequest { namespace, name, capacity, error_rate, needs_vouching };
        Ok(self.client.wire.forward(request.into()).await.try_into()?)
    }

    /// Lets a filter that needs vouching call items absent for this long.
    pub async fn vouch(&self, span: Duration) -> Result<()> {
        let (namespace, name) = (self.client.wire_namespace(), self.name.clone());
        let ttl_ms = span.as_millis().try_into().unwrap_or(u32::MAX);
        let request = v1::VouchForBloomRequest { namespace, name, ttl_ms };
        v1::VouchForBloomResponse::try_from(self.client.wire.forward(request.into()).await)?;
        Ok(())
    }

    /// Adds an item. Do it before its row is committed, so that no reader is told "absent" after.
    pub async fn add(&self, item: impl IntoBytes) -> Result<()> {
        self.add_many([item]).await
    }

    /// Adds any number of items. After an error some may have been added, and a repeat is harmless.
    pub async fn add_many(&self, items: impl IntoIterator<Item = impl IntoBytes>) -> Result<()> {
        self.add_to(0, items).await
    }

    async fn add_to(
        &self,
        build: u64,
        items: impl IntoIterator<Item = impl IntoBytes>,
    ) -> Result<()> {
        for items in chunks(items) {
            let (namespace, name) = (self.client.wire_namespace(), self.name.clone());
            let request =
                v1::AddToBloomRequest { namespace, name, items, build, ..Default::default() };
            v1::AddToBloomResponse::try_from(self.client.wire.forward(request.into()).await)?;
        }
        Ok(())
    }

    /// False only if the item was never added.
    pub async fn may_contain(&self, item: impl IntoBytes) -> Result<bool> {
        Ok(self.may_contain_many([item]).await? != [false])
    }

    /// As [`may_contain`](Self::may_contain), for each item in order.
    pub async fn may_contain_many(
        &self,
        items: impl IntoIterator<Item = impl IntoBytes>,
    ) -> Result<Vec<bool>> {
        let mut answers = Vec::new();
        for items in chunks(items) {
            answers.extend(self.test(items).await?.absent.into_iter().map(|absent| !absent));
        }
        Ok(answers)
    }

    /// `None` if it has not been built.
    pub async fn info(&self) -> Result<Option<BloomInfo>> {
        let show = |v1::BloomInfo { capacity, error_rate, items, bytes, needs_vouching }| {
            BloomInfo { needs_vouching, capacity, error_rate, items, bytes }
        };
        Ok(self.test(Vec::new()).await?.info.map(show))
    }

    /// Deletes the filter and any unfinished build, and returns whether there was either.
    pub async fn delete(&self) -> Result<bool> {
        let request = v1::DeleteBloomRequest {
            namespace: self.client.wire_namespace(),
            name: self.name.clone(),
        };
        Ok(v1::DeleteBloomResponse::try_from(self.client.wire.forward(request.into()).await)?
            .deleted)
    }

    async fn test(&self, items: Vec<Bytes>) -> Result<v1::TestBloomResponse> {
        Ok(self.client.wire.forward(self.test_request(items)).await.try_into()?)
    }

    pub(crate) fn test_request(&self, items: Vec<Bytes>) -> v1::Operation {
        v1::TestBloomRequest {
            namespace: self.client.wire_namespace(),
            name: self.name.clone(),
            items,
        }
        .into()
    }

    pub(crate) fn full_name(&self) -> FilterName {
        FilterName { namespace: self.client.namespace().into(), name: self.name.clone() }
    }

    pub(crate) fn is_of(&self, client: &Client) -> bool {
        self.client.wire.cluster_id() == client.wire.cluster_id()
    }
}

/// A filter's replacement. If it is dropped unfinished, the old filter stays.
#[derive(Debug)]
#[must_use = "a build has no effect until it is finished"]
pub struct BloomBuild {
    filter: BloomFilter,
    id: u64,
}

impl BloomBuild {
    /// Adds the items of rows that exist.
    pub async fn add_many(&self, items: impl IntoIterator<Item = impl IntoBytes>) -> Result<()> {
        self.filter.add_to(self.id, items).await
    }

    /// Replaces the filter with this build, in one step.
    pub async fn finish(self) -> Result<()> {
        let BloomFilter { client, name, .. } = self.filter;
        let request = v1::FinishBloomBuildRequest {
            namespace: client.wire_namespace(),
            name,
            build: self.id,
        };
        v1::FinishBloomBuildResponse::try_from(client.wire.forward(request.into()).await)?;
        Ok(())
    }
}
