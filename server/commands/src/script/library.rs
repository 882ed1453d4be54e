//! Lua's `string.find`, `match`, `gmatch` and `gsub`, on a matcher that can be stopped.

use std::ops::Range;
use std::rc::Rc;

use mlua::{Error, IntoLua, Lua, LuaString, MultiValue, Table, Value};

use super::limits::ScriptLimits;
use super::pattern::{Capture, Matcher};

type Search = (LuaString, LuaString, Option<f64>, Value);

pub fn install(lua: &Lua, own: &Table, limits: Rc<ScriptLimits>) -> mlua::Result<()> {
    let [a, b, c, d] = [(); 4].map(|()| limits.clone());
    own.raw_set("find", lua.create_function(move |lua, args| find(lua, &a, args, true))?)?;
    own.raw_set("match", lua.create_function(move |lua, args| find(lua, &b, args, false))?)?;
    own.raw_set("next_match", lua.create_function(move |lua, args| next_match(lua, &c, args))?)?;
    own.raw_set("gsub", lua.create_function(move |lua, args| gsub(lua, &d, args))?)
}

/// To Lua 5.1, a pattern ends at a zero byte.
fn up_to_zero(pattern: &[u8]) -> &[u8] {
    &pattern[..memchr::memchr(0, pattern).unwrap_or(pattern.len())]
}

/// The pattern without its anchor, and how many starts to try.
fn unanchored(pattern: &[u8]) -> (&[u8], usize) {
    pattern.strip_prefix(b"^").map_or((pattern, usize::MAX), |rest| (rest, 1))
}

fn capture(lua: &Lua, text: &[u8], capture: Capture) -> mlua::Result<Value> {
    match capture {
        Capture::Position(at) => (at + 1).into_lua(lua),
        Capture::Text(start, Some(end)) => lua.create_string(&text[start..end]).map(Value::String),
        Capture::Text(_, None) => Err(Error::runtime("unfinished capture")),
    }
}

/// The captures, or the whole match if there are none.
fn captures_of(matcher: &Matcher, whole: &Range<usize>) -> Vec<Capture> {
    if matcher.captures.is_empty() {
        vec![Capture::Text(whole.start, Some(whole.end))]
    } else {
        matcher.captures.clone()
    }
}

fn values(lua: &Lua, text: &[u8], captures: Vec<Capture>) -> mlua::Result<MultiValue> {
    captures.into_iter().map(|each| capture(lua, text, each)).collect()
}

fn find(
    lua: &Lua,
    limits: &ScriptLimits,
    (text, pattern, from, plain): Search,
    gives_places: bool,
) -> mlua::Result<MultiValue> {
    let (text, pattern, check) = (text.as_bytes(), pattern.as_bytes(), || limits.check());
    let from = from.unwrap_or(1.0) as i64;
    let from = if from < 0 { from + text.len() as i64 } else { from - 1 }
        .clamp(0, text.len() as i64) as usize;
    let is_plain = !matches!(plain, Value::Nil | Value::Boolean(false))
        || !up_to_zero(&pattern).iter().any(|byte| b"^$*+?.([%-".contains(byte));
    let mut matcher = Matcher::new(&text, &check);
    let found = if gives_places && is_plain {
        memchr::memmem::find(&text[from..], &pattern).map(|at| from + at..from + at + pattern.len())
    } else {
        let (pattern, tries) = unanchored(up_to_zero(&pattern));
        matcher.search(pattern, (from..=text.len()).take(tries))?
    };
    let Some(found) = found else { return Ok(MultiValue::from_iter([Value::Nil])) };
    if !gives_places {
        return values(lua, &text, captures_of(&matcher, &found));
    }
    let places = [Capture::Position(found.start)].into_iter();
    let mut all = values(lua, &text, places.chain(matcher.captures).collect())?;
    all.insert(1, found.end.into_lua(lua)?);
    Ok(all)
}

/// Where the next search starts, and then the captures. Nothing if there is no match.
fn next_match(
    lua: &Lua,
    limits: &ScriptLimits,
    (text, pattern, from): (LuaString, LuaString, usize),
) -> mlua::Result<MultiValue> {
    let (text, check) = (text.as_bytes(), || limits.check());
    let mut matcher = Matcher::new(&text, &check);
    let Some(found) = matcher.search(up_to_zero(&pattern.as_bytes()), from..=text.len())? else {
        return Ok(MultiValue::new());
    };
    let mut all = values(lua, &text, captures_of(&matcher, &found))?;
    all.push_front((found.end + usize::from(found.is_empty())).into_lua(lua)?);
    Ok(all)
}

