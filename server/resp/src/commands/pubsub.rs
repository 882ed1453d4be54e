//! Publish and subscribe. A message reaches each subscriber on any node at most once.

use futures_util::future::BoxFuture;
use ringkeep_node::wire::Publication;
use ringkeep_proto::limits::MAX_KEY_BYTES;

use crate::call::{Answer, Call, error};
use crate::draft::Draft;
use crate::glob::Glob;
use crate::hub::{By, Subscriber};
use crate::reply::Reply;
use crate::session::Session;

/// Of one connection.
const MAX_SUBSCRIPTIONS: usize = 100_000;

fn check_channel(name: &[u8]) -> Answer<()> {
    (name.len() <= MAX_KEY_BYTES)
        .then_some(())
        .ok_or_else(|| error("the channel's name is past the limit of 8 KiB"))
}

fn publication(call: &Call) -> Answer<Publication> {
    check_channel(&call.args[1])?;
    Ok(Publication {
        namespace: call.namespace(),
        channel: call.args[1].clone(),
        payload: call.args[2].clone(),
    })
}

pub fn publish(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move { Ok(call.origin.shared.host.publish(publication(&call)?).await?.into()) })
}

/// It goes out after the commit, so the count can only be of this node's subscribers.
pub fn publish_in_script(draft: &mut Draft, call: &Call) -> Answer {
    draft.publish(publication(call)?);
    Ok(call.origin.shared.hub.receivers(&call.args[1]).into())
}

fn by(call: &Call) -> By {
    if call.command.name.starts_with('p') { By::Pattern } else { By::Channel }
}

fn confirmation(call: &Call, name: impl Into<Reply>, count: usize) -> Reply {
    Reply::Push(vec![call.command.name.into(), name.into(), count.into()])
}

pub fn subscribe(session: &mut Session, call: &Call) -> Answer {
    let (names, caller) =
        (&call.args[1..], call.origin.caller.clone().ok_or_else(|| error("log in first"))?);
    for name in names {
        if by(call) == By::Pattern { Glob::new(name).map(drop) } else { check_channel(name) }?;
    }
    let own = session
        .subscriber
        .get_or_insert_with(|| Subscriber::new(call.origin.shared.clone(), session.id, caller));
    if own.count() + names.len() > MAX_SUBSCRIPTIONS {
        return Err(error("the connection is at the limit of 100,000 subscriptions"));
    }
    let add = |name: &bytes::Bytes| {
        own.add(by(call), name);
        confirmation(call, name.clone(), own.count())
    };
    Ok(Reply::Each(names.iter().map(add).collect()))
}

pub fn unsubscribe(session: &mut Session, call: &Call) -> Answer {
    let (mut own, mut confirmations) = (session.subscriber.as_mut(), Vec::new());
    let all = own.as_ref().filter(|_| call.args.len() == 1).map(|own| own.names(by(call)));
    for name in all.unwrap_or_else(|| call.args[1..].to_vec()) {
        own.iter_mut().for_each(|own| own.remove(by(call), &name));
        confirmations.push(confirmation(call, name, own.as_ref().map_or(0, |own| own.count())));
    }
    if confirmations.is_empty() {
        confirmations.push(confirmation(
            call,
            Reply::Nil,
            own.as_ref().map_or(0, |own| own.count()),
        ));
    }
    Ok(Reply::Each(
        own.map(Subscriber::take_messages).into_iter().flatten().chain(confirmations).collect(),
    ))
}
