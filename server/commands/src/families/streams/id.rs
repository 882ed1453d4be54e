//! The ids of a stream's entries.

use std::fmt;

use crate::call::{Answer, error};
use crate::reply::Reply;

/// Milliseconds in the high half, and a sequence in the low.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub u128);

pub fn invalid() -> crate::call::Stop {
    error("Invalid stream ID specified as stream command argument")
}

impl Id {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(u128::MAX);

    pub fn new(ms: u64, sequence: u64) -> Self {
        Self(u128::from(ms) << 64 | u128::from(sequence))
    }

    pub fn ms(self) -> u64 {
        (self.0 >> 64) as u64
    }

    pub fn next(self) -> Option<Self> {
        self.0.checked_add(1).map(Self)
    }

    pub fn to_bytes(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }

    /// The one at the end of these bytes.
    pub fn ending(bytes: &[u8]) -> Self {
        Self(bytes.last_chunk().copied().map_or(0, u128::from_be_bytes))
    }

    fn parse_or(text: &[u8], sequence: u64) -> Answer<Self> {
        let text = str::from_utf8(text).map_err(|_| invalid())?;
        let number = |text: &str| text.parse::<u64>().map_err(|_| invalid());
        match text.split_once('-') {
            Some((ms, sequence)) => Ok(Self::new(number(ms)?, number(sequence)?)),
            None => Ok(Self::new(number(text)?, sequence)),
        }
    }

    pub fn parse(text: &[u8]) -> Answer<Self> {
        Self::parse_or(text, 0)
    }

    /// It also takes `-` and `+`.
    pub fn parse_bound(text: &[u8], sequence: u64) -> Answer<Self> {
        match text {
            b"-" => Ok(Self::MIN),
            b"+" => Ok(Self::MAX),
            _ => Self::parse_or(text, sequence),
        }
    }

    /// The first id of a range. `(` leaves the given one out.
    pub fn parse_start(text: &[u8]) -> Answer<Self> {
        let Some(after) = text.strip_prefix(b"(") else { return Self::parse_bound(text, 0) };
        Self::parse(after)?.next().ok_or_else(|| error("invalid start ID for the interval"))
    }

    /// And its last.
    pub fn parse_end(text: &[u8]) -> Answer<Self> {
        let Some(before) = text.strip_prefix(b"(") else {
            return Self::parse_bound(text, u64::MAX);
        };
        let last = Self::parse_or(before, u64::MAX)?.0.checked_sub(1);
        last.map(Self).ok_or_else(|| error("invalid end ID for the interval"))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.ms(), self.0 as u64)
    }
}

impl From<Id> for Reply {
    fn from(id: Id) -> Self {
        id.to_string().into()
    }
}
