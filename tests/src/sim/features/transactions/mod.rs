//! Transactions across shards are strictly serializable, every reader and a backup's cut see balances
//! that keep their sum, no fenced write lands after the next grant, and nothing stays pinned.

mod ledger;
mod runtime;
mod work;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use ringkeep_node::core::{Core, Effects};
use ringkeep_proto::v1::BackupKey;

use self::runtime::Runtime;
use self::work::{BANK, Books, JOURNAL_PERIOD, Teller};
use super::Feature;
use crate::sim::client::{Command, Phase, Scene, Seen};
use crate::sim::{Checked, Plan, ms};

/// Of all nodes together, without any transaction left, before the last read.
const QUIET_TICKS: u32 = 100;

pub struct Transactions {
    rng: Rng,
    shards: u32,
    tasks_per_client: usize,
    runtimes: BTreeMap<usize, Runtime>,
    books: Rc<RefCell<Books>>,
    /// One run has one.
    cut_at: Option<Duration>,
    overdue: BTreeSet<u32>,
    quiet_ticks: u32,
}

impl Transactions {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        Self {
            cut_at: Some(ms(rng.u64(1_000..6_000))),
            rng: rng.fork(),
            shards: plan.shards,
            tasks_per_client: plan.transactions_per_client,
            runtimes: BTreeMap::new(),
            books: Rc::default(),
            overdue: BTreeSet::new(),
            quiet_ticks: 0,
        }
    }
}

impl Feature for Transactions {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        if self.tasks_per_client == 0 {
            return;
        }
        let all_rest = self.runtimes.values().all(|runtime| runtime.tasks.is_empty());
        let runtime = self
            .runtimes
            .entry(scene.client)
            .or_insert_with(|| Runtime::new(self.shards, self.rng.fork()));
        let teller = Teller { process: runtime.process.clone(), books: self.books.clone() };
        if runtime.settler.is_none() {
            runtime.settler =
                self.overdue.pop_first().map(|shard| Box::pin(teller.clone().settle(shard)) as _);
        }
        if scene.phase == Phase::Working && self.cut_at.take_if(|at| scene.now >= *at).is_some() {
            runtime.tasks.push(Box::pin(teller.cut()));
        } else if scene.phase == Phase::Working && runtime.tasks.len() < self.tasks_per_client {
            runtime.tasks.push(Box::pin(teller.work()));
        } else if scene.phase == Phase::Settling && self.books.borrow().last.is_none() {
            self.quiet_ticks *= u32::from(all_rest);
            runtime.tasks.extend(
                (self.quiet_ticks >= QUIET_TICKS).then(|| Box::pin(teller.read_last()) as _),
            );
        }
        runtime.act(scene, commands);
        self.books.borrow_mut().paths.drain(..).for_each(|path| scene.count(path));
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        match seen {
            Seen::Exit => drop(self.runtimes.remove(&scene.client)),
            _ => self
                .runtimes
                .get_mut(&scene.client)
                .into_iter()
                .for_each(|runtime| runtime.observe(seen)),
        }
        self.books.borrow_mut().violation.take().map_or(Ok(()), Err)
    }

    fn node_stepped(&mut self, _: u64, core: &Core, _: &Effects, ticked: bool) -> Checked {
        if ticked && self.tasks_per_client > 0 {
            self.overdue.extend(core.shards_to_settle(core.cluster_time_us().unwrap_or(0)));
            self.quiet_ticks =
                if core.shards_to_settle(u64::MAX).is_empty() { self.quiet_ticks + 1 } else { 0 };
        }
        Ok(())
    }

    fn cut(&self) -> Option<u64> {
        self.books.borrow().cut.map(|(id, ..)| id)
    }

    fn backup_taken(&mut self, keys: &[BackupKey]) {
        let found = keys
            .iter()
            .filter(|key| key.namespace == BANK)
            .map(|key| (key.key.clone(), key.value.clone()));
        let books = &mut *self.books.borrow_mut();
        if let Some((_, began, by)) = books.cut {
            books.audit(&found.collect(), began, by);
        }
    }

    fn awaited(&self) -> Option<String> {
        let is_read = self.tasks_per_client == 0 || self.books.borrow().last.is_some();
        (!is_read).then(|| "no transaction is left, and the accounts are read".into())
    }

    fn finish(&mut self) -> Checked {
        let mut books = self.books.borrow_mut();
        books.violation.take().map_or(Ok(()), Err)?;
        let Some((accounts, journal)) = &books.last else { return Ok(()) };
        let applied = ledger::check(&books.ledger, accounts)?.into_iter();
        match applied.filter(|id| id.is_multiple_of(JOURNAL_PERIOD)).eq(journal.iter().copied()) {
            true => Ok(()),
            false => {
                Err(format!("the journal {journal:?} does not match the accounts {accounts:?}"))
            }
        }
    }
}
