//! Cluster time on machines whose clocks are wrong, step and drift.

use std::time::Duration;

use super::START_US;
use crate::core::cluster::clock::{Clock, Logged};
use crate::core::log::buffer::LogBuffer;
use crate::core::{MAX_SKEW_US, Now, TICK};

const SECOND_US: i64 = 1_000_000;
const HOUR_US: i64 = 3_600 * SECOND_US;

struct Host {
    /// `None` while it is down.
    clock: Option<Clock>,
    wall_error_us: i64,
    drift_ppm: i64,
    last_time_us: Option<u64>,
}

struct World {
    hosts: Vec<Host>,
    elapsed_us: i64,
    may_step: bool,
}

impl World {
    /// Three hosts, of which the first `up` run.
    fn new(wall_errors_us: [i64; 3], up: usize) -> Self {
        let host =
            |wall_error_us| Host { clock: None, wall_error_us, drift_ppm: 0, last_time_us: None };
        let mut world =
            Self { hosts: wall_errors_us.map(host).into(), elapsed_us: 0, may_step: false };
        (0..up).for_each(|i| world.boot(i, Logged::default()));
        world
    }

    fn boot(&mut self, i: usize, logged: Logged) {
        let mut clock = Clock::new(i as u64, logged);
        clock.set_peers((0..3).filter(|&id| id != i as u64).map(|id| (id, Default::default())));
        (self.hosts[i].clock, self.hosts[i].last_time_us) = (Some(clock), None);
    }

    fn now(&self, i: usize) -> Now {
        let (host, elapsed_us) = (&self.hosts[i], self.elapsed_us);
        let mono_us = i as i64 * HOUR_US + elapsed_us + elapsed_us * host.drift_ppm / SECOND_US;
        let wall_us = START_US.saturating_add_signed(elapsed_us + host.wall_error_us);
        Now { mono: Duration::from_micros(mono_us as u64), wall_us }
    }

    /// Checks at each tick that no host's time has stepped or gone backwards.
    fn run(&mut self, seconds: i64) {
        let tick_us = TICK.as_micros() as i64;
        for _ in 0..seconds * SECOND_US / tick_us {
            self.elapsed_us += tick_us;
            for i in 0..3 {
                let now = self.now(i);
                let Host { clock: Some(clock), last_time_us, .. } = &mut self.hosts[i] else {
                    continue;
                };
                let (pings, time_us) = (clock.tick(now), clock.time_us(now.mono));
                if let Some(last_us) = std::mem::replace(last_time_us, time_us) {
                    let step_us = time_us.unwrap() as i64 - last_us as i64;
                    let is_smooth = (step_us - tick_us).abs() < tick_us / 100;
                    assert!(is_smooth || self.may_step, "a step of {step_us} µs");
                }
                for (peer, ping) in pings {
                    let Some(clock) = &self.hosts[peer as usize].clock else { continue };
                    let pong = clock.pong(ping, self.now(peer as usize));
                    self.hosts[i].clock.as_mut().unwrap().hear(peer, &pong, now.mono);
                }
            }
        }
    }

    #[track_caller]
    fn assert_ahead_of_real_time(&self, by_us: i64, within_us: i64) {
        for host in self.hosts.iter().filter(|host| host.clock.is_some()) {
            let ahead_us = host.last_time_us.unwrap() as i64 - START_US as i64 - self.elapsed_us;
            assert!((ahead_us - by_us).abs() <= within_us, "{ahead_us} µs ahead");
        }
    }
}

#[test]
fn a_cold_start_outvotes_one_wrong_wall() {
    for (i, error_us) in (0..3).flat_map(|i| [(i, HOUR_US), (i, -HOUR_US)]) {
        let mut world = World::new([0; 3], 3);
        world.hosts[i].wall_error_us = error_us;
        world.run(60);
        world.assert_ahead_of_real_time(0, 1_000);
    }
}

