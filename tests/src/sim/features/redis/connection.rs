//! A Redis client's connection, and the node at its other end. Its units run as the port runs them.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_commands::call::Call;
use ringkeep_commands::dispatch::together::{self, Strings};
use ringkeep_commands::dispatch::{self, Node, Ran};
use ringkeep_commands::draft::{Key, Publication};
use ringkeep_commands::events::Classes;
use ringkeep_commands::reply::Reply;
use ringkeep_commands::{Unit, Watched};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{Error, Operation, Outcome, operation::Kind};
use ringkeep_routing::commit::Shards;

use super::value::Value;
use super::{NAMESPACE, Shared};
use crate::history::ledger::Fate;
use crate::sim::features::runtime::Process;
use crate::sim::ms;

/// Its arguments are commands, each after its length. It is too short ever to read a clock.
const SCRIPT: &str = "local replies, at = {}, 1
while at <= #ARGV do
  local last = at + ARGV[at]
  replies[#replies + 1] = redis.call(unpack(ARGV, at + 1, last))
  at = last + 1
end
return replies";

pub struct Connection {
    pub process: Process,
    pub shared: Rc<RefCell<Shared>>,
    /// The keyspace notifications that are on.
    pub classes: Classes,
    timeout: Duration,
}

/// How some commands become one unit. Each command is words, of which the second is a key.
pub enum Form {
    /// There is only one.
    Single,
    Exec(Vec<Watched>),
    /// It declares the keys of so many of the commands.
    Script {
        declared: usize,
    },
}

/// How a unit has ended, with the reply to each of its commands if it has committed.
pub type Ended = (Fate, Vec<Value>);

impl Node for Connection {
    type Shards = Process;

    fn shards(&self) -> &Process {
        &self.process
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn cluster_time_us(&self) -> u64 {
        self.shared.borrow().cluster_time_us
    }

    fn feature_level(&self) -> u32 {
        self.shared.borrow().feature_level
    }

    async fn publish(&self, _: Publication) {
        unreachable!("no workload publishes");
    }

    async fn run_long<T: Send + 'static>(
        &self,
        work: impl FnOnce(bool) -> T + Send + 'static,
    ) -> Result<T, Error> {
        Ok(work(false))
    }
}

fn call<'a>(words: impl IntoIterator<Item = &'a str>) -> Call {
    let args = words.into_iter().map(|word| Bytes::from(word.to_owned())).collect();
    Call::new(args, NAMESPACE.into(), None).expect("a command of the table")
}

pub fn unit(form: Form, commands: &[String]) -> Unit {
    match form {
        Form::Single => Unit::Single(call(commands[0].split(' '))),
        Form::Exec(watched) => {
            Unit::Exec { calls: commands.iter().map(|c| call(c.split(' '))).collect(), watched }
        }
        Form::Script { declared } => {
            let keys = commands[..declared].iter().filter_map(|command| command.split(' ').nth(1));
            let mut args = format!("{declared} {}", Vec::from_iter(keys).join(" "));
            commands.iter().for_each(|c| args += &format!(" {} {c}", c.split(' ').count()));
            let call = call(["EVAL", SCRIPT].into_iter().chain(args.split(' ')));
            Unit::Single(Call { script: Some(SCRIPT.into()), ..call })
        }
    }
}

impl Connection {
    pub fn new(process: Process, shared: Rc<RefCell<Shared>>) -> Self {
        let timeout = if process.below(10) == 0 { ms(300) } else { ms(4_000) };
        Self { process, shared, classes: Classes::default(), timeout }
    }

    pub fn any_form(&self, commands: usize) -> Form {
        match self.process.below(6) {
            0 => Form::Script { declared: commands },
            1 => Form::Script { declared: 1 },
            2..5 if commands == 1 => Form::Single,
            _ => Form::Exec(Vec::new()),
        }
    }

    pub async fn watch(&self, key: &'static str) -> Option<Watched> {
        dispatch::watch(self, Key { namespace: NAMESPACE.into(), name: key.into() }).await.ok()
    }

    /// Makes a gRPC call on the shard of `key`. The outcome is given if it is no error.
    pub async fn call_directly(&self, key: &str, operation: Operation) -> (Fate, Option<Outcome>) {
        let shard = shard_of(key.as_bytes(), self.process.count());
        let outcome = self.process.call(shard, operation, self.process.now() + self.timeout).await;
        match outcome.error() {
            None => (Fate::Committed { by: self.process.now() }, Some(outcome)),
            Some(error) if error.code().is_ambiguous() => (Fate::Unknown, None),
            Some(_) => (Fate::Refused, None),
        }
    }

