//! Runs forwarded units on their shard's leader, which reads its own state directly.
//!
//! Only brief work is done here. Units that reach another shard are left to a lane of the leader's
//! node. Those that are long, or that fail in any way, are *declined*, and the node that sent them then
//! runs them itself.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::internal::UnitRequest;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{Error, Operation, Outcome, TxnRequest};

use crate::Unit;
use crate::draft::{Draft, Fetched, MAX_BRIEF_BYTES, Pace, Source, Wants};
use crate::unit::{Passed, pass};
use crate::wire::{decode_units, encode_replies};

/// The units of one request. They take effect together.
#[derive(Default)]
pub struct Forwarded {
    units: Vec<Unit>,
    is_resp3: bool,
}

/// All that a run depends on, besides the shard's keys.
#[derive(Clone, Copy)]
pub struct Setting {
    pub shard: u32,
    pub shards: u32,
    /// Cluster time.
    pub now_us: u64,
    pub seed: u64,
}

/// What units have come to. The default is that of declined ones.
#[derive(Default)]
pub struct Effects {
    /// Their writes, with a guard for each key that they read. Valid, and of this shard.
    pub transaction: TxnRequest,
    /// It is true exactly if the guards hold.
    pub reply: Bytes,
    /// They have not run, since they reach another shard.
    pub spans_shards: bool,
}

/// Answers a read from the shard's state, or gives `None` to stop the run.
pub type Read<'a> = &'a mut dyn FnMut(&Operation) -> Option<Outcome>;

struct OwnShard<'a> {
    setting: Setting,
    read: Read<'a>,
    has_left: bool,
}

impl Forwarded {
    /// What cannot be decoded is declined when it is run.
    pub fn decode(request: &UnitRequest) -> Self {
        let decoded = decode_units(request.body.clone());
        decoded.map(|(units, is_resp3)| Self { units, is_resp3 }).unwrap_or_default()
    }

    /// The keys that the units declare.
    pub fn keys(&self) -> impl Iterator<Item = &Bytes> {
        self.units.iter().flat_map(Unit::keys).map(|(_, name)| name)
    }

    /// Of the first unit's command.
    pub fn name(&self) -> &'static str {
        match self.units.first() {
            Some(Unit::Single(call)) => call.command.name,
            _ => "exec",
        }
    }

    pub fn script_bytes(&self) -> usize {
        self.units
            .iter()
            .flat_map(Unit::calls)
            .filter_map(|call| call.script.as_ref())
            .map(Bytes::len)
            .sum()
    }

    /// Also returns how much work that was, as the bytes that would take as long to apply.
    pub fn run(&self, setting: Setting, read: Read) -> (Effects, usize) {
        let mut draft = Draft::new(setting.seed);
        draft.now_us = setting.now_us;
        draft.allow_for(self.units.iter().map(Unit::scripts).sum());
        let mut source = OwnShard { setting, read, has_left: false };
        match self.try_run(&mut draft, &mut source) {
            Some(effects) => (effects, draft.work_bytes()),
            None => {
                (Effects { spans_shards: source.has_left, ..Effects::default() }, MAX_BRIEF_BYTES)
            }
        }
    }

    fn try_run(&self, draft: &mut Draft, source: &mut OwnShard) -> Option<Effects> {
        let setting = source.setting;
        let Ok(Passed::Replies(replies)) = pass(draft, &self.units, Pace::Brief, Some(source))
        else {
            return None;
        };
        let transaction = draft.take_transaction();
        let is_own = |key: &Bytes| shard_of(key, setting.shards) == setting.shard;
        let is_local = transaction.touches().all(|touch| !touch.is_prefix && is_own(touch.key))
            && transaction.operations().filter_map(Operation::fence).all(|f| is_own(&f.name));
        source.has_left = !is_local;
        let reply = encode_replies(&self.units, &replies, self.is_resp3);
        let is_small = transaction.encoded_len() + reply.len() <= MAX_BRIEF_BYTES;
        (is_local && is_small && transaction.validate_large().is_ok()).then_some(Effects {
            transaction,
            reply,
            spans_shards: false,
        })
    }
}

impl Source for OwnShard<'_> {
    fn is_remote(&self) -> bool {
        false
    }

    fn fetch(&mut self, Wants { prefixes, reads }: Wants) -> Result<Fetched, Error> {
        let Setting { shard, shards, .. } = self.setting;
        let read = |read: &Operation| {
            self.has_left |= read.shard(shards) != Ok(Some(shard));
            (!self.has_left && read.validate().is_ok()).then(|| (self.read)(read)).flatten()
        };
        let outcomes = reads.iter().map(read).collect::<Option<_>>();
        let outcomes = outcomes.filter(|_| prefixes.is_empty());
        let outcomes = outcomes.ok_or_else(|| Error::invalid("the leader cannot read that"))?;
        Ok(Fetched { lists: Vec::new(), outcomes, is_atomic: false })
    }
}
