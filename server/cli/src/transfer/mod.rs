//! `import` and `export`, and the JSON Lines format that they share.

mod commands;
mod elements;
pub mod entry;
pub mod export;
mod file;
pub mod line;
mod part;
mod part_reader;
mod reader;
mod redis;
pub mod writer;

use std::path::Path;

use crate::args::Import;
use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::target::Target;

pub async fn import(args: Import, target: &Target, out: Output) -> Result<Exit> {
    match args.source.to_str().filter(|source| is_url(source)) {
        Some(url) => redis::run(url, &args, target, out).await,
        None if args.redis_password_file.is_some() || args.redis_ca.is_some() => {
            Err(Failure::usage("--redis-password-file and --redis-ca need a redis:// URL"))
        }
        None => file::run(&args.source, args.caution, target, out).await,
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
