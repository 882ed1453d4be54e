//! Cache entries that cannot go stale, and Bloom filters.
//!
//! A reader that misses loads a row from its database and then stores it. If the row changed in
//! between, it would store an old value after the invalidation. So it first takes a *ticket* for
//! the key ([`tickets`]), which every write, delete or invalidation of that key ends. A writer can
//! also *hold* a key while it changes the row, and the key is invalidated again when the hold ends
//! ([`invalidations`]). [`tags`] lets one invalidation find many entries, and [`bloom`] tells which
//! rows do not exist. This file says what each operation on entries means.
//!
//! An entry is stored only with a ticket that still stands. A held key gets no ticket, except that
//! a hold which is alone on its key is one itself, so that its writer can store what it wrote.

pub mod bloom;
pub mod invalidations;
pub mod tags;
pub mod tickets;

use bytes::Bytes;
use ringkeep_proto::v1::{self, Error, ErrorCode, WriteId, invalidate_request::Target};

use self::invalidations::Invalidation;
use self::tags::Tags;
use self::tickets::Ticket;
use crate::format::layout::{Record, record_key, split_record_key};
use crate::kv::records::View;
use crate::kv::sweep;
use crate::locks::coordination::Coordination;
use crate::{Fault, Limits, Shard, Table, Written, collections};

/// Repeats of bulk invalidations in one sweep, which leave all their keys to later sweeps.
/// Changing it changes what a log means.
const MAX_BULK_REPEATS: usize = 16;

fn check_room(charged_bytes: usize, limits: &Limits) -> Result<(), Error> {
    let message = "the shard has as many loads, holds or repeats as it can keep; try again shortly";
    (charged_bytes <= limits.fill_bytes as usize)
        .then_some(())
        .ok_or_else(|| Error::new(ErrorCode::Busy, message))
}

impl Shard {
    pub(crate) fn lookup(
        &self,
        view: &mut View,
        table: &impl Table,
        key: &[u8],
    ) -> Result<Result<v1::LookupResponse, Error>, Fault> {
        let record = Record::load(table, key)?.filter(|record| view.is_cached(key, record));
        if let Some(collection) = record.as_ref().filter(|record| record.header.is_some()) {
            return Ok(Err(collections::wrong_kind(collection)));
        }
        let entry = record.map(|record| {
            let stale_ms = record.cached.as_ref().map_or(0, |cached| cached.stale_ms);
            let left_ms =
                record.life.deadline_us().map(|at_us| (at_us - view.now_us).div_ceil(1_000));
            let tags = record.cached.iter().flat_map(|cached| cached.tags.iter());
            v1::CacheEntry {
                fresh_ms: left_ms.map(|left_ms| (left_ms as i64).saturating_sub_unsigned(stale_ms)),
                not_found: record.is_not_found(),
                tags: Some(v1::EntryTags { tags: tags.map(Bytes::copy_from_slice).collect() }),
                version: record.version,
                value: record.value,
            }
        });
        let held = self.coordination.invalidations.is_held(key);
        let ticket = self.coordination.tickets.of(key);
        let loading = ticket.filter(|(_, ticket)| !held && ticket.deadline_us > view.now_us);
        Ok(Ok(v1::LookupResponse { entry, loading: loading.map_or(0, |(id, _)| id), held }))
    }

    fn deadline_us(&self, ttl_ms: u64) -> u64 {
        self.summary.time_us.saturating_add(ttl_ms.saturating_mul(1_000))
    }

    pub(crate) fn take_ticket(
        &mut self,
        table: &impl Table,
        request: &v1::TakeTicketRequest,
        limits: &Limits,
    ) -> Written {
        let key = record_key(&request.namespace, &request.key);
        let v1::LookupResponse { entry, loading, held } =
            match self.lookup(&mut self.step(table).view, table, &key)? {
                Ok(found) => found,
                Err(error) => return Ok(Err(error)),
            };
        if entry.is_some_and(|entry| entry.version != request.replace_version) {
            return Ok(Ok(v1::TakeTicketResponse::default().into()));
        }
        if held || loading != 0 {
            return Ok(Ok(v1::TakeTicketResponse { ticket: 0, loading, held }.into()));
        }
        let (deadline_us, tags) = (self.deadline_us(request.ttl_ms), Tags::pack(&request.tags).0);
        let ticket = Ticket { record_key: key.into(), deadline_us, tags };
        let Coordination { tickets, events, .. } = &mut self.coordination;
        Ok(check_room(tickets.charged_bytes + ticket.charge(), limits).map(|()| {
            let id = self.summary.take_revision();
            tickets.end(&ticket.record_key, events);
            tickets.grant(id, ticket);
            v1::TakeTicketResponse { ticket: id, ..Default::default() }.into()
        }))
    }

