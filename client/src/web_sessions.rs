//! A store for `tower-sessions`, in which no request in flight can undo a logout.
//!
//! | Key | Value |
//! |---|---|
//! | `session:{ID}` | [`Stored`], as JSON |
//! | `ended:{ID}` | for a while after a delete: [`ENDED_ONCE`], [`ENDED_TWICE`], or the id that replaced it |
//! | `user:USER` | nothing; the user's logins last while it keeps its version |
//!
//! `tower-sessions` deletes a session both to log out and to rotate its id, and tells the store
//! neither which, nor what the new session replaces. So a loaded record carries its [`Origin`], and
//! a rotation succeeds only if its own delete was the only one.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ringkeep_proto::limits::MAX_TTL_MS;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use time::OffsetDateTime;
use tower_sessions_core::SessionStore;
use tower_sessions_core::session::{Id, Record};
use tower_sessions_core::session_store::{self, Error};

use crate::{Client, Condition, Delete, Outcome, Put};

const NAMESPACE: &str = "sessions";
const ORIGIN_FIELD: &str = "ringkeep.origin";
const ENDED_ONCE: &str = "1";
const ENDED_TWICE: &str = "2";
/// A request that rotates an id must save it within this.
const ENDED_TTL: Duration = Duration::from_secs(300);

/// Web sessions for [`tower-sessions`](https://docs.rs/tower-sessions). `docs/sessions.md` is its manual.
#[derive(Clone, Debug)]
pub struct Sessions {
    client: Client,
    user_field: Arc<str>,
    hasher: RandomState,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    data: BTreeMap<String, Value>,
    login: Option<Login>,
    /// The request that wrote it last.
    writer: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Login {
    user: String,
    /// Of the user's key. Losing that key can only end sessions, and deleting it needs no room.
    version: u64,
}

/// What a request saw when it loaded or created its session.
#[derive(Serialize, Deserialize)]
struct Origin {
    id: String,
    login: Option<Login>,
    data_hash: u64,
    request: u64,
}

fn session_key(id: impl Display) -> String {
    format!("session:{{{id}}}")
}

fn ended_key(id: impl Display) -> String {
    format!("ended:{{{id}}}")
}

fn user_key(user: impl Display) -> String {
    format!("user:{user}")
}

fn backend(error: crate::Error) -> Error {
    Error::Backend(error.to_string())
}

/// Whether a conditional write took effect.
fn applied<T>(result: crate::Result<T>) -> session_store::Result<bool> {
    match result {
        Err(error) if !error.is_condition_failed() => Err(backend(error)),
        result => Ok(result.is_ok()),
    }
}

fn encode(value: &impl Serialize) -> session_store::Result<Value> {
    serde_json::to_value(value).map_err(|error| Error::Encode(error.to_string()))
}

/// Both times are by this machine's clock, so its error cancels out. `None` if it has expired.
fn ttl_of(record: &Record) -> Option<Duration> {
    let ttl = Duration::try_from(record.expiry_date - OffsetDateTime::now_utc()).ok()?;
    Some(ttl.min(Duration::from_millis(MAX_TTL_MS))).filter(|ttl| !ttl.is_zero())
}

fn split(record: &Record) -> (BTreeMap<String, Value>, Option<Origin>) {
    let mut data = BTreeMap::from_iter(record.data.clone());
    let origin = data.remove(ORIGIN_FIELD).and_then(|origin| serde_json::from_value(origin).ok());
    (data, origin)
}

impl Sessions {
    /// A store in the namespace `sessions`; or in `NAME.sessions`, if the client's is NAME. That must
    /// not be made a cache, which would evict sessions.
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.apart_for(NAMESPACE),
            user_field: "user_id".into(),
            hasher: RandomState::new(),
        }
    }

    /// The field of a session that names its user, as a string or a number; `user_id` unless set.
    #[must_use]
    pub fn user_field(self, name: impl AsRef<str>) -> Self {
        Self { user_field: name.as_ref().into(), ..self }
    }

    /// Ends every session of `user`, on all devices. The user can log in again at once.
    pub async fn log_out_everywhere(&self, user: impl Display) -> crate::Result<()> {
        self.client.delete(user_key(user)).await.map(drop)
    }

    async fn log_in(&self, user: String) -> session_store::Result<Login> {
        let version = match self.client.put(user_key(&user), "").if_absent().return_previous().await
        {
            Ok(made) => made.version,
            Err(error) => {
                error.current().map(|known| known.version).ok_or_else(|| backend(error))?
            }
        };
        Ok(Login { user, version })
    }

    async fn has_ended(&self, login: &Login) -> session_store::Result<bool> {
        let record = self.client.get(user_key(&login.user)).await.map_err(backend)?;
        Ok(record.is_none_or(|record| record.version != login.version))
    }

    fn user_of(&self, data: &BTreeMap<String, Value>) -> Option<String> {
        match data.get(&*self.user_field)? {
            Value::Null => None,
            Value::String(name) => Some(name.clone()),
            other => Some(other.to_string()),
        }
    }

    /// The login that `data` goes on with, or else a new one.
    async fn login(
        &self,
        data: &BTreeMap<String, Value>,
        known: Option<Login>,
    ) -> session_store::Result<Option<Login>> {
        let Some(user) = self.user_of(data) else { return Ok(None) };
        Ok(Some(match known.filter(|known| known.user == user) {
            Some(known) => known,
            None => self.log_in(user).await?,
        }))
    }

    fn origin(&self, id: &Id, stored: &Stored, request: u64) -> session_store::Result<Value> {
        let (login, data_hash) = (stored.login.clone(), self.hasher.hash_one(&stored.data));
        encode(&Origin { id: id.to_string(), login, data_hash, request })
    }

    async fn read(&self, id: &Id) -> session_store::Result<Option<(Stored, crate::Record)>> {
        let Some(record) = self.client.get(session_key(id)).await.map_err(backend)? else {
            return Ok(None);
        };
        // An error would lock its user out until it expired. The id is a secret, so it is not logged.
        let warn =
            |_: &_| tracing::warn!("a stored session cannot be decoded, so it counts as ended");
        Ok(serde_json::from_slice(&record.value)
            .inspect_err(warn)
            .ok()
            .map(|stored| (stored, record)))
    }
}

