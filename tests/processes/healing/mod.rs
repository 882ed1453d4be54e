//! A cluster that forms, mends, finds and backs up itself. `tests/faults healing` runs these, but for
//! those at scale.

mod addresses;
mod at_scale;
mod audit;
mod backups;
mod forming;
mod repair;
mod s3;

use crate::harness::{Cluster, Node, Spec, until};

/// Starts the nodes with `--peers`, and gives no command.
async fn formed(spec: Spec) -> Cluster {
    let mut cluster = Cluster::unstarted(spec).await;
    give_peers(&mut cluster);
    cluster.start_stopped();
    await_health(&mut cluster).await;
    cluster
}

fn give_peers(cluster: &mut Cluster) {
    let peers = cluster.endpoints();
    for node in &mut cluster.nodes {
        node.variables.retain(|(name, _)| *name != "RINGKEEP_PEERS");
        node.variables.push(("RINGKEEP_PEERS", peers.clone()));
    }
}

/// Until all running nodes are its members, it is healthy, and nothing moves.
async fn await_health(cluster: &mut Cluster) {
    until("the cluster to be healthy", async || {
        cluster.assert_alive();
        let status = cluster.command(&["cluster", "status", "--check", "--json"]);
        status.code == Some(0)
            && status.json()["moving"] == serde_json::json!([])
            && status.json()["nodes"].as_array().unwrap().len() == cluster.nodes.len()
    })
    .await;
    cluster.map = cluster.client().await.wire().cluster_map();
}

async fn await_log(node: &Node, text: &str) {
    until(&format!("a node to log {text:?}"), async || node.log().contains(text)).await;
}
