//! Changing rows, and invalidating what was loaded from them.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use ringkeep_proto::limits::MAX_REPEAT_AFTER_MS;
use ringkeep_proto::v1::{self, NewEntry, invalidate_request::Target};
use ringkeep_routing::clock::{millis, monotonic};

use super::codec::Encoder;
use super::tickets::Extender;
use super::{Cache, UpdateError};
use crate::{IntoBytes, Result};

/// If it is dropped unreleased, its write may still commit. So it is left to run out.
struct Hold {
    key: Bytes,
    id: u64,
    _extender: Extender,
}

impl<C: Send + Sync + 'static> Cache<C> {
    /// Runs `write`, which changes the rows behind `keys`. From before it starts until after it
    /// ends, those keys are not cached. So nothing is stale once it has committed, even if this
    /// process then dies.
    ///
    /// `write` must have committed when it returns. It is not run if the cluster is unreachable.
    pub async fn update<T, E, F>(
        &self,
        keys: impl IntoIterator<Item = impl IntoBytes>,
        write: impl FnOnce() -> F,
    ) -> Result<T, UpdateError<T, E>>
    where
        F: IntoFuture<Output = Result<T, E>>,
    {
        self.write_under_holds(keys.into_iter().map(IntoBytes::into_bytes).collect(), write, |_| {
            None
        })
        .await
    }

    /// As [`update`](Self::update), and caches the row that `write` returns, unless another update
    /// or invalidation of the key overlapped with it.
    pub async fn update_and_fill<T, E, F>(
        &self,
        key: impl IntoBytes,
        write: impl FnOnce() -> F,
    ) -> Result<T, UpdateError<T, E>>
    where
        C: Encoder<T>,
        F: IntoFuture<Output = Result<T, E>>,
    {
        self.options.validate().map_err(|error| UpdateError::NotStarted(error.into()))?;
        let key = key.into_bytes();
        self.write_under_holds([key.clone()].into(), write, |row| {
            self.options.new_entry(&key, Some(row), |row| self.codec.encode(row))
        })
        .await
    }

    /// Caches a value that has no row behind it, such as one to warm the cache with. A value that
    /// was read from the database may be stale by now: use [`refresh`](Self::refresh) for that.
    pub async fn set<T>(&self, key: impl IntoBytes, value: &T) -> Result<()>
    where
        C: Encoder<T>,
    {
        self.options.validate()?;
        let (key, write) = (key.into_bytes(), || std::future::ready(Ok::<_, Infallible>(())));
        let entry =
            |_: &()| self.options.new_entry(&key, Some(value), |value| self.codec.encode(value));
        match self.write_under_holds([key.clone()].into(), write, entry).await {
            Ok(_) => Ok(()),
            Err(UpdateError::NotStarted(error) | UpdateError::NotInvalidated { error, .. }) => {
                Err(error)
            }
        }
    }

    async fn write_under_holds<T, E, F: IntoFuture<Output = Result<T, E>>>(
        &self,
        keys: BTreeSet<Bytes>,
        write: impl FnOnce() -> F,
        entry_of: impl FnOnce(&T) -> Option<NewEntry>,
    ) -> Result<T, UpdateError<T, E>> {
        let (holds, added) = tokio::join!(
            join_all(keys.iter().map(|key| self.hold(key))),
            self.add_to_filters(&keys)
        );
        let failure = holds.iter().find_map(|hold| hold.as_ref().err().cloned()).or(added.err());
        let holds = holds.into_iter().flatten().collect();
        if let Some(error) = failure {
            let cache = self.clone();
            // Not awaited, since it would take a second timeout if the cluster is unreachable.
            tokio::spawn(async move { cache.release(holds, None, Duration::ZERO).await });
            return Err(UpdateError::NotStarted(error));
        }
        let output = match write().await {
            Ok(output) => output,
            Err(error) => {
                let repeat_after = self
                    .note_delete()
                    .saturating_add(self.shared.hold_ttl)
                    .min(Duration::from_millis(MAX_REPEAT_AFTER_MS));
                if let Err(error) = self.release(holds, None, repeat_after).await {
                    tracing::warn!("the keys of a failed write stay held for their TTL: {error}");
                }
                return Err(UpdateError::Write(error));
            }
        };
        // Filters get the keys again, in case one was rebuilt during a long write.
        let entry = entry_of(&output);
        let (released, added) = tokio::join!(
            self.release(holds, entry, self.note_delete()),
            self.add_to_filters(&keys)
        );
        match released.and(added) {
            Ok(()) => Ok(output),
            Err(error) => Err(UpdateError::NotInvalidated { output, error }),
        }
    }

    async fn hold(&self, key: &Bytes) -> Result<Hold> {
        let (client, ttl) = (&self.shared.client, self.shared.hold_ttl);
        let request = v1::HoldRequest {
            namespace: client.wire_namespace(),
            key: key.clone(),
            ttl_ms: millis(ttl),
            tags: self.options.tags.clone(),
            repeat_after_ms: millis(self.readers().repeat_after(self.options.repeat_after)),
        };
        let v1::HoldResponse { hold: id } = client.wire.forward(request.into()).await.try_into()?;
        self.forget_near(&Target::Key(key.clone()));
        Ok(Hold {
            key: key.clone(),
            id,
            _extender: Extender::start(client, key.clone(), id, ttl, None),
        })
    }

    async fn release(
        &self,
        holds: Vec<Hold>,
        entry: Option<NewEntry>,
        repeat_after: Duration,
    ) -> Result<()> {
        let client = &self.shared.client;
        let release = |hold: &Hold| {
            let request = v1::ReleaseHoldRequest {
                namespace: client.wire_namespace(),
                key: hold.key.clone(),
                hold: hold.id,
                entry: entry.clone(),
                repeat_after_ms: millis(repeat_after),
            };
            client.wire.forward(request.into())
        };
        let outcomes = join_all(holds.iter().map(release)).await;
        holds.into_iter().for_each(|hold| self.forget_near(&Target::Key(hold.key)));
        Ok(outcomes
            .into_iter()
            .try_for_each(|outcome| v1::ReleaseHoldResponse::try_from(outcome).map(drop))?)
    }

    async fn add_to_filters(&self, keys: &BTreeSet<Bytes>) -> Result<()> {
        let own = self.options.filter.as_ref();
        let mut others = self.readers().change(keys);
        others.retain(|other| own.is_none_or(|own| own.full_name() != *other));
        let others = others.into_iter().map(|other| other.on(&self.shared.client));
        let filters = Vec::from_iter(others.chain(own.cloned()));
        let adds = Vec::from_iter(
            filters.iter().map(|filter| filter.add_many(Vec::from_iter(keys.iter().cloned()))),
        );
        join_all(adds).await.into_iter().collect()
    }

    /// Call it after a commit. Returns how much later the cluster must repeat the delete.
    fn note_delete(&self) -> Duration {
        self.readers().delete(self.options.repeat_after, monotonic())
    }

    /// Deletes a key, and refuses the fill of any load that has begun. Call it after the row's
    /// change has committed. If the process can die in between, use [`update`](Self::update).
    ///
    /// After an error the key may still be cached, and calling again is harmless.
    pub async fn invalidate(&self, key: impl IntoBytes) -> Result<()> {
        self.invalidate_many([key]).await
    }

    /// As [`invalidate`](Self::invalidate), for each key.
    pub async fn invalidate_many(
        &self,
        keys: impl IntoIterator<Item = impl IntoBytes>,
    ) -> Result<()> {
        let keys: BTreeSet<_> = keys.into_iter().map(IntoBytes::into_bytes).collect();
        let invalidations = keys.iter().map(|key| self.invalidate_target(Target::Key(key.clone())));
        let (invalidated, added) =
            tokio::join!(join_all(invalidations), self.add_to_filters(&keys));
        invalidated.into_iter().chain([added]).collect()
    }

    /// As [`invalidate`](Self::invalidate), for every key with a prefix, which must not be empty.
    pub async fn invalidate_prefix(&self, prefix: impl IntoBytes) -> Result<()> {
        self.invalidate_target(Target::Prefix(prefix.into_bytes())).await
    }

    /// As [`invalidate`](Self::invalidate), for every key that was loaded [with](Self::with_tags) a tag.
    pub async fn invalidate_tag(&self, tag: impl IntoBytes) -> Result<()> {
        self.invalidate_target(Target::Tag(tag.into_bytes())).await
    }

    /// As [`invalidate`](Self::invalidate), for every key in the cache's namespace.
    pub async fn invalidate_all(&self) -> Result<()> {
        self.invalidate_target(Target::WholeNamespace(true)).await
    }

    async fn invalidate_target(&self, target: Target) -> Result<()> {
        let (client, repeat_after_ms) = (&self.shared.client, millis(self.note_delete()));
        let request = v1::InvalidateRequest {
            namespace: client.wire_namespace(),
            target: Some(target.clone()),
            repeat_after_ms,
        };
        let result = client.wire.forward_invalidate(request).await;
        self.forget_near(&target);
        Ok(result.map(drop)?)
    }

    /// So that this process reads its own writes, without waiting to be told of them.
    pub(super) fn forget_near(&self, target: &Target) {
        self.shared.near.iter().for_each(|near| near.forget(target));
    }
}
