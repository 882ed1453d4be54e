//! One client's socket. Commands run, and their replies leave, in the order of their requests.
//!
//! Many clients send a whole pipeline before they read, so a connection goes on reading while its
//! replies wait. One that then reads nothing, or holds a large request unfinished, is closed.
//!
//! It also reads on behind a slow command, to learn when the next ones arrive and whether the client
//! hangs up. What a client sent before it hung up still runs, unless it [`stalls`]. Only
//! [`waits`] bends the order.

mod backlog;
mod stalls;
mod waits;
mod wire;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use ringkeep_node::Socket;
use ringkeep_proto::limits::{MAX_REQUEST_BYTES, MAX_VALUE_BYTES};
use ringkeep_proto::v1::{Error, Level};
use ringkeep_routing::router::Patience;
use tokio::time::{Instant, sleep, timeout};

use self::backlog::{Backlog, Next, Request};
use self::stalls::{Stalls, behind_stall};
pub use self::waits::Wait;
use self::wire::{READ_BYTES, Wire};
use crate::budget::Reservation;
use crate::call::Call;
use crate::commands::multi::Queue;
use crate::commands::scripts;
use crate::commands::slowlog::Running;
use crate::context::{ClientContext, Handling};
use crate::request::{Parser, size_of_all};
use crate::table::{InMulti, Row, Run};
use crate::{Shared, blocked, notifications, units};
use ringkeep_commands::Unit;
use ringkeep_commands::dispatch::Ran;
use ringkeep_commands::reply::Reply;

/// Pipelined commands that run as one transaction.
const MAX_BATCH_COMMANDS: usize = 1_000;
const MAX_BATCH_BYTES: usize = 1 << 20;
/// More might not be brief.
const MAX_BATCH_SCRIPTS: usize = 64;
/// With more replies than this unsent, it takes no more requests.
const MAX_UNSENT_BYTES: usize = MAX_REQUEST_BYTES;
/// A command that takes longer is slow.
const READ_AHEAD_AFTER: Duration = Duration::from_millis(50);
/// Enough to see past a fill with the largest value.
const MAX_READ_AHEAD_BYTES: usize = 2 * MAX_VALUE_BYTES;
/// For a connection that holds or awaits memory and moves no bytes; and for one that is in the way.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
const CROWDED_IDLE_LIMIT: Duration = Duration::from_secs(3);
const ROOM_POLL: Duration = Duration::from_millis(10);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// The connection is over.
struct Closed;

struct Connection<'a> {
    shared: &'a Arc<Shared>,
    wire: Wire,
    parser: Parser,
    backlog: Backlog,
    context: ClientContext,
    reservation: Reservation<'a>,
    stalls: Stalls,
    /// When the node's last pause ended, of those that this connection has dealt with.
    last_pause: Option<std::time::Instant>,
    batch: Batch,
}

#[derive(Default)]
struct Batch {
    units: Vec<Unit>,
    /// Of each unit.
    arrivals: Vec<Instant>,
    rows: Vec<&'static Row>,
    bytes: usize,
    scripts: usize,
}

/// The parts of a connection that go on working while a command has the others.
struct Io<'a, 'b> {
    wire: &'a mut Wire,
    reservation: &'a mut Reservation<'b>,
    /// Of requests that have left the wire, and have not run.
    parsed_bytes: usize,
    context_bytes: usize,
    /// Little is read of a client that has not logged in.
    needs_login: bool,
}

