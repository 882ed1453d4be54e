//! Lua scripts. One runs on a draft like any command, so only its effects are replicated, and one
//! that is stopped changes nothing.

mod cjson;
mod convert;
mod library;
mod pattern;
mod sandbox;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use ringkeep_proto::v1::Level;
use ringkeep_routing::panics::{Panicked, contain};

use self::sandbox::Sandbox;
use crate::call::{Answer, Call, Stop, error, quote, word};
use crate::draft::Draft;
use crate::engine::run_call;
use crate::reply::{OK, Reply};
use crate::session::Session;
use crate::table;

const MAX_SCRIPT_BYTES: usize = 1 << 20;
const CACHE_BYTES: u64 = 32 << 20;

/// This node's scripts, by their SHA-1. A client that finds one gone sends it again.
pub struct Scripts(Cache<Vec<u8>, Bytes, BySize>);

#[derive(Clone)]
struct BySize;

impl Weighter<Vec<u8>, Bytes> for BySize {
    fn weight(&self, _: &Vec<u8>, source: &Bytes) -> u64 {
        256 + source.len() as u64
    }
}

impl Default for Scripts {
    fn default() -> Self {
        let options = quick_cache::OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(1_024)
            .weight_capacity(CACHE_BYTES)
            .build();
        Self(Cache::with_options(
            options.expect("valid options"),
            BySize,
            Default::default(),
            Default::default(),
        ))
    }
}

impl Scripts {
    fn get(&self, sha: &[u8]) -> Option<Bytes> {
        self.0.get(&sha.get(..40).filter(|_| sha.len() == 40)?.to_ascii_lowercase())
    }

    fn insert(&self, source: &[u8]) -> String {
        let sha = sha1(source);
        if self.get(sha.as_bytes()).is_none() {
            self.0.insert(sha.clone().into(), Bytes::copy_from_slice(source));
        }
        sha
    }
}

fn sha1(text: &[u8]) -> String {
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

pub fn eval(draft: &mut Draft, call: &Call) -> Answer {
    let (scripts, is_by_sha) =
        (&call.origin.shared.scripts, call.command.name.starts_with("evalsha"));
    let missing = || Stop::Refused("NOSCRIPT No matching script.".into());
    if is_by_sha && call.args[1].len() != 40 {
        return Err(missing());
    }
    let count =
        usize::try_from(call.integer(2)?).map_err(|_| error("Number of keys can't be negative"))?;
    let arguments = call.args[3..].split_at_checked(count);
    let (keys, argv) =
        arguments.ok_or_else(|| error("Number of keys can't be greater than number of args"))?;
    let source = if is_by_sha {
        scripts.get(&call.args[1]).ok_or_else(missing)?
    } else {
        call.args[1].clone()
    };
    let (lua, may_write) = parse(&source)?;
    let may_write = may_write && call.command.level == Level::Write;

    let sandbox = Sandbox::new()?;
    let function = sandbox.compile(lua)?;
    if !is_by_sha {
        scripts.insert(&source);
    }
    sandbox.run(function, keys, argv, |args| {
        let waited = draft.waited;
        let reply = run_from_script(draft, args, call, may_write);
        (reply, draft.waited - waited)
    })
}

fn run_from_script(draft: &mut Draft, args: Vec<Bytes>, script: &Call, may_write: bool) -> Answer {
    let call = table::call(args, Arc::clone(&script.origin))?;
    let name = call.command.name;
    if call.command.on_draft().is_none() || name.starts_with("eval") {
        return Err(error(format_args!("the command '{name}' is not allowed from script")));
    }
    if call.command.level == Level::Write && !may_write && name != "publish" {
        return Err(error("Write commands are not allowed from read-only scripts."));
    }
    run_call(draft, &call)
}

pub fn script(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let shared = &call.origin.shared;
        match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"LOAD", [source]) => {
                let (_turn, own) = (shared.threads.acquire().await, source.clone());
                let compiled = tokio::task::spawn_blocking(move || {
                    contain(|| Sandbox::new()?.compile(parse(&own)?.0).map(drop))
                });
                compiled.await.map_err(error)?.map_err(Panicked::refusal)??;
                Ok(shared.scripts.insert(source).into())
            }
            (b"EXISTS", shas @ [_, ..]) => {
                Ok(Reply::bulks(shas.iter().map(|sha| shared.scripts.get(sha).is_some())))
            }
            (b"FLUSH", options) => {
                crate::commands::server::check_flush_mode(options)?;
                call.origin.permit(Level::Write, &call.origin.namespace)?;
                shared.scripts.0.clear();
                Ok(OK)
            }
            (b"KILL", []) => {
                Err(Stop::Refused("NOTBUSY Each script is stopped by itself after 2 s.".into()))
            }
            _ => Err(call.unknown_subcommand()),
        }
    })
}
