//! How far a group has read, as a count of all entries that were ever added. That gives its lag. Once
//! entries ahead of the group have been deleted, the count may not be known.

use super::id::Id;
use super::stream::{Group, Stream};
use crate::call::Answer;
use crate::draft::Draft;

pub struct Progress {
    length: u64,
    added: u64,
    /// The least id if the stream is empty.
    first: Id,
    last: Id,
    max_deleted: Id,
}

impl Progress {
    pub fn of(draft: &mut Draft, stream: &Stream) -> Answer<Self> {
        let (length, first, summary) =
            (stream.len(draft)?, stream.first_id(draft)?, &stream.summary);
        let (last, max_deleted) = (summary.last_id(), summary.max_deleted_id());
        Ok(Self {
            length,
            added: summary.entries_added,
            first: first.unwrap_or_default(),
            last,
            max_deleted,
        })
    }

    /// The group's own count, if nothing that it has yet to read is gone.
    fn counted(&self, group: &Group) -> Option<u64> {
        let has_gaps =
            self.length > 0 && self.max_deleted != Id::MIN && group.last_id() <= self.max_deleted;
        group.entries_read.filter(|_| !has_gaps)
    }

    /// How many were added up to this id, where the stream's ends tell.
    fn count_up_to(&self, id: Id) -> Option<u64> {
        let is_whole = self.max_deleted == Id::MIN || self.max_deleted < self.first;
        match id {
            _ if self.added == 0 => Some(0),
            _ if id == self.last || (self.length == 0 && id < self.last) => Some(self.added),
            _ if id != Id::MIN && id < self.max_deleted => None,
            _ if is_whole && id <= self.first && id < self.last => {
                Some(self.added.saturating_sub(self.length) + u64::from(id == self.first))
            }
            _ => None,
        }
    }

    /// The group has been given the entry with this id.
    pub fn advance(&self, group: &mut Group, id: Id) {
        let counted = self.counted(group).filter(|_| group.last_id() >= self.first);
        group.entries_read = match counted {
            Some(read) => Some(read.saturating_add(1)),
            None if self.added > 0 => self.count_up_to(id),
            None => group.entries_read,
        };
        group.set_last_id(id);
    }

    pub fn lag(&self, group: &Group) -> Option<i64> {
        if self.added == 0 {
            return Some(0);
        }
        let read = self.counted(group).or_else(|| self.count_up_to(group.last_id()))?;
        Some((self.added as i64).wrapping_sub(read as i64))
    }
}
