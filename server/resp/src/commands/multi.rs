//! `MULTI` and `WATCH`. The queued commands on keys are one transaction. The others, such as
//! `PUBLISH` and `SELECT`, run once that has committed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use ringkeep_proto::limits::{MAX_REQUEST_BYTES, MAX_TXN_KEYS};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{self, Operation};
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::{Shards, is_conflict};
use ringkeep_routing::router::Patience;

use super::connection::selected;
use crate::call::{Answer, Call, Origin, Stop, error};
use crate::draft::{Draft, Key};
use crate::engine::Unit;
use crate::lanes;
use crate::reply::{OK, Reply};
use crate::request::size_of_all;
use crate::session::Session;
use crate::table::Place;

const MAX_QUEUED_COMMANDS: usize = 100_000;
/// What a queued command or a watched key counts for, beyond its bytes.
const OVERHEAD_BYTES: usize = 96;

pub struct Queue {
    /// `None` once a command was refused.
    calls: Option<Vec<Call>>,
    pub bytes: usize,
    /// As the queued `SELECT`s leave it.
    pub origin: Arc<Origin>,
}

pub struct Watched {
    key: Key,
    /// 0 if it was absent.
    version: u64,
    /// Its shard's position, if it was absent: a key that comes and goes has no version to show for it.
    position: Option<u64>,
    is_spoiled: AtomicBool,
}

impl Watched {
    pub fn holds_in(&self, draft: &mut Draft) -> Answer<bool> {
        Ok(!self.is_spoiled.load(Relaxed) && draft.version(&self.key)? == self.version)
    }
}

impl Queue {
    pub fn spoil(&mut self) {
        (self.calls, self.bytes) = (None, 0);
    }

    pub fn push(&mut self, mut call: Call) -> Reply {
        self.bytes += OVERHEAD_BYTES + size_of_all(&call.args);
        let count = self.calls.as_ref().map_or(0, Vec::len);
        let refusal = if call.command.place == Place::Solo {
            format!("Command '{}' not allowed inside a transaction", call.command.name)
        } else if self.bytes > MAX_REQUEST_BYTES || count >= MAX_QUEUED_COMMANDS {
            "the transaction is past the limit of 100,000 commands or 64 MiB".into()
        } else {
            if let Some(Ok(namespace)) = selected(&call) {
                self.origin = Arc::new(Origin { namespace, ..Origin::clone(&self.origin) });
            }
            // Copied, so that a queue keeps no buffer of the connection alive.
            call.args.iter_mut().for_each(|arg| *arg = Bytes::copy_from_slice(arg));
            if let Some(calls) = &mut self.calls {
                calls.push(call);
            }
            return Reply::status("QUEUED");
        };
        self.spoil();
        error(refusal).into()
    }
}

pub fn multi(session: &mut Session, _: &Call) -> Answer {
    session.queue =
        Some(Queue { calls: Some(Vec::new()), bytes: 0, origin: session.origin.clone() });
    Ok(OK)
}

pub fn discard(session: &mut Session, call: &Call) -> Answer {
    session.queue.take().ok_or_else(|| error("DISCARD without MULTI"))?;
    unwatch(session, call)
}

pub fn unwatch(session: &mut Session, _: &Call) -> Answer {
    (session.watched, session.watched_bytes) = Default::default();
    Ok(OK)
}

fn head_of(key: &Key) -> Operation {
    let (namespace, key) = (key.namespace.to_string(), key.name.clone());
    v1::GetRequest { namespace, key, omit_value: true, consistency: 0 }.into()
}

async fn look_at(client: &WireClient, key: Key) -> Answer<Watched> {
    let v1::GetResponse { record } = client.forward(head_of(&key)).await.try_into()?;
    let mut watched = Watched {
        version: record.map_or(0, |record| record.version),
        key,
        position: None,
        is_spoiled: false.into(),
    };
    if watched.version == 0 {
        let (shard, now) =
            (shard_of(&watched.key.name, client.count()), v1::ReadChangesRequest::default());
        watched.position =
            Some(client.call_shard::<v1::ReadChangesResponse>(shard, now.into()).await?.position);
    }
    Ok(watched)
}

