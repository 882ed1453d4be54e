//! Cluster time: one timeline for deadlines, which no single wall clock can move.
//!
//! It runs on the monotonic clock. Nodes sample each other by round trips, and bend their rate a
//! little: toward each other, and more gently toward the median wall clock. A starting node adopts
//! its running peers' time. If none runs, each guesses from its wall clock and the offset that it
//! last logged, and a majority's lower median wins, but never below a time already logged. A wrong
//! guess can thus only make keys live longer.
//!
//! Once it runs, a node samples only its neighbours, so that a large cluster costs it no more than a
//! small one. It asks all members again when it hears none of those.
//!
//! A node steps its own time only when it is past [`MAX_SKEW_US`] from the median; or when it is well
//! behind a time that a shard has committed, where the shard would refuse every write as expired.
//! Peers that started cold apart, or that drifted apart in a long partition, can lead it there.
//!
//! A step must end no lease early. So nodes log and pass on the latest time that any has stepped forward
//! to, and cluster time counts toward a lease's end only from [a little later](Clock::steady_from_us). A
//! restart is a step too, unless the node starts where its own wall clock says that it would have been.
//! A leader that ends a lease so has sampled a majority of its group since the grant. One of those agreed
//! with the leader that made the grant, and has told of any step since.
//!
//! After a step back, a node neither leads nor vouches for a leader until no peer can still steer by
//! a sample of its old time. The two could otherwise swap their times.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::core::Now;
use crate::wire::{Ping, Pong};

/// A replica leads only while it knows itself this close to a majority of its group.
pub const MAX_SKEW_US: i64 = 500_000;
/// A node that starts this close to its own guess has not stepped.
pub const MAX_UNNOTED_STEP_US: i64 = 50_000;

/// A time this far below a committed one cannot be from a node that agreed with its leader.
const MAX_BEHIND_LOG_US: i64 = 2 * MAX_SKEW_US;
const PING_INTERVAL_US: i64 = 500_000;
/// A peer that has not answered for this long has no say in the median.
const FRESH_US: i64 = 2_000_000;
/// A sample is fresh for that long from its arrival, and a pong that takes longer than this is ignored.
const STEP_BACK_WAIT_US: i64 = FRESH_US + 2 * MAX_SKEW_US;
/// How long a cold start that has a majority waits for the other members' guesses.
const COLD_START_WAIT_US: i64 = 1_000_000;
/// An error is corrected at the rate that would remove it in this many seconds, up to a cap.
const SLEW_SECONDS: i64 = 10;
/// Above the drift that we assume (1,000 ppm) plus the wall's pull, so nodes always converge.
const MAX_PEER_SLEW_PPM: i64 = 3_000;
const MAX_WALL_SLEW_PPM: i64 = 500;
/// Two nodes' times part by less than 1 µs in this many: drift and slew on both sides.
const AGING_DIVISOR: i64 = 100;
/// An older sample agrees with nothing.
const MAX_SAMPLE_AGE_US: i64 = MAX_SKEW_US * AGING_DIVISOR;
/// Clocks past the year 2255 would make revisions too large for a JavaScript number.
const MAX_TIME_US: u64 = 1 << 53;

/// What the log last recorded of cluster time.
#[derive(Clone, Copy, Default)]
pub struct Logged {
    pub time_us: u64,
    pub offset_us: i64,
    pub stepped_to_us: u64,
}

pub struct Clock {
    run_id: u64,
    logged: Logged,
    /// The latest time that this node's replicas have applied.
    committed_us: u64,
    stepped_to_us: u64,
    /// On the monotonic clock. Until then a peer may go by its time from before a step back.
    doubtful_until_us: i64,
    /// The other members, by node id.
    peers: BTreeMap<u64, Peer>,
    running: Option<Running>,
    majority_since_us: Option<i64>,
    started_without_some: bool,
    may_have_stepped_back: bool,
}

#[derive(Clone, Copy)]
struct Running {
    mono_us: i64,
    time_us: i64,
    slew_ppm: i64,
}

#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// It is leaving or away, perhaps because it is dead, so a majority need not count on it.
    pub is_spare: bool,
    /// It is no neighbour.
    pub is_far: bool,
}

#[derive(Default)]
struct Peer {
    standing: Standing,
    pinged_at_us: Option<i64>,
    sample: Option<Sample>,
}

