//! Commands that name no key, and that `MULTI` and scripts may hold all the same.

use ringkeep_proto::limits::MAX_KEY_BYTES;
use ringkeep_proto::v1::{Error, Fence};

use crate::call::{Answer, Call, error, number};
use crate::draft::{Draft, Publication};
use crate::reply::{OK, Reply};

/// The release whose replies these are. Clients choose their commands by it.
pub const VALKEY_VERSION: &str = "9.1.0";
/// What that release gives to clients that know only Redis.
pub const REDIS_VERSION: &str = "7.2.4";

/// The lines of `INFO` that are the same on every node.
pub fn versions() -> String {
    format!(
        "redis_version:{REDIS_VERSION}\nserver_name:ringkeep\nvalkey_version:{VALKEY_VERSION}\n\
         ringkeep_version:{}\nredis_mode:standalone\nserver_mode:standalone\nos:{}\n",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::OS,
    )
}

/// A script may run on any node, so it learns of none.
pub(crate) fn info(_: &mut Draft, _: &Call) -> Answer {
    let text = format!("# Server\n{}\n# Replication\nrole:master\n", versions());
    Ok(Reply::Text(text.replace('\n', "\r\n")))
}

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

pub fn publication(call: &Call, is_sharded: bool) -> Answer<Publication> {
    check_channel(&call.args[1])?;
    Ok(Publication {
        namespace: call.namespace(),
        channel: call.args[1].clone(),
        payload: call.args[2].clone(),
        is_sharded,
    })
}

/// It goes out after the commit, so the count can only be of this node's subscribers.
pub(crate) fn publish(draft: &mut Draft, call: &Call, is_sharded: bool) -> Answer {
    let receivers = call.connection()?.receivers(&call.args[1], is_sharded);
    draft.publish(publication(call, is_sharded)?);
    Ok(receivers.into())
}
