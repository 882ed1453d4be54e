//! Runs the stories in `scripts/`. `UPDATE_GOLDENFILES=1` rewrites their output: read the diff.
//!
//! | Command | Meaning |
//! |---|---|
//! | `get KEY`, `put KEY VALUE`, `del KEY`, `incr KEY BY`, `set_ttl KEY` | The operation |
//! | `scan PREFIX`, `del_prefix PREFIX` | The same, on a prefix |
//! | `if KEY`, `then OPERATION`, `else OPERATION`, `txn` | Builds a transaction, and runs it |
//! | `clock MS` | Sets the leader's clock, which starts at 1 ms. The next entry carries it |
//! | `sweep KEYS` | Logs an entry without writes |
//! | `limits`, `restart`, `dump` | Sets the limits; saves and reopens; shows what is stored |
//!
//! The files named `*_commands.rs` have the rest.
//! Times are in milliseconds, and versions in microseconds.

use std::collections::BTreeMap;
use std::error::Error;
use std::str::FromStr;

use bytes::Bytes;
use goldenscript::{ArgumentConsumer, Context};
use ringkeep_proto::v1::{condition::Test, outcome::Kind, put_request::Expiry, *};

use super::Replica;
use crate::{Command, Limits, Write};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

macro_rules! scripts {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() -> std::io::Result<()> {
            let path = concat!("src/tests/scripts/", stringify!($name));
            goldenscript::run(&mut Runner::new(), path)
        }
    )*};
}

scripts!(conditions, ttl, increments, transactions, scans, prefix_delete, expiry, retries);
scripts!(locks, fences, leases, tickets, holds, tags, blooms, budgets);
scripts!(collections, commits, cuts, revocations);

struct Runner {
    replica: Replica,
    clock_us: u64,
    limits: Limits,
    txn: TxnRequest,
    /// Of the client that sends the writes which name none.
    sequence: u64,
    leases: BTreeMap<String, u64>,
}

/// With the leases' ids by name.
pub struct Args<'a>(ArgumentConsumer<'a>, BTreeMap<String, u64>);

impl<'a> Args<'a> {
    pub fn next(&mut self) -> Result<&'a str> {
        Ok(self.0.next_pos().ok_or("an argument is missing")?)
    }

    pub fn bytes(&mut self) -> Result<Bytes> {
        Ok(self.next()?.to_owned().into())
    }

    pub fn named<T: FromStr<Err: Error + 'static>>(&mut self, name: &str) -> Result<Option<T>> {
        Ok(self.0.take_key(name).map(str::parse).transpose()?)
    }

    pub fn or_default<T: FromStr<Err: Error + 'static> + Default>(
        &mut self,
        name: &str,
    ) -> Result<T> {
        Ok(self.named(name)?.unwrap_or_default())
    }

    pub fn lease(&mut self) -> Result<u64> {
        let name = self.next()?;
        Ok(*self.1.get(name).ok_or("no lease has that name")?)
    }

    fn condition(&mut self) -> Result<Option<Condition>> {
        let test = (self.named("present")?.map(Test::Present))
            .or(self.named("version")?.map(Test::Version))
            .or(self.named::<String>("value")?.map(|value| Test::Value(value.into())));
        Ok(test.map(|test| Condition { test: Some(test) }))
    }

    fn operation(&mut self, name: &str) -> Result<Operation> {
        if let Some(operation) =
            self.coordination(name)?.or(self.caching(name)?).or(self.on_elements(name)?)
        {
            return Ok(operation);
        }
        let (namespace, key) = (self.or_default("ns")?, self.bytes()?);
        Ok(match name {
            "get" => {
                let omit_value = self.or_default("omit_value")?;
                GetRequest { namespace, key, omit_value, consistency: 0 }.into()
            }
            "put" => PutRequest {
                namespace,
                key,
                value: self.bytes()?,
                expiry: (self.named("ttl")?.map(Expiry::TtlMs))
                    .or(self.named("keep_ttl")?.map(Expiry::KeepTtl))
                    .or(self.named::<String>("lease")?.map(|name| Expiry::LeaseId(self.1[&name]))),
                condition: self.condition()?,
                return_previous: self.or_default("previous")?,
                fence: self.fence()?,
                cache_info: None,
            }
            .into(),
            "del" => {
                let (condition, return_previous) =
                    (self.condition()?, self.or_default("previous")?);
                DeleteRequest { namespace, key, condition, return_previous, fence: None }.into()
            }
            "incr" => {
                let (delta, initial_ttl_ms) = (self.next()?.parse()?, self.named("ttl")?);
                IncrementRequest { namespace, key, delta, initial_ttl_ms, fence: None }.into()
            }
            "set_ttl" => {
                let (ttl_ms, condition) = (self.named("ttl")?, self.condition()?);
                SetTtlRequest {
                    namespace,
                    key,
                    ttl_ms,
                    condition,
                    fence: None,
                    ..Default::default()
                }
                .into()
            }
            "scan" => ScanShardRequest {
                namespace,
                prefix: key,
                start_key: self.or_default::<String>("from")?.into(),
                limit: self.named("limit")?.unwrap_or(100),
                max_bytes: self.named("max_bytes")?.unwrap_or(1_000),
                omit_values: self.or_default("omit_values")?,
                consistency: 0,
            }
            .into(),
            "del_prefix" => {
                DeletePrefixRequest { namespace, whole_namespace: key.is_empty(), prefix: key }
                    .into()
            }
            _ => return Err(format!("unknown command {name}").into()),
        })
    }
}

