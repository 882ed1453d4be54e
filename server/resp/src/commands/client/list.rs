//! `CLIENT LIST`, `KILL` and `UNBLOCK`. They reach the connections of all nodes, since a client behind a
//! balancer cannot choose its node. A user without a right on the whole cluster reaches only its own.

use std::sync::Arc;

use bytes::Bytes;
use ringkeep_commands::families::keyspace::number_of;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_node::Caller;
use ringkeep_proto::namespace_or_default;
use ringkeep_proto::rights::EVERYTHING;
use ringkeep_proto::v1::Level;

use crate::Shared;
use crate::call::{Answer, Call, at_least, error, integer, quote, syntax_error, word};
use crate::clients::Client;
use crate::context::ClientContext;
use crate::questions::Question;

/// What a node does with each connection that the filters select.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    List,
    Kill,
    Unblock,
    UnblockWithError,
}

type Filter = Box<dyn Fn(&Client) -> bool>;

pub fn describe(shared: &Shared, client: &Client) -> String {
    let state = client.state();
    let [name, library, version] =
        [&state.name, &state.library[0], &state.library[1]].map(|text| quote(text));
    let flags = [
        (state.is_monitor, 'O'),
        (state.subscriptions != [0; 3], 'P'),
        (state.queued.is_some(), 'x'),
        (state.unblock.is_some(), 'b'),
        (state.is_tracking, 't'),
    ];
    let flags: String = flags.into_iter().filter(|&(is_set, _)| is_set).map(|(_, f)| f).collect();
    let (command, active_at) = state.last_command.unwrap_or(("NULL", client.opened_at));
    let [channels, patterns, sharded] = state.subscriptions;
    format!(
        "id={} addr={} laddr={} node={} name={name} age={} idle={} flags={} db={} namespace={} \
         sub={channels} psub={patterns} ssub={sharded} multi={} watch={} omem={} cmd={command} \
         user={} resp={} lib-name={library} lib-ver={version}\n",
        client.id,
        client.address(),
        local_address(client),
        shared.host.resp_address(),
        client.opened_at.elapsed().as_secs(),
        active_at.elapsed().as_secs(),
        if flags.is_empty() { "N" } else { &flags },
        number_of(&state.namespace, &state.home).unwrap_or(-1),
        namespace_or_default(&state.namespace),
        state.queued.map_or(-1, |count| count as i64),
        state.watched,
        client.queued_bytes(),
        state.user,
        2 + u8::from(state.is_resp3),
    )
}

fn local_address(client: &Client) -> String {
    client.addresses.map(|(_, own)| own.to_string()).unwrap_or_default()
}

/// `USER-ID` is a node's own, and can only narrow what a client has asked for.
fn parse(mut args: &[Bytes]) -> Answer<Vec<Filter>> {
    let mut filters = Vec::new();
    while let [name, value, rest @ ..] = args {
        let (name, value) = (word(name), value.clone());
        let filter: Filter = match &name[..] {
            b"ID" | b"NOT-ID" => {
                let first = at_least(1, &value, "client-id should be greater than 0")?;
                let more = rest.iter().map_while(|id| integer(id)).map(|id| id as u64);
                let (ids, is_wanted) =
                    (Vec::from_iter([first].into_iter().chain(more)), name == b"ID");
                args = &args[ids.len() - 1..];
                Box::new(move |client| ids.contains(&client.id) == is_wanted)
            }
            b"TYPE" => {
                let is_subscriber = match &word(&value)[..] {
                    b"NORMAL" => Some(false),
                    b"PUBSUB" => Some(true),
                    b"MASTER" | b"PRIMARY" | b"REPLICA" | b"SLAVE" => None,
                    _ => {
                        return Err(error(format_args!("Unknown client type '{}'", quote(&value))));
                    }
                };
                Box::new(move |client| {
                    Some(client.state().subscriptions != [0; 3]) == is_subscriber
                })
            }
            b"ADDR" => Box::new(move |client| client.address() == value),
            b"LADDR" => Box::new(move |client| local_address(client) == value),
            b"NAME" => Box::new(move |client| client.state().name == value),
            b"USER" => Box::new(move |client| client.state().user == value),
            b"USER-ID" => Box::new(move |client| {
                client.state().caller.as_ref().is_some_and(|own| own.user_id().to_string() == value)
            }),
            b"MAXAGE" => {
                let seconds = at_least(1, &value, "maxage should be greater than 0")?;
                Box::new(move |client| client.opened_at.elapsed().as_secs() >= seconds)
            }
            b"SKIPME" if matches!(&word(&value)[..], b"YES" | b"NO") => Box::new(|_| true),
            _ => return Err(syntax_error()),
        };
        filters.push(filter);
        args = &args[2..];
    }
    if args.is_empty() { Ok(filters) } else { Err(syntax_error()) }
}

