//! The faults, at random moments and at the moments when they hurt most.

use std::time::Duration;

use ringkeep_node::core::{Core, Effects};
use ringkeep_node::wire::Kind;
use ringkeep_storage::sim::Fault as DiskFault;

use super::client::ClientEvent;
use super::host::{HostEvent, Input};
use super::network::{End, Weather};
use super::plan::HOUR_US;
use super::{Event, Sim, ms};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Crash,
    /// SIGTERM, which the node may or may not have the time to finish with.
    Stop,
    PowerCut,
    /// Every node loses power at once.
    Blackout,
    /// A crash, power cut, I/O error or full disk at one of the next disk calls.
    DiskCall,
    /// A power cut at one of the disk calls of the next recovery.
    CutInRecovery,
    SlowDisk,
    /// Another program takes all of the disk's free space, or most of it.
    FillDisk,
    /// The engine answers nothing, while the log goes on syncing.
    StallEngine,
    Pause,
    Isolate,
    /// Random directions of random links, clients' included.
    Partition,
    Weather,
    StepWall,
    FlipLog,
    FlipEngine,
    RollBackEngine,
    Wipe,
    /// A restart at a new address.
    Relocate,
    /// The same for every node at once.
    RelocateAll,
    /// Strikes just as a vote, a handover, an acknowledgement or a chunk goes out.
    Ambush,
}

impl Fault {
    pub const ALL: [Self; 17] = {
        use Fault::*;
        [
            Crash,
            Stop,
            PowerCut,
            Blackout,
            DiskCall,
            CutInRecovery,
            SlowDisk,
            Pause,
            Isolate,
            Partition,
            Weather,
            StepWall,
            FlipLog,
            FlipEngine,
            RollBackEngine,
            Wipe,
            Ambush,
        ]
    };
}

/// These strike on a schedule of their own, so that they coincide with the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientFault {
    Crash,
    Pause,
    Isolate,
    Disconnect,
    /// A pause just as the reply to a renewal is on its way, and no network after it.
    Ambush,
}

impl ClientFault {
    pub const ALL: [Self; 5] =
        [Self::Crash, Self::Pause, Self::Isolate, Self::Disconnect, Self::Ambush];
}

pub enum FaultEvent {
    Next,
    NextAtClient,
    Strike(Fault, usize),
    /// A stopping node's process ends, even after the faults have.
    Exit(usize),
    ClearWeather,
    FreeDisk(usize),
    /// Node 0 restarts without its hold on the feature level, even after the faults have stopped.
    Upgrade,
}

#[derive(Default)]
pub struct Ambushes {
    /// None strikes before then, so that the cluster gets work done in between.
    rest_until: Duration,
    /// Whose next renewal is awaited.
    client: Option<usize>,
}

impl Sim {
    pub(super) fn start_faults(&mut self) {
        self.faults_are_on = true;
        self.after(Duration::ZERO, Event::Fault(FaultEvent::Next));
        if let Some(at) = self.plan.upgrade_at {
            self.after(at, Event::Fault(FaultEvent::Upgrade));
        }
        if self.plan.has_operator {
            self.after(self.plan.fault_interval, Event::Operator);
        }
        if !self.plan.client_faults.is_empty() {
            self.after(self.plan.fault_interval, Event::Fault(FaultEvent::NextAtClient));
        }
    }

    /// Ends every fault, but for lost disks and wrong clocks. A client's pause runs out by itself.
    pub(super) fn stop_faults(&mut self) {
        self.headline(|| "the faults stop".into());
        self.faults_are_on = false;
        self.network.heal();
        for index in 0..self.hosts.len() {
            if self.hosts[index].power.tripped() {
                self.kill(index);
            }
            let host = &mut self.hosts[index];
            host.power.restore();
            (host.paused_until, host.slow_disk_until) = (self.now, self.now);
            host.stalled_engine_until = self.now;
            host.free_disk(&self.plan);
            self.restart_after(index, Duration::ZERO);
        }
    }

    pub(super) fn restart_after(&mut self, host: usize, downtime: Duration) {
        self.after(downtime, Event::Host(host, HostEvent::Start));
    }

    pub(super) fn fault_event(&mut self, event: FaultEvent) {
        match event {
            FaultEvent::Exit(host) if self.hosts[host].core().is_some_and(Core::is_stopping) => {
                self.kill(host);
                let downtime = self.between(ms(10), ms(1_000));
                self.restart_after(host, downtime);
            }
            FaultEvent::Exit(_) => {}
            FaultEvent::Upgrade => {
                self.hosts[0].held_feature_level = None;
                self.strike(Fault::Stop, 0);
            }
            _ if !self.faults_are_on => {}
            FaultEvent::FreeDisk(host) => self.hosts[host].free_disk(&self.plan),
            FaultEvent::ClearWeather => self.network.weather = Weather::default(),
            FaultEvent::Strike(fault, host) => self.strike(fault, host),
            FaultEvent::NextAtClient => {
                self.strike_client();
                let pause = self.between(Duration::ZERO, 2 * self.plan.fault_interval);
                self.after(pause, Event::Fault(FaultEvent::NextAtClient));
            }
            FaultEvent::Next => {
                let fault = self.plan.faults[self.rng.usize(..self.plan.faults.len())];
                let shard = self.rng.u32(..self.plan.shards);
                let leader = self.leader(shard).filter(|_| self.rng.bool());
                let host = leader.unwrap_or_else(|| self.rng.usize(..self.hosts.len()));
                self.strike(fault, host);
                let pause = self.between(Duration::ZERO, 2 * self.plan.fault_interval);
                self.after(pause, Event::Fault(FaultEvent::Next));
            }
        }
    }

