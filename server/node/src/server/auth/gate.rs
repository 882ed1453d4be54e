//! The one place where callers are identified and their rights enforced, on every port.
//!
//! Every request passes [`guard`] before its body is read. What depends on the namespaces that a
//! body names is decided by [`Caller::permit`], without which a service gets no client to call with.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, header::AUTHORIZATION};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::*;
use ring::digest::{SHA256, digest};
use ringkeep_proto::limits::PASSWORD_BYTES;
use ringkeep_proto::rights::{EVERYTHING, Guarded};
use ringkeep_proto::v1::{Error, ErrorCode, Level, Operation, User};
use ringkeep_routing::dial::EXEMPT_HEADER;

use super::audit::Actor;
use super::passwords::Passwords;
use super::tls::Bearer;
use crate::core::Meta;
use crate::server::driver::Handle;
use crate::server::listener::{InboundConnection, Listener};
use crate::server::panics::contain_call;

const RECLAIM_INTERVAL: Duration = Duration::from_millis(500);

/// What a route needs before anything else.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Nothing,
    AnyUser,
    /// Any user too, but an operator needs the map before anything else.
    Map,
    Right(Level, &'static str),
    Node,
}

/// A route that is not listed needs an administrator.
fn need_of(path: &str) -> Need {
    match path.strip_prefix('/').map(|path| path.split_once('/').unwrap_or((path, ""))) {
        Some(("grpc.health.v1.Health", "Check") | ("livez" | "readyz", "")) => Need::Nothing,
        Some((service, _)) if service.starts_with("ringkeep.internal.") => Need::Node,
        Some(("ringkeep.v1.Admin", "Status") | ("", "") | ("dashboard", _)) => {
            Need::Right(Level::Read, EVERYTHING)
        }
        Some(("ringkeep.v1.Cluster", _)) => Need::Map,
        // A name of its own, so that a scraper need not be able to read keys.
        Some(("metrics", "")) => Need::Right(Level::Read, "_metrics"),
        Some((
            "ringkeep.v1.Kv"
            | "ringkeep.v1.Locks"
            | "ringkeep.v1.Leases"
            | "ringkeep.v1.Watches"
            | "ringkeep.v1.Cache"
            | "ringkeep.v1.Blooms"
            | "ringkeep.v1.Namespaces"
            | "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection",
            _,
        )) => Need::AnyUser,
        _ => Need::Right(Level::Admin, EVERYTHING),
    }
}

#[derive(Clone)]
pub enum Caller {
    /// Also anyone at all, on a node that checks no one.
    Node,
    Administrator,
    User(Arc<Login>),
}

pub struct Login {
    name: String,
    /// The login ends when the password changes.
    password_hash: String,
    id: u64,
}

impl Login {
    pub fn name(&self) -> &str {
        &self.name
    }
}

fn unauthenticated(message: &str) -> Error {
    Error::new(ErrorCode::Unauthenticated, message)
}

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self, Error> {
        request.extensions().get().cloned().ok_or_else(|| unauthenticated("the call has no caller"))
    }

    /// Decides by the user's rights as they are now, however long ago it connected.
    pub fn permit(&self, meta: Option<&Meta>, request: &impl Guarded) -> Result<(), Error> {
        self.user(meta)?.map_or(Ok(()), |user| request.check(user))
    }

    /// The same, and marks the operation as this caller's. Only a node may speak for another.
    pub fn adopt(&self, meta: Option<&Meta>, operation: &mut Operation) -> Result<(), Error> {
        if !matches!(self, Self::Node) {
            operation.user_id = self.user_id();
        }
        self.permit(meta, operation)
    }

    /// Empty unless it is a user that has been given one.
    pub fn default_namespace(&self, meta: Option<&Meta>) -> String {
        self.user(meta)
            .ok()
            .flatten()
            .map(|user| user.default_namespace.clone())
            .unwrap_or_default()
    }

    pub fn user_id(&self) -> u64 {
        if let Self::User(login) = self { login.id } else { 0 }
    }

    fn user<'a>(&self, meta: Option<&'a Meta>) -> Result<Option<&'a User>, Error> {
        let Self::User(login) = self else { return Ok(None) };
        let user = meta.and_then(|meta| meta.user(&login.name));
        let user = user.filter(|user| user.password_hash == login.password_hash);
        user.map(Some).ok_or_else(|| unauthenticated("the user was deleted, or has a new password"))
    }
}

pub struct Gate {
    node: Handle,
    pub checks_callers: bool,
    passwords: Passwords,
    pub refusals: AtomicU64,
}

/// A port's gate, and how that port words a refusal.
pub type Post = (Arc<Gate>, fn(Error) -> Response);

pub async fn guard(State(post): State<Post>, request: Request, next: Next) -> Response {
    let refuse = post.1;
    contain_call(pass(post, request, next)).await.unwrap_or_else(refuse)
}

async fn pass((gate, refuse): Post, mut request: Request, next: Next) -> Response {
    let need = need_of(request.uri().path());
    let asks_for_exemption = request.headers().contains_key(EXEMPT_HEADER);
    let inbound = request.extensions().get::<Arc<InboundConnection>>().cloned();
    let inbound = inbound.expect("the listener names every connection");
    let authorization = request.headers().get(AUTHORIZATION).cloned();
    let admitted = match inbound.wait_at_gate() {
        Ok(_waiting) if need == Need::Nothing => return next.run(request).await,
        Ok(_waiting) => {
            match authorization.filter(|_| gate.checks_callers).map(login_of).transpose() {
                Ok(login) => {
                    let login = login.as_ref().map(|(name, password)| (&name[..], &password[..]));
                    gate.admit(need, &inbound, login, asks_for_exemption).await
                }
                Err(error) => Err(error),
            }
        }
        Err(error) => Err(error),
    };
    match admitted {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(error) => {
            gate.refusals.fetch_add(1, Relaxed);
            refuse(error)
        }
    }
}

