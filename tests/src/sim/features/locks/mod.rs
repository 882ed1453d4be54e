//! Locks, semaphores and leases. This file is the workload: applications that take, hold, cancel
//! and break them, and write under them. [`holders`] and [`grants`] judge what they see.

mod grants;
mod holders;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{put_request::Expiry, *};
use ringkeep_routing::keeper::{Event, GrantRequest, Id, LeaseKey, LockRequest};

use self::holders::Holders;
use super::Feature;
use crate::sim::client::{Command, Phase, Scene, Seen};
use crate::sim::{Checked, Plan, ms};
use crate::workload;

/// A plain lock, a reentrant read-write lock and a semaphore.
const LOCKS: usize = 3;
const SEMAPHORE_SIZE: u32 = 3;
const EPHEMERAL_PREFIXES: [&str; 2] = ["{e0}", "{e1}"];

pub struct Locks {
    rng: Rng,
    plan: Plan,
    last_id: Id,
    tasks: BTreeMap<Id, Task>,
    /// By client: the leases that its locks have used, each with one of those locks.
    leases_used: BTreeMap<usize, BTreeMap<LeaseKey, usize>>,
    /// The locks and prefixes that have not been seen empty since the last task ended.
    uncleared: BTreeSet<Bytes>,
    last_task_at: Duration,
    look_at: Duration,
    holders: Holders,
}

/// A part of an application, which wants one lock or lease. It may be slow to heed a loss.
struct Task {
    client: usize,
    key: Bytes,
    is_lock: bool,
    /// When it cancels or releases.
    ends_at: Duration,
    hold: Duration,
    token: Option<u64>,
}

/// An exclusive lock that is awaited for ever. Its value tells the checks whose claim it is.
pub fn lock_request(
    id: Id,
    name: Bytes,
    lease: LeaseKey,
    adjust: impl FnOnce(&mut LockRequest),
) -> GrantRequest {
    let terms = Terms { value: id.to_string().into(), ..Default::default() };
    let mut lock = LockRequest { namespace: String::new(), terms, wait: None, max_hold: None };
    adjust(&mut lock);
    GrantRequest { lease, key: name, lock: Some(lock), timeout: ms(10_000) }
}

/// Writes the token, and returns the last one written, which shows writes with unknown outcomes.
pub fn fenced_put(name: &Bytes, token: u64) -> Operation {
    let fence = Fence { namespace: String::new(), name: name.clone(), token };
    PutRequest {
        namespace: "fenced".into(),
        key: name.clone(),
        value: token.to_string().into(),
        return_previous: true,
        fence: Some(fence.into()),
        ..Default::default()
    }
    .into()
}

/// Keys of the same names exist, and must not clash with the locks.
fn lock_name(lock: usize) -> Bytes {
    workload::key(lock, 0)
}

fn describe(name: Bytes) -> Operation {
    DescribeLockRequest { name, ..Default::default() }.into()
}

