//! `import FILE`: checks every line first, and then writes them.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use serde_json::json;

use super::is_standard_stream;
use super::reader::Reader;
use super::writer::Writer;
use crate::args::Caution;
use crate::deletion::review_import;
use crate::failure::{Exit, Failure, Kind, Result};
use crate::output::{Output, counted};
use crate::signal::interruptible;
use crate::target::Target;

const MAX_REPORTED_LINES: usize = 5;
const READ_BUFFER_BYTES: usize = 256 << 10;

pub async fn run(path: &Path, caution: Caution, target: &Target, out: Output) -> Result<Exit> {
    let (file, total) = check(path, out)?;
    if caution.dry_run {
        let text = format!("Would import {}. This was a dry run.", counted(total, "record"));
        return out
            .result(&json!({ "imported": total, "dry_run": true }), text)
            .map(|()| Exit::Done);
    }
    let client = target.connect().await?;
    review_import(&client, &counted(total, "record"), caution, out).await?;
    let mut writer = Writer::new(client.clone(), out.progress("Importing", Some(total)));
    let outcome = interruptible(write(&mut writer, file)).await;
    let written = writer.end();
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

async fn write(writer: &mut Writer, file: File) -> Result<()> {
    let unreadable = |error| Failure::other(format!("cannot read the file again: {error}"));
    let mut reader = Reader::new(BufReader::with_capacity(READ_BUFFER_BYTES, file));
    while let Some(entry) = reader.next().map_err(unreadable)? {
        writer.push(entry.map_err(|why| changed().and(why))?).await?;
    }
    writer.flush().await
}
