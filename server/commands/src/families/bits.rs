//! The commands on the bits of a string. Bit 0 is the highest of the first byte.

use std::ops::Range;

use bytes::Bytes;

use super::bitmap::{Bitmap, MAX_BYTES};
use super::strings::span;
use crate::call::{
    Answer, Call, error, every, integer, parse_integer, syntax_error, unknown_option, word,
};
use crate::draft::Draft;
use crate::reply::Reply;

/// An integer at any place in a string.
#[derive(Clone, Copy)]
struct Field {
    offset: u64,
    width: u32,
    is_signed: bool,
}

#[derive(Clone, Copy)]
enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Get,
    Set(i64),
    Add(i64),
}

/// With a width, `#n` is the nth field of that width.
fn parse_offset(text: &[u8], width: Option<u32>) -> Answer<u64> {
    let offset = match text.strip_prefix(b"#").zip(width) {
        Some((index, width)) => integer(index).and_then(|index| index.checked_mul(width.into())),
        None => integer(text),
    };
    let offset = offset.and_then(|offset| u64::try_from(offset).ok());
    offset
        .filter(|offset| offset / 8 < MAX_BYTES)
        .ok_or_else(|| error("bit offset is not an integer or out of range"))
}

impl Field {
    fn bit(text: &[u8]) -> Answer<Self> {
        Ok(Self { offset: parse_offset(text, None)?, width: 1, is_signed: false })
    }

    fn parse(kind: &[u8], offset: &[u8]) -> Answer<Self> {
        let (is_signed, width) = match (kind.first(), kind.get(1..).and_then(integer)) {
            (Some(b'i'), Some(width @ 1..=64)) => (true, width as u32),
            (Some(b'u'), Some(width @ 1..=63)) => (false, width as u32),
            _ => {
                return Err(error(
                    "Invalid bitfield type. Use something like i16 u8. Note that u64 is not supported but i64 is.",
                ));
            }
        };
        Ok(Self { offset: parse_offset(offset, Some(width))?, width, is_signed })
    }

    fn bytes(self) -> Range<u64> {
        self.offset / 8..(self.offset + u64::from(self.width)).div_ceil(8)
    }

    /// The bytes that it is in, as one number, and how many of their bits follow it.
    fn window(self, draft: &mut Draft, bitmap: &Bitmap) -> Answer<(u128, u64)> {
        let window = bitmap
            .read(draft, self.bytes())?
            .iter()
            .fold(0, |all, &byte| all << 8 | u128::from(byte));
        Ok((window, self.bytes().end * 8 - self.offset - u64::from(self.width)))
    }

    /// The number that the lowest bits stand for.
    fn wrap(self, bits: i128) -> i64 {
        let top = bits << (128 - self.width);
        if self.is_signed {
            (top >> (128 - self.width)) as i64
        } else {
            (top as u128 >> (128 - self.width)) as i64
        }
    }

    fn get(self, draft: &mut Draft, bitmap: &Bitmap) -> Answer<i64> {
        self.window(draft, bitmap).map(|(window, after)| self.wrap((window >> after) as i128))
    }

    fn set(self, draft: &mut Draft, bitmap: &mut Bitmap, value: i64) -> Answer<()> {
        let ((window, after), bytes) = (self.window(draft, bitmap)?, self.bytes());
        let mask = ((1 << self.width) - 1) << after;
        let window = window & !mask | (value as u128) << after & mask;
        bitmap.write(
            draft,
            bytes.start,
            &window.to_be_bytes()[16 - (bytes.end - bytes.start) as usize..],
        )
    }

    /// `None` if it does not fit, and must fail.
    fn fit(self, value: i128, overflow: Overflow) -> Option<i64> {
        let end = 1i128 << (self.width - u32::from(self.is_signed));
        let fitted = value.clamp(if self.is_signed { -end } else { 0 }, end - 1);
        match overflow {
            Overflow::Wrap => Some(self.wrap(value)),
            Overflow::Fail if fitted != value => None,
            Overflow::Saturate | Overflow::Fail => Some(fitted as i64),
        }
    }
}

