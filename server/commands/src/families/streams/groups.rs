//! `XGROUP`.

use bytes::Bytes;

use super::id::Id;
use super::stream::{Group, Stream, no_group};
use crate::call::{Answer, Call, Stop, error, parse_integer, unknown_option, word};
use crate::draft::Draft;
use crate::reply::OK;

/// Of `CREATE` and `SETID`: whether to make the stream, and how many entries the group has read.
fn parse_options(mut args: &[Bytes], may_make: bool) -> Answer<(bool, Option<u64>)> {
    let (mut makes, mut entries_read) = (false, None);
    while let [option, rest @ ..] = args {
        match (&word(option)[..], rest) {
            (b"MKSTREAM", _) if may_make => (makes, args) = (true, rest),
            (b"ENTRIESREAD", [count, rest @ ..]) => match parse_integer(count)? {
                ..-1 => return Err(error("value for ENTRIESREAD must be positive or -1")),
                count => (entries_read, args) = (u64::try_from(count).ok(), rest),
            },
            _ => return Err(unknown_option(option)),
        }
    }
    Ok((makes, entries_read))
}

pub fn xgroup(draft: &mut Draft, call: &Call) -> Answer {
    let (subcommand, name) = (word(&call.args[1]), &call.args[3]);
    let (makes, entries_read) =
        parse_options(call.args.get(5..).unwrap_or_default(), subcommand == b"CREATE")?;
    let mut stream = Stream::load(draft, call.key(2))?;
    if !stream.exists() && !makes {
        return Err(error(
            "The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use the \
             MKSTREAM option to create an empty stream automatically.",
        ));
    }
    let placed = |stream: &Stream, mut group: Group, parse: fn(&[u8]) -> Answer<Id>| {
        let id = &call.args[4];
        group.set_last_id(if id == "$" { stream.summary.last_id() } else { parse(id)? });
        group.entries_read = entries_read;
        Answer::Ok(group)
    };
    let reply = match (&subcommand[..], stream.group(draft, name)?) {
        (b"CREATE", known) => {
            let group = stream.new_group();
            let group = placed(&stream, group, Id::parse)?;
            if known.is_some() {
                return Err(Stop::Refused("BUSYGROUP Consumer Group name already exists".into()));
            }
            stream.put_group(draft, name, &group).map(|()| OK)?
        }
        (b"DESTROY", None) => false.into(),
        (b"DESTROY", Some(group)) => {
            stream.remove_group(draft, name, &group).map(|()| true.into())?
        }
        (_, None) => return Err(no_group(stream.key(), name)),
        (b"SETID", Some(group)) => {
            let group = placed(&stream, group, |text| Id::parse_bound(text, 0))?;
            stream.put_group(draft, name, &group).map(|()| OK)?
        }
        (b"DELCONSUMER", Some(group)) => {
            stream.remove_consumer(draft, &group, &call.args[4])?.into()
        }
        (_, Some(group)) => {
            let is_new = stream.consumer(draft, &group, &call.args[4])?.is_none();
            if is_new {
                let consumer = stream.new_consumer(draft);
                stream.put_consumer(draft, &group, &call.args[4], &consumer)?;
            }
            is_new.into()
        }
    };
    stream.save(draft).map(|()| reply)
}
