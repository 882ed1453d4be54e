//! Redis's patterns: `*`, `?`, `[a-c]`, `[^a]` and `\`. Glob crates are for paths and UTF-8, and
//! differ on malformed patterns, which Redis takes.

use bytes::Bytes;

use crate::call::{Answer, error};

/// A match takes at most this many steps for each byte of the text.
const MAX_PATTERN_BYTES: usize = 1_024;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Glob(pub Bytes);

impl Glob {
    pub fn new(pattern: &[u8]) -> Answer<Self> {
        match pattern.len() <= MAX_PATTERN_BYTES {
            true => Ok(Self(Bytes::copy_from_slice(pattern))),
            false => Err(error("the pattern is past the limit of 1,024 bytes")),
        }
    }

    /// What every match starts with.
    pub fn prefix(&self) -> Bytes {
        let (mut rest, mut prefix) = (&self.0[..], Vec::new());
        loop {
            match rest {
                [] | [b'*' | b'?' | b'[', ..] => return prefix.into(),
                [b'\\', byte, after @ ..] | [byte, after @ ..] => {
                    prefix.push(*byte);
                    rest = after;
                }
            }
        }
    }

    pub fn matches(&self, mut text: &[u8]) -> bool {
        // Only the latest star ever needs to take more.
        let (mut pattern, mut star) = (&self.0[..], None);
        while let Some((&byte, later)) = text.split_first() {
            if let [b'*', after @ ..] = pattern {
                (pattern, star) = (after, Some((after, text)));
            } else if let Some(after) = step(pattern, byte) {
                (pattern, text) = (after, later);
            } else if let Some((after, [_, taken @ ..])) = star {
                (pattern, text, star) = (after, taken, Some((after, taken)));
            } else {
                return false;
            }
        }
        pattern.iter().all(|&byte| byte == b'*')
    }
}

/// The pattern after its first item, if that matches `byte`.
fn step(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (mut set, is_negated) = match pattern {
        [] => return None,
        [b'?', after @ ..] => return Some(after),
        [b'[', b'^', set @ ..] => (set, true),
        [b'[', set @ ..] => (set, false),
        [b'\\', own, after @ ..] | [own, after @ ..] => return (*own == byte).then_some(after),
    };
    let mut is_in = false;
    loop {
        let (a, b, after) = match set {
            [b'\\', own, after @ ..] => (own, own, after),
            [] | [b']', ..] => {
                return (is_in != is_negated).then(|| set.get(1..).unwrap_or_default());
            }
            [from, b'-', to, after @ ..] => (from, to, after),
            [own, after @ ..] => (own, own, after),
        };
        (is_in, set) = (is_in || (a.min(b)..=a.max(b)).contains(&&byte), after);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_redis() {
        for (pattern, yes, no) in [
            ("h?llo*", "hello!", "hllo"),
            ("*a*b", "xaxab", "xaxba"),
            ("[c-a][^x]", "by", "bx"),
            ("a\\*", "a*", "ab"),
            ("[ab", "a", "c"),
            ("a\\", "a\\", "a"),
        ] {
            let glob = Glob::new(pattern.as_bytes()).unwrap();
            assert!(glob.matches(yes.as_bytes()) && !glob.matches(no.as_bytes()), "{pattern}");
        }
        assert!(!Glob::new(&b"a*".repeat(500)).unwrap().matches(&[b'a'; 499]));
    }

    #[test]
    fn fuzzed_matches_start_with_the_prefix() {
        let mut matches = 0;
        for seed in crate::seeds(50_000) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut draw = || {
                (0..rng.usize(..5))
                    .map(|_| *rng.choice(b"aa**?[]^-\\").unwrap())
                    .collect::<Vec<_>>()
            };
            let (glob, text) = (Glob::new(&draw()).unwrap(), draw());
            matches += usize::from(glob.matches(&text));
            assert!(!glob.matches(&text) || text.starts_with(&glob.prefix()));
        }
        assert!(matches > 1_000);
    }
}
