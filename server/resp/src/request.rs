//! Reads requests: arrays of bulk strings, and inline commands as people type them.
//!
//! It goes on where it stopped, never recurses, and allocates nothing for a length that is only
//! announced. So input costs time and memory in proportion to its size, up to the limits.

use bytes::{Buf, Bytes, BytesMut};
use ringkeep_proto::limits::{MAX_REQUEST_BYTES, MAX_UNIT_ITEMS, MAX_VALUE_BYTES};

use crate::call::integer;

const MAX_LINE_BYTES: usize = 64 << 10;
/// Of a line with a length.
const MAX_HEADER_BYTES: usize = 32;
/// Each of a million items may have a value or a score.
const MAX_ARGUMENTS: usize = 2 * MAX_UNIT_ITEMS + 16;
/// Enough for `HELLO` with the longest password.
const BEFORE_LOGIN_ARGUMENTS: usize = 10;
const BEFORE_LOGIN_BULK_BYTES: usize = 2 << 10;

/// Why the connection must end, in words that follow "Protocol error: ".
pub type Malformed = String;

#[derive(Default)]
pub struct Parser {
    arguments: Vec<Bytes>,
    /// Of the request that has begun.
    missing: usize,
    held_bytes: usize,
    /// The length of the bulk string whose header has been read.
    awaited: Option<usize>,
}

pub fn size_of_all(arguments: &[Bytes]) -> usize {
    arguments.iter().map(|argument| size_of::<Bytes>() + argument.len()).sum()
}

impl Parser {
    /// What it holds of an unfinished request.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// The input that it needs before it can go on.
    pub fn awaited_bytes(&self) -> usize {
        self.awaited.map_or(0, |length| length + 2)
    }

    /// Takes the next request, which is never empty, off `input`. Little is taken before a login.
    pub fn next(
        &mut self,
        input: &mut BytesMut,
        needs_login: bool,
    ) -> Result<Option<Vec<Bytes>>, Malformed> {
        while self.missing == 0 {
            match input.first() {
                None => return Ok(None),
                Some(b'*') => {
                    let Some(count) = header(input, "invalid multibulk length")? else {
                        return Ok(None);
                    };
                    self.missing = count.max(0) as usize;
                    if needs_login && self.missing > BEFORE_LOGIN_ARGUMENTS {
                        return Err("unauthenticated multibulk length".into());
                    }
                    if self.missing > MAX_ARGUMENTS {
                        return Err(format!(
                            "invalid multibulk length; the limit is {MAX_ARGUMENTS}"
                        ));
                    }
                    self.arguments.reserve(self.missing.min(16));
                }
                Some(_) => match inline(input)? {
                    Some(words) if words.is_empty() => {}
                    other => return Ok(other),
                },
            }
        }
        while self.missing > 0 {
            if self.awaited.is_none() {
                self.awaited = self.bulk_header(input, needs_login)?;
            }
            let Some(length) = self.awaited.filter(|length| input.len() >= length + 2) else {
                return Ok(None);
            };
            if input[length..length + 2] != *b"\r\n" {
                return Err("invalid CRLF in request".into());
            }
            self.arguments.push(input.split_to(length).freeze());
            input.advance(2);
            self.held_bytes += size_of::<Bytes>() + length;
            (self.awaited, self.missing) = (None, self.missing - 1);
        }
        self.held_bytes = 0;
        Ok(Some(std::mem::take(&mut self.arguments)))
    }

    fn bulk_header(
        &self,
        input: &mut BytesMut,
        needs_login: bool,
    ) -> Result<Option<usize>, Malformed> {
        const INVALID: &str = "invalid bulk length";
        if let Some(other) = input.first().filter(|&&byte| byte != b'$') {
            return Err(format!("expected '$', got '{}'", other.escape_ascii()));
        }
        let Some(length) = header(input, INVALID)? else { return Ok(None) };
        match usize::try_from(length).map_err(|_| INVALID)? {
            length if needs_login && length > BEFORE_LOGIN_BULK_BYTES => {
                Err("unauthenticated bulk length".into())
            }
            length if length > MAX_VALUE_BYTES => {
                Err(format!("{INVALID}; the limit of a value is 8 MiB"))
            }
            length
                if self.held_bytes + length
                    > MAX_REQUEST_BYTES + size_of_val(&self.arguments[..]) =>
            {
                Err(format!("{INVALID}; the limit of a request is 64 MiB"))
            }
            length => Ok(Some(length)),
        }
    }
}

/// Takes a line of one marker byte and a number.
fn header(input: &mut BytesMut, invalid: &str) -> Result<Option<i64>, Malformed> {
    let Some(end) = input.iter().take(MAX_HEADER_BYTES).position(|&byte| byte == b'\n') else {
        return if input.len() < MAX_HEADER_BYTES { Ok(None) } else { Err(invalid.into()) };
    };
    let number = input[1..end].strip_suffix(b"\r").and_then(integer).ok_or(invalid)?;
    input.advance(end + 1);
    Ok(Some(number))
}

fn inline(input: &mut BytesMut) -> Result<Option<Vec<Bytes>>, Malformed> {
    match memchr::memchr(b'\n', &input[..input.len().min(MAX_LINE_BYTES)]) {
        Some(end) => {
            Ok(Some(words(&input.split_to(end + 1)).ok_or("unbalanced quotes in request")?))
        }
        None if input.len() < MAX_LINE_BYTES => Ok(None),
        None => Err("too big inline request".into()),
    }
}

