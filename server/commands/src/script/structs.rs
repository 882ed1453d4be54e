//! `struct`, which packs values into bytes by a format, as Roberto Ierusalimschy's library does.

use std::rc::Rc;

use mlua::{Error, FromLua, Lua, LuaString, MultiValue, Table, Value};

use super::convert::{MAX_RETURNED_VALUES, Room, number_of};
use super::limits::ScriptLimits;

const MAX_INTEGER_BYTES: usize = 32;
const DEFAULT_ALIGNMENT: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Item {
    Integer {
        is_signed: bool,
    },
    Float,
    Padding,
    /// With a size of 0, it is as long as its value or as the number before it says.
    Chars,
    ZeroEnded,
}

struct Format<'a> {
    rest: &'a [u8],
    is_big_endian: bool,
    alignment: usize,
}

fn refusal(message: &str) -> Error {
    Error::runtime(format!("struct: {message}"))
}

impl<'a> Format<'a> {
    fn new(rest: &'a [u8]) -> Self {
        Self { rest, is_big_endian: false, alignment: 1 }
    }

    fn number_or(&mut self, default: usize) -> mlua::Result<usize> {
        let (digits, rest) =
            self.rest.split_at(self.rest.iter().take_while(|b| b.is_ascii_digit()).count());
        self.rest = rest;
        let number = str::from_utf8(digits).ok().and_then(|text| text.parse::<i32>().ok());
        number
            .map(|n| n as usize)
            .or(digits.is_empty().then_some(default))
            .ok_or_else(|| refusal("a size is too large"))
    }

    /// The next item, its size, and how many bytes align it at this offset.
    fn next(&mut self, offset: usize) -> mlua::Result<Option<(Item, usize, usize)>> {
        while let Some(&letter) = self.rest.split_off_first() {
            let integer = Item::Integer { is_signed: letter.is_ascii_lowercase() };
            let (item, size) = match letter {
                b'b' | b'B' => (integer, 1),
                b'h' | b'H' => (integer, 2),
                b'l' | b'L' | b'T' => (integer, 8),
                b'i' | b'I' => match self.number_or(4)? {
                    size @ 1..=MAX_INTEGER_BYTES => (integer, size),
                    _ => return Err(refusal("an integer has 1 to 32 bytes")),
                },
                b'f' => (Item::Float, 4),
                b'd' => (Item::Float, 8),
                b'x' => (Item::Padding, 1),
                b'c' => (Item::Chars, self.number_or(1)?),
                b's' => (Item::ZeroEnded, 0),
                b' ' => continue,
                b'<' | b'>' => {
                    self.is_big_endian = letter == b'>';
                    continue;
                }
                b'!' => {
                    let alignment =
                        Some(self.number_or(DEFAULT_ALIGNMENT)?).filter(|n| n.is_power_of_two());
                    self.alignment =
                        alignment.ok_or_else(|| refusal("the alignment is not a power of 2"))?;
                    continue;
                }
                _ => return Err(refusal("invalid format option")),
            };
            let mask =
                if item == Item::Chars { 0 } else { size.min(self.alignment).saturating_sub(1) };
            return Ok(Some((item, size, offset.wrapping_neg() & mask)));
        }
        Ok(None)
    }

    /// Turns the little-endian order into the format's, and back.
    fn ordered(&self, bytes: &[u8]) -> Vec<u8> {
        if self.is_big_endian { bytes.iter().rev().copied().collect() } else { bytes.into() }
    }
}

fn pack(
    lua: &Lua,
    format: &[u8],
    mut values: MultiValue,
    mut room: Room,
) -> mlua::Result<LuaString> {
    let (mut format, mut out) = (Format::new(format), Vec::new());
    while let Some((item, size, padding)) = format.next(out.len())? {
        let mut value = || values.pop_front().unwrap_or(Value::Nil);
        let bytes = match item {
            Item::Padding => vec![0],
            Item::Integer { .. } => {
                let number = f64::from_lua(value(), lua)?;
                let mut bytes = if number < 0.0 { number as i64 as u64 } else { number as u64 }
                    .to_le_bytes()
                    .to_vec();
                bytes.resize(size, 0);
                format.ordered(&bytes)
            }
            Item::Float if size == 4 => {
                format.ordered(&(f64::from_lua(value(), lua)? as f32).to_le_bytes())
            }
            Item::Float => format.ordered(&f64::from_lua(value(), lua)?.to_le_bytes()),
            Item::ZeroEnded => LuaString::from_lua(value(), lua)?.as_bytes_with_nul().to_vec(),
            Item::Chars => {
                let text = LuaString::from_lua(value(), lua)?.as_bytes();
                let size = if size == 0 { text.len() } else { size };
                text.get(..size).ok_or_else(|| refusal("string too short"))?.into()
            }
        };
        room.take(padding + bytes.len())?;
        out.resize(out.len() + padding, 0);
        out.extend(bytes);
    }
    lua.create_string(out)
}

