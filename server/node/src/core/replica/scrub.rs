//! Compares a shard's replicas, a slice at a time.
//!
//! An entry names the key at which the slice starts. Each replica hashes it as of that entry, and
//! tells the others. One that a majority contradicts is damaged, though its checksums hold.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_shard::Command;

use super::Replica;
use crate::Error;
use crate::core::TrafficClass;
use crate::core::apply::state::Slice;
use crate::core::env::Env;
use crate::core::jobs::Work;
use crate::core::scrub::rest_after;
use crate::wire::Scrubbed;

#[derive(Default)]
pub struct Slices {
    /// Where the next starts. Followers know that too, so a new leader goes on from there.
    next_key: Bytes,
    /// When the job began, while one runs.
    pub hashing_since: Option<Duration>,
    own: Option<Scrubbed>,
    /// Each peer's latest, by node id.
    heard: BTreeMap<u64, Scrubbed>,
    is_judged: bool,
}

impl Replica {
    pub fn propose_scrub(&mut self, env: &mut Env) {
        // Without a majority, such entries would pile up.
        if self.may_change_config(env) && !self.is_scanned() {
            let scrub_from = Some(self.applier.slices.next_key.clone());
            let scrub_bytes = env.config.scrub_bytes;
            self.propose(Command { scrub_from, scrub_bytes, ..Default::default() }, env);
        }
    }

    pub(super) fn start_slice(&mut self, slice: Box<Slice>, env: &mut Env) {
        if self.applier.slices.hashing_since.is_none() {
            self.applier.slices.hashing_since = Some(env.now.mono);
            env.start_job(Work::ScrubSlice(slice));
        }
    }

    pub(super) fn slice_hashed(&mut self, own: Scrubbed, next_key: Bytes, env: &mut Env) {
        let (slices, now) = (&mut self.applier.slices, env.now.mono);
        let took = now - slices.hashing_since.take().unwrap_or(now);
        if self.lead.is_some() {
            // A node also hashes the slices of the shards that it follows.
            env.next_slice_at = env.next_slice_at.max(now + rest_after(took * env.map.replication));
        }
        env.count("slices_scrubbed");
        if next_key.is_empty() {
            env.count("shards_scrubbed");
        }
        (slices.own, slices.next_key, slices.is_judged) = (Some(own), next_key, false);
        for peer in &self.peers {
            env.batch_to(peer.replica.node_id, TrafficClass::Control).scrubbed.push(own);
        }
    }

    pub fn hear_scrubbed(&mut self, node_id: u64, scrubbed: Scrubbed) {
        if self.peers.iter().any(|peer| peer.replica.node_id == node_id) {
            self.applier.slices.heard.insert(node_id, scrubbed);
            self.applier.slices.is_judged = false;
        }
    }

    pub(super) fn judge_slice(&mut self, env: &mut Env) -> Result<(), Error> {
        let is_judged = std::mem::replace(&mut self.applier.slices.is_judged, true);
        let Slices { own: Some(own), heard, .. } = &self.applier.slices else { return Ok(()) };
        if is_judged {
            return Ok(());
        }
        let (group, voters) = (self.group, &self.roster().voters);
        let others = voters.iter().filter_map(|voter| heard.get(&voter.node_id));
        let differing = others.filter(|other| other.index == own.index && other.hash != own.hash);
        let agreeing_with = |one| differing.clone().filter(|other| *other == one).count();
        match differing.clone().map(agreeing_with).max() {
            None => {}
            Some(most) if 2 * most > voters.len() => {
                let what = format!("shard {group} differs from most of its replicas");
                return Err(Error::damaged(what));
            }
            Some(_) => {
                tracing::warn!(group, "the replicas differ; see `ringkeep cluster verify`");
                env.count("slices_differing");
            }
        }
        Ok(())
    }
}
