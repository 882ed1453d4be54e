//! The scripts that this node knows by their SHA-1. A client that finds one gone sends it again.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use ringkeep_commands::families::keyspace::check_flush_mode;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_commands::script::{MAX_SCRIPT_BYTES, check, sha1};
use ringkeep_proto::v1::Level;
use ringkeep_routing::panics::{Panicked, contain};

use crate::call::{Answer, Call, Stop, word};
use crate::session::Session;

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
        let mut sha: [u8; 40] = sha.try_into().ok()?;
        sha.make_ascii_lowercase();
        self.0.get(&sha[..])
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

pub fn script(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let shared = &call.origin.shared;
        match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"LOAD", [source]) => {
                let own = source.clone();
                let checked = shared.on_thread(move || contain(|| check(&own))).await?;
                checked.map_err(Panicked::refusal)??;
                shared.scripts.insert(source);
                Ok(sha1(source).into())
            }
            (b"EXISTS", shas @ [_, ..]) => {
                Ok(Reply::bulks(shas.iter().map(|sha| shared.scripts.get(sha).is_some())))
            }
            (b"FLUSH", options) => {
                check_flush_mode(options)?;
                call.origin.permit(Level::Write, &call.namespace)?;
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