/// Splits at white space, but not within quotes. Double quotes take C's escapes.
fn words(line: &[u8]) -> Option<Vec<Bytes>> {
    let (mut rest, mut words) = (line.trim_ascii_start(), Vec::new());
    while !rest.is_empty() {
        let mut word = Vec::new();
        while let Some(&byte) = rest.split_off_first().filter(|byte| !byte.is_ascii_whitespace()) {
            if byte != b'"' && byte != b'\'' {
                word.push(byte);
                continue;
            }
            quoted(&mut rest, byte, &mut word)?;
            rest.first().is_none_or(u8::is_ascii_whitespace).then_some(())?;
        }
        words.push(word.into());
        rest = rest.trim_ascii_start();
    }
    Some(words)
}

fn quoted(rest: &mut &[u8], quote: u8, word: &mut Vec<u8>) -> Option<()> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    loop {
        let (byte, length) = match (quote, *rest) {
            (_, [first, ..]) if *first == quote => return rest.split_off_first().map(drop),
            (b'"', [b'\\', b'x', high, low, ..])
                if let (Some(high), Some(low)) = (digit(high), digit(low)) =>
            {
                ((high * 16 + low) as u8, 4)
            }
            (b'"', [b'\\', escape, ..]) => {
                let known = b"nrtba".iter().position(|letter| letter == escape);
                (known.map_or(*escape, |at| b"\n\r\t\x08\x07"[at]), 2)
            }
            (b'\'', [b'\\', b'\'', ..]) => (b'\'', 2),
            (_, other) => (*other.first()?, 1),
        };
        word.push(byte);
        *rest = &rest[length..];
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use ringkeep_commands::reply::Reply;

    /// Feeds the input in pieces of up to `most` bytes.
    fn parse(mut bytes: &[u8], most: usize, rng: &mut Rng) -> (Vec<Vec<Bytes>>, Option<Malformed>) {
        let (mut parser, mut input, mut requests) =
            (Parser::default(), BytesMut::new(), Vec::new());
        while !bytes.is_empty() {
            input.extend_from_slice(
                bytes.split_off(..rng.usize(1..=most).min(bytes.len())).unwrap(),
            );
            loop {
                match parser.next(&mut input, false) {
                    Ok(Some(request)) => requests.push(request),
                    Ok(None) => break,
                    Err(error) => return (requests, Some(error)),
                }
            }
        }
        (requests, None)
    }

    fn whole(bytes: &[u8]) -> (Vec<Vec<Bytes>>, Option<Malformed>) {
        parse(bytes, usize::MAX, &mut Rng::with_seed(1))
    }

    #[test]
    fn inline_commands_take_quotes_and_escapes() {
        let (requests, error) =
            whole(b"\r\n  set a\"b c\" \"\\x41\\n\\\"\\xZ\" 'it\\'s \\n' \"\"\r\nping\n");
        assert_eq!(requests, [vec!["set", "ab c", "A\n\"xZ", "it's \\n", ""], vec!["ping"]]);
        assert_eq!(error, None);
    }

    #[test]
    fn malformed_and_oversized_input_is_refused_at_its_header() {
        for (input, cause) in [
            (&b"get \"a\n"[..], "unbalanced"),
            (b"get 'a'b\n", "unbalanced"),
            (b"*x\r\n", "multibulk"),
            (b"*2097169\r\n", "2097168"),
            (b"*1\r\n*1\r\n*1\r\n", "expected '$', got '*'"),
            (b"*1\r\n$-1\r\n", "bulk length"),
            (b"*1\r\n$8388609\r\n", "8 MiB"),
            (b"*1\r\n$1\r\nabc", "CRLF"),
            (&[b'*'; 40], "multibulk"),
            (&[b'a'; MAX_LINE_BYTES], "too big"),
        ] {
            let error = whole(input).1.unwrap_or_default();
            assert!(error.contains(cause), "{}: {error}", input.escape_ascii());
        }
        assert!(Parser::default().next(&mut "*1\r\n$9999\r\n".into(), true).is_err());
    }

    #[test]
    fn fuzzed_input_reads_the_same_however_it_is_cut() {
        const ALPHABET: &[u8] = b"*$\r\n\r\n-019 \"'\\xa";
        for seed in crate::seeds(20_000) {
            let (rng, mut encoded) = (&mut Rng::with_seed(seed), BytesMut::new());
            let noise = |rng: &mut Rng| *rng.choice(ALPHABET).unwrap();
            let argument =
                |rng: &mut Rng| (0..rng.usize(..12)).map(|_| noise(rng)).collect::<Bytes>();
            let requests: Vec<Vec<_>> =
                (0..3).map(|_| (0..rng.usize(1..4)).map(|_| argument(rng)).collect()).collect();
            requests
                .iter()
                .for_each(|request| Reply::bulks(request.clone()).encode(&mut encoded, false));
            assert_eq!(parse(&encoded, 9, rng), (requests, None));

            let mut damaged = encoded.to_vec();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..damaged.len());
                damaged.splice(at..at + rng.usize(..2), rng.bool().then(|| noise(rng)));
            }
            assert_eq!(parse(&damaged, 5, rng), whole(&damaged), "{}", damaged.escape_ascii());
        }
    }
}
