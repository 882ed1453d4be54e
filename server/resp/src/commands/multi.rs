//! `MULTI` and `WATCH`. The queued commands on keys are one transaction. The others, such as
//! `PUBLISH` and `SELECT`, run once that has committed.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use ringkeep_commands::draft::Key;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_commands::{Unit, dispatch};
use ringkeep_proto::limits::{MAX_REQUEST_BYTES, MAX_TXN_KEYS, MAX_UNIT_ITEMS};
use ringkeep_routing::router::Patience;

use super::connection::selected;
use crate::call::{Answer, Call, Origin, Stop, error};
use crate::context::ClientContext;
use crate::request::size_of_all;
use crate::table::InMulti;
use crate::units::{self, ThisNode};

/// What a queued command or a watched key counts for, beyond its bytes.
const OVERHEAD_BYTES: usize = 96;

/// A million short commands fit, and so does the queue into the budget of all connections.
const MAX_QUEUED_BYTES: usize = 224 << 20;

pub struct Queue {
    /// `None` once a command was refused.
    calls: Option<Vec<Call>>,
    /// In memory.
    pub bytes: usize,
    argument_bytes: usize,
    /// As the queued `SELECT`s leave it.
    pub origin: Arc<Origin>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.calls.as_ref().map_or(0, Vec::len)
    }

    pub fn spoil(&mut self) {
        (self.calls, self.bytes) = (None, 0);
    }

    pub fn push(&mut self, mut call: Call) -> Reply {
        self.bytes += OVERHEAD_BYTES + size_of_all(&call.args);
        self.argument_bytes += call.args.iter().map(Bytes::len).sum::<usize>();
        let refusal = if call.row.in_multi == InMulti::Solo {
            format!("Command '{}' not allowed inside a transaction", call.command.name)
        } else if self.argument_bytes > MAX_REQUEST_BYTES
            || self.bytes > MAX_QUEUED_BYTES
            || self.len() >= MAX_UNIT_ITEMS
        {
            "the transaction is past the limit of a million commands or 64 MiB".into()
        } else {
            if let Some(Ok(namespace)) = selected(&call) {
                self.origin = Arc::new(Origin { namespace, ..Origin::clone(&self.origin) });
            }
            // Copied, so that a queue keeps no buffer of the connection alive.
            call.bare.args.iter_mut().for_each(|arg| *arg = Bytes::copy_from_slice(arg));
            if let Some(calls) = &mut self.calls {
                calls.push(call);
            }
            return Reply::status("QUEUED");
        };
        self.spoil();
        error(refusal).into()
    }
}

pub fn multi(context: &mut ClientContext, _: &Call) -> Answer {
    context.queue = Some(Queue {
        calls: Some(Vec::new()),
        bytes: 0,
        argument_bytes: 0,
        origin: context.origin.clone(),
    });
    Ok(OK)
}

pub fn discard(context: &mut ClientContext, call: &Call) -> Answer {
    context.queue.take().ok_or_else(|| error("DISCARD without MULTI"))?;
    unwatch(context, call)
}

pub fn unwatch(context: &mut ClientContext, _: &Call) -> Answer {
    (context.watched, context.watched_bytes) = Default::default();
    Ok(OK)
}

pub fn watch(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        if context.watched.len() + call.args.len() > MAX_TXN_KEYS + 1 {
            return Err(error("WATCH is past the limit of 10,000 keys"));
        }
        let patience = call.patience.clone().unwrap_or_else(Patience::endless);
        let (node, namespace) = (ThisNode::new(&call.origin.shared, &patience)?, &call.namespace);
        let key =
            |name: &Bytes| Key { namespace: namespace.clone(), name: Bytes::copy_from_slice(name) };
        context.watched.extend(
            try_join_all(call.args[1..].iter().map(|name| dispatch::watch(&node, key(name))))
                .await?,
        );
        context.watched_bytes +=
            call.args.iter().map(|name| OVERHEAD_BYTES + name.len()).sum::<usize>();
        Ok(OK)
    })
}

pub fn exec(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let queue = context.queue.take().ok_or_else(|| error("EXEC without MULTI"))?;
        let watched = std::mem::take(&mut context.watched);
        unwatch(context, &call)?;
        let aborted =
            || Stop::Refused("EXECABORT Transaction discarded because of previous errors.".into());
        let queued = queue.calls.ok_or_else(aborted)?;
        // Its user may have lost a right since.
        queued
            .iter()
            .try_for_each(|call| call.origin.permit(call.command.level, &call.namespace))?;
        queued.iter().try_for_each(|call| context.begin(call))?;
        let rows: Vec<_> = queued.iter().map(|call| call.row).collect();
        let (calls, later): (Vec<_>, Vec<_>) =
            queued.into_iter().partition(|call| call.row.in_multi == InMulti::Within);
        let patience = call.patience.clone().unwrap_or_else(Patience::endless);
        let calls = calls.into_iter().map(|call| call.bare).collect();
        let units = vec![Unit::Exec { calls, watched }];
        let ran = units::run(&call.origin.shared, units, context.is_resp3, &patience).await;
        let within = match ran.replies.into_iter().next() {
            Some(Reply::Array(replies)) => replies,
            other => return Ok(other.expect("the first unit always runs")),
        };
        let (mut within, mut later, mut replies) =
            (within.into_iter(), later.into_iter(), Vec::new());
        let mut bytes = 0;
        for row in &rows {
            let call = if row.in_multi == InMulti::Within { None } else { later.next() };
            match call {
                Some(_) if bytes > MAX_REQUEST_BYTES => {
                    replies.push(error("the reply is past the limit of 64 MiB").into())
                }
                Some(call) => {
                    replies.push(context.run(call).await);
                    bytes += replies.last().map_or(0, Reply::size);
                }
                None => replies.extend(within.next()),
            }
        }
        // Their time is the `EXEC`'s.
        call.origin.shared.stats.count(&rows, &replies, Duration::ZERO);
        Ok(Reply::Array(replies))
    })
}