impl Locks {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        Self {
            rng: rng.fork(),
            plan: plan.clone(),
            last_id: 0,
            tasks: BTreeMap::new(),
            leases_used: BTreeMap::new(),
            uncleared: (0..LOCKS)
                .map(lock_name)
                .chain(EPHEMERAL_PREFIXES.map(Bytes::from))
                .collect(),
            last_task_at: Duration::ZERO,
            look_at: Duration::ZERO,
            holders: Holders::default(),
        }
    }

    fn one_in(&mut self, n: u32) -> bool {
        self.rng.u32(..n) == 0
    }

    fn up_to(&mut self, longest_ms: u64) -> Duration {
        ms(self.rng.u64(1..=longest_ms))
    }

    fn lease(&mut self) -> LeaseKey {
        let ttl_ms = self.plan.lease_ttls_ms[self.rng.usize(..2)];
        LeaseKey { group: 0, shard: 0, ttl_ms, end_on_disconnect: self.one_in(6) }
    }

    fn start(&mut self, scene: &Scene, request: GrantRequest) -> Command {
        let hold =
            if self.one_in(4) { self.up_to(2 * request.lease.ttl_ms) } else { self.up_to(80) };
        let ends_at = match self.rng.u8(..10) {
            0 => scene.now,
            1 => scene.now + self.up_to(1_000),
            _ => Duration::MAX,
        };
        let (key, is_lock) = (request.key.clone(), request.lock.is_some());
        let task = Task { client: scene.client, key, is_lock, ends_at, hold, token: None };
        self.tasks.insert(self.last_id, task);
        Command::Acquire(self.last_id, request)
    }

    fn want_lock(&mut self, scene: &Scene) -> Command {
        self.last_id += 1;
        let lock = self.rng.usize(..LOCKS);
        let lease =
            LeaseKey { shard: shard_of(&lock_name(lock), self.plan.shards), ..self.lease() };
        self.leases_used.entry(scene.client).or_default().insert(lease, lock);
        let request = lock_request(self.last_id, lock_name(lock), lease, |request| {
            request.wait = match self.rng.u8(..4) {
                0 => Some(Duration::ZERO),
                1 => Some(self.up_to(1_000)),
                _ => None,
            };
            request.max_hold = self.one_in(6).then(|| self.up_to(300));
            if lock == 1 {
                request.terms.shared = self.rng.bool();
                request.terms.owner = ["", "a", "a", "b"][self.rng.usize(..4)].into();
            } else if lock == 2 {
                (request.terms.size, request.terms.permits) = (SEMAPHORE_SIZE, self.rng.u32(..3));
            }
        });
        self.start(scene, request)
    }

    /// One lease, on the shard of each prefix.
    fn want_lease(&mut self, scene: &Scene, commands: &mut Vec<Command>) {
        let lease = LeaseKey { group: self.last_id + 1, ..self.lease() };
        let by_shard = EPHEMERAL_PREFIXES.map(|p| (shard_of(p.as_bytes(), self.plan.shards), p));
        for (shard, prefix) in BTreeMap::from(by_shard) {
            self.last_id += 1;
            let key = format!("{prefix}{}", self.last_id).into();
            let request = GrantRequest {
                lease: LeaseKey { shard, ..lease },
                key,
                lock: None,
                timeout: ms(3_000),
            };
            commands.push(self.start(scene, request));
        }
    }

    fn work(&mut self, scene: &Scene, commands: &mut Vec<Command>) {
        let mut tasks = 0;
        for task in self.tasks.values().filter(|task| task.client == scene.client) {
            tasks += 1;
            let Some(token) = task.token.filter(|_| self.rng.u8(..8) == 0) else { continue };
            let key = task.key.clone();
            commands.push(Command::Call(if task.is_lock {
                fenced_put(&key, token)
            } else if self.rng.bool() {
                PutRequest { key, expiry: Some(Expiry::LeaseId(token)), ..Default::default() }
                    .into()
            } else {
                GetRequest { key, ..Default::default() }.into()
            }));
        }
        if tasks < self.plan.lock_requests_per_client && self.one_in(3) {
            match self.one_in(8) {
                true => self.want_lease(scene, commands),
                false => commands.push(self.want_lock(scene)),
            }
        }
        if self.plan.lock_requests_per_client > 0 && self.one_in(25) {
            let name = lock_name(self.rng.usize(..LOCKS));
            commands.push(Command::Call(match self.one_in(4) {
                true => BreakLockRequest { name, ..Default::default() }.into(),
                false => describe(name),
            }));
        }
    }

    fn settle(&mut self, scene: &Scene, commands: &mut Vec<Command>) {
        // Another lock keeps each lease renewed, so a claim that was left behind on it would stay.
        for (lease, lock) in self.leases_used.remove(&scene.client).unwrap_or_default() {
            self.last_id += 1;
            let name = workload::key(lock, 1);
            let request =
                lock_request(self.last_id, name, lease, |request| request.terms.shared = true);
            commands.push(Command::Acquire(self.last_id, request));
        }
        if !self.tasks.is_empty() || scene.now < self.look_at {
            return;
        }
        self.look_at = scene.now + ms(200);
        commands.extend(self.uncleared.iter().cloned().map(|prefix| {
            Command::Call(if EPHEMERAL_PREFIXES.iter().any(|ephemeral| prefix == ephemeral) {
                ScanShardRequest { prefix, limit: 1, max_bytes: 99, ..Default::default() }.into()
            } else {
                describe(prefix)
            })
        }));
    }
}

impl Feature for Locks {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        match scene.phase {
            Phase::Working => self.work(scene, commands),
            _ => self.settle(scene, commands),
        }
        if !self.tasks.is_empty() {
            self.last_task_at = scene.now;
        }
        let ended =
            self.tasks.extract_if(.., |_, t| t.client == scene.client && t.ends_at < scene.now);
        commands.extend(ended.map(|(id, _)| Command::Release(id)));
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        match seen {
            Seen::Event(id, Event::Granted(grant)) => {
                if let Some(task) = self.tasks.get_mut(&id) {
                    (task.token, task.ends_at) = (Some(grant.token), scene.now + task.hold);
                }
            }
            Seen::Event(id, Event::NotAcquired | Event::Failed(_)) => drop(self.tasks.remove(&id)),
            Seen::Exit => self.tasks.retain(|_, task| task.client != scene.client),
            Seen::Outcome(call)
                if scene.phase == Phase::Settling
                    && self.tasks.is_empty()
                    && call.called > self.last_task_at =>
            {
                match (&call.operation.kind, &call.outcome.kind) {
                    (
                        Some(operation::Kind::DescribeLock(of)),
                        Some(outcome::Kind::DescribeLock(found)),
                    ) if found.lock.is_none() => _ = self.uncleared.remove(&of.name),
                    (
                        Some(operation::Kind::ScanShard(of)),
                        Some(outcome::Kind::ScanShard(page)),
                    ) if page.items.is_empty() && page.next_key.is_none() => {
                        _ = self.uncleared.remove(&of.prefix)
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        self.holders.observe(scene, seen)
    }

    fn awaited(&self) -> Option<String> {
        if !self.tasks.is_empty() {
            return Some(format!("the requests {:?} end", self.tasks.keys()));
        }
        (!self.uncleared.is_empty()).then(|| format!("nothing is left of {:?}", self.uncleared))
    }

    fn finish(&mut self) -> Checked {
        self.holders.finish()
    }
}
