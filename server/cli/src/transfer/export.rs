//! `export`: a namespace as JSON Lines, in key order.
//!
//! A file is replaced only by a whole, synced export. It is a scan, not a snapshot.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use indicatif::ProgressBar;
use ringkeep_client::{Client, Kind};
use serde_json::json;

use super::elements::{Elements, Piece};
use super::is_standard_stream;
use super::line::{self, Line};
use crate::args::Read;
use crate::failure::{Exit, Failure, Result};
use crate::keys::Pages;
use crate::output::{Output, counted, json_line, print_while_read};
use crate::signal::interruptible;
use crate::staged_file::StagedFile;
use crate::target::Target;

pub async fn run(
    path: &Path,
    prefix: OsString,
    read: &Read,
    target: &Target,
    out: Output,
) -> Result<Exit> {
    let client = target.connect().await?;
    let pages = Pages::new(&client, prefix.into_vec().into(), read, true);
    let progress = || out.progress("Exporting", None);
    let unwritable = |error| Failure::other(format!("cannot write {path:?}: {error}"));

    // Standard output may hide behind another name, and then has no room for a summary either.
    if is_standard_stream(path) || path == Path::new("/dev/stdout") {
        let bar = if io::stdout().is_terminal() { ProgressBar::hidden() } else { progress() };
        return copy(&client, pages, bar, print_while_read).await.map(|_| Exit::Done);
    }
    let write_to =
        |mut file: &File, lines: &[u8]| file.write_all(lines).map(|()| true).map_err(unwritable);
    let count = if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        // A pipe or a device must be written to, not replaced.
        let stream = File::options().write(true).open(path).map_err(unwritable)?;
        copy(&client, pages, progress(), |lines| write_to(&stream, lines)).await?
    } else {
        let replace = async {
            let staged = StagedFile::beside(path).map_err(unwritable)?;
            let count =
                copy(&client, pages, progress(), |lines| write_to(staged.file.as_file(), lines))
                    .await;
            let count = count.map_err(|failure| failure.and(format!("{path:?} is unchanged.")))?;
            staged.publish().map_err(unwritable)?;
            Ok(count)
        };
        interruptible(replace).await?
    };
    let (records, namespace) = (counted(count, "record"), client.namespace());
    let text = format!("Exported {records} from namespace {namespace} to {path:?}.");
    out.result(&json!({ "exported": count }), text)?;
    Ok(Exit::Done)
}

/// Returns how many records there were. `write` says whether it wants more.
async fn copy(
    client: &Client,
    mut pages: Pages<'_>,
    bar: ProgressBar,
    write: impl Fn(&[u8]) -> Result<bool>,
) -> Result<u64> {
    let mut count = 0;
    while let Some(mut items) = pages.next().await? {
        // Imported, they would stay for ever.
        items.retain(|item| !item.record.ephemeral);
        let mut lines = Vec::new();
        for item in &items {
            if item.record.kind == Kind::String {
                lines.extend(json_line(&Line::exported(&item.key, &item.record)));
                count += 1;
                continue;
            }
            let (mut pieces, mut is_first) = (Elements::new(client, item.key.clone()), true);
            while let Some(page) = pieces.next().await? {
                for content in page {
                    let ttl_ms = pieces.ttl_ms;
                    lines.extend(match content {
                        Piece::Items(kind, items) => {
                            json_line(&line::of_piece(&item.key, kind, &items, ttl_ms, is_first))
                        }
                        Piece::Part(part) => {
                            json_line(&line::of_part(&item.key, &part, ttl_ms, is_first))
                        }
                    });
                    (count, is_first) = (count + 1, false);
                }
                if !write(&std::mem::take(&mut lines))? {
                    return Ok(count);
                }
            }
        }
        if !write(&lines)? {
            break;
        }
        bar.set_position(count);
    }
    Ok(count)
}
