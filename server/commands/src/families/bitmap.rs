//! A string that is read and changed in parts.
//!
//! One of over a page becomes a collection when a bit of it is set, so that a bit costs a page. A stored
//! format: the element with the empty name has its length in 8 bytes, and each other is named by its
//! page's number in 4. What no page has is zeros.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::{Buf, Bytes};
use ringkeep_proto::limits::{MAX_REQUEST_BYTES, MAX_VALUE_BYTES};
use ringkeep_proto::v1::{Collection, CollectionKind, Element};

use crate::call::{Answer, error, past_limit};
use crate::draft::{Draft, Head, Key};
use crate::tree::malformed;

const KIND: CollectionKind = CollectionKind::Bitmap;
const PAGE_BYTES: u64 = 4 << 10;
pub const MAX_BYTES: u64 = 512 << 20;

/// Its changes reach the draft only when it is saved.
pub struct Bitmap {
    key: Key,
    head: Head,
    length: u64,
    /// The value, unless that is in pages. Empty for a key that is absent.
    plain: Option<Bytes>,
    stays_plain: bool,
    changed: BTreeMap<u64, Vec<u8>>,
}

fn name_of(page: u64) -> Bytes {
    Bytes::copy_from_slice(&(page as u32).to_be_bytes())
}

fn pages_of(bytes: &Range<u64>) -> Range<u64> {
    if bytes.is_empty() { 0..0 } else { bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES) }
}

impl Bitmap {
    pub fn load(draft: &mut Draft, key: Key) -> Answer<Self> {
        draft.ask_for(&key);
        let head = draft.head(&key)?.unwrap_or_default();
        if head.kind() != Some(KIND) {
            let value = draft.plain_string(&key)?.unwrap_or_default();
            // A collection has no place for tags or a lease.
            let stays_plain = head.cache_info.is_some() || head.is_ephemeral;
            return Ok(Self { head, stays_plain, ..Self::of(key, value) });
        }
        let length =
            draft.element(&key, KIND, &Bytes::new())?.and_then(|mut n| n.try_get_u64_le().ok());
        let length = length.filter(|&length| length <= MAX_BYTES).ok_or_else(malformed)?;
        Ok(Self { head, length, plain: None, ..Self::of(key, Bytes::new()) })
    }

    fn of(key: Key, value: Bytes) -> Self {
        let (head, length, changed) = (Head::default(), value.len() as u64, BTreeMap::new());
        Self { key, head, length, plain: Some(value), stays_plain: false, changed }
    }

    /// Makes the key a string of just these bytes, with no TTL.
    pub fn replace(draft: &mut Draft, key: Key, value: Bytes) -> Answer<()> {
        draft.delete(key.clone());
        Self::of(key, value).save(draft)
    }

    /// One that is not in pages yet does not get them. So gRPC clients can go on reading it.
    pub fn stay_plain(&mut self) {
        self.stays_plain = self.plain.is_some();
    }

    pub fn len(&self) -> u64 {
        self.length
    }

    /// Each may be short, or empty.
    fn pages(&self, draft: &mut Draft, pages: Range<u64>) -> Answer<Vec<Bytes>> {
        let mut stored = match &self.plain {
            None => {
                let names: Vec<_> = pages.clone().map(name_of).collect();
                draft
                    .elements(&self.key, KIND, &names)?
                    .into_iter()
                    .map(Option::unwrap_or_default)
                    .collect()
            }
            Some(value) => {
                let offset = |page: u64| value.len().min((page * PAGE_BYTES) as usize);
                Vec::from_iter(
                    pages.clone().map(|page| value.slice(offset(page)..offset(page + 1))),
                )
            }
        };
        for (page, bytes) in self.changed.range(pages.clone()) {
            stored[(page - pages.start) as usize] = Bytes::copy_from_slice(bytes);
        }
        Ok(stored)
    }

    /// The parts of a range that are stored, each with its offset. The rest is zeros.
    pub fn parts(&self, draft: &mut Draft, range: Range<u64>) -> Answer<Vec<(u64, Bytes)>> {
        let part = |(page, bytes): (u64, Bytes)| {
            let (start, length) = (page * PAGE_BYTES, PAGE_BYTES.min(bytes.len() as u64));
            let (from, to) = (range.start.max(start), range.end.min(start + length));
            (from < to).then(|| (from, bytes.slice((from - start) as usize..(to - start) as usize)))
        };
        let pages = pages_of(&range);
        Ok(pages.clone().zip(self.pages(draft, pages)?).filter_map(part).collect())
    }

