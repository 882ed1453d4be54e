//! A store for `tower-sessions`, in which no request in flight can undo a logout.
//!
//! A request loads its session, works, and saves it. A plain save would bring back a session that
//! another request had ended meanwhile. So a save is conditional on what is stored, and an id that
//! has ended must never be valid again.
//!
//! | Key | Value | Module |
//! |---|---|---|
//! | `session:{ID}` | [`Stored`], as JSON | [`record`] |
//! | `ended:{ID}` | For a while after a delete: how the id ended | [`endings`] |
//! | `left:{ID}` | Nothing; for a while after a save took the session's user away | [`endings`] |
//! | `user:USER` | Nothing; the user's logins last while it keeps its version | [`logins`] |
//! | `logged-out:USER` | Nothing; it ends the user's sessions that have no login | [`logins`] |
//!
//! Instances built on different releases share these keys, so their names and values are a stored
//! format.
//!
//! `tower-sessions` calls the store as follows, and tells it nothing else about a request:
//!
//! | `Session` | Calls |
//! |---|---|
//! | First read | `load`. After `None` it forgets the id, so a later `flush` calls nothing |
//! | `flush` | `delete` of the cookie's id. It clears the record's data, but keeps the record's id |
//! | `cycle_id` | `delete` of the record's id, which it replaces |
//! | End of the request | `create` if it has forgotten, flushed or cycled the id; otherwise `save` |
//!
//! So a loaded record carries its [`Origin`] among its data, and `create` and `save` learn from that
//! what the request saw.

mod endings;
mod logins;
mod owner;
mod record;

use std::hash::RandomState;
use std::time::Duration;

use async_trait::async_trait;
use ringkeep_proto::limits::MAX_TTL_MS;
use time::OffsetDateTime;
use tower_sessions_core::SessionStore;
use tower_sessions_core::session::{Id, Record};
use tower_sessions_core::session_store::{self, Error};

use self::owner::{Owner, UserField};
use self::record::{ORIGIN_FIELD, Origin, Stored, split};
use crate::{Client, Condition, Put};

const NAMESPACE: &str = "sessions";
const SESSION_PREFIX: &str = "session:";

/// Web sessions for [`tower-sessions`](https://docs.rs/tower-sessions). `docs/sessions.md` is its manual.
#[derive(Clone, Debug)]
pub struct Sessions {
    client: Client,
    user_field: UserField,
    hasher: RandomState,
}

fn session_key(id: &Id) -> String {
    format!("{SESSION_PREFIX}{{{id}}}")
}

fn id_in(session_key: &[u8]) -> Option<Id> {
    let braced = str::from_utf8(session_key).ok()?.strip_prefix(SESSION_PREFIX)?;
    braced.strip_prefix('{')?.strip_suffix('}')?.parse().ok()
}

fn backend(error: crate::Error) -> Error {
    Error::Backend(error.to_string())
}

/// Whether a conditional write took effect.
fn applied<T>(result: crate::Result<T>) -> crate::Result<bool> {
    match result {
        Err(error) if !error.is_condition_failed() => Err(error),
        result => Ok(result.is_ok()),
    }
}

/// Both times are by this machine's clock, so its error cancels out. `None` if it has expired.
fn ttl_of(record: &Record) -> Option<Duration> {
    let ttl = Duration::try_from(record.expiry_date - OffsetDateTime::now_utc()).ok()?;
    Some(ttl.min(Duration::from_millis(MAX_TTL_MS))).filter(|ttl| !ttl.is_zero())
}

impl Sessions {
    /// A store in the namespace `sessions`; or in `NAME.sessions`, if the client's is NAME. That must
    /// not be made a cache, which would evict sessions.
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.apart_for(NAMESPACE),
            user_field: UserField::default(),
            hasher: RandomState::new(),
        }
    }

    /// The field of a session that names its user, as a string or a number. Dots lead into nested
    /// fields, as in `account.id`. Unless it is set, that is `user_id`, or else the user that
    /// `axum-login` keeps. If you give `axum-login` another data key, give the same one here.
    ///
    /// Saving a session fails if this field holds anything else.
    #[must_use]
    pub fn user_field(self, name: impl AsRef<str>) -> Self {
        Self { user_field: UserField::named(name.as_ref()), ..self }
    }

    async fn read(&self, id: &Id) -> session_store::Result<Option<(Stored, crate::Record)>> {
        let Some(record) = self.client.get(session_key(id)).await.map_err(backend)? else {
            return Ok(None);
        };
        // An error would lock its user out until it expired. The id is a secret, so it is not logged.
        let warn =
            |_: &_| tracing::warn!("a stored session cannot be decoded, so it counts as ended");
        Ok(Stored::decode(&record.value).inspect_err(warn).ok().map(|stored| (stored, record)))
    }

    fn origin(&self, id: Id, stored: &Stored, version: u64, request: u64) -> Origin {
        Origin {
            id: id.to_string(),
            version,
            request,
            owner: self.user_field.owner(&stored.data),
            login: stored.login.clone(),
            field_hashes: record::field_hashes(&stored.data, &self.hasher),
        }
    }
}

