//! The Redis clients of one epoch. Each stays with one node, and appends to lists or reads their
//! lengths: on a hot key, in scripts, and in pipelines across shards.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringkeep_tests::history::appends::{Access, Appends, Seen};
use ringkeep_tests::history::ledger::Fate;
use tokio::task::spawn_blocking;

use crate::harness::{Cluster, until, until_some};
use crate::redis::{Value, Wire};

/// The first is hot.
const LOGS: usize = 8;
const CLIENTS_PER_NODE: usize = 2;
const PAUSE: Duration = Duration::from_millis(40);
/// The checker's memory is quadratic in this.
const MAX_UNITS: usize = 20_000;
/// Once the faults are over, so many more must be acknowledged.
const UNITS_AFTER_FAULTS: usize = 50;

pub struct RedisClients {
    record: Arc<Record>,
    /// The clients stop when it is dropped, also by a panic.
    running: Arc<()>,
    threads: Vec<JoinHandle<()>>,
    address: String,
}

struct Record {
    epoch: u32,
    began: Instant,
    history: Mutex<Appends>,
}

fn any_pipeline(rng: &mut Rng) -> Vec<Access> {
    let mut logs = Vec::from_iter(0..LOGS);
    rng.shuffle(&mut logs);
    logs.truncate(rng.usize(2..=3));
    let appends = rng.bool();
    match rng.u8(..4) {
        0..2 => vec![Access { logs: vec![0], appends: true }],
        2 => vec![Access { logs, appends }],
        _ => logs.into_iter().map(|log| Access { logs: vec![log], appends }).collect(),
    }
}

impl Record {
    fn key(&self, log: usize) -> String {
        format!("epoch-{}/log-{log}", self.epoch)
    }

    /// A script if it has several keys, of which that declares only the first.
    fn command(&self, number: usize, Access { logs, appends }: &Access) -> String {
        let keys = Vec::from_iter(logs.iter().map(|&log| self.key(log)));
        let call = |key| match appends {
            true => format!("redis.call('RPUSH', '{key}', ARGV[1])"),
            false => format!("redis.call('LLEN', '{key}')"),
        };
        match &keys[..] {
            [key] if *appends => format!("RPUSH {key} {number}\r\n"),
            [key] => format!("LLEN {key}\r\n"),
            _ => {
                let calls = Vec::from_iter(keys.iter().map(call)).join(", ");
                format!("EVAL \"return {{{calls}}}\" 1 {} {number}\r\n", keys[0])
            }
        }
    }

    /// If the connection breaks, the units without a reply stay unknown.
    fn run(&self, wire: &mut Wire, pipeline: &[Access]) -> io::Result<()> {
        let numbers = self.history.lock().unwrap().begin(self.began.elapsed(), pipeline);
        let units = numbers.zip(pipeline);
        let commands = units.clone().map(|(number, access)| self.command(number, access));
        wire.send(String::from_iter(commands).as_bytes())?;
        for (number, access) in units {
            let reply = wire.try_read()?;
            self.note(number, access, reply);
        }
        Ok(())
    }

    fn note(&self, number: usize, access: &Access, reply: Value) {
        let mut history = self.history.lock().unwrap();
        let lengths = match reply.marker {
            b'-' if reply.text.starts_with(b"UNKNOWN") => return,
            b'-' => return history.end(number, Fate::Refused),
            b'*' => reply.items,
            _ => vec![reply],
        };
        history.end(number, Fate::Committed { by: self.began.elapsed() });
        for (&log, length) in access.logs.iter().zip(lengths) {
            let before = length.number() as usize - usize::from(access.appends);
            history.saw(number, log, Seen::Length(before));
        }
    }

    fn keep_calling(&self, address: &str, mut rng: Rng, running: &Weak<()>) {
        let mut wire = None;
        while running.strong_count() > 0 && !self.is_full() {
            wire = wire.or_else(|| Wire::try_connect(address).ok());
            wire.take_if(|wire| self.run(wire, &any_pipeline(&mut rng)).is_err());
            thread::sleep(PAUSE);
        }
    }

    fn is_full(&self) -> bool {
        self.history.lock().unwrap().begun() >= MAX_UNITS
    }

    /// All the logs at one moment, since a write of unknown outcome may still land.
    fn read_logs(&self, address: &str) -> Option<Vec<Vec<u16>>> {
        let mut wire = Wire::try_connect(address).ok()?;
        wire.say("MULTI");
        (0..LOGS).for_each(|log| drop(wire.say(&format!("LRANGE {} 0 -1", self.key(log)))));
        let items = |log: &Value| log.items.iter().map(|item| item.number() as u16).collect();
        let reply = wire.say("EXEC");
        (reply.marker == b'*').then(|| reply.items.iter().map(items).collect())
    }
}

impl RedisClients {
    pub fn start(cluster: &Cluster, epoch: u32, seed: u64) -> Self {
        let record = Arc::new(Record { epoch, began: Instant::now(), history: Mutex::default() });
        let (running, mut rng) = (Arc::new(()), Rng::with_seed(seed));
        let nodes = cluster.nodes.iter().cycle().take(cluster.nodes.len() * CLIENTS_PER_NODE);
        let threads = Vec::from_iter(nodes.map(|node| {
            let (record, address) = (record.clone(), node.resp_address());
            let (rng, running) = (rng.fork(), Arc::downgrade(&running));
            thread::spawn(move || record.keep_calling(&address, rng, &running))
        }));
        Self { record, running, threads, address: cluster.nodes[0].resp_address() }
    }

    /// Checks the history, and returns how many of its units were acknowledged.
    pub async fn stop(self) -> Result<usize, String> {
        let Self { record, running, threads, address } = self;
        let acknowledged = || record.history.lock().unwrap().acknowledged();
        let goal = acknowledged() + UNITS_AFTER_FAULTS;
        let has_recovered = async || acknowledged() >= goal || record.is_full();
        until("Redis commands to be acknowledged", has_recovered).await;
        drop(running);
        // The proxies between the nodes are tasks, so this thread must not block.
        let join = || threads.into_iter().for_each(|thread| thread.join().unwrap());
        spawn_blocking(join).await.unwrap();
        let read_logs = async || {
            let (record, address) = (record.clone(), address.clone());
            spawn_blocking(move || record.read_logs(&address)).await.unwrap()
        };
        let last = until_some("the Redis clients' logs to be read", read_logs).await;
        let verdict = record.history.lock().unwrap().check(&last);
        verdict.map(|()| acknowledged())
    }
}
