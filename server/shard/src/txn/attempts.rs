//! The transactions that are prepared on this shard, and the decisions that it keeps as a primary.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use ringkeep_proto::v1::{Fence, Overdue, Verdict};

use super::pins::{Attempt, PinMode, Pins, Span};
use crate::format::layout::{DECISIONS, PREPARED};
use crate::format::rows::{ROW_OVERHEAD_BYTES, Rows};
use crate::kv::changes::Effects;
use crate::{Fault, Table};

const MAX_LISTED: usize = 256;
/// A pin's place in the index. Changing it changes what a log means.
const SPAN_OVERHEAD_BYTES: usize = 128;

/// A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Prepared {
    #[prost(uint32, tag = "1")]
    pub primary: u32,
    #[prost(uint64, tag = "2")]
    pub deadline_us: u64,
    #[prost(message, repeated, tag = "3")]
    pub spans: Vec<Span>,
    /// Those that held. Their locks pass to no one else while this lasts.
    #[prost(message, repeated, tag = "4")]
    pub fences: Vec<Fence>,
    /// Of the records that it writes.
    #[prost(uint64, tag = "5")]
    pub revision: u64,
    #[prost(message, required, tag = "6")]
    pub success: Effects,
    #[prost(message, required, tag = "7")]
    pub failure: Effects,
    /// The most that it adds to each namespace.
    #[prost(btree_map = "string, int64", tag = "8")]
    pub growth: BTreeMap<String, i64>,
}

/// That an attempt has committed. An abort needs none. A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Decision {
    #[prost(enumeration = "Verdict", tag = "1")]
    pub verdict: i32,
    #[prost(uint64, tag = "2")]
    pub deadline_us: u64,
    #[prost(uint32, repeated, tag = "3")]
    pub participants: Vec<u32>,
}

impl Prepared {
    fn charge(&self) -> usize {
        ROW_OVERHEAD_BYTES + self.encoded_len() + self.spans.len() * SPAN_OVERHEAD_BYTES
    }
}

impl Decision {
    fn charge(&self) -> usize {
        ROW_OVERHEAD_BYTES + size_of_val(&self.participants[..])
    }
}

#[derive(Default)]
pub struct Attempts {
    prepared: Rows<PREPARED, Attempt, Prepared>,
    decisions: Rows<DECISIONS, Attempt, Decision>,
    /// With whether it is the decision's.
    by_deadline: BTreeSet<(u64, Attempt, bool)>,
    pub pins: Pins,
    pub prepared_bytes: usize,
    pub decision_bytes: usize,
}

impl Attempts {
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let (prepared, decisions): (Rows<PREPARED, _, _>, Rows<DECISIONS, _, _>) =
            (Rows::open(table)?, Rows::open(table)?);
        let mut all = Self::default();
        prepared.range(..).for_each(|(attempt, row)| all.index_prepared(attempt, row));
        decisions.range(..).for_each(|(attempt, row)| all.index_decision(attempt, row));
        Ok(Self { prepared, decisions, ..all })
    }

    pub fn save(&mut self, table: &mut impl Table) {
        self.prepared.save(table);
        self.decisions.save(table);
    }

    pub fn prepared(&self, attempt: Attempt) -> Option<&Prepared> {
        self.prepared.get(attempt)
    }

    pub fn is_prepared(&self, attempt: Attempt) -> bool {
        self.prepared(attempt).is_some()
    }

    pub fn all_prepared(&self) -> impl Iterator<Item = &Prepared> {
        self.prepared.range(..).map(|(_, prepared)| prepared)
    }

    pub fn has_staged(&self) -> bool {
        self.all_prepared().flat_map(|row| &row.spans).any(|span| span.mode() == PinMode::Staged)
    }

    /// What prepared writes may still add to a namespace.
    pub fn reserved_bytes(&self, name: &str) -> u64 {
        let growth = self.all_prepared().filter_map(|prepared| prepared.growth.get(name));
        growth.fold(0, |sum, &bytes| sum.saturating_add(bytes.max(0) as u64))
    }

    /// The attempt must not be prepared.
    pub fn insert(&mut self, attempt: Attempt, prepared: Prepared) {
        self.index_prepared(attempt, &prepared);
        self.prepared.insert(attempt, prepared);
    }

    pub fn remove(&mut self, attempt: Attempt) -> Option<Prepared> {
        let prepared = self.prepared.remove(attempt)?;
        self.by_deadline.remove(&(prepared.deadline_us, attempt, false));
        self.pins.remove(attempt, &prepared.spans);
        self.prepared_bytes -= prepared.charge();
        Some(prepared)
    }

    pub fn verdict(&self, attempt: Attempt) -> Option<Verdict> {
        self.decisions.get(attempt).map(Decision::verdict)
    }

    /// The attempt must not be decided.
    pub fn decide(&mut self, attempt: Attempt, decision: Decision) {
        self.index_decision(attempt, &decision);
        self.decisions.insert(attempt, decision);
    }

    pub fn forget(&mut self, attempt: Attempt) {
        if let Some(decision) = self.decisions.remove(attempt) {
            self.by_deadline.remove(&(decision.deadline_us, attempt, true));
            self.decision_bytes -= decision.charge();
        }
    }

    pub fn next_deadline_us(&self) -> Option<u64> {
        self.by_deadline.first().map(|&(deadline_us, ..)| deadline_us)
    }

    /// The prepared ones first, and of each kind those from a place that moves with the time, so
    /// that some which cannot be settled yet do not hide the others.
    pub fn overdue(&self, now_us: u64) -> Vec<Overdue> {
        let due = self.by_deadline.iter().take_while(|&&(deadline_us, ..)| deadline_us <= now_us);
        let mut due: Vec<_> = due.collect();
        let turn = now_us as usize % due.len().max(1);
        due.rotate_left(turn);
        due.sort_by_key(|&&(.., is_decision)| is_decision);
        let show = |&(deadline_us, id @ (user_id, attempt), is_decision): &(u64, Attempt, bool)| {
            let overdue = Overdue { user_id, attempt, deadline_us, ..Default::default() };
            Some(match is_decision {
                false => Overdue { primary: self.prepared(id)?.primary, ..overdue },
                true => {
                    let Decision { verdict, participants, .. } = self.decisions.get(id)?.clone();
                    Overdue { verdict, participants, ..overdue }
                }
            })
        };
        due.into_iter().take(MAX_LISTED).filter_map(show).collect()
    }

    fn index_prepared(&mut self, attempt: Attempt, prepared: &Prepared) {
        self.by_deadline.insert((prepared.deadline_us, attempt, false));
        self.pins.insert(attempt, &prepared.spans);
        self.prepared_bytes += prepared.charge();
    }

    fn index_decision(&mut self, attempt: Attempt, decision: &Decision) {
        self.by_deadline.insert((decision.deadline_us, attempt, true));
        self.decision_bytes += decision.charge();
    }
}
