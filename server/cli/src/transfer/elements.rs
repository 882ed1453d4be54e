//! Reads a hash, a set or a list in pages. One that changes meanwhile is not read as of one moment.

use bytes::Bytes;
use ringkeep_client::Client;
use ringkeep_proto::v1::{self, CollectionKind, ErrorCode};

use super::entry::Item;
use crate::failure::Result;

const PAGE_ITEMS: u32 = 1_000;

pub struct Elements<'a> {
    client: &'a Client,
    key: Bytes,
    /// These are known after the first page.
    pub kind: CollectionKind,
    pub ttl_ms: Option<u64>,
    rest: Rest,
}

enum Rest {
    All,
    From {
        cursor: u64,
    },
    /// Of a list, from its end to its start.
    Runs(Vec<v1::Run>),
    Nothing,
}

impl<'a> Elements<'a> {
    pub fn new(client: &'a Client, key: Bytes) -> Self {
        Self { client, key, kind: CollectionKind::Unspecified, ttl_ms: None, rest: Rest::All }
    }

    async fn ask(
        &self,
        names: Vec<Bytes>,
        cursor: u64,
    ) -> std::result::Result<v1::GetElementsResponse, v1::Error> {
        let (namespace, key) = (self.client.namespace().into(), self.key.clone());
        let limit = if names.is_empty() { PAGE_ITEMS } else { 0 };
        self.client
            .wire()
            .forward(v1::GetElementsRequest { namespace, key, names, cursor, limit }.into())
            .await
            .try_into()
    }

    /// A page may be empty.
    pub async fn next(&mut self) -> Result<Option<Vec<Item>>> {
        let rest = std::mem::replace(&mut self.rest, Rest::Nothing);
        let cursor = match rest {
            Rest::Nothing => return Ok(None),
            Rest::Runs(runs) => return self.next_of_list(runs).await,
            Rest::From { cursor } => cursor,
            Rest::All => 0,
        };
        let v1::GetElementsResponse { record, elements, next_cursor } =
            self.ask(Vec::new(), cursor).await?;
        let v1::Record { collection, ttl_ms, .. } = record.unwrap_or_default();
        let Some(collection) = collection.filter(|found| cursor == 0 || found.kind() == self.kind)
        else {
            return Ok(None);
        };
        (self.kind, self.ttl_ms) = (collection.kind(), ttl_ms);
        let items = elements.into_iter().filter_map(|element| Some((element.name, element.value?)));
        if self.kind != CollectionKind::List {
            self.rest =
                if next_cursor == 0 { Rest::Nothing } else { Rest::From { cursor: next_cursor } };
            return Ok(Some(items.collect()));
        }
        if next_cursor != 0 {
            return self.next_of_list(collection.runs.into_iter().rev().collect()).await;
        }
        let mut by_name: std::collections::HashMap<_, _> = items.collect();
        let names =
            collection.runs.iter().flat_map(|run| (0..run.length).map(|index| run.name(index)));
        let in_order = names
            .take(by_name.len())
            .filter_map(|name| Some((Bytes::new(), by_name.remove(&name)?)));
        Ok(Some(in_order.collect()))
    }

    async fn next_of_list(&mut self, mut runs: Vec<v1::Run>) -> Result<Option<Vec<Item>>> {
        let Some(run) = runs.pop() else { return Ok(None) };
        let mut count = run.length.clamp(1, PAGE_ITEMS.into());
        let page = loop {
            match self.ask((0..count).map(|index| run.name(index)).collect(), 0).await {
                Err(error) if error.code() == ErrorCode::LimitExceeded && count > 1 => count /= 2,
                page => break page?,
            }
        };
        let (first, length) =
            (run.first.wrapping_add_unsigned(count), run.length.saturating_sub(count));
        runs.extend((length > 0).then_some(v1::Run { first, length, ..run }));
        if page.record.is_some() {
            self.rest = Rest::Runs(runs);
        }
        Ok(Some(
            page.elements
                .into_iter()
                .filter_map(|element| Some((Bytes::new(), element.value?)))
                .collect(),
        ))
    }
}
