//! Namespaces' sizes, budgets and policies.

use ringkeep_proto::v1::{self, NamespaceSettings};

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
        self.wire
            .forward_set_namespace(v1::SetNamespaceRequest {
                namespace: name.as_ref().into(),
                settings,
                version: 0,
            })
            .await?;
        Ok(())
    }

    /// Lists, by name, `default`, `cache`, and every namespace that has keys or settings.
    pub async fn list_namespaces(&self) -> Result<Vec<NamespaceInfo>> {
        let show = |v1::Namespace { name, settings, keys, bytes, .. }| {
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
        Ok(self.wire.forward_list_namespaces().await?.namespaces.into_iter().map(show).collect())
    }
}
