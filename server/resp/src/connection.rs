//! One client's socket. Replies leave in the order of their requests.
//!
//! Many clients send a whole pipeline before they read, so a connection goes on reading while its
//! replies wait. One that then reads nothing, or holds a large request unfinished, is closed.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use ringkeep_node::Socket;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep, timeout};

use crate::Shared;
use crate::budget::Share;
use crate::call::Call;
use crate::engine::Unit;
use crate::lanes;
use crate::reply::Reply;
use crate::request::{Parser, size_of_all};
use crate::session::{Session, Turn};

const READ_BYTES: usize = 16 << 10;
/// Pipelined commands that run as one transaction.
const MAX_BATCH_COMMANDS: usize = 1_000;
const MAX_BATCH_BYTES: usize = 1 << 20;
/// With more replies than this unsent, it takes no more requests.
const MAX_UNSENT_BYTES: usize = MAX_REQUEST_BYTES;
/// For a connection that holds or awaits memory and moves no bytes; and for one that is in the way.
const PATIENCE: Duration = Duration::from_secs(30);
const CROWDED_PATIENCE: Duration = Duration::from_secs(3);
const ROOM_POLL: Duration = Duration::from_millis(10);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// The connection is over.
struct Closed;

struct Wire {
    reader: ReadHalf<Socket>,
    writer: WriteHalf<Socket>,
    input: BytesMut,
    output: BytesMut,
    /// TLS may hold back what was written.
    needs_flush: bool,
    /// The client will send no more, and may still read.
    has_ended: bool,
}

struct Connection<'a> {
    shared: &'a Arc<Shared>,
    wire: Wire,
    parser: Parser,
    session: Session,
    share: Share<'a>,
    batch: Vec<Unit>,
    batch_bytes: usize,
}

pub async fn serve(shared: Arc<Shared>, socket: Socket) {
    let opened = Session::open(shared.clone(), socket.visitor()).await;
    let (reader, writer) = tokio::io::split(socket);
    let (input, output) = Default::default();
    let mut wire = Wire { reader, writer, input, output, needs_flush: false, has_ended: false };
    match opened {
        Err(refusal) => refusal.encode(&mut wire.output, false),
        Ok(session) => {
            let (parser, share) = (Parser::default(), shared.budget.share());
            let mut connection = Connection {
                shared: &shared,
                wire,
                parser,
                session,
                share,
                batch: Vec::new(),
                batch_bytes: 0,
            };
            let Err(Closed) = connection.run().await;
            wire = connection.wire;
        }
    }
    let _ = timeout(FAREWELL_TIMEOUT, wire.close()).await;
}

impl Connection<'_> {
    async fn run(&mut self) -> Result<std::convert::Infallible, Closed> {
        let shared = self.shared;
        let mut closing = pin!(shared.host.closing());
        loop {
            let work = shared.host.begin_work();
            let is_starved = self.take_requests().await?;
            self.run_batch().await?;
            drop(work);
            self.wait(is_starved, closing.as_mut()).await?;
        }
    }

    /// Takes the requests that have arrived. Returns false if it had to leave some.
    async fn take_requests(&mut self) -> Result<bool, Closed> {
        while self.wire.output.len() < MAX_UNSENT_BYTES {
            let request = match self.parser.next(&mut self.wire.input, self.session.is_stranger()) {
                Ok(Some(request)) => request,
                Ok(None) => return Ok(true),
                Err(cause) => {
                    self.answer(Reply::Error(format!("ERR Protocol error: {cause}"))).await?;
                    return Err(Closed);
                }
            };
            let bytes = size_of_all(&request);
            match self.session.take(request) {
                Turn::Batch(call) => {
                    self.batch.push(Unit::Single(call));
                    self.batch_bytes += bytes;
                    if self.batch.len() < MAX_BATCH_COMMANDS && self.batch_bytes < MAX_BATCH_BYTES {
                        continue;
                    }
                    self.run_batch().await?;
                }
                Turn::Answer(reply) => self.answer(reply).await?,
                Turn::Alone(call) => self.run_alone(call).await?,
                Turn::HangUp => return Err(Closed),
            }
            if !self.fits() {
                break;
            }
        }
        Ok(false)
    }

    async fn answer(&mut self, reply: Reply) -> Result<(), Closed> {
        self.run_batch().await?;
        self.send(&reply);
        Ok(())
    }

    async fn run_batch(&mut self) -> Result<(), Closed> {
        if !self.batch.is_empty() {
            let mut units = std::mem::take(&mut self.batch);
            self.batch_bytes = 0;
            // What is left after a failure, or a large reply, waits until there is room.
            while !units.is_empty() {
                let ran = self.wire.writing_during(lanes::submit(self.shared, units)).await;
                self.deliver(ran.replies).await?;
                units = ran.rest;
                let mut moved_at = Instant::now();
                while !units.is_empty()
                    && (self.wire.output.len() >= MAX_UNSENT_BYTES || !self.fits())
                {
                    match timeout(CROWDED_PATIENCE, self.wire.write_or_rest()).await {
                        Ok(written) => moved_at = written.map(|()| Instant::now())?,
                        Err(_) if moved_at.elapsed() >= self.patience() => return Err(Closed),
                        Err(_) => {}
                    }
                }
            }
        }
        Ok(())
    }

    async fn run_alone(&mut self, call: Call) -> Result<(), Closed> {
        self.run_batch().await?;
        let (may_wait, running) = (call.command.may_wait(), self.session.run(call));
        let reply = match may_wait {
            true => self.wire.watching_during(running).await?,
            false => self.wire.writing_during(running).await,
        };
        self.deliver(vec![reply]).await?;
        if self.session.has_quit { Err(Closed) } else { Ok(()) }
    }

    /// If the node has no room to keep the replies, the client must take them as they come.
    async fn deliver(&mut self, replies: Vec<Reply>) -> Result<(), Closed> {
        let bytes = replies.iter().map(Reply::size).sum();
        let has_room = self.fits_with(bytes);
        self.wire.output.reserve(if has_room { bytes } else { 0 });
        for reply in replies {
            self.send(&reply);
            while !has_room && self.wire.output.len() > READ_BYTES {
                timeout(CROWDED_PATIENCE, self.wire.write_or_rest())
                    .await
                    .map_err(|_| Closed)??;
            }
        }
        Ok(())
    }

    fn send(&mut self, reply: &Reply) {
        reply.encode(&mut self.wire.output, self.session.is_resp3);
    }

    /// Whether the node has room for what this holds, and for the value that is on its way.
    fn fits(&mut self) -> bool {
        self.fits_with(0)
    }

    fn fits_with(&mut self, more: usize) -> bool {
        let input =
            self.parser.held_bytes() + self.parser.awaited_bytes().max(self.wire.input.len());
        self.share.resize(input + self.session.held_bytes() + self.wire.output.len() + more)
    }

    fn patience(&self) -> Duration {
        if self.share.is_in_the_way() { CROWDED_PATIENCE } else { PATIENCE }
    }

    /// Sends replies and messages until there are requests to take.
    async fn wait(
        &mut self,
        is_starved: bool,
        mut closing: Pin<&mut impl Future>,
    ) -> Result<(), Closed> {
        let mut moved_at = Instant::now();
        loop {
            let fits = self.fits();
            let may_read = fits && self.wire.output.len() < MAX_UNSENT_BYTES;
            let is_holding = !self.share.is_empty()
                && (self.parser.held_bytes() + self.parser.awaited_bytes() > 0
                    || self.wire.has_unsent());
            match (is_starved, self.wire.has_ended && !self.wire.has_unsent()) {
                (false, _) if may_read => return Ok(()),
                (true, true) => return Err(Closed),
                _ => {}
            }
            if (is_holding || !fits) && moved_at.elapsed() >= self.patience() {
                let message =
                    "ERR the connection holds much memory, and has stalled or the node has no room";
                self.send(&Reply::Error(message.into()));
                return Err(Closed);
            }
            let (has_unsent, Wire { reader, writer, input, output, needs_flush, has_ended }) =
                (self.wire.has_unsent(), &mut self.wire);
            let awaited = self.parser.awaited_bytes().saturating_sub(input.len());
            tokio::select! {
                biased;
                written = write_some(writer, output, needs_flush), if has_unsent => written?,
                _ = &mut closing => return Err(Closed),
                message = self.session.next_message(), if may_read => self.send(&message.ok_or(Closed)?),
                read = read_some(reader, input, awaited), if may_read && !*has_ended => {
                    *has_ended = read? == 0;
                    return Ok(());
                }
                () = rest(if fits { CROWDED_PATIENCE } else { ROOM_POLL }), if is_holding || !fits => continue,
            }
            moved_at = Instant::now();
        }
    }
}

