//! An application's own instances: each keeps an ephemeral key, and callers follow those by a watch.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::BoxFuture;
use ringkeep_routing::WireClient;
use ringkeep_routing::balance::Balancer;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{self, Instant};

use crate::{
    Balance, Change, ChangeKind, Client, DEFAULT_LOCK_TTL, Error, ErrorCode, Lease, Result, Watch,
};

const MAX_WEIGHT: u32 = 100;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// How long a failing instance is skipped. It doubles with each failure in a row.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(16);

fn prefix_of(service: &str) -> Result<String> {
    if service.is_empty() || service.contains('/') {
        let message = format!("{service:?} is not a service's name; give one without a slash");
        return Err(Error::new(ErrorCode::InvalidArgument, message));
    }
    Ok(format!("services/{service}/"))
}

impl Client {
    /// Lists an instance of `service` for as long as the [`Registration`] lives. It is the key
    /// `services/SERVICE/ADDRESS`, with the weight in decimal as its value.
    pub fn register(&self, service: impl AsRef<str>, address: impl AsRef<str>) -> Register {
        let (service, address) = (service.as_ref().to_owned(), address.as_ref().to_owned());
        Register { client: self.clone(), service, address, weight: 1, ttl: DEFAULT_LOCK_TTL }
    }

    /// Follows the registered instances of `service`, to choose among them. While the cluster
    /// cannot be reached, the last known ones stay in use.
    pub async fn instances(&self, service: impl AsRef<str>, policy: Balance) -> Result<Instances> {
        let prefix = prefix_of(service.as_ref())?;
        let (known, balancer) = (BTreeMap::new(), Balancer::new(policy, []));
        let rng = fastrand::Rng::new();
        let pool = Arc::new(Mutex::new(Pool { prefix, policy, known, balancer, rng }));
        let (watch, mut follower) = (list(self, &pool).await?, JoinSet::new());
        follower.spawn(follow(self.clone(), pool.clone(), watch));
        Ok(Instances { pool, _follower: Arc::new(follower) })
    }
}

/// Settings for a [`Registration`]. See [`Client::register`].
#[derive(Clone, Debug)]
#[must_use = "nothing is registered until this is awaited"]
pub struct Register {
    client: Client,
    service: String,
    address: String,
    weight: u32,
    ttl: Duration,
}

impl Register {
    /// The instance's share of requests, from 1 to 100; 1 unless set.
    pub fn weight(self, weight: u32) -> Self {
        Self { weight, ..self }
    }

    /// How long it stays listed after its process dies; 10 s unless set.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    async fn put(&self) -> Result<Lease> {
        if !(1..=MAX_WEIGHT).contains(&self.weight) {
            let message = format!(
                "an instance cannot have weight {}; choose from 1 to {MAX_WEIGHT}",
                self.weight
            );
            return Err(Error::new(ErrorCode::InvalidArgument, message));
        }
        let (key, lease) =
            (prefix_of(&self.service)? + &self.address, self.client.lease(self.ttl).await?);
        lease.put(key, self.weight.to_string()).await?;
        Ok(lease)
    }

    async fn put_again(&self) -> Lease {
        loop {
            match self.put().await {
                Ok(lease) => return lease,
                Err(error) => {
                    tracing::warn!(service = self.service, "cannot register again: {error}")
                }
            }
            time::sleep(RETRY_PAUSE).await;
        }
    }
}

impl IntoFuture for Register {
    type Output = Result<Registration>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (mut lease, (stop, mut stopped)) = (self.put().await?, oneshot::channel());
            let task = tokio::spawn(async move {
                loop {
                    let lost = lease.lost();
                    tokio::select! {
                        _ = &mut stopped => return lease.revoke().await,
                        new = async { lost.await; self.put_again().await } => lease = new,
                    }
                }
            });
            Ok(Registration { stop, task })
        })
    }
}

/// Keeps an instance listed, and lists it again if an outage costs it its lease.
#[derive(Debug)]
#[must_use = "dropping a registration ends it"]
pub struct Registration {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<()>>,
}

impl Registration {
    /// Returns once the instance is no longer listed.
    pub async fn end(self) -> Result<()> {
        drop(self.stop);
        self.task.await.unwrap_or_else(|_| Err(WireClient::stopped(false).into()))
    }
}

/// A service's instances. Clones share their counts. See [`Client::instances`].
#[derive(Clone)]
pub struct Instances {
    pool: Arc<Mutex<Pool>>,
    _follower: Arc<JoinSet<()>>,
}

