//! Asks all members for their status at once, for the dashboard and the command.

use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_cluster::Survey;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{ClusterMap, Error, Member, StatusRequest, admin_client::AdminClient};
use ringkeep_routing::dial::Dialer;

/// Fails only if every node that answers refuses the caller.
pub async fn survey(
    dialer: &Dialer,
    map: &ClusterMap,
    request: StatusRequest,
    timeout: Duration,
) -> Result<Survey, Error> {
    let rpc = async move |connection| {
        AdminClient::new(connection)
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
            .status(request)
            .await
    };
    let ask = |at: usize| {
        let Member { address, node_id, .. } = &map.members[at];
        dialer.call((address, Some(*node_id)), timeout, rpc)
    };
    let answers = join_all((0..map.members.len()).map(ask)).await;
    let mut errors = answers.iter().filter_map(|answer| answer.as_ref().err());
    match errors.find(|error| error.code().is_denial()) {
        Some(denial) if answers.iter().all(Result::is_err) => Err(denial.clone()),
        _ => Ok(Survey::new(map, answers.into_iter().map(|answer| answer.map_err(|e| e.message)))),
    }
}
