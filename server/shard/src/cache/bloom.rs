//! Bloom filters. A filter is one *build* that answers tests, and perhaps another that will replace
//! it. Every add goes to both, so a rebuild misses nothing that comes after its start.
//!
//! A build's bits are in pages, of which only those with a bit set are stored. Where an item's bits
//! lie is a stored format.

use std::collections::{BTreeMap, btree_map::Entry};
use std::hash::Hasher;

use bytes::{Buf, Bytes};
use prost::Message;
use ringkeep_proto::bloom::{PAGE_BYTES, Shape};
use ringkeep_proto::v1::{self, Error, ErrorCode, backup_entry::Kind};
use siphasher::sip128::{Hasher128, SipHasher13};

use crate::format::layout::{
    BLOOM_PAGES, BLOOMS, Summary, lock_key, numbered_key, prefix_end, split_numbered,
};
use crate::kv::sweep::delete_range;
use crate::{Fault, Pairs, Table, Written};

// Changing one of these changes what a log means.
const MAX_DEAD_BUILDS: usize = 1_024;
/// A page counts as two.
const SWEPT_KEYS: usize = 1_024;

/// A stored format.
#[derive(Clone, PartialEq, Message)]
struct Filter {
    #[prost(message, optional, tag = "1")]
    live: Option<Build>,
    #[prost(message, optional, tag = "2")]
    next: Option<Build>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Build {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    pages: u64,
    #[prost(uint32, tag = "3")]
    hashes: u32,
    #[prost(uint64, tag = "4")]
    capacity: u64,
    #[prost(double, tag = "5")]
    error_rate: f64,
    #[prost(uint64, tag = "6")]
    items: u64,
    /// Set if it needs vouching.
    #[prost(uint64, optional, tag = "7")]
    vouched_until_us: Option<u64>,
}

impl Build {
    fn empty(id: u64, capacity: u64, error_rate: f64) -> Self {
        let Shape { pages, hashes } = Shape::of(capacity, error_rate);
        Self { id, pages, hashes, capacity, error_rate, items: 0, vouched_until_us: None }
    }

