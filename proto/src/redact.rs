//! How a key is shown to someone who did not ask for it: as a hot key, in a slow operation or a
//! warning, or as a lock on the dashboard.
//!
//! Session stores put the session's id in its key, and whoever reads an id can act as its user. So a
//! key is cut where an id may begin, and ends in a short hash that keeps different keys apart:
//! `sess:…#3fa91c`. Doing that twice changes nothing, so a node and its reader can both do it.

use std::borrow::Cow;

const MARK: &str = "…#";
const HASH_DIGITS: usize = 6;
/// 128 bits in base64.
const MIN_TOKEN_BYTES: usize = 22;
/// Of a token that may be no secret: enough for a scan to find its key.
const SHOWN_TOKEN_BYTES: usize = 4;
/// A run of letters that is any longer is not taken for a word.
const MAX_WORD_BYTES: usize = 14;

/// The key without any session id, in at most `max_bytes`.
pub fn redact<'a>(namespace: &str, key: &'a [u8], max_bytes: usize) -> Cow<'a, [u8]> {
    let name = without_hash(key);
    let name = &name[..name.len().min(max_bytes)];
    let room = max_bytes.saturating_sub(MARK.len() + HASH_DIGITS);
    let cuts = [
        in_namespace_of_sessions(namespace, name),
        near_session_word(name),
        within_token(name),
        (key.len() > max_bytes).then_some(room),
    ];
    let Some(cut) = cuts.into_iter().flatten().min() else { return key.into() };
    let hash = crc32fast::hash(key) >> (32 - 4 * HASH_DIGITS);
    [&key[..cut.min(room)], format!("{MARK}{hash:0HASH_DIGITS$x}").as_bytes()].concat().into()
}

fn without_hash(key: &[u8]) -> &[u8] {
    let (rest, digits) = key.split_at(key.len().saturating_sub(HASH_DIGITS));
    let name = rest.strip_suffix(MARK.as_bytes());
    name.filter(|_| digits.iter().all(u8::is_ascii_hexdigit)).unwrap_or(key)
}

/// Any key there may hold an id, so only a leading `word:` is shown.
fn in_namespace_of_sessions(namespace: &str, key: &[u8]) -> Option<usize> {
    end_of_session_word(namespace.as_bytes())?;
    let letters = key.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
    let has_label = letters <= MAX_WORD_BYTES && key.get(letters) == Some(&b':');
    Some(if has_label { letters + 1 } else { 0 }).filter(|&cut| cut < key.len())
}

/// As in `sess:ID`, `spring:session:sessions:ID` and `:1:django.contrib.sessions.cacheID`; or `ID:session`.
fn near_session_word(key: &[u8]) -> Option<usize> {
    let end = end_of_session_word(key)?;
    let before = runs(&key[..end], is_of_token)
        .find(|(_, run)| run.len() >= MIN_TOKEN_BYTES && run.iter().any(u8::is_ascii_digit));
    let start = end + usize::from(key.get(end).is_some_and(u8::is_ascii_punctuation));
    let is_word =
        |part: &[u8]| part.len() <= MAX_WORD_BYTES && part.iter().all(u8::is_ascii_lowercase);
    let is_prose = key[start..].split(u8::is_ascii_punctuation).all(is_word);
    before.map(|(at, _)| at).or((!is_prose).then_some(start))
}

/// Finds "session" or "sessions", or else "sess" where it is not inside a word such as "assess".
fn end_of_session_word(text: &[u8]) -> Option<usize> {
    (0..text.len()).find_map(|at| {
        let is_here = |word: &&str| {
            text.get(at..at + word.len())
                .is_some_and(|part| part.eq_ignore_ascii_case(word.as_bytes()))
        };
        let word = ["sessions", "session", "sess"].into_iter().find(is_here)?;
        let is_inside = at > 0 && text[at - 1].is_ascii_lowercase() && text[at] == b's';
        (word != "sess" || !is_inside).then_some(at + word.len())
    })
}

