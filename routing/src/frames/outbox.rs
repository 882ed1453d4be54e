//! The messages that wait for one connection. A gRPC stream can take them until frames take over.
//!
//! A message stays whole in the queue until the socket has taken all before it, so whatever is
//! still queued has surely not left. The socket's lock comes before the queue's, and a producer
//! never waits for the socket's.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use prost::Message;
use ringkeep_proto::v1::{CallBatch, Error};
use tokio::time::{self, MissedTickBehavior};

use super::parser::{self, Kind};
use super::{Shared, Socket, Writer, broken};
use crate::lock;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// More than this is left to the connection's task, so that encoding never holds up a producer.
const MAX_INLINE_BYTES: usize = 256 << 10;
/// A write takes no further message once it has this much.
const FULL_WRITE_BYTES: usize = 256 << 10;

/// A message, with whatever must live until it leaves.
pub trait Payload {
    fn message(&self) -> &impl Message;
}

impl Payload for CallBatch {
    fn message(&self) -> &impl Message {
        self
    }
}

/// For a direction that carries only keepalives.
impl Payload for () {
    fn message(&self) -> &impl Message {
        self
    }
}

/// One end's part in finding a dead connection.
#[derive(Clone, Copy)]
pub struct Keepalive {
    /// The end that dialed sends a keepalive every second. The other sends one only if it has
    /// heard anything in that second, which proves both directions, even during a long message.
    pub has_dialed: bool,
    pub max_silence: Duration,
}

/// The producer bounds it, by [`Self::bytes`] or otherwise.
pub struct Outbox<T>(Mutex<Queue<T>>);

struct Queue<T> {
    messages: VecDeque<(T, usize)>,
    bytes: usize,
    /// The task that takes the messages.
    consumer: Option<Waker>,
    connection: Option<Arc<Shared>>,
    is_framed: bool,
    is_closed: bool,
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        Self(Mutex::new(Queue {
            messages: VecDeque::new(),
            bytes: 0,
            consumer: None,
            connection: None,
            is_framed: false,
            is_closed: false,
        }))
    }
}

impl<T> Queue<T> {
    fn pop(&mut self) -> Option<T> {
        let (message, bytes) = self.messages.pop_front()?;
        self.bytes -= bytes;
        Some(message)
    }

    fn wake_consumer(&mut self) {
        if let Some(consumer) = self.consumer.take() {
            consumer.wake();
        }
    }

    fn register(&mut self, waker: &Waker) {
        if !self.consumer.as_ref().is_some_and(|known| known.will_wake(waker)) {
            self.consumer = Some(waker.clone());
        }
    }
}

/// Lets the socket close when its task stops writing, however long the outbox lives.
struct Attached<'a, T>(&'a Outbox<T>);

impl<T> Drop for Attached<'_, T> {
    fn drop(&mut self) {
        lock(&self.0.0).connection = None;
    }
}

impl<T: Payload> Outbox<T> {
    /// Queues a message that counts as `bytes`. Call [`Self::flush`] after the last of a turn.
    pub fn push(&self, message: T, bytes: usize) {
        let mut queue = lock(&self.0);
        if !queue.is_closed {
            queue.bytes += bytes;
            queue.messages.push_back((message, bytes));
        }
    }

    /// Sends what is queued in one write, or has the connection's task do it. It never blocks.
    pub fn flush(&self) {
        let mut queue = lock(&self.0);
        if queue.messages.is_empty() {
            return;
        }
        let (Some(connection), Some(task), ..=MAX_INLINE_BYTES) =
            (&queue.connection, &queue.consumer, queue.bytes)
        else {
            return queue.wake_consumer();
        };
        let (connection, task) = (connection.clone(), task.clone());
        drop(queue);
        let Ok(mut socket) = connection.socket.try_lock() else { return task.wake() };
        // A socket that blocks, now or earlier, wakes the connection's task once it has room.
        if !socket.is_blocked()
            && let Poll::Ready(Err(error)) =
                self.poll_write(&mut socket, &mut Context::from_waker(&task))
        {
            socket.failure = Some(error);
            task.wake();
        }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.0).bytes
    }

    /// Whether frames have taken over.
    pub fn is_framed(&self) -> bool {
        lock(&self.0).is_framed
    }

    /// Takes no more, and returns the messages that never left.
    pub fn close(&self) -> Vec<T> {
        let mut queue = lock(&self.0);
        queue.is_closed = true;
        queue.wake_consumer();
        std::iter::from_fn(|| queue.pop()).collect()
    }

    /// For a consumer other than frames. `None` once those have taken over, or it is closed.
    pub fn poll_pop(&self, context: &mut Context<'_>) -> Poll<Option<T>> {
        let mut queue = lock(&self.0);
        if queue.is_framed || queue.is_closed {
            return Poll::Ready(None);
        }
        let Some(message) = queue.pop() else {
            queue.register(context.waker());
            return Poll::Pending;
        };
        Poll::Ready(Some(message))
    }

    /// Writes what producers could not, and keepalives. Returns why the connection is dead.
    pub async fn write_to(&self, Writer(connection): &Writer, keepalive: Keepalive) -> Error {
        let _attached = self.attach(connection);
        // Counts intervals and not time, so that a pause of this process is not taken for silence.
        let mut silence = Duration::ZERO;
        // The first tick is at once, and its keepalive tells the end that dialed that it is let in.
        let mut ticks = time::interval(KEEPALIVE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        poll_fn(|context| {
            lock(&self.0).register(context.waker());
            let mut socket = lock(&connection.socket);
            while ticks.poll_tick(context).is_ready() {
                let is_alive = connection.has_heard.swap(false, Relaxed)
                    || !connection.is_listening.load(Relaxed);
                silence = if is_alive { Duration::ZERO } else { silence + KEEPALIVE_INTERVAL };
                if silence >= keepalive.max_silence {
                    return Poll::Ready(broken(format!("it has been silent for {silence:?}")));
                }
                if (is_alive || keepalive.has_dialed) && !socket.is_blocked() {
                    parser::encode(Kind::Keepalive, &(), &mut socket.output);
                }
            }
            match socket.failure.take() {
                Some(error) => Poll::Ready(broken(error)),
                None => match ready!(self.poll_write(&mut socket, context)) {
                    Ok(()) => Poll::Pending,
                    Err(error) => Poll::Ready(broken(error)),
                },
            }
        })
        .await
    }

    /// Writes all that is queued, after [`Self::write_to`] has been dropped.
    pub async fn drain_to(&self, Writer(connection): &Writer) -> io::Result<()> {
        poll_fn(|context| self.poll_write(&mut lock(&connection.socket), context)).await
    }

    fn attach(&self, connection: &Arc<Shared>) -> Attached<'_, T> {
        let mut queue = lock(&self.0);
        queue.is_framed = true;
        queue.connection = Some(connection.clone());
        queue.wake_consumer();
        Attached(self)
    }

    fn pop(&self) -> Option<T> {
        lock(&self.0).pop()
    }

    fn poll_write(&self, socket: &mut Socket, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(socket.poll_write_out(context))?;
            while socket.output.len() < FULL_WRITE_BYTES
                && let Some(payload) = self.pop()
            {
                parser::encode(Kind::Message, payload.message(), &mut socket.output);
            }
            if socket.output.is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }
}
