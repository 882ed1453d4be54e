//! `SLOWLOG`: this node's slow commands. Each user sees those of the namespaces that it may read.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_commands::draft::Namespace;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_proto::rights::EVERYTHING;
use ringkeep_proto::v1::Level;

use crate::call::{Answer, Call, at_least, word};
use crate::context::ClientContext;
use crate::lock;
use crate::table::Row;

/// These four are Valkey's defaults.
pub const SLOWER_THAN: Duration = Duration::from_millis(10);
pub const MAX_ENTRIES: usize = 128;
const MAX_ARGS: usize = 32;
const MAX_ARG_BYTES: usize = 128;

#[derive(Default)]
pub struct SlowLog(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    next_id: u64,
    /// Newest first.
    all: VecDeque<(Namespace, Reply)>,
}

/// What is kept of a command while it runs, in case it is slow.
pub struct Running {
    row: &'static Row,
    args: Vec<Bytes>,
    arg_count: usize,
    namespace: Namespace,
}

impl Running {
    pub fn new(row: &'static Row, call: &ringkeep_commands::call::Call) -> Self {
        let args = call.args[..call.args.len().min(MAX_ARGS)].to_vec();
        Self { row, args, arg_count: call.args.len(), namespace: call.namespace.clone() }
    }

    /// `others` ran together with it.
    pub fn end(self, context: &ClientContext, took: Duration, others: usize) {
        if took < SLOWER_THAN {
            return;
        }
        let Self { row, args, arg_count, namespace } = self;
        let keys = Vec::from_iter(row.command.keys(&args));
        let show = |(at, arg): (usize, &Bytes)| match arg.len().saturating_sub(MAX_ARG_BYTES) {
            _ if keys.contains(&at) => {
                ringkeep_proto::redact(&namespace, arg, MAX_ARG_BYTES).into_owned()
            }
            0 => arg.to_vec(),
            more => [&arg[..MAX_ARG_BYTES], format!("... ({more} more bytes)").as_bytes()].concat(),
        };
        let shown = row.without_secrets(&args);
        let mut shown: Vec<Reply> =
            shown.iter().enumerate().map(|one| Bytes::from(show(one)).into()).collect();
        for (count, what) in [(arg_count - args.len(), "arguments"), (others, "pipelined commands")]
        {
            shown.extend((count > 0).then(|| format!("... ({count} more {what})").into()));
        }
        let shared = &context.origin.shared;
        let mut entries = lock(&shared.slow_log.0);
        let entry = vec![
            entries.next_id.into(),
            (shared.host.cluster_time_us() / 1_000_000).into(),
            (took.as_micros() as u64).into(),
            Reply::Array(shown),
            context.client().address().into(),
            context.name.clone().into(),
        ];
        entries.next_id += 1;
        entries.all.truncate(MAX_ENTRIES - 1);
        entries.all.push_front((namespace, Reply::Array(entry)));
    }
}

pub fn slowlog(_: &mut ClientContext, call: &Call) -> Answer {
    let mut entries = lock(&call.origin.shared.slow_log.0);
    let visible =
        entries.all.iter().filter(|(own, _)| call.origin.permit(Level::Read, own).is_ok());
    let visible = visible.map(|(_, entry)| entry.clone());
    match (&word(&call.args[1])[..], &call.args[2..]) {
        (b"GET", []) => Ok(Reply::bulks(visible.take(10))),
        (b"GET", [count]) => {
            let count = at_least(-1, count, "count should be greater than or equal to -1")?;
            Ok(Reply::bulks(visible.take(count as usize)))
        }
        (b"LEN", []) => Ok(visible.count().into()),
        (b"RESET", []) => {
            call.origin.permit(Level::Admin, EVERYTHING)?;
            entries.all.clear();
            Ok(OK)
        }
        _ => Err(call.unknown_subcommand()),
    }
}

/// As Valkey answers while its latency monitor is off, which is its default. Exporters ask at each scrape.
pub fn latency(_: &mut ClientContext, call: &Call) -> Answer {
    match (&word(&call.args[1])[..], &call.args[2..]) {
        (b"LATEST", []) | (b"HISTORY", [_]) => Ok(Reply::Array(Vec::new())),
        _ => Err(call.unknown_subcommand()),
    }
}