/// While the node is full, closes the connections whose user was deleted or has a new password.
/// Otherwise they stay, so that their calls are told why they fail. Ends when the node stops.
pub async fn reclaim_places(node: Handle, listener: Arc<Listener>) {
    while tokio::time::timeout(RECLAIM_INTERVAL, node.stopped()).await.is_err() {
        if let Some(meta) = node.meta().filter(|_| listener.readiness().is_err()) {
            listener.close_logins(|caller| caller.user(Some(&meta)).is_err());
        }
    }
}

/// A name and a password.
fn login_of(header: HeaderValue) -> Result<(String, String), Error> {
    let parts = header.to_str().ok().and_then(|text| text.split_once(' '));
    let encoded = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
    let decoded = encoded.and_then(|(_, encoded)| BASE64_STANDARD.decode(encoded).ok());
    let text = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
    let (name, password) = text.split_once(':').ok_or_else(|| {
        unauthenticated("the authorization header must be \"Basic \" and NAME:PASSWORD in base64")
    })?;
    Ok((name.into(), password.into()))
}

impl Gate {
    pub fn new(node: Handle, checks_callers: bool) -> Arc<Self> {
        Arc::new(Self { node, checks_callers, passwords: Passwords::new(), refusals: 0.into() })
    }

    /// For a port on which a connection logs in once.
    pub async fn admit_any_user(
        &self,
        inbound: &InboundConnection,
        login: Option<(&str, &str)>,
    ) -> Result<Caller, Error> {
        let admitted = self.admit(Need::AnyUser, inbound, login, false).await;
        self.refusals.fetch_add((admitted.is_err() && login.is_some()).into(), Relaxed);
        admitted
    }

    /// For a connection that carries frames.
    pub async fn admit_node(&self, inbound: &InboundConnection) -> Result<Caller, Error> {
        let admitted = self.admit(Need::Node, inbound, None, false).await;
        self.refusals.fetch_add(admitted.is_err().into(), Relaxed);
        admitted
    }

    async fn admit(
        &self,
        need: Need,
        inbound: &InboundConnection,
        login: Option<(&str, &str)>,
        asks_for_exemption: bool,
    ) -> Result<Caller, Error> {
        // A password outranks a certificate, so a node can pass a user's request on as it came.
        let caller = match (login, inbound.bearer) {
            _ if !self.checks_callers => Caller::Node,
            (Some(login), _) => self.log_in(login, inbound).await?,
            (None, Some(Bearer::Node)) => Caller::Node,
            (None, Some(Bearer::Administrator)) => Caller::Administrator,
            (None, None) => {
                return Err(unauthenticated(
                    "this cluster needs a user's name and password, or the administrator's certificate",
                ));
            }
        };
        let meta = self.node.meta();
        let user = caller.user(meta.as_ref())?;
        match (need, user) {
            (Need::Right(level, namespace), Some(user)) => user.needs(level, namespace)?,
            (Need::Node, _) if !matches!(caller, Caller::Node) => {
                return Err(Error::new(
                    ErrorCode::PermissionDenied,
                    "only nodes may use this service",
                ));
            }
            _ => {}
        }
        // Clients that take every place must shut out neither peers nor whoever can mend that.
        // A client that a peer relays has a place at that peer.
        let is_exempt = match self.checks_callers {
            true => {
                !matches!(caller, Caller::User(_)) || matches!(inbound.bearer, Some(Bearer::Node))
            }
            false => need == Need::Node || asks_for_exemption,
        };
        // Nor whoever is looking into it. Such a connection stays unadmitted, so it soon closes.
        let may_go_without_place = || match need {
            Need::Right(..) => true,
            Need::Map => user.is_none_or(|user| user.needs(Level::Read, EVERYTHING).is_ok()),
            Need::Nothing | Need::AnyUser | Need::Node => false,
        };
        match inbound.admit(&caller, is_exempt) {
            Err(full) if !may_go_without_place() => Err(full),
            _ => Ok(caller),
        }
    }

    async fn log_in(
        &self,
        (name, password): (&str, &str),
        inbound: &InboundConnection,
    ) -> Result<Caller, Error> {
        let wrong = || unauthenticated("the user's name or password is wrong");
        // A node that was removed no longer hears of changes to the users.
        let meta = self.node.meta().filter(|meta| meta.map.member(self.node.id).is_some());
        let meta = meta.ok_or_else(|| {
            Error::new(
                ErrorCode::Unavailable,
                "this node is no member of a cluster, so it has no users",
            )
        })?;
        let stored = meta.user(name).map(|user| user.password_hash.as_str());
        if !PASSWORD_BYTES.contains(&password.len())
            || !self.passwords.verify(stored, password.as_bytes(), &inbound.password_turn).await?
        {
            // Not the name that was given: it may be a password in the wrong field.
            let user = if stored.is_some() { name } else { "(unknown)" };
            Actor::named(user, Some(inbound)).audit("failed_login", "");
            return Err(wrong());
        }
        let id = digest(&SHA256, name.as_bytes())
            .as_ref()
            .first_chunk()
            .copied()
            .map_or(0, u64::from_le_bytes);
        let password_hash = stored.ok_or_else(wrong)?.into();
        Ok(Caller::User(Arc::new(Login { name: name.into(), password_hash, id: id.max(1) })))
    }
}