/// Makes its timer only if it is polled.
async fn rest(span: Duration) {
    sleep(span).await;
}

impl Wire {
    fn has_unsent(&self) -> bool {
        self.needs_flush || !self.output.is_empty()
    }

    async fn write_or_rest(&mut self) -> Result<(), Closed> {
        if self.has_unsent() {
            return write_some(&mut self.writer, &mut self.output, &mut self.needs_flush).await;
        }
        rest(ROOM_POLL).await;
        Ok(())
    }

    /// The work is never dropped, since others may wait for it. A failed write fails again later.
    async fn writing_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        while self.has_unsent() {
            tokio::select! {
                biased;
                done = &mut work => return done,
                written = self.write_or_rest() => if written.is_err() { break },
            }
        }
        work.await
    }

    /// Drops the work if the client hangs up.
    async fn watching_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Closed> {
        let mut work = pin!(work);
        loop {
            let (has_unsent, Self { reader, writer, input, output, needs_flush, .. }) =
                (self.has_unsent(), &mut *self);
            let may_read = input.len() < READ_BYTES;
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                written = write_some(writer, output, needs_flush), if has_unsent => written?,
                read = read_some(reader, input, 0), if may_read => if read? == 0 { return Err(Closed) },
            }
        }
    }

    /// Closing with input unread would reset the connection, and could lose the last reply.
    async fn close(mut self) -> std::io::Result<()> {
        let send = async {
            self.writer.write_all(&self.output).await?;
            self.writer.shutdown().await
        };
        let mut sink = tokio::io::sink();
        tokio::try_join!(send, tokio::io::copy(&mut self.reader, &mut sink)).map(drop)
    }
}

async fn read_some(
    reader: &mut ReadHalf<Socket>,
    input: &mut BytesMut,
    awaited: usize,
) -> Result<usize, Closed> {
    if input.is_empty() && input.try_reclaim(4 * READ_BYTES) {
        *input = BytesMut::new();
    }
    if input.capacity() - input.len() < awaited.max(READ_BYTES / 4) {
        input.reserve(awaited.max(READ_BYTES));
    }
    reader.read_buf(input).await.map_err(|_| Closed)
}

async fn write_some(
    writer: &mut WriteHalf<Socket>,
    output: &mut BytesMut,
    needs_flush: &mut bool,
) -> Result<(), Closed> {
    if !output.is_empty() {
        writer.write_buf(output).await.ok().filter(|&written| written > 0).ok_or(Closed)?;
        *needs_flush = true;
    }
    if output.is_empty() {
        if output.try_reclaim(4 * READ_BYTES) {
            *output = BytesMut::new();
        }
        writer.flush().await.map_err(|_| Closed)?;
        *needs_flush = false;
    }
    Ok(())
}
