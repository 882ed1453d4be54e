//! Runs units here, on keys fetched from any shards, and commits them as one transaction.
//!
//! A pass runs every command on what is known so far, and notes what they lack. After a fetch the
//! next pass starts afresh, until one lacks nothing. On a conflict it all starts again, and after a
//! few the coordinator pins the keys first, so no command ever fails for one.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use ringkeep_proto::internal::UnitReply;
use ringkeep_proto::limits::MAX_UNIT_ITEMS;
use ringkeep_proto::v1::{ErrorCode, TxnRequest};
use ringkeep_routing::commit::{Coordinator, Shards, is_conflict};
use ringkeep_routing::panics::contain_async;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::unbounded_channel;

use super::fetch::{Blocking, Fetcher, check};
use super::turn::{self, Member};
use super::watch::spoil_if_come_and_gone;
use super::{Node, Ran};
use crate::Unit;
use crate::draft::{Draft, Key, Pace, Source};
use crate::reply::Reply;
use crate::unit::{Failure, Passed, pass};

/// So many fetches each serve a whole pass, which gets the keys and then their elements. After that
/// a long pass waits for each thing that it lacks, since starting afresh would be quadratic.
const BATCHED_FETCHES: u32 = 2;
/// For memory. It may wait so long in a lane and again alone, and must still be answered within 4 s.
const MAX_WRITERS_WAIT: Duration = Duration::from_millis(1_200);
/// So does a brief pass of this many scripts, each of which may learn its keys from the one before.
const MIN_CHAINED_SCRIPTS: usize = 4;

/// Runs all the units, or at least the first: one that fails must not take the others with it.
pub async fn across_shards(node: &impl Node, units: Vec<Unit>) -> Ran {
    let (units, mut ran) = (Arc::new(units), Ran::default());
    let mut count = units.len();
    while count > 0 {
        let coordinator = Coordinator::new(node.shards().clone(), node.timeout());
        let Failure { error, at } =
            match Attempts::new(node, coordinator, &units, count).run().await {
                Ok(Committed { replies, reserved, .. }) => {
                    ran = Ran { replies, reserved, ..ran };
                    break;
                }
                Err(failure) => failure,
            };
        if count == 1 || !error.code().is_final() {
            ran.replies = vec![error.into(); count];
            break;
        }
        count = at.unwrap_or(count / 2).max(1);
    }
    // A thread that still has them has lost its node, which then serves no more commands.
    let rest = Arc::into_inner(units).map(|mut units| units.split_off(ran.replies.len()));
    Ran { rest: rest.unwrap_or_default(), ..ran }
}

#[derive(Default)]
pub(super) struct Committed {
    pub replies: Vec<Reply>,
    /// Those of forwarded jobs.
    pub kept: Vec<UnitReply>,
    /// A decision has those.
    pub is_logged: bool,
    reserved: Option<OwnedSemaphorePermit>,
}

/// The first `count` units, through all their attempts.
pub(super) struct Attempts<'a, N, S> {
    node: &'a N,
    units: &'a Arc<Vec<Unit>>,
    count: usize,
    /// The jobs that they are of, if this is a lane's turn.
    members: Option<&'a [Member]>,
    fetcher: Fetcher<S>,
    draft: Draft,
    pace: Pace,
}

impl<'a, N: Node, S: Shards> Attempts<'a, N, S> {
    pub fn new(
        node: &'a N,
        coordinator: Coordinator<S>,
        units: &'a Arc<Vec<Unit>>,
        count: usize,
    ) -> Self {
        let only_reads = units[..count].iter().all(Unit::only_reads);
        let coordinator = coordinator.finishing_later().with_max_keys(MAX_UNIT_ITEMS);
        let fetcher = Fetcher { coordinator, only_reads, feature_level: node.feature_level() };
        let mut draft = Draft::new(node.shards().random());
        draft.allow_for(units[..count].iter().map(Unit::scripts).sum());
        Self { node, units, count, members: None, fetcher, draft, pace: Pace::Brief }
    }

    pub fn in_turn(mut self, members: &'a [Member]) -> Self {
        self.draft.allow_for(members.len());
        Self { members: Some(members), ..self }
    }

    pub async fn run(self) -> Result<Committed, Failure> {
        contain_async(self.until_no_conflict())
            .await
            .unwrap_or_else(|bug| Err(bug.unknown().into()))
    }

    async fn until_no_conflict(mut self) -> Result<Committed, Failure> {
        loop {
            self.draft.now_us = self.node.cluster_time_us();
            let ended = self.attempt().await;
            let coordinator = &mut self.fetcher.coordinator;
            let failure = ended.as_ref().err().map(|failure| &failure.error);
            if failure.is_some_and(is_conflict) {
                coordinator.note(self.draft.forget_reads().iter().map(Key::touch));
            }
            if !coordinator.end_run(failure).await? {
                let committed = Committed { reserved: coordinator.take_reserved(), ..ended? };
                for publication in self.draft.take_publications() {
                    Box::pin(self.node.publish(publication)).await;
                }
                return Ok(committed);
            }
        }
    }

