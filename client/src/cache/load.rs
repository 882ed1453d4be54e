//! Reading one key through the cache.

use std::fmt::Display;

use bytes::Bytes;
use ringkeep_proto::v1;
use tokio::time::{Instant, timeout_at};

use super::codec::{Codec, Encode};
use super::read::{CacheRead, Turn};
use super::tickets::Ticket;
use super::{Cache, LoadError, shown};
use crate::{Error, IntoBytes, Result};

impl<C: Send + Sync + 'static> Cache<C> {
    /// Returns the key's value, or `None` if the loader finds no row, which is cached too.
    ///
    /// On a miss, one caller in the whole cluster runs its loader, and the others wait for that
    /// value. It is never older than an [`update`](Self::update) or invalidation that has returned,
    /// unless it comes from a [near cache](super::CacheBuilder::near_cache). If the cluster is
    /// unreachable, the loader answers.
    ///
    /// When a [refresh](Self::with_refresh_ahead) is due, the caller that wins it waits for its
    /// loader, and the others get the old value. With [`get_or_refresh`](Self::get_or_refresh), none waits.
    pub async fn get_or_load<T, E, F>(
        &self,
        key: impl IntoBytes,
        loader: impl FnOnce() -> F,
    ) -> Result<Option<T>, LoadError<E>>
    where
        C: Codec<T>,
        F: IntoFuture<Output = Result<Option<T>, E>>,
    {
        self.read(self.new_read(key.into_bytes(), true), loader, None).await
    }

    /// As [`get_or_load`](Self::get_or_load), for a value that always exists.
    pub async fn get_or_compute<T, E, F>(
        &self,
        key: impl IntoBytes,
        compute: impl FnOnce() -> F,
    ) -> Result<T, LoadError<E>>
    where
        C: Codec<T>,
        F: IntoFuture<Output = Result<T, E>>,
    {
        let loader = || async { compute().await.map(Some) };
        let found = self.read(self.new_read(key.into_bytes(), false), loader, None).await?;
        Ok(found.ok_or_else(Error::not_found)?)
    }

    /// As [`get_or_load`](Self::get_or_load), but a refresh that is due runs in a task of its own.
    /// Its error is logged.
    pub async fn get_or_refresh<T, E, F, L>(
        &self,
        key: impl IntoBytes,
        loader: L,
    ) -> Result<Option<T>, LoadError<E>>
    where
        C: Codec<T>,
        T: Send + 'static,
        E: Display + Send + 'static,
        F: Future<Output = Result<Option<T>, E>> + Send + 'static,
        L: FnOnce() -> F + Send + 'static,
    {
        let in_background = |cache: Self, ticket: Ticket, key: Bytes, loader: L| {
            tokio::spawn(async move {
                let deadline = cache.new_read(key.clone(), true).deadline;
                if let Err(error) =
                    cache.load_and_fill(ticket, deadline, loader, C::encode_for_reading).await
                {
                    tracing::warn!(key = %shown(&key), error = ?error.to_string(), "a refresh failed");
                }
            });
        };
        self.read(self.new_read(key.into_bytes(), true), loader, Some(in_background)).await
    }

    /// The key's value if it is cached and fresh. It asks the cluster, and loads nothing.
    pub async fn get<T>(&self, key: impl IntoBytes) -> Result<Option<T>>
    where
        C: Codec<T>,
    {
        let key = key.into_bytes();
        let entry = self.entry(key.clone()).await?.filter(|entry| entry.is_within(0));
        let entry = entry.filter(|entry| entry.has_tags(&self.options.tags));
        Ok(entry.and_then(|entry| self.decode(&key, &entry).flatten()))
    }

    pub(super) async fn entry(&self, key: Bytes) -> Result<Option<v1::CacheEntry>> {
        let client = &self.shared.client;
        let request =
            v1::LookupRequest { namespace: client.wire_namespace(), key, wait_while_loading: 0 };
        Ok(v1::LookupResponse::try_from(client.wire.forward(request.into()).await)?.entry)
    }

    async fn read<T, E, F, L>(
        &self,
        mut cache_read: CacheRead,
        loader: L,
        in_background: Option<fn(Self, Ticket, Bytes, L)>,
    ) -> Result<Option<T>, LoadError<E>>
    where
        C: Codec<T>,
        F: IntoFuture<Output = Result<Option<T>, E>>,
        L: FnOnce() -> F,
    {
        match self.advance(&mut cache_read, |_| false).await {
            Ok(Some(Turn::Found(found))) if cache_read.refresh_version.is_none() => Ok(found),
            // Boxed, so that a hit does not carry the loader's future.
            turn => Box::pin(self.take_turn(cache_read, turn, loader, in_background)).await,
        }
    }

    async fn take_turn<T, E, F, L>(
        &self,
        cache_read: CacheRead,
        turn: Result<Option<Turn<T>>>,
        loader: L,
        in_background: Option<fn(Self, Ticket, Bytes, L)>,
    ) -> Result<Option<T>, LoadError<E>>
    where
        C: Codec<T>,
        F: IntoFuture<Output = Result<Option<T>, E>>,
        L: FnOnce() -> F,
    {
        let CacheRead { ref key, deadline, .. } = cache_read;
        let result = match turn.map(|turn| turn.unwrap_or(Turn::LoadUnstored { is_outage: false }))
        {
            Ok(Turn::Found(old)) => {
                let ticket =
                    self.take_to_refresh(key, cache_read.refresh_version.unwrap_or(0)).await;
                return Ok(match (ticket.ok().flatten(), in_background) {
                    (None, _) => old,
                    (Some(ticket), Some(spawn)) => {
                        spawn(self.clone(), ticket, key.clone(), loader);
                        old
                    }
                    (Some(ticket), None) => self
                        .load_and_fill(ticket, deadline, loader, C::encode_for_reading)
                        .await
                        .unwrap_or_else(|_| {
                            tracing::warn!(key = %shown(key), "a refresh failed");
                            old
                        }),
                });
            }
            Ok(Turn::Load(ticket)) => {
                self.load_and_fill(ticket, deadline, loader, C::encode_for_reading).await
            }
            Ok(Turn::LoadUnstored { is_outage }) => {
                self.by_deadline(
                    deadline,
                    self.load_unstored(&cache_read, is_outage, self.load(loader)),
                )
                .await
            }
            Err(error) => Err(error.into()),
        };
        result.or_else(|error| self.stale_value(&cache_read).map(Some).ok_or(error))
    }

    pub(super) async fn load_and_fill<T, E, F>(
        &self,
        ticket: Ticket,
        deadline: Instant,
        loader: impl FnOnce() -> F,
        encode: Encode<C, T>,
    ) -> Result<Option<T>, LoadError<E>>
    where
        F: IntoFuture<Output = Result<Option<T>, E>>,
    {
        let loaded = self.by_deadline(deadline, self.load(loader)).await?;
        let filled = ticket.fill(self, loaded.as_ref(), encode);
        let _ = timeout_at(deadline, filled).await;
        Ok(loaded)
    }

    pub(super) async fn load<T, E, F: IntoFuture<Output = Result<T, E>>>(
        &self,
        loader: impl FnOnce() -> F,
    ) -> Result<T, E> {
        self.shared.counters.loads.add();
        loader().await.inspect_err(|_| self.shared.counters.load_errors.add())
    }

    pub(super) async fn by_deadline<T, E>(
        &self,
        deadline: Instant,
        load: impl Future<Output = Result<T, E>>,
    ) -> Result<T, LoadError<E>> {
        timeout_at(deadline, load)
            .await
            .map_err(|_| self.timed_out("the loader"))?
            .map_err(LoadError::Loader)
    }
}
