//! Operations and outcomes in a few words, for traces.

use std::fmt;

use ringkeep_proto::v1::{Operation, Outcome, Record, operation, outcome};

use super::Event;

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (called, returned) = (self.called.as_secs_f64(), self.returned.as_secs_f64());
        let (operation, outcome) =
            (describe_operation(&self.operation), describe_outcome(&self.outcome));
        write!(f, "{called:.6}..{returned:.6} client {}: {operation} -> {outcome}", self.client)
    }
}

fn optional(label: &str, part: Option<impl fmt::Debug>) -> String {
    part.map_or(String::new(), |part| format!(" {label}{part:?}"))
}

fn list<T>(items: &[T], describe: impl Fn(&T) -> String) -> String {
    format!("[{}]", items.iter().map(describe).collect::<Vec<_>>().join("; "))
}

pub fn describe_operation(operation: &Operation) -> String {
    use operation::Kind::*;
    let key = operation.key().map(|(_, key)| key.escape_ascii().to_string()).unwrap_or_default();
    match &operation.kind {
        Some(Get(get)) => format!("get {key} {:?}", get.consistency()),
        Some(Put(put)) => {
            let test = optional("if ", put.condition.as_ref().and_then(|c| c.test.as_ref()));
            format!("put {key} {}{}{test}", put.value.escape_ascii(), optional("", put.expiry))
        }
        Some(Delete(_)) => format!("delete {key}"),
        Some(Increment(add)) => {
            format!("add {key} {}{}", add.delta, optional("ttl ", add.initial_ttl_ms))
        }
        Some(SetTtl(set)) => format!("set-ttl {key} {:?}", set.ttl_ms),
        Some(Txn(txn)) => format!(
            "if {} then {} else {}",
            list(&txn.guards, |g| format!("{} {:?}", g.key.escape_ascii(), g.condition)),
            list(&txn.success, describe_operation),
            list(&txn.failure, describe_operation)
        ),
        Some(ScanShard(scan)) => format!("scan {}", scan.prefix.escape_ascii()),
        Some(DeletePrefix(delete)) => format!("delete-prefix {}", delete.prefix.escape_ascii()),
        Some(other) => format!("{other:?}"),
        None => "nothing".into(),
    }
}

fn record(record: &Option<Record>) -> String {
    record.as_ref().map_or("none".into(), |record| {
        format!(
            "{} v{}{}",
            record.value.escape_ascii(),
            record.version,
            optional("ttl ", record.ttl_ms)
        )
    })
}

pub fn describe_outcome(outcome: &Outcome) -> String {
    use outcome::Kind::*;
    match &outcome.kind {
        Some(Get(get)) => record(&get.record),
        Some(Put(put)) => {
            format!("{} v{}, previous {}", put.applied, put.version, record(&put.previous))
        }
        Some(Delete(delete)) => {
            format!("{}, previous {}", delete.deleted, record(&delete.previous))
        }
        Some(Increment(add)) => format!("{} v{}", add.value, add.version),
        Some(SetTtl(set)) => format!("{} v{}", set.applied, set.version),
        Some(Txn(txn)) => format!("{} {}", txn.succeeded, list(&txn.outcomes, describe_outcome)),
        Some(ScanShard(page)) => {
            list(&page.items, |i| format!("{} {}", i.key.escape_ascii(), record(&i.record)))
        }
        Some(DeletePrefix(_)) => "done".into(),
        Some(Error(error)) => format!("{:?}: {error}", error.code()),
        Some(other) => format!("{other:?}"),
        None => "nothing".into(),
    }
}