impl Runner {
    fn new() -> Self {
        let (replica, txn, leases) = Default::default();
        Self { replica, clock_us: 1_000, limits: Limits::STANDARD, txn, sequence: 0, leases }
    }

    fn execute(&mut self, operation: Operation, args: &mut Args) -> Result<String> {
        operation.validate()?;
        if operation.read_consistency().is_some() {
            let read = self.replica.shard.read(&self.replica.table, &operation, self.clock_us)?;
            let note = if read.ahead_of_log { " (ahead of the log)" } else { "" };
            return Ok(show(&read.outcome) + note);
        }
        let expires_at_us =
            args.named::<u64>("expires")?.map_or(self.clock_us + 60_000_000, |ms| ms * 1_000);
        let id = if let Some(client) = args.named("client")? {
            let (sequence, floor) = (args.or_default("seq")?, args.or_default("floor")?);
            WriteId {
                client,
                sequence,
                floor,
                expires_at_us,
                predecessor: args.or_default("after")?,
            }
        } else {
            self.sequence += 1;
            let sequence = self.sequence;
            WriteId { client: u64::MAX, sequence, floor: sequence, expires_at_us, predecessor: 0 }
        };
        id.validate()?;
        let writes = vec![Write { id: Some(id), operation: Some(operation.clone()), unit: None }];
        let (time_us, limits) = (self.clock_us, Some(self.limits));
        let outcome =
            &self.replica.apply(&Command { time_us, writes, limits, ..Default::default() })[0];
        if let (Some(operation::Kind::GrantLease(grant)), Some(Kind::GrantLease(granted))) =
            (operation.kind, &outcome.kind)
        {
            self.leases.insert(grant.label, granted.lease_id);
        }
        Ok(show(outcome))
    }

    fn dump(&self) -> String {
        let name = |key: &[u8]| String::from_utf8_lossy(&key[1..]).replacen('\0', ":", 1);
        let shard = &self.replica.shard;
        let due = shard.sweep_due_us().map_or("never".into(), |us| format!("at {}ms", us / 1_000));
        let mut text = format!("keys={} bytes={}, sweep due {due}", shard.keys(), shard.bytes());
        for (key, record) in self.replica.records() {
            text += &format!("\n  {} v{}", name(key), record.version);
            text.extend(record.life.deadline_us().map(|us| format!(" until {}ms", us / 1_000)));
        }
        let elements = self.replica.tagged(crate::format::layout::ELEMENTS).count();
        text.extend((elements > 0).then(|| format!("\n  {elements} elements")));
        for tombstone in &shard.summary.tombstones {
            let (prefix, next) = (name(&tombstone.prefix), name(&tombstone.next_key));
            text += &format!("\n  tombstone {prefix} v{}, goes on at {next}", tombstone.revision);
        }
        text
    }
}

impl goldenscript::Runner for Runner {
    type Command = goldenscript::Command;