/// A peer's clocks, as offsets from our monotonic clock.
#[derive(Clone, Copy)]
struct Sample {
    asked_at_us: i64,
    at_us: i64,
    /// `time_offset_us` was within this of the truth at `at_us`.
    error_us: i64,
    running: bool,
    time_offset_us: i64,
    wall_offset_us: i64,
    logged_us: i64,
    committed_us: i64,
}

impl Sample {
    fn error_at(&self, mono_us: i64) -> i64 {
        self.error_us + (mono_us - self.at_us) / AGING_DIVISOR
    }
}

fn micros(mono: Duration) -> i64 {
    mono.as_micros() as i64
}

/// The two middle values, which are the same one if the count is odd.
fn middle(values: impl Iterator<Item = i64>) -> Option<(i64, i64)> {
    let mut values: Vec<i64> = values.collect();
    values.sort_unstable();
    Some((values[values.len().checked_sub(1)? / 2], values[values.len() / 2]))
}

impl Clock {
    pub fn new(run_id: u64, logged: Logged) -> Self {
        Self {
            run_id,
            logged,
            committed_us: 0,
            stepped_to_us: logged.stepped_to_us.min(MAX_TIME_US),
            doubtful_until_us: 0,
            peers: BTreeMap::new(),
            running: None,
            majority_since_us: None,
            started_without_some: false,
            may_have_stepped_back: false,
        }
    }

    /// Takes all the other members, by id.
    pub fn set_peers(&mut self, peers: impl Iterator<Item = (u64, Standing)>) {
        let mut known = std::mem::take(&mut self.peers);
        let peer =
            |(id, standing)| (id, Peer { standing, ..known.remove(&id).unwrap_or_default() });
        self.peers = peers.map(peer).collect();
    }

    pub fn time_us(&self, mono: Duration) -> Option<u64> {
        let Running { mono_us, time_us, slew_ppm } = self.running?;
        let elapsed = micros(mono) - mono_us;
        Some((time_us + elapsed + elapsed * slew_ppm / 1_000_000) as u64)
    }

    /// An entry with an earlier time may be from before a step forward, or from a leader that had not
    /// yet seen one. Even so, it was made before this time.
    pub fn steady_from_us(&self) -> u64 {
        match self.stepped_to_us {
            0 => 0,
            stepped_to_us => stepped_to_us + MAX_SAMPLE_AGE_US as u64,
        }
    }

    /// Until it runs, that is what it has recovered, so that no purge loses it.
    pub fn to_log(&self, now: Now) -> Logged {
        let running = |time_us: u64| (time_us, time_us.wrapping_sub(now.wall_us) as i64);
        let recovered = (self.logged.time_us, self.logged.offset_us);
        let (time_us, offset_us) = self.time_us(now.mono).map_or(recovered, running);
        Logged { time_us, offset_us, stepped_to_us: self.stepped_to_us }
    }

    fn is_trusted(&self, mono: Duration) -> bool {
        self.running.is_some() && micros(mono) >= self.doubtful_until_us
    }

    /// True once, after a cold start that did not hear every member's guess.
    pub fn take_partial_cold_start(&mut self) -> bool {
        std::mem::take(&mut self.started_without_some)
    }

    /// True once, after a step back or a restart that may hide one. The node must log its new offset before
    /// it vouches for a leader, or a restart could undo that step unnoted.
    pub fn take_step_back(&mut self) -> bool {
        std::mem::take(&mut self.may_have_stepped_back)
    }

    /// Whether this node's time is known to be within [`MAX_SKEW_US`] of that peer's.
    pub fn agrees_with(&self, node_id: u64, mono: Duration) -> bool {
        let sample = self.peers.get(&node_id).and_then(|peer| peer.sample);
        let (Some(own), Some(sample)) = (self.time_us(mono), sample) else { return false };
        let skew = (own as i64 - micros(mono) - sample.time_offset_us).abs();
        self.is_trusted(mono)
            && sample.running
            && skew + sample.error_at(micros(mono)) <= MAX_SKEW_US
    }

    pub fn has_sampled_since(&self, node_id: u64, since: Duration) -> bool {
        let sample = self.peers.get(&node_id).and_then(|peer| peer.sample);
        sample.is_some_and(|sample| sample.asked_at_us >= micros(since))
    }

