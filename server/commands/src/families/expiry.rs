//! TTLs: the `EXPIRE` and `TTL` families, and the options by which other commands set one.

use ringkeep_proto::limits::{MAX_DEADLINE_MS, MAX_TTL_MS};

use crate::call::{Answer, Call, error, parse_integer, quote, word};
use crate::draft::{Draft, Expiry, Key};

/// How a number stands for a time.
#[derive(Clone, Copy, PartialEq)]
pub struct Form {
    unit_ms: i64,
    is_relative: bool,
}

impl Form {
    pub const EX: Self = Self { unit_ms: 1_000, is_relative: true };
    pub const PX: Self = Self { unit_ms: 1, is_relative: true };
    pub const EXAT: Self = Self { unit_ms: 1_000, is_relative: false };
    pub const PXAT: Self = Self { unit_ms: 1, is_relative: false };

    pub fn of_option(option: &[u8]) -> Option<Self> {
        match option {
            b"EX" => Some(Self::EX),
            b"PX" => Some(Self::PX),
            b"EXAT" => Some(Self::EXAT),
            b"PXAT" => Some(Self::PXAT),
            _ => None,
        }
    }

    /// In Unix milliseconds.
    pub fn moment(self, draft: &Draft, call: &Call, number: i64) -> Answer<i64> {
        let base = if self.is_relative { draft.now_ms() as i64 } else { 0 };
        number
            .checked_mul(self.unit_ms)
            .and_then(|ms| ms.checked_add(base))
            .ok_or_else(|| invalid(call))
    }

    /// `None` if the moment has passed.
    pub fn expiry(self, draft: &Draft, at_ms: i64) -> Answer<Option<Expiry>> {
        match at_ms.saturating_sub(draft.now_ms() as i64) {
            ..=0 => Ok(None),
            left_ms if left_ms as u64 > MAX_DEADLINE_MS => {
                Err(error("the expire time is past the limit of 100,000 years"))
            }
            left_ms => {
                let (deadline_us, left_ms) = (at_ms as u64 * 1_000, left_ms as u64);
                let is_relative = self.is_relative && left_ms <= MAX_TTL_MS;
                Ok(Some(Expiry { deadline_us, left_ms, is_relative }))
            }
        }
    }

    /// As a command of the `TTL` family gives it.
    pub fn show(self, Expiry { deadline_us, left_ms, .. }: Expiry) -> i64 {
        let ms = if self.is_relative { left_ms } else { deadline_us / 1_000 };
        (ms as i64 + self.unit_ms / 2) / self.unit_ms
    }

    /// Reads an option's number, which must be positive. `None` if the moment has passed.
    pub fn parse(self, draft: &Draft, call: &Call, text: &[u8]) -> Answer<Option<Expiry>> {
        let number =
            Some(parse_integer(text)?).filter(|&number| number > 0).ok_or_else(|| invalid(call))?;
        self.expiry(draft, self.moment(draft, call, number)?)
    }
}

pub fn invalid(call: &Call) -> crate::call::Stop {
    error(format_args!("invalid expire time in '{}' command", call.command.name))
}

/// Gives a present key an expiry from [`Form::parse`].
pub fn expire_or_delete(draft: &mut Draft, key: Key, expiry: Option<Expiry>) {
    match expiry {
        Some(_) => draft.expire(&key, expiry),
        None => draft.delete(key),
    }
}

/// The options `NX`, `XX`, `GT` and `LT`.
pub struct Conditions([bool; 4]);

impl Conditions {
    pub fn parse(options: &[bytes::Bytes]) -> Answer<Self> {
        let mut given = [false; 4];
        for option in options {
            let known =
                [b"NX", b"XX", b"GT", b"LT"].iter().position(|known| known[..] == word(option));
            let at =
                known.ok_or_else(|| error(format_args!("Unsupported option {}", quote(option))))?;
            given[at] = true;
        }
        match given {
            [true, xx, gt, lt] if xx || gt || lt => {
                Err(error("NX and XX, GT or LT options at the same time are not compatible"))
            }
            [.., true, true] => Err(error("GT and LT options at the same time are not compatible")),
            _ => Ok(Self(given)),
        }
    }

    pub fn allow(&self, old_deadline_us: Option<u64>, at_ms: i64) -> bool {
        let [nx, xx, gt, lt] = self.0;
        match old_deadline_us.map(|old_us| (old_us / 1_000) as i64) {
            None => !xx && !gt,
            Some(old_ms) => !nx && (!gt || at_ms > old_ms) && (!lt || at_ms < old_ms),
        }
    }
}

pub fn expire(draft: &mut Draft, call: &Call, form: Form) -> Answer {
    let conditions = Conditions::parse(&call.args[3..])?;
    let key = call.key(1);
    let at_ms = form.moment(draft, call, call.integer(2)?)?;
    let expiry = form.expiry(draft, at_ms)?;
    let Some(head) = draft.head(&key)? else {
        // A way to invalidate, so it must void a fill ticket.
        if expiry.is_none() {
            draft.delete(key);
        }
        return Ok(false.into());
    };
    let applies = conditions.allow(head.expiry.map(|old| old.deadline_us), at_ms);
    if applies {
        expire_or_delete(draft, key, expiry);
    }
    Ok(applies.into())
}

pub fn ttl(draft: &mut Draft, call: &Call, form: Form) -> Answer {
    let head = draft.head(&call.key(1))?;
    Ok(head.map_or(-2, |head| head.expiry.map_or(-1, |expiry| form.show(expiry))).into())
}

pub fn persist(draft: &mut Draft, call: &Call) -> Answer {
    remove(draft, &call.key(1)).map(Into::into)
}

/// Returns whether the key had a TTL.
pub fn remove(draft: &mut Draft, key: &Key) -> Answer<bool> {
    let had_ttl = draft.head(key)?.is_some_and(|head| head.expiry.is_some());
    if had_ttl {
        draft.expire(key, None);
    }
    Ok(had_ttl)
}