    async fn attempt(&mut self) -> Result<Committed, Failure> {
        let units = &self.units[..self.count];
        loop {
            let is_chain = self.draft.fetches() >= BATCHED_FETCHES
                && units.iter().map(Unit::scripts).sum::<usize>() >= MIN_CHAINED_SCRIPTS;
            let passed = match self.pace {
                Pace::Brief if !is_chain => pass(&mut self.draft, units, Pace::Brief, None),
                _ => Box::pin(self.pass_on_thread()).await,
            };
            match passed {
                Ok(Passed::Replies(replies)) => {
                    let watched: Vec<_> = units.iter().flat_map(Unit::watched).collect();
                    if watched.is_empty()
                        || !Box::pin(spoil_if_come_and_gone(self.node, watched)).await?
                    {
                        let members = self.members.unwrap_or_default();
                        let kept = turn::replies_to_keep(members, units, &replies)?;
                        let is_logged = self.commit(&kept).await?;
                        return Ok(Committed { replies, kept, is_logged, reserved: None });
                    }
                }
                Ok(Passed::Missed) => {
                    let (asked, wants) = self.draft.take_wants();
                    let memory =
                        self.node.read_memory().map(|memory| match self.fetcher.only_reads {
                            true => memory,
                            false => memory.waiting_at_most(MAX_WRITERS_WAIT),
                        });
                    self.fetcher.coordinator.reserve_from(memory);
                    let fetched = contain_async(self.fetcher.fetch(wants)).await;
                    self.draft.absorb(asked, fetched.map_err(|bug| bug.refusal())??)?;
                }
                Ok(Passed::TooLong) if self.members.is_some_and(turn::must_be_brief) => {
                    return Err(Failure::apart(self.draft.unit()));
                }
                Ok(Passed::TooLong) => self.pace = Pace::Long,
                // Keys of different moments may have misled it.
                Err(failure) if failure.error.code() == ErrorCode::LimitExceeded => {
                    self.draft.rewind();
                    self.commit(&[]).await?;
                    return Err(failure);
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Fails with a conflict if something that was read has changed. Returns whether a decision has
    /// kept the replies.
    async fn commit(&mut self, kept: &[UnitReply]) -> Result<bool, Failure> {
        if self.draft.is_settled() {
            return Ok(false);
        }
        let request = match self.pace {
            Pace::Brief => self.draft.take_transaction(),
            Pace::Long => Box::pin(self.take_transaction_on_thread()).await?,
        };
        let coordinator = &mut self.fetcher.coordinator;
        check(&request, self.fetcher.feature_level)?;
        let needs_decision = self.members.is_some() && !request.only_reads();
        match needs_decision {
            true => Box::pin(coordinator.commit_once(request, kept.to_vec(), true)).await?,
            false => drop(coordinator.commit(request).await?),
        }
        Ok(needs_decision)
    }

    async fn take_transaction_on_thread(&mut self) -> Result<TxnRequest, Failure> {
        let mut draft = std::mem::replace(&mut self.draft, Draft::new(0));
        let request;
        (self.draft, request) = self
            .node
            .run_long(move |_| {
                let request = draft.take_transaction();
                (draft, request)
            })
            .await?;
        Ok(request)
    }

    async fn pass_on_thread(&mut self) -> Result<Passed, Failure> {
        // Who holds memory may be waiting for a thread, so a thread must not wait for memory. Their
        // number bounds what they fetch.
        self.fetcher.coordinator.reserve_from(None);
        let (asks, mut asked) = unbounded_channel();
        let mut draft = std::mem::replace(&mut self.draft, Draft::new(0));
        let (units, count, pace) = (self.units.clone(), self.count, self.pace);
        let mut ended = pin!(self.node.run_long(move |may_block| {
            let (mut source, blocks) = (Blocking(asks), draft.fetches() >= BATCHED_FETCHES);
            let source = (may_block && blocks).then_some(&mut source as &mut dyn Source);
            let passed = pass(&mut draft, &units[..count], pace, source);
            (draft, passed)
        }));
        let (draft, passed) = loop {
            let ask = match select(ended.as_mut(), pin!(asked.recv())).await {
                Either::Left((ended, _)) => break ended?,
                Either::Right((ask, _)) => ask,
            };
            let Some((wants, answer)) = ask else { break ended.await? };
            let _ = answer.send(self.fetcher.fetch(wants).await);
        };
        self.draft = draft;
        passed
    }
}
