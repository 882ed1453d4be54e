//! The connections between clients and hosts.

use std::time::Duration;

use ringkeep_node::core::{ConnectionId, TrafficClass};
use ringkeep_proto::v1::{CallBatch, ErrorCode, ReplyBatch, operation, outcome::Kind};

use super::ClientEvent;
use crate::sim::host::{HostEvent, Input};
use crate::sim::network::End;
use crate::sim::{Event, Sim, ms};

impl Sim {
    pub(super) fn send_calls(&mut self, index: usize, batch: CallBatch) {
        let (node_id, life) = (batch.node_id, self.clients[index].life);
        let host = self.host_of(node_id);
        let Some(delay) = self.transit(End::Client(index), End::Host(host), TrafficClass::Bulk)
        else {
            return;
        };
        if self.hosts[host].process.is_none() {
            let never_sent = batch.calls.iter().map(|call| call.id).collect();
            return self.after(
                delay,
                Event::Client(index, ClientEvent::Lost { life, node_id, never_sent }),
            );
        }
        for operation in batch.calls.iter().filter_map(|call| call.operation.as_ref()) {
            if matches!(&operation.kind, Some(operation::Kind::Unit(unit)) if unit.is_repeat) {
                self.count("units_repeated");
            }
        }
        let client = &mut self.clients[index];
        let connection = *client.links.entry(node_id).or_insert_with(|| {
            client.links_opened += 1;
            client.links_opened << 36 | life << 16 | index as u64
        });
        self.dialed.insert(connection, node_id);
        self.after(delay, Event::Host(host, HostEvent::Receive(Input::Calls(connection, batch))));
    }

    pub(in crate::sim) fn send_replies(
        &mut self,
        host: usize,
        connection: ConnectionId,
        batch: ReplyBatch,
    ) {
        let (index, life) = ((connection & 0xFFFF) as usize, connection >> 16 & 0xF_FFFF);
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
        let Some(delay) = self.transit(End::Host(host), End::Client(index), TrafficClass::Bulk)
        else {
            return;
        };
        for reply in &batch.replies {
            if let Some(Kind::RenewLease(renewed)) =
                reply.outcome.as_ref().and_then(|o| o.kind.as_ref())
            {
                self.ambush_renewal(index, ms(renewed.valid_ms));
            }
        }
        // The node that the client expects there, even if the host has been wiped.
        let node_id = self.dialed[&connection];
        if let Some(delay) = self.duplicate() {
            self.after(
                delay,
                Event::Client(index, ClientEvent::Replies { life, node_id, batch: batch.clone() }),
            );
        }
        self.after(delay, Event::Client(index, ClientEvent::Replies { life, node_id, batch }));
    }

    /// Asks every host, as a client does whose endpoint is a name that follows the cluster.
    pub(super) fn ask_for_maps(&mut self, index: usize) {
        for host in 0..self.hosts.len() {
            if let Some(map) = self.hosts[host].core().and_then(|core| core.map().cloned())
                && let Some(delay) =
                    self.transit(End::Host(host), End::Client(index), TrafficClass::Control)
            {
                self.after(2 * delay, Event::Client(index, ClientEvent::Map(map)));
            }
        }
    }

    pub(super) fn linked_nodes(&self, index: usize) -> Vec<u64> {
        self.clients[index].links.keys().copied().collect()
    }

    /// Tells the host, as far as the network lets it, that a client has closed its connection.
    pub(super) fn close_link(&mut self, index: usize, node_id: u64) {
        let host = self.host_of(node_id);
        if let Some(connection) = self.clients[index].links.remove(&node_id)
            && let Some(delay) =
                self.transit(End::Client(index), End::Host(host), TrafficClass::Bulk)
        {
            self.after(delay, Event::Host(host, HostEvent::Receive(Input::Closed(connection))));
        }
    }

    /// Something on the way resets all of a client's connections. The hosts may hear of it first.
    pub(in crate::sim) fn disconnect_client(&mut self, index: usize, unaware_for: Duration) {
        for node_id in self.linked_nodes(index) {
            self.close_link(index, node_id);
            self.report_loss(index, node_id, unaware_for);
        }
    }

    /// Tells the clients, as far as the network lets it, that a host's process is gone.
    pub(in crate::sim) fn reset_connections(&mut self, host: usize) {
        for index in 0..self.clients.len() {
            for node_id in self.linked_nodes(index) {
                if self.host_of(node_id) == host
                    && let Some(delay) =
                        self.transit(End::Host(host), End::Client(index), TrafficClass::Bulk)
                {
                    self.report_loss(index, node_id, delay);
                }
            }
        }
    }

    fn report_loss(&mut self, index: usize, node_id: u64, delay: Duration) {
        let lost =
            ClientEvent::Lost { life: self.clients[index].life, node_id, never_sent: Vec::new() };
        self.after(delay, Event::Client(index, lost));
    }
}
