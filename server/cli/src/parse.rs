//! Turns the text of a flag, a variable or a file's setting into a checked value.
//!
//! An error gives the remedy. The caller says which text it was, and where it came from.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::*;
use bytes::Bytes;
use bytesize::ByteSize;
use ringkeep_node::{EngineKind, MIN_MEMORY_BYTES};
use ringkeep_proto::limits::{
    MAX_BUDGET_BYTES, MAX_LEASE_TTL_MS, MAX_SHARDS, MAX_TTL_MS, MAX_VALUE_BYTES, MAX_WEIGHT,
    MIN_LEASE_TTL_MS,
};
use ringkeep_proto::v1::{GetRequest, Level, Operation, Right};
use tracing::level_filters::LevelFilter;

pub type Parsed<T> = Result<T, String>;

const MAX_MEMORY_BYTES: u64 = 64 << 40;

/// One or more addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoints(pub Vec<String>);

pub fn endpoints(text: &str) -> Parsed<Endpoints> {
    let parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
    let addresses: Vec<_> = parts.map(address).collect::<Parsed<_>>()?;
    if addresses.is_empty() {
        return Err("give at least one HOST:PORT".into());
    }
    Ok(Endpoints(addresses))
}

pub fn address(text: &str) -> Parsed<String> {
    let address = text.strip_prefix("http://").map_or(text, |rest| rest.trim_end_matches('/'));
    ringkeep_cluster::validate_address(address).map_err(|error| error.to_string())?;
    Ok(address.into())
}

/// An address, whose port may be 0 for any free one.
pub fn listen(text: &str) -> Parsed<String> {
    match text.strip_suffix(":0") {
        Some(host) if ringkeep_cluster::validate_address(&format!("{host}:1")).is_ok() => {
            Ok(text.into())
        }
        _ => address(text),
    }
}

/// A member's address or id.
pub fn node(text: &str) -> Parsed<String> {
    cluster_id(text).map(|_| text.to_ascii_lowercase()).or_else(|_| address(text))
}

pub fn node_weight(text: &str) -> Parsed<(String, u32)> {
    let (name, number) =
        text.rsplit_once('=').ok_or("give ADDR=WEIGHT, such as 10.0.0.1:7400=2")?;
    Ok((node(name)?, weight(number)?))
}

/// A DNS name or an IP address.
pub fn host(text: &str) -> Parsed<String> {
    let is_name =
        !text.starts_with('[') && ringkeep_cluster::validate_address(&format!("{text}:1")).is_ok();
    match is_name || text.parse::<std::net::IpAddr>().is_ok() {
        true => Ok(text.into()),
        false => Err("give a name or an IP address, without a port".into()),
    }
}

pub fn right(text: &str) -> Parsed<Right> {
    let levels = [Level::None, Level::Read, Level::Write, Level::Admin];
    let parts = text.split_once(':').and_then(|(word, namespaces)| {
        Some((levels.into_iter().find(|level| level.word() == word)?, namespaces))
    });
    let (level, namespaces) =
        parts.ok_or("give read, write, admin or none, and the namespaces, as in write:shop")?;
    let right = Right { namespaces: namespaces.into(), level: level.into() };
    right.validate().map(|()| right).map_err(|error| error.message)
}

/// It never fails, so a secret is never quoted in an error.
pub fn text(text: &str) -> Parsed<String> {
    Ok(text.into())
}

/// Zero for never.
pub fn rebuild_after(text: &str) -> Parsed<Duration> {
    match text {
        "never" => Ok(Duration::ZERO),
        _ => duration(text).map_err(|remedy| format!("{remedy}; or never")),
    }
}

pub fn move_rate(text: &str) -> Parsed<u64> {
    let rate = size(text).ok().filter(|&bytes| bytes >= 1 << 20);
    rate.ok_or_else(|| "give 1MiB or more, with the unit".into())
}

pub fn port(text: &str) -> Parsed<u16> {
    count(text, u16::MAX.into()).map(|port| port as u16)
}

pub fn connections(text: &str) -> Parsed<u32> {
    count(text, 1 << 20)
}

pub fn cores(text: &str) -> Parsed<u32> {
    count(text, 1_024)
}

pub fn backup_keep(text: &str) -> Parsed<u32> {
    count(text, 100_000)
}

/// Backups are named by the second.
pub fn backup_every(text: &str) -> Parsed<Duration> {
    let every = duration(text)?;
    (every >= Duration::from_secs(1)).then_some(every).ok_or_else(|| "give at least 1s".into())
}

