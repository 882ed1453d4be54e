//! Namespaces' sizes, budgets and policies.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use ringkeep_proto::v1::{self, NamespaceSettings};
use ringkeep_proto::{CACHE_NAMESPACE, DEFAULT_NAMESPACE};

use crate::{Client, Result};

/// What a namespace does at its budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// It refuses writes that would pass it, with `NamespaceFull`.
    Store,
    /// It evicts the keys that are least used.
    Cache,
}

/// See [`Client::list_namespaces`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamespaceInfo {
    /// Its name.
    pub name: String,
    /// What it does at its budget.
    pub policy: Policy,
    /// Its budget, if it has one.
    pub max_bytes: Option<u64>,
    /// With the keys that have expired or been deleted in bulk, and await the sweep.
    pub keys: u64,
    /// Of one copy of those keys and their values.
    pub bytes: u64,
}

impl Client {
    /// Sets a namespace's policy and its budget, which counts one copy of the keys and values over
    /// the whole cluster. A cache that is over its new budget evicts at once. A store keeps its keys.
    pub async fn set_namespace(
        &self,
        name: impl AsRef<str>,
        policy: Policy,
        max_bytes: Option<u64>,
    ) -> Result<()> {
        if max_bytes == Some(0) {
            return Err(v1::Error::invalid(
                "a budget must be at least 1 byte; give `None` for no budget",
            )
            .into());
        }
        let policy = if policy == Policy::Cache { v1::Policy::Cache } else { v1::Policy::Store };
        let settings =
            Some(NamespaceSettings { policy: policy.into(), max_bytes: max_bytes.unwrap_or(0) });
        self.forward_set_namespace(v1::SetNamespaceRequest {
            namespace: name.as_ref().into(),
            settings,
            version: 0,
        })
        .await?;
        Ok(())
    }

    /// Lists, by name, `default`, `cache`, and every namespace that has keys or settings.
    pub async fn list_namespaces(&self) -> Result<Vec<NamespaceInfo>> {
        let show = |v1::Namespace { name, settings, keys, bytes }| {
            let settings = settings.unwrap_or_default();
            let policy =
                if settings.policy() == v1::Policy::Cache { Policy::Cache } else { Policy::Store };
            NamespaceInfo {
                name,
                policy,
                max_bytes: Some(settings.max_bytes).filter(|&most| most > 0),
                keys,
                bytes,
            }
        };
        Ok(self.forward_list_namespaces().await?.namespaces.into_iter().map(show).collect())
    }

    /// Once shard 0 has the settings, its leader brings them to any shard that this call misses.
    #[doc(hidden)]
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

    #[doc(hidden)]
    pub async fn forward_list_namespaces(&self) -> Result<v1::ListNamespacesResponse, v1::Error> {
        let read = |shard| self.call_shard(shard, v1::ReadUsageRequest::default().into());
        let reports: Vec<v1::ReadUsageResponse> =
            try_join_all((0..self.driver.shards).map(read)).await?;
        let mut all = BTreeMap::new();
        for name in [DEFAULT_NAMESPACE, CACHE_NAMESPACE] {
            let settings = Some(NamespaceSettings::initial(name));
            all.insert(
                name.to_owned(),
                (0, v1::Namespace { name: name.into(), settings, keys: 0, bytes: 0 }),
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
            };
        }
        Ok(v1::ListNamespacesResponse {
            namespaces: all.into_values().map(|(_, sum)| sum).collect(),
        })
    }
}
