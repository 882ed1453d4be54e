//! Lua scripts. One runs on a draft like any command, so only its effects are replicated, and one
//! that is stopped changes nothing. That also lets a script be tried briefly first, and be run again
//! on a thread of its own if it turns out long.

mod bit;
mod cjson;
mod cmsgpack;
mod convert;
pub mod functions;
mod json;
mod library;
mod limits;
mod pattern;
mod sandbox;
mod structs;

use bytes::Bytes;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use ringkeep_proto::v1::Level;

use self::sandbox::{Entry, Sandbox};
use crate::call::{Answer, Call, Stop, error, quote};
use crate::draft::{Draft, Pace};
use crate::table::{Named, Run};
use crate::unit::{MaybeSource, run_call};

pub const MAX_SCRIPT_BYTES: usize = 1 << 20;

pub fn sha1(text: &[u8]) -> String {
    digest(&SHA1_FOR_LEGACY_USE_ONLY, text)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// The Lua without its `#!` line, and whether that allows writes.
fn parse(source: &[u8]) -> Answer<(&[u8], bool)> {
    if source.len() > MAX_SCRIPT_BYTES {
        return Err(error("the script is past the limit of 1 MiB"));
    }
    let Some(rest) = source.strip_prefix(b"#!") else { return Ok((source, true)) };
    let (line, lua) = rest.split_at(
        rest.iter()
            .position(|&byte| byte == b'\n')
            .ok_or_else(|| error("Invalid script shebang"))?,
    );
    let mut words = line
        .trim_ascii()
        .split(|&byte| matches!(byte, b' ' | b',' | b'='))
        .filter(|word| !word.is_empty());
    if words.next() != Some(b"lua") {
        return Err(error(format_args!("Unexpected engine in script shebang: {}", quote(line))));
    }
    words.try_fold((lua, true), |(lua, may_write), word| match word {
        b"no-writes" => Ok((lua, false)),
        b"flags" | b"allow-oom" | b"allow-stale" | b"no-cluster" | b"allow-cross-slot-keys" => {
            Ok((lua, may_write))
        }
        other => Err(error(format_args!("Unexpected flag in script shebang: {}", quote(other)))),
    })
}

/// Refuses a script that does not compile. That can take long.
pub fn check(source: &[u8]) -> Answer<()> {
    Sandbox::with(Pace::Long, |sandbox| sandbox.compile(parse(source)?.0).map(drop))
}

pub(crate) fn eval(draft: &mut Draft, call: &Call, mut source: MaybeSource) -> Answer {
    let is_function = matches!(call.command.run, Run::Script(Named::Function));
    let missing = || match is_function {
        true => error("Function not found"),
        false => Stop::Refused("NOSCRIPT No matching script.".into()),
    };
    if call.script.is_none() && (is_function || call.args[1].len() != 40) {
        return Err(missing());
    }
    let count =
        usize::try_from(call.integer(2)?).map_err(|_| error("Number of keys can't be negative"))?;
    let arguments = call.args[3..].split_at_checked(count);
    let (keys, argv) =
        arguments.ok_or_else(|| error("Number of keys can't be greater than number of args"))?;
    let source_text = call.script.as_ref().ok_or_else(missing)?;
    let (lua, may_write) =
        if is_function { (functions::parse(source_text)?.1, true) } else { parse(source_text)? };
    let may_write = may_write && call.command.level == Level::Write;
    let entry = if is_function {
        Entry::Function { name: &call.args[1], may_write }
    } else {
        Entry::Script
    };

    // Otherwise it would be run again for each of them.
    if source.is_none() && draft.fetches() == 0 && count > 0 {
        (3..3 + count).for_each(|at| draft.ask_for(&call.key(at)));
        if draft.has_wants() {
            return Err(Stop::Miss);
        }
    }
    Sandbox::with(draft.pace, |sandbox| {
        let function = sandbox.compile(lua)?;
        let answer = sandbox.run((function, entry), keys, argv, |args| {
            let waited = draft.waited;
            let reply = call_from_script(args, call, may_write)
                .and_then(|call| run_call(draft, &call, source.as_deref_mut()));
            (reply, draft.waited - waited)
        });
        draft.afford(sandbox.work_items()).and(answer)
    })
}

fn call_from_script(args: Vec<Bytes>, script: &Call, may_write: bool) -> Answer<Call> {
    let call = Call::new(args, script.namespace.clone(), script.connection.clone())?;
    let call = Call { classes: script.classes, ..call };
    let command = call.command;
    script.permit(command.level, &call.namespace)?;
    if !matches!(command.run, Run::Draft(_)) {
        return Err(error(format_args!(
            "the command '{}' is not allowed from script",
            command.name
        )));
    }
    if command.level == Level::Write && !may_write && !command.writes_no_key {
        return Err(error("Write commands are not allowed from read-only scripts."));
    }
    Ok(call)
}