#[async_trait]
impl SessionStore for Sessions {
    async fn create(&self, record: &mut Record) -> session_store::Result<()> {
        let Some(ttl) = ttl_of(record) else { return Ok(()) };
        let (data, origin) = split(record);
        let login =
            self.login(&data, origin.as_ref().and_then(|origin| origin.login.clone())).await?;
        let stored = Stored { data, login, writer: fastrand::u64(..) };
        let value = encode(&stored)?.to_string();
        while !applied(self.client.put(session_key(record.id), &value).ttl(ttl).if_absent().await)?
        {
            record.id = Id::default();
        }
        if let Some(old) = origin {
            let succeed = self.client.put(ended_key(old.id), record.id.to_string());
            if !applied(succeed.ttl(ENDED_TTL).if_value(ENDED_ONCE).await)? {
                self.client.delete(session_key(record.id)).await.map_err(backend)?;
            }
        }
        record.data.insert(ORIGIN_FIELD.into(), self.origin(&record.id, &stored, stored.writer)?);
        Ok(())
    }

    /// Saving a session that has ended does nothing.
    async fn save(&self, record: &Record) -> session_store::Result<()> {
        let Some(ttl) = ttl_of(record) else { return self.delete(&record.id).await };
        let ((data, origin), key) = (split(record), session_key(record.id));
        while let Some((stored, current)) = self.read(&record.id).await? {
            // If another request wrote last, this one may have nothing to add, or be out of date.
            if let Some(origin) = origin.as_ref().filter(|origin| origin.request != stored.writer) {
                let is_unchanged = origin.data_hash == self.hasher.hash_one(&data);
                let has_logged_out = origin.login != stored.login
                    && origin
                        .login
                        .as_ref()
                        .is_some_and(|login| Some(&login.user) == self.user_of(&data).as_ref());
                if is_unchanged || has_logged_out {
                    return applied(self.client.set_ttl(&key, ttl).if_present().await).map(drop);
                }
            }
            let writer = origin.as_ref().map_or(0, |origin| origin.request);
            let next = Stored {
                login: self.login(&data, stored.login).await?,
                data: data.clone(),
                writer,
            };
            let put = self.client.put(&key, encode(&next)?.to_string()).ttl(ttl);
            if applied(put.if_version(current.version).await)? {
                break;
            }
        }
        Ok(())
    }

    async fn load(&self, id: &Id) -> session_store::Result<Option<Record>> {
        let Some((stored, record)) = self.read(id).await? else { return Ok(None) };
        if let Some(login) = &stored.login
            && self.has_ended(login).await?
        {
            return Ok(None);
        }
        let origin = (ORIGIN_FIELD.into(), self.origin(id, &stored, fastrand::u64(1..))?);
        let expiry_date =
            OffsetDateTime::now_utc() + record.ttl.unwrap_or(Duration::from_millis(MAX_TTL_MS));
        Ok(Some(Record {
            id: *id,
            data: stored.data.into_iter().chain([origin]).collect(),
            expiry_date,
        }))
    }

    /// Follows a rotation that came first, since the request that logs out cannot know the new id.
    async fn delete(&self, id: &Id) -> session_store::Result<()> {
        let mut next = Some(*id);
        while let Some(id) = next.take() {
            let (session, ended) = (session_key(id), ended_key(id));
            let txn =
                self.client.txn().when(&session, Condition::Present).then(Delete::new(&session));
            let txn = txn.then(Put::new(&ended, ENDED_ONCE).ttl(ENDED_TTL));
            let txn = txn.otherwise(Put::new(&ended, ENDED_TWICE).keep_ttl().if_value(ENDED_ONCE));
            let outcomes = txn.otherwise(crate::Get::new(&ended)).await.map_err(backend)?.outcomes;
            if let Some(Ok(Outcome::Get(Some(mark)))) = outcomes.last() {
                next = str::from_utf8(&mark.value)
                    .ok()
                    .filter(|&mark| mark != ENDED_TWICE)
                    .and_then(|id| id.parse().ok());
            }
        }
        Ok(())
    }
}