/// An id under a prefix of the application's own, or under none. Ids in base64 or base62 switch
/// between small letters, capitals and digits all the time. Words, hex digests and UUIDs do not.
fn within_token(key: &[u8]) -> Option<usize> {
    let is_random = |run: &[u8]| {
        let count = |test: fn(&u8) -> bool| run.iter().filter(|byte| test(byte)).count();
        let class = |byte: &u8| (byte.is_ascii_lowercase(), byte.is_ascii_uppercase());
        let classes = run.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(class);
        let switches = classes.clone().zip(classes.skip(1)).filter(|(a, b)| a != b).count();
        let capitals = count(u8::is_ascii_uppercase);
        run.len() >= MIN_TOKEN_BYTES
            && capitals.min(count(u8::is_ascii_lowercase)) >= 2
            && 4 * switches >= run.len()
            && (count(u8::is_ascii_digit) > 0 || 4 * capitals >= run.len())
    };
    runs(key, is_of_token).find(|(_, run)| is_random(run)).map(|(at, _)| at + SHOWN_TOKEN_BYTES)
}

fn is_of_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}

/// The stretches of bytes that pass `test`, each with its offset.
fn runs(text: &[u8], test: fn(&u8) -> bool) -> impl Iterator<Item = (usize, &[u8])> {
    text.split(move |byte| !test(byte)).scan(0, |next, run| {
        let at = *next;
        *next += run.len() + 1;
        Some((at, run))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE64: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    const BASE36: &str = "abcdefghijklmnopqrstuvwxyz0123456789";
    const HEX: &str = "0123456789abcdef";

    fn shown(namespace: &str, key: &str) -> String {
        let once = redact(namespace, key.as_bytes(), 256);
        assert_eq!(redact(namespace, &once, 256), once, "{key}");
        String::from_utf8(once.into()).unwrap()
    }

    #[test]
    fn no_stores_session_id_is_shown() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (namespace, spelling, alphabet, length, start) in [
            ("sessions", "session:{ID}", BASE64, 22, "session:…#"),
            ("shop.sessions", "ended:{ID}", BASE64, 22, "ended:…#"),
            ("sessions", "ID", BASE36, 12, "…#"),
            (
                "default",
                ":1:django.contrib.sessions.cacheID",
                BASE36,
                32,
                ":1:django.contrib.sessions.…#",
            ),
            (
                "db1",
                "a:1:django.contrib.sessions.cached_dbID",
                BASE36,
                32,
                "a:1:django.contrib.sessions.…#",
            ),
            ("default", "session:ID", BASE64, 43, "session:…#"),
            ("default", "sess:ID", BASE64, 32, "sess:…#"),
            ("default", "spring:session:sessions:ID", HEX, 32, "spring:session:…#"),
            ("default", "PHPREDIS_SESSION:ID", BASE36, 26, "PHPREDIS_SESSION:…#"),
            ("default", "app:{ID}:session", HEX, 32, "app:{…#"),
            ("default", "myapp:ID", BASE64, 32, "myapp:"),
        ] {
            for _ in 0..500 {
                let draw = |_| char::from(alphabet.as_bytes()[rng.usize(..alphabet.len())]);
                let id: String = (0..length).map(draw).collect();
                let shown = shown(namespace, &spelling.replace("ID", &id));
                assert!(shown.starts_with(start) && !shown.contains(&id[length - 8..]), "{shown}");
            }
        }
    }

    #[test]
    fn other_keys_are_shown_whole() {
        for key in [
            "",
            "product:7",
            "assessment:12",
            "session-cleanup",
            "sessions:count",
            "order:550e8400-e29b-41d4-a716-446655440000",
            "page:9e107d9d372bb6826bd81d3542a419d6",
            "productsByCategoryAndRegion::42",
            "daily-report-2031-01-15T10-00-00Z",
            "鍵\n",
        ] {
            assert_eq!(shown("default", key), key);
        }
    }

    #[test]
    fn keys_that_are_cut_stay_apart() {
        let long = |end| shown("default", &format!("{}{end}", "k/".repeat(200)));
        assert!(long("a") != long("b") && long("a").len() == 256);
        assert_ne!(shown("default", "sess:1"), shown("default", "sess:2"));
    }
}
