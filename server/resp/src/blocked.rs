//! Runs the commands that block, and the polls that wake them.
//! [`waiters`](ringkeep_commands::dispatch::waiters) says how that works.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture};
use ringkeep_commands::Unit;
use ringkeep_commands::dispatch::across_shards;
use ringkeep_commands::dispatch::waiters::{Blocking, BucketId, WaiterId, Waiters};
use ringkeep_commands::reply::Reply;
use ringkeep_proto::NeedsLevel;
use ringkeep_proto::internal::{AwaitKeysRequest, AwaitKeysResponse};
use ringkeep_proto::v1::Operation;
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::Shards;
use ringkeep_routing::router::Patience;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::Shared;
use crate::call::{Answer, Call, Stop};
use crate::connection::Wait;
use crate::context::ClientContext;
use crate::units::{self, ThisNode};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Blocked(Mutex<Option<State>>);

struct State {
    waiters: Waiters<Arc<Notify>>,
    /// Each bucket's task, which polls anew when it is told.
    pollers: BTreeMap<BucketId, Arc<Notify>>,
}

/// One client's place in its lines. It leaves them however its command ends.
struct Place<'a> {
    shared: &'a Arc<Shared>,
    client: &'a WireClient,
    id: WaiterId,
}

impl Blocked {
    fn lock(&self) -> MutexGuard<'_, Option<State>> {
        crate::lock(&self.0)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        change(self.shared, self.client, |waiters| waiters.leave(self.id));
    }
}

/// Changes the waiters, and has their leaders told.
fn change<T>(
    shared: &Arc<Shared>,
    client: &WireClient,
    edit: impl FnOnce(&mut Waiters<Arc<Notify>>) -> T,
) -> T {
    let new = || State {
        waiters: Waiters::new(client.count(), client.random()),
        pollers: BTreeMap::new(),
    };
    let mut state = shared.blocked.lock();
    let State { waiters, pollers } = state.get_or_insert_with(new);
    let result = edit(waiters);
    for bucket in waiters.take_outdated() {
        let start = || {
            let outdated = Arc::new(Notify::new());
            // It fails only while the node stops.
            if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                runtime.spawn(keep_polling(
                    shared.clone(),
                    client.clone(),
                    bucket,
                    outdated.clone(),
                ));
            }
            outdated
        };
        pollers.entry(bucket).or_insert_with(start).notify_one();
    }
    result
}

async fn keep_polling(
    shared: Arc<Shared>,
    client: WireClient,
    bucket: BucketId,
    outdated: Arc<Notify>,
) {
    let polling = async {
        let mut is_idle = true;
        loop {
            if is_idle {
                outdated.notified().await;
            }
            let mut poll = change(&shared, &client, |waiters| waiters.poll(bucket));
            let request = std::mem::take(&mut poll.request);
            is_idle = request.lines.is_empty();
            let answer = tokio::select! {
                answer = client.call_shard::<AwaitKeysResponse>(bucket.0, request.into()) => answer,
                () = outdated.notified(), if !is_idle => continue,
            };
            match answer {
                Ok(response) => change(&shared, &client, |all| {
                    all.answered(&poll, response, |one| one.notify_one())
                }),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    };
    tokio::select! { () = polling => {}, () = shared.host.closing() => {} }
}

/// Runs a read on behalf of a command.
async fn look(call: &Call, args: Vec<Bytes>, patience: &Patience) -> Answer {
    let read = ringkeep_commands::call::Call::new(args, call.namespace.clone(), None)?;
    let node = ThisNode::new(&call.origin.shared, patience)?;
    Ok(across_shards(&node, vec![Unit::Single(read)]).await.replies.swap_remove(0))
}

/// Whether a type is awaited, and none of the command's keys has it.
async fn lacks_type(
    call: &Call,
    awaited: Option<&'static str>,
    patience: &Patience,
) -> Answer<bool> {
    let Some(awaited) = awaited.map(Reply::status) else { return Ok(false) };
    for at in call.command.keys(&call.args) {
        let found = look(call, vec!["TYPE".into(), call.args[at].clone()], patience).await?;
        if found == awaited || found.error_code().is_some() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The id of a stream's last entry. All that are added later have higher ones.
async fn latest_id(call: &Call, key: &Bytes, patience: &Patience) -> Answer<Bytes> {
    let args =
        ["XREVRANGE".into(), key.clone(), "+".into(), "-".into(), "COUNT".into(), "1".into()];
    match &[look(call, args.into(), patience).await?] {
        [Reply::Error(text)] => Err(Stop::Refused(text.clone())),
        [Reply::Array(entries)]
            if let [Reply::Array(entry)] = &entries[..]
                && let [Reply::Bulk(id), _] = &entry[..] =>
        {
            Ok(id.clone())
        }
        _ => Ok("0-0".into()),
    }
}

async fn attempt(call: &Call, is_resp3: bool, patience: &Patience) -> Reply {
    let units = vec![Unit::Single(call.bare.clone())];
    units::run(&call.origin.shared, units, is_resp3, patience).await.replies.swap_remove(0)
}

pub fn run(context: &ClientContext, mut call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    let is_resp3 = context.is_resp3;
    Box::pin(async move {
        let Blocking { timeout, lines, latest_ids, awaited_type } =
            call.blocking().expect("only such a command comes here");
        let (shared, patience) =
            (call.origin.shared.clone(), call.patience.clone().unwrap_or_else(Patience::endless));
        let (client, arrived_at_us) = (shared.host.client()?, shared.host.cluster_time_us());
        let mut timer = pin!(OptionFuture::from(timeout.map(sleep)));
        for (key_at, id_at) in latest_ids {
            call.bare.args[id_at] = latest_id(&call, &call.args[key_at], &patience).await?;
        }
        let first = attempt(&call, is_resp3, &patience).await;
        if !first.is_nil() {
            return Ok(first);
        }
        Operation::from(AwaitKeysRequest::default()).check_level(shared.host.feature_level())?;
        let woken = Arc::new(Notify::new());
        let id =
            change(&shared, client, |waiters| waiters.join(arrived_at_us, lines, woken.clone()));
        let (_place, mut cut_short) =
            (Place { shared: &shared, client, id }, pin!(wait.until_cut_short(None)));
        loop {
            tokio::select! {
                biased;
                () = &mut cut_short => return Ok(Reply::NilArray),
                Some(()) = &mut timer => return Ok(Reply::NilArray),
                () = woken.notified() => {}
            }
            if call.has_hung_up() {
                return Ok(Reply::NilArray);
            }
            // A wait can outlast its user's right.
            call.origin.permit(call.command.level, &call.namespace)?;
            let patience = patience.renewed(client.now());
            let reply = attempt(&call, is_resp3, &patience).await;
            let has_looked = match reply.error_code() {
                // Nothing has changed, and the client has time.
                Some(b"CLUSTERDOWN" | b"TRYAGAIN") => false,
                // Otherwise it would keep its turn for a key that it cannot take from.
                Some(b"WRONGTYPE") if lacks_type(&call, awaited_type, &patience).await? => true,
                _ if reply.is_nil() => true,
                _ => return Ok(reply),
            };
            if !has_looked {
                sleep(RETRY_PAUSE).await;
            }
            change(&shared, client, |waiters| waiters.wait_on(id, has_looked));
        }
    })
}
