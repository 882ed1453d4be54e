//! The scripts that this node knows by their SHA-1. It asks the other nodes for one that it lacks, and
//! a client that finds it gone from all sends it again.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use ringkeep_commands::families::keyspace::check_flush_mode;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_commands::script::{MAX_SCRIPT_BYTES, check, sha1};
use ringkeep_commands::table::{Named, Run};
use ringkeep_proto::v1::Level;
use ringkeep_routing::panics::{Panicked, contain};

use crate::call::{Answer, Call, Origin, Stop, word};
use crate::context::ClientContext;
use crate::questions::Question;
use crate::{Shared, table};

const SHA1_DIGITS: usize = 40;
const CACHE_BYTES: u64 = 32 << 20;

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
    pub fn get(&self, sha: &[u8]) -> Option<Bytes> {
        let mut sha: [u8; SHA1_DIGITS] = sha.try_into().ok()?;
        sha.make_ascii_lowercase();
        self.0.get(&sha[..])
    }

    pub fn clear(&self) {
        self.0.clear();
    }

    pub fn insert(&self, source: &[u8]) {
        if source.len() <= MAX_SCRIPT_BYTES
            && let sha = sha1(source)
            && self.get(sha.as_bytes()).is_none()
        {
            self.0.insert(sha.into(), Bytes::copy_from_slice(source));
        }
    }
}

/// Returns whether the node now has it.
async fn fetch(shared: &Shared, sha: &Bytes) -> Answer<bool> {
    if sha.len() == SHA1_DIGITS && shared.scripts.get(sha).is_none() {
        let answers = shared.host.ask(Question::Script(sha.clone()).encode()).await?;
        answers.iter().flatten().take(1).for_each(|source| shared.scripts.insert(source));
    }
    Ok(shared.scripts.get(sha).is_some())
}

/// Brings the node up to date for a request that names a script or a function. `None` if there is no need.
pub fn find_code(origin: &Arc<Origin>, args: &[Bytes]) -> Option<BoxFuture<'static, Answer<()>>> {
    // Any such request has a name and a count of keys, and most others end here.
    args.get(2)
        .filter(|count| count.len() <= 7 && count.first().is_some_and(u8::is_ascii_digit))?;
    let Run::Script(named) = table::find(&args[0])?.command.run else { return None };
    let is_needed = match named {
        Named::Source => false,
        Named::Sha1 => origin.shared.scripts.get(&args[1]).is_none(),
        Named::Function => true,
    };
    if !is_needed || origin.permit(Level::Read, &origin.namespace).is_err() {
        return None;
    }
    let (shared, name) = (origin.shared.clone(), args[1].clone());
    Some(Box::pin(async move {
        match named {
            Named::Function => super::functions::refresh(&shared).await.map(drop),
            _ => fetch(&shared, &name).await.map(drop),
        }
    }))
}

pub fn script(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let shared = &call.origin.shared;
        match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"LOAD", [source]) => {
                let own = source.clone();
                let checked = shared.on_thread(move || contain(|| check(&own))).await?;
                checked.map_err(Panicked::refusal)??;
                shared.host.ask(Question::KeepScript(source.clone()).encode()).await?;
                Ok(sha1(source).into())
            }
            (b"EXISTS", shas @ [_, ..]) => {
                let mut found = Vec::new();
                for sha in shas {
                    found.push(fetch(shared, sha).await?);
                }
                Ok(Reply::bulks(found))
            }
            (b"FLUSH", options) => {
                check_flush_mode(options)?;
                call.origin.permit(Level::Write, &call.namespace)?;
                shared.host.ask(Question::ForgetScripts.encode()).await?;
                Ok(OK)
            }
            (b"KILL", []) => {
                Err(Stop::Refused("NOTBUSY Each script is stopped by itself after 2 s.".into()))
            }
            _ => Err(call.unknown_subcommand()),
        }
    })
}
