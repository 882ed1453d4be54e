//! Calls to single nodes, each bounded in time.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use ringkeep_cluster::Survey;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::admin_client::AdminClient;
use ringkeep_proto::v1::{self, ClusterMap, Error, ErrorCode, Member};
use ringkeep_routing::dial::{Connection, Dialer};

use crate::failure::{Failure, Result};

/// How long a node may take over one call, where the command would try again anyway.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(3);
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Longer than a node tries to reach the meta group's leader.
const EDIT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long the other endpoints get to show a newer map than the first to answer.
const SECOND_OPINION_WAIT: Duration = Duration::from_millis(100);

/// A node's reply, or in a few words why there is none.
pub type Answer<T> = std::result::Result<T, Error>;

#[derive(Default)]
pub struct Admin {
    pub dialer: Dialer,
    pub endpoints: Vec<String>,
    /// By node id: members that answer at an endpoint, and not at their own address. Every map
    /// that is found has these addresses instead.
    pub moved: BTreeMap<u64, String>,
}

#[derive(Clone)]
pub struct Description {
    pub node: Member,
    pub map: Option<ClusterMap>,
    pub feature_level: u32,
    pub cluster_time_us: u64,
}

/// A cluster, and the member that showed its map.
pub struct Found {
    pub map: ClusterMap,
    pub via: Member,
    /// As it was reached.
    address: String,
    pub cluster_time_us: u64,
}

impl Found {
    /// A node that was removed keeps its last map.
    fn is_via_member(&self) -> bool {
        self.map.member(self.via.node_id).is_some()
    }
}