    fn strike_client(&mut self) {
        let fault = self.plan.client_faults[self.rng.usize(..self.plan.client_faults.len())];
        let client = self.rng.usize(..self.plan.clients);
        let longest = if self.rng.bool() { ms(500) } else { ms(4_000) };
        let span = self.between(ms(10), longest);
        self.headline(|| format!("{fault:?} at client {client} for {span:?}"));
        self.count("faults");
        match fault {
            ClientFault::Crash => self.restart_client(client),
            ClientFault::Pause => self.clients[client].paused_until = self.now + span,
            ClientFault::Isolate => self.isolate_client(client, span),
            ClientFault::Disconnect => self.disconnect_client(client, span / 10),
            ClientFault::Ambush => self.ambushes.client = Some(client),
        }
    }

    /// The reply to a renewal has just left for `client`.
    pub(super) fn ambush_renewal(&mut self, client: usize, valid: Duration) {
        if self.faults_are_on && self.ambushes.client.take_if(|c| *c == client).is_some() {
            let pause = self.between(Duration::ZERO, valid);
            self.headline(|| format!("client {client} pauses for {pause:?}, and is cut off"));
            self.count("renewals_ambushed");
            self.clients[client].paused_until = self.now + pause;
            self.isolate_client(client, pause + valid);
        }
    }

    fn strike(&mut self, fault: Fault, host: usize) {
        let longest = if self.rng.bool() { ms(500) } else { ms(4_000) };
        let span = self.between(ms(10), longest);
        self.headline(|| format!("{fault:?} at node {host} for {span:?}"));
        self.count("faults");
        match fault {
            Fault::Crash | Fault::PowerCut | Fault::CutInRecovery => {
                self.kill(host);
                let power = &self.hosts[host].power;
                power.restore();
                if fault != Fault::Crash {
                    power.cut();
                }
                if fault == Fault::CutInRecovery {
                    power.fail_after(self.rng.u64(..8), DiskFault::PowerCut);
                }
                self.restart_after(host, span);
            }
            Fault::Relocate => self.relocate(host, span),
            Fault::RelocateAll => {
                (0..self.hosts.len()).for_each(|host| self.strike(Fault::Relocate, host))
            }
            Fault::Stop => self.stop(host, span / 8),
            Fault::Blackout => {
                (0..self.hosts.len()).for_each(|host| self.strike(Fault::PowerCut, host))
            }
            Fault::DiskCall => {
                let kinds = [
                    DiskFault::PowerCut,
                    DiskFault::Crash,
                    DiskFault::IoError,
                    DiskFault::DiskFull,
                ];
                self.hosts[host].power.fail_after(self.rng.u64(..12), kinds[self.rng.usize(..4)]);
            }
            Fault::SlowDisk => self.hosts[host].slow_disk_until = self.now + span,
            Fault::FillDisk => {
                let left = self.rng.choice([0, 20 << 10, 100 << 10]).expect("a choice");
                self.hosts[host].fill_disk(left);
                self.after(span, Event::Fault(FaultEvent::FreeDisk(host)));
            }
            Fault::StallEngine => self.hosts[host].stalled_engine_until = self.now + 2 * span,
            Fault::Pause => self.hosts[host].paused_until = self.now + span,
            Fault::Isolate => self.isolate(host, span),
            Fault::Partition => self.partition(span),
            Fault::Weather => {
                let mut percent = |most| if self.rng.bool() { self.rng.u8(1..most) } else { 0 };
                let (loss_percent, duplicate_percent, delay_percent) =
                    (percent(20), percent(20), percent(30));
                self.network.weather = Weather {
                    loss_percent,
                    duplicate_percent,
                    delay_percent,
                    longest_delay: longest / 2,
                };
                self.after(span, Event::Fault(FaultEvent::ClearWeather));
            }
            Fault::StepWall => {
                if let Some((host, _)) = self.plan.wrong_wall {
                    self.hosts[host].wall_error_us = self.rng.i64(-1..=1) * HOUR_US;
                    self.count("wall_clocks_stepped");
                }
            }
            Fault::FlipLog | Fault::FlipEngine | Fault::RollBackEngine | Fault::Wipe => {
                self.damage(fault, host, span)
            }
            Fault::Ambush => {}
        }
    }

    pub(super) fn stop(&mut self, host: usize, exit_after: Duration) {
        if let Some(process) = &mut self.hosts[host].process {
            process.core.begin_stop();
            self.receive(host, Input::Visit);
            self.after(exit_after, Event::Fault(FaultEvent::Exit(host)));
        }
    }

