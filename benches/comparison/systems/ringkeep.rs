//! Ringkeep on one of its engines, through the Rust client.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_client::Client;
use tonic::async_trait;

use super::{Contender, Store, System};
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

#[async_trait]
impl System for Ringkeep {
    fn name(&self) -> &'static str {
        self.engine
    }

    fn is_ringkeep(&self) -> bool {
        true
    }

    fn arguments(&self, member: &Member, _: &[Member], options: &Options) -> Result<Vec<OsString>> {
        let listen = member.client_address.to_string();
        let flags = ["serve", "--listen", &listen, "--engine", self.engine, "--memory", MEMORY];
        let mut arguments = vec![binary(options)?];
        arguments.extend(flags.map(OsString::from));
        arguments.extend(["--data-dir".into(), member.data_dir.clone().into()]);
        Ok(arguments)
    }

    async fn form(&self, members: &[Member], options: &Options) -> Result<()> {
        let mut init = cluster::command(&[binary(options)?]);
        init.args(["cluster", "init"]).args(addresses(members));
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
