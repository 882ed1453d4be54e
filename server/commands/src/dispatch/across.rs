//! Runs units here, on keys fetched from any shards, and commits them as one transaction.
//!
//! A pass runs every command on what is known so far, and notes what they lack. After a fetch the
//! next pass starts afresh, until one lacks nothing. On a conflict it all starts again, and after a
//! few the coordinator pins the keys first, so no command ever fails for one.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use ringkeep_proto::v1::{Error, ErrorCode};
use ringkeep_routing::commit::{Coordinator, Shards, is_conflict};
use ringkeep_routing::panics::contain_async;
use tokio::sync::mpsc::unbounded_channel;

use super::fetch::{Blocking, Fetcher};
use super::watch::spoil_if_come_and_gone;
use super::{Node, Ran};
use crate::Unit;
use crate::draft::{Draft, Key, Pace, Source};
use crate::reply::Reply;
use crate::unit::{Failure, Passed, pass};

/// So many fetches each serve a whole pass, which gets the keys and then their elements. After that
/// a long pass waits for each thing that it lacks, since starting afresh would be quadratic.
const BATCHED_FETCHES: u32 = 2;

/// Runs all the units, or at least the first: one that fails must not take the others with it.
pub async fn across_shards(node: &impl Node, units: Vec<Unit>) -> Ran {
    let (units, mut ran) = (Arc::new(units), Ran::default());
    let mut count = units.len();
    while count > 0 {
        let ended = contain_async(Attempts::new(node, &units, count).run()).await;
        let Failure { error, at } = match ended.unwrap_or_else(|bug| Err(bug.unknown().into())) {
            Ok(done) => {
                ran = done;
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

/// The first `count` units, through all their attempts.
struct Attempts<'a, N: Node> {
    node: &'a N,
    units: &'a Arc<Vec<Unit>>,
    count: usize,
    fetcher: Fetcher<N::Shards>,
    draft: Draft,
    pace: Pace,
}

impl<'a, N: Node> Attempts<'a, N> {
    fn new(node: &'a N, units: &'a Arc<Vec<Unit>>, count: usize) -> Self {
        let shards = node.shards();
        let fetcher = Fetcher {
            coordinator: Coordinator::new(shards.clone(), node.timeout()).finishing_later(),
            shards: shards.count(),
            only_reads: units[..count].iter().all(Unit::only_reads),
        };
        Self { node, units, count, fetcher, draft: Draft::new(shards.random()), pace: Pace::Brief }
    }

    async fn run(mut self) -> Result<Ran, Failure> {
        loop {
            self.draft.now_us = self.node.cluster_time_us();
            let ended = self.attempt().await;
            let coordinator = &mut self.fetcher.coordinator;
            match ended {
                Err(failure) if is_conflict(&failure.error) => {
                    coordinator.note(self.draft.forget_reads().iter().map(Key::touch));
                    Box::pin(coordinator.retry()).await?;
                }
                ended => {
                    if coordinator.has_pins() {
                        Box::pin(coordinator.release()).await;
                    }
                    let (publications, reserved) =
                        (self.draft.take_publications(), coordinator.take_reserved());
                    return ended.map(|replies| Ran {
                        replies,
                        rest: Vec::new(),
                        publications,
                        reserved,
                    });
                }
            }
        }
    }

    async fn attempt(&mut self) -> Result<Vec<Reply>, Failure> {
        let units = &self.units[..self.count];
        loop {
            let passed = match self.pace {
                Pace::Brief => pass(&mut self.draft, units, Pace::Brief, None),
                Pace::Long => Box::pin(self.pass_on_thread()).await,
            };
            match passed {
                Ok(Passed::Replies(replies)) => {
                    let watched: Vec<_> = units.iter().flat_map(Unit::watched).collect();
                    if watched.is_empty()
                        || !Box::pin(spoil_if_come_and_gone(self.node, watched)).await?
                    {
                        self.commit().await?;
                        return Ok(replies);
                    }
                }
                Ok(Passed::Missed) => {
                    let (asked, wants) = self.draft.take_wants();
                    self.fetcher.coordinator.reserve_from(self.node.read_memory());
                    let fetched = contain_async(self.fetcher.fetch(wants)).await;
                    self.draft.absorb(asked, fetched.map_err(|bug| bug.refusal())??)?;
                }
                Ok(Passed::TooLong) => self.pace = Pace::Long,
                // Keys of different moments may have misled it.
                Err(failure) if failure.error.code() == ErrorCode::LimitExceeded => {
                    self.draft.rewind();
                    self.commit().await?;
                    return Err(failure);
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Fails with a conflict if something that was read has changed.
    async fn commit(&mut self) -> Result<(), Error> {
        if self.draft.is_settled() {
            return Ok(());
        }
        let request = self.draft.take_transaction();
        request.validate()?;
        self.fetcher.coordinator.commit(request).await.map(drop)
    }

    async fn pass_on_thread(&mut self) -> Result<Passed, Failure> {
        // Who holds memory may be waiting for a thread, so a thread must not wait for memory. Their
        // number bounds what they fetch.
        self.fetcher.coordinator.reserve_from(None);
        let (asks, mut asked) = unbounded_channel();
        let mut draft = std::mem::replace(&mut self.draft, Draft::new(0));
        let (units, count) = (self.units.clone(), self.count);
        let mut ended = pin!(self.node.run_long(move |may_block| {
            let (mut source, blocks) = (Blocking(asks), draft.fetches() >= BATCHED_FETCHES);
            let source = (may_block && blocks).then_some(&mut source as &mut dyn Source);
            let passed = pass(&mut draft, &units[..count], Pace::Long, source);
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
