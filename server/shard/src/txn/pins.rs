//! Which keys prepared transactions hold, and the line of writes that wait for them.
//!
//! A write that meets a pin is refused for now, and its client sends it again. Meanwhile it has a
//! place in the line, and no transaction that came later may pin what it needs. So none starves.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;
use prost::{Enumeration, Message};
use ringkeep_proto::v1::{Error, ErrorCode, Operation, WriteId, operation::Kind};

use crate::format::layout::{LEASE_KEYS, numbered_key, prefix_end, record_key, split_numbered};
use crate::locks::coordination::Coordination;
use crate::{Fault, Shard, Table};

// Changing one of these changes what a log means.
const MAX_WAITERS: usize = 128;
const WAITER_PATIENCE_US: u64 = 250_000;
/// A waiter with more keys, or longer ones, waits for a prefix of them.
const MAX_WAITER_SPANS: usize = 4;
const MAX_WAITER_KEY_BYTES: usize = 256;

/// A user's id, and the number that its client drew.
pub type Attempt = (u64, u64);
pub const NO_ATTEMPT: Attempt = (0, 0);

/// Each keeps out all that the one before it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum PinMode {
    /// Keeps out writes.
    Shared = 0,
    /// And other pins.
    Exclusive = 1,
    /// And reads: the write may have been committed already.
    Staged = 2,
}

/// A record's key or a prefix of those, and how it is held or wanted. A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Span {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bool, tag = "2")]
    pub is_prefix: bool,
    #[prost(enumeration = "PinMode", tag = "3")]
    pub mode: i32,
}

/// A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Waiter {
    #[prost(fixed64, tag = "1")]
    client: u64,
    #[prost(uint64, tag = "2")]
    sequence: u64,
    #[prost(uint64, tag = "3")]
    until_us: u64,
    #[prost(message, repeated, tag = "4")]
    spans: Vec<Span>,
}

impl Span {
    fn overlaps(&self, (key, is_prefix): (&[u8], bool)) -> bool {
        self.key == key
            || (self.is_prefix && key.starts_with(&self.key))
            || (is_prefix && self.key.starts_with(key))
    }

    fn place(&self) -> (&[u8], bool) {
        (&self.key, self.is_prefix)
    }

    fn writes(&self) -> bool {
        self.mode() != PinMode::Shared
    }
}

#[derive(Default)]
pub struct Pins {
    keys: BTreeMap<Bytes, Vec<(Attempt, PinMode)>>,
    prefixes: Vec<(Attempt, Span)>,
}

impl Pins {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.prefixes.is_empty()
    }

    pub fn insert(&mut self, attempt: Attempt, spans: &[Span]) {
        for span in spans {
            match span.is_prefix {
                true => self.prefixes.push((attempt, span.clone())),
                false => {
                    self.keys.entry(span.key.clone()).or_default().push((attempt, span.mode()))
                }
            }
        }
    }

    pub fn remove(&mut self, attempt: Attempt, spans: &[Span]) {
        self.prefixes.retain(|(holder, _)| *holder != attempt);
        for span in spans {
            if let Some(holders) = self.keys.get_mut(&span.key) {
                holders.retain(|(holder, _)| *holder != attempt);
                if holders.is_empty() {
                    self.keys.remove(&span.key);
                }
            }
        }
    }

    /// Whether any attempt but `own` has at least this mode of pin on a key, or on part of a
    /// prefix.
    pub fn has(&self, place: (&[u8], bool), least: PinMode, own: Attempt) -> bool {
        let counts = |&(holder, mode): &(Attempt, PinMode)| holder != own && mode >= least;
        let (key, is_prefix) = place;
        let within =
            |pinned: &Bytes| if is_prefix { pinned.starts_with(key) } else { pinned == key };
        self.keys_from(key)
            .take_while(|(pinned, _)| within(pinned))
            .any(|(_, h)| h.iter().any(counts))
            || self
                .prefixes
                .iter()
                .any(|(h, span)| counts(&(*h, span.mode())) && span.overlaps(place))
    }

    pub fn is_held_by(&self, key: &[u8], own: Attempt) -> bool {
        self.keys.get(key).is_some_and(|holders| holders.iter().any(|&(holder, _)| holder == own))
            || self
                .prefixes
                .iter()
                .any(|(holder, span)| *holder == own && span.overlaps((key, false)))
    }

    /// Whether any attempt has pinned a key, or part of a prefix, in any way.
    pub fn has_any(&self, place: (&[u8], bool)) -> bool {
        self.has(place, PinMode::Shared, NO_ATTEMPT)
    }

    /// The first key under `prefix`, from `from` on, that a prepared write may change.
    pub fn first_staged<'a>(&'a self, prefix: &[u8], from: &'a [u8]) -> Option<&'a [u8]> {
        let mut prefixes = self.prefixes.iter().map(|(_, span)| span);
        if prefixes.any(|span| span.mode() == PinMode::Staged && span.overlaps((prefix, true))) {
            return Some(from);
        }
        let mut under = self.keys_from(from).take_while(|(key, _)| key.starts_with(prefix));
        let staged = under.find(|(_, holders)| holders.iter().any(|(_, h)| *h == PinMode::Staged));
        staged.map(|(key, _)| &key[..])
    }

    fn keys_from(
        &self,
        key: &[u8],
    ) -> impl Iterator<Item = (&Bytes, &Vec<(Attempt, PinMode)>)> + use<'_> {
        self.keys.range::<[u8], _>((Bound::Included(key), Bound::Unbounded))
    }
}

