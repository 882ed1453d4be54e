//! What the blocking pops wait for, and the arguments that those of lists and sorted sets share.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::CollectionKind;

use super::list::End;
use crate::call::{Answer, Call, at_least, error, syntax_error, unknown_option, word};
use crate::dispatch::waiters::{Blocking, Line};
use crate::float;

/// Far from where a moment in milliseconds would overflow.
const MAX_TIMEOUT_MS: f64 = 9e18;

/// In seconds. `None` waits for ever.
pub fn timeout(text: &[u8]) -> Answer<Option<Duration>> {
    let seconds =
        float::double(text).ok_or_else(|| error("timeout is not a float or out of range"))?;
    timeout_of_ms((seconds * 1_000.0).ceil())
}

pub fn timeout_of_ms(ms: f64) -> Answer<Option<Duration>> {
    match ms {
        ..0.0 => Err(error("timeout is negative")),
        MAX_TIMEOUT_MS.. => Err(error("timeout is out of range")),
        _ => Ok((ms > 0.0).then(|| Duration::from_millis(ms as u64))),
    }
}

/// For the first `keys` of a command's keys. Its timeout is at this argument, of which 0 is the last.
pub fn on(call: &Call, kind: CollectionKind, keys: usize, at: usize) -> Answer<Option<Blocking>> {
    let timeout = timeout(&call.args[if at == 0 { call.args.len() - 1 } else { at }])?;
    let line =
        |at| Line { key: call.key(at), name: Some(Bytes::from_static(kind.word().as_bytes())) };
    let lines = call.command.keys(&call.args).take(keys).map(line).collect();
    // The error of a move may be its target's, and would then come again and again.
    let awaited_type = (keys > 1).then(|| kind.word());
    Ok(Some(Blocking { timeout, lines, latest_ids: Vec::new(), awaited_type }))
}

/// The keys, the end and the count of an `LMPOP` or the like, whose count of keys is at this argument.
/// Before that may come a timeout.
pub fn parse_many(call: &Call, at: usize, ends: [&[u8]; 2]) -> Answer<(Range<usize>, End, u64)> {
    let keys = at_least(1, &call.args[at], "numkeys should be greater than 0")? as usize;
    let end_at = keys.saturating_add(at + 1);
    let end = End::parse(call.args.get(end_at).ok_or_else(syntax_error)?, ends)?;
    let count = match &call.args[end_at + 1..] {
        [] => 1,
        [name, count, rest @ ..] if word(name) == b"COUNT" => {
            let count = at_least(1, count, "count should be greater than 0")?;
            rest.first().map_or(Ok(count), |other| Err(unknown_option(other)))?
        }
        [other, ..] => return Err(unknown_option(other)),
    };
    call.args[1..at].iter().try_for_each(|text| timeout(text).map(drop))?;
    Ok((at + 1..end_at, end, count))
}