    /// Past its end, too, are zeros.
    pub fn read(&self, draft: &mut Draft, range: Range<u64>) -> Answer<Bytes> {
        let (from, to) = (range.start as usize, range.end as usize);
        if let Some(value) =
            self.plain.as_ref().filter(|v| self.changed.is_empty() && to <= v.len())
        {
            return Ok(value.slice(from..to));
        }
        if to - from > MAX_REQUEST_BYTES {
            return Err(past_limit("the string is past the limit of 64 MiB; read it in parts"));
        }
        draft.afford_bytes(to - from)?;
        let mut bytes = vec![0; to - from];
        for (offset, part) in self.parts(draft, range)? {
            bytes[offset as usize - from..][..part.len()].copy_from_slice(&part);
        }
        Ok(bytes.into())
    }

    pub fn whole(&self, draft: &mut Draft) -> Answer<Bytes> {
        self.read(draft, 0..self.length)
    }

    /// Makes it at least so long.
    pub fn grow(&mut self, length: u64) -> Answer<()> {
        match self.stays_plain {
            true if length > MAX_VALUE_BYTES as u64 => {
                Err(error("string exceeds maximum allowed size of 8 MiB"))
            }
            _ if length > MAX_BYTES => Err(error("string exceeds maximum allowed size of 512 MiB")),
            _ => {
                self.length = self.length.max(length);
                Ok(())
            }
        }
    }

    pub fn write(&mut self, draft: &mut Draft, offset: u64, bytes: &[u8]) -> Answer<()> {
        let range = offset..offset.saturating_add(bytes.len() as u64);
        self.grow(range.end)?;
        let pages = pages_of(&range);
        for (page, old) in pages.clone().zip(self.pages(draft, pages)?) {
            let (start, mut new) = (page * PAGE_BYTES, old.to_vec());
            let [from, to] = [range.start.max(start), range.end.min(start + PAGE_BYTES)];
            new.resize(new.len().max((to - start) as usize), 0);
            new[(from - start) as usize..(to - start) as usize]
                .copy_from_slice(&bytes[(from - offset) as usize..(to - offset) as usize]);
            self.changed.insert(page, new);
        }
        Ok(())
    }

    pub fn save(self, draft: &mut Draft) -> Answer<()> {
        let length =
            Element::new(Bytes::new(), Some(Bytes::copy_from_slice(&self.length.to_le_bytes())));
        let page = |(page, bytes)| Element::new(name_of(page), Some(bytes));
        if let Some(mut collection) = self.head.collection {
            let names: Vec<_> = self.changed.keys().map(|&page| name_of(page)).collect();
            let stored = draft.elements(&self.key, KIND, &names)?;
            collection.length += stored.iter().filter(|page| page.is_none()).count() as u64;
            let changed =
                self.changed.into_iter().map(|(number, bytes)| page((number, bytes.into())));
            draft.put_elements(&self.key, collection, changed.chain([length]));
        } else if self.stays_plain || self.length <= PAGE_BYTES {
            let value = self.whole(draft)?;
            draft.update(&self.key, value);
        } else {
            let stored_bytes = self.plain.as_ref().map_or(0, Bytes::len);
            draft.afford_bytes(stored_bytes)?;
            let numbers = pages_of(&(0..stored_bytes as u64));
            let mut pages: BTreeMap<_, _> =
                numbers.clone().zip(self.pages(draft, numbers)?).collect();
            pages.extend(self.changed.into_iter().map(|(number, bytes)| (number, bytes.into())));
            pages.retain(|_, bytes| bytes.iter().any(|&byte| byte != 0));
            let collection = Collection {
                kind: KIND.into(),
                length: pages.len() as u64 + 1,
                ..Default::default()
            };
            draft.replace_elements(
                &self.key,
                collection,
                pages.into_iter().map(page).chain([length]),
            );
            draft.expire(&self.key, self.head.expiry);
        }
        Ok(())
    }
}