pub fn client(connection: Connection) -> AdminClient<Connection> {
    AdminClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

fn unusable(cause: impl ToString) -> Error {
    Error::new(ErrorCode::Unavailable, cause.to_string())
}

fn checked(map: Option<ClusterMap>) -> Answer<ClusterMap> {
    let map = map.ok_or_else(|| unusable("it returned no map"))?;
    ringkeep_cluster::validate(&map).map(|()| map).map_err(unusable)
}

impl Admin {
    pub async fn describe(&self, address: &str, timeout: Duration) -> Answer<Description> {
        let v1::DescribeResponse { node, map, feature_level, cluster_time_us } =
            self.dialer.describe((address, None), timeout).await?;
        let node = node.ok_or_else(|| unusable("it does not say which node it is"))?;
        let map = map.is_some().then(|| checked(map)).transpose()?;
        Ok(Description { node, map, feature_level, cluster_time_us })
    }

    /// Returns the map that the node has now, which may be another than the one offered.
    pub async fn bootstrap(&self, address: &str, map: &ClusterMap) -> Answer<ClusterMap> {
        let request = v1::BootstrapRequest { map: Some(map.clone()) };
        let rpc = async |connection| client(connection).bootstrap(request).await;
        checked(self.dialer.call((address, None), CALL_TIMEOUT, rpc).await?.map)
    }

    /// Returns the log index at which the group's replicas will hash their state.
    pub async fn start_digest(&self, at: (&str, u64), group: u32) -> Answer<u64> {
        let rpc = async |connection| {
            client(connection).start_digest(v1::StartDigestRequest { group }).await
        };
        Ok(self.dialer.call((at.0, Some(at.1)), CALL_TIMEOUT, rpc).await?.index)
    }

    /// A call that any member takes. A write that breaks on the way has an unknown outcome.
    pub async fn ask<T>(
        &self,
        found: &Found,
        is_write: bool,
        rpc: impl AsyncFnOnce(Connection) -> tonic::Result<tonic::Response<T>>,
    ) -> Result<T> {
        let connection = self.dialer.connect(&found.address, Some(found.via.node_id)).await?;
        let cause = match tokio::time::timeout(EDIT_TIMEOUT, rpc(connection)).await {
            Ok(Ok(response)) => return Ok(response.into_inner()),
            Ok(Err(status)) => {
                Error::from_status(&status).map_or(Ok(status.message().to_owned()), Err)?
            }
            Err(_) => "it took too long".into(),
        };
        let code = if is_write { ErrorCode::OutcomeUnknown } else { ErrorCode::Unavailable };
        Err(Error::new(
            code,
            format!("{} did not answer ({cause}); it is safe to repeat this", found.address),
        )
        .into())
    }

    pub async fn change(&self, found: &Found, request: v1::ChangeRequest) -> Result<ClusterMap> {
        let is_write = !request.dry_run;
        let rpc = async |connection| client(connection).change(request).await;
        Ok(checked(self.ask(found, is_write, rpc).await?.map)?)
    }

    pub async fn survey(&self, map: &ClusterMap, timeout: Duration) -> Result<Survey> {
        Ok(ringkeep_node::survey(&self.dialer, map, v1::StatusRequest::default(), timeout).await?)
    }

    /// Finds the cluster through the endpoints, which may have been removed from it since.
    pub async fn find(&self, timeout: Duration) -> Result<Found> {
        let found =
            self.newest(self.dialer.expand(&self.endpoints, timeout).await, None, timeout).await?;
        if found.is_via_member() { Ok(found) } else { self.find_again(&found.map).await }
    }

    /// As [`Self::find`], for a cluster whose nodes may have lost their addresses. It waits for every
    /// endpoint, and from then on reaches a member there if it does not answer at its own address.
    /// Also returns a sentence for each endpoint that is no member's.
    pub async fn locate(&mut self, timeout: Duration) -> Result<(Found, Vec<String>)> {
        let endpoints = self.dialer.expand(&self.endpoints, timeout).await;
        let answers = join_all(endpoints.iter().map(|at| self.describe(at, timeout))).await;
        let (mut given, mut unused) = (Vec::new(), Vec::new());
        for (address, answer) in endpoints.into_iter().zip(answers) {
            match answer {
                Ok(Description { map: Some(map), node, cluster_time_us, .. }) => {
                    given.push(Found { map, via: node, address, cluster_time_us });
                }
                Ok(_) => unused.push((address, "is in no cluster".into())),
                Err(reason) => unused.push((address, format!("does not answer: {reason}"))),
            }
        }
        if let Some([a, b]) =
            given.array_windows().find(|[a, b]| a.map.cluster_id != b.map.cluster_id)
        {
            return Err(Failure::usage(format!(
                "{} and {} are in different clusters; give --endpoints the nodes of only one",
                a.address, b.address
            )));
        }
        // A proxy leads to any node, so its address tells nothing of where one is.
        if !self.dialer.is_proxied() {
            let is_in_place = async |Found { via, address, .. }: &Found| {
                via.address == *address
                    || (self.describe(&via.address, timeout).await)
                        .is_ok_and(|there| there.node.node_id == via.node_id)
            };
            let in_place = join_all(given.iter().map(is_in_place)).await;
            let moved = given.iter().zip(in_place).filter(|(_, is_in_place)| !is_in_place);
            self.moved = moved.map(|(at, _)| (at.via.node_id, at.address.clone())).collect();
        }
        let mut found = match self.best_of(given) {
            Some(found) => found,
            None => self.find(timeout).await?,
        };
        if !found.is_via_member() {
            found = self.find_again(&found.map).await?;
        }
        unused.retain(|(address, _)| found.map.members.iter().all(|m| m.address != *address));
        Ok((found, unused.iter().map(|(address, why)| format!("{address} {why}")).collect()))
    }

    /// Asks the members of a `known` map too.
    pub async fn find_again(&self, known: &ClusterMap) -> Result<Found> {
        let members = known.members.iter().filter(|_| !self.dialer.is_proxied());
        let mut addresses: Vec<_> =
            members.map(|m| &m.address).chain(&self.endpoints).cloned().collect();
        addresses.sort();
        addresses.dedup();
        self.newest(addresses, Some(known.cluster_id), CALL_TIMEOUT).await
    }

    async fn newest(
        &self,
        addresses: Vec<String>,
        mut cluster_id: Option<u64>,
        timeout: Duration,
    ) -> Result<Found> {
        let ask = async |address: String| (self.describe(&address, timeout).await, address);
        let mut answers: FuturesUnordered<_> = addresses.into_iter().map(ask).collect();
        let (mut reasons, mut denial, mut all) = (Vec::new(), None, Vec::new());
        let mut remedy = match self.dialer.tls {
            Some(_) => "check --endpoints and --tls-dir",
            None => "check --endpoints, or start a local cluster with `ringkeep dev`",
        };
        loop {
            let patience = if all.is_empty() { 2 * timeout } else { SECOND_OPINION_WAIT };
            let Ok(Some((answer, address))) = tokio::time::timeout(patience, answers.next()).await
            else {
                break;
            };
            match answer {
                Ok(Description { map: Some(map), node, cluster_time_us, .. }) => {
                    if *cluster_id.get_or_insert(map.cluster_id) == map.cluster_id {
                        all.push(Found { map, via: node, address, cluster_time_us });
                    } else {
                        reasons.push(format!("{address}: in another cluster"));
                    }
                }
                Ok(_) => {
                    reasons.push(format!("{address}: not in a cluster yet"));
                    remedy = "form one with `ringkeep cluster init ADDR...`; a node that has --peers logs what it waits for";
                }
                Err(error) if error.code().is_denial() => denial = Some(error),
                Err(reason) => reasons.push(format!("{address}: {reason}")),
            }
        }
        reasons.sort();
        let unreachable = || {
            Failure::unavailable(format!(
                "cannot reach a cluster ({}); {remedy}",
                reasons.join("; ")
            ))
        };
        self.best_of(all).ok_or_else(|| denial.map_or_else(unreachable, Failure::from))
    }

    fn best_of(&self, all: Vec<Found>) -> Option<Found> {
        let mut best = all.into_iter().max_by_key(|f| (f.map.version, f.is_via_member()))?;
        for member in &mut best.map.members {
            if let Some(address) = self.moved.get(&member.node_id) {
                member.address.clone_from(address);
            }
        }
        Some(best)
    }
}
