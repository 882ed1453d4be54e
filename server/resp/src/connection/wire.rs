//! A connection's socket and buffers, and when its bytes arrived.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use ringkeep_node::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::Instant;

use crate::stats::Stats;

pub const READ_BYTES: usize = 16 << 10;
/// Reads this close together count as one arrival.
const ARRIVAL_GRAIN: Duration = Duration::from_millis(20);

pub struct Wire {
    reader: ReadHalf<Socket>,
    writer: WriteHalf<Socket>,
    pub input: BytesMut,
    pub output: BytesMut,
    /// TLS may hold back what was written.
    needs_flush: bool,
    /// The client will send no more, and may still read.
    pub has_ended: bool,
    /// The client takes no more replies. What it sent before it closed may still be unread.
    pub is_deaf: bool,
    read_bytes: u64,
    /// Read, and written, since they were last counted.
    uncounted_bytes: [u64; 2],
    /// When each part of `input` was read, with the value of `read_bytes` at its end.
    arrivals: VecDeque<(Instant, u64)>,
}

impl Wire {
    pub fn new(socket: Socket) -> Self {
        let (reader, writer) = tokio::io::split(socket);
        Self {
            reader,
            writer,
            input: BytesMut::new(),
            output: BytesMut::new(),
            needs_flush: false,
            has_ended: false,
            is_deaf: false,
            read_bytes: 0,
            uncounted_bytes: [0; 2],
            arrivals: VecDeque::new(),
        }
    }

    pub fn count_bytes(&mut self, stats: &Stats) {
        let [read, written] = std::mem::take(&mut self.uncounted_bytes);
        stats.input_bytes.add(read);
        stats.output_bytes.add(written);
    }

    pub fn has_unsent(&self) -> bool {
        self.needs_flush || !self.output.is_empty()
    }

    pub fn has_hung_up(&self) -> bool {
        self.has_ended || self.is_deaf
    }

    /// When the last byte that was taken from `input` arrived.
    pub fn last_arrival(&mut self) -> Instant {
        let taken = self.read_bytes - self.input.len() as u64;
        while self.arrivals.pop_front_if(|(_, end)| *end < taken).is_some() {}
        self.arrivals.front().map_or_else(Instant::now, |&(at, _)| at)
    }

    /// For when `input` holds no whole request, so that the next one has yet to arrive.
    pub fn forget_arrivals(&mut self) {
        self.arrivals.clear();
    }

    /// Writes or reads once, and returns whether it read. It reads only if given a length that
    /// `input` is expected to reach, which may be 0. It is safe to cancel, and with nothing to do it
    /// never completes.
    pub async fn exchange(&mut self, awaited: Option<usize>) -> bool {
        let (has_unsent, may_read) = (self.has_unsent(), awaited.is_some() && !self.has_ended);
        let missing = awaited.unwrap_or(0).saturating_sub(self.input.len());
        let Self { reader, writer, input, output, needs_flush, uncounted_bytes: [_, sent], .. } =
            self;
        tokio::select! {
            biased;
            written = write_some(writer, output, needs_flush, sent), if has_unsent => {
                if written.is_none() {
                    (self.is_deaf, self.needs_flush, self.output) = (true, false, BytesMut::new());
                }
                false
            }
            read = read_some(reader, input, missing), if may_read => {
                self.note_read(read.unwrap_or(0));
                true
            }
            else => std::future::pending().await,
        }
    }

    /// Reads once, with room for `input` to reach `bytes`, if that needs no wait. Returns whether it got any.
    pub fn read_now(&mut self, bytes: usize) -> bool {
        let missing = bytes.saturating_sub(self.input.len());
        let read = read_some(&mut self.reader, &mut self.input, missing).now_or_never();
        read.map(|read| self.note_read(read.unwrap_or(0))).is_some() && !self.has_ended
    }

    fn note_read(&mut self, bytes: usize) {
        self.has_ended = bytes == 0;
        self.read_bytes += bytes as u64;
        self.uncounted_bytes[0] += bytes as u64;
        let now = Instant::now();
        match self.arrivals.back_mut().filter(|(at, _)| now < *at + ARRIVAL_GRAIN) {
            Some((_, end)) => *end = self.read_bytes,
            None => self.arrivals.push_back((now, self.read_bytes)),
        }
    }

    /// Closing with input unread would reset the connection, and could lose the last reply.
    pub async fn close(mut self) -> std::io::Result<()> {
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
    missing: usize,
) -> std::io::Result<usize> {
    if input.is_empty() && input.try_reclaim(4 * READ_BYTES) {
        *input = BytesMut::new();
    }
    if input.capacity() - input.len() < missing.max(READ_BYTES / 4) {
        input.reserve(missing.max(READ_BYTES));
    }
    reader.read_buf(input).await
}

async fn write_some(
    writer: &mut WriteHalf<Socket>,
    output: &mut BytesMut,
    needs_flush: &mut bool,
    sent_bytes: &mut u64,
) -> Option<()> {
    if !output.is_empty() {
        *sent_bytes += writer.write_buf(output).await.ok().filter(|&written| written > 0)? as u64;
        *needs_flush = true;
    }
    if output.is_empty() {
        if output.try_reclaim(4 * READ_BYTES) {
            *output = BytesMut::new();
        }
        writer.flush().await.ok()?;
        *needs_flush = false;
    }
    Some(())
}
