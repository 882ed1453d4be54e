//! Ending an id, by a logout or a rotation, so that the logout wins when the two overlap.
//!
//! Both begin with the same `delete`, which leaves a mark. A rotation's `create` then turns the mark
//! into the new id, and succeeds only if its own delete was the only one. A later delete follows the
//! mark, and ends the new id too.

use std::time::Duration;

use time::OffsetDateTime;
use tower_sessions_core::session::{Id, Record};

use super::owner::Owner;
use super::record::Origin;
use super::{Sessions, applied, session_key};
use crate::{Condition, Delete, Get, Outcome, Put, Result};

const ENDED_ONCE: &str = "1";
const ENDED_TWICE: &str = "2";
/// A request that rotates an id must save it within this.
const MARK_TTL: Duration = Duration::from_secs(300);
/// For this long after a rotation, a request that arrives with the old id can still log out. It is
/// short because nothing else that such a request does is saved.
const LATE_LOGOUT_SPAN: Duration = Duration::from_secs(30);
/// For this long after a delete, a load waits to learn whether that was a rotation.
const ROTATION_WAIT: Duration = Duration::from_secs(2);
const ROTATION_POLL: Duration = Duration::from_millis(50);

enum Mark {
    /// A logout, or a rotation that is not saved yet.
    EndedOnce,
    /// No rotation of this id can succeed.
    EndedTwice,
    ReplacedBy(Id),
}

impl Mark {
    fn decode(value: &[u8]) -> Self {
        match str::from_utf8(value).unwrap_or_default() {
            ENDED_ONCE => Self::EndedOnce,
            other => other.parse().map_or(Self::EndedTwice, Self::ReplacedBy),
        }
    }
}

fn ended_key(id: impl std::fmt::Display) -> String {
    format!("ended:{{{id}}}")
}

/// It is on its session's shard, so their versions are in one order.
fn left_key(id: impl std::fmt::Display) -> String {
    format!("left:{{{id}}}")
}

/// Goes with a save that takes a session's user away, and stops the rotations that still have them.
pub fn note_that_user_left(id: &Id) -> Put {
    Put::new(left_key(id), "").ttl(MARK_TTL)
}

fn forbid_rotation(id: &Id) -> Put {
    Put::new(ended_key(id), ENDED_TWICE).keep_ttl().if_value(ENDED_ONCE)
}

impl Sessions {
    /// Follows a rotation that came first, since the request that logs out cannot know the new id.
    pub(super) async fn end(&self, mut id: Id) -> Result<()> {
        let mut new_mark = ENDED_ONCE;
        loop {
            let (session, ended) = (session_key(&id), ended_key(id));
            let txn = (self.client.txn().when(&session, Condition::Present))
                .then(Delete::new(&session))
                // A session has a mark only if an instance built on 0.1.0 made an ended id again.
                .then(Put::new(&ended, ENDED_TWICE).ttl(MARK_TTL).if_present())
                .then(Put::new(&ended, new_mark).ttl(MARK_TTL).if_absent())
                .otherwise(forbid_rotation(&id))
                .otherwise(Get::new(&ended));
            let Some(Ok(Outcome::Get(Some(mark)))) = txn.await?.outcomes.pop() else {
                return Ok(());
            };
            let Mark::ReplacedBy(next) = Mark::decode(&mark.value) else { return Ok(()) };
            // The caller does not know that id, so it cannot be rotating it.
            (id, new_mark) = (next, ENDED_TWICE);
        }
    }

    /// Links the old id to the new one, and says whether the new session may stay.
    pub(super) async fn finish_rotation(
        &self,
        old: &Origin,
        new: &Id,
        owner: &Owner,
    ) -> Result<bool> {
        let link = self.client.put(ended_key(&old.id), new.to_string()).ttl(MARK_TTL);
        let was_alone = applied(link.if_value(ENDED_ONCE).await)?;
        if old.owner == Owner::Nobody {
            // A login brings back no one who logged out. So a form that is sent twice still works.
            return Ok(was_alone || *owner != Owner::Nobody);
        }
        let left = self.client.get(left_key(&old.id)).await?;
        let is_user_brought_back =
            old.owner == *owner && left.is_some_and(|left| left.version > old.version);
        Ok(was_alone && !is_user_brought_back)
    }

    /// What to load for an id that has no session. After `None`, a `flush` would not reach the store.
    /// So an id that has just been rotated loads as an empty record.
    ///
    /// That record has an id of its own, which is never stored. `cycle_id` and `save` use that one,
    /// and so touch nothing; only `flush` uses the cookie's.
    pub(super) async fn stand_in_for(&self, id: &Id) -> Result<Option<Record>> {
        let mut id = *id;
        loop {
            let Some(mark) = self.client.get(ended_key(id)).await? else { return Ok(None) };
            let age = MARK_TTL.saturating_sub(mark.ttl.unwrap_or_default());
            match Mark::decode(&mark.value) {
                Mark::EndedOnce if age < ROTATION_WAIT => tokio::time::sleep(ROTATION_POLL).await,
                // This request may be a logout that the store will never hear of.
                Mark::EndedOnce => drop(self.client.txn().then(forbid_rotation(&id)).await?),
                Mark::ReplacedBy(next) if age < LATE_LOGOUT_SPAN => {
                    if self.client.get(session_key(&next)).omit_value().await?.is_some() {
                        let expiry_date = OffsetDateTime::now_utc() + (LATE_LOGOUT_SPAN - age);
                        return Ok(Some(Record {
                            id: Id::default(),
                            data: Default::default(),
                            expiry_date,
                        }));
                    }
                    id = next;
                }
                Mark::ReplacedBy(_) | Mark::EndedTwice => return Ok(None),
            }
        }
    }
}
