//! The connections between clients and hosts.

use std::time::Duration;

use ringkeep_node::core::{ConnectionId, Lane};
use ringkeep_proto::v1::{CallBatch, ErrorCode, ReplyBatch, outcome::Kind};

use super::ClientEvent;
use crate::sim::host::{Host, HostEvent, Input};
use crate::sim::network::End;
use crate::sim::{Event, Sim, ms};

impl Sim {
    pub(super) fn send_calls(&mut self, index: usize, batch: CallBatch) {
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
        let client = &mut self.clients[index];
        let connection = *client.links.entry(host).or_insert_with(|| {
            client.links_opened += 1;
            client.links_opened << 40 | life << 16 | index as u64
        });
        self.after(delay, Event::Host(host, HostEvent::Receive(Input::Calls(connection, batch))));
    }

    pub(in crate::sim) fn send_replies(
        &mut self,
        host: usize,
        connection: ConnectionId,
        batch: ReplyBatch,
    ) {
        let (index, life) = ((connection & 0xFFFF) as usize, connection >> 16 & 0xFF_FFFF);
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
        for reply in &batch.replies {
            if let Some(Kind::RenewLease(renewed)) =
                reply.outcome.as_ref().and_then(|o| o.kind.as_ref())
            {
                self.ambush_renewal(index, ms(renewed.valid_ms));
            }
        }
        let node_id = self.map_node_id(host);
        if let Some(delay) = self.duplicate() {
            self.after(
                delay,
                Event::Client(index, ClientEvent::Replies { life, node_id, batch: batch.clone() }),
            );
        }
        self.after(delay, Event::Client(index, ClientEvent::Replies { life, node_id, batch }));
    }

    /// Tells the host, as far as the network lets it, that a client has closed its connection.
    pub(super) fn close_link(&mut self, index: usize, host: usize) {
        if let Some(connection) = self.clients[index].links.remove(&host)
            && let Some(delay) = self.transit(End::Client(index), End::Host(host), Lane::Bulk)
        {
            self.after(delay, Event::Host(host, HostEvent::Receive(Input::Closed(connection))));
        }
    }

    /// Something on the way resets all of a client's connections. The hosts may hear of it first.
    pub(in crate::sim) fn disconnect_client(&mut self, index: usize, unaware_for: Duration) {
        for host in self.clients[index].links.keys().copied().collect::<Vec<_>>() {
            self.close_link(index, host);
            let (life, node_id) = (self.clients[index].life, self.map_node_id(host));
            let lost = ClientEvent::Lost { life, node_id, never_sent: Vec::new() };
            self.after(unaware_for, Event::Client(index, lost));
        }
    }

    /// Tells the clients, as far as the network lets it, that a host's process is gone.
    pub(in crate::sim) fn reset_connections(&mut self, host: usize) {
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
        Host::FIRST_NODE_ID + host as u64
    }
}