pub async fn serve(shared: Arc<Shared>, socket: Socket, is_on_cluster_port: bool) {
    notifications::until_known(&shared).await;
    let opened = ClientContext::open(shared.clone(), socket.inbound(), is_on_cluster_port).await;
    let mut wire = Wire::new(socket);
    match opened {
        Err(refusal) => {
            shared.stats.rejected_connections.add(1);
            refusal.encode(&mut wire.output, false);
        }
        Ok(context) => {
            shared.stats.connections.add(1);
            let mut connection = Connection {
                shared: &shared,
                wire,
                parser: Parser::default(),
                backlog: Backlog::default(),
                context,
                reservation: shared.budget.reservation(),
                stalls: Stalls::default(),
                last_pause: None,
                batch: Batch::default(),
            };
            let Err(Closed) = connection.run().await;
            wire = connection.wire;
            wire.count_bytes(&shared.stats);
        }
    }
    let _ = timeout(FAREWELL_TIMEOUT, wire.close()).await;
}

impl<'a> Connection<'a> {
    async fn run(&mut self) -> Result<std::convert::Infallible, Closed> {
        let shared = self.shared;
        let mut closing = pin!(shared.host.closing());
        loop {
            let work = shared.host.begin_work();
            let is_starved = self.take_requests().await?;
            let read_bytes = self.wire.input.len();
            self.run_batch().await?;
            self.send_invalidations();
            drop(work);
            // A slow batch has read ahead.
            let is_starved = is_starved && self.wire.input.len() == read_bytes;
            self.idle(is_starved, closing.as_mut()).await?;
        }
    }

    fn parse(&mut self) -> Option<Next> {
        match self.parser.next(&mut self.wire.input, self.context.needs_login()) {
            Ok(Some(args)) => {
                Some(Next::Request(Request { args, arrived_at: self.wire.last_arrival() }))
            }
            Ok(None) => {
                self.wire.forget_arrivals();
                None
            }
            Err(cause) => Some(Next::Malformed(cause)),
        }
    }

    /// Takes the requests that have arrived. Returns false if it had to leave some.
    async fn take_requests(&mut self) -> Result<bool, Closed> {
        while self.wire.output.len() < MAX_UNSENT_BYTES {
            match self.backlog.pop().or_else(|| self.parse()) {
                // What has arrived of the same pipeline joins its batch.
                None if self.has_read_on() => {}
                None => return Ok(true),
                Some(Next::Request(request)) => self.take(request).await?,
                Some(Next::Passed(reply)) => Box::pin(self.answer(reply)).await?,
                Some(Next::Malformed(cause)) => {
                    Box::pin(self.answer(Reply::Error(format!("ERR Protocol error: {cause}"))))
                        .await?;
                    return Err(Closed);
                }
            }
            // A request that has only joined the batch has added no reply.
            if self.batch.units.is_empty() && !self.fits() {
                break;
            }
        }
        Ok(false)
    }

    /// Reads what is in the socket, if the last read ended in the middle of a request.
    fn has_read_on(&mut self) -> bool {
        let is_unfinished =
            self.parser.held_bytes() + self.parser.awaited_bytes() + self.wire.input.len() > 0;
        is_unfinished
            && !self.batch.units.is_empty()
            && self.fits_with(self.batch.bytes)
            && self.wire.read_now(self.parser.awaited_bytes() + self.batch.bytes)
    }

    async fn take(&mut self, Request { args, arrived_at }: Request) -> Result<(), Closed> {
        if self.context.client().is_closed() {
            return Box::pin(self.run_batch()).await.and(Err(Closed));
        }
        let bytes = size_of_all(&args);
        if let Some(finding) = scripts::find_code(&self.context.origin, &args)
            && let Err(refusal) = Box::pin(self.io().during(None, finding)).await
        {
            self.context.queue.iter_mut().for_each(Queue::spoil);
            return Box::pin(self.answer(refusal.into())).await;
        }
        match self.context.take(args) {
            // A plain read is of no use to a client that takes no more replies.
            Handling::Batch(call) | Handling::Alone(call)
                if self.wire.is_deaf
                    && (call.command.level, call.row.in_multi)
                        == (Level::Read, InMulti::Within) =>
            {
                Ok(())
            }
            Handling::Batch(call) => {
                let batch = &mut self.batch;
                batch.scripts += usize::from(call.script.is_some());
                batch.units.push(Unit::Single(call.bare));
                batch.arrivals.push(arrived_at);
                batch.rows.push(call.row);
                batch.bytes += bytes;
                if batch.units.len() >= MAX_BATCH_COMMANDS
                    || batch.bytes >= MAX_BATCH_BYTES
                    || batch.scripts >= MAX_BATCH_SCRIPTS
                {
                    Box::pin(self.run_batch()).await?;
                }
                Ok(())
            }
            Handling::Answer(reply) => Box::pin(self.answer(reply)).await,
            // Boxed, as is a full batch, so that a request which only joins one makes a small future.
            Handling::Alone(call) => Box::pin(self.run_alone(call, arrived_at)).await,
            Handling::HangUp => Err(Closed),
        }
    }

