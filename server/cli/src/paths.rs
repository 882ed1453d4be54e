//! Refuses a path that was written for a shell, when no shell has read it.
//!
//! A settings file, a service's environment and `--flag=~/data` all pass `~` and `$HOME` on as they
//! are. Taken literally, they would put the data in a directory of that name.

use std::any::TypeId;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Arg, Command};

use crate::parse::Parsed;
use crate::transfer::is_url;

/// Checks every argument that is a path, in all subcommands.
pub fn check_all(command: Command) -> Command {
    let checked = |arg: Arg| match arg.get_value_parser().type_id() == TypeId::of::<PathBuf>() {
        true => arg.value_parser(PathBufValueParser::new().try_map(check)),
        false => arg,
    };
    command.mut_args(checked).mut_subcommands(check_all)
}

/// A path that exists is always taken as it is, since it may hold data.
pub fn check(path: PathBuf) -> Parsed<PathBuf> {
    match mistake(&path) {
        Some(mistake) if path.symlink_metadata().is_err() => Err(mistake.into()),
        _ => Ok(path),
    }
}

fn mistake(path: &Path) -> Option<&'static str> {
    let text = path.to_string_lossy();
    let is_variable = |part: &str| {
        let name = part.strip_prefix('$').unwrap_or_default();
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') || part.contains("${")
    };
    if is_url(&text) {
        None
    } else if text.starts_with('~') {
        Some("only a shell turns ~ into a home directory; write the path in full")
    } else if text.split('/').any(is_variable) {
        Some("only a shell fills in a $VARIABLE; write the path in full")
    } else if text.starts_with(['"', '\'']) {
        Some("only a shell removes quotes, so these would be part of the name; leave them out")
    } else if text.trim() != text {
        Some("it starts or ends with white space, which would be part of the name; remove that")
    } else {
        None
    }
}
