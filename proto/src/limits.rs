//! The limits on requests. Past one, a request is refused and nothing changes.

pub const MAX_NAMESPACE_BYTES: usize = 128;
pub const MAX_KEY_BYTES: usize = 8 << 10;
pub const MAX_VALUE_BYTES: usize = 8 << 20;
/// An encoded request, and also its response.
pub const MAX_REQUEST_BYTES: usize = 64 << 20;
/// A gRPC message: the largest request, and room for what wraps it.
pub const MAX_MESSAGE_BYTES: usize = MAX_REQUEST_BYTES + (4 << 20);
/// Keys in one transaction, and also its operations.
pub const MAX_TXN_KEYS: usize = 10_000;
/// Of collections, that one request names.
pub const MAX_ELEMENTS: usize = 100_000;
/// Keys or elements in a Redis command, `EXEC` or script. Their bytes count too.
pub const MAX_UNIT_ITEMS: usize = 1 << 20;
/// A request of so many keys and elements is *huge*. It is kept off the threads that serve others.
pub const MIN_HUGE_ITEMS: usize = 4 * MAX_TXN_KEYS;
/// A page of a sorted set or a stream may be one value of the greatest size, with its key.
pub const MAX_PAGE_VALUE_BYTES: usize = MAX_VALUE_BYTES + (64 << 10);
/// Of one list.
pub const MAX_RUNS: usize = 256;
/// How long an attempt of a transaction may keep its pins.
pub const MAX_PIN_TTL_MS: u32 = 60_000;
/// Calls in one `BatchRequest` or `CallBatch`.
pub const MAX_BATCH_CALLS: usize = 10_000;
pub const DEFAULT_PAGE_ITEMS: u32 = 1_000;
pub const MAX_PAGE_ITEMS: u32 = 10_000;
/// Keys and values in one page. Any single item fits.
pub const MAX_PAGE_BYTES: u32 = 16 << 20;
/// 100 years of 365.25 days.
pub const MAX_TTL_MS: u64 = 36_525 * 24 * 3_600 * 1_000;
/// How far ahead a deadline may be. Only the Redis port gives a TTL that needs it.
pub const MAX_DEADLINE_MS: u64 = 1_000 * MAX_TTL_MS;
/// How far ahead of cluster time a write id may expire.
pub const MAX_WRITE_ID_LIFE_US: u64 = 60_000_000;
pub const MAX_SHARDS: u32 = 1_024;
pub const MAX_WEIGHT: u32 = 1_000;

pub const MIN_LEASE_TTL_MS: u64 = 100;
pub const MAX_LEASE_TTL_MS: u64 = 24 * 3_600 * 1_000;
/// A lease's label, and a lock's owner.
pub const MAX_LABEL_BYTES: usize = 256;
pub const MAX_LOCK_VALUE_BYTES: usize = 1 << 10;
/// Filters in one `ReadChangesRequest`.
pub const MAX_FILTERS: usize = 256;

/// On one cache entry.
pub const MAX_TAGS: usize = 16;
pub const MAX_TAG_BYTES: usize = 255;
pub const MAX_REPEAT_AFTER_MS: u64 = 24 * 3_600 * 1_000;
/// In one call.
pub const MAX_BLOOM_ITEMS: usize = 1_000;
pub const MAX_BLOOM_BYTES: u64 = 256 << 20;
pub const BLOOM_ERROR_RATES: std::ops::RangeInclusive<f64> = 1e-9..=0.5;
pub const MAX_BUDGET_BYTES: u64 = 1 << 50;

/// In one `LoadBloomRequest`.
pub const MAX_BLOOM_PAGES: usize = 256;
/// Leaves revisions room to rise below 2^53.
pub const MAX_RAISED_REVISION: u64 = 1 << 52;

pub const MAX_USERS: usize = 1_024;
/// Of one user.
pub const MAX_RIGHTS: usize = 64;
pub const MAX_USER_NAME_BYTES: usize = 64;
pub const PASSWORD_BYTES: std::ops::RangeInclusive<usize> = 8..=1_024;
/// Redis commands that are forwarded to a leader together.
pub const MAX_UNIT_BYTES: usize = 256 << 10;
