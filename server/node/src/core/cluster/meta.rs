//! What the meta group holds, and the edits that operators make to it. The map's version is that
//! of the whole.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use prost::{Message, Oneof};
use ringkeep_proto::limits::{MAX_RIGHTS, MAX_USERS};
use ringkeep_proto::v1::{ChangeRequest, ClusterMap, Error, ErrorCode, Level, User};
use ringkeep_proto::{DEFAULT_NAMESPACE, NeedsLevel, checksum, levels};

#[derive(Clone, Default)]
pub struct Meta {
    pub map: Arc<ClusterMap>,
    /// By name. Apart from the map, which any client may read.
    pub users: Arc<[User]>,
}

/// A stored format.
#[derive(Message)]
struct Stored {
    #[prost(message, required, tag = "1")]
    map: ClusterMap,
    #[prost(message, repeated, tag = "2")]
    users: Vec<User>,
}

/// Says what should be so, and can thus be repeated.
#[derive(Clone, Oneof)]
pub enum Edit {
    #[prost(message, tag = "1")]
    Change(ChangeRequest),
    /// With an empty hash or namespace, the user keeps its own.
    #[prost(message, tag = "2")]
    PutUser(User),
    #[prost(string, tag = "3")]
    DeleteUser(String),
}

levels! {
    oneof Edit { 1: Change | PutUser | DeleteUser; }
}

#[derive(Message)]
struct Sent {
    #[prost(oneof = "Edit", tags = "1, 2, 3")]
    edit: Option<Edit>,
}

impl Edit {
    pub fn to_bytes(self) -> Bytes {
        checksum::encode(&Sent { edit: Some(self) })
    }

    pub fn from_bytes(data: &Bytes) -> Option<Self> {
        checksum::decode::<Sent>(data)?.edit
    }
}

impl Meta {
    pub fn to_bytes(&self) -> Bytes {
        checksum::encode(&Stored { map: ClusterMap::clone(&self.map), users: self.users.to_vec() })
    }

    pub fn from_bytes(data: &Bytes) -> Option<Self> {
        let Stored { map, users } = checksum::decode(data)?;
        ringkeep_cluster::validate(&map).ok()?;
        Some(Self { map: map.into(), users: users.into() })
    }

    pub fn with_map(&self, map: ClusterMap) -> Self {
        Self { map: map.into(), users: self.users.clone() }
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.position_of(name).ok().map(|at| &self.users[at])
    }

    fn position_of(&self, name: &str) -> Result<usize, usize> {
        self.users.binary_search_by(|user| user.name.as_str().cmp(name))
    }

    /// The next version, or `None` if all is as the edit asks. Planning can take a while.
    pub fn edited(&self, edit: &Edit, down: &BTreeSet<u64>) -> Result<Option<Self>, Error> {
        edit.check_level(self.map.feature_level)?;
        let mut users = self.users.to_vec();
        match edit {
            Edit::Change(request) => {
                let next = ringkeep_cluster::change(&self.map, request, down).map_err(refusal)?;
                return Ok(next.map(|map| self.with_map(map)));
            }
            Edit::DeleteUser(name) => users.retain(|user| user.name != *name),
            Edit::PutUser(given) => match self.position_of(&given.name) {
                Ok(at) => merge(&mut users[at], given)?,
                Err(_) if given.password_hash.is_empty() => {
                    return Err(Error::invalid(format!(
                        "the new user {} needs a password",
                        given.name
                    )));
                }
                Err(_) if users.len() >= MAX_USERS => {
                    let message = format!("the cluster has {MAX_USERS} users, which is the limit");
                    return Err(Error::new(ErrorCode::LimitExceeded, message));
                }
                Err(at) => {
                    users.insert(at, User { name: given.name.clone(), ..Default::default() });
                    merge(&mut users[at], given)?;
                }
            },
        }
        let map = ClusterMap { version: self.map.version + 1, ..ClusterMap::clone(&self.map) };
        Ok((*users != *self.users).then(|| Self { map: map.into(), users: users.into() }))
    }
}

fn merge(user: &mut User, given: &User) -> Result<(), Error> {
    if !given.password_hash.is_empty() {
        user.password_hash.clone_from(&given.password_hash);
    }
    match &given.default_namespace[..] {
        "" => {}
        DEFAULT_NAMESPACE => user.default_namespace.clear(),
        name => name.clone_into(&mut user.default_namespace),
    }
    for right in &given.rights {
        user.rights.retain(|old| old.namespaces != right.namespaces);
        user.rights.extend((right.level() != Level::None).then(|| right.clone()));
    }
    user.rights.sort_by(|a, b| a.namespaces.cmp(&b.namespaces));
    if user.rights.len() > MAX_RIGHTS {
        let message = format!("a user can have {MAX_RIGHTS} rights; use a pattern that ends in *");
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}

fn refusal(error: ringkeep_cluster::Error) -> Error {
    use ringkeep_cluster::Error::*;
    let code = match error {
        TooFewNodes { .. } | WouldLoseQuorum(_) | NoQuorum(_) | DestinationDown(_) => {
            ErrorCode::UnsafeChange
        }
        _ => ErrorCode::InvalidArgument,
    };
    Error::new(code, error.to_string())
}
