//! How every connection to a node is made: with or without TLS, credentials and a proxy. Nodes and
//! the command use it too.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use base64::prelude::*;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{self, Error, ErrorCode, cluster_client::ClusterClient};
use tokio::time;
use tonic::body::Body;
use tonic::codegen::http::{self, HeaderMap, HeaderValue, header::AUTHORIZATION};
use tonic::transport::{Channel, Endpoint};
use tower::Service;

use crate::OwnNode;
use crate::tls::Tls;

pub const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The id of the node that a request is for, in decimal. Any other member passes it on.
pub const RELAY_HEADER: &str = "ringkeep-node";
/// Marks a request as a node's or an operator's, which `--max-connections` never shuts out. Only a
/// node without TLS believes it: that one has no certificates to go by, and trusts every caller.
pub const EXEMPT_HEADER: &str = "ringkeep-exempt";
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);
const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct Dialer {
    pub tls: Option<Tls>,
    headers: HeaderMap,
    /// If there are any, every connection goes to one of these, in turn.
    proxies: Arc<[String]>,
    turn: Arc<AtomicUsize>,
    pub(crate) own_node: Option<Arc<dyn OwnNode>>,
}

/// A channel that adds the dialer's headers to each request.
#[derive(Clone)]
pub struct Connection {
    channel: Channel,
    headers: HeaderMap,
}

impl Service<http::Request<Body>> for Connection {
    type Response = http::Response<Body>;
    type Error = tonic::transport::Error;
    type Future = <Channel as Service<http::Request<Body>>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.channel.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        request.headers_mut().extend(self.headers.clone());
        self.channel.call(request)
    }
}

fn unavailable(cause: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unavailable, cause)
}

/// The node's own error, or `Unavailable` with a few words on why there was none.
pub fn error_of(status: &tonic::Status) -> Error {
    Error::from_status(status).unwrap_or_else(|| unavailable(status_cause(status)))
}

/// The innermost cause of a transport error, which is the one that says something.
pub fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// As [`root_cause`], for a failed RPC.
pub(crate) fn status_cause(status: &tonic::Status) -> String {
    match std::error::Error::source(status) {
        Some(source) => root_cause(source),
        None => format!("{:?}: {}", status.code(), status.message().escape_debug()),
    }
}

impl Dialer {
    pub fn with_tls(self, tls: Option<Tls>) -> Self {
        Self { tls, ..self }
    }

