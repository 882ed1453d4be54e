//! `cmsgpack`. Lua's strings are bytes, and go as MessagePack's strings whatever they hold.

use std::rc::Rc;

use mlua::{Error, Lua, LuaString, MultiValue, Table, Value};
use rmp::{Marker, decode, encode};
use rmpv::ValueRef;

use super::convert::{MAX_RETURNED_VALUES, Room, number_of};
use super::limits::ScriptLimits;

/// A table that lies deeper is packed as nil.
const MAX_DEPTH: usize = 16;
const MAX_UNPACKED_DEPTH: usize = 128;
const VALUES_PER_CHECK: u32 = 64;

fn pack(out: &mut Vec<u8>, value: Value, depth: usize, room: &mut Room) -> mlua::Result<()> {
    room.take(value.as_string().map_or(0, |text| text.as_bytes().len()) + size_of::<f64>())?;
    // Writing to memory cannot fail.
    match (number_of(&value), value) {
        (Some(number), _)
            if number.fract() == 0.0 && (i64::MIN as f64..i64::MAX as f64).contains(&number) =>
        {
            _ = encode::write_sint(out, number as i64)
        }
        (Some(number), _) if f64::from(number as f32) == number => {
            _ = encode::write_f32(out, number as f32)
        }
        (Some(number), _) => _ = encode::write_f64(out, number),
        (_, Value::Boolean(truth)) => _ = encode::write_bool(out, truth),
        (_, Value::String(text)) => {
            _ = encode::write_str_len(out, text.as_bytes().len() as u32);
            out.extend_from_slice(&text.as_bytes());
        }
        (_, Value::Table(table)) if depth < MAX_DEPTH => pack_table(out, &table, depth + 1, room)?,
        _ => _ = encode::write_nil(out),
    }
    Ok(())
}

/// One whose keys are just the first so many integers is an array.
fn pack_table(out: &mut Vec<u8>, table: &Table, depth: usize, room: &mut Room) -> mlua::Result<()> {
    let (mut count, mut highest) = (0u32, Some(0.0_f64));
    table.for_each(|key: Value, _: Value| {
        let index = number_of(&key).filter(|index| *index >= 1.0 && index.fract() == 0.0);
        (count, highest) =
            (count + 1, highest.zip(index).map(|(highest, index)| highest.max(index)));
        Ok(())
    })?;
    if highest == Some(count.into()) {
        _ = encode::write_array_len(out, count);
        return (1..=count).try_for_each(|at| pack(out, table.raw_get(at)?, depth, room));
    }
    _ = encode::write_map_len(out, count);
    table.for_each(|key, value| {
        [key, value].into_iter().try_for_each(|part| pack(out, part, depth, room))
    })
}

/// Takes a value off `rest`. Tables are built in Lua at once, so that its limit on memory holds.
fn take(lua: &Lua, limits: &ScriptLimits, rest: &mut &[u8], depth: usize) -> mlua::Result<Value> {
    let short = || Error::runtime("Missing bytes in input.");
    let (count, is_map) = match Marker::from_u8(*rest.first().ok_or_else(short)?) {
        Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
            (decode::read_array_len(rest), false)
        }
        Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => (decode::read_map_len(rest), true),
        _ => return scalar(lua, rmpv::decode::read_value_ref(rest).map_err(|_| short())?),
    };
    if depth >= MAX_UNPACKED_DEPTH {
        return Err(Error::runtime("The input is nested past the limit of 128 levels."));
    }
    let table = lua.create_table()?;
    for at in 1..=count.map_err(|_| short())? {
        if at % VALUES_PER_CHECK == 1 {
            limits.check()?;
        }
        let key =
            if is_map { take(lua, limits, rest, depth + 1)? } else { Value::Number(at.into()) };
        table.raw_set(key, take(lua, limits, rest, depth + 1)?)?;
    }
    Ok(Value::Table(table))
}

fn scalar(lua: &Lua, value: ValueRef) -> mlua::Result<Value> {
    Ok(match value {
        ValueRef::Nil => Value::Nil,
        ValueRef::Boolean(truth) => Value::Boolean(truth),
        ValueRef::Integer(number) => Value::Number(number.as_f64().unwrap_or_default()),
        ValueRef::F32(number) => Value::Number(number.into()),
        ValueRef::F64(number) => Value::Number(number),
        ValueRef::String(text) => Value::String(lua.create_string(text.as_bytes())?),
        _ => {
            return Err(Error::runtime("Bad data format in input."));
        }
    })
}

/// With a limit, the first value says where the next begins, or is -1 at the end.
fn unpack(
    lua: &Lua,
    limits: &ScriptLimits,
    data: &[u8],
    part: Option<(usize, usize)>,
) -> mlua::Result<MultiValue> {
    limits.check()?;
    let (limit, offset) = part.unwrap_or((usize::MAX, 0));
    let mut rest =
        data.get(offset..).ok_or_else(|| Error::runtime("Start offset is past the input."))?;
    let mut values = MultiValue::new();
    while !rest.is_empty() && values.len() < limit {
        if values.len() >= MAX_RETURNED_VALUES {
            return Err(Error::runtime(
                "The input has too many values to return; use unpack_limit.",
            ));
        }
        values.push_back(take(lua, limits, &mut rest, 0)?);
    }
    if part.is_some() {
        values.push_front(Value::Number(if rest.is_empty() {
            -1.0
        } else {
            (data.len() - rest.len()) as f64
        }));
    }
    Ok(values)
}

pub fn library(lua: &Lua, limits: Rc<ScriptLimits>) -> mlua::Result<Table> {
    let [a, b, c, d] = [(); 4].map(|()| limits.clone());
    let packing = move |lua: &Lua, values: MultiValue| {
        if values.is_empty() {
            return Err(Error::runtime("MessagePack pack needs input."));
        }
        a.check()?;
        let (mut out, mut room) = (Vec::new(), a.room());
        values.into_iter().try_for_each(|value| pack(&mut out, value, 0, &mut room))?;
        lua.create_string(out)
    };
    let all = move |lua: &Lua, data: LuaString| unpack(lua, &b, &data.as_bytes(), None);
    let one = move |lua: &Lua, (data, offset): (LuaString, Option<usize>)| {
        unpack(lua, &c, &data.as_bytes(), Some((1, offset.unwrap_or(0))))
    };
    let some = move |lua: &Lua, (data, limit, offset): (LuaString, usize, Option<usize>)| {
        unpack(lua, &d, &data.as_bytes(), Some((limit, offset.unwrap_or(0))))
    };
    lua.create_table_from([
        ("pack", lua.create_function(packing)?),
        ("unpack", lua.create_function(all)?),
        ("unpack_one", lua.create_function(one)?),
        ("unpack_limit", lua.create_function(some)?),
    ])
}
