//! Reads a collection of the cluster in pages. One that changes meanwhile is not read as of one moment.

use std::collections::HashMap;

use bytes::Bytes;
use ringkeep_client::Client;
use ringkeep_proto::v1::{self, CollectionKind, ErrorCode};

use super::commands::Commands;
use super::entry::{Item, pieces};
use super::part::{Part, Text};
use super::part_reader::PartReader;
use crate::failure::Result;

const PAGE_ITEMS: u32 = 1_000;

pub struct Elements<'a> {
    client: &'a Client,
    key: Bytes,
    /// These are known after the first page.
    kind: CollectionKind,
    pub ttl_ms: Option<u64>,
    rest: Rest,
}

/// What goes on one line.
pub enum Piece {
    Items(CollectionKind, Vec<Item>),
    Part(Part),
}

enum Rest {
    All,
    From {
        cursor: u64,
    },
    /// Of a list, from its end to its start.
    Runs(Vec<v1::Run>),
    Parts(PartReader),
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
    pub async fn next(&mut self) -> Result<Option<Vec<Piece>>> {
        let rest = std::mem::replace(&mut self.rest, Rest::Nothing);
        let cursor = match rest {
            Rest::Nothing => return Ok(None),
            Rest::Runs(runs) => return self.next_of_list(runs).await,
            Rest::Parts(mut reader) => {
                let part = reader.next(&mut Commands(self.client)).await?;
                self.rest = Rest::Parts(reader);
                return Ok(part.map(|part| vec![Piece::Part(part)]));
            }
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
        // A filter's pages are all that there is to it.
        if self.kind.is_paged() && self.kind != CollectionKind::Filter {
            self.rest = Rest::Parts(PartReader::new(&self.key, self.kind));
            return Ok(Some(Vec::new()));
        }
        if self.kind != CollectionKind::List && next_cursor != 0 {
            self.rest = Rest::From { cursor: next_cursor };
        }
        let expiring = elements.iter().filter(|field| field.deadline_us != 0);
        let left_ms = |at_us: u64| (at_us.saturating_sub(super::now_us()) / 1_000).max(1);
        let ttls: HashMap<_, _> =
            expiring.map(|field| (field.name.clone(), left_ms(field.deadline_us))).collect();
        let items = elements.into_iter().filter_map(|element| Some((element.name, element.value?)));
        if self.kind != CollectionKind::List {
            let piece = |items: Vec<Item>| {
                let own = Vec::from_iter(items.iter().map(|(name, _)| ttls.get(name).copied()));
                Piece::with_ttls(self.kind, items, own)
            };
            return Ok(Some(pieces(items.collect()).into_iter().map(piece).collect()));
        }
        if next_cursor != 0 {
            return self.next_of_list(collection.runs.into_iter().rev().collect()).await;
        }
        let mut by_name: HashMap<_, _> = items.collect();
        let names =
            collection.runs.iter().flat_map(|run| (0..run.length).map(|index| run.name(index)));
        let in_order = names
            .take(by_name.len())
            .filter_map(|name| Some((Bytes::new(), by_name.remove(&name)?)));
        Ok(Some(of_list(in_order)))
    }

    async fn next_of_list(&mut self, mut runs: Vec<v1::Run>) -> Result<Option<Vec<Piece>>> {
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
        let items = page.elements.into_iter().filter_map(|one| Some((Bytes::new(), one.value?)));
        Ok(Some(of_list(items)))
    }
}

fn of_list(items: impl Iterator<Item = Item>) -> Vec<Piece> {
    let piece = |items| Piece::Items(CollectionKind::List, items);
    pieces(items.collect()).into_iter().map(piece).collect()
}

impl Piece {
    /// `ttls` are those of a hash's fields, in milliseconds.
    pub fn with_ttls(kind: CollectionKind, items: Vec<Item>, ttls: Vec<Option<u64>>) -> Self {
        if ttls.iter().all(Option::is_none) {
            return Self::Items(kind, items);
        }
        let field = |((name, value), ttl): (Item, _)| (Text(name.into()), Text(value.into()), ttl);
        Self::Part(Part::ExpiringHash(items.into_iter().zip(ttls).map(field).collect()))
    }
}
