//! Commands on the connection itself.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use ringkeep_commands::draft::Namespace;
use ringkeep_commands::families::others::{VALKEY_VERSION, pong};
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_proto::v1::{ErrorCode, Level};

use super::client::name;
use crate::call::{
    Answer, Call, Origin, Stop, error, integer, namespace_named, quote, syntax_error, word,
};
use crate::context::ClientContext;

/// In a login, it is followed by the namespace to take for database 0. No user's name has it, and no
/// client's parser of URLs changes it.
const HOME_MARK: char = '~';

/// The namespace that a call selects, if it is such a call.
pub fn selected(call: &Call) -> Option<Answer<Namespace>> {
    call.row.selects.map(|selects| selects(&call.args[1], &call.origin.home))
}

pub fn select(context: &mut ClientContext, call: &Call) -> Answer {
    let namespace = selected(call).ok_or_else(syntax_error)??;
    context.origin = Arc::new(Origin { namespace, ..Origin::clone(&context.origin) });
    Ok(OK)
}

pub fn ok(_: &mut ClientContext, _: &Call) -> Answer {
    Ok(OK)
}

pub fn ping(context: &mut ClientContext, call: &Call) -> Answer {
    let reply = pong(call)?;
    let message = || call.args.get(1).cloned().unwrap_or_default();
    Ok(if context.only_listens() { Reply::bulks(["pong".into(), message()]) } else { reply })
}

pub fn quit(context: &mut ClientContext, _: &Call) -> Answer {
    context.has_quit = true;
    Ok(OK)
}

pub fn reset(context: &mut ClientContext, _: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move { Ok(context.reset().await.err().unwrap_or(Reply::status("RESET"))) })
}

async fn log_in(context: &mut ClientContext, user: &[u8], password: &[u8]) -> Answer<()> {
    let wrong =
        || Stop::Refused("WRONGPASS invalid username-password pair or user is disabled.".into());
    let (old, host) = (context.origin.clone(), &context.origin.shared.host);
    let (user, password) =
        str::from_utf8(user).ok().zip(str::from_utf8(password).ok()).ok_or_else(wrong)?;
    let (user, home) = user.split_once(HOME_MARK).map_or((user, None), |(u, home)| (u, Some(home)));
    if !host.checks_callers() && user != "default" {
        return Err(wrong());
    }
    let caller = match host.admit(&context.inbound, Some((user, password))).await {
        Err(error) if error.code() == ErrorCode::Unauthenticated => return Err(wrong()),
        admitted => admitted?,
    };
    let home = home.map_or_else(|| host.default_namespace(&caller), Into::into);
    let home = namespace_named(home.as_bytes())?;
    // Its subscriptions were made with the last user's rights, and named databases by the last home.
    if context.user != user || home != old.home {
        (context.user, context.subscriber) = (user.into(), None);
    }
    let namespace = if old.namespace == old.home { &home } else { &old.namespace }.clone();
    let (shared, caller) = (old.shared.clone(), Some(caller));
    let actor = ringkeep_node::Actor::new(caller.as_ref(), Some(&context.inbound));
    context.origin = Arc::new(Origin { shared, caller, actor, home, namespace });
    Ok(())
}

pub fn auth(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        match &call.args[1..] {
            [_] if !call.origin.shared.host.checks_callers() => {
                return Err(error(
                    "AUTH <password> called without any password configured for the default user. This node has no --tls-dir, so it checks no one",
                ));
            }
            [password] => log_in(context, b"default", password).await?,
            [user, password] => log_in(context, user, password).await?,
            _ => return Err(syntax_error()),
        }
        Ok(OK)
    })
}

pub fn hello(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let is_resp3 = match call.args.get(1).map(|version| integer(version)) {
            None => context.is_resp3,
            Some(None) => return Err(error("Protocol version is not an integer or out of range")),
            Some(Some(version @ (2 | 3))) => version == 3,
            Some(_) => return Err(Stop::Refused("NOPROTO unsupported protocol version".into())),
        };
        let (mut rest, mut login, mut own_name) =
            (call.args.get(2..).unwrap_or_default(), None, None);
        while let [option, after @ ..] = rest {
            match (&word(option)[..], after) {
                (b"AUTH", [user, password, after @ ..]) => {
                    (login, rest) = (Some((user, password)), after)
                }
                (b"SETNAME", [text, after @ ..]) => {
                    (own_name, rest) = (Some(name("Client names", text)?), after)
                }
                _ => {
                    return Err(error(format_args!(
                        "Syntax error in HELLO option '{}'",
                        quote(option)
                    )));
                }
            }
        }
        if let Some((user, password)) = login {
            log_in(context, user, password).await?;
        }
        context.origin.permit(Level::None, "")?;
        (context.is_resp3, context.name) = (is_resp3, own_name.unwrap_or(context.name.clone()));
        Ok(Reply::map([
            ("server", "ringkeep".into()),
            ("version", VALKEY_VERSION.into()),
            ("proto", (2 + u32::from(is_resp3)).into()),
            ("id", context.client().id.into()),
            ("mode", "standalone".into()),
            ("role", "master".into()),
            ("modules", Reply::Array(Vec::new())),
        ]))
    })
}
