//! Commands on the connection itself.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_proto::v1::{self, ErrorCode, Level, Operation};
use ringkeep_proto::{DEFAULT_NAMESPACE, namespace_or_default};

use crate::call::{Answer, Call, Origin, Stop, error, integer, quote, syntax_error, word};
use crate::session::Session;
use ringkeep_commands::draft::Namespace;
use ringkeep_commands::families::keyspace::{DATABASES, namespace_of};
use ringkeep_commands::families::others::{VALKEY_VERSION, pong};
use ringkeep_commands::reply::{OK, Reply};

const MAX_NAME_BYTES: usize = 256;

pub fn namespace(name: &[u8]) -> Answer<Namespace> {
    let namespace = String::from_utf8_lossy(name).into_owned();
    let get = v1::GetRequest { namespace: namespace.clone(), ..Default::default() };
    Operation::from(get).validate().map_err(error)?;
    Ok(if namespace == DEFAULT_NAMESPACE { Namespace::default() } else { namespace.into() })
}

/// The namespace that a call selects, if it is such a call.
pub fn selected(call: &Call) -> Option<Answer<Namespace>> {
    call.row.selects.map(|selects| selects(&call.args[1]))
}

pub fn select(session: &mut Session, call: &Call) -> Answer {
    let namespace = selected(call).ok_or_else(syntax_error)??;
    session.origin = Arc::new(Origin { namespace, ..Origin::clone(&session.origin) });
    Ok(OK)
}

pub fn ok(_: &mut Session, _: &Call) -> Answer {
    Ok(OK)
}

pub fn ping(session: &mut Session, call: &Call) -> Answer {
    let reply = pong(call)?;
    let message = || call.args.get(1).cloned().unwrap_or_default();
    Ok(if session.only_listens() { Reply::bulks(["pong".into(), message()]) } else { reply })
}

pub fn quit(session: &mut Session, _: &Call) -> Answer {
    session.has_quit = true;
    Ok(OK)
}

pub fn reset(session: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        match Session::open(
            call.origin.shared.clone(),
            session.visitor.clone(),
            session.is_on_cluster_port,
        )
        .await
        {
            Ok(fresh) => {
                *session = Session { id: session.id, library: session.library.clone(), ..fresh }
            }
            Err(refusal) => return Ok(refusal),
        }
        Ok(Reply::status("RESET"))
    })
}

async fn log_in(session: &mut Session, user: &[u8], password: &[u8]) -> Answer<()> {
    let wrong =
        || Stop::Refused("WRONGPASS invalid username-password pair or user is disabled.".into());
    let (host, login) =
        (&session.origin.shared.host, str::from_utf8(user).ok().zip(str::from_utf8(password).ok()));
    let login =
        login.filter(|&(user, _)| host.checks_callers() || user == "default").ok_or_else(wrong)?;
    let caller = match host.admit(&session.visitor, Some(login)).await {
        Err(error) if error.code() == ErrorCode::Unauthenticated => return Err(wrong()),
        admitted => admitted?,
    };
    // Its subscriptions were made with the last user's rights.
    if *session.user != *login.0 {
        (session.user, session.subscriber) = (login.0.into(), None);
    }
    session.subscriber.iter().for_each(|subscriber| subscriber.renew(caller.clone()));
    session.origin = Arc::new(Origin { caller: Some(caller), ..Origin::clone(&session.origin) });
    Ok(())
}

pub fn auth(session: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        match &call.args[1..] {
            [_] if !call.origin.shared.host.checks_callers() => {
                return Err(error(
                    "AUTH <password> called without any password configured for the default user. This node has no --tls-dir, so it checks no one",
                ));
            }
            [password] => log_in(session, b"default", password).await?,
            [user, password] => log_in(session, user, password).await?,
            _ => return Err(syntax_error()),
        }
        Ok(OK)
    })
}

/// One word, so that it stays one field of `CLIENT INFO`.
fn name(what: &str, text: &[u8]) -> Answer<Bytes> {
    match text.len() <= MAX_NAME_BYTES && text.iter().all(u8::is_ascii_graphic) {
        true => Ok(Bytes::copy_from_slice(text)),
        false => Err(error(format_args!(
            "{what} cannot contain spaces, newlines or special characters, or pass 256 bytes."
        ))),
    }
}

pub fn hello(session: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let is_resp3 = match call.args.get(1).map(|version| integer(version)) {
            None => session.is_resp3,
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
            log_in(session, user, password).await?;
        }
        session.origin.permit(Level::None, "")?;
        (session.is_resp3, session.name) = (is_resp3, own_name.unwrap_or(session.name.clone()));
        Ok(Reply::map([
            ("server", "ringkeep".into()),
            ("version", VALKEY_VERSION.into()),
            ("proto", (2 + u32::from(is_resp3)).into()),
            ("id", session.id.into()),
            ("mode", "standalone".into()),
            ("role", "master".into()),
            ("modules", Reply::Array(Vec::new())),
        ]))
    })
}

pub fn client(session: &mut Session, call: &Call) -> Answer {
    match (&word(&call.args[1])[..], &call.args[2..]) {
        (b"ID", []) => return Ok(session.id.into()),
        (b"GETNAME", []) => {
            return Ok(Some(session.name.clone()).filter(|name| !name.is_empty()).into());
        }
        (b"INFO", []) => return Ok(Reply::Text(describe(session))),
        (b"SETNAME", [text]) => session.name = name("Client names", text)?,
        (b"SETINFO", [field, text]) => match &word(field)[..] {
            b"LIB-NAME" => session.library[0] = name("lib-name", text)?,
            b"LIB-VER" => session.library[1] = name("lib-ver", text)?,
            _ => return Err(error(format_args!("Unrecognized option '{}'", quote(field)))),
        },
        // No client is ever evicted or redirected, so these hold already.
        (b"NO-EVICT", [mode]) if matches!(&word(mode)[..], b"ON" | b"OFF") => {}
        (b"CAPA", [_, ..]) => {}
        _ => return Err(call.unknown_subcommand()),
    }
    Ok(OK)
}

fn describe(session: &Session) -> String {
    let Session { id, user, origin, .. } = session;
    let [name, library, version] =
        [&session.name, &session.library[0], &session.library[1]].map(|text| quote(text));
    let database =
        (0..DATABASES).find(|&number| namespace_of(number) == origin.namespace).unwrap_or(-1);
    format!(
        "id={id} name={name} db={database} namespace={} watch={} user={user} resp={} lib-name={library} lib-ver={version}\n",
        namespace_or_default(&origin.namespace),
        session.watched.len(),
        2 + u8::from(session.is_resp3),
    )
}
