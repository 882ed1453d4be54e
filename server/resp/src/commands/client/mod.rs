//! `CLIENT`: what a connection says of itself, and asks of others.

pub mod list;
mod tracking;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_commands::reply::{OK, Reply};

use crate::call::{Answer, Call, error, quote, syntax_error, word};
use crate::context::{ClientContext, Silence};

const MAX_NAME_BYTES: usize = 256;

/// One word, so that it stays one field of `CLIENT INFO`.
pub fn name(what: &str, text: &[u8]) -> Answer<Bytes> {
    match text.len() <= MAX_NAME_BYTES && text.iter().all(u8::is_ascii_graphic) {
        true => Ok(Bytes::copy_from_slice(text)),
        false => Err(error(format_args!(
            "{what} cannot contain spaces, newlines or special characters, or pass 256 bytes."
        ))),
    }
}

pub fn client(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"ID", []) => return Ok(context.client().id.into()),
            (b"GETNAME", []) => {
                return Ok(Some(context.name.clone()).filter(|name| !name.is_empty()).into());
            }
            (b"INFO", []) => {
                return Ok(Reply::Text(list::describe(&call.origin.shared, context.client())));
            }
            (b"LIST", filters) => return list::list(context, &call, filters).await,
            (b"KILL", filters @ [_, ..]) => return list::kill(context, &call, filters).await,
            (b"UNBLOCK", [id, reason @ ..]) => return list::unblock(&call, id, reason).await,
            (b"TRACKING", [mode, options @ ..]) => {
                tracking::set(context, &call, mode, options).await?
            }
            (b"CACHING", [choice]) => tracking::opt(context, choice)?,
            (b"TRACKINGINFO", []) => return Ok(tracking::describe(context)),
            (b"GETREDIR", []) => return Ok(tracking::redirect_of(context).into()),
            (b"REPLY", [mode]) => {
                context.silence = match (&word(mode)[..], context.silence) {
                    (b"ON", _) => Silence::For(0),
                    (b"OFF", _) | (b"SKIP", Silence::Lasting) => Silence::Lasting,
                    // Its own reply, and the next.
                    (b"SKIP", _) => Silence::For(2),
                    _ => return Err(syntax_error()),
                }
            }
            (b"SETNAME", [text]) => context.name = name("Client names", text)?,
            (b"SETINFO", [field, text]) => match &word(field)[..] {
                b"LIB-NAME" => context.library[0] = name("lib-name", text)?,
                b"LIB-VER" => context.library[1] = name("lib-ver", text)?,
                _ => return Err(error(format_args!("Unrecognized option '{}'", quote(field)))),
            },
            // No client is ever evicted or redirected, so these hold already.
            (b"NO-EVICT", [mode]) if matches!(&word(mode)[..], b"ON" | b"OFF") => {}
            (b"CAPA", [_, ..]) => {}
            _ => return Err(call.unknown_subcommand()),
        }
        Ok(OK)
    })
}
