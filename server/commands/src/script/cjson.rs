//! `cjson`. Encoding is by hand, since Lua's strings are bytes and pass through as they are.

use std::rc::Rc;

use mlua::{Error, Lua, LuaString, Table, Value};

use super::convert::{Room, number_of};
use super::limits::ScriptLimits;

pub const MAX_DEPTH: usize = 128;

pub fn library(lua: &Lua, limits: Rc<ScriptLimits>) -> mlua::Result<Table> {
    let for_encoding = limits.clone();
    let encode = move |lua: &Lua, value: Value| {
        let limits = &*for_encoding;
        let mut encoder = Encoder { lua, limits, room: limits.room(), out: Vec::new() };
        encoder.value(value, 0)?;
        lua.create_string(encoder.out)
    };
    let decode = move |lua: &Lua, text: LuaString| {
        limits.check()?;
        limits.room().take(text.as_bytes().len())?;
        super::json::decode(lua, &text.as_bytes())
    };
    let functions =
        [("encode", lua.create_function(encode)?), ("decode", lua.create_function(decode)?)];
    let library = lua.create_table_from(functions)?;
    library.raw_set("null", Value::NULL).map(|()| library)
}

struct Encoder<'a> {
    lua: &'a Lua,
    limits: &'a ScriptLimits,
    room: Room,
    out: Vec<u8>,
}

fn cannot(what: &str) -> Error {
    Error::runtime(format!("Cannot serialise {what}"))
}

impl Encoder<'_> {
    fn put(&mut self, bytes: &[u8]) -> mlua::Result<()> {
        self.room.take(bytes.len()).map(|()| self.out.extend(bytes))
    }

    fn value(&mut self, value: Value, depth: usize) -> mlua::Result<()> {
        match value {
            _ if value.is_nil() || value.is_null() => self.put(b"null"),
            Value::Boolean(truth) => self.put(truth.to_string().as_bytes()),
            Value::Number(number) if !number.is_finite() => {
                Err(cannot("number: must not be NaN or Infinity"))
            }
            Value::Number(_) | Value::Integer(_) => self
                .lua
                .coerce_string(value)?
                .iter()
                .try_for_each(|text| self.put(&text.as_bytes())),
            Value::String(text) => self.string(&text.as_bytes()),
            Value::Table(_) if depth >= MAX_DEPTH => Err(cannot("table: excessive nesting")),
            Value::Table(table) => self.limits.check().and_then(|()| self.table(table, depth + 1)),
            other => Err(cannot(&format!("{}: type not supported", other.type_name()))),
        }
    }

    fn string(&mut self, text: &[u8]) -> mlua::Result<()> {
        self.put(b"\"")?;
        for &byte in text {
            match b"\"\\/\x08\x0C\n\r\t".iter().position(|&special| special == byte) {
                Some(at) => self.put(&[b'\\', b"\"\\/bfnrt"[at]])?,
                None if byte.is_ascii_control() => self.put(format!("\\u{byte:04x}").as_bytes())?,
                None => self.put(&[byte])?,
            }
        }
        self.put(b"\"")
    }

    /// One whose keys are all positive integers is an array, and an empty one an object.
    fn table(&mut self, table: Table, depth: usize) -> mlua::Result<()> {
        let (mut count, mut length) = (0.0, Some(0.0_f64));
        table.for_each(|key: Value, _: Value| {
            let index = number_of(&key).filter(|index| *index >= 1.0 && index.fract() == 0.0);
            (count, length) =
                (count + 1.0, length.zip(index).map(|(length, index)| length.max(index)));
            Ok(())
        })?;
        let mut separator = *b"[";
        match length.filter(|&length| length > 0.0) {
            Some(length) if length > 10.0 && length > 2.0 * count => {
                Err(cannot("table: excessively sparse array"))
            }
            Some(length) => {
                for at in 1..=length as usize {
                    self.put(&std::mem::replace(&mut separator, *b","))?;
                    self.value(table.raw_get(at)?, depth)?;
                }
                self.put(b"]")
            }
            None => {
                self.put(b"{")?;
                table.for_each(|key: Value, value: Value| {
                    let name = self
                        .lua
                        .coerce_string(key)?
                        .ok_or_else(|| cannot("table: a key must be a number or string"))?;
                    if std::mem::replace(&mut separator, *b",") == *b"," {
                        self.put(b",")?;
                    }
                    self.string(&name.as_bytes())?;
                    self.put(b":").and_then(|()| self.value(value, depth))
                })?;
                self.put(b"}")
            }
        }
    }
}