#[async_trait]
impl SessionStore for Sessions {
    /// Always draws a new id: after a `flush`, the record still has the one that has just ended.
    async fn create(&self, record: &mut Record) -> session_store::Result<()> {
        record.id = Id::default();
        let Some(ttl) = ttl_of(record) else { return Ok(()) };
        let (data, origin) = split(record);
        let owner = self.user_field.owner(&data);
        let login = match &origin {
            Some(origin) if origin.owner == owner => origin.login.clone(),
            _ => self.log_in(&owner).await?,
        };
        let stored = Stored { data, login, writer: fastrand::u64(1..) };
        let value = stored.encode()?;
        let version = loop {
            match self.client.put(session_key(&record.id), &value).ttl(ttl).if_absent().await {
                Ok(put) => break put.version,
                Err(error) if error.is_condition_failed() => record.id = Id::default(),
                Err(error) => return Err(backend(error)),
            }
        };
        if let Some(origin) = origin
            && !self.finish_rotation(&origin, &record.id, &owner).await.map_err(backend)?
        {
            self.client.delete(session_key(&record.id)).await.map_err(backend)?;
        }
        let origin = self.origin(record.id, &stored, version, stored.writer);
        record.data.insert(ORIGIN_FIELD.into(), origin.encode()?);
        Ok(())
    }

    /// Saving a session that has ended writes nothing.
    async fn save(&self, record: &Record) -> session_store::Result<()> {
        let Some(ttl) = ttl_of(record) else { return self.delete(&record.id).await };
        let (data, origin) = split(record);
        let key = session_key(&record.id);
        while let Some((stored, current)) = self.read(&record.id).await? {
            let Some(mut next) =
                stored.after_save(&data, origin.as_ref(), &self.user_field, &self.hasher)
            else {
                let touched = self.client.set_ttl(&key, ttl).if_present().await;
                return applied(touched).map(drop).map_err(backend);
            };
            let mut txn = self.client.txn().when(&key, Condition::Version(current.version));
            let old_owner = self.user_field.owner(&stored.data);
            let new_owner = self.user_field.owner(&next.data);
            if new_owner != old_owner {
                // The old login is all that keeps the id ended after `log_out_everywhere`.
                if self.is_logged_out(&record.id, &stored).await.map_err(backend)? {
                    return Ok(());
                }
                next.login = self.log_in(&new_owner).await?;
            }
            txn = txn.then(Put::new(&key, next.encode()?).ttl(ttl));
            if new_owner != old_owner && old_owner != Owner::Nobody {
                txn = txn.then(endings::note_that_user_left(&record.id));
            }
            if txn.await.map_err(backend)?.succeeded {
                return Ok(());
            }
        }
        // A request that took the user away is a logout, and a rotation may have overtaken it.
        let had_owner = origin.is_none_or(|origin| origin.owner != Owner::Nobody);
        if had_owner && self.user_field.owner(&data) == Owner::Nobody {
            self.delete(&record.id).await?;
        }
        Ok(())
    }

    async fn load(&self, id: &Id) -> session_store::Result<Option<Record>> {
        let Some((stored, record)) = self.read(id).await? else {
            return self.stand_in_for(id).await.map_err(backend);
        };
        if self.is_logged_out(id, &stored).await.map_err(backend)? {
            return Ok(None);
        }
        let origin = self.origin(*id, &stored, record.version, fastrand::u64(1..)).encode()?;
        let ttl = record.ttl.unwrap_or(Duration::from_millis(MAX_TTL_MS));
        Ok(Some(Record {
            id: *id,
            data: stored.data.into_iter().chain([(ORIGIN_FIELD.into(), origin)]).collect(),
            expiry_date: OffsetDateTime::now_utc() + ttl,
        }))
    }

    async fn delete(&self, id: &Id) -> session_store::Result<()> {
        self.end(*id).await.map_err(backend)
    }
}
