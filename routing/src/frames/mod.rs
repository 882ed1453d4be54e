//! Plain frames between nodes, which cost far less than a gRPC stream on the same port.
//!
//! The node that dials sends [`PREFACE`] and a [`Purpose`]. The other answers with a keepalive, or
//! with the error for which it refuses. From then on both send frames: a byte for the kind, a
//! length in four bytes, big-endian, and that many bytes of protobuf.
//!
//! One task owns a connection. It reads with a [`Reader`], and runs [`Outbox::write_to`] beside
//! that. Whoever fills the [`Outbox`] writes to the socket itself as long as that does not block,
//! so sending usually wakes no task.

mod outbox;
mod parser;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use prost::Message;
use ringkeep_proto::v1::{Error, ErrorCode};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

pub use self::outbox::{Keepalive, Outbox, Payload};
use self::parser::{Frame, Kind, Parser};
use crate::lock;

/// Its first byte tells it from HTTP/2 and from TLS.
pub const PREFACE: &[u8; 12] = b"\0ringkeep 1\n";
/// The silence after which a connection is given up, unless Raft depends on it.
pub const LONG_SILENCE: Duration = Duration::from_secs(120);
const READ_BYTES: usize = 64 << 10;
/// A write buffer that has grown past this is freed once it is empty.
const MAX_KEPT_WRITE_BYTES: usize = 1 << 20;
/// How long the other end gets to read why its connection ends.
const LINGER: Duration = Duration::from_secs(1);

/// What a connection carries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// Raft's batches, one way.
    Raft = 1,
    /// Batches of calls, and of their replies.
    Calls = 2,
}

impl Purpose {
    /// Reads what [`open`] sends first.
    pub fn of(greeting: &[u8]) -> Option<Self> {
        let rest = greeting.strip_prefix(PREFACE)?;
        [Self::Raft, Self::Calls].into_iter().find(|&purpose| rest == [purpose as u8])
    }
}

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

fn broken(cause: impl ToString) -> Error {
    Error::new(ErrorCode::Unavailable, cause.to_string())
}

/// What the two directions of a connection share.
struct Shared {
    socket: Mutex<Socket>,
    /// Bytes have arrived since the last keepalive interval.
    has_heard: AtomicBool,
    /// The reader waits for bytes. Otherwise it is busy with a message, and silence means nothing.
    is_listening: AtomicBool,
}

struct Socket {
    io: Box<dyn Io>,
    /// Whole frames, of which the first `written` bytes have left.
    output: Vec<u8>,
    written: usize,
    /// TLS may hold back bytes that it has taken.
    must_flush: bool,
    /// What a producer's write met, for the connection's task to report.
    failure: Option<io::Error>,
}

impl Socket {
    fn is_blocked(&self) -> bool {
        self.must_flush || !self.output.is_empty()
    }

