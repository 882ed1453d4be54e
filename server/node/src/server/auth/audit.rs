//! The audit log: one line for each failed login, and for each request that can destroy data or let
//! someone in. A request is logged once it is permitted, so also if it then fails.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use ringkeep_cluster::activity::key_as_text;
use ringkeep_proto::v1::{ChangeRequest, Operation, operation::Kind};
use ringkeep_proto::{HexId, namespace_or_default};

use super::gate::Caller;
use crate::server::listener::InboundConnection;

/// Of a text that a user chose.
const MAX_SHOWN_CHARS: usize = 1_024;

/// Who asks, and from where.
#[derive(Clone)]
pub struct Actor {
    user: Arc<str>,
    address: Option<SocketAddr>,
}

impl Actor {
    /// Names in brackets are no user's.
    pub fn new(caller: Option<&Caller>, inbound: Option<&InboundConnection>) -> Self {
        let user = match (caller, inbound.and_then(|inbound| inbound.bearer)) {
            (Some(Caller::User(login)), _) => login.name(),
            (Some(Caller::Administrator), _) => "(administrator)",
            (Some(Caller::Node), Some(_)) => "(node)",
            (Some(Caller::Node), None) => "(anyone)",
            (None, _) => "(unknown)",
        };
        Self::named(user, inbound)
    }

    pub(super) fn named(user: &str, inbound: Option<&InboundConnection>) -> Self {
        let address = inbound.and_then(|inbound| inbound.addresses).map(|(client, _)| client);
        Self { user: user.into(), address }
    }

    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        let inbound = request.extensions().get::<Arc<InboundConnection>>();
        Self::new(request.extensions().get(), inbound.map(Arc::as_ref))
    }

    pub fn audit(&self, event: &'static str, subject: impl Display) {
        let subject: String = subject.to_string().chars().take(MAX_SHOWN_CHARS).collect();
        let address = self.address.map(|address| address.to_string()).unwrap_or_default();
        tracing::info!(target: "audit", event, user = &*self.user, address, subject, "audit");
    }

    pub fn audit_change(&self, change: &ChangeRequest) {
        let ChangeRequest { add, remove_node_ids, weights, replication, rebuild_after_ms, .. } =
            change;
        let parts =
            (add.iter().map(|new| format!("add {} at {}", HexId(new.node_id), new.address)))
                .chain(remove_node_ids.iter().map(|&id| format!("remove {}", HexId(id))))
                .chain(weights.iter().map(|(&id, weight)| format!("weigh {} {weight}", HexId(id))))
                .chain(replication.map(|count| format!("{count} replicas")))
                .chain(rebuild_after_ms.map(|ms| format!("rebuild after {ms} ms")));
        self.audit("change_members", Vec::from_iter(parts).join(", "));
    }
}

/// The event and its subject, if the operation itself is one to log.
pub fn event_of(operation: &Operation) -> Option<(&'static str, String)> {
    match operation.kind.as_ref()? {
        // Not the prefix: a session's key is a secret.
        Kind::DeletePrefix(delete) => {
            let event = if delete.prefix.is_empty() { "flush" } else { "delete_prefix" };
            Some((event, namespace_or_default(&delete.namespace).into()))
        }
        Kind::BreakLock(lock) => {
            let (namespace, name) = (namespace_or_default(&lock.namespace), &lock.name);
            Some(("break_lock", format!("{namespace} {}", key_as_text(namespace, name))))
        }
        _ => None,
    }
}
