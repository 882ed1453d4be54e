//! Ringkeep on one of its engines, through the Rust client.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use ringkeep_client::{Cache, Client, Policy};
use ringkeep_proto::CACHE_NAMESPACE;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{ReplicaStatus, StatusRequest, admin_client::AdminClient};
use tonic::async_trait;

use super::{CacheAside, ChangeBoth, Contender, Store, System, Use};
use crate::Options;
use crate::cluster::{self, Member};

const MEMORY: &str = "256MiB";
/// Long, so that a stall shows as latency and does not void the run.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Ringkeep {
    pub engine: &'static str,
}

fn binary(options: &Options) -> Result<OsString> {
    let path = match &options.ringkeep {
        Some(path) => path.clone(),
        // This program is in `release/deps`.
        None => std::env::current_exe()?.with_file_name("../ringkeep"),
    };
    ensure!(path.is_file(), "there is no {path:?}; run benches/compare, which builds it");
    Ok(path.into())
}

fn addresses(members: &[Member]) -> Vec<String> {
    members.iter().map(|member| member.client_address.to_string()).collect()
}

pub async fn connect(members: &[Member]) -> Result<Client> {
    Ok(Client::builder().timeout(TIMEOUT).connect(addresses(members)).await?)
}

async fn replicas(member: &Member) -> Result<Vec<ReplicaStatus>> {
    let mut admin = AdminClient::connect(format!("http://{}", member.client_address)).await?;
    Ok(admin.status(StatusRequest::default()).await?.into_inner().replicas)
}

/// Whether `member` leads the shard of `key`.
pub async fn leads(member: &Member, key: &str, options: &Options) -> Result<bool> {
    let shard = shard_of(key.as_bytes(), options.shards);
    Ok(replicas(member).await?.iter().any(|replica| replica.group == shard && replica.serving))
}

/// Takes the highest `figure` among each group's replicas, and adds those up.
pub async fn sum_over_groups(members: &[Member], figure: fn(&ReplicaStatus) -> u64) -> Result<u64> {
    let mut highest = BTreeMap::new();
    for member in members {
        for replica in replicas(member).await? {
            let known = highest.entry(replica.group).or_default();
            *known = figure(&replica).max(*known);
        }
    }
    Ok(highest.values().sum())
}

#[async_trait]
impl System for Ringkeep {
    fn name(&self) -> &'static str {
        self.engine
    }

    fn is_ringkeep(&self) -> bool {
        true
    }

    fn uses(&self) -> &'static [Use] {
        &[
            Use::Keys,
            Use::Volume,
            Use::Failover,
            Use::Locks,
            Use::Transactions,
            Use::Caching,
            Use::RedisProtocol,
        ]
    }

    fn redis_address(&self, member: &Member) -> SocketAddr {
        member.peer_address
    }

    fn arguments(&self, member: &Member, _: &[Member], options: &Options) -> Result<Vec<OsString>> {
        let listen = member.client_address.to_string();
        let flags = ["serve", "--listen", &listen, "--engine", self.engine, "--memory", MEMORY];
        let mut arguments = vec![binary(options)?];
        arguments.extend(flags.map(OsString::from));
        arguments.extend(["--data-dir".into(), member.data_dir.clone().into()]);
        arguments.extend(["--resp-listen".into(), self.redis_address(member).to_string().into()]);
        arguments.extend(options.strict_reads.then(|| "--strict-reads".into()));
        arguments.extend(options.cores.map(|cores| format!("--cores={cores}").into()));
        Ok(arguments)
    }

    async fn form(&self, members: &[Member], options: &Options) -> Result<()> {
        let mut init = cluster::command(&[binary(options)?]);
        init.args(["cluster", "init", "--shards", &options.shards.to_string()])
            .args(addresses(members));
        let output = tokio::process::Command::from(init).kill_on_drop(true).output();
        let output =
            tokio::time::timeout(TIMEOUT, output).await.context("cluster init hangs")??;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "cluster init ended with {}: {stderr}", output.status);
        Ok(())
    }

    async fn connect(&self, members: &[Member]) -> Result<Arc<dyn Store>> {
        Ok(Arc::new(connect(members).await?))
    }

    async fn cache(&self, addresses: &[SocketAddr]) -> Result<Arc<dyn CacheAside>> {
        let builder = Client::builder().timeout(TIMEOUT).namespace(CACHE_NAMESPACE);
        let client = builder.connect(addresses.iter().map(SocketAddr::to_string)).await?;
        Ok(Arc::new(Cached { cache: client.cache(), client }))
    }
}

