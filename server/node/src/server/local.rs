//! A whole cluster inside one process, for tests and examples.

use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use ringkeep_cluster::DEFAULT_SHARDS;
use tokio::sync::oneshot;

use super::{Options, Server};
use crate::Error;

const MEMORY_BYTES: u64 = 128 << 20;
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Real nodes on free loopback ports, with a thread and a temporary directory of their own.
/// Dropping it stops them and deletes their data.
pub struct LocalCluster {
    endpoints: Vec<String>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

fn internal(error: impl ToString) -> Error {
    Error::Internal(error.to_string())
}

impl LocalCluster {
    /// Returns once every shard has a leader. Shards have three replicas, given as many nodes.
    pub async fn start(nodes: usize) -> Result<Self, Error> {
        let dir = tempfile::tempdir().map_err(internal)?;
        let ((ready, started), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let run = async move {
            let booted = tokio::time::timeout(START_TIMEOUT, boot(dir.path(), nodes)).await;
            match booted.unwrap_or_else(|_| Err(internal("the cluster elected no leaders"))) {
                Err(error) => drop(ready.send(Err(error))),
                Ok(servers) => {
                    let _ = ready.send(Ok(servers.iter().map(|s| s.member().address).collect()));
                    let _ = stopped.await;
                    join_all(servers.into_iter().map(|server| server.run(async {}))).await;
                }
            }
        };
        let thread = std::thread::spawn(move || {
            // If this fails, dropping `run` tells the caller.
            if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build()
            {
                runtime.block_on(run);
            }
        });
        Ok(Self { endpoints: started.await.map_err(internal)??, running: Some((stop, thread)) })
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.endpoints.clone()
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn boot(dir: &Path, nodes: usize) -> Result<Vec<Server>, Error> {
    let servers = try_join_all((0..nodes).map(|i| {
        Server::start(Options {
            memory_bytes: MEMORY_BYTES,
            ..Options::new(dir.join(i.to_string()), "127.0.0.1:0".into())
        })
    }))
    .await?;
    let (members, replicas) =
        (servers.iter().map(Server::member).collect(), if nodes < 3 { 1 } else { 3 });
    let map = ringkeep_cluster::bootstrap(fastrand::u64(1..), members, DEFAULT_SHARDS, replicas)
        .map_err(|error| Error::Settings(error.to_string()))?;
    for server in &servers {
        let map = map.clone();
        server.node.visit(|core, now| core.bootstrap(map, now)).await.map_err(internal)?;
    }
    loop {
        let count = |server: &Server| {
            let node = server.node.clone();
            async move { node.visit(|core, _| Ok(core.replicas().filter(|r| r.serving).count())).await }
        };
        let serving = try_join_all(servers.iter().map(count)).await.map_err(internal)?;
        if serving.into_iter().sum::<usize>() >= map.groups().count() {
            return Ok(servers);
        }
        tokio::time::sleep(crate::core::TICK).await;
    }
}
