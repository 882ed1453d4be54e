//! Ringkeep's membership and shard placement.