    fn poll_write_out(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < self.output.len() {
            let rest = &self.output[self.written..];
            match ready!(Pin::new(&mut self.io).poll_write(context, rest))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
            self.must_flush = true;
        }
        self.written = 0;
        self.output.clear();
        if self.output.capacity() > MAX_KEPT_WRITE_BYTES {
            self.output = Vec::new();
        }
        if self.must_flush {
            ready!(Pin::new(&mut self.io).poll_flush(context))?;
            self.must_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}

/// The sending half of a connection, for [`Outbox::write_to`].
pub struct Writer(Arc<Shared>);

/// The receiving half of a connection.
pub struct Reader {
    shared: Arc<Shared>,
    parser: Parser,
    buffer: Box<[u8]>,
    unparsed: Range<usize>,
    activity: Option<Arc<AtomicBool>>,
}

/// For a connection whose greeting has been read. Longer messages are refused.
pub fn split(io: Box<dyn Io>, max_message_bytes: usize) -> (Reader, Writer) {
    let socket = Socket { io, output: Vec::new(), written: 0, must_flush: false, failure: None };
    let shared = Arc::new(Shared {
        socket: Mutex::new(socket),
        has_heard: AtomicBool::new(true),
        is_listening: AtomicBool::new(false),
    });
    let reader = Reader {
        shared: shared.clone(),
        parser: Parser::new(max_message_bytes),
        buffer: vec![0; READ_BYTES].into(),
        unparsed: 0..0,
        activity: None,
    };
    (reader, Writer(shared))
}

/// Greets the node at the other end, and returns once that has let this one in.
pub async fn open(
    mut io: Box<dyn Io>,
    purpose: Purpose,
    max_message_bytes: usize,
) -> Result<(Reader, Writer), Error> {
    io.write_all(&[&PREFACE[..], &[purpose as u8]].concat()).await.map_err(broken)?;
    io.flush().await.map_err(broken)?;
    let (mut reader, writer) = split(io, max_message_bytes);
    match reader.frame().await? {
        Some(frame) if frame.kind == Kind::Keepalive => Ok((reader, writer)),
        _ => Err(broken("it closed the connection; is this a node's gRPC port?")),
    }
}

/// Tells the node that dialed why it is not let in.
pub async fn refuse(mut io: impl Io, error: &Error) {
    let mut frame = Vec::new();
    parser::encode(Kind::End, error, &mut frame);
    let _ = tokio::time::timeout(LINGER, io.write_all(&frame)).await;
    let _ = tokio::time::timeout(LINGER, io.shutdown()).await;
}

impl Reader {
    /// Sets `activity` whenever bytes of a message arrive, since a large one can take many seconds.
    pub fn report_activity(&mut self, activity: Arc<AtomicBool>) {
        self.activity = Some(activity);
    }

    /// `None` once the other end has closed the connection. Cancelling it loses nothing.
    pub async fn message<M: Message + Default + 'static>(&mut self) -> Result<Option<M>, Error> {
        while let Some(frame) = self.frame().await? {
            if frame.kind == Kind::Message {
                return frame.decode().map(Some);
            }
        }
        Ok(None)
    }

    /// Tells the other end why the connection ends. Nothing else may be writing.
    pub async fn end(mut self, error: &Error) {
        parser::encode(Kind::End, error, &mut lock(&self.shared.socket).output);
        let farewell = async {
            poll_fn(|context| lock(&self.shared.socket).poll_write_out(context)).await?;
            // Closing with unread input resets the connection, which could overtake the error.
            while self.read().await? > 0 {}
            io::Result::Ok(())
        };
        let _ = tokio::time::timeout(LINGER, farewell).await;
    }

    async fn frame(&mut self) -> Result<Option<Frame>, Error> {
        loop {
            if self.unparsed.is_empty() {
                match self.read().await.map_err(broken)? {
                    0 if self.parser.kind().is_some() => {
                        return Err(broken("the connection closed in the middle of a message"));
                    }
                    0 => return Ok(None),
                    count => self.unparsed = 0..count,
                }
            }
            let mut input = &self.buffer[self.unparsed.clone()];
            let frame = self.parser.feed(&mut input)?;
            self.unparsed.start = self.unparsed.end - input.len();
            let kind = frame.as_ref().map(|frame| frame.kind).or(self.parser.kind());
            if let (Some(Kind::Message), Some(activity)) = (kind, &self.activity) {
                activity.store(true, Relaxed);
            }
            match frame {
                Some(frame) if frame.kind == Kind::End => return Err(frame.decode()?),
                Some(frame) => return Ok(Some(frame)),
                None => {}
            }
        }
    }

    async fn read(&mut self) -> io::Result<usize> {
        poll_fn(|context| {
            let mut buffer = ReadBuf::new(&mut self.buffer);
            let read = Pin::new(&mut lock(&self.shared.socket).io).poll_read(context, &mut buffer);
            self.shared.is_listening.store(read.is_pending(), Relaxed);
            ready!(read)?;
            self.shared.has_heard.store(true, Relaxed);
            Poll::Ready(Ok(buffer.filled().len()))
        })
        .await
    }
}