#[derive(Clone, Copy, PartialEq)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn log_format(text: &str) -> Parsed<LogFormat> {
    match text {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err("give text or json".into()),
    }
}

pub fn namespace(text: &str) -> Parsed<String> {
    let get = Operation::from(GetRequest { namespace: text.into(), ..Default::default() });
    get.validate().map_err(|error| error.message)?;
    // An unset shell variable must not stand for the default namespace.
    if text.is_empty() {
        return Err("give a name; the default namespace is \"default\"".into());
    }
    Ok(text.into())
}

pub fn path(text: &str) -> Parsed<PathBuf> {
    if text.is_empty() { Err("give a path".into()) } else { crate::paths::check(text.into()) }
}

/// From 1 ms to the longest TTL, so that adding it to a time cannot overflow.
pub fn duration(text: &str) -> Parsed<Duration> {
    // A term at a time, because humantime 2 panics when its own sum overflows by a carry.
    let terms =
        text.trim().as_bytes().chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
    let mut total = Duration::ZERO;
    for term in terms {
        total = match humantime::parse_duration(&String::from_utf8_lossy(term)) {
            Ok(time) => total.saturating_add(time),
            Err(humantime::DurationError::NumberOverflow) => Duration::MAX,
            Err(_) => {
                return Err(
                    "give a positive number and a unit, such as 500ms, 30s, 10m, 2h or 7d".into()
                );
            }
        };
    }
    if total < Duration::from_millis(1) {
        Err("give at least 1ms".into())
    } else if total > Duration::from_millis(MAX_TTL_MS) {
        Err("that is past the limit of 100 years; give a shorter time".into())
    } else {
        Ok(total)
    }
}

/// A duration, or 0.
pub fn wait(text: &str) -> Parsed<Duration> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let is_zero = number == "0" && humantime::parse_duration(text).is_ok();
    if is_zero { Ok(Duration::ZERO) } else { duration(text) }
}

pub fn lease_ttl(text: &str) -> Parsed<Duration> {
    let bounds = Duration::from_millis(MIN_LEASE_TTL_MS)..=Duration::from_millis(MAX_LEASE_TTL_MS);
    let ttl = duration(text).ok().filter(|ttl| bounds.contains(ttl));
    ttl.ok_or_else(|| "give from 100ms to 24h, with the unit".into())
}

pub fn lock_name(text: OsString) -> Parsed<Bytes> {
    // An unset shell variable must not make unrelated jobs share a lock.
    if text.is_empty() { Err("give the lock's name".into()) } else { Ok(text.into_vec().into()) }
}

pub fn token(text: &str) -> Parsed<u64> {
    let token = text.parse().ok().filter(|&token| token != 0);
    token.ok_or_else(|| "give a token from RINGKEEP_FENCING_TOKEN or `ringkeep locks`".into())
}

/// `NAME=TOKEN`, where the name may have an `=` of its own.
pub fn fence(text: OsString) -> Parsed<(Bytes, u64)> {
    let text = Bytes::from(text.into_vec());
    let at = text.iter().rposition(|&byte| byte == b'=').filter(|&at| at > 0);
    let at = at.ok_or("give NAME=TOKEN, such as \"job=$RINGKEEP_FENCING_TOKEN\"")?;
    Ok((text.slice(..at), token(&String::from_utf8_lossy(&text[at + 1..]))?))
}

pub fn cursor(text: &str) -> Parsed<Bytes> {
    let cursor = BASE64_STANDARD.decode(text).ok().filter(|cursor| !cursor.is_empty());
    cursor.map(Bytes::from).ok_or_else(|| "give a cursor that `watch --json` printed".into())
}

fn size(text: &str) -> Parsed<u64> {
    let size = text.parse::<ByteSize>().map(|size| size.as_u64());
    size.map_err(|_| "give a size with a unit such as KiB, MiB or GiB".into())
}

pub fn memory(text: &str) -> Parsed<u64> {
    let bytes = size(text)?;
    if !(MIN_MEMORY_BYTES..=MAX_MEMORY_BYTES).contains(&bytes) {
        return Err(format!("give from {}MiB to 64TiB, with the unit", MIN_MEMORY_BYTES >> 20));
    }
    Ok(bytes)
}

/// `None` for no budget.
#[derive(Clone, Copy)]
pub struct Budget(pub Option<u64>);