fn gsub(
    lua: &Lua,
    limits: &ScriptLimits,
    (text, pattern, with, most): (LuaString, LuaString, Value, Option<f64>),
) -> mlua::Result<(LuaString, usize)> {
    let (text, pattern, check) = (text.as_bytes(), pattern.as_bytes(), || limits.check());
    let template = lua.coerce_string(with.clone())?;
    if template.is_none() && !with.is_table() && !with.is_function() {
        return Err(Error::runtime("bad argument #3 to 'gsub' (string/function/table expected)"));
    }
    let ((pattern, tries), mut matcher) =
        (unanchored(up_to_zero(&pattern)), Matcher::new(&text, &check));
    let (most, mut room) =
        (most.map_or(usize::MAX, |most| most as usize).min(tries), limits.room());
    // Each part is kept in Lua, so that nested calls share its memory limit.
    let (parts, mut out) = (lua.create_table()?, Vec::new());
    let (mut copied, mut from, mut count) = (0, 0, 0);
    while count < most
        && let Some(found) = matcher.search(pattern, (from..=text.len()).take(tries))?
    {
        let (captures, whole) = (captures_of(&matcher, &found), &text[found.clone()]);
        let mut put = |bytes: &[u8]| room.take(bytes.len()).map(|()| out.extend_from_slice(bytes));
        put(&text[copied..found.start])?;
        if let Some(template) = &template {
            matcher.spend(template.as_bytes().len())?;
            let nth = |index: usize| {
                let nth =
                    captures.get(index).ok_or_else(|| Error::runtime("invalid capture index"))?;
                lua.coerce_string(capture(lua, &text, *nth)?)
            };
            expand(&template.as_bytes(), whole, nth, put)?;
        } else {
            parts.raw_push(lua.create_string(std::mem::take(&mut out))?)?;
            let replacement = match &with {
                Value::Function(function) => function.call(values(lua, &text, captures)?)?,
                table => table
                    .as_table()
                    .map_or(Ok(Value::Nil), |t| t.get(capture(lua, &text, captures[0])?))?,
            };
            parts.raw_push(match replacement {
                Value::Nil | Value::Boolean(false) => lua.create_string(whole)?,
                other => lua
                    .coerce_string(other)?
                    .ok_or_else(|| Error::runtime("invalid replacement value"))?,
            })?;
        }
        (copied, from, count) = (found.end, found.end + usize::from(found.is_empty()), count + 1);
    }
    let mut all = Vec::new();
    for part in parts.sequence_values::<LuaString>() {
        let part = part?;
        room.take(part.as_bytes().len()).map(|()| all.extend_from_slice(&part.as_bytes()))?;
    }
    Ok((lua.create_string([&all, &out, &text[copied..]].concat())?, count))
}

/// Writes a replacement, in which `%0` is the match and `%1` its first capture.
fn expand(
    mut template: &[u8],
    whole: &[u8],
    capture: impl Fn(usize) -> mlua::Result<Option<LuaString>>,
    mut put: impl FnMut(&[u8]) -> mlua::Result<()>,
) -> mlua::Result<()> {
    while let Some(at) = memchr::memchr(b'%', template) {
        put(&template[..at])?;
        match *template.get(at + 1).unwrap_or(&0) {
            b'0' => put(whole)?,
            digit @ b'1'..=b'9' => {
                capture((digit - b'1').into())?.iter().try_for_each(|text| put(&text.as_bytes()))?
            }
            other => put(&[other])?,
        }
        template = template.get(at + 2..).unwrap_or_default();
    }
    put(template)
}

#[cfg(test)]
mod tests {
    use super::super::sandbox::{Entry, Sandbox};
    use crate::reply::Reply;

    const PROBE: &str = "
        local text, pattern, with = ...
        local function show(ok, ...)
          local all = { ... }
          for i = 1, select('#', ...) do all[i] = tostring(all[i]) end
          return ok and table.concat(all, '|') or 'error'
        end
        local function every()
          local all = {}
          for a, b in text:gmatch(pattern) do all[#all + 1] = a .. ',' .. tostring(b) end
          return table.concat(all, ';')
        end
        return table.concat({
          show(pcall(string.find, text, pattern)), show(pcall(string.find, text, pattern, -3)),
          show(pcall(string.match, text, pattern, 2)), show(pcall(every)),
          show(pcall(string.gsub, text, pattern, with)), show(pcall(string.gsub, text, pattern, { a = 1, b = false }, 2)),
          show(pcall(string.gsub, text, pattern, function(a, b) return b end)),
        }, ' ')";

    #[test]
    fn fuzzed_patterns_give_what_luas_own_matcher_gives() {
        let lua = mlua::Lua::new();
        let native = lua.load(PROBE).into_function().unwrap();
        let items =
            "a b . %a %d %S %z [ab] [^a] [a-c] []] [%d-] ( ) () * + - ? ^ $ %1 %b() %f[%w] % [ 1";
        let items: Vec<_> = items.split(' ').collect();
        for seed in crate::seeds(3_000) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut draw = |from: &[&str], most| {
                String::from_iter((0..rng.usize(..=most)).map(|_| *rng.choice(from).unwrap()))
            };
            let args = [
                draw(&["a", "a", "b", "1", "(", ")", " ", "]"], 8),
                draw(&items, 6),
                draw(&["x", "%0", "%1", "%2", "%%"], 2),
            ];
            let expected: String = native.call((&*args[0], &*args[1], &*args[2])).unwrap();
            let got = Sandbox::with(crate::draft::Pace::Brief, |sandbox| {
                let probe = sandbox.compile(PROBE.replace("= ...", "= unpack(ARGV)").as_bytes())?;
                sandbox.run(
                    (probe, Entry::Script),
                    &[],
                    &args.clone().map(Into::into),
                    |_| unreachable!(),
                )
            });
            assert_eq!(got.unwrap(), Reply::from(expected), "{args:?}");
        }
    }
}
