//! Finding a cluster from a list of addresses.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use ringkeep_proto::HexId;
use ringkeep_proto::limits::MAX_LEASE_TTL_MS;
use ringkeep_proto::v1::{self, ClusterMap};
use ringkeep_routing::dial::{DEFAULT_CONNECT_TIMEOUT, Dialer};
use ringkeep_routing::{Sources, WireClient, map_of};
use tokio::time::{self, Instant};

use crate::{Balance, Client, DEFAULT_TIMEOUT, Error, ErrorCode, Result, Tls};

/// How long the other endpoints get to contradict the first that serves.
const SECOND_OPINION_WAIT: Duration = Duration::from_millis(250);

/// Settings for a new [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    namespace: String,
    timeout: Duration,
    connect_timeout: Duration,
    cluster_id: Option<u64>,
    label: Option<String>,
    dialer: Dialer,
    via_proxy: bool,
    balance: Balance,
}

impl Default for ClientBuilder {
    fn default() -> Self {
        Self {
            namespace: String::new(),
            timeout: DEFAULT_TIMEOUT,
            connect_timeout: DEFAULT_CONNECT_TIMEOUT,
            cluster_id: None,
            label: None,
            dialer: Dialer::default(),
            via_proxy: false,
            balance: Balance::Random,
        }
    }
}

impl ClientBuilder {
    /// The namespace that calls use; `default` unless set.
    pub fn namespace(self, name: impl AsRef<str>) -> Self {
        Self { namespace: name.as_ref().into(), ..self }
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

    /// Connects with TLS, which a cluster that checks its users needs.
    pub fn tls(self, tls: Tls) -> Self {
        Self { dialer: self.dialer.with_tls(Some(tls.0)), ..self }
    }

    /// Acts as this user. It needs [`tls`](Self::tls).
    pub fn user(self, name: impl AsRef<str>, password: impl AsRef<str>) -> Self {
        Self { dialer: self.dialer.with_user(name.as_ref(), password.as_ref()), ..self }
    }

    /// Connects only to the endpoints, for a network on which the nodes' own addresses cannot be
    /// reached. Whichever node a proxy picks passes the calls on.
    pub fn via_proxy(self) -> Self {
        Self { via_proxy: true, ..self }
    }

    /// How a replica is chosen for a [`local`](crate::Get::local) read; at random unless set.
    /// The weights are the nodes', and the source is this client.
    pub fn balance(self, balance: Balance) -> Self {
        Self { balance, ..self }
    }

    /// Replaces the TLS, user and proxy settings with a dialer's. This is for Ringkeep's own
    /// programs: the types of `ringkeep-routing` may change in any release.
    pub fn dialer(self, dialer: Dialer) -> Self {
        Self { dialer, ..self }
    }

    /// Asks all `endpoints` (each `HOST:PORT`) at once for the cluster's map. One member is enough:
    /// endpoints that are dead, frozen or not yet members are skipped, and a name stands for
    /// all its addresses. From then on the client follows the members, of this cluster only.
    ///
    /// Fails with `Unavailable` if no endpoint serves, with `Unauthenticated` if the nodes refuse
    /// the credentials, and with `WrongCluster` if those that answer are in different clusters.
    /// The client runs on the Tokio runtime that calls this.
    pub async fn connect(
        mut self,
        endpoints: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Client> {
        let seeds: Vec<_> = endpoints.into_iter().map(|e| e.as_ref().trim().to_owned()).collect();
        if seeds.is_empty() {
            let message = "no endpoints were given; name at least one node as HOST:PORT";
            return Err(Error::new(ErrorCode::InvalidArgument, message));
        }
        seeds.iter().try_for_each(|address| self.dialer.endpoint(address).map(drop))?;
        self.dialer.check()?;
        if self.via_proxy {
            self.dialer = self.dialer.through(&seeds);
        }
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

        let addresses = self.dialer.expand(&seeds, self.connect_timeout).await;
        let (map, cluster_time_us) = self.discover(&addresses).await?;
        let sources = Sources { dialer: self.dialer, seeds };
        let client =
            Client::new(WireClient::spawn(map, cluster_time_us, sources, label, self.balance));
        Ok(client.with_namespace(&self.namespace).with_timeout(self.timeout))
    }

    async fn discover(&self, seeds: &[String]) -> Result<(ClusterMap, u64)> {
        let mut answers = FuturesUnordered::new();
        for address in seeds {
            answers.push(async move {
                (
                    address,
                    self.dialer
                        .describe((address, None), self.connect_timeout)
                        .await
                        .and_then(map_of),
                )
            });
        }
        let (mut failures, mut denial) = (Vec::new(), None);
        let (first, mut best) = loop {
            match answers.next().await {
                Some((address, Ok(answer))) => break (address, answer),
                Some((_, Err(error))) if error.code().is_denial() => denial = Some(error),
                Some((address, Err(reason))) => failures.push(format!("{address} ({reason})")),
                None => {
                    denial.map_or(Ok(()), Err)?;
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
