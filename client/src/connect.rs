//! Finding a cluster from a list of addresses.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use ringkeep_proto::HexId;
use ringkeep_proto::limits::{MAX_LEASE_TTL_MS, MAX_MESSAGE_BYTES, MAX_SHARDS};
use ringkeep_proto::v1::{self, ClusterMap, cluster_client::ClusterClient};
use tokio::time::{self, Instant};
use tonic::transport::Endpoint;

use crate::driver::Handle;
use crate::error::{root_cause, status_cause};
use crate::{Client, DEFAULT_TIMEOUT, Error, ErrorCode, Result};

pub(crate) const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the other endpoints get to contradict the first that serves.
const SECOND_OPINION_WAIT: Duration = Duration::from_millis(250);
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);

/// Settings for a new [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    namespace: String,
    timeout: Duration,
    connect_timeout: Duration,
    cluster_id: Option<u64>,
    label: Option<String>,
}

impl Default for ClientBuilder {
    fn default() -> Self {
        Self {
            namespace: String::new(),
            timeout: DEFAULT_TIMEOUT,
            connect_timeout: DEFAULT_CONNECT_TIMEOUT,
            cluster_id: None,
            label: None,
        }
    }
}

impl ClientBuilder {
    /// The namespace that calls use; `default` unless set.
    pub fn namespace(self, name: impl Into<String>) -> Self {
        Self { namespace: name.into(), ..self }
    }

    /// How long each call may take, retries included; 10 s unless set.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long [`connect`](Self::connect) waits for an endpoint to answer; 3 s unless set.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// Refuses to connect to any cluster but this one.
    pub fn cluster_id(self, id: u64) -> Self {
        Self { cluster_id: Some(id), ..self }
    }