    fn run(&mut self, command: &Self::Command, _: &Context) -> Result<String> {
        let mut args = Args(command.consume_args(), self.leases.clone());
        let mut output = None;
        match command.name.as_str() {
            "clock" => self.clock_us = args.next()?.parse::<u64>()? * 1_000,
            "restart" => self.replica.restart(),
            "level" => {
                let feature_level = args.next()?.parse()?;
                self.replica.apply(&Command { feature_level, ..Default::default() });
            }
            "dump" => output = Some(self.dump()),
            "sweep" => {
                let (time_us, sweep_keys) = (self.clock_us, args.next()?.parse()?);
                self.replica.apply(&Command { time_us, sweep_keys, ..Default::default() });
            }
            "expire" => {
                let (lease_id, claim_id) = (args.lease()?, args.or_default("claim")?);
                let expiry =
                    crate::Expiry { lease_id, claim_id, renewals: args.or_default("renewals")? };
                self.replica.apply(&Command { expiries: vec![expiry], ..Default::default() });
            }
            "evict" => {
                let record_key = crate::record_key("", &args.bytes()?).into();
                let evictions =
                    vec![crate::Eviction { record_key, version: args.next()?.parse()? }];
                self.replica.apply(&Command { evictions, ..Default::default() });
            }
            "limits" => {
                for (name, limit) in [
                    ("retry_entries", &mut self.limits.retry_entries),
                    ("retry_bytes", &mut self.limits.retry_bytes),
                    ("tombstones", &mut self.limits.tombstones),
                    ("eager_delete_keys", &mut self.limits.eager_delete_keys),
                    ("history_bytes", &mut self.limits.history_bytes),
                    ("leases", &mut self.limits.leases),
                    ("claim_bytes", &mut self.limits.claim_bytes),
                    ("fill_bytes", &mut self.limits.fill_bytes),
                    ("lock_waiters", &mut self.limits.lock_waiters),
                ] {
                    *limit = args.named(name)?.unwrap_or(*limit);
                }
            }
            "if" => {
                let (key, condition) = (args.bytes()?, args.condition()?);
                self.txn.guards.push(Guard { namespace: String::new(), key, condition });
            }
            branch @ ("then" | "else") => {
                let (name, TxnRequest { success, failure, .. }) = (args.next()?, &mut self.txn);
                if branch == "then" { success } else { failure }.push(args.operation(name)?);
            }
            "txn" => {
                let txn = std::mem::take(&mut self.txn);
                output = Some(self.execute(txn.into(), &mut args)?);
            }
            "export" => {
                output =
                    Some(super::commit_commands::export(&self.replica, args.next()?.parse()?)?);
            }
            name => {
                let step = args.committing(name, &mut self.txn)?;
                let operation = step.map_or_else(|| args.operation(name), Ok)?;
                output = Some(self.execute(operation, &mut args)?);
            }
        }
        args.0.reject_next()?;
        Ok(output.map_or_else(String::new, |output| format!("{command} → {output}\n")))
    }
}

fn show_record(record: &Record) -> String {
    let ttl = record.ttl_ms.map_or(String::new(), |ms| format!(" ttl={ms}"));
    format!("\"{}\" v{}{ttl}", record.value.escape_ascii(), record.version)
}

fn show(outcome: &Outcome) -> String {
    let was = |previous: &Option<Record>| {
        previous.as_ref().map_or(String::new(), |record| format!(", was {}", show_record(record)))
    };
    let verdict = |applied| if applied { "applied" } else { "not applied" };
    match outcome.kind.as_ref().unwrap() {
        Kind::Get(get) => get.record.as_ref().map_or("absent".into(), show_record),
        Kind::Put(put) => {
            format!("{} v{}{}", verdict(put.applied), put.version, was(&put.previous))
        }
        Kind::Delete(delete) => {
            format!("deleted={} found={}{}", delete.deleted, delete.found, was(&delete.previous))
        }
        Kind::Increment(sum) => format!("{} v{}", sum.value, sum.version),
        Kind::SetTtl(set) => format!("{} v{}", verdict(set.applied), set.version),
        Kind::Txn(txn) => {
            let outcomes: Vec<_> = txn.outcomes.iter().map(show).collect();
            format!("{} [{}]", if txn.succeeded { "then" } else { "else" }, outcomes.join("; "))
        }
        Kind::ScanShard(page) => {
            let item = |Item { key, record }: &Item| {
                format!("{}={}", key.escape_ascii(), show_record(record.as_ref().unwrap()))
            };
            let next = page.next_key.as_ref().map(|key| format!(" next={}", key.escape_ascii()));
            let items: Vec<_> = page.items.iter().map(item).collect();
            format!("[{}]{}", items.join(", "), next.unwrap_or_default())
        }
        Kind::DeletePrefix(_) => "done".into(),
        Kind::Error(error) => format!("{:?}: {error}", error.code()),
        other => super::cache_commands::show(other)
            .or_else(|| super::commit_commands::show(other))
            .unwrap_or_else(|| super::lock_commands::show(other)),
    }
}
