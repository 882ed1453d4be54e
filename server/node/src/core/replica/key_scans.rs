//! Keeps a replica's filter of keys fresh, for as long as the shard is small enough to have one.

use std::time::Duration;

use ringkeep_storage::KeyFilter;

use crate::core::apply::state::ShardState;
use crate::core::env::Env;
use crate::core::jobs::Work;

/// A scan reads the values too.
const MAX_SCANNED_BYTES: u64 = 64 << 20;
/// The core itself hashes the keys that no checkpoint has taken yet.
const MAX_DIRTY_BYTES: usize = 16 << 20;
const MIN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct KeyScans {
    next_at: Duration,
    /// The shard's size when a scan last found too many keys, which may be a collection's elements.
    too_many_at_bytes: Option<u64>,
    /// The generation that is being scanned. A snapshot may replace it meanwhile.
    scanned: Option<u64>,
    /// It waits here while the shard state is lent.
    finished: Option<Option<KeyFilter>>,
}

impl KeyScans {
    pub fn finish(&mut self, generation: u64, filter: Option<KeyFilter>) {
        if self.scanned.take_if(|scanned| *scanned == generation).is_some() {
            self.finished = Some(filter);
        }
    }

    pub fn tend(&mut self, group: u32, state: &mut ShardState, env: &mut Env) {
        let (store, size) = (&mut state.store, state.size);
        // What awaits the sweep is in no size, and a scan would meet it all.
        let is_sweeping = state.shard.has_bulk_to_sweep();
        if let Some(filter) = self.finished.take() {
            self.too_many_at_bytes =
                filter.is_none().then_some(if is_sweeping { u64::MAX } else { size.bytes });
            store.end_key_scan(filter);
        }
        if env.now.mono < self.next_at || !store.wants_key_scan() {
            return;
        }
        self.next_at = env.now.mono + MIN_INTERVAL;
        let filter_bytes = env.config.key_filter_bytes / env.map.shard_count().max(1) as usize;
        if size.keys <= KeyFilter::capacity_of(filter_bytes) as u64 / 2
            && size.bytes <= MAX_SCANNED_BYTES
            && store.dirty_bytes() <= MAX_DIRTY_BYTES
            && self.too_many_at_bytes.is_none_or(|bytes| !is_sweeping && size.bytes <= bytes / 2)
        {
            env.count("key_scans");
            self.scanned = Some(store.generation());
            env.start_job(Work::ScanKeys { group, scan: store.start_key_scan(filter_bytes) });
        }
    }
}
