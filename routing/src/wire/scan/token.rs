//! Page tokens: a format byte, then a [`Token`]. Callers may keep them, so the format is fixed.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::namespace_or_default;
use ringkeep_proto::v1::{Error, ScanRequest};

const FORMAT: u8 = 1;

#[derive(Message)]
struct Token {
    #[prost(fixed64, tag = "1")]
    cluster_id: u64,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(bytes = "bytes", tag = "3")]
    prefix: Bytes,
    /// Last and never empty, so a token that was cut short does not pass.
    #[prost(bytes = "bytes", tag = "4")]
    next_key: Bytes,
}

pub(super) fn encode(cluster_id: u64, request: &ScanRequest, next_key: Bytes) -> Bytes {
    let (namespace, prefix) =
        (namespace_or_default(&request.namespace).to_owned(), request.prefix.clone());
    let token = Token { cluster_id, namespace, prefix, next_key };
    [&[FORMAT][..], &token.encode_to_vec()].concat().into()
}

/// The first key that this request's page must consider.
pub(super) fn start_key(cluster_id: u64, request: &ScanRequest) -> Result<Bytes, Error> {
    let refuse = |why| Err(Error::invalid(format!("the page token {why}; start the scan again")));
    let token = match request.page_token.split_first() {
        None => return Ok(request.prefix.clone()),
        Some((&FORMAT, token)) => Token::decode(token).ok(),
        Some(_) => None,
    };
    match token.filter(|token| !token.next_key.is_empty()) {
        None => refuse("is damaged, or is from a newer release"),
        Some(token) if token.cluster_id != cluster_id => refuse("is from another cluster"),
        Some(token)
            if token.namespace != namespace_or_default(&request.namespace)
                || token.prefix != request.prefix =>
        {
            refuse("is for another namespace or prefix")
        }
        Some(token) => Ok(token.next_key),
    }
}