    /// The key of an item's page, and each of its bits there as a byte's index and a mask.
    fn locate(&self, item: &[u8]) -> (Bytes, impl Iterator<Item = (usize, u8)> + use<>) {
        let mut hasher = SipHasher13::new();
        hasher.write(item);
        let hash = hasher.finish128();
        let (page, mut state) = (hash.h1 % self.pages.max(1), hash.h2);
        let bits = (0..self.hashes.min(32)).map(move |_| {
            // Knuth's MMIX generator, whose high bits are the good ones.
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            let bit = (state >> (64 - (8 * PAGE_BYTES).ilog2())) as usize;
            (bit / 8, 1 << (bit % 8))
        });
        (numbered_key(BLOOM_PAGES, self.id, &page.to_be_bytes()), bits)
    }
}

fn read(table: &impl Table, namespace: &str, name: &[u8]) -> Result<(Bytes, Filter), Fault> {
    let key = Bytes::from([&[BLOOMS], &lock_key(namespace, name)[..]].concat());
    let filter = Filter::decode(table.get(&key)?.unwrap_or_default());
    Ok((key, filter.map_err(|_| Fault::Malformed("a Bloom filter cannot be decoded"))?))
}

fn read_page(table: &impl Table, key: &[u8]) -> Result<Option<Bytes>, Fault> {
    match table.get(key)? {
        Some(page) if page.len() != PAGE_BYTES => {
            Err(Fault::Malformed("a Bloom filter has a page of another size"))
        }
        page => Ok(page),
    }
}

fn build_ended() -> Error {
    let message = "the filter's build has ended: it was finished, deleted, or overtaken by a later one; start another";
    Error::new(ErrorCode::StaleToken, message)
}

fn discard(summary: &mut Summary, builds: &[Option<Build>]) -> Result<(), Error> {
    if summary.dead_builds.len() >= MAX_DEAD_BUILDS {
        let message = "the shard is still sweeping earlier filters; try again shortly";
        return Err(Error::new(ErrorCode::Busy, message));
    }
    summary.dead_builds.extend(builds.iter().flatten().map(|build| build.id));
    Ok(())
}

pub fn start_build(
    summary: &mut Summary,
    table: &mut impl Table,
    request: &v1::StartBloomBuildRequest,
) -> Written {
    let (key, mut filter) = read(table, &request.namespace, &request.name)?;
    Ok(discard(summary, &[filter.next]).map(|()| {
        let v1::StartBloomBuildRequest { capacity, error_rate, .. } = *request;
        let id = summary.take_revision();
        let vouched_until_us = request.needs_vouching.then_some(0);
        filter.next = Some(Build { vouched_until_us, ..Build::empty(id, capacity, error_rate) });
        table.put(key, filter.encode_to_vec().into());
        let quiet_ms = summary.time_us.saturating_sub(summary.bloom_added_at_us) / 1_000;
        v1::StartBloomBuildResponse { build: id, quiet_ms }.into()
    }))
}

/// `room` says whether the filter may get more pages.
pub fn add(
    summary: &mut Summary,
    table: &mut impl Table,
    request: &v1::AddToBloomRequest,
    room: Result<(), Error>,
    written_bytes: &mut usize,
) -> Written {
    let (key, mut filter) = read(table, &request.namespace, &request.name)?;
    if request.build != 0 && filter.next.is_none_or(|next| next.id != request.build) {
        return Ok(Err(build_ended()));
    }
    let (capacity, mut added) = (request.initial_capacity, Vec::new());
    let created = capacity != 0 && request.build == 0 && filter.live.is_none();
    if created {
        let id = summary.next_revision();
        filter.live = Some(Build::empty(id, capacity, request.initial_error_rate));
    }
    let mut pages: BTreeMap<Bytes, (Vec<u8>, bool)> = BTreeMap::new();
    let live = filter.live.as_mut().filter(|_| request.build == 0);
    for build in live.into_iter().chain(&mut filter.next) {
        for item in &request.items {
            let (page_key, bits) = build.locate(item);
            let (page, has_changed) = match pages.entry(page_key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    let stored = read_page(table, place.key())?;
                    if let (None, Err(refusal)) = (&stored, &room) {
                        return Ok(Err(refusal.clone()));
                    }
                    place.insert((stored.map_or_else(|| vec![0; PAGE_BYTES], Vec::from), false))
                }
            };
            let mut is_new = false;
            for (index, mask) in bits {
                is_new |= page[index] & mask == 0;
                page[index] |= mask;
            }
            build.items = build.items.saturating_add(is_new.into());
            *has_changed |= is_new;
            added.push(is_new);
        }
    }
    pages.retain(|_, (_, has_changed)| *has_changed);
    if created {
        summary.take_revision();
    }
    if created || !pages.is_empty() {
        table.put(key, filter.encode_to_vec().into());
    }
    *written_bytes += pages.len() * PAGE_BYTES;
    pages.into_iter().for_each(|(key, (page, _))| table.put(key, page.into()));
    if request.build == 0 {
        summary.bloom_added_at_us = summary.time_us;
    }
    added.truncate(reported_items(request));
    Ok(Ok(v1::AddToBloomResponse { added, created }.into()))
}

fn reported_items(request: &v1::AddToBloomRequest) -> usize {
    if request.initial_capacity == 0 { 0 } else { request.items.len() }
}

/// An add cannot be undone, so its room in the retry table is checked before it runs.
pub fn largest_outcome(request: &v1::AddToBloomRequest) -> v1::Outcome {
    v1::AddToBloomResponse { added: vec![true; reported_items(request)], created: true }.into()
}

/// Bits are only ever set, so what was added since the build started stays.
pub fn load(
    table: &mut impl Table,
    request: &v1::LoadBloomRequest,
    written_bytes: &mut usize,
) -> Written {
    let (key, mut filter) = read(table, &request.namespace, &request.name)?;
    let Some(build) = filter.next.as_mut().filter(|next| next.id == request.build) else {
        return Ok(Err(build_ended()));
    };
    if request.pages.iter().any(|page| page.number >= build.pages) {
        return Ok(Err(Error::invalid("a page is past the end of the filter")));
    }
    let mut pages = Vec::new();
    for page in &request.pages {
        let key = numbered_key(BLOOM_PAGES, build.id, &page.number.to_be_bytes());
        let mut bits = page.bits.to_vec();
        let stored = read_page(table, &key)?.unwrap_or_default();
        bits.iter_mut().zip(stored).for_each(|(bits, stored)| *bits |= stored);
        pages.push((key, bits));
    }
    build.items = build.items.max(request.items);
    *written_bytes += pages.len() * PAGE_BYTES;
    table.put(key, filter.encode_to_vec().into());
    pages.into_iter().for_each(|(key, bits)| table.put(key, bits.into()));
    Ok(Ok(v1::LoadBloomResponse {}.into()))
}

