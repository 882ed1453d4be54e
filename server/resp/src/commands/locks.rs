//! The fair, fenced lock. It is the lock of the gRPC API, on a lease of its own.
//!
//! `RK.LOCK` takes it in one call. `RK.LEASE` and `RK.CLAIM` take it in two that are safe to repeat, so a
//! client that has lost a reply still knows which lease may hold the lock.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_proto::v1::{self, acquire_request::Lease};
use tokio::time::timeout;

use crate::call::{Answer, Call, error, number, parse_id, syntax_error, unknown_option, word};
use crate::connection::Wait;
use crate::context::ClientContext;
use ringkeep_commands::reply::{OK, Reply};

/// A lease of this port holds one lock.
const CLAIM_ID: u64 = 1;

/// `other` takes the options that are not terms, with a means to take their values.
fn parse_terms<'a>(
    args: &'a [Bytes],
    mut other: impl FnMut(&[u8], &mut dyn FnMut() -> Answer<&'a Bytes>) -> Answer<bool>,
) -> Answer<v1::Terms> {
    let (mut terms, mut args) = (v1::Terms::default(), args.iter());
    while let Some(option) = args.next() {
        let mut value = || args.next().ok_or_else(syntax_error);
        let count = |what, text: &[u8]| {
            u32::try_from(number(what, text)?).map_err(|_| error("value is out of range"))
        };
        match &word(option)[..] {
            b"SHARED" => terms.shared = true,
            b"SIZE" => terms.size = count("size", value()?)?,
            b"PERMITS" => terms.permits = count("count of permits", value()?)?,
            b"VALUE" => terms.value = value()?.clone(),
            name if other(name, &mut value)? => {}
            _ => return Err(unknown_option(option)),
        }
    }
    Ok(terms)
}

pub fn lock(context: &ClientContext, call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    let label = String::from_utf8_lossy(&context.name).into();
    Box::pin(async move {
        let mut wait_ms = 0;
        let terms = parse_terms(&call.args[3..], |name, value| {
            if name == b"WAIT" {
                wait_ms = number("wait", value()?)?;
            }
            Ok(name == b"WAIT")
        })?;
        let request = v1::AcquireRequest {
            namespace: call.namespace(),
            name: call.args[1].clone(),
            lease: Some(Lease::TtlMs(number("TTL", &call.args[2])?)),
            wait_ms,
            terms: Some(terms),
            label,
            claim_id: CLAIM_ID,
        };
        let granted =
            call.client()?.forward_acquire_until(request, wait.until_cut_short(None)).await?;
        if granted.acquired && call.has_hung_up() {
            // No one would renew or release it.
            let revoke = v1::RevokeLeaseRequest { lease_id: granted.lease_id };
            return call.send(revoke).await.map(|v1::RevokeLeaseResponse {}| Reply::NilArray);
        }
        // A wait can outlast its user's right. The lease then runs out.
        call.origin.permit(call.command.level, &call.namespace)?;
        // The lease goes as text, since it does not fit a JavaScript number.
        let held = vec![
            granted.token.into(),
            granted.lease_id.to_string().into(),
            granted.valid_ms.into(),
        ];
        Ok(if granted.acquired { Reply::Array(held) } else { Reply::NilArray })
    })
}

fn lease_id(text: &[u8]) -> Answer<u64> {
    parse_id(text, "that is no lease; give the second item of the reply to RK.LOCK")
}

pub fn lease(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let label = match &call.args[3..] {
            [] => String::new(),
            [option, label] if word(option) == b"LABEL" => String::from_utf8_lossy(label).into(),
            [option, ..] => return Err(unknown_option(option)),
        };
        let ttl_ms = number("TTL", &call.args[2])?;
        let grant = v1::GrantLeaseRequest::for_lock(call.args[1].clone(), ttl_ms, label);
        let v1::GrantLeaseResponse { lease_id, valid_ms } = call.send(grant).await?;
        Ok(Reply::Array(vec![lease_id.to_string().into(), valid_ms.into()]))
    })
}

pub fn claim(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let mut wait = false;
        let terms = parse_terms(&call.args[3..], |name, _| {
            wait |= name == b"QUEUE";
            Ok(name == b"QUEUE")
        })?;
        let (namespace, name, lease_id) =
            (call.namespace(), call.args[1].clone(), lease_id(&call.args[2])?);
        let claim = v1::ClaimRequest {
            namespace,
            name,
            lease_id,
            claim_id: CLAIM_ID,
            terms: Some(terms),
            wait,
        };
        let v1::ClaimResponse { token, .. } = call.send(claim).await?;
        Ok(Some(token).filter(|&token| token != 0).into())
    })
}

/// The shard holds the call for up to half a second.
pub fn granted(_: &ClientContext, call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let request =
            v1::AwaitGrantsRequest { lease_id: lease_id(&call.args[1])?, after_revision: 0 };
        let longest = Duration::from_millis(number("wait", &call.args[2])?);
        tokio::select! {
            answer = call.send::<v1::AwaitGrantsResponse>(request) => {
                Ok(answer?.grants.first().map(|grant| grant.token).into())
            }
            _ = timeout(longest, wait.until_cut_short(None)) => Ok(Reply::Nil),
        }
    })
}

pub fn renew(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let renew = v1::RenewLeaseRequest { lease_id: lease_id(&call.args[1])? };
        let renewed: v1::RenewLeaseResponse = call.send(renew).await?;
        Ok(renewed.valid_ms.into())
    })
}

pub fn unlock(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let release = v1::ReleaseRequest { lease_id: lease_id(&call.args[1])?, claim_id: CLAIM_ID };
        let v1::ReleaseResponse {} = call.send(release).await?;
        Ok(OK)
    })
}

pub fn revoke(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let revoke = v1::RevokeLeaseRequest { lease_id: lease_id(&call.args[1])? };
        call.send(revoke).await.map(|v1::RevokeLeaseResponse {}| OK)
    })
}

pub fn describe(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let wait_while_token = match &call.args[2..] {
            [] => None,
            [option, token] if word(option) == b"WHILE" => Some(number("token", token)?),
            [option, ..] => return Err(unknown_option(option)),
        };
        let (namespace, name) = (call.namespace(), call.args[1].clone());
        let describe = v1::DescribeLockRequest { namespace, name, wait_while_token };
        let v1::DescribeLockResponse { lock } = call.send(describe).await?;
        let holder = |v1::Holder { token, terms, label, age_ms, broken, .. }| {
            let value = terms.unwrap_or_default().value;
            Reply::map([
                ("token", token.into()),
                ("value", value.into()),
                ("client", label.into()),
                ("age-ms", age_ms.into()),
                ("broken", broken.into()),
            ])
        };
        Ok(lock.map_or(Reply::NilArray, |lock| {
            Reply::map([
                ("holders", Reply::bulks(lock.holders.into_iter().map(holder))),
                ("waiters", lock.waiter_count.into()),
            ])
        }))
    })
}

/// It would guard nothing, and an `OK` would suggest that the next write is safe.
pub fn fence_alone(_: &mut ClientContext, _: &Call) -> Answer {
    Err(error("RK.FENCE guards only the writes of its own MULTI or script; send it inside one"))
}
