//! Fill tickets. A key has at most one, and whatever changes or invalidates the key ends it. So a
//! ticket that still stands proves that nothing has since it was granted. Its deadline only decides
//! when another caller may take its place.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message;

use super::tags::Tags;
use crate::format::layout::TICKETS;
use crate::format::rows::{ROW_OVERHEAD_BYTES, Rows};
use crate::{Fault, ShardEvent, Table};

/// A stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Ticket {
    #[prost(bytes = "bytes", tag = "1")]
    pub record_key: Bytes,
    #[prost(uint64, tag = "2")]
    pub deadline_us: u64,
    /// Packed.
    #[prost(bytes = "bytes", tag = "3")]
    pub tags: Bytes,
}

impl Ticket {
    pub fn charge(&self) -> usize {
        ROW_OVERHEAD_BYTES + self.record_key.len() + self.tags.len()
    }
}

#[derive(Default)]
pub struct Tickets {
    rows: Rows<TICKETS, u64, Ticket>,
    by_key: BTreeMap<Bytes, u64>,
    by_deadline: BTreeSet<(u64, u64)>,
    pub charged_bytes: usize,
}

impl Tickets {
    pub fn open(table: &impl Table) -> Result<Self, Fault> {
        let (rows, mut tickets): (Rows<TICKETS, u64, Ticket>, _) =
            (Rows::open(table)?, Self::default());
        rows.range(..).for_each(|(id, ticket)| tickets.index(id, ticket));
        if tickets.by_key.len() != rows.len() {
            return Err(Fault::Malformed("a key has two fill tickets"));
        }
        Ok(Self { rows, ..tickets })
    }

    pub fn save(&mut self, table: &mut impl Table) {
        self.rows.save(table);
    }

    pub fn of(&self, record_key: &[u8]) -> Option<(u64, &Ticket)> {
        let id = *self.by_key.get(record_key)?;
        Some((id, self.rows.get(id)?))
    }

    /// The tags that ticket `id` was taken with, if it is the key's and still stands.
    pub fn tags_of(&self, record_key: &[u8], id: u64) -> Option<Tags> {
        self.of(record_key).filter(|&(own, _)| own == id).map(|(_, own)| Tags(own.tags.clone()))
    }

    /// The key must have none.
    pub fn grant(&mut self, id: u64, ticket: Ticket) {
        self.index(id, &ticket);
        self.rows.insert(id, ticket);
    }

    pub fn extend(&mut self, record_key: &[u8], id: u64, deadline_us: u64) -> bool {
        let is_own = self.by_key.get(record_key) == Some(&id);
        let ticket = is_own.then(|| self.remove(id)).flatten();
        ticket.map(|ticket| self.grant(id, Ticket { deadline_us, ..ticket })).is_some()
    }

    pub fn end(&mut self, record_key: &[u8], events: &mut Vec<ShardEvent>) {
        let ended = self.by_key.get(record_key).copied().and_then(|id| self.remove(id));
        events.extend(ended.map(|ticket| ShardEvent::Ticket(ticket.record_key)));
    }

    /// Ends those under `prefix`, or only those with `tag` if that is not empty.
    pub fn end_in_bulk(&mut self, prefix: &Bytes, tag: &[u8], events: &mut Vec<ShardEvent>) {
        let under =
            self.by_key.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(prefix));
        let has_tag = |id| self.rows.get(id).is_some_and(|t| Tags(t.tags.clone()).contains(tag));
        let void = under.filter(|&(_, &id)| tag.is_empty() || has_tag(id));
        for key in void.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.end(&key, events);
        }
    }

    pub fn next_due_us(&self) -> Option<u64> {
        self.by_deadline.first().map(|&(at_us, _)| at_us)
    }

    pub fn expire(&mut self, now_us: u64, events: &mut Vec<ShardEvent>) {
        while let Some(&(_, id)) = self.by_deadline.first().filter(|(at_us, _)| *at_us <= now_us)
            && let Some(ticket) = self.remove(id)
        {
            events.push(ShardEvent::Ticket(ticket.record_key));
        }
    }

    fn index(&mut self, id: u64, ticket: &Ticket) {
        self.by_key.insert(ticket.record_key.clone(), id);
        self.by_deadline.insert((ticket.deadline_us, id));
        self.charged_bytes += ticket.charge();
    }

    fn remove(&mut self, id: u64) -> Option<Ticket> {
        let ticket = self.rows.remove(id)?;
        self.by_key.remove(&ticket.record_key);
        self.by_deadline.remove(&(ticket.deadline_us, id));
        self.charged_bytes -= ticket.charge();
        Some(ticket)
    }
}
