//! Races commands on one key at a time, which must be linearizable. The key is a *register*: a
//! string, hash, list or set that holds at most one number, and no number is written twice.

use std::time::Duration;

use porcupine_rs::Model;
use ringkeep_proto::v1::{DeletePrefixRequest, Operation, PutRequest, put_request::Expiry};
use ringkeep_routing::commit::Shards;

use super::NAMESPACE;
use super::connection::Connection;
use super::value::Value;
use crate::history::ledger::Fate;
use crate::sim::Checked;

const STEPS_PER_REGISTER: usize = 40;
/// Each doubles the checker's work.
const MAX_OPEN_STEPS: usize = 8;

/// Each register's steps.
#[derive(Default)]
pub struct Registers(Vec<Vec<Step>>);

#[derive(Clone, Debug)]
struct Step {
    action: Action,
    /// What it writes, which is also its place among its register's steps.
    number: usize,
    began: Duration,
    fate: Fate,
    /// `None` if its reply does not say, or never came.
    found: Option<Found>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Get,
    Put { ttl_ms: Option<u64> },
    PutIfAbsent,
    Swap,
    Take,
    Flush,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Found {
    Nothing,
    Something,
    Number(usize),
}

/// A type's commands, in which `@` stands for the key. Those that write lack the number.
struct Type {
    get: &'static str,
    put: &'static str,
    take: &'static str,
    put_if_absent: Option<&'static str>,
}

const TYPES: [Type; 4] = [
    Type { get: "GET @", put: "SET @", take: "GETDEL @", put_if_absent: Some("SETNX @") },
    Type {
        get: "HGET @ f",
        put: "HSET @ f",
        take: "HGETDEL @ FIELDS 1 f",
        put_if_absent: Some("HSETNX @ f"),
    },
    Type { get: "LINDEX @ 0", put: "RPUSH @", take: "LPOP @", put_if_absent: None },
    Type { get: "SRANDMEMBER @", put: "SADD @", take: "SPOP @", put_if_absent: None },
];

pub async fn work(connection: Connection) {
    let below = |end| connection.process.below(end);
    let register = connection.shared.borrow_mut().registers.current();
    let (key, type_index) = (format!("register/{register}/"), register % TYPES.len());
    let action = match below(12) {
        0..2 => Action::Get,
        2..5 => Action::Put { ttl_ms: (below(2) == 0).then(|| 1 + below(80) as u64) },
        5..7 if TYPES[type_index].put_if_absent.is_some() => Action::PutIfAbsent,
        5..9 => Action::Take,
        9..11 => Action::Swap,
        _ => Action::Flush,
    };
    let number = connection.shared.borrow().registers.0[register].len();
    let began = connection.process.now();
    let step = Step { action, number, began, fate: Fate::Unknown, found: None };
    connection.shared.borrow_mut().registers.0[register].push(step.clone());

    let (fate, found) = match step.direct_call(&key, type_index == 0 && below(2) == 0) {
        Some(operation) => (connection.call_directly(&key, operation).await.0, None),
        None => {
            let commands = step.commands(type_index).into_iter().map(|c| c.replace('@', &key));
            let form = connection.any_form(commands.len());
            let (fate, replies) = connection.run_one(form, commands.collect()).await;
            (fate, replies.first().and_then(|reply| action.found(reply)))
        }
    };
    connection.shared.borrow_mut().registers.0[register][number] = Step { fate, found, ..step };
}

impl Step {
    /// Its gRPC call, unless it is for the Redis port.
    fn direct_call(&self, key: &str, puts_directly: bool) -> Option<Operation> {
        let (namespace, key) = (NAMESPACE.into(), key.to_owned().into());
        match self.action {
            Action::Flush => {
                Some(DeletePrefixRequest { namespace, prefix: key, whole_namespace: false }.into())
            }
            Action::Put { ttl_ms } if puts_directly => {
                let (value, expiry) = (self.number.to_string().into(), ttl_ms.map(Expiry::TtlMs));
                Some(PutRequest { namespace, key, value, expiry, ..Default::default() }.into())
            }
            _ => None,
        }
    }

