//! Gets what a pass lacked. A key that has changed since an earlier fetch is a conflict.

use std::time::Instant;

use bytes::Bytes;
use ringkeep_proto::collection::{CURSORS, cursor_of};
use ringkeep_proto::limits::{MAX_ELEMENTS, MAX_REQUEST_BYTES, MAX_TXN_KEYS};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{self, Error, ErrorCode, Operation, Outcome, outcome::Kind};
use ringkeep_routing::commit::conflict;

use super::{Draft, Expiry, Head, Key, Known, OVERHEAD_BYTES, Reads, Wanted};

/// What a read asked for, beyond the key's head.
enum Asked {
    Head,
    Value,
    Names,
    Page { cursor: u64 },
}

impl Draft {
    pub fn has_wants(&self) -> bool {
        !self.pass.wanted.is_empty() || !self.pass.wanted_lists.is_empty()
    }

    pub fn has_fetched(&self) -> bool {
        self.reads.fetches > 0
    }

    pub fn fetched_bytes(&self) -> usize {
        self.reads.bytes
    }

    pub async fn fetch(&mut self) -> Result<(), Error> {
        let began = Instant::now();
        self.reads.fetches += 1;
        for prefix in std::mem::take(&mut self.pass.wanted_lists) {
            let items = self.coordinator.list(&prefix.namespace, &prefix.name, true).await?;
            self.reads.bytes +=
                items.iter().map(|item| OVERHEAD_BYTES + item.key.len()).sum::<usize>();
            self.reads.listed.insert(prefix, items.into_iter().map(|item| item.key).collect());
            self.reads.is_snapshot = false;
        }
        let wanted = std::mem::take(&mut self.pass.wanted);
        if !wanted.is_empty() {
            let key_count = wanted.len();
            let (asked, reads): (Vec<_>, Vec<_>) = reads_for(wanted).into_iter().unzip();
            let request = v1::TxnRequest { success: reads, ..Default::default() };
            request.validate()?;
            let is_single = asked.len() == 1;
            // Its commit checks a writer's reads anyway, and a reader's pins keep them as they are.
            let is_atomic = self.only_reads && !is_single && !self.coordinator.has_pins();
            let outcomes = if is_atomic {
                self.coordinator.run(request).await?.outcomes
            } else {
                let shards = asked.iter().map(|(key, _)| shard_of(&key.name, self.shards));
                self.coordinator.read(shards.zip(request.success).collect()).await?
            };
            asked
                .into_iter()
                .zip(outcomes)
                .try_for_each(|((key, asked), found)| self.reads.absorb(key, asked, found))?;
            let Reads { known, listed, .. } = &self.reads;
            self.reads.is_snapshot =
                (is_atomic || is_single) && known.len() == key_count && listed.is_empty();
        }
        self.waited += began.elapsed();
        if self.reads.bytes > MAX_REQUEST_BYTES || self.reads.known.len() > MAX_TXN_KEYS {
            let message = "the command reads more than the limit of 10,000 keys or 64 MiB; ask for less at once";
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        Ok(())
    }
}

/// Every key gets a read. Names that do not fit one request are wanted again by the next pass.
fn reads_for(wanted: impl IntoIterator<Item = (Key, Wanted)>) -> Vec<((Key, Asked), Operation)> {
    let (mut reads, mut names_left) = (Vec::new(), MAX_ELEMENTS / 2);
    for (key, Wanted { value, names, pages }) in wanted {
        let (namespace, before) = (|| key.namespace.to_string(), reads.len());
        let elements = || v1::GetElementsRequest {
            namespace: namespace(),
            key: key.name.clone(),
            ..Default::default()
        };
        let names: Vec<Bytes> = names.into_iter().take(names_left).collect();
        names_left -= names.len();
        if !names.is_empty() {
            reads.push((
                (key.clone(), Asked::Names),
                v1::GetElementsRequest { names, ..elements() }.into(),
            ));
        }
        for (cursor, limit) in pages {
            let page = v1::GetElementsRequest { cursor, limit: limit.max(1), ..elements() };
            reads.push(((key.clone(), Asked::Page { cursor }), page.into()));
        }
        if value || reads.len() == before {
            let get = v1::GetRequest {
                namespace: namespace(),
                key: key.name.clone(),
                omit_value: !value,
                consistency: 0,
            };
            reads.push(((key, if value { Asked::Value } else { Asked::Head }), get.into()));
        }
    }
    reads
}

impl Reads {
    fn absorb(&mut self, key: Key, asked: Asked, outcome: Outcome) -> Result<(), Error> {
        let v1::GetElementsResponse { record, elements, next_cursor } = match outcome.kind {
            Some(Kind::Get(got)) => {
                v1::GetElementsResponse { record: got.record, ..Default::default() }
            }
            _ => outcome.try_into()?,
        };
        let v1::Record { value, version, ttl_ms, deadline_us, collection, cache_info, .. } =
            record.unwrap_or_default();
        self.bytes += OVERHEAD_BYTES + key.name.len() + value.len();
        let known = self.known.entry(key).or_insert_with(|| {
            let expiry = ttl_ms.map(|left_ms| Expiry { deadline_us, left_ms, is_relative: false });
            let head =
                Head { collection: collection.map(|collection| *collection), expiry, cache_info };
            Known { version, head: (version != 0).then_some(head), ..Default::default() }
        });
        if known.version != version {
            return Err(conflict());
        }
        for v1::Element { name, value } in elements {
            self.bytes += OVERHEAD_BYTES + name.len() + value.as_ref().map_or(0, Bytes::len);
            known.elements.insert((cursor_of(&name), name), value);
        }
        match asked {
            Asked::Head | Asked::Names => {}
            Asked::Value => known.value = Some(value),
            Asked::Page { cursor } => {
                known.pages.push(cursor..if next_cursor == 0 { CURSORS } else { next_cursor });
                known.pages.sort_by_key(|page| page.start);
                known.pages.dedup_by(|later, kept| {
                    let touches = later.start <= kept.end;
                    kept.end = if touches { kept.end.max(later.end) } else { kept.end };
                    touches
                });
            }
        }
        Ok(())
    }
}
