//! Client processes: the shipped router, with callers that draw their work from the features.

use std::collections::BTreeMap;
use std::time::Duration;

use ringkeep_client::router::{Router, Submission};
use ringkeep_node::core::{ConnectionId, Lane};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{CallBatch, ErrorCode, Operation, Outcome, ReplyBatch, operation::Kind};

use super::host::{HostEvent, Input};
use super::network::End;
use super::{Event, Sim, ms};
use crate::history::{self, describe_operation, describe_outcome};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Client {
    router: Router<u64>,
    /// How many routers this client has had. Replies to an earlier one are dropped.
    life: u64,
    wake_at: Option<Duration>,
    pending: BTreeMap<u64, Pending>,
    /// Its callers go on calling.
    pub busy: bool,
    /// Like the command line, it starts afresh for each call, knowing no leader.
    one_shot: bool,
    /// The outcomes of the calls that a script made.
    pub outcomes: Vec<Outcome>,
}

struct Pending {
    operation: Operation,
    called: Duration,
    /// The feature that made the call, if a script did not.
    feature: Option<usize>,
}

pub enum ClientEvent {
    NextCall,
    Wake,
    Replies { life: u64, node_id: u64, batch: ReplyBatch },
    Lost { life: u64, node_id: u64, never_sent: Vec<u64> },
}

impl Client {
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }
}

impl Sim {
    pub(super) fn add_client(&mut self, callers: usize, one_shot: bool) -> usize {
        let router = Router::new(self.map.clone(), self.rng.u64(..));
        let (pending, outcomes) = (BTreeMap::new(), Vec::new());
        self.clients.push(Client {
            router,
            life: 1,
            wake_at: None,
            pending,
            busy: true,
            one_shot,
            outcomes,
        });
        let index = self.clients.len() - 1;
        (0..callers).for_each(|_| self.think(index));
        index
    }

    /// Starts a call. Its outcome goes to `feature`, or else to the client's `outcomes`.
    pub(super) fn submit(
        &mut self,
        index: usize,
        operation: Operation,
        timeout: Duration,
        feature: Option<usize>,
    ) {
        self.note(|| format!("client {index} calls {}", describe_operation(&operation)));
        let shards = self.map.shard_count();
        let shard = match &operation.kind {
            Some(Kind::ScanShard(scan)) => shard_of(&scan.prefix, shards),
            Some(Kind::DeletePrefix(delete)) => shard_of(&delete.prefix, shards),
            _ => operation.shard(shards).ok().flatten().expect("the operation has one shard"),
        };
        self.scheduled += 1;
        let (client, token) = (&mut self.clients[index], self.scheduled);
        client.router.submit(
            self.now,
            Submission::new(operation.clone(), shard, self.now + timeout),
            token,
        );
        client.pending.insert(token, Pending { operation, called: self.now, feature });
        self.poll(index);
    }

    /// The process dies with its calls in flight, and another takes its place.
    pub(super) fn restart_client(&mut self, index: usize) {
        let client = &mut self.clients[index];
        client.router = Router::new(self.map.clone(), self.rng.u64(..));
        (client.life, client.wake_at) = (client.life + 1, None);
        for pending in std::mem::take(&mut client.pending).into_values() {
            let is_read = pending.operation.read_consistency().is_some();
            let code = if is_read { ErrorCode::Unavailable } else { ErrorCode::OutcomeUnknown };
            self.finish(
                index,
                pending,
                ringkeep_proto::v1::Error::new(code, "the client died").into(),
            );
        }
    }

    pub(super) fn client_event(&mut self, index: usize, event: ClientEvent) {
        let (client, now) = (&mut self.clients[index], self.now);
        match event {
            ClientEvent::NextCall if client.busy => return self.next_call(index),
            ClientEvent::Wake if client.wake_at == Some(now) => client.wake_at = None,
            ClientEvent::Replies { life, node_id, batch } if life == client.life => {
                client.router.receive(now, node_id, batch);
            }
            ClientEvent::Lost { life, node_id, never_sent } if life == client.life => {
                client.router.connection_lost(now, node_id, &never_sent, "it is down");
            }
            _ => return,
        }
        self.poll(index);
    }

    fn next_call(&mut self, index: usize) {
        let one_shot = self.clients[index].one_shot;
        if one_shot {
            self.restart_client(index);
        }
        // Impatient calls end unknown, and keep a caller from sitting out a fault.
        let impatient = one_shot || self.chance(10);
        let timeout = if impatient { self.between(ms(100), ms(1_000)) } else { DEFAULT_TIMEOUT };
        let mut order: Vec<usize> = (0..self.features.len()).collect();
        self.rng.shuffle(&mut order);
        if let Some((feature, operation)) =
            order.into_iter().find_map(|i| Some((i, self.features[i].next_call()?)))
        {
            self.submit(index, operation, timeout, Some(feature));
        }
    }

