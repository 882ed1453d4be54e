//! Publish and subscribe. A message reaches each subscriber on any node at most once.

use futures_util::future::BoxFuture;
use ringkeep_commands::families::others::{check_channel, publication};

use crate::call::{Answer, Call, error};
use crate::hub::{By, Subscriber};
use crate::session::Session;
use ringkeep_commands::glob::Glob;
use ringkeep_commands::reply::Reply;

/// Of one connection.
const MAX_SUBSCRIPTIONS: usize = 100_000;

pub fn publish(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move { Ok(call.origin.shared.publish(publication(&call)?).await?.into()) })
}

fn confirmation(call: &Call, name: impl Into<Reply>, count: usize) -> Reply {
    Reply::Push(vec![call.command.name.into(), name.into(), count.into()])
}

pub fn subscribe(session: &mut Session, call: &Call, by: By) -> Answer {
    let (names, caller) =
        (&call.args[1..], call.origin.caller.clone().ok_or_else(|| error("log in first"))?);
    for name in names {
        if by == By::Pattern { Glob::new(name).map(drop) } else { check_channel(name) }?;
    }
    let own = session
        .subscriber
        .get_or_insert_with(|| Subscriber::new(call.origin.shared.clone(), session.id, caller));
    if own.count() + names.len() > MAX_SUBSCRIPTIONS {
        return Err(error("the connection is at the limit of 100,000 subscriptions"));
    }
    let add = |name: &bytes::Bytes| {
        own.add(by, name);
        confirmation(call, name.clone(), own.count())
    };
    Ok(Reply::Each(names.iter().map(add).collect()))
}

pub fn unsubscribe(session: &mut Session, call: &Call, by: By) -> Answer {
    let (mut own, mut confirmations) = (session.subscriber.as_mut(), Vec::new());
    let all = own.as_ref().filter(|_| call.args.len() == 1).map(|own| own.names(by));
    for name in all.unwrap_or_else(|| call.args[1..].to_vec()) {
        own.iter_mut().for_each(|own| own.remove(by, &name));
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
