//! Reads JSON as `cjson` does. That takes more than the standard allows: any bytes in a string, and any
//! number that C would read. Scripts rely on it to read back what they have encoded.

use mlua::{Error, Lua, Value};

use super::cjson::MAX_DEPTH;

struct Reader<'a> {
    lua: &'a Lua,
    length: usize,
    rest: &'a [u8],
}

pub fn decode(lua: &Lua, text: &[u8]) -> mlua::Result<Value> {
    let mut reader = Reader { lua, length: text.len(), rest: text };
    let value = reader.value(0)?;
    reader.rest = reader.rest.trim_ascii_start();
    if reader.rest.is_empty() { Ok(value) } else { Err(reader.expected("the end")) }
}

impl Reader<'_> {
    fn expected(&self, what: &str) -> Error {
        Error::runtime(format!(
            "Expected {what} at character {}",
            self.length - self.rest.len() + 1
        ))
    }

    /// Takes this mark, if it comes next.
    fn takes(&mut self, mark: u8) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(&[mark]).map(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> mlua::Result<Value> {
        if self.takes(b'"') {
            return self.string();
        }
        let end = match () {
            () if self.takes(b'[') => b']',
            () if self.takes(b'{') => b'}',
            () => return self.word(),
        };
        if depth >= MAX_DEPTH {
            return Err(self.expected("fewer nested data structures"));
        }
        let (table, mut count) = (self.lua.create_table()?, 0);
        while !self.takes(end) {
            if count > 0 && !self.takes(b',') {
                return Err(self.expected("a comma or an end"));
            }
            count += 1;
            let key = match end {
                b']' => Value::Integer(count),
                _ if self.takes(b'"') => self.string()?,
                _ => return Err(self.expected("a key")),
            };
            if end == b'}' && !self.takes(b':') {
                return Err(self.expected("a colon"));
            }
            table.raw_set(key, self.value(depth + 1)?)?;
        }
        Ok(Value::Table(table))
    }

    fn word(&mut self) -> mlua::Result<Value> {
        let is_part = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let (word, rest) = self.rest.split_at(self.rest.iter().take_while(is_part).count());
        let value = match str::from_utf8(word).unwrap_or_default() {
            "null" => Some(Value::NULL),
            "true" | "false" => Some(Value::Boolean(word == b"true")),
            text => match text.strip_prefix("0x") {
                Some(digits) => u64::from_str_radix(digits, 16).ok().map(|number| number as f64),
                None => text.parse().ok().filter(|_| !text.starts_with('.')),
            }
            .map(Value::Number),
        };
        let value = value.ok_or_else(|| self.expected("a value"))?;
        self.rest = rest;
        Ok(value)
    }

    /// Its opening quote has been taken.
    fn string(&mut self) -> mlua::Result<Value> {
        let mut bytes = Vec::new();
        loop {
            let at = memchr::memchr2(b'"', b'\\', self.rest)
                .ok_or_else(|| self.expected("a closing quote"))?;
            let (plain, mark, rest) = (&self.rest[..at], self.rest[at], &self.rest[at + 1..]);
            bytes.extend_from_slice(plain);
            self.rest = rest;
            if mark == b'"' {
                return self.lua.create_string(bytes).map(Value::String);
            }
            let escaped = self.escape().ok_or_else(|| self.expected("a valid escape"))?;
            bytes.extend(escaped.encode_utf8(&mut [0; 4]).bytes());
        }
    }

    /// Its backslash has been taken.
    fn escape(&mut self) -> Option<char> {
        let letter = *self.rest.split_off_first()?;
        if letter != b'u' {
            let at = b"\"\\/bfnrt".iter().position(|&known| known == letter)?;
            return Some(b"\"\\/\x08\x0C\n\r\t"[at].into());
        }
        let mut units = vec![self.code_unit()?];
        if (0xD800..0xDC00).contains(&units[0]) {
            self.rest = self.rest.strip_prefix(b"\\u")?;
            units.push(self.code_unit()?);
        }
        char::decode_utf16(units).next()?.ok()
    }

    fn code_unit(&mut self) -> Option<u16> {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        self.rest
            .split_off(..4)?
            .iter()
            .try_fold(0, |unit, byte| Some(unit << 4 | digit(byte)? as u16))
    }
}

#[test]
fn fuzzed_text_is_read_whenever_it_is_standard_json() {
    let (lua, mut read) = (Lua::new(), 0);
    let parts: Vec<_> = r#"[ ] { } , : " "a" "\u00e9" "\ud83d\ude00" "\ud83d" \ 1 -2.5e3 null true ."#.split(' ').collect();
    for seed in crate::seeds(30_000) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let text: String = (0..rng.usize(..7)).map(|_| *rng.choice(&parts).unwrap()).collect();
        let ours = decode(&lua, text.as_bytes());
        if let Ok(standard) = serde_json::from_str::<serde_json::Value>(&text) {
            let ours = ours.unwrap().as_string().map(|text| text.to_string_lossy());
            assert_eq!(ours.as_deref(), standard.as_str(), "{text}");
            read += 1;
        }
    }
    assert!(read > 1_000);
}