struct Pool {
    prefix: String,
    policy: Balance,
    known: BTreeMap<String, (u32, Arc<Mutex<Health>>)>,
    balancer: Balancer<String>,
    rng: fastrand::Rng,
}

#[derive(Debug, Default)]
struct Health {
    open: usize,
    /// Until when it is skipped, and how long that rest is.
    rest: Option<(Instant, Duration)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Instances {
    /// An instance for one request, or `None` if none is registered. If all are failing, one is
    /// tried anyway.
    pub fn pick(&self) -> Option<Pick> {
        self.pick_for([])
    }

    /// The same, for [`Balance::SourceHash`]: `source` is a session's id or a caller's address.
    pub fn pick_for(&self, source: impl AsRef<[u8]>) -> Option<Pick> {
        let (Pool { known, balancer, rng, .. }, now) = (&mut *lock(&self.pool), Instant::now());
        let address = [true, false].into_iter().find_map(|skips_failing| {
            let load = |address: &String| {
                let health = lock(&known[address].1);
                (!skips_failing || health.rest.is_none_or(|(until, _)| now >= until))
                    .then_some(health.open)
            };
            balancer.pick(source.as_ref(), rng, load).cloned()
        })?;
        let health = known[&address].1.clone();
        lock(&health).open += 1;
        Some(Pick { address, health })
    }

    /// The registered addresses, in order.
    pub fn addresses(&self) -> Vec<String> {
        lock(&self.pool).known.keys().cloned().collect()
    }
}

impl fmt::Debug for Instances {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Instances").field(&self.addresses()).finish()
    }
}

/// One request's instance. It counts as a connection until it is dropped.
#[derive(Debug)]
pub struct Pick {
    address: String,
    health: Arc<Mutex<Health>>,
}

impl Pick {
    /// As it was registered.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Has the instance skipped for a second, and for up to 16 if it keeps failing.
    pub fn failed(self) {
        let (mut health, now) = (lock(&self.health), Instant::now());
        let span = match health.rest {
            // Requests that were under way together are one failure.
            Some((until, _)) if now < until => return,
            Some((until, span)) if now < until + LONGEST_REST => (2 * span).min(LONGEST_REST),
            _ => FIRST_REST,
        };
        health.rest = Some((now + span, span));
    }
}

impl Drop for Pick {
    fn drop(&mut self) {
        lock(&self.health).open -= 1;
    }
}

impl Pool {
    fn apply(&mut self, change: &Change) {
        if change.kind != ChangeKind::Put {
            return self
                .known
                .retain(|address, _| !change.affects(format!("{}{address}", self.prefix)));
        }
        // A key that was written by hand counts too, if it is text.
        if let Ok(address) = str::from_utf8(&change.key[self.prefix.len()..]) {
            let weight = change
                .value
                .as_ref()
                .and_then(|text| str::from_utf8(text).ok()?.trim().parse().ok());
            let (known_weight, health) = self.known.entry(address.into()).or_default();
            (*known_weight, lock(health).rest) = (weight.unwrap_or(1).clamp(1, MAX_WEIGHT), None);
        }
    }

    fn rebalance(&mut self) {
        let targets = self.known.iter().map(|(address, &(weight, _))| (address.clone(), weight));
        self.balancer = Balancer::new(self.policy, targets);
    }
}

async fn list(client: &Client, pool: &Mutex<Pool>) -> Result<Watch> {
    let prefix = lock(pool).prefix.clone();
    let (present, watch) = client.watch_prefix(prefix.clone()).list_first().await?;
    let mut pool = lock(pool);
    let addresses: HashSet<_> = present.iter().map(|put| &put.key[prefix.len()..]).collect();
    pool.known.retain(|address, _| addresses.contains(address.as_bytes()));
    present.iter().for_each(|put| pool.apply(put));
    pool.rebalance();
    Ok(watch)
}

async fn follow(client: Client, pool: Arc<Mutex<Pool>>, mut watch: Watch) {
    loop {
        match watch.next().await {
            Ok(change) => {
                let mut pool = lock(&pool);
                pool.apply(&change);
                pool.rebalance();
            }
            // A watch that has failed goes on failing, so this repeats until a list succeeds.
            Err(_) => {
                time::sleep(RETRY_PAUSE).await;
                watch = list(&client, &pool).await.unwrap_or(watch);
            }
        }
    }
}
