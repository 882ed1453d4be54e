//! What is stored of a session, and what a save makes of it when requests overlap. No I/O.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tower_sessions_core::session::Record;
use tower_sessions_core::session_store::{Error, Result};

use super::owner::{Owner, UserField};

pub const ORIGIN_FIELD: &str = "ringkeep.origin";
/// The writer of data that is no single request's.
const NO_REQUEST: u64 = 0;

pub type Data = Map<String, Value>;

/// A stored format.
#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub data: Data,
    pub login: Option<Login>,
    /// The request whose data this is.
    pub writer: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    /// Of the user's key. Losing that key can only end sessions, and deleting it needs no room.
    pub version: u64,
}

/// What a request saw when it loaded or created its session. It is never stored.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub id: String,
    /// Of the session's key.
    pub version: u64,
    /// A random number that stands for the request.
    pub request: u64,
    pub owner: Owner,
    pub login: Option<Login>,
    pub field_hashes: BTreeMap<String, u64>,
}

pub fn field_hashes(data: &Data, hasher: &impl BuildHasher) -> BTreeMap<String, u64> {
    data.iter().map(|(name, value)| (name.clone(), hasher.hash_one(value))).collect()
}

/// The application's data, and the origin unless the request has cleared it.
pub fn split(record: &Record) -> (Data, Option<Origin>) {
    let mut data = Data::from_iter(record.data.clone());
    let origin = data.remove(ORIGIN_FIELD).and_then(|origin| serde_json::from_value(origin).ok());
    (data, origin)
}

fn cannot_encode(error: serde_json::Error) -> Error {
    Error::Encode(format!("the session cannot be kept as JSON: {error}"))
}

impl Origin {
    pub fn encode(&self) -> Result<Value> {
        serde_json::to_value(self).map_err(cannot_encode)
    }

    /// Whether another request has logged out the user that this one saw.
    fn has_lost_its_user(&self, owner: &Owner, login: Option<&Login>) -> bool {
        // An instance that does not see the user in the data drops the login, which is no logout.
        let is_another_login = self.login.as_ref().zip(login).is_some_and(|(own, now)| own != now);
        self.owner != Owner::Nobody && (self.owner != *owner || is_another_login)
    }

    /// `current`, with the fields that the request has set or removed to arrive at `data`.
    fn merge(&self, data: &Data, mut current: Data, hasher: &impl BuildHasher) -> Data {
        current.retain(|name, _| data.contains_key(name) || !self.field_hashes.contains_key(name));
        for (name, value) in data {
            if self.field_hashes.get(name) != Some(&hasher.hash_one(value)) {
                current.insert(name.clone(), value.clone());
            }
        }
        current
    }
}

impl Stored {
    pub fn decode(value: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(value)
    }

    /// Refuses what is nested too deeply to be read back, which would pass for a logout.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let value = serde_json::to_vec(self).map_err(cannot_encode)?;
        Self::decode(&value).map_err(cannot_encode)?;
        Ok(value)
    }

    /// What to store when a request saves `data`, or `None` if only the expiry changes. The login is
    /// kept: the caller replaces it if the owner has changed.
    pub fn after_save(
        &self,
        data: &Data,
        origin: Option<&Origin>,
        user_field: &UserField,
        hasher: &impl BuildHasher,
    ) -> Option<Self> {
        // A request that has cleared the session or changed its user replaces all of it, so that
        // one user's fields never reach another. One that wrote last has nothing to merge with.
        let base = origin
            .filter(|origin| origin.owner == user_field.owner(data))
            .filter(|origin| origin.request != self.writer);
        let next = match base {
            Some(origin) => {
                if origin.has_lost_its_user(&user_field.owner(&self.data), self.login.as_ref()) {
                    return None;
                }
                origin.merge(data, self.data.clone(), hasher)
            }
            None => data.clone(),
        };
        let writer = origin.filter(|_| next == *data).map_or(NO_REQUEST, |origin| origin.request);
        (next != self.data).then(|| Self { data: next, login: self.login.clone(), writer })
    }
}
