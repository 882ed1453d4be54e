//! Cache-aside that neither stampedes nor goes stale, by the fill tickets of the gRPC API.

use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_proto::v1::{self, invalidate_request::Target};
use tokio::time::timeout;

use crate::call::{Answer, Call, number, syntax_error, unknown_option, word};
use crate::connection::Wait;
use crate::session::Session;
use ringkeep_commands::reply::{OK, Reply};

fn subject(call: &Call) -> (String, Bytes) {
    (call.namespace(), call.args[1].clone())
}

pub fn get(_: &Session, call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let (ttl_ms, mut tags, mut args) =
            (number("TTL", &call.args[2])?, Vec::new(), call.args[3..].iter());
        let (mut wait_ms, began, mut wait_while_loading) =
            (ttl_ms.saturating_mul(2), Instant::now(), 0);
        while let Some(option) = args.next() {
            match &word(option)[..] {
                b"WAIT" => wait_ms = number("wait", args.next().ok_or_else(syntax_error)?)?,
                b"TAG" => tags.push(args.next().ok_or_else(syntax_error)?.clone()),
                _ => return Err(unknown_option(option)),
            }
        }
        let answer =
            |verdict, detail: Reply| Ok(Reply::Array(vec![Reply::status(verdict), detail]));
        let (mut client, mut may_wait) = (call.client()?, wait_ms > 0);
        let mut wait_ends = pin!(async {
            let left = Duration::from_millis(wait_ms).saturating_sub(began.elapsed());
            let _ = timeout(left, wait.until_cut_short(Some(call.args[1].clone()))).await;
        });
        loop {
            let (namespace, key) = subject(&call);
            let lookup = v1::LookupRequest { namespace, key, wait_while_loading };
            let outcome = tokio::select! {
                biased;
                outcome = client.forward(lookup.into()) => outcome,
                () = &mut wait_ends, if wait_while_loading != 0 => {
                    // It looks once more, since a fill may just have passed it.
                    (may_wait, wait_while_loading) = (false, 0);
                    continue;
                }
            };
            let v1::LookupResponse { entry, loading, held } = outcome.try_into()?;
            let ((namespace, key), replace_version) =
                (subject(&call), entry.as_ref().map_or(0, |entry| entry.version));
            let fresh = entry.filter(|entry| entry.fresh_ms.is_none_or(|ms| ms > 0));
            match fresh.filter(|entry| entry.has_tags(&tags)) {
                Some(entry) if entry.not_found => return answer("ABSENT", Reply::Nil),
                Some(entry) => return answer("HIT", entry.value.into()),
                None if held => return answer("BYPASS", Reply::Nil),
                // Others would wait for a load that no one makes.
                None if call.has_hung_up() => return answer("BUSY", Reply::Nil),
                None if loading == 0 => {
                    let take = v1::TakeTicketRequest {
                        namespace,
                        key,
                        ttl_ms,
                        tags: tags.clone(),
                        replace_version,
                    };
                    if let v1::TakeTicketResponse { ticket: ticket @ 1.., .. } =
                        client.forward(take.into()).await.try_into()?
                    {
                        return answer("LOAD", ticket.into());
                    }
                }
                None if !may_wait => return answer("BUSY", Reply::Nil),
                None => (client, wait_while_loading) = (client.with_renewed_patience(), loading),
            }
        }
    })
}

/// With a TTL and no value, it stores that the row does not exist. With neither, it gives up.
pub fn fill(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let entry = |ttl: &Bytes, value: Option<&Bytes>| {
            let (ttl_ms, not_found) = (number("TTL", ttl)?, value.is_none());
            Answer::Ok(v1::NewEntry {
                value: value.cloned().unwrap_or_default(),
                not_found,
                ttl_ms,
                stale_ms: 0,
            })
        };
        let entry = match &call.args[3..] {
            [] => None,
            [ttl] => Some(entry(ttl, None)?),
            [ttl, value] => Some(entry(ttl, Some(value))?),
            _ => return Err(call.wrong_arity()),
        };
        let ((namespace, key), ticket) = (subject(&call), number("ticket", &call.args[2])?);
        let v1::FillResponse { stored } =
            call.send(v1::FillRequest { namespace, key, ticket, entry }).await?;
        Ok(stored.into())
    })
}

pub fn extend(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let ((namespace, key), id, ttl_ms) = (
            subject(&call),
            number("ticket or hold", &call.args[2])?,
            number("TTL", &call.args[3])?,
        );
        let v1::ExtendResponse { extended } =
            call.send(v1::ExtendRequest { namespace, key, id, ttl_ms }).await?;
        Ok(extended.into())
    })
}

pub fn hold(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let ((namespace, key), ttl_ms) = (subject(&call), number("TTL", &call.args[2])?);
        let v1::HoldResponse { hold } =
            call.send(v1::HoldRequest { namespace, key, ttl_ms, ..Default::default() }).await?;
        Ok(hold.into())
    })
}

pub fn release(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let ((namespace, key), hold) = (subject(&call), number("hold", &call.args[2])?);
        let release = v1::ReleaseHoldRequest { namespace, key, hold, ..Default::default() };
        call.send::<v1::ReleaseHoldResponse>(release).await.map(|_| OK)
    })
}

pub fn invalidate(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let target = Some(match &word(&call.args[1])[..] {
            b"TAG" => Target::Tag(call.args[2].clone()),
            b"PREFIX" => Target::Prefix(call.args[2].clone()),
            _ => return Err(unknown_option(&call.args[1])),
        });
        let request =
            v1::InvalidateRequest { namespace: call.namespace(), target, repeat_after_ms: 0 };
        call.client()?.forward_invalidate(request).await?;
        Ok(OK)
    })
}
