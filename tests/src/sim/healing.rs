//! What a node's driver does to join, to find its peers and to be repaired. The decisions are the
//! shipped ones. Only the asking is replaced, and each answer crosses the simulated network.

use ringkeep_cluster::successor_of;
use ringkeep_node::core::{Answers, Introduction, Joining, Repair, join, repair};
use ringkeep_proto::v1::ChangeRequest;

use super::host::{HostEvent, Input};
use super::network::End;
use super::{Event, Sim, ms};

/// What a host is about, apart from running.
#[derive(Clone, Copy, PartialEq)]
pub enum Healing {
    Nothing,
    /// It was wiped, and has `--peers`.
    Joining,
    /// Its node has stopped for damage.
    Repairing,
}

impl Sim {
    pub(super) fn heal(&mut self, index: usize) {
        let pause = self.between(ms(200), ms(600));
        self.after(pause, Event::Host(index, HostEvent::Heal));
        let host = &self.hosts[index];
        let now = host.clocks(self.now);
        match (host.core(), host.healing) {
            _ if host.paused_until > self.now => {}
            (None, Healing::Repairing) => self.repair(index),
            (Some(core), Healing::Joining) if core.map().is_none() => self.join(index),
            (Some(core), _) if core.misses_peers(now) => {
                let found = self.ask_peers(index);
                let core = &mut self.hosts[index].process.as_mut().expect("it runs").core;
                found.values().flatten().for_each(|peer| core.meet(peer, now));
                self.receive(index, Input::Visit);
            }
            _ => {}
        }
    }

    fn introduction(&self, index: usize) -> Option<Introduction> {
        let host = &self.hosts[index];
        Some(
            host.core().filter(|_| host.paused_until <= self.now)?.introduce(host.clocks(self.now)),
        )
    }

    fn ask_peers(&mut self, index: usize) -> Answers {
        let mut answers = Answers::new();
        for peer in (0..self.hosts.len()).filter(|&peer| peer != index) {
            let ends = [End::Host(index), End::Host(peer)];
            let is_reached = self.is_open(ends[0], ends[1]) && self.is_open(ends[1], ends[0]);
            let answer = self.introduction(peer).filter(|_| is_reached);
            answers.insert(self.hosts[peer].address(), answer.ok_or_else(String::new));
        }
        answers
    }

    fn join(&mut self, index: usize) {
        let Some(own) = self.introduction(index) else { return };
        if let Joining::TakePlace { .. } = join(&own, &self.ask_peers(index))
            && self.change(ChangeRequest { add: vec![own.node], ..Default::default() })
        {
            self.count("places_taken");
        }
    }

    fn repair(&mut self, index: usize) {
        let answers = Vec::from_iter(self.ask_peers(index).into_values().flatten());
        let (node_id, address) = (self.hosts[index].node_id, self.hosts[index].address());
        match repair(node_id, &address, &answers) {
            Repair::Ask { change, .. } => _ = self.change(change),
            Repair::Wait(_) => {}
            Repair::Refuse(why) => {
                self.headline(|| format!("node {index} stays down: {why}"));
                self.hosts[index].healing = Healing::Nothing;
            }
            Repair::SetAside => {
                self.headline(|| format!("node {index} sets its data aside"));
                self.count("repairs");
                self.hosts[index].wipe(&self.plan, &mut self.rng);
                (self.hosts[index].node_id, self.hosts[index].healing) =
                    (successor_of(node_id), Healing::Nothing);
                return self.restart_after(index, ms(0));
            }
        }
        // It gives up, and its supervisor starts it again.
        if self.faults_are_on && self.chance(10) {
            self.restart_after(index, ms(0));
        }
    }
}
