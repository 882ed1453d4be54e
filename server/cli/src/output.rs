//! Results go to standard output; notes, progress and errors to standard error.
//!
//! Nothing here panics on a closed pipe, and users' bytes never reach a terminal as control
//! characters unless asked for raw.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use base64::prelude::*;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::Value;

use crate::failure::{Failure, Result};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a command's result in the form that was asked for.
    pub fn result(self, json: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json { print(&json_line(json)) } else { print(format!("{text}\n").as_bytes()) }
    }

    /// A remark for people. With `--json`, standard error is kept for JSON.
    pub fn note(self, text: impl Display) {
        if !self.json {
            let _ = writeln!(io::stderr(), "{}", printable_lines(text.to_string().as_bytes()));
        }
    }

    /// A remark that scripts need too. With `--json`, it is an object with the one field `name`.
    pub fn notice(self, name: &str, json: &impl Serialize, text: impl Display) {
        self.note(text);
        if self.json {
            let _ = io::stderr().write_all(&json_line(&serde_json::json!({ name: json })));
        }
    }

    pub fn error(self, failure: &Failure) {
        self.notice("error", failure, format_args!("error: {}", failure.message));
    }

    /// A failure that leaves the exit status as it is.
    pub fn warning(self, failure: &Failure) {
        self.notice("warning", failure, format_args!("warning: {}", failure.message));
    }

    /// A bar, or without a total a counter. It shows only on a terminal, and clears when dropped.
    pub fn progress(self, message: &'static str, total: Option<u64>) -> ProgressBar {
        if self.json || !io::stderr().is_terminal() {
            return ProgressBar::hidden();
        }
        let template = match total {
            Some(_) => "{msg} {wide_bar} {human_pos}/{human_len} {elapsed}",
            None => "{spinner} {msg} {human_pos} {elapsed}",
        };
        let bar = total
            .map_or_else(ProgressBar::no_length, ProgressBar::new)
            .with_style(ProgressStyle::with_template(template).expect("the templates are valid"))
            .with_message(message)
            .with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(200));
        bar
    }
}

pub fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("results have only strings as map keys");
    line.push(b'\n');
    line
}

/// Sets the field `name` to UTF-8, or `name_base64` to other bytes.
pub fn set_bytes(object: &mut Value, name: &str, bytes: &[u8]) {
    match str::from_utf8(bytes) {
        Ok(text) => object[name] = text.into(),
        Err(_) => object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into(),
    }
}

/// Writes to standard output. A reader that has gone away, as `head` does, is no error: the
/// command keeps its exit status.
pub fn print(bytes: &[u8]) -> Result<()> {
    print_while_read(bytes).map(drop)
}

/// As [`print`], and says whether anyone still reads.
pub fn print_while_read(bytes: &[u8]) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure::other(format!("cannot write to standard output: {error}"))),
    }
}

/// Prints a value and a newline: as it is into a pipe or file, and escaped on a terminal.
pub fn print_value(value: &[u8]) -> Result<()> {
    if io::stdout().is_terminal() {
        print(format!("{}\n", printable_lines(value)).as_bytes())
    } else {
        print(&[value, b"\n"].concat())
    }
}

/// One line of text, with control characters and bytes that are not UTF-8 as escapes.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    escape(bytes.as_ref(), &[])
}

pub fn printable_lines(bytes: &[u8]) -> String {
    escape(bytes, &['\n', '\t'])
}

fn escape(bytes: &[u8], kept: &[char]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() && !kept.contains(&c) {
                let _ = write!(text, "{}", c.encode_utf8(&mut [0; 4]).as_bytes().escape_ascii());
            } else {
                text.push(c);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

/// "1 node", "3 nodes".
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Unix microseconds as UTC, to the second.
pub fn timestamp(unix_us: u64) -> String {
    // The formatter fails past the year 9999.
    let time = std::time::UNIX_EPOCH + Duration::from_micros(unix_us.min(1 << 57));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Columns without rules, so that `awk` and `grep` can read them too.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(printable)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_controls_and_stray_bytes_are_escaped() {
        assert_eq!(printable("é \"a\\b\" 鍵"), "é \"a\\b\" 鍵");
        assert_eq!(printable(b"a\n\x1b[2J\xff\xc2\x9b"), r"a\n\x1b[2J\xff\xc2\x9b");
        assert_eq!(printable_lines(b"a\n\tb\r"), "a\n\tb\\r");
    }
}
