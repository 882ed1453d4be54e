//! Checking a claim on a lock, and listing the locks of all shards.

use bytes::Bytes;
use futures_util::future::try_join_all;
use ringkeep_proto::limits::DEFAULT_PAGE_ITEMS;
use ringkeep_proto::slot::{shard_of, shards_of_prefix};
use ringkeep_proto::v1::{self, Terms};

use crate::WireClient;

impl WireClient {
    /// Validates a claim that has no lease yet, and finds its shard.
    pub fn check_claim(
        &self,
        namespace: &str,
        name: &Bytes,
        terms: &Terms,
    ) -> Result<u32, v1::Error> {
        let (namespace, terms) = (namespace.to_owned(), Some(terms.clone()));
        let claim = v1::ClaimRequest {
            namespace,
            name: name.clone(),
            lease_id: 1,
            claim_id: 1,
            terms,
            wait: true,
        };
        v1::Operation::from(claim).validate()?;
        Ok(shard_of(name, self.driver.shards))
    }

    /// Merges a page from every shard, up to the first name that any of them has not reached.
    pub async fn forward_list_locks(
        &self,
        request: v1::ListLocksRequest,
    ) -> Result<v1::ListLocksResponse, v1::Error> {
        v1::Operation::from(request.clone()).validate()?;
        let limit = if request.limit == 0 { DEFAULT_PAGE_ITEMS } else { request.limit };
        let shards = shards_of_prefix(&request.prefix, self.driver.shards);
        let part = v1::ListLocksRequest { limit: limit.div_ceil(shards.len() as u32), ..request };
        let ask = |shard| self.call_shard::<v1::ListLocksResponse>(shard, part.clone().into());
        let pages = try_join_all(shards.map(ask)).await?;
        let mut next_name = pages.iter().filter_map(|page| page.next_name.clone()).min();
        let mut locks: Vec<_> = pages.into_iter().flat_map(|page| page.locks).collect();
        locks.retain(|lock| next_name.as_ref().is_none_or(|next| lock.name < next));
        locks.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        next_name = locks.get(limit as usize).map(|lock| lock.name.clone()).or(next_name);
        locks.truncate(limit as usize);
        Ok(v1::ListLocksResponse { locks, next_name })
    }
}