    async fn answer(&mut self, reply: Reply) -> Result<(), Closed> {
        self.run_batch().await?;
        self.send(&reply);
        Ok(())
    }

    async fn run_batch(&mut self) -> Result<(), Closed> {
        let Batch { mut units, mut arrivals, mut rows, .. } = std::mem::take(&mut self.batch);
        while !units.is_empty() {
            let (running, began) = (Running::new(rows[0], &units[0].calls()[0]), Instant::now());
            let Ran { replies, rest, reserved, .. } = self.run_units(units, &arrivals).await;
            let (took, count) = (began.elapsed(), replies.len());
            self.context.show_command(rows[count - 1], began.into_std());
            self.shared.stats.count(&rows[..count], &replies, took);
            running.end(&self.context, took, count - 1);
            arrivals.drain(..count);
            rows.drain(..count);
            self.deliver(replies).await?;
            drop(reserved);
            units = rest;
            // What is left after a failure, or a large reply, waits until there is room.
            let mut moved_at = Instant::now();
            while !units.is_empty() && (self.wire.output.len() >= MAX_UNSENT_BYTES || !self.fits())
            {
                match timeout(CROWDED_IDLE_LIMIT, self.write_or_rest()).await {
                    Ok(()) => moved_at = Instant::now(),
                    Err(_) if moved_at.elapsed() >= self.idle_limit() => return Err(Closed),
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }

    /// A client that has written a key must hear of that before it looks in its cache again. All
    /// commands that were taken are answered, so no invalidation passes the value that it is about.
    fn send_invalidations(&mut self) {
        if let Some(tracker) = &mut self.context.tracker {
            tracker.after();
            self.context.mailbox.take_messages().iter().for_each(|message| self.push(message));
        }
    }

    /// Answers at least the first unit.
    async fn run_units(&mut self, mut units: Vec<Unit>, arrivals: &[Instant]) -> Ran {
        self.notice_pause().await;
        let has_hung_up = self.wire.has_hung_up();
        let late = arrivals.iter().take_while(|&&at| self.stalls.refuses(at, has_hung_up)).count();
        if late > 0 {
            return Ran { rest: units.split_off(late), ..Ran::failed(late, behind_stall()) };
        }
        let needs_shards =
            units.iter().flat_map(Unit::calls).any(|call| call.command.level > Level::None);
        let patience = match self.admit(needs_shards, arrivals[0]).await {
            Ok(patience) => patience,
            Err(refusal) => return Ran::failed(units.len(), refusal),
        };
        let running = pin!(units::run(self.shared, units, self.context.is_resp3, &patience));
        let ran = self.io().during(Some(&patience), running).await;
        self.stalls.learn_from(&patience);
        ran
    }

    async fn run_alone(&mut self, mut call: Call, arrived_at: Instant) -> Result<(), Closed> {
        self.run_batch().await?;
        self.notice_pause().await;
        let patience = match self.admit(call.row.needs_shards, arrived_at).await {
            Ok(patience) => patience,
            Err(refusal) => {
                let reply = self.context.refuse(&call, refusal);
                return self.deliver(vec![reply]).await;
            }
        };
        call.patience = Some(patience.clone());
        let (row, began) = (call.row, Instant::now());
        self.context.show_command(row, began.into_std());
        match call.row.run {
            Run::Waiting(run) => return self.run_waiting(run, call, &patience).await,
            Run::Draft => return self.run_waiting(blocked::run, call, &patience).await,
            _ => {}
        }
        let (running, (io, context, _)) = (Running::new(row, &call), self.parts());
        let reply = io.during(Some(&patience), pin!(context.run(call))).await;
        self.stalls.learn_from(&patience);
        self.shared.stats.count(&[row], std::slice::from_ref(&reply), began.elapsed());
        running.end(&self.context, began.elapsed(), 0);
        self.deliver(vec![reply]).await?;
        if self.context.has_quit { Err(Closed) } else { Ok(()) }
    }

    /// After the node was paused, drops the commands of a client that has hung up meanwhile.
    async fn notice_pause(&mut self) {
        let pause = self.shared.pauses.just_ended(std::time::Instant::now());
        if pause > self.last_pause {
            self.last_pause = pause;
            // Long enough to read ahead to the end of the input.
            self.io().during(None, Box::pin(sleep(2 * READ_AHEAD_AFTER))).await;
            if self.wire.has_hung_up() {
                self.stalls.give_up();
            }
        }
    }

    /// Waits until a command may run, and says for how long it may stall.
    async fn admit(&mut self, needs_shards: bool, arrived_at: Instant) -> Result<Patience, Error> {
        if !needs_shards {
            return Ok(Patience::endless());
        }
        if self.stalls.refuses(arrived_at, self.wire.has_hung_up()) {
            return Err(behind_stall());
        }
        let host = &self.shared.host;
        let patience = self.stalls.patience_for(host, arrived_at)?;
        if self.stalls.has_unknown_writes() {
            let (io, _, stalls) = self.parts();
            let shutting_out = Box::pin(stalls.shut_out_unknown_writes(host, &patience));
            io.during(Some(&patience), shutting_out).await?;
        }
        Ok(patience)
    }

    /// If the node has no room to keep the replies, the client must take them as they come.
    async fn deliver(&mut self, replies: Vec<Reply>) -> Result<(), Closed> {
        let bytes = replies.iter().map(Reply::size).sum();
        let has_room = self.fits_with(bytes);
        self.wire.output.reserve(if has_room { bytes } else { 0 });
        for reply in replies {
            self.send(&reply);
            while !has_room && self.wire.output.len() > READ_BYTES {
                timeout(CROWDED_IDLE_LIMIT, self.write_or_rest()).await.map_err(|_| Closed)?;
            }
        }
        Ok(())
    }

    fn send(&mut self, reply: &Reply) {
        reply.error_code().inspect(|code| self.shared.stats.count_error(code));
        if self.context.takes_reply() {
            self.push(reply);
        }
    }

    /// Sends what may be no reply to any command.
    fn push(&mut self, message: &Reply) {
        if !self.wire.is_deaf {
            message.encode(&mut self.wire.output, self.context.is_resp3);
        }
    }

    async fn write_or_rest(&mut self) {
        let reads_ahead = self.fits() && self.reservation.has_spare();
        match self.wire.has_unsent() {
            true => _ = self.wire.exchange(reads_ahead.then_some(0)).await,
            false => sleep(ROOM_POLL).await,
        }
    }

    /// Whether the node has room for what this holds, and for the value that is on its way.
    fn fits(&mut self) -> bool {
        self.fits_with(0)
    }

    fn fits_with(&mut self, more: usize) -> bool {
        let missing = self.parser.awaited_bytes().saturating_sub(self.wire.input.len());
        let bytes = self.io().held_bytes() + missing + more;
        self.reservation.resize(bytes)
    }

    fn parts(&mut self) -> (Io<'_, 'a>, &mut ClientContext, &mut Stalls) {
        let io = Io {
            wire: &mut self.wire,
            reservation: &mut self.reservation,
            parsed_bytes: self.parser.held_bytes() + self.backlog.bytes(),
            context_bytes: self.context.held_bytes(),
            needs_login: self.context.needs_login(),
        };
        (io, &mut self.context, &mut self.stalls)
    }

    fn io(&mut self) -> Io<'_, 'a> {
        self.parts().0
    }

    fn idle_limit(&self) -> Duration {
        if self.reservation.is_in_the_way() { CROWDED_IDLE_LIMIT } else { IDLE_LIMIT }
    }

    /// Sends replies and messages until there are requests to take.
    async fn idle(
        &mut self,
        mut is_starved: bool,
        mut closing: Pin<&mut impl Future>,
    ) -> Result<(), Closed> {
        let mut moved_at = Instant::now();
        loop {
            self.wire.count_bytes(&self.shared.stats);
            let fits = self.fits();
            let may_read = fits && self.wire.output.len() < MAX_UNSENT_BYTES;
            let is_holding = !self.reservation.is_empty()
                && (self.parser.held_bytes() + self.parser.awaited_bytes() > 0
                    || self.wire.has_unsent());
            match (is_starved, self.wire.has_ended && !self.wire.has_unsent()) {
                (false, _) if may_read => return Ok(()),
                (true, true) => return Err(Closed),
                _ => {}
            }
            if (is_holding || !fits) && moved_at.elapsed() >= self.idle_limit() {
                let message =
                    "ERR the connection holds much memory, and has stalled or the node has no room";
                self.send(&Reply::Error(message.into()));
                return Err(Closed);
            }
            // Replies that can leave at once do so before any message joins them.
            if self.wire.exchange(None).now_or_never().is_some() {
                moved_at = Instant::now();
                continue;
            }
            // A client may read no reply until it has sent its whole pipeline.
            let reads_ahead = fits && !may_read && self.reservation.has_spare();
            let awaited = (may_read || reads_ahead).then(|| self.parser.awaited_bytes());
            tokio::select! {
                biased;
                _ = &mut closing => return Err(Closed),
                message = self.context.mailbox.next_message(), if may_read => self.push(&message.ok_or(Closed)?),
                has_read = self.wire.exchange(awaited) => match (has_read, may_read) {
                    (true, true) => return Ok(()),
                    (true, false) => is_starved = false,
                    (false, _) => {}
                },
                () = rest(if fits { CROWDED_IDLE_LIMIT } else { ROOM_POLL }), if is_holding || !fits => continue,
            }
            moved_at = Instant::now();
        }
    }
}

/// Makes its timer only if it is polled.
async fn rest(span: Duration) {
    sleep(span).await;
}

impl Io<'_, '_> {
    fn held_bytes(&self) -> usize {
        self.parsed_bytes + self.context_bytes + self.wire.input.len() + self.wire.output.len()
    }

    fn has_room_to_read_ahead(&mut self) -> bool {
        !self.needs_login
            && self.parsed_bytes + self.wire.input.len() < MAX_READ_AHEAD_BYTES
            && self.reservation.resize_if_spare(self.held_bytes())
    }

    /// Sends replies while `work` runs, and reads ahead once that is slow.
    async fn during<T>(
        mut self,
        patience: Option<&Patience>,
        mut work: impl Future<Output = T> + Unpin,
    ) -> T {
        let mut is_slow = false;
        let mut slow = pin!(rest(READ_AHEAD_AFTER));
        loop {
            if let Some(patience) = patience.filter(|_| self.wire.has_hung_up()) {
                patience.note_caller_left();
            }
            let may_read = is_slow && self.has_room_to_read_ahead();
            tokio::select! {
                biased;
                done = &mut work => return done,
                () = &mut slow, if !is_slow => is_slow = true,
                _ = self.wire.exchange(may_read.then_some(0)) => {}
            }
        }
    }
}
