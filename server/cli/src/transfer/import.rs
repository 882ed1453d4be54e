//! `import`: checks every line first, then writes in concurrent batches.
//!
//! Of two records with one key, the later wins. A batch keeps its writes to a key in order, and
//! waits for any earlier batch that shares a key with it.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use indicatif::ProgressBar;
use ringkeep_client::{Client, Put};
use serde_json::json;

use super::is_standard_stream;
use super::line::Entry;
use super::reader::Reader;
use crate::failure::{Exit, Failure, Kind, Result};
use crate::output::{Output, counted};
use crate::signal::interruptible;
use crate::target::Target;

const MAX_BATCH_RECORDS: usize = 1_024;
/// A batch closes with the record that takes it past this.
const MAX_BATCH_BYTES: usize = 2 << 20;
const MAX_BATCHES_IN_FLIGHT: usize = 4;
const MAX_REPORTED_LINES: usize = 5;
const READ_BUFFER_BYTES: usize = 256 << 10;

pub async fn run(path: &Path, target: &Target, out: Output) -> Result<Exit> {
    let (file, total) = check(path, out)?;
    let client = target.connect().await?;
    let bar = out.progress("Importing", Some(total));
    let mut written = 0;
    let outcome = interruptible(write(&client, file, &mut written, &bar)).await;
    drop(bar);
    let outcome = outcome.and_then(|()| if written == total { Ok(()) } else { Err(changed()) });
    outcome.map_err(|failure| {
        // Batches were in flight, so even after a refusal some of their records may be written.
        Failure { kind: Kind::OutcomeUnknown, ..failure }.and(format_args!(
            "The first {written} of {total} records are known to be written, and any of the rest \
             may be. It is safe to import the file again."
        ))
    })?;
    let text =
        format!("Imported {} into namespace {}.", counted(total, "record"), client.namespace());
    out.result(&json!({ "imported": total }), text)?;
    Ok(Exit::Done)
}

/// Returns the checked input, ready to be read again, and its number of records.
fn check(path: &Path, out: Output) -> Result<(File, u64)> {
    let name = if is_standard_stream(path) { "standard input".into() } else { format!("{path:?}") };
    let unreadable = |error| Failure::refused("bad_input", format!("cannot read {name}: {error}"));
    let (input, mut again) = open(path).map_err(unreadable)?;
    let mut reader = Reader::new(BufReader::with_capacity(READ_BUFFER_BYTES, input));
    let bar = out.progress("Checking", None);
    let (mut total, mut bad) = (0, Vec::new());
    while bad.len() < MAX_REPORTED_LINES
        && let Some(entry) = reader.next().map_err(unreadable)?
    {
        bad.extend(entry.err());
        total += 1;
        bar.inc(1);
    }
    if !bad.is_empty() {
        let message = format!("nothing was imported; in {name}:\n  {}", bad.join("\n  "));
        return Err(Failure::refused("bad_input", message));
    }
    again.rewind().map_err(unreadable)?;
    Ok((again, total))
}

/// The input, and a file that holds it once it has been read. A pipe can be read only once, so it
/// is copied to a file with no name.
fn open(path: &Path) -> io::Result<(Box<dyn Read>, File)> {
    let input: Box<dyn Read> = if is_standard_stream(path) {
        Box::new(io::stdin())
    } else {
        let file = File::open(path)?;
        if file.metadata()?.is_file() {
            return Ok((Box::new(file.try_clone()?), file));
        }
        Box::new(file)
    };
    let copy = tempfile::tempfile().map_err(no_room)?;
    Ok((Box::new(Tee { input, copy: copy.try_clone()? }), copy))
}

struct Tee {
    input: Box<dyn Read>,
    copy: File,
}

impl Read for Tee {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.copy.write_all(&buffer[..length]).map_err(no_room)?;
        Ok(length)
    }
}

fn no_room(error: io::Error) -> io::Error {
    io::Error::other(format!(
        "no temporary copy could be made ({error}); set TMPDIR, or give a file"
    ))
}

fn changed() -> Failure {
    Failure::other("the file changed after it was checked")
}

async fn write(client: &Client, file: File, written: &mut u64, bar: &ProgressBar) -> Result<()> {
    let mut reader = Reader::new(BufReader::with_capacity(READ_BUFFER_BYTES, file));
    let mut flying = FuturesOrdered::new();
    let mut flying_keys = VecDeque::<HashSet<Bytes>>::new();
    loop {
        let batch = next_batch(&mut reader)?;
        let keys: HashSet<_> = batch.iter().map(|entry| entry.key.clone()).collect();
        while (batch.is_empty()
            || flying.len() == MAX_BATCHES_IN_FLIGHT
            || flying_keys.iter().any(|earlier| !earlier.is_disjoint(&keys)))
            && let Some(count) = flying.next().await
        {
            let count: Result<u64> = count;
            *written += count?;
            flying_keys.pop_front();
            bar.set_position(*written);
        }
        if batch.is_empty() {
            return Ok(());
        }
        flying.push_back(send(client, batch));
        flying_keys.push_back(keys);
    }
}

fn next_batch(reader: &mut Reader<BufReader<File>>) -> Result<Vec<Entry>> {
    let unreadable = |error| Failure::other(format!("cannot read the file again: {error}"));
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while batch.len() < MAX_BATCH_RECORDS
        && bytes < MAX_BATCH_BYTES
        && let Some(entry) = reader.next().map_err(unreadable)?
    {
        let entry = entry.map_err(|why| changed().and(why))?;
        bytes += entry.key.len() + entry.value.len();
        batch.push(entry);
    }
    Ok(batch)
}

async fn send(client: &Client, batch: Vec<Entry>) -> Result<u64> {
    let puts = batch.into_iter().map(|Entry { key, value, ttl }| match ttl {
        Some(ttl) => Put::new(key, value).ttl(ttl),
        None => Put::new(key, value),
    });
    let outcomes = client.batch(puts).await?;
    Ok(outcomes.into_iter().try_fold(0, |count, outcome| outcome.map(|_| count + 1))?)
}
