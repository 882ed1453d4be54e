//! Commands that name no key, and that `MULTI` and scripts may hold all the same.

use ringkeep_proto::limits::MAX_KEY_BYTES;
use ringkeep_proto::v1::{Error, Fence};

use crate::call::{Answer, Call, error, number};
use crate::draft::{Draft, Publication};
use crate::reply::{OK, Reply};

pub fn pong(call: &Call) -> Answer {
    match &call.args[1..] {
        [] => Ok(Reply::status("PONG")),
        [message] => Ok(message.clone().into()),
        _ => Err(call.wrong_arity()),
    }
}

pub(crate) fn time(draft: &mut Draft, _: &Call) -> Answer {
    Ok(Reply::bulks(
        [draft.now_us / 1_000_000, draft.now_us % 1_000_000].map(|part| part.to_string()),
    ))
}

pub(crate) fn fence(draft: &mut Draft, call: &Call) -> Answer {
    // Leaving the fence out would let the writes through.
    let token = number("token", &call.args[2])
        .map_err(|_| Error::invalid("the token of RK.FENCE is not a whole number"))?;
    draft.fence(Fence { namespace: call.namespace(), name: call.args[1].clone(), token });
    Ok(OK)
}

pub fn check_channel(name: &[u8]) -> Answer<()> {
    (name.len() <= MAX_KEY_BYTES)
        .then_some(())
        .ok_or_else(|| error("the channel's name is past the limit of 8 KiB"))
}

pub fn publication(call: &Call) -> Answer<Publication> {
    check_channel(&call.args[1])?;
    Ok(Publication {
        namespace: call.namespace(),
        channel: call.args[1].clone(),
        payload: call.args[2].clone(),
    })
}

/// It goes out after the commit, so the count can only be of this node's subscribers.
pub(crate) fn publish(draft: &mut Draft, call: &Call) -> Answer {
    let receivers = call.connection()?.receivers(&call.args[1]);
    draft.publish(publication(call)?);
    Ok(receivers.into())
}