pub fn watch(session: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        if session.watched.len() + call.args.len() > MAX_TXN_KEYS + 1 {
            return Err(error("WATCH is past the limit of 10,000 keys"));
        }
        let (client, namespace) = (call.client()?, &call.origin.namespace);
        let key =
            |name: &Bytes| Key { namespace: namespace.clone(), name: Bytes::copy_from_slice(name) };
        session.watched.extend(
            try_join_all(call.args[1..].iter().map(|name| look_at(&client, key(name)))).await?,
        );
        session.watched_bytes +=
            call.args.iter().map(|name| OVERHEAD_BYTES + name.len()).sum::<usize>();
        Ok(OK)
    })
}

/// Returns whether any is newly spoiled.
pub async fn spoil_if_come_and_gone(
    client: &WireClient,
    all: impl Iterator<Item = &Watched>,
) -> Result<bool, v1::Error> {
    let mut checks = Vec::new();
    for watched in all.filter(|one| one.position.is_some() && !one.is_spoiled.load(Relaxed)) {
        checks.push(spoil_if_put(client, watched));
    }
    Ok(try_join_all(checks).await?.contains(&true))
}

async fn spoil_if_put(client: &WireClient, watched: &Watched) -> Result<bool, v1::Error> {
    let part = Some(v1::TxnRequest { success: vec![head_of(&watched.key)], ..Default::default() });
    let peek = v1::PeekRequest { part, attempt: 0, after_position: watched.position };
    let shard = shard_of(&watched.key.name, client.count());
    let may_have_come = match client.call_shard::<v1::PeekResponse>(shard, peek.into()).await {
        // A write is on its way, which the transaction's guard will meet.
        Err(error) if is_conflict(&error) => false,
        peeked => peeked?.was_put != Some(false),
    };
    watched.is_spoiled.store(may_have_come, Relaxed);
    Ok(may_have_come)
}

pub fn exec(session: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let queue = session.queue.take().ok_or_else(|| error("EXEC without MULTI"))?;
        let watched = std::mem::take(&mut session.watched);
        unwatch(session, &call)?;
        let aborted =
            || Stop::Refused("EXECABORT Transaction discarded because of previous errors.".into());
        let queued = queue.calls.ok_or_else(aborted)?;
        // Its user may have lost a right since.
        queued
            .iter()
            .try_for_each(|call| call.origin.permit(call.command.level, &call.origin.namespace))?;
        let is_within: Vec<_> =
            queued.iter().map(|call| call.command.place == Place::Within).collect();
        let (calls, later): (Vec<_>, Vec<_>) =
            queued.into_iter().partition(|call| call.command.place == Place::Within);
        let patience = call.patience.clone().unwrap_or_else(Patience::endless);
        let units = vec![Unit::Exec { calls, watched }];
        let ran = lanes::submit(&call.origin.shared, units, patience).await;
        let within = match ran.replies.into_iter().next() {
            Some(Reply::Array(replies)) => replies,
            other => return Ok(other.expect("the first unit always runs")),
        };
        let (mut within, mut later, mut replies) =
            (within.into_iter(), later.into_iter(), Vec::new());
        let mut bytes = 0;
        for is_within in is_within {
            let call = if is_within { None } else { later.next() };
            match call {
                Some(_) if bytes > MAX_REQUEST_BYTES => {
                    replies.push(error("the reply is past the limit of 64 MiB").into())
                }
                Some(call) => {
                    replies.push(session.run(call).await);
                    bytes += replies.last().map_or(0, Reply::size);
                }
                None => replies.extend(within.next()),
            }
        }
        Ok(Reply::Array(replies))
    })
}