/// On this node's connections. Returns a word for each that it has acted on.
pub fn act(shared: &Shared, action: Action, filters: &[Bytes]) -> Vec<Bytes> {
    let Ok(filters) = parse(filters) else { return Vec::new() };
    let act = |client: Arc<Client>| match action {
        Action::List => Some(describe(shared, &client).into()),
        Action::Kill => {
            client.close();
            Some(Bytes::new())
        }
        Action::Unblock | Action::UnblockWithError => {
            let unblock = client.state().unblock.take()?;
            unblock.send(action == Action::UnblockWithError).ok().map(|()| Bytes::new())
        }
    };
    let all = shared.clients.all().into_iter();
    all.filter(|client| !client.is_closed() && filters.iter().all(|f| f(client)))
        .filter_map(act)
        .collect()
}

async fn act_everywhere(
    call: &Call,
    action: Action,
    mut filters: Vec<Bytes>,
) -> Answer<Vec<Bytes>> {
    parse(&filters)?;
    let level = if action == Action::List { Level::Read } else { Level::Admin };
    if call.origin.permit(level, EVERYTHING).is_err() {
        let own = call.origin.caller.as_ref().map_or(0, Caller::user_id);
        filters.extend(["USER-ID".into(), own.to_string().into()]);
    }
    let answers = call.origin.shared.host.ask(Question::Clients(action, filters).encode()).await?;
    Ok(answers.concat())
}

/// The filters, which leave out the caller if `SKIPME` or its default says so.
fn skipping(context: &ClientContext, args: &[Bytes], default: bool) -> Vec<Bytes> {
    let given = args.windows(2).rfind(|pair| word(&pair[0]) == b"SKIPME");
    let skips = given.map_or(default, |pair| word(&pair[1]) == b"YES");
    let own = ["NOT-ID".into(), context.client().id.to_string().into()];
    own.into_iter().filter(|_| skips).chain(args.iter().cloned()).collect()
}

pub async fn list(context: &ClientContext, call: &Call, args: &[Bytes]) -> Answer {
    let lines = act_everywhere(call, Action::List, skipping(context, args, false)).await?;
    Ok(Reply::Text(String::from_utf8_lossy(&lines.concat()).into()))
}

pub async fn kill(context: &ClientContext, call: &Call, args: &[Bytes]) -> Answer {
    let [address] = args else {
        let killed = act_everywhere(call, Action::Kill, skipping(context, args, true)).await?;
        return Ok(killed.len().into());
    };
    let killed = act_everywhere(call, Action::Kill, vec!["ADDR".into(), address.clone()]).await?;
    if killed.is_empty() { Err(error("No such client")) } else { Ok(OK) }
}

pub async fn unblock(call: &Call, id: &Bytes, reason: &[Bytes]) -> Answer {
    let action = match (reason.len(), reason.first().map(|reason| word(reason)).as_deref()) {
        (0, _) | (1, Some(b"TIMEOUT")) => Action::Unblock,
        (1, Some(b"ERROR")) => Action::UnblockWithError,
        _ => return Err(error("CLIENT UNBLOCK reason should be TIMEOUT or ERROR")),
    };
    Ok(act_everywhere(call, action, vec!["ID".into(), id.clone()]).await?.len().into())
}