/// With the default settings.
struct Cached {
    client: Client,
    cache: Cache,
}

#[async_trait]
impl CacheAside for Cached {
    async fn get_or_load(
        &self,
        key: Bytes,
        load: BoxFuture<'_, Option<String>>,
    ) -> Result<Option<String>> {
        Ok(self.cache.get_or_load(key, || load.map(Ok::<_, Infallible>)).await?)
    }

    async fn update(&self, key: Bytes, write: BoxFuture<'_, ()>) -> Result<()> {
        Ok(self.cache.update([key], || write.map(Ok::<_, Infallible>)).await?)
    }

    async fn get(&self, key: Bytes) -> Result<Option<Bytes>> {
        Ok(self.client.get(key).await?.map(|record| record.value))
    }

    async fn put(&self, key: Bytes, value: Bytes) -> Result<()> {
        Ok(self.client.put(key, value).await.map(drop)?)
    }

    async fn guarded(self: Arc<Self>, keys: Vec<Bytes>) -> Result<Arc<dyn CacheAside>> {
        let filter = self.client.bloom_filter("rows");
        let build = filter.rebuild(keys.len() as u64, 0.01).await?;
        build.add_many(keys).await?;
        build.finish().await?;
        Ok(Arc::new(Self {
            client: self.client.clone(),
            cache: self.cache.with_bloom_filter(filter),
        }))
    }

    async fn near(&self) -> Result<Option<Arc<dyn CacheAside>>> {
        let cache = Cache::builder(&self.client).near_cache(64 << 20).build().await?;
        Ok(Some(Arc::new(Self { client: self.client.clone(), cache })))
    }

    async fn limit(&self, bytes: u64) -> Result<()> {
        self.cache.invalidate_all().await?;
        while self.usage().await?.0 > 0 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(self.client.set_namespace(CACHE_NAMESPACE, Policy::Cache, Some(bytes)).await?)
    }

    async fn usage(&self) -> Result<(u64, u64)> {
        let own = self
            .client
            .list_namespaces()
            .await?
            .into_iter()
            .find(|found| found.name == CACHE_NAMESPACE);
        own.map(|own| (own.keys, own.bytes)).context("the namespace is not listed")
    }
}

#[async_trait]
impl Store for Client {
    async fn put(&self, key: Bytes, value: Bytes) -> Result<()> {
        Client::put(self, key, value).await?;
        Ok(())
    }

    async fn get(&self, key: Bytes) -> Result<Option<Bytes>> {
        Ok(Client::get(self, key).await?.map(|record| record.value))
    }

    async fn change_both(&self, keys: [Bytes; 2], change: ChangeBoth) -> Result<()> {
        let keys = &keys;
        self.transact(|txn| async move {
            let found = txn.get_many(keys.clone()).await?.into_iter().flatten();
            let values: Vec<_> = found.map(|record| record.value).collect();
            let values = values.try_into().ok().context("a key is absent")?;
            for (key, value) in keys.iter().zip(change(values)?) {
                txn.put(key.clone(), value);
            }
            Ok(())
        })
        .await
    }

    async fn contender(&self, name: &str) -> Result<Box<dyn Contender>> {
        Ok(Box::new(Lock { client: self.clone(), name: name.to_owned().into() }))
    }
}

/// Callers that share a client exclude each other, as long as they name no owner.
struct Lock {
    client: Client,
    name: Bytes,
}

#[async_trait]
impl Contender for Lock {
    async fn with_lock(&self, work: BoxFuture<'_, Result<()>>) -> Result<()> {
        let guard = self.client.lock(self.name.clone()).await?;
        work.await?;
        Ok(guard.release().await?)
    }
}
