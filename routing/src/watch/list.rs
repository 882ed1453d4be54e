//! List, then watch. A scan is no snapshot, so the watch starts before it. Replaying over the scan
//! every change up to a moment after it gives exactly the state of that moment.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::try_join_all;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{self, Change, ChangeKind, Error, ErrorCode, Filter};

use super::{WatchStart, WireWatch};
use crate::WireClient;

const ENTRY_OVERHEAD_BYTES: usize = 128;

type State = BTreeMap<Bytes, Change>;

impl WatchStart<'_> {
    /// Holds at most `max_bytes` of keys, and as much of changes.
    pub async fn list(self, max_bytes: usize) -> Result<(Vec<Change>, WireWatch), Error> {
        if self.cursor.is_some() {
            return Err(Error::invalid("a watch starts with a list or from a cursor; not both"));
        }
        let (client, filter) = (self.client, self.filter.clone());
        let mut watch = self.open().await?;
        let shards = watch.shards.clone();
        let mut listing = std::pin::pin!(async {
            let state = scan(client, &filter, max_bytes).await?;
            let now = || v1::ReadChangesRequest::default().into();
            let ask = |shard| client.call_shard::<v1::ReadChangesResponse>(shard, now());
            Ok::<_, Error>((state, try_join_all(shards.map(ask)).await?))
        });
        // Read meanwhile, or a long scan would leave the watch behind.
        let (mut changes, mut room) = (Vec::new(), max_bytes);
        let (mut state, ends) = loop {
            tokio::select! {
                listed = &mut listing => break listed?,
                more = watch.next_changes(true) => for change in more? {
                    charge(&mut room, &change)?;
                    changes.push(change);
                },
            }
        };
        loop {
            changes.into_iter().for_each(|change| apply(&mut state, change, client.driver.shards));
            let is_past = watch.positions.iter().zip(&ends).all(|(&at, end)| at >= end.position);
            // A value is left out only if a later change is on its way.
            if is_past && !state.values().any(|put| put.value_omitted) {
                return Ok((state.into_values().collect(), watch));
            }
            changes = watch.next_changes(true).await?;
        }
    }
}

async fn scan(client: &WireClient, filter: &Filter, mut room: usize) -> Result<State, Error> {
    let (namespace, key) = (filter.namespace.clone(), filter.key.clone());
    let mut state = State::new();
    let mut add = |key: Bytes, record: Option<v1::Record>| {
        let Some(v1::Record { value, version: revision, .. }) = record else { return Ok(()) };
        let (kind, shard) = (ChangeKind::Put.into(), shard_of(&key, client.driver.shards));
        let put = Change { kind, key: key.clone(), value, value_omitted: false, revision, shard };
        charge(&mut room, &put).map(|()| drop(state.insert(key, put)))
    };
    if !filter.prefix {
        let get = v1::GetRequest { namespace, key: key.clone(), ..Default::default() };
        add(key, v1::GetResponse::try_from(client.forward(get.into()).await)?.record)?;
        return Ok(state);
    }
    let mut request = v1::ScanRequest { namespace, prefix: key, ..Default::default() };
    loop {
        let page = client.forward_scan(request.clone()).await?;
        page.items.into_iter().try_for_each(|item| add(item.key, item.record))?;
        if page.next_page_token.is_empty() {
            return Ok(state);
        }
        request.page_token = page.next_page_token;
    }
}

fn charge(room: &mut usize, change: &Change) -> Result<(), Error> {
    let bytes = ENTRY_OVERHEAD_BYTES + change.key.len() + change.value.len();
    *room = room.checked_sub(bytes).ok_or_else(|| {
        let message = "the list is past the limit of 64 MiB; watch a longer prefix, or start the \
                       watch first and then scan";
        Error::new(ErrorCode::LimitExceeded, message)
    })?;
    Ok(())
}

fn apply(state: &mut State, change: Change, shards: u32) {
    match change.kind() {
        ChangeKind::Put => drop(state.insert(change.key.clone(), change)),
        ChangeKind::Delete | ChangeKind::Expire => drop(state.remove(&change.key)),
        ChangeKind::DeletePrefix => {
            state.retain(|key, _| {
                !key.starts_with(&change.key) || shard_of(key, shards) != change.shard
            });
        }
        ChangeKind::Unspecified | ChangeKind::InvalidateTag => {}
    }
}
