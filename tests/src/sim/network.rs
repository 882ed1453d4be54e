//! Links between hosts and clients. Each direction of each link fails by itself.

use std::collections::BTreeMap;
use std::time::Duration;

use ringkeep_node::core::TrafficClass;

use super::{Sim, ms};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Host(usize),
    Client(usize),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss_percent: u8,
    pub duplicate_percent: u8,
    /// Messages that are held back, for up to `longest_delay`, while later ones overtake them.
    pub delay_percent: u8,
    pub longest_delay: Duration,
}

pub struct Network {
    latency: Duration,
    pub weather: Weather,
    /// Until when each cut direction drops everything.
    cuts: BTreeMap<(End, End), Duration>,
    /// When each connection has delivered what it carries, so that order is the rule.
    busy_until: BTreeMap<(End, End, TrafficClass), Duration>,
}

impl Network {
    pub fn new(latency: Duration) -> Self {
        Self {
            latency,
            weather: Weather::default(),
            cuts: BTreeMap::new(),
            busy_until: BTreeMap::new(),
        }
    }

    pub fn heal(&mut self) {
        self.cuts.clear();
        self.weather = Weather::default();
    }
}

impl Sim {
    pub(super) fn cut(&mut self, from: End, to: End, span: Duration) {
        self.network.cuts.insert((from, to), self.now + span);
    }

    /// Cuts a host off from the other hosts. Clients still reach it.
    pub(super) fn isolate(&mut self, host: usize, span: Duration) {
        self.headline(|| format!("node {host} is cut off from its peers for {span:?}"));
        // As when a firewall resets connections. The leaders there live on, and hold their leases.
        if self.rng.bool() {
            self.hang_up(host);
        }
        for other in 0..self.hosts.len() {
            self.cut(End::Host(host), End::Host(other), span);
            self.cut(End::Host(other), End::Host(host), span);
        }
    }

    /// Cuts a client off from every host.
    pub(super) fn isolate_client(&mut self, client: usize, span: Duration) {
        for host in 0..self.hosts.len() {
            self.cut(End::Client(client), End::Host(host), span);
            self.cut(End::Host(host), End::Client(client), span);
        }
    }

    /// Whether a message gets through now.
    pub(super) fn is_open(&mut self, from: End, to: End) -> bool {
        let is_cut = self.network.cuts.get(&(from, to)).is_some_and(|&until| self.now < until);
        !is_cut && !self.chance(self.network.weather.loss_percent)
    }

    /// How long a message takes, or `None` if it is lost.
    pub(super) fn transit(&mut self, from: End, to: End, class: TrafficClass) -> Option<Duration> {
        let (weather, latency) = (self.network.weather, self.network.latency);
        if !self.is_open(from, to) {
            return None;
        }
        if self.chance(weather.delay_percent) {
            self.count("messages_reordered");
            return Some(self.between(latency, latency + weather.longest_delay));
        }
        let arrival = self.now + self.between(latency / 2, latency);
        let busy_until = self.network.busy_until.entry((from, to, class)).or_default();
        *busy_until = arrival.max(*busy_until);
        Some(*busy_until - self.now)
    }

    /// How long a second copy takes, if the network makes one.
    pub(super) fn duplicate(&mut self) -> Option<Duration> {
        self.chance(self.network.weather.duplicate_percent).then(|| {
            self.count("messages_duplicated");
            self.between(ms(0), ms(2_000))
        })
    }
}
