//! Commands that wait for other clients: `RK.LOCK`, `RK.GET`, and the blocking commands.
//!
//! Replies keep their order, so a wait holds up its whole connection. Node's clients put all of a
//! program's tasks on one, and the wait may then be in the way of the very task that it waits for.
//! So the connection reads on, and looks at what is queued:
//!
//! - A renewal or an unlock ends the wait, since its sender needs the reply in time.
//! - A fill or an extension runs at once, if only waits are before it. It passes nothing else,
//!   because that may be the delete which voids its ticket. A wait for its key then ends instead.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use ringkeep_routing::router::Patience;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::backlog::Request;
use super::{Closed, Connection, MAX_UNSENT_BYTES, READ_AHEAD_AFTER, behind_stall};
use crate::call::Call;
use crate::context::{Handling, reply_to};
use crate::table::{Run, Waiting};
use ringkeep_commands::reply::Reply;

/// A command's means to say that it waits, and to be told to stop.
pub struct Wait {
    begun: oneshot::Sender<Option<Bytes>>,
    cut_short: oneshot::Receiver<()>,
}

impl Wait {
    /// The wait begins when this is first polled. `loading` is the key whose fill it waits for.
    pub async fn until_cut_short(self, loading: Option<Bytes>) {
        let _ = self.begun.send(loading);
        let _ = self.cut_short.await;
    }
}

/// A command that runs ahead of its turn.
type Passing = BoxFuture<'static, (Reply, Option<Patience>)>;

impl Connection<'_> {
    pub(super) async fn run_waiting(
        &mut self,
        run: Waiting,
        call: Call,
        patience: &Patience,
    ) -> Result<(), Closed> {
        let ((begun, has_begun), (cut, cut_short)) = (oneshot::channel(), oneshot::channel());
        let (row, (unblock, unblocked)) = (call.row, oneshot::channel());
        let (mut unblock, mut unblocked, mut is_unblocked_with_error) =
            (Some(unblock), unblocked.fuse(), false);
        // Invalidations go on leaving during the wait, so a read's keys are noted again after it.
        let read = self.context.tracker.as_ref().map(|_| call.bare.clone());
        let mut waiting = pin!(reply_to(row, run(&self.context, call, Wait { begun, cut_short })));
        let (mut has_begun, mut cut) = (has_begun.fuse(), Some(cut));
        let mut is_slow = pin!(sleep(READ_AHEAD_AFTER).fuse());
        let (mut is_waiting, mut loading, mut reads_ahead) = (false, None, false);
        let mut passing = None::<Passing>;
        let reply = loop {
            let may_read = reads_ahead && self.parse_ahead();
            if self.wire.has_hung_up() {
                patience.note_caller_left();
            }
            if is_waiting && passing.is_none() && !self.stalls.has_unknown_writes() {
                passing = self.backlog.take_passing().map(|request| self.start_passing(request));
            }
            // What cannot be read for lack of room may be a renewal.
            if is_waiting
                && passing.is_none()
                && (!may_read || self.must_end_wait(loading.as_ref()))
            {
                drop(cut.take());
            }
            let takes_messages =
                !self.context.client().is_closed() && self.wire.output.len() < MAX_UNSENT_BYTES;
            tokio::select! {
                biased;
                reply = &mut waiting => break reply,
                Some(passed) = OptionFuture::from(passing.as_mut()) => {
                    passing = None;
                    self.end_passing(passed);
                }
                Ok(key) = &mut has_begun => {
                    (is_waiting, reads_ahead, loading) = (true, true, key);
                    self.context.client().state().unblock = unblock.take();
                }
                Ok(with_error) = &mut unblocked => (cut, is_unblocked_with_error) = (None, with_error),
                message = self.context.mailbox.next_message(), if is_waiting && takes_messages => {
                    message.inspect(|message| self.push(message));
                }
                () = &mut is_slow => reads_ahead = true,
                _ = self.wire.exchange(may_read.then_some(0)) => {}
            }
        };
        self.stalls.learn_from(patience);
        self.context.client().state().unblock = None;
        let reply = match reply.is_nil() {
            true if self.context.client().is_closed() => return Err(Closed),
            true if is_unblocked_with_error => {
                Reply::Error("UNBLOCKED client unblocked via CLIENT UNBLOCK".into())
            }
            _ => reply,
        };
        // Its time says how long nothing came.
        self.shared.stats.count(&[row], std::slice::from_ref(&reply), Duration::ZERO);
        self.deliver(vec![reply]).await?;
        if let Some((tracker, read)) = self.context.tracker.as_mut().zip(read) {
            tracker.before(&read).map_err(|_| Closed)?;
        }
        if let Some(passing) = passing {
            let passed = self.io().during(None, passing).await;
            self.end_passing(passed);
        }
        Ok(())
    }

    fn must_end_wait(&self, loading: Option<&Bytes>) -> bool {
        self.wire.has_hung_up()
            || self.context.client().is_closed()
            || self.backlog.has_command_that_ends_waits()
            || loading.is_some_and(|key| self.backlog.has_passing_for(key))
    }

    /// Moves the requests that have arrived to the backlog. Returns whether more may be read.
    fn parse_ahead(&mut self) -> bool {
        while !self.backlog.has_ended() && self.io().has_room_to_read_ahead() {
            match self.parse() {
                Some(next) => self.backlog.push(next),
                None => return true,
            }
        }
        false
    }

    /// Only waits are before it, so the context is as it will be in its turn.
    fn start_passing(&mut self, Request { args, arrived_at }: Request) -> Passing {
        let refuse = |reply| async { (reply, None) }.boxed();
        let mut call = match self.context.take(args) {
            Handling::Alone(call) => call,
            Handling::Answer(refusal) => return refuse(refusal),
            Handling::Batch(_) | Handling::HangUp => unreachable!("a passing command runs alone"),
        };
        let Run::Passing(run) = call.row.run else { unreachable!("no other may pass") };
        let patience = match self.stalls.patience_for(&self.shared.host, arrived_at) {
            _ if self.stalls.refuses(arrived_at, self.wire.has_hung_up()) => Err(behind_stall()),
            patience => patience,
        };
        call.patience = match patience {
            Ok(patience) => Some(patience),
            Err(refusal) => return refuse(refusal.into()),
        };
        let (row, patience) = (call.row, call.patience.clone());
        async move { (reply_to(row, run(call)).await, patience) }.boxed()
    }

    fn end_passing(&mut self, (reply, patience): (Reply, Option<Patience>)) {
        patience.iter().for_each(|patience| self.stalls.learn_from(patience));
        self.backlog.put_reply(reply);
    }
}
