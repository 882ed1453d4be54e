//! Requests to a node's HTTP port.

use http_body_util::BodyExt;
use ringkeep_routing::dial::Dialer;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tower::ServiceExt;

/// The status and the body, with the dialer's TLS and credentials.
pub async fn http_get(dialer: &Dialer, address: &str, path: &str) -> (u16, String) {
    let connection = dialer.connect(address, None).await.unwrap();
    let request = Request::get(path).body(Body::empty()).unwrap();
    let (head, body) = connection.oneshot(request).await.unwrap().into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    (head.status.as_u16(), String::from_utf8(body.into()).unwrap())
}
