//! ZooKeeper, straight to its leader.

use std::ffi::OsString;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, mem};

use anyhow::{Result, bail};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::async_trait;
use zookeeper_client::{Acls, Client, CreateMode, CreateOptions, Error, LockPrefix};

use super::{Contender, Store, System, Use};
use crate::Options;
use crate::cluster::Member;

/// The timings of ZooKeeper's sample configuration, no HTTP port, and no cap on connections.
const SETTINGS: &str =
    "tickTime=2000\ninitLimit=10\nsyncLimit=5\nadmin.enableServer=false\nmaxClientCnxns=0\n";
/// A heap that the load never fills, and no file left behind by `kill -9`.
const JAVA: &[&str] = &[
    "java",
    "-Xms2g",
    "-Xmx2g",
    "-XX:-UsePerfData",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
];
const MAIN_CLASS: &str = "org.apache.zookeeper.server.quorum.QuorumPeerMain";
/// The longest that those timings allow, so that a stall shows as latency.
const SESSION_TIMEOUT: Duration = Duration::from_secs(40);
/// A member that is starting accepts connections before it answers.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
const PERSISTENT: CreateOptions = CreateMode::Persistent.with_acls(Acls::anyone_all());

/// Callers that share a session share its batching, but their reads wait for each other's writes.
/// So locks are measured both ways, and ratios refer to the faster.
pub struct ZooKeeper {
    pub session_per_caller: bool,
}

#[async_trait]
impl System for ZooKeeper {
    fn name(&self) -> &'static str {
        if self.session_per_caller { "zookeeper-sessions" } else { "zookeeper" }
    }

    fn uses(&self) -> &'static [Use] {
        if self.session_per_caller { &[Use::Locks] } else { &[Use::Keys, Use::Locks] }
    }

    fn warm_up(&self, options: &Options) -> Duration {
        Duration::from_secs(options.jvm_warm_up_seconds)
    }

    fn arguments(
        &self,
        member: &Member,
        all: &[Member],
        options: &Options,
    ) -> Result<Vec<OsString>> {
        let Member { data_dir, client_address, .. } = member;
        fs::create_dir_all(data_dir)?;
        let mut settings = SETTINGS.to_owned();
        writeln!(settings, "dataDir={}", data_dir.display())?;
        writeln!(settings, "clientPortAddress={}", client_address.ip())?;
        writeln!(settings, "clientPort={}", client_address.port())?;
        for (id, peer) in (1..).zip(all) {
            let (address, election_port) = (peer.peer_address, peer.election_address.port());
            writeln!(settings, "server.{id}={address}:{election_port}")?;
            if peer.name == member.name {
                fs::write(data_dir.join("myid"), format!("{id}\n"))?;
            }
        }
        let file = data_dir.join("zoo.cfg");
        fs::write(&file, settings)?;

        let mut arguments: Vec<_> = JAVA.iter().map(OsString::from).collect();
        let class_path = options.zookeeper_class_path.clone();
        arguments.extend(["-cp".into(), class_path, MAIN_CLASS.into(), file.into()]);
        Ok(arguments)
    }

    async fn connect(&self, members: &[Member]) -> Result<Arc<dyn Store>> {
        for member in members {
            if tokio::time::timeout(STATUS_TIMEOUT, leads(member)).await?? {
                let (address, per_caller) = (member.client_address, self.session_per_caller);
                return Ok(Arc::new(Session { client: open(address).await?, address, per_caller }));
            }
        }
        bail!("ZooKeeper has no leader")
    }
}

async fn leads(member: &Member) -> Result<bool> {
    let (mut stream, mut status) =
        (TcpStream::connect(member.client_address).await?, String::new());
    stream.write_all(b"srvr").await?;
    stream.read_to_string(&mut status).await?;
    Ok(status.contains("Mode: leader"))
}

fn path_of(key: &[u8]) -> Result<String> {
    Ok(format!("/{}", str::from_utf8(key)?))
}

struct Session {
    client: Client,
    address: SocketAddr,
    per_caller: bool,
}

async fn open(address: SocketAddr) -> Result<Client> {
    let connector = Client::connector().with_session_timeout(SESSION_TIMEOUT);
    Ok(connector.connect(&address.to_string()).await?)
}

#[async_trait]
impl Store for Session {
    /// One call if the key exists, as it does in every measurement.
    async fn put(&self, key: Bytes, value: Bytes) -> Result<()> {
        let path = path_of(&key)?;
        match self.client.set_data(&path, &value, None).await {
            Err(Error::NoNode) => {
                Ok(self.client.create(&path, &value, &PERSISTENT).await.map(drop)?)
            }
            result => Ok(result.map(drop)?),
        }
    }

    /// A sync and a read, the nearest that ZooKeeper has: its sync does not ask a quorum. A session
    /// keeps its calls in order, so the read is sent without waiting for the sync.
    async fn get(&self, key: Bytes) -> Result<Option<Bytes>> {
        let path = path_of(&key)?;
        let (synced, read) = (self.client.sync(&path), self.client.get_data(&path));
        synced.await?;
        match read.await {
            Err(Error::NoNode) => Ok(None),
            result => Ok(Some(result?.0.into())),
        }
    }

    async fn contender(&self, name: &str) -> Result<Box<dyn Contender>> {
        let dir = path_of(name.as_bytes())?;
        self.client.mkdir(&dir, &PERSISTENT).await?;
        let client = if self.per_caller { open(self.address).await? } else { self.client.clone() };
        Ok(Box::new(Lock { client, dir }))
    }
}

/// Curator's recipe: an ephemeral sequential node, and a watch on the one before it. Each attempt
/// has a node of its own, so callers that share a session still exclude each other.
struct Lock {
    client: Client,
    dir: String,
}

#[async_trait]
impl Contender for Lock {
    async fn with_lock(&self, work: BoxFuture<'_, Result<()>>) -> Result<()> {
        let prefix = LockPrefix::new_curator(&self.dir, "lock-")?;
        let held = self.client.lock(prefix, b"", Acls::anyone_all()).await?;
        work.await?;
        self.client.delete(held.lock_path(), None).await?;
        // Dropping it would cost ZooKeeper a second delete. Only the path's bytes leak.
        mem::forget(held);
        Ok(())
    }
}
