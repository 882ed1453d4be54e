//! Checks what clients of a [`Workload`](crate::workload::Workload) saw.
//!
//! Linearizability is decided by porcupine, against [`model`]. A refused call must have had no
//! effect, so it is left out. A write with an unknown outcome stays open for ever.
//!
//! [`ledger`] and [`appends`] check transactions on several keys instead.

pub mod appends;
mod describe;
pub mod ledger;
mod model;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use porcupine_rs::CheckResult;
use ringkeep_proto::v1::{
    Consistency, ErrorCode, Operation, Outcome, operation, outcome, put_request::Expiry,
};

pub use self::describe::{describe_operation, describe_outcome};
use self::model::{CheckedEvent, Family};
use crate::workload::split_key;

/// A history that takes longer than this to decide fails. Only an illegal one comes close.
const PATIENCE: Duration = Duration::from_secs(60);
/// Most writes with an unknown outcome take effect within this time of their caller's giving up, or never.
const USUAL_LATENESS: Duration = Duration::from_secs(2);
const SHOWN_EVENTS: usize = 25;

#[derive(Debug)]
pub struct Event {
    pub client: usize,
    pub operation: Operation,
    pub outcome: Outcome,
    pub called: Duration,
    pub returned: Duration,
}

#[derive(Default)]
pub struct History {
    events: Vec<Arc<Event>>,
    /// Set after a cold start beside a wrong wall clock, when keys may outlive their TTLs.
    pub expiry_may_be_late: bool,
    /// A write may then be refused for good, and must have had no effect.
    pub disks_may_fill: bool,
}

impl History {
    pub fn push(&mut self, event: Event) {
        self.events.push(Arc::new(event));
    }

    pub fn acknowledged(&self) -> usize {
        self.events.iter().filter(|event| event.outcome.error().is_none()).count()
    }

    pub fn check(&self) -> Result<(), String> {
        let mut families: BTreeMap<_, Vec<porcupine_rs::Operation<Family>>> = BTreeMap::new();
        for event in &self.events {
            let code = event.outcome.error().map(|error| error.code());
            let unknown = code.is_some_and(|code| code.is_ambiguous());
            let read = event.operation.read_consistency();
            let is_for_space =
                self.disks_may_fill && read.is_none() && code == Some(ErrorCode::NamespaceFull);
            let is_final = code.is_some_and(|code| code.is_final());
            if (is_final && !is_for_space) || (unknown && read.is_some()) {
                return Err(format!("a call ended as it never should: {event}"));
            }
            if (code.is_none() || unknown) && read != Some(Consistency::Local) {
                families.entry(family(&event.operation)).or_default().push(
                    porcupine_rs::Operation {
                        client_id: None,
                        call_time: event.called.as_nanos() as i64,
                        return_time: if unknown {
                            i64::MAX
                        } else {
                            event.returned.as_nanos() as i64
                        },
                        op: CheckedEvent {
                            event: event.clone(),
                            unknown,
                            may_be_lost: false,
                            expiry_may_be_late: self.expiry_may_be_late,
                        },
                        metadata: None,
                    },
                );
            }
        }
        families.values_mut().try_for_each(|steps| check_family(steps))?;
        self.check_local_reads()
    }

    /// A local read may be stale. But if it shows a put's version, it has that put's value, and
    /// that put has not expired.
    fn check_local_reads(&self) -> Result<(), String> {
        let mut puts = HashMap::new();
        for event in &self.events {
            if let (Some(operation::Kind::Put(put)), Some(outcome::Kind::Put(done))) =
                (&event.operation.kind, &event.outcome.kind)
                && done.applied
            {
                puts.insert((event.operation.key(), done.version), (put, event));
            }
        }
        for read in &self.events {
            let Some(outcome::Kind::Get(get)) = &read.outcome.kind else { continue };
            let Some(record) = &get.record else { continue };
            let Some((put, write)) = puts.get(&(read.operation.key(), record.version)) else {
                continue;
            };
            let expired = matches!(put.expiry, Some(Expiry::TtlMs(ms)) if {
                let ttl = Duration::from_millis(ms);
                !self.expiry_may_be_late && read.called > write.returned + ttl + model::tolerance(ttl)
            });
            if expired || record.value != put.value {
                return Err(format!("a read shows an expired or wrong value:\n{write}\n{read}"));
            }
        }
        Ok(())
    }
}

fn family(operation: &Operation) -> (&str, Bytes) {
    let (namespace, key) = match &operation.kind {
        Some(operation::Kind::ScanShard(scan)) => return (&scan.namespace, scan.prefix.clone()),
        Some(operation::Kind::DeletePrefix(delete)) => {
            return (&delete.namespace, delete.prefix.clone());
        }
        Some(operation::Kind::Txn(txn)) => {
            txn.touches().next().map(|touch| (touch.namespace, touch.key))
        }
        _ => operation.key(),
    }
    .expect("the workload's operations have keys");
    (namespace, split_key(key).0)
}

/// Whether the history is legal even if no write takes effect unusually late. That allows less than
/// the model does, and spares a search that doubles with each write that stays open.
fn is_legal_without_late_writes(steps: &[porcupine_rs::Operation<Family>]) -> bool {
    let mut steps = steps.to_vec();
    for step in steps.iter_mut().filter(|step| step.op.unknown) {
        step.return_time = (step.op.event.returned + USUAL_LATENESS).as_nanos() as i64;
        step.op.may_be_lost = true;
    }
    porcupine_rs::check_operations_timeout(&steps, PATIENCE) == CheckResult::Ok
}

fn check_family(steps: &mut [porcupine_rs::Operation<Family>]) -> Result<(), String> {
    if is_legal_without_late_writes(steps) {
        return Ok(());
    }
    match porcupine_rs::check_operations_timeout(steps, PATIENCE) {
        CheckResult::Ok => return Ok(()),
        CheckResult::Unknown => {
            return Err("the checker could not decide the history in time".into());
        }
        CheckResult::Illegal => {}
    }
    // Finds the first reply after which the history is illegal. Calls in flight then are open.
    steps.sort_by_key(|step| step.op.event.returned);
    let until = |end: Duration| {
        let begun = steps.iter().filter(|step| step.op.event.called <= end).cloned();
        let cut = begun.filter_map(|mut step| {
            if step.op.event.returned > end {
                step.op.event.operation.read_consistency().is_none().then_some(())?;
                (step.op.unknown, step.return_time) = (true, i64::MAX);
            }
            Some(step)
        });
        cut.collect::<Vec<_>>()
    };
    let is_illegal = |end| {
        porcupine_rs::check_operations_timeout(&until(end), PATIENCE / 30) == CheckResult::Illegal
    };
    let last =
        steps.partition_point(|step| !is_illegal(step.op.event.returned)).min(steps.len() - 1);
    let shown = steps[last.saturating_sub(SHOWN_EVENTS)..=last].iter();
    let lines: Vec<String> = shown.map(|step| step.op.event.to_string()).collect();
    Err(format!(
        "the history is not linearizable; nothing explains the last of:\n{}",
        lines.join("\n")
    ))
}
