//! Callers that each increment a counter of their own, one call after another. Any error, and any
//! increment that is lost or doubled, fails the test.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringkeep_client::Client;
use ringkeep_proto::v1::{IncrementRequest, kv_client::KvClient};
use tokio::task::JoinSet;
use tonic::transport::Channel;

const PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub enum Route {
    Library(Client),
    /// Unary calls, which the node at the other end forwards.
    Unary(Channel),
}

impl Route {
    async fn increment(&self, key: String) -> i64 {
        match self {
            Self::Library(client) => client.increment(key, 1).await.unwrap().value,
            Self::Unary(channel) => {
                let request = IncrementRequest { key: key.into(), delta: 1, ..Default::default() };
                KvClient::new(channel.clone()).increment(request).await.unwrap().get_ref().value
            }
        }
    }
}

pub struct Counters {
    tasks: JoinSet<(i64, Duration)>,
    stopping: Arc<AtomicBool>,
}

pub struct Tally {
    pub increments: i64,
    /// The longest that any caller went from one acknowledgement to its next.
    pub longest_pause: Duration,
}

impl Counters {
    /// Returns once each of the `keys`, which must be new, has had its first increment.
    pub async fn start(route: Route, keys: Vec<String>) -> Self {
        let (mut tasks, stopping) = (JoinSet::new(), Arc::new(AtomicBool::new(false)));
        for key in keys {
            assert_eq!(route.increment(key.clone()).await, 1);
            let (route, stopping) = (route.clone(), stopping.clone());
            tasks.spawn(async move {
                let (mut count, mut longest_pause, mut last) = (1, Duration::ZERO, Instant::now());
                while !stopping.load(Relaxed) {
                    tokio::time::sleep(PAUSE).await;
                    count += 1;
                    assert_eq!(route.increment(key.clone()).await, count, "{key} is miscounted");
                    (longest_pause, last) = (longest_pause.max(last.elapsed()), Instant::now());
                }
                (count, longest_pause)
            });
        }
        Self { tasks, stopping }
    }

    /// Waits for the calls in flight, so a pause that has not ended yet counts in full.
    pub async fn stop(self) -> Tally {
        self.stopping.store(true, Relaxed);
        let (counts, pauses): (Vec<_>, Vec<_>) = self.tasks.join_all().await.into_iter().unzip();
        Tally { increments: counts.iter().sum(), longest_pause: pauses.into_iter().max().unwrap() }
    }
}