    pub fn pong(&self, ping: Ping, now: Now) -> Pong {
        let time_us = self.time_us(now.mono);
        Pong {
            ping: Some(ping),
            running: self.is_trusted(now.mono),
            time_us: time_us.unwrap_or_else(|| self.guess_us(now) as u64),
            wall_us: now.wall_us.min(MAX_TIME_US),
            logged_us: self.logged.time_us,
            committed_us: self.committed_us,
            stepped_to_us: self.stepped_to_us,
        }
    }

    pub fn hear(&mut self, node_id: u64, pong: &Pong, mono: Duration) {
        let (Some(peer), Some(ping)) = (self.peers.get_mut(&node_id), pong.ping) else { return };
        let at_us = micros(mono);
        let plausible = pong.time_us.max(pong.wall_us).max(pong.logged_us).max(pong.committed_us)
            <= MAX_TIME_US;
        if ping.run_id != self.run_id || ping.sent_at_us > at_us as u64 || !plausible {
            return;
        }
        self.stepped_to_us = self.stepped_to_us.max(pong.stepped_to_us.min(MAX_TIME_US));
        let error_us = (at_us - ping.sent_at_us as i64 + 1) / 2;
        if error_us > MAX_SKEW_US {
            return;
        }
        let mut sample = Sample {
            asked_at_us: ping.sent_at_us as i64,
            at_us,
            error_us,
            running: pong.running,
            time_offset_us: pong.time_us as i64 - (at_us - error_us),
            wall_offset_us: pong.wall_us as i64 - (at_us - error_us),
            logged_us: pong.logged_us as i64,
            committed_us: pong.committed_us as i64,
        };
        // A slow round trip confirms a sharper sample rather than replacing it.
        if let Some(old) = peer.sample.filter(|old| old.running && sample.running) {
            let apart = (old.time_offset_us - sample.time_offset_us).abs();
            if old.error_at(at_us) < error_us && apart <= error_us + old.error_at(at_us) {
                (sample.time_offset_us, sample.error_us, sample.asked_at_us) =
                    (old.time_offset_us, old.error_at(at_us), old.asked_at_us);
            }
        }
        peer.sample = Some(sample);
    }

    pub fn note_committed(&mut self, time_us: u64) {
        self.committed_us = self.committed_us.max(time_us.min(MAX_TIME_US));
    }

    /// Steers by the latest samples, and returns the pings that are due.
    pub fn tick(&mut self, now: Now) -> Vec<(u64, Ping)> {
        let mono_us = micros(now.mono);
        let samples = self.with_a_say().filter_map(|peer| peer.sample);
        let fresh: Vec<Sample> = samples.filter(|s| mono_us - s.at_us <= FRESH_US).collect();
        let committed = fresh.iter().filter(|s| s.running).map(|s| s.committed_us);
        let floor_us = committed.fold(self.committed_us as i64, i64::max);
        let before_us = self.time_us(now.mono);
        self.running = match before_us {
            Some(time_us) => Some(self.steer(time_us as i64, &fresh, floor_us, now)),
            None => {
                self.start(&fresh, now).map(|time_us| Running { mono_us, time_us, slew_ppm: 0 })
            }
        };
        if let Some(running) =
            self.running.as_mut().filter(|r| r.time_us < floor_us - MAX_BEHIND_LOG_US)
        {
            tracing::warn!(
                by_ms = (floor_us - running.time_us) / 1_000,
                "cluster time here was behind a shard's log; catching up"
            );
            running.time_us = floor_us;
        }
        if let Some(after_us) = self.time_us(now.mono) {
            self.note_step(before_us, after_us, now);
        }

        let ping = Ping { run_id: self.run_id, sent_at_us: mono_us as u64 };
        let mut due = Vec::new();
        let asks_all = self.running.is_none() || fresh.is_empty();
        for (&node_id, peer) in
            self.peers.iter_mut().filter(|(_, p)| asks_all || !p.standing.is_far)
        {
            let Standing { is_spare, is_far } = peer.standing;
            let settled = self.running.is_some()
                && (is_spare || is_far || peer.sample.is_some_and(|s| s.running));
            if !settled || peer.pinged_at_us.is_none_or(|at| mono_us - at >= PING_INTERVAL_US) {
                peer.pinged_at_us = Some(mono_us);
                due.push((node_id, ping));
            }
        }
        due
    }