pub fn spans_of(operation: &Operation) -> Vec<Span> {
    let span = |touch: ringkeep_proto::Touch| Span {
        key: record_key(touch.namespace, touch.key).into(),
        is_prefix: touch.is_prefix,
        mode: if touch.writes { PinMode::Exclusive } else { PinMode::Shared }.into(),
    };
    operation.touches().map(span).collect()
}

pub fn attempt_of(operation: &Operation) -> Attempt {
    let number = match &operation.kind {
        Some(Kind::Peek(peek)) => peek.attempt,
        Some(Kind::Prepare(prepare)) => prepare.attempt,
        Some(Kind::Decide(decide)) => decide.attempt,
        _ => 0,
    };
    if number == 0 { NO_ATTEMPT } else { (operation.user_id, number) }
}

fn may_wait(operation: &Operation) -> bool {
    match &operation.kind {
        Some(Kind::Peek(peek)) => peek.wait,
        Some(Kind::Prepare(prepare)) => prepare.wait,
        Some(Kind::Decide(decide)) => decide.wait,
        _ => true,
    }
}

pub fn pinned() -> Error {
    let message = "a transaction has pinned a key or lock of the call; if that lasts, a shard of \
                   that transaction has no leader";
    Error::new(ErrorCode::Pinned, message)
}

pub fn conflict() -> Error {
    Error::new(ErrorCode::Conflict, "the transaction has met another, or has run out of time")
}

/// What an operation gets that has met a pin.
pub fn refusal(operation: &Operation) -> Error {
    if may_wait(operation) { pinned() } else { conflict() }
}

impl Shard {
    pub(crate) fn is_pinned(&self, operation: &Operation) -> bool {
        let (pins, own) = (&self.coordination.attempts.pins, attempt_of(operation));
        let takes_pins = matches!(operation.kind, Some(Kind::Prepare(_)));
        let for_reads = if takes_pins { PinMode::Exclusive } else { PinMode::Staged };
        !pins.is_empty()
            && spans_of(operation).iter().any(|span| {
                pins.has(span.place(), if span.writes() { PinMode::Shared } else { for_reads }, own)
            })
    }

    /// Refuses a write that a pin, an earlier waiter or a backup's pause is in the way of.
    pub(crate) fn take_turn(&mut self, id: &WriteId, operation: &Operation) -> Result<(), Error> {
        let (now_us, own) = (self.summary.time_us, attempt_of(operation));
        if self.summary.is_paused() && (own != NO_ATTEMPT || operation.touches().next().is_some()) {
            // A transaction must let go of its pins, which the pause waits for.
            return Err(if own == NO_ATTEMPT { pinned() } else { conflict() });
        }
        let waiters = &mut self.summary.waiters;
        waiters.retain(|waiter| waiter.until_us > now_us);
        let place = waiters.iter().position(|waiter| waiter.is_for(id));
        let ahead = &waiters[..place.unwrap_or(waiters.len())];
        let must_yield = !ahead.is_empty()
            && matches!(operation.kind, Some(Kind::Prepare(_)))
            && !self.coordination.attempts.is_prepared(own)
            && spans_of(operation).iter().any(|span| ahead.iter().any(|w| w.is_hindered_by(span)));
        if must_yield || self.is_pinned(operation) {
            return Err(self.wait(id, operation));
        }
        Ok(())
    }

