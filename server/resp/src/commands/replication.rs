//! `WAIT` and `WAITAOF`. A write is on a majority's disks before its reply, so they wait only for more.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use ringkeep_cluster::Survey;
use ringkeep_commands::reply::Reply;
use ringkeep_proto::v1::ReplicaStatus;
use tokio::time::sleep;

use crate::call::{Answer, Call, at_least, error};
use crate::connection::Wait;
use crate::context::ClientContext;

const LOOK_EVERY: Duration = Duration::from_millis(10);

fn replicas_of(survey: &Survey, shard: u32) -> impl Iterator<Item = &ReplicaStatus> {
    survey.statuses().flat_map(|status| &status.replicas).filter(move |own| own.group == shard)
}

/// How many copies besides the leader's have every write so far. It waits for `wanted` of them.
async fn count_copies(call: &Call, wanted: i64, timeout_at: usize, wait: Wait) -> Answer<u32> {
    let timeout_ms =
        call.integer(timeout_at).map_err(|_| error("timeout is not an integer or out of range"))?;
    let timeout_ms = u64::try_from(timeout_ms).map_err(|_| error("timeout is negative"))?;
    let (host, map) = (&call.origin.shared.host, call.origin.shared.host.map()?);
    let sizes = map.shards.iter().map(|shard| shard.replicas.len() as u32);
    let mut copies = sizes.min().unwrap_or(0) / 2;
    let counting = async {
        let mut committed = vec![None; map.shard_count() as usize];
        while i64::from(copies) < wanted {
            let Ok((_, survey)) = host.survey().await else { return };
            let have_it = |(shard, committed): (u32, &mut Option<u64>)| {
                let leader = replicas_of(&survey, shard)
                    .filter(|own| own.serving)
                    .max_by_key(|own| own.term);
                *committed = committed.or(leader.map(|leader| leader.commit_index));
                let has_it =
                    |own: &&ReplicaStatus| committed.is_some_and(|at| own.applied_index >= at);
                replicas_of(&survey, shard).filter(has_it).count() as u32
            };
            copies = copies
                .max((0..).zip(&mut committed).map(have_it).min().unwrap_or(0).saturating_sub(1));
            if i64::from(copies) < wanted {
                sleep(LOOK_EVERY).await;
            }
        }
    };
    let timer = (timeout_ms > 0).then(|| sleep(Duration::from_millis(timeout_ms)));
    tokio::select! {
        biased;
        () = counting => {}
        Some(()) = pin!(OptionFuture::from(timer)) => {}
        () = wait.until_cut_short(None) => {}
    }
    Ok(copies)
}

pub fn wait(_: &ClientContext, call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    Box::pin(async move { Ok(count_copies(&call, call.integer(1)?, 2, wait).await?.into()) })
}

/// A replica applies only what it has synced.
pub fn waitaof(_: &ClientContext, call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        if !(0..=1).contains(&call.integer(1)?) {
            return Err(error("value is out of range, value must between 0 and 1"));
        }
        let wanted = at_least(0, &call.args[2], "value is out of range, must be positive")?;
        Ok(Reply::bulks([1, count_copies(&call, wanted as i64, 3, wait).await?]))
    })
}
