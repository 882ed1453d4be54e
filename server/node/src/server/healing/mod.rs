//! What a node does to stay in its cluster with no one's help: it forms or joins one ([`joining`]),
//! finds peers that have new addresses ([`locating`]), and is replaced when it is damaged
//! ([`repair`]).
//!
//! The core decides each of these from its peers' introductions. Here those are asked for, and the
//! decisions carried out. Whatever cannot be decided safely changes nothing, and is logged.

pub mod joining;
pub mod locating;
pub mod repair;

use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{ChangeRequest, admin_client::AdminClient};
use ringkeep_routing::dial::Dialer;

use crate::core::{Answers, Introduction};
use crate::wire::{IntroduceRequest, peer_client::PeerClient};

const ASK_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than a member tries to reach the meta group's leader.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(250);

async fn ask_all(dialer: &Dialer, mut addresses: Vec<String>) -> Answers {
    addresses.sort();
    addresses.dedup();
    let rpc = async |connection| {
        let mut peer = PeerClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES);
        peer.introduce(IntroduceRequest {}).await
    };
    let ask = |at: usize| dialer.call((&addresses[at], None), ASK_TIMEOUT, rpc);
    let answers = join_all((0..addresses.len()).map(ask)).await.into_iter().map(|answer| {
        Introduction::from_bytes(&answer.map_err(|error| error.message)?.introduction)
            .ok_or_else(|| "its answer cannot be decoded".to_owned())
    });
    let answers = Vec::from_iter(answers);
    addresses.into_iter().zip(answers).collect()
}

/// Through any one of `members`. Returns why it was not made.
async fn ask_for(dialer: &Dialer, members: &[String], change: ChangeRequest) -> Result<(), String> {
    let via = fastrand::choice(members).ok_or("no member answers")?;
    let rpc = async |connection| {
        AdminClient::new(connection)
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
            .change(change)
            .await
    };
    dialer.call((via, None), CHANGE_TIMEOUT, rpc).await.map(drop).map_err(|error| error.message)
}
