//! Namespaces' settings and usage, which every shard has a part of.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use ringkeep_proto::v1::{self, NamespaceSettings};
use ringkeep_proto::{CACHE_NAMESPACE, DEFAULT_NAMESPACE};

use crate::WireClient;

impl WireClient {
    /// Once shard 0 has the settings, its leader brings them to any shard that this call misses.
    pub async fn forward_set_namespace(
        &self,
        request: v1::SetNamespaceRequest,
    ) -> Result<v1::SetNamespaceResponse, v1::Error> {
        if request.version != 0 {
            return Err(v1::Error::invalid("the cluster draws the version; leave it out"));
        }
        let first = v1::Operation::from(request.clone());
        first.validate()?;
        let response: v1::SetNamespaceResponse = self.call_shard(0, first).await?;
        let rest = v1::SetNamespaceRequest { version: response.version, ..request }.into();
        self.write_to_shards(1..self.driver.shards, rest, "other shards' settings").await.map_err(
            |error| {
                let message = format!(
                    "the settings are recorded, and will reach each shard once it serves: {error}"
                );
                v1::Error::new(v1::ErrorCode::OutcomeUnknown, message)
            },
        )?;
        Ok(response)
    }

    pub async fn forward_list_namespaces(&self) -> Result<v1::ListNamespacesResponse, v1::Error> {
        let read = |shard| self.call_shard(shard, v1::ReadUsageRequest::default().into());
        let reports: Vec<v1::ReadUsageResponse> =
            try_join_all((0..self.driver.shards).map(read)).await?;
        let mut all = BTreeMap::new();
        for name in [DEFAULT_NAMESPACE, CACHE_NAMESPACE] {
            let settings = Some(NamespaceSettings::initial(name));
            all.insert(
                name.to_owned(),
                (0, v1::Namespace { name: name.into(), settings, ..Default::default() }),
            );
        }
        for usage in reports.into_iter().flat_map(|report| report.namespaces) {
            let part = usage.namespace.unwrap_or_default();
            let (version, sum) = all.entry(part.name.clone()).or_default();
            let settings = if usage.version >= *version { part.settings } else { sum.settings };
            *version = usage.version.max(*version);
            *sum = v1::Namespace {
                name: part.name,
                settings,
                keys: sum.keys + part.keys,
                bytes: sum.bytes + part.bytes,
                expiring_keys: sum.expiring_keys + part.expiring_keys,
            };
        }
        Ok(v1::ListNamespacesResponse {
            namespaces: all.into_values().map(|(_, sum)| sum).collect(),
        })
    }
}
