//! A panic in the handler of a gRPC or HTTP request fails that request alone. Handlers only send
//! messages to the core, which has a task of its own, so a panic there still stops the node.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use ringkeep_proto::v1::Error;
use ringkeep_routing::panics::{Panicked, contain, contain_async};

pub async fn contain_call(call: impl Future<Output = Response>) -> Result<Response, Error> {
    let response = contain_async(call).await.map_err(Panicked::unknown)?;
    Ok(response.map(|body| Body::new(ContainedBody(body))))
}

/// A streaming handler goes on running in its response's body. An error resets that stream.
struct ContainedBody(Body);

impl http_body::Body for ContainedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        contain(|| Pin::new(&mut self.0).poll_frame(context))
            .unwrap_or_else(|bug| Poll::Ready(Some(Err(axum::Error::new(bug.unknown())))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use axum::Router;
    use axum::middleware::from_fn_with_state;
    use axum::routing::get;
    use http_body::Body as _;
    use ringkeep_proto::v1::ErrorCode;
    use ringkeep_routing::dial::Dialer;
    use ringkeep_routing::panics::is_contained;
    use tokio::net::TcpListener;
    use tower::ServiceExt;

    use super::*;
    use crate::server::auth::gate::{Post, guard};
    use crate::server::{Options, Server, grpc};

    fn bug<T>() -> T {
        panic!("a bug")
    }

    /// Whether the node would outlive a panic here.
    fn verdict() -> String {
        if is_contained() { "contained" } else { "fatal" }.into()
    }

    fn streaming(next: fn() -> String) -> Body {
        Body::from_stream(futures_util::stream::once(async move { Ok::<_, Error>(next()) }))
    }

    #[tokio::test]
    async fn a_panic_fails_one_request_unless_it_is_in_the_core() {
        let dir = tempfile::tempdir().unwrap();
        let options = Options::new(dir.path().join("node"), "127.0.0.1:0".into());
        let resp_listen = Some("127.0.0.1:0".into());
        let mut server = Server::start(Options { resp_listen, ..options }).await.unwrap();
        let services = server.take_resp_port().unwrap().0.host.0;
        let node = services.node.clone();
        let post: Post = (services.gate.clone(), grpc::refuse);
        let routes = Router::new()
            .route("/handler/bug", get(async || bug::<String>()))
            .route("/stream/bug", get(async || streaming(bug)))
            .route("/handler", get(async || verdict()))
            .route("/stream", get(async || streaming(verdict)))
            .route("/core", get(|| async move { node.visit(|_, _| Ok(verdict())).await.unwrap() }))
            .layer(from_fn_with_state(post, guard));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        services.serve(listener, routes, false);

        let connection = Dialer::default().connect(&address, None).await.unwrap();
        let send = |path: &str| {
            let request = axum::http::Request::get(path).body(tonic::body::Body::empty());
            connection.clone().oneshot(request.unwrap())
        };
        let text = async |path| {
            let mut body = send(path).await.ok()?.into_body();
            let frame = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await?;
            frame.ok()?.into_data().ok()
        };
        let failed = send("/handler/bug").await.unwrap();
        let status = tonic::Status::from_header_map(failed.headers()).unwrap();
        assert_eq!(Error::from_status(&status).unwrap().code(), ErrorCode::OutcomeUnknown);
        assert_eq!(text("/stream/bug").await, None);
        for (path, expected) in
            [("/handler", "contained"), ("/stream", "contained"), ("/core", "fatal")]
        {
            assert_eq!(text(path).await.unwrap(), expected, "{path}");
        }
        assert_eq!(services.listener.occupancy().0, 1);
    }
}
