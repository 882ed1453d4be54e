//! Values on their way between Lua and RESP, by Redis's rules.

use bytes::Bytes;
use mlua::{Lua, MultiValue, Table, Value};

use crate::call::{Answer, error};
use crate::float;
use crate::reply::Reply;

const MAX_DEPTH: usize = 64;
/// Lua has room on a C stack for 8,000.
pub const MAX_RETURNED_VALUES: usize = 7_000;

/// Tables may share their parts, so a small one can unfold into any size. That counts as memory.
pub struct Room(pub usize);

impl Room {
    pub fn take(&mut self, bytes: usize) -> mlua::Result<()> {
        self.0 =
            self.0.checked_sub(bytes).ok_or_else(|| mlua::Error::MemoryError(String::new()))?;
        Ok(())
    }
}

/// More than a few come as `true`, a table and its length, since Rust can hold only so many of Lua's values.
pub fn arguments(mut args: MultiValue, room: Room) -> mlua::Result<Answer<Vec<Bytes>>> {
    match args.make_contiguous() {
        [Value::Boolean(true), Value::Table(all), count] => {
            let count = number_of(count).unwrap_or_default() as usize;
            texts((1..=count).map(|at| all.raw_get(at)), room)
        }
        _ => texts(args.into_iter().map(Ok), room),
    }
}

fn texts(
    args: impl Iterator<Item = mlua::Result<Value>>,
    mut room: Room,
) -> mlua::Result<Answer<Vec<Bytes>>> {
    let mut all = Vec::new();
    for arg in args {
        let arg = match arg? {
            Value::String(text) => Bytes::copy_from_slice(&text.as_bytes()),
            Value::Integer(number) => number.to_string().into(),
            Value::Number(number) => float::shortest(number).into(),
            _ => return Ok(Err(error("Command arguments must be strings or integers"))),
        };
        room.take(arg.len())?;
        all.push(arg);
    }
    Ok(if all.is_empty() {
        Err(error("Please specify at least one argument for this call"))
    } else {
        Ok(all)
    })
}

pub fn strings(lua: &Lua, all: &[Bytes]) -> mlua::Result<Table> {
    let table = lua.create_table_with_capacity(all.len(), 0)?;
    for (at, text) in (1..).zip(all) {
        table.raw_seti(at, lua.create_string(text)?)?;
    }
    Ok(table)
}

pub fn to_lua(lua: &Lua, reply: Reply, is_resp3: bool) -> mlua::Result<Value> {
    let field = |name, value: Value| lua.create_table_from([(name, value)]).map(Value::Table);
    let text = |bytes: &[u8]| lua.create_string(bytes).map(Value::String);
    let inner = |reply| to_lua(lua, reply, is_resp3);
    let pairs = |all: Vec<Reply>| {
        let mut all = all.into_iter();
        std::iter::from_fn(move || Some([all.next()?, all.next()?]))
    };
    let nested = |all| inner(Reply::bulks(pairs(all).map(Reply::bulks)));
    match reply {
        Reply::Status(status) => field("ok", text(&status)?),
        Reply::Error(error) => field("err", text(error.as_bytes())?),
        Reply::Integer(number) => Ok(Value::Number(number as f64)),
        Reply::Bulk(bytes) => text(&bytes),
        Reply::Encoded(_) => unreachable!("a script's commands are not forwarded"),
        Reply::Nil | Reply::NilArray => {
            Ok(if is_resp3 { Value::Nil } else { Value::Boolean(false) })
        }
        Reply::Boolean(truth) => Ok(Value::Boolean(truth)),
        Reply::Double(number) if is_resp3 => field("double", Value::Number(number)),
        Reply::Double(number) => text(float::shortest(number).as_bytes()),
        Reply::Decimal(number) if is_resp3 => {
            inner(Reply::Double(number.parse().unwrap_or_default()))
        }
        Reply::Text(own) if is_resp3 => {
            let parts = [("format", text(b"txt")?), ("string", text(own.as_bytes())?)];
            field("verbatim_string", Value::Table(lua.create_table_from(parts)?))
        }
        Reply::Text(own) | Reply::Decimal(own) => text(own.as_bytes()),
        Reply::Map(all) | Reply::Keyed(all) if is_resp3 => {
            let table = lua.create_table()?;
            pairs(all).try_for_each(|[key, value]| table.raw_set(inner(key)?, inner(value)?))?;
            field("map", Value::Table(table))
        }
        Reply::Set(all) if is_resp3 => {
            let table = lua.create_table()?;
            all.into_iter().try_for_each(|member| table.raw_set(inner(member)?, true))?;
            field("set", Value::Table(table))
        }
        Reply::Pairs(all) if is_resp3 => nested(all),
        Reply::Keyed(all) => nested(all),
        Reply::Array(all)
        | Reply::Set(all)
        | Reply::Map(all)
        | Reply::Pairs(all)
        | Reply::Push(all)
        | Reply::Each(all) => {
            let table = lua.create_table_with_capacity(all.len(), 0)?;
            (1..)
                .zip(all)
                .try_for_each(|(at, item): (usize, _)| table.raw_set(at, inner(item)?))?;
            Ok(Value::Table(table))
        }
    }
}