    /// A node that has no map could tell no one, and one at level 1 would refuse to start.
    pub(super) fn relocate(&mut self, index: usize, downtime: Duration) {
        let host = &self.hosts[index];
        let may_move =
            |core: &Core| core.is_member() && core.map().is_some_and(|map| map.feature_level > 1);
        if host.core().is_some_and(may_move) && !self.doomed.contains(&host.node_id) {
            self.kill(index);
            self.hosts[index].port += 1;
            self.restart_after(index, downtime);
        }
    }

    fn partition(&mut self, span: Duration) {
        let hosts = (0..self.hosts.len()).map(End::Host);
        let ends: Vec<(End, bool)> = hosts
            .chain((0..self.clients.len()).map(End::Client))
            .map(|end| (end, self.rng.bool()))
            .collect();
        let style = self.rng.u8(..3);
        for (&(from, from_side), &(to, to_side)) in
            ends.iter().flat_map(|a| ends.iter().map(move |b| (a, b)))
        {
            let is_cut = match style {
                0 => from_side != to_side,
                1 => from_side && !to_side,
                _ => self.chance(25),
            };
            if is_cut {
                self.cut(from, to, span);
            }
        }
    }

    /// Whether a majority of each group would be left, and each loss could be mended by itself.
    fn can_lose(&self, node_id: u64) -> bool {
        let members = self.map.members.iter().map(|member| member.node_id);
        let lost = members.filter(|id| *id == node_id || self.doomed.contains(id)).count();
        // Otherwise any three may come to be a group, or one's replicas be planned onto the other.
        let spare = if self.plan.replication == 5 && !self.plan.has_operator { 2 } else { 1 };
        self.plan.replication >= 3 && lost <= spare && self.map.member(node_id).is_some()
    }

    fn damage(&mut self, fault: Fault, index: usize, downtime: Duration) {
        let node_id = self.hosts[index].node_id;
        if !self.can_lose(node_id) {
            return;
        }
        // Damage to frames that are not sealed yet cannot be told from a torn tail.
        let sealed =
            self.hosts[index].process.as_mut().is_some_and(|process| process.log.seal().is_ok());
        if !sealed {
            return;
        }
        self.doomed.insert(node_id);
        if self.map.moving_groups().next().is_some() {
            self.count("disks_lost_in_a_move");
        }
        if fault == Fault::FlipEngine {
            self.hosts[index].engine.flip_byte();
            return;
        }
        self.kill(index);
        let host = &mut self.hosts[index];
        match fault {
            Fault::Wipe => host.wipe(&self.plan, &mut self.rng),
            Fault::RollBackEngine => drop(host.engine.roll_back()),
            _ => {
                let files = host.log.files();
                let (name, bytes) = &files[self.rng.usize(..files.len())];
                host.log.flip_byte(name, self.rng.u64(..=*bytes));
            }
        }
        self.restart_after(index, downtime);
    }

    /// A new client writes at the successor, while one that knows no better reads at `old`.
    fn ambush_handover(&mut self, old: usize, shard: u32) {
        let mut features = self.features.iter_mut().enumerate();
        let Some((feature, [write, read])) =
            features.find_map(|(i, feature)| Some((i, feature.write_and_read(shard)?)))
        else {
            return;
        };
        self.count("handovers_ambushed");
        let (writer, reader) = (self.add_client(0, false), self.rng.usize(..self.plan.clients));
        self.cut(End::Client(writer), End::Host(old), ms(1_000));
        for (client, operation, longest_ms) in [(writer, write, 20), (reader, read, 400)] {
            let delay = self.between(ms(0), ms(longest_ms));
            self.after(
                delay,
                Event::Client(client, ClientEvent::AmbushCall { feature, operation }),
            );
        }
    }

    pub(super) fn plan_ambush(&mut self, host: usize, effects: &Effects) {
        if !self.faults_are_on
            || self.now < self.ambushes.rest_until
            || !self.plan.faults.contains(&Fault::Ambush)
        {
            return;
        }
        let batches = || effects.messages.values();
        let sends =
            |kind| batches().flat_map(|batch| &batch.raft).any(|m| m.kind() == kind && !m.reject);
        let handover = batches().flat_map(|b| &b.raft).find(|m| m.kind() == Kind::TimeoutNow);
        let fault = if let Some(handover) = handover.filter(|_| self.chance(60)) {
            self.ambush_handover(host, handover.group);
            Fault::Isolate
        } else if sends(Kind::VoteResponse) && self.chance(15) {
            Fault::PowerCut
        } else if batches().any(|batch| !batch.pulls.is_empty() || !batch.pulled.is_empty())
            && self.chance(5)
        {
            Fault::DiskCall
        } else if sends(Kind::AppendResponse) && self.rng.u16(..1_000) == 0 {
            Fault::Blackout
        } else {
            return;
        };
        self.count("ambushes");
        self.ambushes.rest_until = self.now + ms(500);
        self.after(Duration::ZERO, Event::Fault(FaultEvent::Strike(fault, host)));
    }
}
