//! Transactions across shards are strictly serializable, every reader and a backup's cut see balances
//! that keep their sum, no fenced write lands after the next grant, and nothing stays pinned.

mod work;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use ringkeep_node::core::{Core, Effects};
use ringkeep_proto::v1::BackupKey;

use self::work::{BANK, Books, JOURNAL_PERIOD, Teller};
use super::Feature;
use super::runtime::Runtimes;
use crate::history::ledger;
use crate::sim::client::{Command, Phase, Scene, Seen};
use crate::sim::{Checked, Plan, ms};

pub struct Transactions {
    tasks_per_client: usize,
    runtimes: Runtimes,
    books: Rc<RefCell<Books>>,
    /// One run has one.
    cut_at: Option<Duration>,
}

impl Transactions {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        Self {
            cut_at: Some(ms(rng.u64(1_000..6_000))),
            tasks_per_client: plan.transactions_per_client,
            runtimes: Runtimes::new(plan.shards, rng.fork()),
            books: Rc::default(),
        }
    }
}

impl Feature for Transactions {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        if self.tasks_per_client == 0 {
            return;
        }
        let is_quiet = self.runtimes.is_quiet();
        let runtime = self.runtimes.of(scene);
        let teller = Teller { process: runtime.process.clone(), books: self.books.clone() };
        if scene.phase == Phase::Working && self.cut_at.take_if(|at| scene.now >= *at).is_some() {
            runtime.tasks.push(Box::pin(teller.cut()));
        } else if scene.phase == Phase::Working && runtime.tasks.len() < self.tasks_per_client {
            runtime.tasks.push(Box::pin(teller.work()));
        } else if scene.phase == Phase::Settling && is_quiet && self.books.borrow().last.is_none() {
            runtime.tasks.push(Box::pin(teller.read_last()));
        }
        runtime.act(scene, commands);
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        self.runtimes.observe(scene, seen);
        self.books.borrow_mut().violation.take().map_or(Ok(()), Err)
    }

    fn node_stepped(&mut self, _: u64, core: &Core, _: &Effects, ticked: bool) -> Checked {
        if ticked && self.tasks_per_client > 0 {
            self.runtimes.node_ticked(core);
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
        let applied = ledger::check(&books.ledger, accounts, &[])?.into_iter();
        match applied.filter(|id| id.is_multiple_of(JOURNAL_PERIOD)).eq(journal.iter().copied()) {
            true => Ok(()),
            false => {
                Err(format!("the journal {journal:?} does not match the accounts {accounts:?}"))
            }
        }
    }
}
