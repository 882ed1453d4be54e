//! Runs Redis commands over the gRPC API, with the code of the Redis port. Only that code knows what
//! the pages of a sorted set, a stream or a bitmap mean.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use redis::{Arg, Cmd, FromRedisValue};
use ringkeep_client::Client;
use ringkeep_commands::Unit;
use ringkeep_commands::call::Call;
use ringkeep_commands::dispatch::{Node, across_shards, watch};
use ringkeep_commands::draft::{Draft, Key, Pace, Publication};
use ringkeep_commands::reply::Reply;
use ringkeep_commands::table::Run;
use ringkeep_proto::v1::Error;
use ringkeep_routing::WireClient;

use super::part_reader::{Ask, unless_gone};
use crate::failure::{Failure, Result};

pub struct Commands<'a>(pub &'a Client);

impl Node for Commands<'_> {
    type Shards = WireClient;

    fn shards(&self) -> &WireClient {
        self.0.wire()
    }

    fn timeout(&self) -> Duration {
        self.0.wire().timeout()
    }

    fn cluster_time_us(&self) -> u64 {
        super::now_us()
    }

    /// A cluster at a lower one refuses what it cannot store.
    fn feature_level(&self) -> u32 {
        ringkeep_proto::FEATURE_LEVEL
    }

    async fn publish(&self, _: Publication) {}

    async fn run_long<T: Send + 'static>(
        &self,
        work: impl FnOnce(bool) -> T + Send + 'static,
    ) -> std::result::Result<T, Error> {
        tokio::task::spawn_blocking(|| work(true)).await.map_err(|_| Error::stopping())
    }
}

fn call_of(command: &Cmd, namespace: &str) -> Call {
    let args = command.args_iter().filter_map(|arg| match arg {
        Arg::Simple(bytes) => Some(Bytes::copy_from_slice(bytes)),
        Arg::Cursor => None,
    });
    Call::new(args.collect(), namespace.into(), None).expect("the command is well formed")
}

/// Runs commands on a key that is absent, and on no cluster. Returns the errors among their replies.
pub fn rehearse(key: &Bytes, commands: &[Cmd]) -> Vec<String> {
    let mut draft = Draft::new(0);
    (draft.pace, draft.now_us) = (Pace::Long, super::now_us());
    draft.delete(Key { namespace: "".into(), name: key.clone() });
    let refusal = |command| {
        let call = call_of(command, "");
        let Run::Draft(run) = call.command.run else { return None };
        let Err(stop) = run(&mut draft, &call) else { return None };
        if let Reply::Error(text) = stop.into() { Some(text) } else { None }
    };
    let mut errors: Vec<_> = commands.iter().filter_map(refusal).collect();
    errors.extend(draft.take_transaction().validate_large().err().map(|error| error.message));
    errors
}

impl Commands<'_> {
    async fn run(&self, unit: Unit) -> Reply {
        across_shards(self, vec![unit]).await.replies.swap_remove(0)
    }

    /// Runs the commands as one. With `needs_key`, it does nothing if the key is absent.
    pub async fn write(&mut self, key: &Bytes, commands: &[Cmd], needs_key: bool) -> Result<()> {
        let namespace = self.0.namespace();
        loop {
            let mut watched = Vec::new();
            if needs_key {
                let own = Key { namespace: namespace.into(), name: key.clone() };
                watched.push(watch(self, own).await?);
                if self.ask_if_there(&Cmd::exists(&key[..])).await? != Some(true) {
                    return Ok(());
                }
            }
            let calls = commands.iter().map(|command| call_of(command, namespace)).collect();
            let replies = match self.run(Unit::Exec { calls, watched }).await {
                Reply::NilArray => continue,
                Reply::Array(replies) => replies,
                error => vec![error],
            };
            return replies.into_iter().try_for_each(|reply| match reply {
                Reply::Error(text) => Err(Failure::other(text)),
                _ => Ok(()),
            });
        }
    }
}

impl Ask for Commands<'_> {
    async fn ask_if_there<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<Option<T>> {
        let mut bytes = BytesMut::new();
        self.run(Unit::Single(call_of(command, self.0.namespace())))
            .await
            .encode(&mut bytes, false);
        let parsed = redis::parse_redis_value(&bytes).and_then(unless_gone);
        parsed.map_err(|error| Failure::other(error.to_string()))
    }
}