    /// `before_us` is `None` if it has just started.
    fn note_step(&mut self, before_us: Option<u64>, after_us: u64, now: Now) {
        // Below its guess too: its wall clock has then moved, and cannot tell how long it was down.
        let is_off_guess = before_us.is_none()
            && self.logged.time_us != 0
            && (after_us as i64 - self.guess_us(now)).abs() > MAX_UNNOTED_STEP_US;
        let before_us = before_us.unwrap_or(after_us);
        if is_off_guess || after_us > before_us {
            self.stepped_to_us = self.stepped_to_us.max(after_us);
        }
        if after_us < before_us {
            self.doubtful_until_us = micros(now.mono) + STEP_BACK_WAIT_US;
        }
        self.may_have_stepped_back |= is_off_guess || after_us < before_us;
    }

    fn with_a_say(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values().filter(|peer| self.running.is_none() || !peer.standing.is_far)
    }

    fn is_majority(&self, peers: usize) -> bool {
        let expected = self.with_a_say().filter(|peer| !peer.standing.is_spare).count();
        // A node that takes over from the only other one must still ask that one for the time.
        2 * (peers + 1) > expected + 1 && (peers > 0 || self.peers.is_empty())
    }

    fn guess_us(&self, now: Now) -> i64 {
        now.wall_us.saturating_add_signed(self.logged.offset_us).clamp(1, MAX_TIME_US) as i64
    }

    fn start(&mut self, fresh: &[Sample], now: Now) -> Option<i64> {
        let mono_us = micros(now.mono);
        let time = |sample: &Sample| mono_us + sample.time_offset_us;
        if let Some((lower, _)) = middle(fresh.iter().filter(|s| s.running).map(time)) {
            return Some(lower.max(1));
        }
        if !self.is_majority(fresh.len()) {
            self.majority_since_us = None;
            return None;
        }
        let waited_us = mono_us - *self.majority_since_us.get_or_insert(mono_us);
        if fresh.len() < self.peers.len() && waited_us < COLD_START_WAIT_US {
            return None;
        }
        self.started_without_some = fresh.len() < self.peers.len();
        let (lower, _) = middle(fresh.iter().map(time).chain([self.guess_us(now)]))?;
        fresh.iter().map(|s| s.logged_us).chain([self.logged.time_us as i64, lower, 1]).max()
    }

    fn steer(&self, time_us: i64, fresh: &[Sample], floor_us: i64, now: Now) -> Running {
        let mono_us = micros(now.mono);
        let own_offset_us = time_us - mono_us;
        let slew = |error_us: i64, max_ppm: i64| (error_us / SLEW_SECONDS).clamp(-max_ppm, max_ppm);

        // Only what a sample's error cannot explain, or one-sided delays would drag time along.
        let ahead = |sample: &Sample| {
            let apart = sample.time_offset_us - own_offset_us;
            apart.signum() * (apart.abs() - sample.error_us).max(0)
        };
        let running = || fresh.iter().filter(|sample| sample.running);
        let (lower, upper) = middle(running().map(ahead).chain([0])).unwrap_or_default();
        // The peers catch up with a committed time only if this node stays to tell them of it.
        let is_below_log = lower < 0 && time_us + lower < floor_us - MAX_BEHIND_LOG_US;
        if lower.abs() > MAX_SKEW_US && self.is_majority(running().count()) && !is_below_log {
            tracing::warn!(by_ms = lower / 1_000, "cluster time here was off; adopting the peers'");
            return Running { mono_us, time_us: (time_us + lower).max(1), slew_ppm: 0 };
        }
        let mut slew_ppm = slew((lower + upper) / 2, MAX_PEER_SLEW_PPM);

        if self.is_majority(fresh.len()) {
            let walls = fresh.iter().map(|sample| sample.wall_offset_us - own_offset_us);
            let own_wall = now.wall_us.min(MAX_TIME_US) as i64 - time_us;
            let (lower, upper) = middle(walls.chain([own_wall])).unwrap_or_default();
            // Of an even count, the middle value nearest to us: the other may be the wrong one.
            slew_ppm += slew(0.clamp(lower, upper), MAX_WALL_SLEW_PPM);
        }
        Running { mono_us, time_us, slew_ppm }
    }
}
