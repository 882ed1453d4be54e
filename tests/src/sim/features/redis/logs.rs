//! Appends to strings and lists, and reads them, in every way that a client can: alone, in a
//! pipeline, a `MULTI` or a script, after a `WATCH`, and over gRPC.

use ringkeep_proto::v1::{Condition, GetRequest, GetResponse, PutRequest, PutResponse};
use ringkeep_proto::v1::{Operation, condition::Test};
use ringkeep_routing::commit::Shards;

use super::NAMESPACE;
use super::connection::{Connection, Ended, Form};
use super::value::Value;
use crate::history::appends::{Access, Seen};
use crate::history::ledger::Fate;

/// Strings and lists in turn. The first are hot, and share a shard.
const KEYS: [&str; 8] = ["{hot}s", "{hot}l", "{hot}t", "a", "b", "c", "d", "e"];
const HOT_LOGS: usize = 3;
/// Of each item of a string.
const DIGITS: usize = 4;

fn is_list(log: usize) -> bool {
    log % 2 == 1
}

fn append(log: usize, number: usize) -> String {
    format!("{} {} {number:0DIGITS$}", if is_list(log) { "RPUSH" } else { "APPEND" }, KEYS[log])
}

fn read(log: usize, is_whole: bool) -> String {
    match (is_list(log), is_whole) {
        (true, true) => format!("LRANGE {} 0 -1", KEYS[log]),
        (true, false) => format!("LLEN {}", KEYS[log]),
        (false, true) => format!("GET {}", KEYS[log]),
        (false, false) => format!("STRLEN {}", KEYS[log]),
    }
}

fn length(log: usize, reply: &Value) -> usize {
    reply.number() / if is_list(log) { 1 } else { DIGITS }
}

fn items(reply: &Value) -> Vec<u16> {
    let item = |text: &str, at| text[at..at + DIGITS].parse().expect("an item is a number");
    match reply {
        Value::Array(all) => all.iter().flat_map(items).collect(),
        Value::Text(text) => (0..text.len()).step_by(DIGITS).map(|at| item(text, at)).collect(),
        _ => Vec::new(),
    }
}

pub async fn work(connection: Connection) {
    let below = |end| connection.process.below(end);
    let among = if below(2) == 0 { HOT_LOGS } else { KEYS.len() };
    let access = |appends| {
        let mut logs = vec![below(among)];
        for log in (0..below(3)).map(|_| below(among)) {
            logs.extend((!logs.contains(&log)).then_some(log));
        }
        Access { logs, appends }
    };
    let single = |log, appends| Access { logs: vec![log], appends };
    let pipeline = match below(16) {
        0 => return append_directly(&connection, below(among) & !1).await,
        1 => return append_if_unchanged(&connection, access(true)).await,
        2..5 => vec![single(below(HOT_LOGS), true)],
        5 => vec![access(true)],
        6 => vec![access(false)],
        7 => (0..2 + below(3)).map(|_| single(below(KEYS.len()), false)).collect(),
        8..10 => (0..2 + below(3)).map(|_| single(below(KEYS.len()), true)).collect(),
        10 => (0..2 + below(2)).map(|_| access(below(3) > 0)).collect(),
        // It meets every pipeline that is under way.
        11..13 => vec![Access { logs: (0..KEYS.len()).collect(), appends: false }],
        13..15 => {
            (0..KEYS.len()).filter(|&log| !is_list(log)).map(|log| single(log, false)).collect()
        }
        _ => vec![single(below(among), false)],
    };
    run(&connection, &pipeline).await;
}

