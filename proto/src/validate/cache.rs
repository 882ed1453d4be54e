//! The checks on requests about cache entries, Bloom filters and namespaces.

use bytes::Bytes;

use super::{Checked, key, namespace, value, within};
use crate::bloom::{PAGE_BYTES, Shape};
use crate::limits::*;
use crate::v1::invalidate_request::Target;
use crate::v1::{
    CacheInfo, Error, ErrorCode, InvalidateRequest, NewEntry, Policy, SetNamespaceRequest,
};

pub fn id(field: &str, id: u64) -> Checked {
    match id {
        0 => Err(Error::invalid(format!("the {field} is missing; use the one that was granted"))),
        _ => Ok(()),
    }
}

/// A ticket or a hold.
pub fn claim_on_key(ttl_ms: u64, tags: &[Bytes], repeat_after_ms: u64) -> Checked {
    if !(MIN_LEASE_TTL_MS..=MAX_LEASE_TTL_MS).contains(&ttl_ms) {
        return Err(Error::invalid(format!(
            "a ticket's or hold's TTL must be from {MIN_LEASE_TTL_MS} ms to 24 hours, and this is \
             {ttl_ms} ms; 3 s outlasts a failover"
        )));
    }
    all_tags(tags)?;
    repeat(repeat_after_ms)
}

pub fn info(info: &CacheInfo) -> Checked {
    all_tags(&info.tags)
}

fn all_tags(tags: &[Bytes]) -> Checked {
    within("entry", tags.len(), MAX_TAGS, "tags", "use fewer, or invalidate by prefix")?;
    tags.iter().try_for_each(|bytes| tag(bytes))
}

fn tag(tag: &[u8]) -> Checked {
    if tag.is_empty() {
        return Err(Error::invalid("a tag must not be empty"));
    }
    within("tag", tag.len(), MAX_TAG_BYTES, "bytes", "shorten it")
}

pub fn repeat(after_ms: u64) -> Checked {
    if after_ms > MAX_REPEAT_AFTER_MS {
        let message = "the delay before the repeat is past the limit of 24 hours; shorten it";
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}

pub fn entry(entry: &NewEntry) -> Checked {
    if entry.not_found && !entry.value.is_empty() {
        return Err(Error::invalid("an entry that is not_found has no value; leave one out"));
    }
    if entry.ttl_ms == 0 {
        return Err(Error::invalid("a cache entry needs a TTL of at least 1 ms"));
    }
    if entry.ttl_ms.saturating_add(entry.stale_ms) > MAX_TTL_MS {
        let message =
            "a cache entry's TTL and stale period are past the limit of 100 years; shorten them";
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    value(&entry.value)
}

pub fn invalidation(request: &InvalidateRequest) -> Checked {
    namespace(&request.namespace)?;
    repeat(request.repeat_after_ms)?;
    match &request.target {
        Some(Target::Prefix(prefix)) if prefix.is_empty() => Err(Error::invalid(
            "an empty prefix would invalidate the whole namespace; give a prefix, or ask for the \
             whole namespace explicitly",
        )),
        Some(Target::Key(bytes) | Target::Prefix(bytes)) => key(bytes),
        Some(Target::Tag(bytes)) => tag(bytes),
        Some(Target::WholeNamespace(true)) => Ok(()),
        Some(Target::WholeNamespace(false)) | None => {
            Err(Error::invalid("an invalidation needs one of key, prefix, tag and whole_namespace"))
        }
    }
}

pub fn bloom_shape(capacity: u64, error_rate: f64) -> Checked {
    if capacity == 0 {
        return Err(Error::invalid("a filter's capacity must be at least 1"));
    }
    if !BLOOM_ERROR_RATES.contains(&error_rate) {
        return Err(Error::invalid(format!(
            "a filter's error rate must be from 1e-9 to 0.5, and this is {error_rate:?}; \
             0.01 stands for 1%"
        )));
    }
    let bytes = Shape::of(capacity, error_rate).pages.saturating_mul(PAGE_BYTES as u64);
    let remedy = "allow more errors, or split the items among filters";
    within("filter", bytes as usize, MAX_BLOOM_BYTES as usize, "bytes", remedy)
}

pub fn bloom_items(items: &[Bytes]) -> Checked {
    within("call", items.len(), MAX_BLOOM_ITEMS, "items", "split it")?;
    items.iter().try_for_each(|item| within("item", item.len(), MAX_KEY_BYTES, "bytes", "hash it"))
}

pub fn settings(request: &SetNamespaceRequest) -> Checked {
    namespace(&request.namespace)?;
    let settings = request.settings.ok_or_else(|| Error::invalid("the settings are missing"))?;
    within(
        "budget",
        settings.max_bytes as usize,
        MAX_BUDGET_BYTES as usize,
        "bytes",
        "give 0 for none",
    )?;
    Policy::try_from(settings.policy).map(drop).map_err(|_| {
        Error::invalid(format!("{} is not a policy; use store or cache", settings.policy))
    })
}
