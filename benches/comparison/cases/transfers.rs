//! Transfers between two accounts, which on Ringkeep are always on different shards.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use ringkeep_proto::slot::shard_of;

use super::Case;
use crate::Options;
use crate::cluster::Cluster;
use crate::load::{self, Caller};
use crate::report::Figure;
use crate::systems::{Store, Use};
use crate::workload::KEYS;

const CALLERS: u64 = 64;

pub const CASE: Case = Case::new("transfers", |cluster, options| Box::pin(run(cluster, options)))
    .needs(Use::Transactions);

fn account(index: u64) -> Bytes {
    format!("account-{index}").into()
}

fn balance(value: &[u8]) -> Result<i64> {
    Ok(str::from_utf8(value)?.parse()?)
}

async fn run(cluster: &mut Cluster, options: &Options) -> Result<Vec<Figure>> {
    let (store, accounts) = (cluster.connect().await?, || stream::iter(0..KEYS).map(account));
    let opened = accounts().map(|key| store.put(key, "0".into()));
    opened.buffer_unordered(256).try_collect::<()>().await?;

    let caller = |seed| Transfers {
        store: store.clone(),
        shards: options.shards,
        rng: fastrand::Rng::with_seed(seed),
    };
    let (callers, warm_up) =
        ((0..CALLERS).map(caller).collect(), cluster.system().warm_up(options));
    let measured = load::measure(callers, warm_up, options.span()).await?;

    let read = accounts().map(async |key| balance(&store.get(key).await?.unwrap_or_default()));
    let balances: Vec<_> = read.buffer_unordered(256).try_collect().await?;
    ensure!(balances.iter().any(|&balance| balance != 0), "no transfer took effect");
    ensure!(balances.iter().sum::<i64>() == 0, "the balances have lost their sum");
    Ok(vec![Figure::rate(format!("transfers across two shards, {CALLERS} callers"), measured)])
}

struct Transfers {
    store: Arc<dyn Store>,
    shards: u32,
    rng: fastrand::Rng,
}

impl Caller for Transfers {
    async fn call(&mut self) -> Result<()> {
        let keys = loop {
            let keys = [(); 2].map(|()| account(self.rng.u64(..KEYS)));
            if shard_of(&keys[0], self.shards) != shard_of(&keys[1], self.shards) {
                break keys;
            }
        };
        let move_one = |[from, to]: [Bytes; 2]| {
            Ok([balance(&from)? - 1, balance(&to)? + 1].map(|left| left.to_string().into()))
        };
        self.store.change_both(keys, move_one).await
    }
}