/// Each filter's live build, and then its pages. One that needs vouching would lack later rows.
pub fn export<'a>(
    range: impl Fn(&[u8], &[u8]) -> Result<Pairs<'a>, Fault>,
    mut take: impl FnMut(Kind) -> bool,
) -> Result<(), Fault> {
    let malformed = || Fault::Malformed("a Bloom filter cannot be decoded");
    for pair in range(&[BLOOMS], &[BLOOMS + 1])? {
        let (key, stored) = pair?;
        let live = Filter::decode(stored).map_err(|_| malformed())?.live;
        let Some(build) = live.filter(|live| live.vouched_until_us.is_none()) else { continue };
        let end = key.iter().position(|&byte| byte == 0).ok_or_else(malformed)?;
        let namespace = str::from_utf8(&key[1..end]).map_err(|_| malformed())?.into();
        let (Build { capacity, error_rate, items, .. }, name) = (build, key.slice(end + 1..));
        if !take(Kind::Bloom(v1::BackupBloom { namespace, name, capacity, error_rate, items })) {
            return Ok(());
        }
        let prefix = numbered_key(BLOOM_PAGES, build.id, &[]);
        for pair in range(&prefix, &prefix_end(&prefix))? {
            let (key, bits) = pair?;
            let number = split_numbered(key)?.1.try_get_u64().map_err(|_| malformed())?;
            if !take(Kind::Page(v1::BloomPage { number, bits })) {
                return Ok(());
            }
        }
    }
    Ok(())
}

pub fn finish_build(
    summary: &mut Summary,
    table: &mut impl Table,
    request: &v1::FinishBloomBuildRequest,
) -> Written {
    let (key, Filter { live, next }) = read(table, &request.namespace, &request.name)?;
    if next.is_none_or(|next| next.id != request.build) {
        return Ok(Err(build_ended()));
    }
    Ok(discard(summary, &[live]).map(|()| {
        table.put(key, Filter { live: next, next: None }.encode_to_vec().into());
        v1::FinishBloomBuildResponse {}.into()
    }))
}

pub fn vouch(
    summary: &Summary,
    table: &mut impl Table,
    request: &v1::VouchForBloomRequest,
) -> Written {
    let (key, mut filter) = read(table, &request.namespace, &request.name)?;
    if let Some(until_us) = filter.live.as_mut().and_then(|live| live.vouched_until_us.as_mut()) {
        *until_us = summary.time_us.saturating_add(u64::from(request.ttl_ms) * 1_000);
        table.put(key, filter.encode_to_vec().into());
    }
    Ok(Ok(v1::VouchForBloomResponse {}.into()))
}

pub fn delete(
    summary: &mut Summary,
    table: &mut impl Table,
    request: &v1::DeleteBloomRequest,
) -> Written {
    let (key, Filter { live, next }) = read(table, &request.namespace, &request.name)?;
    Ok(discard(summary, &[live, next]).map(|()| {
        table.delete(key);
        v1::DeleteBloomResponse { deleted: live.or(next).is_some() }.into()
    }))
}

pub fn test(
    table: &impl Table,
    request: &v1::TestBloomRequest,
    now_us: u64,
) -> Result<v1::TestBloomResponse, Fault> {
    let Some(build) = read(table, &request.namespace, &request.name)?.1.live else {
        return Ok(v1::TestBloomResponse { absent: vec![false; request.items.len()], info: None });
    };
    let is_absent = |item: &Bytes| {
        if build.vouched_until_us.is_some_and(|until_us| until_us <= now_us) {
            return Ok(false);
        }
        let (key, mut bits) = build.locate(item);
        Ok(read_page(table, &key)?
            .is_none_or(|page| bits.any(|(index, mask)| page[index] & mask == 0)))
    };
    let Build { capacity, error_rate, items, .. } = build;
    let needs_vouching = build.vouched_until_us.is_some();
    let bytes = build.pages.saturating_mul(PAGE_BYTES as u64);
    Ok(v1::TestBloomResponse {
        absent: request.items.iter().map(is_absent).collect::<Result<_, Fault>>()?,
        info: Some(v1::BloomInfo { capacity, error_rate, items, bytes, needs_vouching }),
    })
}

pub fn sweep(summary: &mut Summary, table: &mut impl Table) -> Result<(), Fault> {
    let mut keys_left = SWEPT_KEYS;
    while !summary.dead_builds.is_empty() && keys_left > 0 {
        let at = if summary.is_level_1() { summary.dead_builds.len() - 1 } else { 0 };
        let prefix = numbered_key(BLOOM_PAGES, summary.dead_builds[at], &[]);
        let from = std::mem::take(&mut summary.next_dead_page).max(prefix.clone());
        match delete_range(table, &from, &prefix_end(&prefix), &mut keys_left)? {
            None => _ = summary.dead_builds.remove(at),
            Some(_) if summary.is_level_1() => {}
            Some(rest) => summary.next_dead_page = rest,
        }
    }
    Ok(())
}
