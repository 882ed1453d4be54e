//! What an operator does to a running cluster.

pub mod at_scale;
mod backup;
mod browser;
mod dashboard;
mod observing;
mod reaching;
mod resizing;
mod rights;
mod security;

use ringkeep_client::{Client, ClientBuilder};
use ringkeep_routing::dial::Dialer;
use ringkeep_routing::tls::Tls;

use crate::harness::{Cluster, PATIENCE, until};

/// A user of a secure cluster.
pub struct User {
    name: String,
    pub password: String,
    pub dialer: Dialer,
}

impl User {
    /// Makes it, or gives it a new password, and waits until every node knows.
    pub async fn set(cluster: &Cluster, name: &str, rights: &str) -> Self {
        let set = ["user", "set", name, "--new-password", "--json", "--right", rights];
        let made = cluster.command(&set).succeeded().json();
        let password = made["password"].as_str().unwrap().to_owned();
        let dialer = anonymous(cluster).with_user(name, &password);
        for node in &cluster.nodes {
            let describe = async || dialer.describe((&node.address, None), PATIENCE).await.is_ok();
            until("a node to know the user", describe).await;
        }
        Self { name: name.into(), password, dialer }
    }

    pub fn builder(&self) -> ClientBuilder {
        let builder = Client::builder().timeout(PATIENCE).connect_timeout(PATIENCE);
        builder.tls(self.dialer.tls.clone().unwrap().into()).user(&self.name, &self.password)
    }
}

/// Trusts the cluster's nodes, and shows them nothing.
fn anonymous(cluster: &Cluster) -> Dialer {
    Dialer::default().with_tls(Some(Tls::from_dir(cluster.scratch("certs/client")).unwrap()))
}

/// A file in `deploy/`.
fn deployed(name: &str) -> String {
    format!("{}/../../deploy/{name}", env!("CARGO_MANIFEST_DIR"))
}
