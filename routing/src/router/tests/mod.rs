//! A bench on which tests play the nodes by hand.

mod faults;
mod routing;
mod stalls;
mod writes;

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use ringkeep_proto::v1::{self, *};

use super::{Finding, Router, Submission};

const CLUSTER: u64 = 77;
const EPOCH_US: u64 = 1_700_000_000_000_000;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Nodes 1 to 3 hold two shards. Node 1 is the preferred leader of both.
fn map() -> ClusterMap {
    let member = |id| Member { node_id: id, address: format!("n{id}:7400"), ..Default::default() };
    let replicas = (1..=3).map(|id| Replica { replica_id: id, node_id: id }).collect();
    ClusterMap {
        cluster_id: CLUSTER,
        version: 1,
        members: (1..=3).map(member).collect(),
        replication: 3,
        shards: vec![Placement { replicas, ..Default::default() }; 2],
        ..Default::default()
    }
}

fn get() -> Operation {
    GetRequest::default().into()
}

fn local_get() -> Operation {
    GetRequest { consistency: Consistency::Local.into(), ..Default::default() }.into()
}

fn put(bytes: usize) -> Operation {
    PutRequest { value: vec![0; bytes].into(), ..Default::default() }.into()
}

fn ok() -> Outcome {
    GetResponse::default().into()
}

fn error(code: ErrorCode) -> Outcome {
    Error::new(code, "from the node").into()
}

fn not_leader(hint: u64) -> Outcome {
    Error { leader_node_id: hint, ..Error::new(ErrorCode::NotLeader, "not the leader") }.into()
}

#[derive(Clone, Debug, PartialEq)]
struct Sent {
    node: u64,
    call: v1::Call,
}

impl Sent {
    fn is_probe(&self) -> bool {
        self.call.operation.as_ref().unwrap().key().is_some_and(|(name, _)| name == "_probe")
    }

    fn write_id(&self) -> WriteId {
        self.call.write_id.unwrap()
    }
}

struct Bench {
    router: Router<usize>,
    now: Duration,
    wake_at: Option<Duration>,
    timeout: Duration,
    submitted: usize,
    sent: Vec<Sent>,
    finished: BTreeMap<usize, Outcome>,
    dropped: Vec<u64>,
    refreshes: usize,
    findings: Vec<Finding>,
}

impl Bench {
    fn new() -> Self {
        let mut bench = Self::without_clock(1);
        bench.router.set_map(bench.now, map(), EPOCH_US);
        bench
    }

    fn without_clock(seed: u64) -> Self {
        Self {
            router: Router::new(map(), seed),
            now: Duration::ZERO,
            wake_at: None,
            timeout: ms(10_000),
            submitted: 0,
            sent: Vec::new(),
            finished: BTreeMap::new(),
            dropped: Vec::new(),
            refreshes: 0,
            findings: Vec::new(),
        }
    }

    fn cluster_time_us(&self) -> u64 {
        EPOCH_US + self.now.as_micros() as u64
    }

    fn submit(&mut self, operation: Operation) -> usize {
        self.submit_with(operation, |_| {})
    }

    fn submit_with(&mut self, operation: Operation, edit: impl FnOnce(&mut Submission)) -> usize {
        let mut submission = Submission::new(operation, 0, self.now + self.timeout);
        edit(&mut submission);
        self.router.submit(self.now, submission, self.submitted);
        self.submitted += 1;
        self.submitted - 1
    }

    fn poll(&mut self) {
        let output = self.router.poll(self.now);
        assert!(output.wake_at.is_none_or(|at| at > self.now));
        assert!(output.wake_at.is_some() || self.router.pending() == 0);
        self.wake_at = output.wake_at;
        self.dropped.extend(output.drop_connections);
        self.findings.extend(output.findings);
        self.refreshes += usize::from(output.refresh_map);
        for batch in output.batches {
            assert_eq!(batch.cluster_id, CLUSTER);
            let node = batch.node_id;
            self.sent.extend(batch.calls.into_iter().map(|call| Sent { node, call }));
        }
        for (token, outcome) in output.finished {
            assert!(self.finished.insert(token, outcome).is_none(), "{token} finished twice");
        }
    }

    fn take(&mut self) -> Vec<Sent> {
        self.poll();
        mem::take(&mut self.sent)
    }

    #[track_caller]
    fn take_one(&mut self) -> Sent {
        let mut sent = self.take();
        assert_eq!(sent.len(), 1, "{sent:?}");
        sent.remove(0)
    }

    fn reply(&mut self, sent: &Sent, outcome: Outcome) {
        let replies = vec![Reply { id: sent.call.id, outcome: Some(outcome) }];
        let batch = ReplyBatch { cluster_time_us: self.cluster_time_us(), replies };
        self.router.receive(self.now, sent.node, batch);
    }

    /// Lets time pass, with `nodes` answering at once or not at all. Returns all that was sent.
    fn run(&mut self, span: Duration, nodes: impl Fn(&Sent) -> Option<Outcome>) -> Vec<Sent> {
        let (end, mut all) = (self.now + span, Vec::new());
        loop {
            let sent = self.take();
            for sent in &sent {
                if let Some(outcome) = nodes(sent) {
                    self.reply(sent, outcome);
                }
            }
            if sent.is_empty() {
                if self.now == end {
                    return all;
                }
                self.now = self.wake_at.map_or(end, |at| at.min(end));
            }
            all.extend(sent);
            assert!(all.len() < 20_000, "a hot loop");
        }
    }

    #[track_caller]
    fn error_of(&mut self, token: usize) -> Error {
        self.poll();
        self.finished[&token].error().expect("the call succeeded").clone()
    }

    fn succeeded(&mut self, token: usize) -> bool {
        self.poll();
        self.finished.get(&token).is_some_and(|outcome| outcome.error().is_none())
    }
}

/// Nodes that agree that `leader` leads.
fn led_by(leader: u64) -> impl Fn(&Sent) -> Option<Outcome> {
    move |sent| Some(if sent.node == leader { ok() } else { not_leader(leader) })
}

/// The same, with `frozen` answering nothing.
fn led_without(leader: u64, frozen: u64) -> impl Fn(&Sent) -> Option<Outcome> {
    move |sent| led_by(leader)(sent).filter(|_| sent.node != frozen)
}

fn real(sent: Vec<Sent>) -> Vec<Sent> {
    sent.into_iter().filter(|sent| !sent.is_probe()).collect()
}

fn nodes(sent: &[Sent]) -> Vec<u64> {
    sent.iter().map(|sent| sent.node).collect()
}
