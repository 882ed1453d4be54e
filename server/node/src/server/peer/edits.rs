//! Carries an edit of the map or the users to the meta group's leader, and commits it there.

use std::time::Duration;

use ringkeep_proto::v1::{ChangeRequest, Error, ErrorCode};
use ringkeep_routing::dial::Dialer;
use ringkeep_routing::panics::{Panicked, contain};
use tokio::time::{self, Instant};

use crate::core::{Edit, Meta, TICK};
use crate::server::driver::Handle;
use crate::wire::EditRequest;
use crate::wire::peer_client::PeerClient;

/// Outlasts an election, and ends before a caller's usual timeout.
const EDIT_TIMEOUT: Duration = Duration::from_secs(8);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns a version in which the edit holds.
pub async fn edit(node: &Handle, dialer: &Dialer, edit: Edit) -> Result<Meta, Error> {
    let (deadline, edit) = (Instant::now() + EDIT_TIMEOUT, edit.to_bytes());
    let mut may_have_applied = false;
    while Instant::now() < deadline {
        let map = node.member_of()?.map;
        let replicas = map.meta.iter().flat_map(|meta| meta.all());
        for member in replicas.filter_map(|replica| map.member(replica.node_id)) {
            let request = EditRequest {
                cluster_id: map.cluster_id,
                to_node_id: member.node_id,
                edit: edit.clone(),
            };
            let mut was_sent = false;
            let rpc = async |connection| {
                was_sent = true;
                PeerClient::new(connection)
                    .max_decoding_message_size(usize::MAX)
                    .edit(request)
                    .await
            };
            match dialer.call((&member.address, None), ATTEMPT_TIMEOUT, rpc).await {
                Ok(response) => {
                    return Meta::from_bytes(&response.meta)
                        .ok_or_else(|| unknown("the reply was damaged"));
                }
                Err(error) if error.code().is_final() && !may_have_applied => return Err(error),
                Err(error) if error.code().is_final() => return Err(unknown(&error.message)),
                Err(error) => {
                    let is_refusal = matches!(
                        error.code(),
                        ErrorCode::NotLeader | ErrorCode::Busy | ErrorCode::WrongNode
                    );
                    may_have_applied |= was_sent && !is_refusal;
                }
            }
        }
        time::sleep(TICK).await;
    }
    let cause = "the meta group has no leader; see `ringkeep cluster status`";
    Err(if may_have_applied { unknown(cause) } else { Error::new(ErrorCode::Unavailable, cause) })
}

fn unknown(cause: &str) -> Error {
    Error::new(
        ErrorCode::OutcomeUnknown,
        format!("the change may or may not have been made: {cause}"),
    )
}

/// On the meta group's leader. A proposal can be lost, so it ends only when it finds the edit made.
pub async fn edit_here(node: &Handle, edit: Edit) -> Result<Meta, Error> {
    let is_dry_run = matches!(edit, Edit::Change(ChangeRequest { dry_run: true, .. }));
    let (deadline, mut has_proposed) = (Instant::now() + ATTEMPT_TIMEOUT, false);
    while Instant::now() < deadline + COMMIT_TIMEOUT {
        let (meta, down) = match node.visit(|core, _| Ok(core.meta_to_edit())).await? {
            Ok(found) => found,
            Err(error) if error.code() == ErrorCode::Busy && Instant::now() < deadline => {
                time::sleep(TICK / 5).await;
                continue;
            }
            Err(error) => return Err(if has_proposed { unknown(&error.message) } else { error }),
        };
        let (current, edit) = (meta.clone(), edit.clone());
        let planned = tokio::task::spawn_blocking(move || contain(|| current.edited(&edit, &down)));
        let next =
            match planned.await.map_err(|_| Error::stopping())?.map_err(Panicked::unknown)?? {
                Some(next) if !is_dry_run => next,
                done => return Ok(done.unwrap_or(meta)),
            };
        let version = next.map.version;
        if node.visit(move |core, _| Ok(core.propose_meta(&next))).await? {
            has_proposed = true;
            let _ = time::timeout(COMMIT_TIMEOUT, node.newer_than(version - 1)).await;
        }
    }
    Err(unknown("other changes kept coming first"))
}
