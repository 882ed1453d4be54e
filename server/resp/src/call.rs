//! A command as the port has it: with the connection that sent it.

use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
pub use ringkeep_commands::call::{
    Answer, Stop, at_least, error, integer, number, past_limit, quote, syntax_error,
    unknown_option, word,
};
use ringkeep_commands::draft::Namespace;
use ringkeep_commands::families::keyspace::{DATABASES, namespace_of};
use ringkeep_commands::reply::Reply;
use ringkeep_node::{Actor, Caller};
use ringkeep_proto::DEFAULT_NAMESPACE;
use ringkeep_proto::rights::EVERYTHING;
use ringkeep_proto::v1::{Error, GetRequest, Level, Operation, Outcome};
use ringkeep_routing::WireClient;
use ringkeep_routing::router::Patience;

use crate::Shared;
use crate::clients::Client;
use crate::table::Row;

/// A connection, as its commands see it.
#[derive(Clone)]
pub struct Origin {
    pub shared: Arc<Shared>,
    /// `None` until it has logged in.
    pub caller: Option<Caller>,
    pub actor: Actor,
    /// Its database 0.
    pub home: Namespace,
    pub namespace: Namespace,
}

pub struct Call {
    pub row: &'static Row,
    /// What runs on a draft.
    pub bare: ringkeep_commands::call::Call,
    pub origin: Arc<Origin>,
    /// Set when it runs by itself. Commands on a draft share their transaction's.
    pub patience: Option<Patience>,
}

/// Checks a namespace's name, and gives it the one spelling that the port compares.
pub fn namespace_named(name: &[u8]) -> Answer<Namespace> {
    let namespace = String::from_utf8_lossy(name).into_owned();
    let get = GetRequest { namespace: namespace.clone(), ..Default::default() };
    Operation::from(get).validate().map_err(error)?;
    Ok(if namespace == DEFAULT_NAMESPACE { Namespace::default() } else { namespace.into() })
}

impl Origin {
    /// Whether another connection is its own user's, or it administers the whole cluster.
    pub fn may_control(&self, other: &Client) -> bool {
        let user_id = |caller: &Option<Caller>| caller.as_ref().map(Caller::user_id);
        self.permit(Level::Admin, EVERYTHING).is_ok()
            || user_id(&self.caller) == user_id(&other.state().caller)
    }

    pub fn may_read(&self, namespace: &str) -> bool {
        self.permit(Level::Read, namespace).is_ok()
    }

    /// The numbered databases that its user may read.
    pub fn readable_databases(&self) -> impl Iterator<Item = Namespace> {
        let all = (0..DATABASES).map(|number| namespace_of(number, &self.home));
        all.filter(|namespace| self.may_read(namespace))
    }

    pub fn permit(&self, level: Level, namespace: &str) -> Answer<()> {
        let Some(caller) = &self.caller else {
            return Err(Stop::Refused("NOAUTH Authentication required.".into()));
        };
        self.shared.host.permit(caller, level, namespace).map_err(|denial| match denial.into() {
            Reply::Error(text) => Stop::Refused(text),
            _ => unreachable!("an error is an error reply"),
        })
    }
}

impl ringkeep_commands::call::Connection for Origin {
    fn permit(&self, level: Level, namespace: &str) -> Answer<()> {
        Origin::permit(self, level, namespace)
    }

    fn receivers(&self, channel: &Bytes, is_sharded: bool) -> u64 {
        self.shared.hub.receivers(channel, is_sharded)
    }

    fn home(&self) -> Namespace {
        self.home.clone()
    }

    fn audit_flush(&self, namespaces: &[Namespace]) {
        let names = namespaces.iter().map(|name| ringkeep_proto::namespace_or_default(name));
        let names = Vec::from_iter(std::collections::BTreeSet::from_iter(names));
        self.actor.audit("flush", names.join(" "));
    }
}

impl Deref for Call {
    type Target = ringkeep_commands::call::Call;

    fn deref(&self) -> &Self::Target {
        &self.bare
    }
}

impl Call {
    /// It acts for the connection's user, since a shard lets only that user act on a lease.
    pub fn client(&self) -> Answer<WireClient> {
        let user_id = self.origin.caller.as_ref().map_or(0, Caller::user_id);
        let client = self.origin.shared.host.client()?;
        Ok(client.on_behalf_of(user_id).with_patience(self.patience.clone()))
    }

    pub fn has_hung_up(&self) -> bool {
        self.patience.as_ref().is_some_and(Patience::caller_has_left)
    }

    /// Makes one operation by itself, outside any draft.
    pub async fn send<T: TryFrom<Outcome, Error = Error>>(
        &self,
        request: impl Into<Operation>,
    ) -> Answer<T> {
        Ok(self.client()?.forward(request.into()).await.try_into()?)
    }
}

/// An id goes to clients as text, since it fits neither a JavaScript number nor a RESP integer.
pub fn parse_id(text: &[u8], refusal: &str) -> Answer<u64> {
    let id = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    id.ok_or_else(|| error(refusal))
}