    pub fn with_user(mut self, name: &str, password: &str) -> Self {
        let text = format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}")));
        let mut value = HeaderValue::try_from(text).expect("base64 is fit for a header");
        // Keeps it out of `Debug`, and of HTTP/2's compression tables.
        value.set_sensitive(true);
        self.headers.insert(AUTHORIZATION, value);
        self
    }

    /// For a node or an operator. See [`EXEMPT_HEADER`].
    pub fn exempt(mut self) -> Self {
        self.headers.insert(EXEMPT_HEADER, HeaderValue::from_static("1"));
        self
    }

    /// For the client inside a node.
    pub fn inside(self, node: Arc<dyn OwnNode>) -> Self {
        Self { own_node: Some(node), ..self }
    }

    pub fn through(self, proxies: &[String]) -> Self {
        Self { proxies: proxies.into(), ..self }
    }

    pub fn is_proxied(&self) -> bool {
        !self.proxies.is_empty()
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.tls.is_none() && self.headers.contains_key(AUTHORIZATION) {
            let message = "a password is sent only over TLS; give the cluster's authority too, \
                           as --tls-dir or ClientBuilder::tls";
            return Err(Error::new(ErrorCode::InvalidArgument, message));
        }
        Ok(())
    }

    /// Turns `HOST:PORT` into an endpoint with the settings that all Ringkeep connections use.
    pub fn endpoint(&self, address: &str) -> Result<Endpoint, Error> {
        let invalid = || {
            let message =
                format!("{address:?} is not an address; write HOST:PORT, as in 127.0.0.1:7400");
            Error::new(ErrorCode::InvalidArgument, message)
        };
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let mut endpoint =
            Endpoint::from_shared(format!("{scheme}://{address}")).map_err(|_| invalid())?;
        let (Some(host), Some(port)) = (endpoint.uri().host(), endpoint.uri().port()) else {
            return Err(invalid());
        };
        // The comparison rules out what else a URI may hold, such as a user or a path.
        if host.is_empty() || port.as_u16() == 0 || address != format!("{host}:{}", port.as_str()) {
            return Err(invalid());
        }
        if let Some(tls) = &self.tls {
            let unusable = |error| Error::new(ErrorCode::InvalidArgument, root_cause(&error));
            endpoint = endpoint.tls_config(tls.config()).map_err(unusable)?;
        }
        Ok(endpoint
            .tcp_nodelay(true)
            .tcp_keepalive(Some(TCP_KEEPALIVE))
            .tcp_keepalive_interval(Some(TCP_KEEPALIVE_INTERVAL))
            // Each late reply to a cancelled call counts as an error, and by default the 1,025th in
            // a connection's life ends it.
            .http2_max_local_error_reset_streams(None)
            .connect_timeout(DEFAULT_CONNECT_TIMEOUT))
    }

    /// Connects to whatever is at `address`; or, for a member and with proxies, to it through one.
    pub async fn connect(&self, address: &str, member: Option<u64>) -> Result<Connection, Error> {
        let (mut address, mut headers) = (address, self.headers.clone());
        if let Some(node_id) = member.filter(|_| self.is_proxied()) {
            address = &self.proxies[self.turn.fetch_add(1, Relaxed) % self.proxies.len()];
            headers.insert(RELAY_HEADER, node_id.into());
        }
        let endpoint = self.endpoint(address).map_err(|error| unavailable(error.to_string()))?;
        let channel = endpoint.connect().await.map_err(|error| explain(root_cause(&error)))?;
        Ok(Connection { channel, headers })
    }

    /// One call on a connection of its own.
    pub async fn call<T>(
        &self,
        (address, member): (&str, Option<u64>),
        timeout: Duration,
        rpc: impl AsyncFnOnce(Connection) -> tonic::Result<tonic::Response<T>>,
    ) -> Result<T, Error> {
        let attempt = async {
            let response = rpc(self.connect(address, member).await?).await;
            response.map(tonic::Response::into_inner).map_err(|status| {
                Error::from_status(&status).unwrap_or_else(|| {
                    if status_cause(&status).contains("Certificate") {
                        return explain(status_cause(&status));
                    }
                    let tls = if self.tls.is_none() { ", and does it need TLS" } else { "" };
                    explain(format!("{}; is this a node's gRPC port{tls}?", status_cause(&status)))
                })
            })
        };
        let late = |_| Err(unavailable(format!("no answer within {timeout:?}")));
        time::timeout(timeout, attempt).await.unwrap_or_else(late)
    }

    pub async fn describe(
        &self,
        to: (&str, Option<u64>),
        timeout: Duration,
    ) -> Result<v1::DescribeResponse, Error> {
        self.call(to, timeout, |connection| describe_after(connection, 0)).await
    }

    /// Each address of a name that has several, so that one which hangs holds up no other. A
    /// proxy may route by its name, which it then keeps.
    pub async fn expand(&self, endpoints: &[String], timeout: Duration) -> Vec<String> {
        let expand = async |endpoint: &String| {
            let found = time::timeout(timeout, tokio::net::lookup_host(endpoint.as_str())).await;
            let found = found.into_iter().flatten().flatten().map(|address| address.to_string());
            Some(found.collect::<Vec<_>>())
                .filter(|found| found.len() > 1)
                .unwrap_or(vec![endpoint.clone()])
        };
        match self.is_proxied() {
            true => endpoints.to_vec(),
            false => futures_util::future::join_all(endpoints.iter().map(expand)).await.concat(),
        }
    }
}

/// rustls names what it saw, and not the likely mistake.
pub fn explain(cause: String) -> Error {
    let hint = match &cause {
        cause if cause.contains("corrupt message") => "; does the node run without TLS?",
        cause if cause.contains("UnknownIssuer") || cause.contains("BadSignature") => {
            "; is ca.pem that of this cluster?"
        }
        cause if cause.contains("CertificateExpired") => {
            "; renew your cert.pem with `ringkeep certs DIR --admin`"
        }
        cause if cause.contains("certificate expired") => {
            "; renew the node's with `ringkeep certs`"
        }
        _ => "",
    };
    unavailable(cause + hint)
}

pub async fn describe_after(
    connection: Connection,
    after_version: u64,
) -> tonic::Result<tonic::Response<v1::DescribeResponse>> {
    let mut cluster = ClusterClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES);
    cluster.describe(v1::DescribeRequest { after_version }).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port_and_nothing_else() {
        let dialer = Dialer::default();
        for good in ["127.0.0.1:7400", "[::1]:1", "node-1.example:65535"] {
            assert!(dialer.endpoint(good).is_ok(), "{good}");
        }
        let bad = ["", "a", ":1", "a:", "a:0", "a:65536", "http://a:1", "a:1/", "u@a:1", "a:1,b:2"];
        for bad in bad.into_iter().chain(["::1:7400", "a\n:1"]) {
            assert_eq!(
                dialer.endpoint(bad).unwrap_err().code(),
                ErrorCode::InvalidArgument,
                "{bad}"
            );
        }
    }

    #[test]
    fn a_password_is_not_sent_in_the_clear() {
        assert!(Dialer::default().with_user("app", "hunter2hunter2").check().is_err());
    }
}
