//! A whole cluster and its clients in one thread, on a simulated network, disks and clocks.
//!
//! The nodes are the shipped [`Core`](ringkeep_node::core::Core) over the shipped log, and the
//! clients are the shipped router, lease keeper and watch polls. Only what the drivers do with
//! sockets and threads is replaced. Everything is drawn from one seed, so a run replays exactly.
//!
//! [`sweep`] runs random faults under the `features`' workloads and invariants. `scenarios`
//! drives the same [`Sim`] by script.

mod client;
pub mod costs;
mod features;
mod healing;
mod host;
mod nemesis;
mod network;
mod operator;
mod plan;
#[cfg(test)]
mod scenarios;
pub mod sweep;
mod trace;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ringkeep_node::core::ConnectionId;
use ringkeep_proto::v1::ClusterMap;

use self::client::{Client, ClientEvent};
use self::features::Feature;
use self::host::{Host, HostEvent};
use self::nemesis::{Ambushes, FaultEvent};
use self::network::Network;
pub use self::plan::Plan;
use self::trace::Trace;

/// A broken promise, in words.
pub type Violation = String;
pub type Checked<T = ()> = Result<T, Violation>;
/// How often each rare path was taken.
pub type Paths = BTreeMap<&'static str, u64>;

enum Event {
    Host(usize, HostEvent),
    Client(usize, ClientEvent),
    Fault(FaultEvent),
    Operator,
}

pub struct Sim {
    plan: Plan,
    rng: Rng,
    /// Real time. No node can read it.
    now: Duration,
    /// By time, and then in the order scheduled.
    events: BTreeMap<(Duration, u64), Box<Event>>,
    scheduled: u64,
    /// What the first nodes are bootstrapped with, and all that a new client knows.
    first_map: ClusterMap,
    /// The latest that any node has.
    map: Arc<ClusterMap>,
    /// The nodes whose disks were damaged or wiped, so that they may stop. Their successors have other ids.
    doomed: BTreeSet<u64>,
    hosts: Vec<Host>,
    clients: Vec<Client>,
    /// The node that each connection was opened to.
    dialed: HashMap<ConnectionId, u64>,
    network: Network,
    /// Random faults strike, and the operator acts, only while this holds.
    faults_are_on: bool,
    ambushes: Ambushes,
    features: Vec<Box<dyn Feature>>,
    /// The first that a feature has found in what a client saw.
    violation: Option<Violation>,
    paths: Paths,
    trace: Trace,
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

impl Sim {
    /// A cluster whose nodes are about to start, with no clients and no faults.
    fn new(plan: Plan, traced: bool) -> Self {
        let mut rng = Rng::with_seed(plan.seed).fork();
        let count = plan.nodes + plan.spare_nodes;
        let hosts: Vec<Host> = (0..count).map(|i| Host::new(i, &plan, &mut rng)).collect();
        let members = hosts[..plan.nodes].iter().map(Host::member).collect();
        let map = ringkeep_cluster::bootstrap(rng.u64(1..), members, plan.shards, plan.replication)
            .expect("a plan has enough nodes for its replicas");
        let feature_level = plan.upgrade_at.map_or(map.feature_level, |_| 1);
        let map = ClusterMap { rebuild_after_ms: plan.rebuild_after_ms, feature_level, ..map };
        let mut sim = Self {
            features: features::all(&plan, &mut rng),
            network: Network::new(plan.latency),
            plan,
            rng,
            now: Duration::ZERO,
            events: BTreeMap::new(),
            scheduled: 0,
            first_map: map.clone(),
            map: map.into(),
            doomed: BTreeSet::new(),
            hosts,
            clients: Vec::new(),
            dialed: HashMap::new(),
            faults_are_on: false,
            ambushes: Ambushes::default(),
            violation: None,
            paths: Paths::new(),
            trace: Trace::new(traced),
        };
        for host in 0..sim.hosts.len() {
            let delay = sim.between(ms(0), ms(100));
            sim.after(delay, Event::Host(host, HostEvent::Start));
            sim.after(delay, Event::Host(host, HostEvent::Heal));
        }
        sim
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), Box::new(event));
    }

    fn between(&mut self, least: Duration, most: Duration) -> Duration {
        Duration::from_micros(self.rng.u64(least.as_micros() as u64..=most.as_micros() as u64))
    }

    fn chance(&mut self, percent: u8) -> bool {
        percent > 0 && self.rng.u8(..100) < percent
    }

    fn count(&mut self, path: &'static str) {
        *self.paths.entry(path).or_default() += 1;
    }

    fn host_of(&self, node_id: u64) -> usize {
        (node_id % Host::IDS_PER_LIFE) as usize
    }

    fn run_for(&mut self, span: Duration) -> Checked {
        let end = self.now + span;
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), event) = next.remove_entry();
            self.now = at;
            self.trace.mix(at);
            match *event {
                Event::Host(host, event) => self.host_event(host, event)?,
                Event::Client(client, event) => self.client_event(client, event),
                Event::Fault(event) => self.fault_event(event),
                Event::Operator => self.operate(),
            }
            self.violation.take().map_or(Ok(()), Err)?;
        }
        self.now = end;
        Ok(())
    }

    /// Runs until `done`, which is asked every few milliseconds, or fails after `limit`.
    fn run_until(
        &mut self,
        what: &str,
        limit: Duration,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> Checked {
        let deadline = self.now + limit;
        while !done(self) {
            if self.now >= deadline {
                let hosts: Vec<String> = self.hosts.iter().map(Host::describe).collect();
                return Err(format!(
                    "after {limit:?}, still waiting until {what}\n{}",
                    hosts.join("\n")
                ));
            }
            self.run_for(ms(10))?;
        }
        Ok(())
    }

    /// The host on which `group`'s newest leader serves.
    fn leader(&self, group: u32) -> Option<usize> {
        let leaders = self.hosts.iter().enumerate().filter_map(|(i, host)| {
            let replica = host.core()?.replicas().find(|r| r.group == group && r.serving)?;
            Some((replica.term, i))
        });
        leaders.max().map(|(_, host)| host)
    }

    fn all_groups_serve(&self) -> bool {
        self.map.groups().all(|(group, _)| self.leader(group).is_some())
    }
}