    /// Who holds this client's locks, for people who list them: up to 256 bytes, and
    /// `HOST/PROCESS-ID` unless set.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Asks all `endpoints` (each `HOST:PORT`) at once for the cluster's map. One member is enough:
    /// endpoints that are dead, frozen or not yet members are skipped. From then on the client
    /// talks to all members, and only ever to this cluster.
    ///
    /// Fails with `Unavailable` if no endpoint serves, and with `WrongCluster` if those that answer
    /// are in different clusters. The client runs on the Tokio runtime that calls this.
    pub async fn connect(
        self,
        endpoints: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Client> {
        let seeds: Vec<_> = endpoints.into_iter().map(|e| e.as_ref().trim().to_owned()).collect();
        if seeds.is_empty() {
            let message = "no endpoints were given; name at least one node as HOST:PORT";
            return Err(Error::new(ErrorCode::InvalidArgument, message));
        }
        seeds.iter().try_for_each(|address| endpoint(address).map(drop))?;
        let namespace = self.namespace.clone();
        v1::Operation::from(v1::GetRequest { namespace, ..Default::default() }).validate()?;
        let label = self.label.clone().unwrap_or_else(|| {
            format!("{:.60}/{}", gethostname::gethostname().to_string_lossy(), std::process::id())
        });
        let grant = v1::GrantLeaseRequest {
            ttl_ms: MAX_LEASE_TTL_MS,
            label: label.clone(),
            ..Default::default()
        };
        v1::Operation::from(grant).validate()?;

        let (map, cluster_time_us) = self.discover(&seeds).await?;
        let client = Client::new(Handle::spawn(map, cluster_time_us, seeds, label));
        Ok(client.with_namespace(&self.namespace).with_timeout(self.timeout))
    }

    async fn discover(&self, seeds: &[String]) -> Result<(ClusterMap, u64)> {
        let mut answers = FuturesUnordered::new();
        for address in seeds {
            answers.push(async move { (address, describe(address, self.connect_timeout).await) });
        }
        let mut failures = Vec::new();
        let (first, mut best) = loop {
            match answers.next().await {
                Some((address, Ok(answer))) => break (address, answer),
                Some((address, Err(reason))) => failures.push(format!("{address} ({reason})")),
                None => {
                    failures.sort();
                    let message = format!(
                        "no reachable node serves a cluster; tried {}; check the endpoints, or \
                         start a cluster with `ringkeep dev`",
                        failures.join(", ")
                    );
                    return Err(Error::new(ErrorCode::Unavailable, message));
                }
            }
        };
        let found = HexId(best.0.cluster_id);
        if let Some(expected) = self.cluster_id.filter(|&id| id != found.0).map(HexId) {
            let message =
                format!("{first} is in cluster {found}, not in {expected}; check the endpoints");
            return Err(Error::new(ErrorCode::WrongCluster, message));
        }
        let until = Instant::now() + SECOND_OPINION_WAIT;
        while let Ok(Some((address, answer))) = time::timeout_at(until, answers.next()).await {
            let Ok((map, cluster_time_us)) = answer else { continue };
            if map.cluster_id != found.0 {
                let message = format!(
                    "the endpoints are in different clusters: {first} is in {found} and {address} \
                     is in {}; list the nodes of only one",
                    HexId(map.cluster_id)
                );
                return Err(Error::new(ErrorCode::WrongCluster, message));
            }
            best.1 = best.1.max(cluster_time_us);
            if map.version > best.0.version {
                best.0 = map;
            }
        }
        Ok(best)
    }
}

/// A member's map and cluster time, or why the node gave none.
pub(crate) async fn describe(
    address: &str,
    timeout: Duration,
) -> Result<(ClusterMap, u64), String> {
    let ask = async {
        let endpoint = endpoint(address).map_err(|error| error.to_string())?;
        let channel = endpoint.connect_timeout(timeout).connect().await;
        let mut cluster = ClusterClient::new(channel.map_err(|error| root_cause(&error))?)
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        cluster
            .describe(v1::DescribeRequest {})
            .await
            .map_err(|status| format!("{}; is this a node's gRPC port?", status_cause(&status)))
    };
    let answer = time::timeout(timeout, ask).await;
    let answer = answer.map_err(|_| format!("no answer within {timeout:?}"))??.into_inner();
    let map = answer.map.ok_or("not a member of a cluster yet; see `ringkeep cluster init`")?;
    if map.cluster_id == 0 || !(1..=MAX_SHARDS).contains(&map.shard_count()) {
        return Err("its cluster map is not valid".to_owned());
    }
    Ok((map, answer.cluster_time_us))
}

/// Turns `HOST:PORT` into an endpoint with the settings that all Ringkeep connections use.
#[doc(hidden)]
pub fn endpoint(address: &str) -> Result<Endpoint, Error> {
    let invalid = || {
        let message =
            format!("{address:?} is not an address; write HOST:PORT, as in 127.0.0.1:7400");
        Error::new(ErrorCode::InvalidArgument, message)
    };
    let endpoint = Endpoint::from_shared(format!("http://{address}")).map_err(|_| invalid())?;
    let (Some(host), Some(port)) = (endpoint.uri().host(), endpoint.uri().port()) else {
        return Err(invalid());
    };
    // The comparison rules out what else a URI may hold, such as a user or a path.
    if host.is_empty() || port.as_u16() == 0 || address != format!("{host}:{}", port.as_str()) {
        return Err(invalid());
    }
    Ok(endpoint
        .tcp_nodelay(true)
        .tcp_keepalive(Some(TCP_KEEPALIVE))
        .connect_timeout(DEFAULT_CONNECT_TIMEOUT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port_and_nothing_else() {
        for good in ["127.0.0.1:7400", "[::1]:1", "node-1.example:65535"] {
            assert!(endpoint(good).is_ok(), "{good}");
        }
        let bad = ["", "a", ":1", "a:", "a:0", "a:65536", "http://a:1", "a:1/", "u@a:1", "a:1,b:2"];
        for bad in bad.into_iter().chain(["::1:7400", "a\n:1"]) {
            assert_eq!(endpoint(bad).unwrap_err().code(), ErrorCode::InvalidArgument, "{bad}");
        }
    }
}