    fn commands(&self, type_index: usize) -> Vec<String> {
        let Type { get, put, take, put_if_absent } = TYPES[type_index];
        let write = |command| format!("{command} {}", self.number);
        match self.action {
            Action::Get => vec![get.into()],
            Action::Put { ttl_ms } => {
                let delete = (type_index > 0).then(|| "DEL @".into());
                let expire = ttl_ms.map(|ms| format!("PEXPIRE @ {ms}"));
                delete.into_iter().chain([write(put)]).chain(expire).collect()
            }
            Action::PutIfAbsent => put_if_absent.into_iter().map(write).collect(),
            Action::Swap => vec![take.into(), write(put)],
            Action::Take | Action::Flush => vec![take.into()],
        }
    }
}

impl Action {
    /// By the reply to its first command.
    fn found(self, reply: &Value) -> Option<Found> {
        match (self, reply) {
            (Self::Put { .. }, _) => None,
            (Self::PutIfAbsent, _) if reply.number() == 0 => Some(Found::Something),
            (Self::PutIfAbsent, _) | (_, Value::Nil) => Some(Found::Nothing),
            (_, Value::Array(fields)) => self.found(&fields[0]),
            _ => Some(Found::Number(reply.number())),
        }
    }
}

impl Registers {
    fn current(&mut self) -> usize {
        let has_room = |steps: &Vec<Step>| {
            let open = steps.iter().filter(|step| step.fate == Fate::Unknown);
            steps.len() < STEPS_PER_REGISTER && open.count() < MAX_OPEN_STEPS
        };
        if !self.0.last().is_some_and(has_room) {
            self.0.push(Vec::new());
        }
        self.0.len() - 1
    }

    pub fn check(&self) -> Checked {
        let operation = |step: &Step| {
            let return_time = match step.fate {
                Fate::Refused => return None,
                Fate::Unknown => i64::MAX,
                Fate::Committed { by } => by.as_nanos() as i64,
            };
            let (call_time, op) = (step.began.as_nanos() as i64, step.clone());
            Some(porcupine_rs::Operation {
                client_id: None,
                call_time,
                return_time,
                op,
                metadata: None,
            })
        };
        for (register, steps) in self.0.iter().enumerate() {
            let operations: Vec<_> = steps.iter().filter_map(operation).collect();
            if !porcupine_rs::check_operations::<Register>(&operations) {
                let lines = Vec::from_iter(steps.iter().map(|step| format!("{step:?}"))).join("\n");
                return Err(format!("register {register} is not linearizable:\n{lines}"));
            }
        }
        Ok(())
    }
}

/// A number with a TTL may go at any moment, and never comes back. The `keys` feature times TTLs.
#[derive(Clone)]
struct Register;

impl Model for Register {
    /// The number, and whether it has a TTL.
    type State = Option<(usize, bool)>;
    type Op = Step;
    type Metadata = ();

    fn init() -> Self::State {
        None
    }

    fn step(state: &Self::State, step: &Step) -> (bool, Self::State) {
        let may_be_empty = state.is_none_or(|(_, expires)| expires);
        let (fits, state) = match step.found {
            Some(Found::Nothing) => (may_be_empty, None),
            Some(Found::Something) => return (state.is_some(), *state),
            Some(Found::Number(found)) => (state.is_some_and(|(held, _)| held == found), *state),
            None => (true, *state),
        };
        let next = match step.action {
            Action::Put { ttl_ms } => Some((step.number, ttl_ms.is_some())),
            Action::Swap => Some((step.number, false)),
            Action::PutIfAbsent if may_be_empty => Some((step.number, false)),
            Action::Get | Action::PutIfAbsent => state,
            Action::Take | Action::Flush => None,
        };
        (fits, next)
    }
}