/// Returns whether all have committed.
async fn run(connection: &Connection, pipeline: &[Access]) -> bool {
    let numbers = connection.shared.borrow_mut().appends.begin(connection.process.now(), pipeline);
    // A writer's replies are stored, and the retry table may be tiny.
    let only_reads = pipeline.iter().all(|access| !access.appends);
    let is_of_a_string = |access: &Access| matches!(access.logs[..], [log] if !is_list(log));
    let are_gets = only_reads && pipeline.len() > 1 && pipeline.iter().all(is_of_a_string);
    let is_whole = are_gets || (only_reads && connection.process.below(2) == 0);
    let unit = |(number, Access { logs, appends }): (usize, &Access)| {
        let command = |&log| if *appends { append(log, number) } else { read(log, is_whole) };
        let is_all = logs.len() == KEYS.len();
        // A script counts as a write, and one of so many commands might read a clock.
        let form = match (are_gets, is_all) {
            (true, _) => Form::Single,
            (_, true) => Form::Exec(Vec::new()),
            _ => connection.any_form(logs.len()),
        };
        (form, logs.iter().map(command).collect())
    };
    let ended = connection.run(numbers.clone().zip(pipeline).map(unit).collect()).await;
    for ((number, access), ended) in numbers.zip(pipeline).zip(&ended) {
        record(connection, number, access, is_whole, ended);
    }
    ended.iter().all(|(fate, _)| matches!(fate, Fate::Committed { .. }))
}

fn record(connection: &Connection, number: usize, access: &Access, is_whole: bool, ended: &Ended) {
    let (history, (fate, replies)) = (&mut connection.shared.borrow_mut().appends, ended);
    history.end(number, *fate);
    for (&log, reply) in access.logs.iter().zip(replies) {
        let seen = match is_whole {
            true => Seen::Items(items(reply)),
            false => Seen::Length(length(log, reply) - usize::from(access.appends)),
        };
        history.saw(number, log, seen);
    }
}

/// Begins an append that must take effect right after what was `seen` of its first log, or not at all.
fn begin_after(connection: &Connection, access: &Access, seen: Seen) -> usize {
    let history = &mut connection.shared.borrow_mut().appends;
    let number = history.begin(connection.process.now(), std::slice::from_ref(access)).start;
    history.saw(number, access.logs[0], seen);
    number
}

async fn append_if_unchanged(connection: &Connection, access: Access) {
    let log = access.logs[0];
    let Some(watched) = connection.watch(KEYS[log]).await else { return };
    let (_, replies) = connection.run_one(Form::Single, vec![read(log, false)]).await;
    let Some(reply) = replies.first() else { return };
    let number = begin_after(connection, &access, Seen::Length(length(log, reply)));
    let commands = access.logs.iter().map(|&log| append(log, number)).collect();
    let ended = connection.run_one(Form::Exec(vec![watched]), commands).await;
    if let Fate::Committed { .. } = ended.0 {
        connection.process.count_path("redis_watches_held");
    }
    record(connection, number, &access, false, &ended);
}

/// Such a write passes a leader's queue of units, and can make their effects stale.
async fn append_directly(connection: &Connection, log: usize) {
    let (namespace, key) = (String::from(NAMESPACE), KEYS[log]);
    let get = GetRequest { namespace: namespace.clone(), key: key.into(), ..Default::default() };
    let (_, Some(outcome)) = connection.call_directly(key, get.into()).await else { return };
    let old = GetResponse::try_from(outcome).expect("a get's outcome").record.unwrap_or_default();
    let text = String::from_utf8_lossy(&old.value);
    let seen = Seen::Items(items(&Value::Text(text.to_string())));
    let number = begin_after(connection, &Access { logs: vec![log], appends: true }, seen);
    let put = Operation::from(PutRequest {
        namespace,
        key: key.into(),
        value: format!("{text}{number:0DIGITS$}").into(),
        condition: Some(Condition { test: Some(Test::Version(old.version)) }),
        ..Default::default()
    });
    let (fate, outcome) = connection.call_directly(key, put).await;
    let has_lost = outcome.is_some_and(|put| PutResponse::try_from(put).is_ok_and(|p| !p.applied));
    connection.shared.borrow_mut().appends.end(number, if has_lost { Fate::Refused } else { fate });
}

/// Appends on one shard, and then on all.
pub async fn recover(connection: Connection) {
    let to_first = |count| [Access { logs: (0..count).collect(), appends: true }];
    if run(&connection, &to_first(HOT_LOGS)).await && run(&connection, &to_first(KEYS.len())).await
    {
        connection.shared.borrow_mut().has_recovered = true;
    }
}

pub async fn read_last(connection: Connection) {
    let reads = (0..KEYS.len()).map(|log| read(log, true)).collect();
    if let (Fate::Committed { .. }, logs) = connection.run_one(Form::Exec(Vec::new()), reads).await
    {
        connection.shared.borrow_mut().last_logs = Some(logs.iter().map(items).collect());
    }
}
