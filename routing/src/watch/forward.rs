//! `Watches.Watch`, which a node serves from a watch of its own.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use prost::Message;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{Error, WatchRequest, WatchResponse};

use super::{WatchStart, WireWatch};
use crate::WireClient;
use crate::driver::background::Command;

/// Well within the 4 MiB that generated clients accept by default. A larger change travels alone.
const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// So that a reader can tell a quiet watch from a node that is gone.
const MAX_SILENCE: Duration = Duration::from_secs(3);

impl WireClient {
    /// Returns the first responses, and the rest, which end only with an error.
    pub async fn forward_watch(
        &self,
        request: WatchRequest,
    ) -> Result<(Vec<WatchResponse>, BoxStream<'static, Result<WatchResponse, Error>>), Error> {
        let filter = request.filter.ok_or_else(|| {
            Error::invalid("the filter is missing; give a key, or a prefix, which may be empty")
        })?;
        let cursor = Some(request.cursor).filter(|cursor| !cursor.is_empty());
        let new = WatchStart { client: self, filter, cursor };
        let (present, watch) = match request.list_first {
            true => new.list(MAX_REQUEST_BYTES).await?,
            false => (Vec::new(), new.open().await?),
        };
        self.driver.command(Command::EndInOutage(watch.id));
        let (mut first, mut bytes) = (vec![WatchResponse::default()], 0);
        for change in present {
            bytes += change.encoded_len();
            match first.last_mut().filter(|_| bytes <= MAX_RESPONSE_BYTES) {
                Some(last) => last.changes.push(change),
                None => {
                    bytes = change.encoded_len();
                    first.push(WatchResponse { changes: vec![change], ..Default::default() });
                }
            }
        }
        first.last_mut().expect("there is always one").cursor = watch.cursor();
        let rest = stream::try_unfold(watch, |mut watch| async move {
            Ok(Some((watch.next_response().await?, watch)))
        });
        Ok((first, rest.boxed()))
    }
}

impl WireWatch {
    async fn next_response(&mut self) -> Result<WatchResponse, Error> {
        if self.unread.is_empty() {
            tokio::time::timeout(MAX_SILENCE, self.next_batch(false)).await.unwrap_or(Ok(()))?;
        }
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while let Some((_, next)) = self.unread.front()
            && (bytes == 0 || bytes + next.encoded_len() <= MAX_RESPONSE_BYTES)
        {
            bytes += next.encoded_len();
            changes.extend(self.take_unread());
        }
        Ok(WatchResponse { changes, cursor: self.cursor() })
    }
}
