//! The fair, fenced lock. It is the lock of the gRPC API, on a lease of its own.

use futures_util::future::BoxFuture;
use ringkeep_proto::v1::{self, acquire_request::Lease};

use crate::call::{Answer, Call, error, number, syntax_error, unknown_option, word};
use crate::connection::Wait;
use crate::session::Session;
use ringkeep_commands::reply::{OK, Reply};

/// A lease of this port holds one lock.
const CLAIM_ID: u64 = 1;

pub fn lock(session: &Session, call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    let label = String::from_utf8_lossy(&session.name).into();
    Box::pin(async move {
        let (mut terms, mut wait_ms, mut args) = (v1::Terms::default(), 0, call.args[3..].iter());
        while let Some(option) = args.next() {
            let mut value = || args.next().ok_or_else(syntax_error);
            let count = |what, text: &[u8]| {
                u32::try_from(number(what, text)?).map_err(|_| error("value is out of range"))
            };
            match &word(option)[..] {
                b"WAIT" => wait_ms = number("wait", value()?)?,
                b"SHARED" => terms.shared = true,
                b"SIZE" => terms.size = count("size", value()?)?,
                b"PERMITS" => terms.permits = count("count of permits", value()?)?,
                b"VALUE" => terms.value = value()?.clone(),
                _ => return Err(unknown_option(option)),
            }
        }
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

fn lease_id(call: &Call) -> Answer<u64> {
    let id = str::from_utf8(&call.args[1]).ok().and_then(|text| text.parse().ok());
    id.ok_or_else(|| error("that is no lease; give the second item of the reply to RK.LOCK"))
}

pub fn renew(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let renew = v1::RenewLeaseRequest { lease_id: lease_id(&call)? };
        let renewed: v1::RenewLeaseResponse = call.send(renew).await?;
        Ok(renewed.valid_ms.into())
    })
}

pub fn unlock(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let release = v1::ReleaseRequest { lease_id: lease_id(&call)?, claim_id: CLAIM_ID };
        let v1::ReleaseResponse {} = call.send(release).await?;
        Ok(OK)
    })
}

pub fn describe(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let describe = v1::DescribeLockRequest {
            namespace: call.namespace(),
            name: call.args[1].clone(),
            wait_while_token: None,
        };
        let v1::DescribeLockResponse { lock } = call.send(describe).await?;
        let holder = |v1::Holder { token, terms, label, age_ms, .. }| {
            let value = terms.unwrap_or_default().value;
            Reply::map([
                ("token", token.into()),
                ("value", value.into()),
                ("client", label.into()),
                ("age-ms", age_ms.into()),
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
pub fn fence_alone(_: &mut Session, _: &Call) -> Answer {
    Err(error("RK.FENCE guards only the writes of its own MULTI or script; send it inside one"))
}
