//! Valkey. As a cache it gets plain cache-aside: get, load, and set with a TTL; delete after a write.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, InfoDict, cmd};
use tonic::async_trait;

use super::{CacheAside, Store, System, Use};
use crate::Options;
use crate::cluster::Member;

const TTL_SECONDS: u64 = 300;
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(PartialEq)]
pub enum Valkey {
    /// A primary and two asynchronous replicas, with default settings and so no log.
    Replicated,
    /// The same with `appendfsync always`. A write is acknowledged once the primary has synced it.
    Synced,
    /// The same protocol on RocksDB, with synced writes on the primary.
    Kvrocks,
}

pub struct Connection(MultiplexedConnection);

impl Connection {
    pub async fn open(address: SocketAddr) -> Result<Self> {
        let config =
            AsyncConnectionConfig::new().set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = redis::Client::open(format!("redis://{address}"))?;
        Ok(Self(client.get_multiplexed_async_connection_with_config(&config).await?))
    }

    pub async fn run<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        Ok(command.query_async(&mut self.0.clone()).await?)
    }

    async fn info(&self, section: &str, field: &str) -> Result<u64> {
        self.run::<InfoDict>(cmd("INFO").arg(section))
            .await?
            .get(field)
            .with_context(|| format!("INFO has no {field}"))
    }
}

#[async_trait]
impl System for Valkey {
    fn name(&self) -> &'static str {
        match self {
            Self::Replicated => "valkey",
            Self::Synced => "valkey-fsync",
            Self::Kvrocks => "kvrocks",
        }
    }

    fn uses(&self) -> &'static [Use] {
        match self {
            Self::Replicated => &[Use::Keys, Use::Caching],
            Self::Synced => &[Use::Keys, Use::Volume, Use::RedisProtocol],
            Self::Kvrocks => &[Use::RedisProtocol],
        }
    }

    fn arguments(&self, member: &Member, all: &[Member], _: &Options) -> Result<Vec<OsString>> {
        std::fs::create_dir_all(&member.data_dir)?;
        let (port, primary) = (member.client_address.port(), all[0].client_address.port());
        let valkey = "valkey-server --repl-diskless-sync-delay 0";
        let mut flags = match self {
            Self::Replicated => valkey.into(),
            Self::Synced => format!("{valkey} --appendonly yes --appendfsync always"),
            Self::Kvrocks => "kvrocks --rocksdb.write_options.sync yes".to_owned(),
        };
        flags += &format!(" --bind 127.0.0.1 --port {port}");
        let follow = ["--slaveof".into(), format!("127.0.0.1 {primary}")];
        Ok(flags
            .split(' ')
            .chain(["--dir"])
            .map(OsString::from)
            .chain([member.data_dir.clone().into()])
            .chain(follow.into_iter().filter(|_| port != primary).map(OsString::from))
            .collect())
    }

    async fn form(&self, members: &[Member], _: &Options) -> Result<()> {
        let replicas = async || {
            Connection::open(members[0].client_address)
                .await?
                .info("replication", "connected_slaves")
                .await
        };
        let formed = async {
            while replicas().await.ok() != Some(members.len() as u64 - 1) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::time::timeout(START_TIMEOUT, formed).await.context("the replicas do not connect")
    }

    async fn connect(&self, members: &[Member]) -> Result<Arc<dyn Store>> {
        Ok(Arc::new(Connection::open(members[0].client_address).await?))
    }

    async fn cache(&self, addresses: &[SocketAddr]) -> Result<Arc<dyn CacheAside>> {
        Ok(Arc::new(Connection::open(addresses[0]).await?))
    }
}

/// The connection pipelines its callers' commands by itself.
#[async_trait]
impl Store for Connection {
    async fn put(&self, key: Bytes, value: Bytes) -> Result<()> {
        self.run(cmd("SET").arg(&key[..]).arg(&value[..])).await
    }

    /// The primary's value, which a failover can take back.
    async fn get(&self, key: Bytes) -> Result<Option<Bytes>> {
        Ok(self.run::<Option<Vec<u8>>>(cmd("GET").arg(&key[..])).await?.map(Bytes::from))
    }
}

#[async_trait]
impl CacheAside for Connection {
    async fn get_or_load(
        &self,
        key: Bytes,
        load: BoxFuture<'_, Option<String>>,
    ) -> Result<Option<String>> {
        if let Some(cached) = self.run(cmd("GET").arg(&key[..])).await? {
            return Ok(Some(cached));
        }
        let Some(row) = load.await else { return Ok(None) };
        self.run::<()>(cmd("SET").arg(&key[..]).arg(&row).arg("EX").arg(TTL_SECONDS)).await?;
        Ok(Some(row))
    }

    async fn update(&self, key: Bytes, write: BoxFuture<'_, ()>) -> Result<()> {
        write.await;
        self.run(cmd("DEL").arg(&key[..])).await
    }

    async fn get(&self, key: Bytes) -> Result<Option<Bytes>> {
        Store::get(self, key).await
    }

    async fn put(&self, key: Bytes, value: Bytes) -> Result<()> {
        Store::put(self, key, value).await
    }

    async fn guarded(self: Arc<Self>, _: Vec<Bytes>) -> Result<Arc<dyn CacheAside>> {
        Ok(self)
    }

    async fn limit(&self, bytes: u64) -> Result<()> {
        self.run::<()>(&cmd("FLUSHALL")).await?;
        // The backlog of 10 MiB would count toward the limit.
        let settings =
            ["repl-backlog-size", "16kb", "maxmemory-policy", "allkeys-lru", "maxmemory"];
        self.run(cmd("CONFIG").arg("SET").arg(&settings).arg(bytes)).await
    }

    async fn usage(&self) -> Result<(u64, u64)> {
        let spared = self.info("memory", "mem_not_counted_for_evict").await?;
        Ok((
            self.run(&cmd("DBSIZE")).await?,
            self.info("memory", "used_memory").await?.saturating_sub(spared),
        ))
    }
}
