//! What each namespace holds on this shard, and its share of the namespace's budget.
//!
//! A write to a store that does not fit the share *asks* for more, and is told "busy". The node
//! that divides the budget then raises the share, or denies the ask. Only that makes the refusal
//! final, so room that any shard had freed before the write was sent is always found.

use prost::Message;
use ringkeep_proto::namespace_or_default;
use ringkeep_proto::v1::{self, Error, ErrorCode, NamespaceSettings, Outcome, Policy, WriteId};

use crate::format::layout::{DEADLINES, Summary, namespace_of, numbered_key, split_numbered};
use crate::{Fault, Table};

// Changing one of these changes what a log means.
const MAX_NAMESPACES: usize = 4_096;
const MAX_BUDGETS: usize = 256;
const MAX_ASKS: usize = 256;
/// A client's writes whose ids expire this close together were sent together, and share a denial.
const SAME_BATCH_US: u64 = 5_000;

/// A stored format, as are the others here.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Size {
    #[prost(uint64, tag = "1")]
    pub keys: u64,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Budget {
    #[prost(message, required, tag = "1")]
    settings: NamespaceSettings,
    #[prost(uint64, tag = "2")]
    version: u64,
    #[prost(uint64, tag = "3")]
    share_bytes: u64,
    #[prost(uint64, tag = "4")]
    asks: u64,
    #[prost(uint64, tag = "5")]
    denied_asks: u64,
    /// Oldest first.
    #[prost(message, repeated, tag = "6")]
    asking: Vec<Ask>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Ask {
    #[prost(message, required, tag = "1")]
    id: WriteId,
    #[prost(uint64, tag = "2")]
    number: u64,
    #[prost(uint64, tag = "3")]
    bytes: u64,
}

impl Summary {
    pub fn size_of(&self, name: &str) -> Size {
        self.sizes.get(name).copied().unwrap_or_default()
    }

    pub fn is_cache(&self, name: &str) -> bool {
        let set = self.budgets.get(name).map(|budget| budget.settings);
        set.unwrap_or_else(|| NamespaceSettings::initial(name)).policy() == Policy::Cache
    }

    /// How much a cache must evict to fit its share of its budget, and what the disks allow it.
    /// Always 0 for a store.
    pub fn excess_bytes(&self, name: &str, disk_limit_bytes: Option<u64>) -> u64 {
        let budget = self.budgets.get(name).filter(|budget| budget.evicts());
        let limits =
            [budget.map(|b| b.share_bytes), disk_limit_bytes.filter(|_| self.is_cache(name))];
        let limit = limits.into_iter().flatten().min();
        limit.map_or(0, |limit| self.size_of(name).bytes.saturating_sub(limit))
    }
}

/// A summary's policies, for use while it changes.
pub struct Policies {
    /// The namespaces that have another policy than their name gives.
    changed: Vec<String>,
}

impl Policies {
    pub fn of(summary: &Summary) -> Self {
        let names = summary.budgets.keys();
        let changed = names.filter(|name| summary.is_cache(name) != is_named_cache(name));
        Self { changed: changed.cloned().collect() }
    }

    pub fn is_cache(&self, name: &str) -> bool {
        is_named_cache(name) != self.changed.iter().any(|changed| changed == name)
    }
}

fn is_named_cache(name: &str) -> bool {
    NamespaceSettings::initial(name).policy() == Policy::Cache
}

impl Budget {
    fn has_denied(&self, id: WriteId, bytes: u64) -> bool {
        let mut denied = self.asking.iter().take_while(|ask| ask.number <= self.denied_asks);
        denied.any(|ask| {
            let is_alike = ask.bytes <= bytes
                && ask.id.expires_at_us.abs_diff(id.expires_at_us) <= SAME_BATCH_US;
            ask.id.client == id.client && (ask.id.sequence == id.sequence || is_alike)
        })
    }

    pub fn evicts(&self) -> bool {
        self.settings.policy() == Policy::Cache && self.settings.max_bytes > 0
    }

    fn refuses(&self) -> bool {
        self.settings.policy() == Policy::Store && self.settings.max_bytes > 0
    }
}

/// Counts the replacement of a record, whose old and new bytes are `None` where there is none.
pub fn recount(summary: &mut Summary, record_key: &[u8], old: Option<u64>, new: Option<u64>) {
    if old == new {
        return;
    }
    // The counts were read from the table, so they may be anything.
    let adjust = |keys: &mut u64, bytes: &mut u64| {
        *keys = keys.saturating_add(new.is_some().into()).saturating_sub(old.is_some().into());
        *bytes = bytes.saturating_add(new.unwrap_or(0)).saturating_sub(old.unwrap_or(0));
    };
    adjust(&mut summary.keys, &mut summary.bytes);
    let name = namespace_of(record_key);
    let size = match summary.sizes.get_mut(name) {
        Some(size) => size,
        None => summary.sizes.entry(name.to_owned()).or_default(),
    };
    adjust(&mut size.keys, &mut size.bytes);
    if size.keys == 0 {
        summary.sizes.remove(name);
    }
}

/// Counts a key that gets a TTL, or loses it.
pub fn recount_expiring(summary: &mut Summary, record_key: &[u8], has_ttl: bool) {
    let (counts, name) = (&mut summary.expiring_keys, namespace_of(record_key));
    match counts.get_mut(name) {
        Some(count) if has_ttl => *count = count.saturating_add(1),
        Some(count @ 2..) => *count -= 1,
        None if has_ttl => _ = counts.insert(name.to_owned(), 1),
        _ => _ = counts.remove(name),
    }
}

/// Level 1 keeps no such count, so it is made once, as a shard leaves that level.
pub fn count_expiring(summary: &mut Summary, table: &mut impl Table) -> Result<(), Fault> {
    let Some(from_us) = summary.next_deadline_us else { return Ok(()) };
    table.await_disk()?;
    for pair in table.range(&numbered_key(DEADLINES, from_us, &[]), &[DEADLINES + 1])? {
        recount_expiring(summary, &split_numbered(pair?.0)?.1, true);
    }
    Ok(())
}

/// False if [`admit`] would take any write, which spares counting its bytes.
pub fn may_refuse(summary: &Summary) -> bool {
    !summary.budgets.is_empty() || summary.sizes.len() >= MAX_NAMESPACES
}

/// Decides whether the write `id` may grow a namespace by `bytes`, beside those that are `reserved`.
pub fn admit(
    summary: &mut Summary,
    name: &str,
    (bytes, reserved): (i64, impl FnOnce() -> u64),
    id: &WriteId,
) -> Result<(), Error> {
    if summary.sizes.len() >= MAX_NAMESPACES && !summary.sizes.contains_key(name) {
        let message = format!(
            "the shard has keys in {MAX_NAMESPACES} namespaces, which is the limit; use fewer, \
             with prefixes in their keys"
        );
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    let Some(budget) = summary.budgets.get_mut(name).filter(|budget| budget.refuses()) else {
        return Ok(());
    };
    let used = summary.sizes.get(name).map_or(0, |size| size.bytes);
    let is_own = |ask: &Ask| (ask.id.client, ask.id.sequence) == (id.client, id.sequence);
    if bytes <= 0
        || used.saturating_add_signed(bytes).saturating_add(reserved()) <= budget.share_bytes
    {
        budget.asking.retain(|ask| !is_own(ask));
        return Ok(());
    }
    let (bytes, max_bytes, denied) = (bytes as u64, budget.settings.max_bytes, budget.denied_asks);
    budget.asking.retain(|ask| ask.id.expires_at_us > summary.time_us);
    if bytes > max_bytes || budget.has_denied(*id, bytes) {
        let message = format!(
            "the namespace \"{name}\" has no room for this write in its budget of {max_bytes} \
             bytes; delete keys, or raise the budget with `ringkeep namespace set`"
        );
        return Err(Error::new(ErrorCode::NamespaceFull, message));
    }
    if !budget.asking.iter().any(is_own) {
        if budget.asking.len() >= MAX_ASKS && budget.asking[0].number <= denied {
            budget.asking.remove(0);
        }
        if budget.asking.len() < MAX_ASKS {
            budget.asks = budget.asks.saturating_add(1);
            budget.asking.push(Ask { id: *id, number: budget.asks, bytes });
        }
    }
    let message = format!(
        "the shard waits for more of the budget of namespace \"{name}\", which may be full; see \
         `ringkeep namespace list`"
    );
    Err(Error::new(ErrorCode::Busy, message))
}

pub fn set(summary: &mut Summary, request: &v1::SetNamespaceRequest) -> Result<Outcome, Error> {
    let name = namespace_or_default(&request.namespace);
    let old = summary.budgets.get(name).map(|old| (old.version, old.asks));
    if old.is_none() && summary.budgets.len() >= MAX_BUDGETS {
        let message =
            format!("{MAX_BUDGETS} namespaces have settings, which is the limit; use one of those");
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    let (old_version, asks) = old.unwrap_or_default();
    let version = match request.version {
        0 => summary.take_revision().max(old_version.saturating_add(1)),
        given => given,
    };
    if version > old_version {
        let settings = request.settings.unwrap_or_default();
        // Until the budget is divided, a cache evicts no more than it must, and a store takes only
        // what it was sure of before.
        let old = summary.budgets.get(name);
        let share_bytes =
            match old.filter(|old| old.refuses() && old.settings.max_bytes <= settings.max_bytes) {
                _ if settings.policy() == Policy::Cache => settings.max_bytes,
                kept => kept.map_or(0, |old| old.share_bytes),
            };
        let budget = Budget { settings, version, share_bytes, asks, ..Default::default() };
        // A cut has no copies of a cache's keys.
        if !summary.is_level_1() && summary.is_cache(name) != (settings.policy() == Policy::Cache) {
            summary.end_cut();
        }
        summary.budgets.insert(name.to_owned(), budget);
    }
    Ok(v1::SetNamespaceResponse { version }.into())
}

pub fn set_share(summary: &mut Summary, request: &v1::SetShareRequest) -> v1::SetShareResponse {
    let budget = summary.budgets.get_mut(namespace_or_default(&request.namespace));
    if let Some(budget) = budget.filter(|budget| budget.version == request.version) {
        budget.share_bytes = request.share_bytes;
        budget.denied_asks = request.denied_asks.min(budget.asks).max(budget.denied_asks);
    }
    v1::SetShareResponse {}
}

pub fn settings(summary: &Summary) -> impl Iterator<Item = v1::SetNamespaceRequest> {
    summary.budgets.iter().map(|(name, &Budget { settings, version, .. })| {
        v1::SetNamespaceRequest { namespace: name.clone(), settings: Some(settings), version }
    })
}

pub fn usage<'a>(
    summary: &'a Summary,
    with_locks: impl Iterator<Item = &'a str>,
    request: &v1::ReadUsageRequest,
    now_us: u64,
) -> Vec<v1::Usage> {
    let unset = |name: &&str| !request.only_with_settings && !summary.budgets.contains_key(*name);
    let with_locks = with_locks.take(if request.only_with_settings { 0 } else { MAX_NAMESPACES });
    let keyless = with_locks.filter(|name| !summary.sizes.contains_key(*name));
    let describe = |name: &str| {
        let unset = Budget { settings: NamespaceSettings::initial(name), ..Default::default() };
        let (budget, Size { keys, bytes }) =
            (summary.budgets.get(name).unwrap_or(&unset), summary.size_of(name));
        let waiting = budget
            .asking
            .iter()
            .filter(|ask| ask.id.expires_at_us > now_us)
            // One that shares a denial is not tried again, and must not take others' room.
            .filter(|ask| !budget.has_denied(ask.id, ask.bytes));
        v1::Usage {
            namespace: Some(v1::Namespace {
                name: name.into(),
                settings: Some(budget.settings),
                keys,
                bytes,
                expiring_keys: summary.expiring_keys.get(name).copied().unwrap_or(0),
            }),
            version: budget.version,
            share_bytes: budget.share_bytes,
            asks: budget.asks,
            sweeping: summary.tombstones.iter().any(|t| namespace_of(&t.prefix) == name),
            wanted_bytes: waiting.fold(0, |sum, ask| ask.bytes.saturating_add(sum)),
        }
    };
    let others = summary.sizes.keys().map(String::as_str).chain(keyless).filter(unset);
    summary.budgets.keys().map(String::as_str).chain(others).map(describe).collect()
}