pub fn getbit(draft: &mut Draft, call: &Call) -> Answer {
    let (bit, bitmap) = (Field::bit(&call.args[2])?, Bitmap::load(draft, call.key(1))?);
    bit.get(draft, &bitmap).map(Into::into)
}

pub fn setbit(draft: &mut Draft, call: &Call) -> Answer {
    let bit = Field::bit(&call.args[2])?;
    let new = integer(&call.args[3]).filter(|bit| matches!(bit, 0 | 1));
    let new = new.ok_or_else(|| error("bit is not an integer or out of range"))?;
    let mut bitmap = Bitmap::load(draft, call.key(1))?;
    let old = bit.get(draft, &bitmap)?;
    if old != new || bit.bytes().end > bitmap.len() {
        bit.set(draft, &mut bitmap, new)?;
        bitmap.save(draft)?;
    }
    Ok(old.into())
}

fn parse_fields(mut args: &[Bytes]) -> Answer<Vec<(Field, Action, Overflow)>> {
    let (mut all, mut overflow) = (Vec::new(), Overflow::Wrap);
    while let [name, rest @ ..] = args {
        args = match (&word(name)[..], rest) {
            (b"GET", [kind, offset, rest @ ..]) => {
                all.push((Field::parse(kind, offset)?, Action::Get, overflow));
                rest
            }
            (name @ (b"SET" | b"INCRBY"), [kind, offset, number, rest @ ..]) => {
                let action = if name == b"SET" { Action::Set } else { Action::Add };
                all.push((Field::parse(kind, offset)?, action(parse_integer(number)?), overflow));
                rest
            }
            (b"OVERFLOW", [how, rest @ ..]) => {
                overflow = match &word(how)[..] {
                    b"WRAP" => Overflow::Wrap,
                    b"SAT" => Overflow::Saturate,
                    b"FAIL" => Overflow::Fail,
                    _ => return Err(error("Invalid OVERFLOW type specified")),
                };
                rest
            }
            _ => return Err(unknown_option(name)),
        };
    }
    Ok(all)
}

pub fn bitfield(draft: &mut Draft, call: &Call, may_write: bool) -> Answer {
    let fields = parse_fields(&call.args[2..])?;
    let written = fields.iter().filter(|(_, action, _)| *action != Action::Get);
    let end = written.map(|(field, ..)| field.bytes().end).max();
    if end.is_some() && !may_write {
        return Err(error("BITFIELD_RO only supports the GET subcommand"));
    }
    let mut bitmap = Bitmap::load(draft, call.key(1))?;
    every(fields.iter().map(|(field, ..)| field.get(draft, &bitmap)))?;
    let (old_length, mut is_changed) = (bitmap.len(), false);
    bitmap.grow(end.unwrap_or(0))?;
    let mut replies = Vec::new();
    for (field, action, overflow) in fields {
        let old = field.get(draft, &bitmap)?;
        let new = match action {
            Action::Get => Some(old),
            Action::Set(value) if field.is_signed => field.fit(value.into(), overflow),
            Action::Set(value) => field.fit((value as u64).into(), overflow),
            Action::Add(step) => field.fit(i128::from(old) + i128::from(step), overflow),
        };
        if let Some(new) = new.filter(|&new| new != old) {
            field.set(draft, &mut bitmap, new)?;
            is_changed = true;
        }
        replies.push(new.map(|new| if let Action::Set(_) = action { old } else { new }));
    }
    if is_changed || bitmap.len() > old_length {
        bitmap.save(draft)?;
    }
    Ok(Reply::bulks(replies))
}

/// The first and last place, and how many bits each has.
fn parse_range(args: &[Bytes]) -> Answer<(i64, i64, u64)> {
    let unit = match args.get(2..).unwrap_or_default() {
        [] => 8,
        [unit] if word(unit) == b"BYTE" => 8,
        [unit] if word(unit) == b"BIT" => 1,
        _ => return Err(syntax_error()),
    };
    let place = |at: usize, default| args.get(at).map_or(Ok(default), |text| parse_integer(text));
    Ok((place(0, 0)?, place(1, -1)?, unit))
}