fn unpack(lua: &Lua, format: &[u8], data: &[u8], start: Option<f64>) -> mlua::Result<MultiValue> {
    let (mut format, mut values) = (Format::new(format), MultiValue::new());
    let mut at = (start.unwrap_or(1.0) as usize)
        .checked_sub(1)
        .ok_or_else(|| refusal("offset must be 1 or greater"))?;
    let short = || refusal("data string too short");
    while let Some((item, mut size, padding)) = format.next(at)? {
        at = at.saturating_add(padding);
        let rest = data.get(at..).ok_or_else(short)?;
        if item == Item::ZeroEnded {
            size = memchr::memchr(0, rest).ok_or_else(|| refusal("unfinished string in data"))? + 1;
        } else if size == 0 {
            let before = values.pop_back().as_ref().and_then(number_of);
            size = before.ok_or_else(|| refusal("format 'c0' needs a previous size"))? as usize;
        }
        let bytes =
            rest.get(..size).filter(|_| values.len() < MAX_RETURNED_VALUES).ok_or_else(short)?;
        at += size;
        let word = || {
            format
                .ordered(bytes)
                .iter()
                .take(8)
                .rev()
                .fold(0, |word, &byte| word << 8 | u64::from(byte))
        };
        let unused_bits = 64 - 8 * size.clamp(1, 8);
        values.push_back(match item {
            Item::Padding => continue,
            Item::Integer { is_signed: true } => {
                Value::Number(((word() << unused_bits) as i64 >> unused_bits) as f64)
            }
            Item::Integer { is_signed: false } => Value::Number(word() as f64),
            Item::Float if size == 4 => Value::Number(f32::from_bits(word() as u32).into()),
            Item::Float => Value::Number(f64::from_bits(word())),
            Item::Chars => Value::String(lua.create_string(bytes)?),
            Item::ZeroEnded => Value::String(lua.create_string(&bytes[..size - 1])?),
        });
    }
    values.push_back(Value::Number(at as f64 + 1.0));
    Ok(values)
}

fn size(format: &[u8]) -> mlua::Result<usize> {
    let (mut format, mut total) = (Format::new(format), 0);
    while let Some((_, size, padding)) = format.next(total)? {
        total += padding
            + Some(size)
                .filter(|&size| size > 0)
                .ok_or_else(|| refusal("an option has no fixed size"))?;
    }
    Ok(total)
}

pub fn library(lua: &Lua, limits: Rc<ScriptLimits>) -> mlua::Result<Table> {
    let [a, b, c] = [(); 3].map(|()| limits.clone());
    let packing = move |lua: &Lua, (format, values): (LuaString, _)| {
        a.check().and_then(|()| pack(lua, &format.as_bytes(), values, a.room()))
    };
    let unpacking = move |lua: &Lua, (format, data, start): (LuaString, LuaString, _)| {
        b.check().and_then(|()| unpack(lua, &format.as_bytes(), &data.as_bytes(), start))
    };
    let sizing =
        move |_: &Lua, format: LuaString| c.check().and_then(|()| size(&format.as_bytes()));
    lua.create_table_from([
        ("pack", lua.create_function(packing)?),
        ("unpack", lua.create_function(unpacking)?),
        ("size", lua.create_function(sizing)?),
    ])
}

#[test]
fn fuzzed_formats_never_panic_and_what_is_packed_unpacks_whole() {
    let lua = Lua::new();
    let mut unpacked = 0;
    for seed in crate::seeds(5_000) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let format: Vec<u8> =
            (0..rng.usize(..8)).map(|_| *rng.choice(b"bBhHlTiIfdxcs<>!1239 ").unwrap()).collect();
        let values = MultiValue::from_iter((0..8).map(|_| Value::Number(rng.i32(..).into())));
        let _ = unpack(&lua, &format, &rng.u128(..).to_le_bytes(), Some(rng.f64() * 20.0));
        if let Ok(packed) = pack(&lua, &format, values, Room(1 << 20)) {
            let end = unpack(&lua, &format, &packed.as_bytes(), None).unwrap().pop_back().unwrap();
            assert_eq!(number_of(&end), Some(packed.as_bytes().len() as f64 + 1.0), "seed {seed}");
            unpacked += 1;
        }
    }
    assert!(unpacked > 500, "only {unpacked} formats were valid");
}