pub fn to_reply(value: Value, mut room: Room, is_resp3: bool) -> mlua::Result<Reply> {
    unfold(value, 0, &mut room, is_resp3)
}

fn unfold(value: Value, depth: usize, room: &mut Room, is_resp3: bool) -> mlua::Result<Reply> {
    room.take(size_of::<Reply>())?;
    let mut bytes = |text: mlua::LuaString| {
        room.take(text.as_bytes().len()).map(|()| Bytes::copy_from_slice(&text.as_bytes()))
    };
    let table = match value {
        Value::String(text) => return bytes(text).map(Reply::Bulk),
        Value::Integer(number) => return Ok(number.into()),
        // As C converts on x86.
        Value::Number(number) if number.abs() < i64::MAX as f64 => {
            return Ok((number as i64).into());
        }
        Value::Number(_) => return Ok(i64::MIN.into()),
        Value::Boolean(truth) if is_resp3 => return Ok(Reply::Boolean(truth)),
        Value::Boolean(true) => return Ok(true.into()),
        Value::Table(_) if depth >= MAX_DEPTH => return Ok(error("reached lua stack limit").into()),
        Value::Table(table) => table,
        _ => return Ok(Reply::Nil),
    };
    if let Value::String(text) = table.raw_get("err")? {
        let text = bytes(text)?;
        return Ok(Reply::Error(
            String::from_utf8_lossy(text.strip_prefix(b"-").unwrap_or(&text)).into(),
        ));
    }
    if let Value::String(text) = table.raw_get("ok")? {
        return bytes(text).map(Reply::Status);
    }
    let verbatim = match table.raw_get("verbatim_string")? {
        Value::Table(inner) => inner.raw_get("string")?,
        _ => Value::Nil,
    };
    if let (Value::String(text), _) | (_, Value::String(text)) =
        (table.raw_get("big_number")?, verbatim)
    {
        return bytes(text).map(Reply::Bulk);
    }
    if let Some(number) = number_of(&table.raw_get("double")?) {
        return Ok(Reply::Double(number));
    }
    let mut all = Vec::new();
    for (name, is_map) in [("map", true), ("set", false)] {
        let Value::Table(inner) = table.raw_get(name)? else { continue };
        inner.for_each(|key, value| {
            for part in [key].into_iter().chain(is_map.then_some(value)) {
                all.push(unfold(part, depth + 1, room, is_resp3)?);
            }
            Ok(())
        })?;
        return Ok(if is_map { Reply::Map(all) } else { Reply::Set(all) });
    }
    loop {
        match table.raw_get(all.len() + 1)? {
            Value::Nil => return Ok(Reply::Array(all)),
            item => all.push(unfold(item, depth + 1, room, is_resp3)?),
        }
    }
}

pub fn number_of(value: &Value) -> Option<f64> {
    value.as_number().or(value.as_integer().map(|number| number as f64))
}

/// The reply for an error that a script raised.
pub fn to_error(lua: &Lua, failure: Value) -> mlua::Result<Reply> {
    let (prefix, text) = match failure {
        Value::Table(table) => ("", table.raw_get("err")?),
        other => ("ERR ", other),
    };
    let text = lua.coerce_string(text)?.map(|text| format!("{prefix}{}", text.to_string_lossy()));
    Ok(Reply::Error(text.unwrap_or("ERR unknown error".into()) + " script: on @user_script."))
}
