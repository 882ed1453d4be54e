//! Libraries of functions. One is Lua that registers functions, after a line that names it.

use std::time::Duration;

use bytes::Bytes;

use super::MAX_SCRIPT_BYTES;
use super::sandbox::{Entry, Sandbox};
use crate::call::{Answer, Stop, error};
use crate::draft::Pace;
use crate::reply::Reply;

pub struct Library {
    pub name: Bytes,
    pub code: Bytes,
    /// By name.
    pub functions: Vec<Function>,
}

pub struct Function {
    pub name: Bytes,
    pub description: Option<Bytes>,
    pub flags: Vec<Bytes>,
}

/// Its name, and its Lua.
pub(super) fn parse(code: &[u8]) -> Answer<(&[u8], &[u8])> {
    if code.len() > MAX_SCRIPT_BYTES {
        return Err(error("the library is past the limit of 1 MiB"));
    }
    let (line, lua) = code.split_at(memchr::memchr(b'\n', code).unwrap_or(0));
    let words: Vec<_> =
        line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
    let is_name = |name: &&[u8]| {
        !name.is_empty() && name.iter().all(|&b| b.is_ascii_alphanumeric() || b == b'_')
    };
    let name = match words[..] {
        [engine, name] if engine.eq_ignore_ascii_case(b"#!lua") => {
            name.strip_prefix(b"name=").filter(is_name)
        }
        _ => None,
    };
    let missing = "Missing library metadata; begin with the line #!lua name=NAME, of letters, digits and underscores";
    Ok((name.ok_or_else(|| error(missing))?, lua))
}

fn bytes_of(reply: Reply) -> Option<Bytes> {
    if let Reply::Bulk(bytes) = reply { Some(bytes) } else { None }
}

impl Library {
    /// Runs the code to learn its functions. That can take long.
    pub fn load(code: Bytes) -> Answer<Self> {
        let (name, lua) = parse(&code)?;
        let listing = Sandbox::with(Pace::Long, |sandbox| {
            let chunk = sandbox.compile(lua)?;
            sandbox.run((chunk, Entry::Listing), &[], &[], |_| (Ok(Reply::Nil), Duration::ZERO))
        })?;
        let function = |listed| {
            let Reply::Array(parts) = listed else { return None };
            let [name, description, Reply::Array(flags)] = <[_; 3]>::try_from(parts).ok()? else {
                return None;
            };
            let flags = flags.into_iter().filter_map(bytes_of).collect();
            Some(Function { name: bytes_of(name)?, description: bytes_of(description), flags })
        };
        let mut functions: Vec<_> = match listing {
            Reply::Error(text) => return Err(Stop::Refused(text)),
            Reply::Array(all) if !all.is_empty() => all.into_iter().filter_map(function).collect(),
            _ => return Err(error("No functions registered")),
        };
        functions.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { name: code.slice_ref(name), code: code.clone(), functions })
    }
}

impl Function {
    pub fn only_reads(&self) -> bool {
        self.flags.iter().any(|flag| flag == "no-writes")
    }
}
