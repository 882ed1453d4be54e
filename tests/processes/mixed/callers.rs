//! The clients of one epoch, and the history that they record.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringkeep_client::Client;
use ringkeep_proto::v1::{self, ErrorCode, kv_client::KvClient};
use ringkeep_tests::history::{Event, History};
use ringkeep_tests::workload::Workload;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::transport::Channel;

use crate::harness::{Cluster, noise, until};

const KEYS: usize = 120;
const LIBRARY_CALLERS: usize = 12;
/// The first library caller gives up this soon. Each unknown outcome multiplies the checker's
/// work, so the others wait.
const HASTY_TIMEOUT: Duration = Duration::from_millis(600);
/// Keeps an epoch's history to about 100,000 events.
const PAUSE: Duration = Duration::from_millis(4);
const BALLAST_KEYS: u64 = 64;
const BALLAST_BYTES: usize = 48 << 10;
const BALLAST_PAUSE: Duration = Duration::from_millis(10);

pub struct Callers {
    tasks: JoinSet<()>,
    record: Arc<Record>,
    client: Client,
    final_reads: Vec<v1::Operation>,
}

struct Record {
    began: Instant,
    history: Mutex<History>,
    acknowledged_writes: AtomicU64,
    unknown: AtomicU64,
    stopping: AtomicBool,
}

enum Route {
    Library(Client),
    /// Unary calls to one node, which keep a caller on that node's side of a partition.
    Through(Channel),
}

impl Route {
    async fn call(&self, operation: v1::Operation) -> v1::Outcome {
        let channel = match self {
            Self::Library(client) => return client.wire().forward(operation).await,
            Self::Through(channel) => channel.clone(),
        };
        let is_read = operation.read_consistency().is_some();
        let calls = vec![v1::Call { operation: Some(operation), ..Default::default() }];
        match KvClient::new(channel).batch(v1::BatchRequest { calls }).await {
            Ok(response) => response.into_inner().outcomes.remove(0),
            Err(status) => {
                let code = if is_read { ErrorCode::Unavailable } else { ErrorCode::OutcomeUnknown };
                v1::Error::new(code, status.message()).into()
            }
        }
    }
}

impl Record {
    async fn call(&self, client: usize, route: &Route, operation: v1::Operation) -> v1::Outcome {
        let called = self.began.elapsed();
        let outcome = route.call(operation.clone()).await;
        let returned = self.began.elapsed();
        let is_write = operation.read_consistency().is_none();
        let code = outcome.error().map(v1::Error::code);
        self.acknowledged_writes.fetch_add((is_write && code.is_none()).into(), Relaxed);
        self.unknown.fetch_add(code.is_some_and(ErrorCode::is_ambiguous).into(), Relaxed);
        let event = Event { client, operation, outcome: outcome.clone(), called, returned };
        self.history.lock().unwrap().push(event);
        outcome
    }

    async fn keep_calling(self: Arc<Self>, client: usize, route: Route, mut workload: Workload) {
        let mut failed = false;
        while !self.stopping.load(Relaxed) {
            let operation = workload.next_operation();
            // A write to a node that is down would be one more unknown outcome each time.
            if failed && operation.read_consistency().is_none() {
                continue;
            }
            let outcome = self.call(client, &route, operation.clone()).await;
            workload.observe(&operation, &outcome);
            failed = outcome.error().is_some();
            sleep(PAUSE).await;
        }
    }

    /// Large writes outside the history, which bring on checkpoints, purges and snapshots.
    async fn keep_ballasting(self: Arc<Self>, client: Client) {
        for seed in (0..).take_while(|_| !self.stopping.load(Relaxed)) {
            let key = format!("ballast/{}", seed % BALLAST_KEYS);
            let _ = client.put(key, noise(seed, BALLAST_BYTES)).await;
            sleep(BALLAST_PAUSE).await;
        }
    }
}

impl Callers {
    pub async fn start(cluster: &Cluster, namespace: &str, seed: u64) -> Self {
        let record = Arc::new(Record {
            began: Instant::now(),
            history: Mutex::default(),
            acknowledged_writes: 0.into(),
            unknown: 0.into(),
            stopping: false.into(),
        });
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut workload = || Workload::new(rng.u64(..), KEYS).in_namespace(namespace);
        let clients = [cluster.client().await, cluster.client().await];
        let hasty = clients[0].with_timeout(HASTY_TIMEOUT);
        let library = [&hasty].into_iter().chain(clients.iter().cycle()).take(LIBRARY_CALLERS);
        let unary = cluster.nodes.iter().map(|node| Route::Through(node.channel()));

        let mut tasks = JoinSet::new();
        for (number, route) in library.cloned().map(Route::Library).chain(unary).enumerate() {
            tasks.spawn(record.clone().keep_calling(number, route, workload()));
        }
        tasks.spawn(record.clone().keep_ballasting(hasty));
        let [client, _] = clients;
        Self { tasks, record, client, final_reads: workload().final_reads() }
    }

    /// Waits for this many more writes to be acknowledged.
    pub async fn advance(&self, writes: u64) {
        let acknowledged = || self.record.acknowledged_writes.load(Relaxed);
        let goal = acknowledged() + writes;
        until("writes to be acknowledged", async || acknowledged() >= goal).await;
    }

    /// Reads every key once more. Returns the history, and its number of unknown outcomes.
    pub async fn stop(self) -> (History, u64) {
        self.record.stopping.store(true, Relaxed);
        let reader = self.tasks.join_all().await.len();
        let route = Route::Library(self.client);
        for read in self.final_reads {
            let outcome = self.record.call(reader, &route, read).await;
            assert_eq!(outcome.error(), None, "a key cannot be read after the faults");
        }
        let record = Arc::into_inner(self.record).unwrap();
        (record.history.into_inner().unwrap(), record.unknown.into_inner())
    }
}