    fn think(&mut self, index: usize) {
        // About 150 calls a second in all, however many callers there are.
        let callers = (self.plan.clients * self.plan.callers_per_client) as u64;
        let pause =
            if self.chance(30) { Duration::ZERO } else { self.between(ms(0), ms(16 * callers)) };
        self.after(pause + Duration::from_micros(1), Event::Client(index, ClientEvent::NextCall));
    }

    fn poll(&mut self, index: usize) {
        let output = self.clients[index].router.poll(self.now);
        for batch in output.batches {
            self.send_calls(index, batch);
        }
        for (token, outcome) in output.finished {
            let pending = self.clients[index].pending.remove(&token).expect("a call finishes once");
            self.finish(index, pending, outcome);
        }
        let client = &mut self.clients[index];
        if let Some(at) = output.wake_at.filter(|&at| client.wake_at.is_none_or(|set| at < set)) {
            client.wake_at = Some(at);
            self.after(at - self.now, Event::Client(index, ClientEvent::Wake));
        }
    }

    fn finish(&mut self, index: usize, pending: Pending, outcome: Outcome) {
        let Pending { operation, called, feature } = pending;
        self.note(|| {
            format!(
                "client {index} ends {}: {}",
                describe_operation(&operation),
                describe_outcome(&outcome)
            )
        });
        self.count(match outcome.error().map(|error| error.code().is_ambiguous()) {
            None => "calls_acknowledged",
            Some(true) => "calls_unknown",
            Some(false) => "calls_refused",
        });
        let Some(feature) = feature else { return self.clients[index].outcomes.push(outcome) };
        self.features[feature].call_ended(history::Event {
            client: index,
            operation,
            outcome,
            called,
            returned: self.now,
        });
        self.think(index);
    }

    fn send_calls(&mut self, index: usize, batch: CallBatch) {
        let (node_id, life) = (batch.node_id, self.clients[index].life);
        let host = self.host_of(node_id);
        let Some(delay) = self.transit(End::Client(index), End::Host(host), Lane::Bulk) else {
            return;
        };
        if self.hosts[host].process.is_none() {
            let never_sent = batch.calls.iter().map(|call| call.id).collect();
            return self.after(
                delay,
                Event::Client(index, ClientEvent::Lost { life, node_id, never_sent }),
            );
        }
        let connection = life << 16 | index as u64;
        self.after(delay, Event::Host(host, HostEvent::Receive(Input::Calls(connection, batch))));
    }

    pub(super) fn send_replies(
        &mut self,
        host: usize,
        connection: ConnectionId,
        batch: ReplyBatch,
    ) {
        let (index, life) = ((connection & 0xFFFF) as usize, connection >> 16);
        for error in batch.replies.iter().filter_map(|reply| reply.outcome.as_ref()?.error()) {
            match error.code() {
                ErrorCode::Busy if error.message.contains("retry table") => {
                    self.count("retry_table_full")
                }
                ErrorCode::Busy if error.message.contains("prefix") => {
                    self.count("tombstones_full")
                }
                ErrorCode::StaleWriteId => self.count("stale_write_ids"),
                _ => {}
            }
        }
        let Some(delay) = self.transit(End::Host(host), End::Client(index), Lane::Bulk) else {
            return;
        };
        let node_id = self.map_node_id(host);
        if let Some(delay) = self.duplicate() {
            self.after(
                delay,
                Event::Client(index, ClientEvent::Replies { life, node_id, batch: batch.clone() }),
            );
        }
        self.after(delay, Event::Client(index, ClientEvent::Replies { life, node_id, batch }));
    }

    /// Tells the clients, as far as the network lets it, that a host's process is gone.
    pub(super) fn reset_connections(&mut self, host: usize) {
        for index in 0..self.clients.len() {
            if let Some(delay) = self.transit(End::Host(host), End::Client(index), Lane::Bulk) {
                let (life, node_id) = (self.clients[index].life, self.map_node_id(host));
                self.after(
                    delay,
                    Event::Client(
                        index,
                        ClientEvent::Lost { life, node_id, never_sent: Vec::new() },
                    ),
                );
            }
        }
    }

    /// The member that clients expect at a host, even if it has been wiped.
    fn map_node_id(&self, host: usize) -> u64 {
        super::host::Host::FIRST_NODE_ID + host as u64
    }
}
