//! Reads an import's lines in bounded memory, and numbers them as an editor does.

use std::io::{self, BufRead, Read};

use ringkeep_proto::limits::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

use super::entry::Entry;
use super::line::Open;
use crate::parse::Parsed;

/// The largest record with every byte written as `\u0000`, and room for the rest.
const MAX_LINE_BYTES: usize = 6 * (MAX_KEY_BYTES + MAX_VALUE_BYTES) + 4096;

pub struct Reader<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
    ended: bool,
    open: Option<Open>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0, ended: false, open: None }
    }

    /// The next record or bad line. Blank lines are skipped, and a line that is too long is the
    /// last: it may have no end.
    pub fn next(&mut self) -> io::Result<Option<Parsed<Entry>>> {
        while !self.ended {
            self.line.clear();
            let mut bounded = self.input.by_ref().take(MAX_LINE_BYTES as u64 + 1);
            if bounded.read_until(b'\n', &mut self.line)? == 0 {
                break;
            }
            self.number += 1;
            self.ended = self.line.len() > MAX_LINE_BYTES;
            // Files that were joined with `cat` have a byte-order mark on later lines too.
            let text = str::from_utf8(&self.line).map(|text| text.trim_start_matches('\u{feff}'));
            let entry = match text.map(str::trim_end) {
                _ if self.ended => {
                    Err("it is longer than any record can be; keep a value within 8 MiB, and continue a large collection on more lines".into())
                }
                Ok("") => continue,
                Ok(text) => Entry::parse(text, &mut self.open),
                Err(_) => Err("it is not UTF-8; save the file as UTF-8, and put binary data in \
                               key_base64 or value_base64"
                    .into()),
            };
            return Ok(Some(entry.map_err(|why| self.explain(&why))));
        }
        Ok(None)
    }

    /// Records that end in CR alone are read as one line, which fails for some other reason.
    fn explain(&self, why: &str) -> String {
        let mut after_cr = self.line.split(|&byte| byte == b'\r').skip(1);
        let why = if after_cr.any(|rest| rest.trim_ascii_start().starts_with(b"{")) {
            "its records end in a carriage return (CR) alone; save the file with LF or CRLF line ends"
        } else {
            why
        };
        format!("line {}: {why}", self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::super::entry::Content;
    use super::*;

    fn read(input: impl BufRead) -> Vec<Parsed<Entry>> {
        let mut reader = Reader::new(input);
        std::iter::from_fn(|| reader.next().unwrap()).collect()
    }

    #[test]
    fn marks_line_ends_and_blank_lines_change_nothing() {
        let a = r#"{"key": " a ", "value": "é\r\n", "ttl_ms": 1000.0}"#;
        let b = r#"{"key_base64": "/wA=", "value": "", "ttl_ms": null}"#;
        let expected = [
            Entry {
                key: " a ".into(),
                content: Content::String("é\r\n".into()),
                ttl_ms: Some(1_000),
            },
            Entry { key: vec![255, 0].into(), content: Content::String("".into()), ttl_ms: None },
        ];
        let messy = format!("\u{feff}\r\n {a} \r\n\t\r\n\u{feff}{b}");
        assert_eq!(read(messy.as_bytes()), expected.map(Ok));
        assert_eq!(read(&b""[..]), []);
    }

    #[test]
    fn a_bad_line_is_reported_by_number_and_cause() {
        let long_key = format!(r#"{{"key": "{}", "value": ""}}"#, "k".repeat(MAX_KEY_BYTES + 1));
        for (line, expected) in [
            (&br#"["k", null, "v", null, 1]"#[..], "not a JSON object"),
            (br#"{"key": "k", "value": "v""#, "EOF"),
            (br#"{"key": "k", "value": "v"} {"key": "l", "value": "v"}"#, "trailing"),
            (br#"{"key": "k"}"#, "no value"),
            (br#"{"key": "k", "value": 1}"#, "expected a string"),
            (br#"{"key": "k", "key": "l", "value": ""}"#, "duplicate field"),
            (br#"{"key": "k", "key_base64": "aw==", "value": ""}"#, "keep one"),
            (br#"{"key": "k", "value_base64": "!"}"#, "not base64"),
            (br#"{"key": "k", "value": "", "ttl": 1}"#, "unknown field `ttl`"),
            (br#"{"key": "k", "value": "", "ttl_ms": 0}"#, "at least 1 ms"),
            (br#"{"key": "k", "value": "", "ttl_ms": -1}"#, "positive whole"),
            (br#"{"key": "k", "value": "", "ttl_ms": 1.5}"#, "positive whole"),
            (br#"{"key": "k", "value": "", "ttl_ms": 1e30}"#, "100,000 years"),
            (br#"{"key": "k", "zset": [["a", "high"]]}"#, "not a valid float"),
            (br#"{"key": "k", "zset": [["a", 1]]}"#, "expected a string"),
            (br#"{"key": "k", "zset": []}"#, "empty"),
            (br#"{"key": "k", "zset": [["a", "1"]], "set": ["a"]}"#, "keep one"),
            (br#"{"key": "k", "stream": {"entries": [["1-1", []]]}}"#, "needs a field"),
            (br#"{"key": "k", "stream": {"entries": [["x", ["a", "b"]]]}}"#, "Invalid stream ID"),
            (br#"{"key": "k", "bitmap": {"offset": 9999999999, "bytes": "a"}}"#, "out of range"),
            (b"{\"key\": \"\xe9\", \"value\": \"\"}", "not UTF-8"),
            (br#"{"key": "k", "value": "", "set": ["a"]}"#, "keep one"),
            (br#"{"key": "k", "list": []}"#, "empty"),
            (br#"{"key": "k", "hash_base64": {"!": ""}}"#, "hash_base64 is not base64"),
            (br#"{"key": "k", "list": ["a"], "continued": true}"#, "follow one"),
            (long_key.as_bytes(), "8 KiB"),
            (
                b"{\"key\": \"k\", \"value\": \"\"}\r{\"key\": \"l\", \"value\": \"\"}\r",
                "(CR) alone",
            ),
            (b"{\"key\": \"k\"}\r\n", "no value"),
        ] {
            let error = read(&[b"\n\n", line].concat()[..]).remove(0).unwrap_err();
            assert!(error.starts_with("line 3: ") && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn an_endless_line_ends_the_input() {
        let lines = read(io::BufReader::new(io::repeat(b' ')));
        assert!(matches!(&lines[..], [Err(error)] if error.contains("longer than any record")));
    }
}