pub fn budget(text: &str) -> Parsed<Budget> {
    match text {
        "none" => Ok(Budget(None)),
        _ => size(text)
            .ok()
            .filter(|bytes| (1..=MAX_BUDGET_BYTES).contains(bytes))
            .map(|bytes| Budget(Some(bytes)))
            .ok_or_else(|| "give a size from 1B to 1PiB, such as 64MiB, or none".into()),
    }
}

pub fn value_size(text: &str) -> Parsed<usize> {
    let bytes = usize::try_from(size(text)?).ok().filter(|&bytes| bytes <= MAX_VALUE_BYTES);
    bytes.ok_or_else(|| "the limit for a value is 8MiB".into())
}

fn count(text: &str, most: u32) -> Parsed<u32> {
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("give a whole number from 1 to {most}"))
}

pub fn shards(text: &str) -> Parsed<u32> {
    count(text, MAX_SHARDS)
}

pub fn permits(text: &str) -> Parsed<u32> {
    count(text, u32::MAX)
}

pub fn weight(text: &str) -> Parsed<u32> {
    count(text, MAX_WEIGHT)
}

pub fn feature_level(text: &str) -> Parsed<u32> {
    count(text, ringkeep_proto::FEATURE_LEVEL)
}

pub fn replicas(text: &str) -> Parsed<u32> {
    let count = text.parse().ok().filter(|count| matches!(count, 1 | 3 | 5));
    count.ok_or_else(|| "give 1, 3 or 5".into())
}

pub fn delta(text: &str) -> Parsed<i64> {
    text.parse().map_err(|_| format!("give a whole number from {} to {}", i64::MIN, i64::MAX))
}

pub fn zone(text: &str) -> Parsed<String> {
    ringkeep_cluster::validate_zone(text).map_err(|error| error.to_string())?;
    Ok(text.into())
}

pub fn cluster_id(text: &str) -> Parsed<u64> {
    let id = u64::from_str_radix(text, 16).ok().filter(|&id| id != 0 && text.len() == 16);
    id.ok_or_else(|| "give the 16 hexadecimal digits that `ringkeep cluster status` shows".into())
}

pub fn engine(text: &str) -> Parsed<EngineKind> {
    text.parse().map_err(|_| "give fjall or sled".into())
}

pub fn boolean(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err("give true or false".into()),
    }
}

pub fn log_level(text: &str) -> Parsed<LevelFilter> {
    let level = text.parse().ok().filter(|_| text.starts_with(char::is_alphabetic));
    level.ok_or_else(|| "give off, error, warn, info, debug or trace".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_has_a_unit_and_bounds() {
        assert_eq!(duration("1h 30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(duration("1m1.5s"), Ok(Duration::from_millis(61_500)));
        assert_eq!(duration("100years"), Ok(Duration::from_millis(MAX_TTL_MS)));
        for long in ["101years", "99999999999999999999s", "18446744073709551615s 1000ms"] {
            assert!(duration(long).unwrap_err().contains("100 years"), "{long}");
        }
        for bad in ["30", "", "-1s", "soon", "0", "0s", "10us"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_wait_may_be_zero() {
        for zero in ["0", "0s", "0ms"] {
            assert_eq!(wait(zero), Ok(Duration::ZERO), "{zero}");
        }
        assert_eq!(wait("0.5s"), Ok(Duration::from_millis(500)));
        for bad in ["", "5", "0soon", "10us"] {
            assert!(wait(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_fence_ends_with_its_token() {
        assert_eq!(fence("a=b=7".into()), Ok(("a=b".into(), 7)));
        for bad in ["a", "a=", "=7", "a=0", "a=-1", "a=7x"] {
            assert!(fence(bad.into()).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_have_bounds() {
        assert_eq!(memory("1 GiB"), Ok(1 << 30));
        assert_eq!(value_size("8MiB"), Ok(8 << 20));
        assert!(value_size("9MiB").is_err());
        for bad in ["256", "lots", "-1GiB", "99999999999EiB"] {
            assert!(memory(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn addresses_are_checked() {
        let both = Endpoints(vec!["a:1".into(), "[::1]:2".into()]);
        assert_eq!(endpoints("http://a:1/, [::1]:2,"), Ok(both));
        assert_eq!(listen("127.0.0.1:0"), Ok("127.0.0.1:0".into()));
        assert!(listen(":0").is_err());
        for bad in ["", ",", "a", "a:0", "a:1 b:2", "https://a:1"] {
            assert!(endpoints(bad).is_err(), "{bad}");
        }
    }
}
