//! Tickets and holds from their owner's side. A task extends each, so that neither a slow loader
//! nor one that blocks its own task loses it.

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1;
use serde::Serialize;
use tokio::sync::oneshot;

use super::Cache;
use crate::Client;
use crate::clock::millis;
use crate::session::RENEWALS_PER_TTL;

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
                    let extended = client.with_timeout(ttl).forward(request.clone().into()).await;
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
                client.with_timeout(ttl).forward(request.into()).await;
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
}

impl Ticket {
    pub fn keep(cache: &Cache, key: Bytes, ticket: u64) -> Self {
        let (client, ttl) = (&cache.shared.client, cache.shared.ticket_ttl);
        let request = v1::FillRequest {
            namespace: client.wire_namespace(),
            key: key.clone(),
            ticket,
            entry: None,
        };
        Self { extender: Extender::start(client, key, ticket, ttl, Some(request.clone())), request }
    }

    /// Stores what was loaded, if it can. Its loader has the value either way.
    pub fn fill<'a, T: Serialize>(
        self,
        cache: &'a Cache,
        loaded: Option<&T>,
    ) -> impl Future<Output = ()> + use<'a, T> {
        let Self { request, extender } = self;
        let (key, entry) = (request.key.clone(), cache.options.new_entry(&request.key, loaded));
        async move {
            let Some(entry) = entry else { return };
            match cache.call(v1::FillRequest { entry: Some(entry), ..request }.into()).await {
                Ok(v1::FillResponse { stored }) => {
                    extender.finish();
                    if !stored {
                        cache.shared.counters.fills_refused.add();
                    }
                }
                Err(error) => {
                    tracing::warn!(key = %key.escape_ascii(), "a loaded value may not be cached: {error}")
                }
            }
        }
    }
}
