//! Prefix scans. Keys are spread over shards by hash, so a page in byte order needs a sorted part
//! from every shard that can hold the prefix. `merge` joins the parts, and `token` encodes where
//! the next page starts. A key that is present for the whole of a scan must appear exactly once.

mod merge;
#[cfg(test)]
mod tests;
mod token;

use ringkeep_proto::v1;

use crate::WireClient;

impl WireClient {
    /// Validates a scan, and returns its next page.
    pub async fn forward_scan(
        &self,
        request: v1::ScanRequest,
    ) -> Result<v1::ScanResponse, v1::Error> {
        // One deadline for the page, which may take two rounds of calls.
        let (driver, deadline) = (&*self.driver, self.deadline());
        let ask = move |shard, part: v1::ScanShardRequest| async move {
            driver.call(self.submission(part.into(), shard, deadline)).await.try_into()
        };
        merge::page(driver.cluster_id, driver.shards, request, ask).await
    }
}
