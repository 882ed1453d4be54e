//! Publish and subscribe. A message reaches each subscriber on any node at most once.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_commands::families::others::{check_channel, publication};

use crate::call::{Answer, Call, error, integer, word};
use crate::context::ClientContext;
use crate::hub::{By, Subscriber};
use crate::notifications;
use crate::questions::Question;
use ringkeep_commands::glob::Glob;
use ringkeep_commands::reply::Reply;

/// Of one connection.
const MAX_SUBSCRIPTIONS: usize = 100_000;

pub fn publish(call: Call, is_sharded: bool) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        Ok(call.origin.shared.publish(publication(&call, is_sharded)?).await?.into())
    })
}

/// It counts over all nodes that answer.
pub fn pubsub(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let (subcommand, args) = (word(&call.args[1]), &call.args[2..]);
        let (name, by) = subcommand
            .strip_prefix(b"SHARD")
            .map_or((&subcommand[..], By::Channel), |n| (n, By::Shard));
        let (host, all) = (&call.origin.shared.host, Bytes::from("*"));
        let names = async |by, pattern: &Bytes| {
            let answers = host.ask(Question::Names(by, Glob::new(pattern)?.0).encode()).await?;
            Answer::Ok(BTreeSet::from_iter(answers.into_iter().flatten()))
        };
        match (name, args) {
            (b"CHANNELS", [] | [_]) => {
                names(by, args.first().unwrap_or(&all)).await.map(Reply::bulks)
            }
            (b"NUMPAT", []) if by == By::Channel => {
                Ok(names(By::Pattern, &all).await?.len().into())
            }
            (b"NUMSUB", _) => {
                let answers = host.ask(Question::Subscribers(by, args.into()).encode()).await?;
                let count = |at: usize| {
                    answers.iter().filter_map(|counts| integer(counts.get(at)?)).sum::<i64>()
                };
                let counted = args
                    .iter()
                    .enumerate()
                    .flat_map(|(at, name)| [name.clone().into(), count(at).into()]);
                Ok(Reply::Array(counted.collect()))
            }
            _ => Err(call.unknown_subcommand()),
        }
    })
}

fn confirmation(call: &Call, name: impl Into<Reply>, count: usize) -> Reply {
    Reply::Push(vec![call.command.name.into(), name.into(), count.into()])
}

pub fn subscribe(context: &mut ClientContext, call: Call, by: By) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let (names, shared) = (&call.args[1..], &call.origin.shared);
        for name in names {
            if by == By::Pattern { Glob::new(name).map(drop) } else { check_channel(name) }?;
        }
        let new = || Subscriber::new(shared.clone(), context.mailbox.client.clone());
        let own = context.subscriber.get_or_insert_with(new);
        if own.count() + names.len() > MAX_SUBSCRIPTIONS {
            return Err(error("the connection is at the limit of 100,000 subscriptions"));
        }
        let mut listens = false;
        for name in names {
            listens |= notifications::listen(own, &call.origin, by, name)?;
        }
        if listens {
            shared.changes.until_placed().await;
        }
        let add = |name: &Bytes| {
            own.add(by, name);
            confirmation(&call, name.clone(), own.count_like(by))
        };
        Ok(Reply::Each(names.iter().map(add).collect()))
    })
}

pub fn unsubscribe(context: &mut ClientContext, call: &Call, by: By) -> Answer {
    let (mut own, mut confirmations) = (context.subscriber.as_mut(), Vec::new());
    let all = own.as_ref().filter(|_| call.args.len() == 1).map(|own| own.names(by));
    for name in all.unwrap_or_else(|| call.args[1..].to_vec()) {
        own.iter_mut().for_each(|own| own.remove(by, &name));
        confirmations.push(confirmation(
            call,
            name,
            own.as_ref().map_or(0, |own| own.count_like(by)),
        ));
    }
    if confirmations.is_empty() {
        confirmations.push(confirmation(
            call,
            Reply::Nil,
            own.as_ref().map_or(0, |own| own.count_like(by)),
        ));
    }
    // Messages that have come must not follow the confirmations.
    Ok(Reply::Each([context.mailbox.take_messages(), confirmations].concat()))
}
