//! A shard's part in a backup, which must show all shards as of one instant while writes go on.
//!
//! That instant is the *cut*. Every shard pauses its writes briefly, and from then on keeps a copy
//! of whatever it changes ([`cut`]). [`export`] reads the table through those copies, and hands
//! over the settings, the lasting keys and the Bloom filters. It leaves out ephemeral keys, and
//! cache entries, which would undo later invalidations if they were restored.
//!
//! While a cut stands, every change of what a backup keeps must go through `Copying`. The copies
//! are replicated, so any later leader can export the same cut.

pub mod cut;
pub mod export;
