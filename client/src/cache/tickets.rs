//! Tickets and holds from their owner's side. A task extends each, so that neither a slow loader
//! nor one that blocks its own task loses it.

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, invalidate_request::Target};
use ringkeep_routing::clock::{millis, monotonic};
use ringkeep_routing::keeper::RENEWALS_PER_TTL;
use tokio::sync::oneshot;

use super::codec::Encode;
use super::{Cache, shown};
use crate::Client;

/// Extends a ticket or a hold until it is dropped.
pub struct Extender(oneshot::Sender<()>);

impl Extender {
    /// `if_dropped` is sent unless [`Self::finish`] is called.
    pub fn start(
        client: &Client,
        key: Bytes,
        id: u64,
        ttl: Duration,
        if_dropped: Option<v1::FillRequest>,
    ) -> Self {
        let (client, (finish, finished)) = (client.clone(), oneshot::channel());
        let request =
            v1::ExtendRequest { namespace: client.wire_namespace(), key, id, ttl_ms: millis(ttl) };
        tokio::spawn(async move {
            let extend = async {
                loop {
                    tokio::time::sleep(ttl / RENEWALS_PER_TTL).await;
                    let extended =
                        client.wire.with_timeout(ttl).forward(request.clone().into()).await;
                    if v1::ExtendResponse::try_from(extended)
                        .is_ok_and(|response| !response.extended)
                    {
                        return;
                    }
                }
            };
            let is_dropped = tokio::select! {
                finished = finished => finished.is_err(),
                () = extend => false,
            };
            if let Some(request) = if_dropped.filter(|_| is_dropped) {
                // If this fails, the ticket passes on when its TTL ends.
                client.wire.with_timeout(ttl).forward(request.into()).await;
            }
        });
        Self(finish)
    }

    fn finish(self) {
        let _ = self.0.send(());
    }
}

/// Dropping it, as a loader's error, panic or cancellation does, passes it on at once.
pub struct Ticket {
    request: v1::FillRequest,
    extender: Extender,
    /// The key has an entry, which the load is to replace.
    has_old_entry: bool,
    /// Set if the loader's replica may lack a change: see [`Readers::load`](super::Readers::load).
    max_lifetime: Option<Duration>,
}

impl Ticket {
    pub fn keep<C: Send + Sync + 'static>(
        cache: &Cache<C>,
        key: Bytes,
        ticket: u64,
        has_old_entry: bool,
    ) -> Self {
        let (client, ttl) = (&cache.shared.client, cache.shared.ticket_ttl);
        let request = v1::FillRequest {
            namespace: client.wire_namespace(),
            key: key.clone(),
            ticket,
            entry: None,
        };
        let extender = Extender::start(client, key, ticket, ttl, Some(request.clone()));
        let max_lifetime = cache.readers().load(cache.options.repeat_after, monotonic());
        Self { request, extender, has_old_entry, max_lifetime }
    }

    /// Stores what was loaded, if it can. Its loader has the value either way.
    pub fn fill<'a, C: Send + Sync + 'static, T>(
        self,
        cache: &'a Cache<C>,
        loaded: Option<&T>,
        encode: Encode<C, T>,
    ) -> impl Future<Output = ()> + use<'a, C, T> {
        let mut entry =
            cache.options.new_entry(&self.request.key, loaded, |value| encode(&cache.codec, value));
        if let (Some(entry), Some(max_ms)) = (&mut entry, self.max_lifetime.map(millis)) {
            entry.ttl_ms = entry.ttl_ms.min(max_ms.max(1));
            entry.stale_ms = entry.stale_ms.min(max_ms.saturating_sub(entry.ttl_ms));
        }
        async move {
            let (key, has_old_entry) = (self.request.key.clone(), self.has_old_entry);
            let result = match entry {
                Some(entry) => self.store(cache, entry).await,
                None if has_old_entry => self.delete_old_entry(cache).await,
                None => Ok(()),
            };
            if let Err(error) = result {
                tracing::warn!(key = %shown(&key), "a loaded value may not be cached: {error}")
            }
            if has_old_entry {
                cache.forget_near(&Target::Key(key));
            }
        }
    }

    async fn store<C: Send + Sync + 'static>(
        self,
        cache: &Cache<C>,
        entry: v1::NewEntry,
    ) -> Result<(), v1::Error> {
        let request = v1::FillRequest { entry: Some(entry), ..self.request };
        let v1::FillResponse { stored } = cache.call(request.into()).await?;
        self.extender.finish();
        if !stored {
            cache.shared.counters.fills_refused.add();
        }
        Ok(())
    }

    /// Otherwise readers would go on getting it, though a newer value has been loaded.
    async fn delete_old_entry<C: Send + Sync + 'static>(
        self,
        cache: &Cache<C>,
    ) -> Result<(), v1::Error> {
        let v1::FillRequest { namespace, key, .. } = self.request;
        let request =
            v1::InvalidateRequest { namespace, target: Some(Target::Key(key)), repeat_after_ms: 0 };
        let v1::InvalidateResponse {} = cache.call(request.into()).await?;
        // An invalidation ends the key's ticket.
        self.extender.finish();
        Ok(())
    }
}