#[test]
fn a_minority_waits_and_a_bare_majority_takes_the_earlier_guess() {
    let mut world = World::new([HOUR_US, 0, 0], 1);
    world.run(10);
    assert_eq!(world.hosts[0].last_time_us, None);
    world.boot(1, Logged::default());
    world.run(60);
    world.assert_ahead_of_real_time(0, 1_000);
}

#[test]
fn a_cold_start_is_never_below_logged_time_and_keeps_the_logged_offset() {
    let mut world = World::new([-HOUR_US; 3], 2);
    world.boot(2, Logged { time_us: START_US + SECOND_US as u64, ..Logged::default() });
    world.run(2);
    world.assert_ahead_of_real_time(SECOND_US, SECOND_US / 4);

    let mut world = World::new([HOUR_US; 3], 0);
    (0..3)
        .for_each(|i| world.boot(i, Logged { time_us: 1, offset_us: -HOUR_US, stepped_to_us: 0 }));
    world.run(2);
    world.assert_ahead_of_real_time(0, 2_000);
}

#[test]
fn a_restarted_host_adopts_its_peers_time() {
    let mut world = World::new([0, 0, HOUR_US], 3);
    world.run(5);
    world.boot(2, Logged::default());
    world.run(1);
    world.assert_ahead_of_real_time(0, 1_000);
}

#[test]
fn one_stepping_wall_moves_nothing_and_all_of_them_only_bend_the_rate() {
    let mut world = World::new([0; 3], 3);
    for error_us in [0, HOUR_US, -HOUR_US, i64::MAX / 2, i64::MIN] {
        world.hosts[1].wall_error_us = error_us;
        world.run(30);
        world.assert_ahead_of_real_time(0, 1_000);
    }
    world.hosts.iter_mut().for_each(|host| host.wall_error_us = -HOUR_US);
    world.run(100);
    world.assert_ahead_of_real_time(-50_000, 5_000);
}

#[test]
fn drifting_hosts_agree_until_they_stop_hearing_each_other() {
    let mut world = World::new([0; 3], 3);
    (world.hosts[0].drift_ppm, world.hosts[2].drift_ppm) = (1_000, -1_000);
    let agrees =
        |world: &World| world.hosts[0].clock.as_ref().unwrap().agrees_with(2, world.now(0).mono);
    for _ in 0..60 {
        world.run(60);
        world.assert_ahead_of_real_time(0, MAX_SKEW_US / 10);
        assert!(agrees(&world));
    }
    world.hosts[2].clock = None;
    world.run(60);
    assert!(!agrees(&world));
}

#[test]
fn all_catch_up_with_a_time_that_one_has_applied_and_then_run_smoothly() {
    let mut world = World::new([-HOUR_US; 3], 3);
    world.run(3);
    world.assert_ahead_of_real_time(-HOUR_US, MAX_SKEW_US);
    let committed_us = START_US.saturating_add_signed(world.elapsed_us);
    world.hosts[0].clock.as_mut().unwrap().note_committed(committed_us);
    world.may_step = true;
    world.run(3);
    world.may_step = false;
    world.run(10);
    world.assert_ahead_of_real_time(0, 4 * MAX_SKEW_US);
}

/// Hosts 0 and 1 have started apart, and 0 is an hour ahead. It is also the first to sample the other.
fn two_hosts_an_hour_apart() -> World {
    let mut world = World::new([0, -HOUR_US, 0], 2);
    for i in 0..2 {
        let (now, clock) = (world.now(i), world.hosts[i].clock.as_mut().unwrap());
        clock.set_peers(std::iter::empty());
        clock.tick(now);
        clock.set_peers((0..3).filter(|&id| id != i as u64).map(|id| (id, Default::default())));
    }
    world.may_step = true;
    world
}

impl World {
    fn clock(&self, i: usize) -> &Clock {
        self.hosts[i].clock.as_ref().unwrap()
    }