/// The stored bytes that have some of these bits, each with the number of its first bit, and a mask of
/// those bits.
fn bytes_of(
    draft: &mut Draft,
    bitmap: &Bitmap,
    bits: Range<u64>,
) -> Answer<impl Iterator<Item = (u64, u8, u8)> + use<>> {
    let parts = bitmap.parts(draft, bits.start / 8..bits.end.div_ceil(8))?;
    draft.afford_bytes(parts.iter().map(|(_, part)| part.len()).sum())?;
    let bytes = parts.into_iter().flat_map(|(offset, part)| (offset..).zip(part));
    Ok(bytes.map(move |(offset, byte)| {
        let first = offset * 8;
        let mask =
            0xFF >> bits.start.saturating_sub(first) & 0xFF << (first + 8).saturating_sub(bits.end);
        (first, byte, mask)
    }))
}

pub fn bitcount(draft: &mut Draft, call: &Call) -> Answer {
    let ((start, end, unit), bitmap) =
        (parse_range(&call.args[2..])?, Bitmap::load(draft, call.key(1))?);
    let places = span(bitmap.len() * 8 / unit, start, end);
    let bytes = bytes_of(draft, &bitmap, places.start * unit..places.end * unit)?;
    Ok(bytes.map(|(_, byte, mask)| u64::from((byte & mask).count_ones())).sum::<u64>().into())
}

pub fn bitpos(draft: &mut Draft, call: &Call) -> Answer {
    let wants_one = match call.integer(2)? {
        bit @ (0 | 1) => bit == 1,
        _ => return Err(error("The bit argument must be 1 or 0.")),
    };
    let ((start, end, unit), bitmap) =
        (parse_range(&call.args[3..])?, Bitmap::load(draft, call.key(1))?);
    if draft.head(&call.key(1))?.is_none() {
        return Ok((-i64::from(wants_one)).into());
    }
    let length = bitmap.len() * 8 / unit;
    let [start, end] = [start, end].map(|at| if at < 0 { (at + length as i64).max(0) } else { at });
    let places = span(length, start, end);
    // All bits before this are not the one wanted.
    let (bits, mut next) = (places.start * unit..places.end * unit, places.start * unit);
    for (first, byte, mask) in bytes_of(draft, &bitmap, bits.clone())? {
        if !wants_one && first > next {
            break;
        }
        match if wants_one { byte } else { !byte } & mask {
            0 => next = first + 8,
            found => return Ok((first + u64::from(found.leading_zeros())).into()),
        }
    }
    // With no end given, the string goes on in zeros.
    let has_zero = !wants_one && !bits.is_empty() && (next < bits.end || call.args.len() < 5);
    Ok(if has_zero { next as i64 } else { -1 }.into())
}

pub fn bitop(draft: &mut Draft, call: &Call) -> Answer {
    let name = word(&call.args[1]);
    let combine: fn(u8, u8) -> u8 = match &name[..] {
        b"AND" => |a, b| a & b,
        b"OR" => |a, b| a | b,
        b"XOR" | b"NOT" => |a, b| a ^ b,
        _ => return Err(unknown_option(&call.args[1])),
    };
    if name == b"NOT" && call.args.len() != 4 {
        return Err(error("BITOP NOT must be called with a single source key."));
    }
    let sources = every((3..call.args.len()).map(|at| draft.string(&call.key(at))))?;
    let length = sources.iter().flatten().map(Bytes::len).max().unwrap_or(0);
    draft.afford_bytes(length.saturating_mul(sources.len()))?;
    let mut result = vec![if matches!(&name[..], b"AND" | b"NOT") { 0xFF } else { 0 }; length];
    for source in sources.into_iter().map(Option::unwrap_or_default) {
        let (within, after) = result.split_at_mut(source.len());
        within.iter_mut().zip(&source[..]).for_each(|(own, &other)| *own = combine(*own, other));
        after.iter_mut().for_each(|own| *own = combine(*own, 0));
    }
    match length {
        0 => draft.delete(call.key(2)),
        _ => Bitmap::replace(draft, call.key(2), result.into())?,
    }
    Ok(length.into())
}
