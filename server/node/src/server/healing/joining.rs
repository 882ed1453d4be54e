//! Forms a cluster with `--peers`, or takes a lost member's place in theirs.

use std::time::Duration;

use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ChangeRequest, ClusterMap, Error};
use tokio::time::{Instant, sleep};

use super::{PAUSE, ask_all, ask_for};
use crate::core::{Founding, Joining, join};
use crate::server::Services;

/// Long enough for a running cluster to call at the peers' addresses, if they are its members'.
const FORM_AFTER: Duration = Duration::from_secs(1);
/// A wait that is shorter is not worth a remark.
const QUIET_WAIT: Duration = Duration::from_secs(2);
const REMIND_INTERVAL: Duration = Duration::from_secs(60);

/// Returns once the node is in a cluster, or has stopped.
pub async fn find_cluster(services: Services) -> Result<(), Error> {
    let Services { node, dialer, admin, .. } = &services;
    let (began, mut formable_since) = (Instant::now(), None);
    let mut said: Option<(String, Instant)> = None;
    loop {
        let own = admin.introduce().await?;
        if own.map.is_some() {
            return Ok(());
        }
        let verdict = join(&own, &ask_all(dialer, own.founding.peers.clone()).await);
        formable_since = matches!(verdict, Joining::Form { .. })
            .then(|| formable_since.unwrap_or_else(Instant::now));
        let (is_mistake, remark) = match verdict {
            Joining::Form { members, feature_level } => {
                if formable_since.is_some_and(|at| at.elapsed() >= FORM_AFTER) {
                    let Founding { shards, replicas, .. } = own.founding;
                    let map =
                        ringkeep_cluster::bootstrap(fastrand::u64(1..), members, shards, replicas);
                    match map {
                        Ok(map) => {
                            tracing::info!(cluster = %HexId(map.cluster_id), "forming a cluster");
                            let map = ClusterMap { feature_level, ..map };
                            return node.visit(|core, now| core.bootstrap(map, now)).await;
                        }
                        Err(error) => (true, Some(error.to_string())),
                    }
                } else {
                    (false, None)
                }
            }
            Joining::TakePlace { via } => {
                let change = ChangeRequest { add: vec![own.node], ..Default::default() };
                let asked = ask_for(dialer, &via, change).await;
                if asked.is_ok() {
                    tracing::warn!(
                        "this node is empty, and takes the place of the member at its address"
                    );
                }
                let explain = |why| {
                    format!(
                        "it cannot take the place of the member at its address: {why}. If most \
                         members have lost their data, see `ringkeep cluster recover --help`"
                    )
                };
                (true, asked.err().map(explain))
            }
            Joining::Wait(what) => (false, Some(what).filter(|_| began.elapsed() >= QUIET_WAIT)),
            Joining::Refuse(why) => (true, Some(why)),
        };
        let is_stale = |remark: &String| {
            said.as_ref().is_some_and(|(last, at)| last == remark && at.elapsed() < REMIND_INTERVAL)
        };
        if let Some(remark) = remark.filter(|remark| !is_stale(remark)) {
            match is_mistake {
                true => tracing::error!("this node joins no cluster: {remark}"),
                false => tracing::info!("waiting for {remark}"),
            }
            said = Some((remark, Instant::now()));
        }
        sleep(PAUSE).await;
    }
}
