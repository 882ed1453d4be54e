//! Passes a request on to the member that it names, for clients that reach only a proxy. The
//! request has passed this node's gate, and carries its credentials to the next one's.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use ringkeep_proto::HexId;
use ringkeep_proto::v1::{Error, ErrorCode};
use ringkeep_routing::dial::{Dialer, RELAY_HEADER};
use tower::ServiceExt;

use crate::server::auth::gate::Caller;
use crate::server::driver::Handle;
use crate::server::listener::InboundConnection;

pub async fn relay(
    State((node, dialer)): State<(Handle, Dialer)>,
    mut request: Request,
    next: Next,
) -> Response {
    let named = request.headers_mut().remove(RELAY_HEADER);
    let named = named.and_then(|id| id.to_str().ok()?.parse::<u64>().ok());
    // The open routes have no caller, and must not borrow this node's certificate.
    match named.filter(|&id| id != node.id && request.extensions().get::<Caller>().is_some()) {
        None => next.run(request).await,
        Some(id) => pass_on(&node, &dialer, id, request).await.unwrap_or_else(super::refuse),
    }
}

async fn pass_on(
    node: &Handle,
    dialer: &Dialer,
    id: u64,
    mut request: Request,
) -> Result<Response, Error> {
    let unavailable = |cause| {
        Error::new(
            ErrorCode::Unavailable,
            format!("the node behind the proxy cannot reach node {}: {cause}", HexId(id)),
        )
    };
    let address = node.map().and_then(|map| Some(map.member(id)?.address.clone()));
    let address = address.ok_or_else(|| unavailable("it is no member".into()))?;
    // One connection out for each that comes in, so that the bound on those holds for both.
    let inbound =
        request.extensions().get::<Arc<InboundConnection>>().expect("it has passed the gate");
    let connect = async || dialer.connect(&address, None).await.map(|connection| (id, connection));
    let relay = inbound.relay.get_or_try_init(connect).await;
    let connection = match relay.map_err(|error| unavailable(error.message))? {
        (to, connection) if *to == id => connection.clone(),
        _ => return Err(Error::invalid("a connection is relayed to only one node; open another")),
    };
    request.extensions_mut().clear();
    let response = connection.oneshot(request.map(tonic::body::Body::new)).await;
    // Without the error trailer, since the request may have arrived.
    let broken =
        |error| tonic::Status::unavailable(format!("the relayed call failed: {error}")).into_http();
    Ok(response.map_or_else(broken, |response| response.map(axum::body::Body::new)))
}