    /// Whether each of the first two hosts counts on the other.
    fn agreements(&self) -> [bool; 2] {
        [0, 1].map(|i| self.clock(i).agrees_with(1 - i as u64, self.now(i).mono))
    }
}

#[test]
fn a_host_that_has_stepped_back_counts_only_after_a_wait() {
    let mut world = two_hosts_an_hour_apart();
    world.run(2);
    // The other has bent its rate toward it for a moment.
    world.assert_ahead_of_real_time(-HOUR_US, 5_000);
    assert_eq!(world.agreements(), [false; 2]);
    world.run(2);
    assert_eq!(world.agreements(), [true; 2]);
    assert_eq!(world.clock(0).steady_from_us(), 0);
    assert!(world.hosts[0].clock.as_mut().unwrap().take_step_back());
}

#[test]
fn a_host_that_has_applied_a_later_time_stays_there_and_hears_of_the_others_step() {
    let mut world = two_hosts_an_hour_apart();
    world.hosts[0].clock.as_mut().unwrap().note_committed(START_US);
    world.run(2);
    world.assert_ahead_of_real_time(0, MAX_SKEW_US);
    assert_eq!(world.agreements(), [true; 2]);
    assert!([0, 1].iter().all(|&i| world.clock(i).steady_from_us() >= START_US));
}

#[test]
fn a_restart_is_a_step_only_if_the_hosts_own_wall_does_not_bear_it_out() {
    for (offset_us, is_step) in [(0, false), (-SECOND_US, true), (SECOND_US, true)] {
        let mut world = World::new([0; 3], 3);
        world.run(5);
        world.boot(2, Logged { time_us: START_US, offset_us, stepped_to_us: 0 });
        world.run(2);
        let known = [0, 1, 2].map(|i| world.clock(i).steady_from_us() > START_US);
        assert_eq!(known, [is_step; 3], "with an offset of {offset_us} µs");
        assert_eq!(world.hosts[2].clock.as_mut().unwrap().take_step_back(), is_step);
    }
}

#[test]
fn no_host_agrees_with_an_old_sample_once_time_counts_as_steady() {
    let mut world = World::new([0; 3], 3);
    world.run(5);
    world.hosts[1].clock = None;
    world.boot(2, Logged { time_us: START_US, offset_us: -SECOND_US, stepped_to_us: 0 });
    let mut agreed_for = 0;
    while world.clock(0).agrees_with(1, world.now(0).mono) {
        world.run(1);
        agreed_for += 1;
    }
    assert!(agreed_for > 10, "a sample outlasts a short silence");
    let steady_in_us = world.clock(0).steady_from_us() as i64 - START_US as i64 - world.elapsed_us;
    assert!((0..2 * SECOND_US).contains(&steady_in_us), "{steady_in_us} µs");
}

#[test]
fn a_host_that_is_not_yet_running_logs_what_it_has_recovered() {
    let mut world = World::new([0; 3], 0);
    world.boot(0, Logged { time_us: START_US, offset_us: -HOUR_US, stepped_to_us: 7 });
    world.run(5);
    let Logged { time_us, offset_us, stepped_to_us } = world.clock(0).to_log(world.now(0));
    assert_eq!((time_us, offset_us, stepped_to_us), (START_US, -HOUR_US, 7));
}

#[test]
fn an_offset_that_must_be_logged_gets_a_frame_and_counts_only_once_that_is_synced() {
    let mut world = World::new([0; 3], 3);
    world.run(2);
    let (clock, now, mut buffer) = (world.clock(0), world.now(0), LogBuffer::new(1, 0));
    assert!(buffer.close_frame(now, clock, 2).is_some() && buffer.is_offset_synced());
    assert!(buffer.close_frame(now, clock, 2).is_none());

    buffer.record_offset();
    let number = buffer.close_frame(now, clock, 2).unwrap().number;
    buffer.synced(number - 1);
    assert!(!buffer.is_offset_synced());
    buffer.synced(number);
    assert!(buffer.is_offset_synced());
}
