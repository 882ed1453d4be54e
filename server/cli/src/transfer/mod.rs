//! `import` and `export`, and the JSON Lines format that they share.

mod commands;
mod elements;
pub mod entry;
mod export;
mod file;
pub mod line;
mod part;
mod part_reader;
mod reader;
mod redis;
pub mod writer;

use std::path::Path;

use crate::args::{Export, Import, RedisAccess};
use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::target::Target;

pub async fn import(args: Import, target: &Target, out: Output) -> Result<Exit> {
    match args.source.to_str().filter(|source| is_url(source)) {
        Some(url) => redis::import(url, &args, target, out).await,
        None if args.follow || args.verify => {
            Err(Failure::usage("--follow and --verify need a redis:// URL"))
        }
        None => {
            refuse_access(&args.redis)?;
            file::run(&args.source, args.caution, target, out).await
        }
    }
}

pub async fn export(args: Export, target: &Target, out: Output) -> Result<Exit> {
    match args.file.to_str().filter(|file| is_url(file)) {
        Some(url) => redis::export::run(url, &args, target, out).await,
        None if args.caution.dry_run => Err(Failure::usage("--dry-run needs a redis:// URL")),
        None => {
            refuse_access(&args.redis)?;
            export::run(&args.file, args.prefix, &args.read, target, out).await
        }
    }
}

fn refuse_access(access: &RedisAccess) -> Result<()> {
    match access.redis_password_file.is_some() || access.redis_ca.is_some() {
        true => Err(Failure::usage("--redis-password-file and --redis-ca need a redis:// URL")),
        false => Ok(()),
    }
}

/// Even a mistyped one, whose password an error about a file would quote.
pub fn is_url(source: &str) -> bool {
    source.contains("://") || source.starts_with("redis:") || source.starts_with("rediss:")
}

/// Whether a file argument stands for standard input or output.
fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn now_us() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}