    pub async fn run_one(&self, form: Form, commands: Vec<String>) -> Ended {
        self.run(vec![(form, commands)]).await.remove(0)
    }

    /// Runs a pipeline. What follows an unknown outcome is not sent, since the port would first
    /// wait that out.
    pub async fn run(&self, pipeline: Vec<(Form, Vec<String>)>) -> Vec<Ended> {
        let singles: Vec<_> = pipeline.iter().map(|(f, _)| matches!(f, Form::Single)).collect();
        let mut units: Vec<_> = pipeline.into_iter().map(|(form, c)| unit(form, &c)).collect();
        for unit in &mut units {
            let calls = match unit {
                Unit::Single(call) => std::slice::from_mut(call),
                Unit::Exec { calls, .. } => calls,
            };
            calls.iter_mut().for_each(|call| call.classes = self.classes);
        }
        let mut ended: Vec<Ended> = Vec::new();
        while !units.is_empty() && ended.iter().all(|(fate, _)| *fate != Fate::Unknown) {
            let replies = match self.read_in_a_shared_round(&units).await {
                None => dispatch::at_leader(self, &units, false).await,
                replies => replies,
            };
            let ran = match replies {
                Some(replies) => Ran { replies, ..Ran::default() },
                None => self.across_shards(units).await,
            };
            for reply in &ran.replies {
                ended.push(self.judge(reply, singles[ended.len()]));
            }
            units = ran.rest;
        }
        ended.resize_with(singles.len(), || (Fate::Refused, Vec::new()));
        ended
    }

    /// It shares the round with a reader of the same keys, whose answer must be the same.
    async fn read_in_a_shared_round(&self, units: &[Unit]) -> Option<Vec<Reply>> {
        let (readers, mut answers) =
            (vec![Strings::of(self, units)?, Strings::of(self, units)?], Vec::new());
        together::read_together(self, readers, |_, values| answers.extend(values)).await;
        if answers.first() != answers.last() {
            self.fail(format!("one round gave two answers: {answers:?}"));
        }
        let replies = together::replies_to(units, answers.pop()?)?;
        self.process.count_path("reads_in_a_shared_round");
        Some(replies)
    }

    async fn across_shards(&self, units: Vec<Unit>) -> Ran {
        let ran = dispatch::across_shards(self, units).await;
        let round = self.process.take_last_round();
        let path = match round.first().and_then(|(_, call)| call.kind.as_ref()) {
            _ if matches!(ran.replies[0], Reply::Error(_)) => None,
            _ if self.feature_level() < 2 => Some("redis_before_the_upgrade"),
            Some(Kind::Decide(_)) => Some("redis_across_shards"),
            Some(Kind::Peek(peek)) if round.len() > 1 => match peek.after_position {
                None => Some("reads_in_one_round"),
                Some(_) => Some("reads_in_two_rounds"),
            },
            _ => None,
        };
        path.inspect(|path| self.process.count_path(path));
        ran
    }

    fn judge(&self, reply: &Reply, is_single: bool) -> Ended {
        let committed = Fate::Committed { by: self.process.now() };
        match Value::of(reply) {
            Value::Error(text) => (self.fate_of_error(&text), Vec::new()),
            value if is_single => (committed, vec![value]),
            Value::Array(values) => {
                if let Some(error) = values.iter().find(|value| matches!(value, Value::Error(_))) {
                    self.fail(format!("a command in an EXEC failed with {error:?}"));
                }
                (committed, values)
            }
            _ => {
                self.process.count_path("redis_watches_spoiled");
                (Fate::Refused, Vec::new())
            }
        }
    }

    fn fate_of_error(&self, text: &str) -> Fate {
        // A contained panic is reported as an error, which may be one of unknown outcome.
        let is_bug = text.contains("met a bug");
        match text.split(' ').next().filter(|_| !is_bug) {
            Some("UNKNOWN") => {
                self.process.count_path("redis_unknown");
                return Fate::Unknown;
            }
            Some("CLUSTERDOWN" | "TRYAGAIN" | "OOM" | "NOGROUP" | "BUSYGROUP") => {}
            // A leader may not have heard yet that the level has risen.
            Some(_) if text.contains("finish the upgrade") => {}
            _ => self.fail(format!("a Redis command ended as it never should: {text}")),
        }
        Fate::Refused
    }

    pub fn fail(&self, violation: String) {
        self.shared.borrow_mut().violation.get_or_insert(violation);
    }
}