    pub(crate) fn fill(
        &mut self,
        table: &mut impl Table,
        id: &WriteId,
        request: &v1::FillRequest,
    ) -> Written {
        let key = record_key(&request.namespace, &request.key);
        let Coordination { tickets, invalidations, events, .. } = &mut self.coordination;
        let tags = tickets.tags_of(&key, request.ticket).filter(|_| !invalidations.is_held(&key));
        let stored = match (tags, &request.entry) {
            (None, _) => Ok(false),
            (Some(_), None) => {
                tickets.end(&key, events);
                Ok(false)
            }
            (Some(tags), Some(entry)) => self.store(table, id, &key, entry, tags)?.map(|()| true),
        };
        Ok(stored.map(|stored| v1::FillResponse { stored }.into()))
    }

    pub(crate) fn extend(&mut self, request: &v1::ExtendRequest) -> v1::ExtendResponse {
        let key = record_key(&request.namespace, &request.key);
        let deadline_us = self.deadline_us(request.ttl_ms);
        let Coordination { tickets, invalidations, .. } = &mut self.coordination;
        let is_hold = invalidations.has_hold(&key, request.id);
        if is_hold {
            invalidations.postpone(request.id, deadline_us);
        }
        v1::ExtendResponse { extended: tickets.extend(&key, request.id, deadline_us) || is_hold }
    }

    pub(crate) fn hold(
        &mut self,
        table: &mut impl Table,
        request: &v1::HoldRequest,
        limits: &Limits,
    ) -> Written {
        let key = Bytes::from(record_key(&request.namespace, &request.key));
        let (due_us, repeat_after_ms) = (self.deadline_us(request.ttl_ms), request.repeat_after_ms);
        let hold = Invalidation {
            key: key.clone(),
            due_us,
            is_hold: true,
            repeat_after_ms,
            ..Default::default()
        };
        if let Err(busy) =
            check_room(self.coordination.invalidations.charged_bytes + hold.charge(), limits)
        {
            return Ok(Err(busy));
        }
        self.delete_entry(table, &key)?;
        let id = self.summary.take_revision();
        let Coordination { tickets, invalidations, .. } = &mut self.coordination;
        let ticket =
            Ticket { record_key: key, deadline_us: due_us, tags: Tags::pack(&request.tags).0 };
        if !invalidations.is_held(&ticket.record_key)
            && check_room(tickets.charged_bytes + ticket.charge(), limits).is_ok()
        {
            tickets.grant(id, ticket);
        }
        invalidations.insert(id, hold);
        Ok(Ok(v1::HoldResponse { hold: id }.into()))
    }

    pub(crate) fn release_hold(
        &mut self,
        table: &mut impl Table,
        id: &WriteId,
        request: &v1::ReleaseHoldRequest,
        limits: &Limits,
    ) -> Written {
        let key = Bytes::from(record_key(&request.namespace, &request.key));
        let is_held = self.coordination.invalidations.has_hold(&key, request.hold);
        let repeat_after_ms = request.repeat_after_ms;
        let repeat = Invalidation { key: key.clone(), repeat_after_ms, ..Default::default() }
            .repeat(self.summary.time_us);
        // Otherwise the repeat takes the hold's room.
        if !is_held && let Err(busy) = self.check_room_for(repeat.as_ref(), limits) {
            return Ok(Err(busy));
        }
        let tags = self.coordination.tickets.tags_of(&key, request.hold).filter(|_| is_held);
        // A release is never refused for lack of room. It then only invalidates.
        let stored = match request.entry.as_ref().zip(tags) {
            Some((entry, tags)) => self.store(table, id, &key, entry, tags)?.is_ok(),
            None => false,
        };
        if !stored {
            self.delete_entry(table, &key)?;
        }
        if is_held {
            self.coordination.invalidations.remove(request.hold);
        }
        self.owe(repeat);
        Ok(Ok(v1::ReleaseHoldResponse { stored }.into()))
    }