    /// Whether a write takes away a lock or a lease, on which a prepared transaction may rely.
    pub(crate) fn may_outrun_transactions(&self, operation: &Operation) -> bool {
        matches!(operation.kind, Some(Kind::Release(_) | Kind::RevokeLease(_) | Kind::BreakLock(_)))
            && self.coordination.attempts.all_prepared().next().is_some()
    }

    /// Such a write takes effect at once, so that no later transaction can rely on what it takes
    /// away. But its caller hears so only once the earlier ones have ended, and until then repeats it.
    pub(crate) fn await_transactions(
        &self,
        table: &impl Table,
        operation: &Operation,
    ) -> Result<Option<Error>, Fault> {
        let Coordination { attempts, leases, locks, .. } = &self.coordination;
        let mut must_wait = locks.awaits_any_fenced_write();
        if let Some(id) = operation.lease_id().filter(|&id| leases.live(id).is_none()) {
            let from = numbered_key(LEASE_KEYS, id, &[]);
            for pair in table.range(&from, &prefix_end(&from))? {
                must_wait |= attempts.pins.has_any((&split_numbered(pair?.0)?.1, false));
            }
        }
        let message = "it is done, but a transaction that began before it may still commit";
        Ok(must_wait.then(|| Error::new(ErrorCode::OutcomeUnknown, message)))
    }

    /// Only once the write is over: one that waits for the disk takes its turn again.
    pub(crate) fn leave_line(&mut self, id: &WriteId) {
        self.summary.waiters.retain(|waiter| !waiter.is_for(id));
    }

    /// Gives the write a place in the line, if it may wait.
    pub(crate) fn wait(&mut self, id: &WriteId, operation: &Operation) -> Error {
        let until_us = self.summary.time_us.saturating_add(WAITER_PATIENCE_US);
        let waiters = &mut self.summary.waiters;
        match waiters.iter().position(|waiter| waiter.is_for(id)) {
            Some(place) => waiters[place].until_us = until_us,
            None if may_wait(operation) && waiters.len() < MAX_WAITERS => {
                let (WriteId { client, sequence, .. }, spans) = (*id, outline(spans_of(operation)));
                waiters.push(Waiter { client, sequence, until_us, spans });
            }
            None => {}
        }
        refusal(operation)
    }
}

impl Waiter {
    fn is_for(&self, id: &WriteId) -> bool {
        (self.client, self.sequence) == (id.client, id.sequence)
    }

    fn is_hindered_by(&self, pin: &Span) -> bool {
        self.spans.iter().any(|span| (span.writes() || pin.writes()) && span.overlaps(pin.place()))
    }
}

/// A few short spans that cover all of `spans`.
fn outline(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_by(|a, b| (&a.key, b.is_prefix, b.mode).cmp(&(&b.key, a.is_prefix, a.mode)));
    spans.dedup_by(|later, kept| later.place() == kept.place());
    if let [first, .., last] = &spans[..]
        && spans.len() > MAX_WAITER_SPANS
    {
        let common = first.key.iter().zip(&last.key).take_while(|(a, b)| a == b).count();
        let mode = spans.iter().map(|span| span.mode).max().unwrap_or_default();
        spans = vec![Span { key: first.key.slice(..common), is_prefix: true, mode }];
    }
    for span in spans.iter_mut().filter(|span| span.key.len() > MAX_WAITER_KEY_BYTES) {
        (span.key, span.is_prefix) =
            (Bytes::copy_from_slice(&span.key[..MAX_WAITER_KEY_BYTES]), true);
    }
    spans
}