    pub(crate) fn invalidate(
        &mut self,
        table: &mut impl Table,
        request: &v1::InvalidateRequest,
        limits: &Limits,
    ) -> Written {
        let (key, in_bulk, tag): (&[u8], _, &[u8]) = match &request.target {
            Some(Target::Key(key)) => (key, false, &[]),
            Some(Target::Prefix(prefix)) => (prefix, true, &[]),
            Some(Target::Tag(tag)) => (&[], true, tag),
            Some(Target::WholeNamespace(_)) => (&[], true, &[]),
            None => return Err(Fault::Malformed("a logged invalidation has an unknown target")),
        };
        let (key, tag) = (record_key(&request.namespace, key).into(), Bytes::copy_from_slice(tag));
        let first = Invalidation {
            key,
            in_bulk,
            tag,
            repeat_after_ms: request.repeat_after_ms,
            ..Default::default()
        };
        let repeat = first.clone().repeat(self.summary.time_us);
        if let Err(busy) = self.check_room_for(repeat.as_ref(), limits) {
            return Ok(Err(busy));
        }
        Ok(self.run(table, &first, limits)?.map(|()| {
            self.owe(repeat);
            v1::InvalidateResponse {}.into()
        }))
    }

    /// Ends the tickets that have run out, and runs the invalidations that are due.
    pub(crate) fn sweep_fills(
        &mut self,
        table: &mut impl Table,
        max_keys: usize,
    ) -> Result<(), Fault> {
        let now_us = self.summary.time_us;
        let Coordination { tickets, invalidations, events, .. } = &mut self.coordination;
        tickets.expire(now_us, events);
        let due: Vec<_> =
            invalidations.due(now_us).take(max_keys).map(|(id, row)| (id, row.clone())).collect();
        let limits =
            Limits { tombstones: sweep::MAX_TOMBSTONES, eager_delete_keys: 0, ..Limits::default() };
        let mut in_bulk = 0;
        for (id, owed) in due {
            in_bulk += usize::from(owed.in_bulk);
            let pins = &self.coordination.attempts.pins;
            if (owed.in_bulk && in_bulk > MAX_BULK_REPEATS)
                || pins.has_any((&owed.key, owed.in_bulk))
                || self.run(table, &owed, &limits)?.is_err()
            {
                // To the back of the line, so that it keeps no hold from ending.
                self.coordination.invalidations.postpone(id, now_us.saturating_add(1));
            } else {
                self.coordination.invalidations.remove(id);
                self.owe(owed.repeat(now_us));
            }
        }
        Ok(())
    }

    pub(crate) fn delete_in_bulk(
        &mut self,
        table: &mut impl Table,
        prefix: Bytes,
        tag: Bytes,
        limits: &Limits,
    ) -> Result<Result<(), Error>, Fault> {
        let Self { summary, history, coordination, .. } = self;
        let deleted =
            sweep::delete_in_bulk(summary, history, table, (prefix.clone(), tag.clone()), limits)?;
        Ok(deleted
            .map(|()| coordination.tickets.end_in_bulk(&prefix, &tag, &mut coordination.events)))
    }

    fn run(
        &mut self,
        table: &mut impl Table,
        what: &Invalidation,
        limits: &Limits,
    ) -> Result<Result<(), Error>, Fault> {
        match what.in_bulk {
            true => self.delete_in_bulk(table, what.key.clone(), what.tag.clone(), limits),
            false => self.delete_entry(table, &what.key).map(Ok),
        }
    }

    fn check_room_for(&self, repeat: Option<&Invalidation>, limits: &Limits) -> Result<(), Error> {
        let charged_bytes = self.coordination.invalidations.charged_bytes;
        repeat.map_or(Ok(()), |repeat| check_room(charged_bytes + repeat.charge(), limits))
    }

    fn owe(&mut self, repeat: Option<Invalidation>) {
        if let Some(repeat) = repeat {
            self.coordination.invalidations.insert(self.summary.take_revision(), repeat);
        }
    }

    fn store(
        &mut self,
        table: &mut impl Table,
        id: &WriteId,
        key: &[u8],
        entry: &v1::NewEntry,
        tags: Tags,
    ) -> Result<Result<(), Error>, Fault> {
        let mut step = self.step(table);
        step.replace_entry(split_record_key(key)?, Some((entry, tags)))?;
        let changes = step.changes;
        Ok(self.admit_and_commit(table, id, changes))
    }

    fn delete_entry(&mut self, table: &mut impl Table, key: &[u8]) -> Result<(), Fault> {
        let mut step = self.step(table);
        step.replace_entry(split_record_key(key)?, None)?;
        let changes = step.changes;
        self.commit(table, changes);
        Ok(())
    }
}
