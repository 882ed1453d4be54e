//! A Lua state that scripts run in. None can leave anything behind for another.
//!
//! Making a state costs more than most scripts, so each thread keeps one for brief runs, with the
//! scripts that it has compiled. The prelude undoes what a run has done to it. A long run gets a
//! state of its own, which takes its memory with it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use mlua::chunk::ChunkMode;
use mlua::{Function, HookTriggers, Lua, LuaOptions, StdLib, Table, Value, VmState};

use super::limits::ScriptLimits;
use super::{bit, cjson, cmsgpack, convert, library, sha1, structs};
use crate::call::{Answer, Stop, error};
use crate::draft::Pace;
use crate::families::others::REDIS_VERSION;
use crate::reply::Reply;

/// Compiling more is not brief.
const MAX_BRIEF_SCRIPT_BYTES: usize = 64 << 10;
/// A state that holds more, with its compiled scripts and their sources, is not kept.
const MAX_KEPT_BYTES: usize = 8 << 20;

/// Compiled once, since that takes longer than most scripts.
static PRELUDE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let lua = Lua::new();
    let prelude = lua.load(include_str!("prelude.lua")).set_name("=ringkeep").into_function();
    prelude.expect("the prelude is valid Lua").dump(false)
});

thread_local! {
    static KEPT: Cell<Option<Box<Sandbox>>> = const { Cell::new(None) };
}

/// What to do with a chunk of Lua.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    Script,
    /// It is a library. Run this function of it, which must declare that it only reads unless it may write.
    Function {
        name: &'a [u8],
        may_write: bool,
    },
    /// Reply with the name, description and flags of each of its functions.
    Listing,
}

pub struct Sandbox {
    lua: Lua,
    limits: Rc<ScriptLimits>,
    /// What a script has for its globals.
    environment: Table,
    /// Runs a script, and then cleans up after it.
    runner: Function,
    cleaner: Function,
    compiled: HashMap<Box<[u8]>, Function>,
    source_bytes: usize,
    /// A run was stopped, perhaps before it had cleaned up.
    is_spoiled: bool,
}

fn cause_of(error: &mlua::Error) -> &mlua::Error {
    match error {
        mlua::Error::CallbackError { cause, .. } => cause_of(cause),
        other => other,
    }
}

fn message_of(error: &mlua::Error) -> String {
    match cause_of(error) {
        mlua::Error::RuntimeError(text) => {
            text.split("\nstack traceback").next().unwrap_or_default().into()
        }
        other => other.to_string(),
    }
}

fn stop_of(limits: &ScriptLimits, failure: &mlua::Error) -> Stop {
    match cause_of(failure) {
        mlua::Error::MemoryError(_) => limits.out_of_memory(),
        mlua::Error::SyntaxError { message, .. } => {
            error(format_args!("Error compiling script (new function): {message}"))
        }
        _ => error(message_of(failure)),
    }
}

impl Sandbox {
    /// Lends a state for one script. After a panic, that state is gone.
    pub fn with<T>(pace: Pace, work: impl FnOnce(&mut Self) -> Answer<T>) -> Answer<T> {
        let mut sandbox = match (pace == Pace::Brief).then(|| KEPT.take()).flatten() {
            Some(kept) => kept,
            None => Box::new(Self::new(pace).map_err(error)?),
        };
        sandbox.limits.start();
        let room = sandbox.lua.used_memory() + sandbox.limits.memory_bytes();
        sandbox.lua.set_memory_limit(room).map_err(error)?;
        let answer = work(&mut sandbox);
        let bytes = sandbox.lua.used_memory() + sandbox.source_bytes;
        if pace == Pace::Brief && !sandbox.is_spoiled && bytes <= MAX_KEPT_BYTES {
            KEPT.set(Some(sandbox));
        }
        answer
    }

    fn new(pace: Pace) -> mlua::Result<Self> {
        // A script that caught a panic would go on to commit half of a command.
        let options = LuaOptions::new().catch_rust_panics(false);
        let lua = Lua::new_with(StdLib::TABLE | StdLib::STRING | StdLib::MATH, options)?;
        let limits = Rc::new(ScriptLimits::new(pace));
        let prelude = lua.load(&PRELUDE[..]).set_mode(ChunkMode::Binary);
        let (environment, runner, cleaner) = prelude.call(natives(&lua, &limits)?)?;
        let every = HookTriggers::new().every_nth_instruction(limits.instructions_per_check());
        let for_hook = limits.clone();
        lua.set_hook(every, move |_, _| for_hook.check().map(|()| VmState::Continue))?;
        let compiled = HashMap::default();
        Ok(Self {
            lua,
            limits,
            environment,
            runner,
            cleaner,
            compiled,
            source_bytes: 0,
            is_spoiled: false,
        })
    }

    /// Never bytecode, which Lua 5.1 does not check.
    pub fn compile(&mut self, source: &[u8]) -> Answer<Function> {
        if let Some(function) = self.compiled.get(source) {
            return Ok(function.clone());
        }
        if self.limits.pace == Pace::Brief && source.len() > MAX_BRIEF_SCRIPT_BYTES {
            return Err(Stop::TooLong);
        }
        let chunk = self.lua.load(source).set_name("@user_script").set_mode(ChunkMode::Text);
        let function = chunk.set_environment(self.environment.clone()).into_function();
        let function = function.map_err(|failure| stop_of(&self.limits, &failure))?;
        self.source_bytes += source.len();
        self.compiled.insert(source.into(), function.clone());
        Ok(function)
    }

    /// What the last run is worth in a draft's items.
    pub fn work_items(&self) -> usize {
        16 + self.limits.checks() as usize / 5
    }

    /// `command` runs one, and also says how long it waited for keys.
    pub fn run(
        &mut self,
        (script, entry): (Function, Entry),
        keys: &[Bytes],
        argv: &[Bytes],
        mut command: impl FnMut(Vec<Bytes>) -> (Answer, Duration),
    ) -> Answer {
        let (lua, limits) = (&self.lua, &self.limits);
        let mut has_cleaned_up = false;
        let ran = lua.scope(|scope| {
            let call = scope.create_function_mut(|lua, args: mlua::MultiValue| {
                let (answer, waited) = match convert::arguments(args, limits.room())? {
                    Ok(args) => command(args),
                    Err(refusal) => (Err(refusal), Duration::ZERO),
                };
                limits.discount(waited);
                let reply = answer.unwrap_or_else(|stop| match stop {
                    Stop::Refused(text) => Reply::Error(text),
                    fatal => {
                        limits.stop(fatal);
                        Reply::Nil
                    }
                });
                // In a brief run, the draft bounds the commands.
                if limits.pace == Pace::Long { limits.check() } else { limits.unless_stopped() }?;
                convert::to_lua(lua, reply, limits.is_resp3.get())
            })?;
            let [keys, argv] = [keys, argv].map(|all| convert::strings(lua, all));
            let may_write = !matches!(entry, Entry::Function { may_write: false, .. });
            let entry = match entry {
                Entry::Script => Value::Nil,
                Entry::Function { name, .. } => {
                    Value::String(lua.create_string(name.to_ascii_lowercase())?)
                }
                Entry::Listing => Value::Boolean(true),
            };
            let (has_succeeded, result) =
                self.runner.call((script, call, keys?, argv?, entry, may_write))?;
            has_cleaned_up = true;
            if has_succeeded {
                convert::to_reply(result, limits.room(), limits.is_resp3.get())
            } else {
                convert::to_error(lua, examine(lua, limits, result)?)
            }
        });
        let stop = limits.take_stop();
        // A miss is common, and a new state would have to compile the script again.
        let has_missed = matches!(stop, Some(Stop::Miss));
        self.is_spoiled = !(has_cleaned_up || (has_missed && self.cleaner.call::<()>(()).is_ok()));
        stop.map_or_else(|| ran.map_err(|failure| stop_of(limits, &failure)), Err)
    }
}

/// Looks at an error that was caught, and returns it as a script may see it.
fn examine(lua: &Lua, limits: &ScriptLimits, error: Value) -> mlua::Result<Value> {
    let is_out_of_memory = match &error {
        Value::String(text) => *text == "not enough memory",
        Value::Error(error) => matches!(cause_of(error), mlua::Error::MemoryError(_)),
        _ => false,
    };
    if is_out_of_memory {
        limits.stop(limits.out_of_memory());
    }
    limits.check()?;
    match error {
        Value::Error(error) => lua.create_string(message_of(&error)).map(Value::String),
        other => Ok(other),
    }
}

/// What the prelude builds the libraries from.
fn natives(lua: &Lua, limits: &Rc<ScriptLimits>) -> mlua::Result<Table> {
    let (own, for_errors) = (lua.create_table()?, limits.clone());
    own.raw_set(
        "examine",
        lua.create_function(move |lua, error| examine(lua, &for_errors, error))?,
    )?;
    own.raw_set(
        "sha1hex",
        lua.create_function(|_, text: mlua::LuaString| Ok(sha1(&text.as_bytes())))?,
    )?;
    own.raw_set("max_length", limits.max_length())?;
    own.raw_set("cjson", cjson::library(lua, limits.clone())?)?;
    own.raw_set("cmsgpack", cmsgpack::library(lua, limits.clone())?)?;
    own.raw_set("struct", structs::library(lua, limits.clone())?)?;
    own.raw_set("bit", bit::library(lua)?)?;
    own.raw_set("redis_version", REDIS_VERSION)?;
    let for_protocol = limits.clone();
    let set_resp3 = move |_: &Lua, is_resp3| {
        for_protocol.is_resp3.set(is_resp3);
        Ok(())
    };
    own.raw_set("set_resp3", lua.create_function(set_resp3)?)?;
    library::install(lua, &own, limits.clone())?;
    Ok(own)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn eval_at(pace: Pace, source: &str) -> Answer {
        Sandbox::with(pace, |sandbox| {
            let function = sandbox.compile(source.as_bytes())?;
            sandbox.run((function, Entry::Script), &[], &[], |args| {
                (Ok(Reply::bulks(args)), Duration::ZERO)
            })
        })
    }

    fn eval(source: &str) -> Answer {
        eval_at(Pace::Long, source)
    }

    #[test]
    fn a_script_leaves_nothing_behind_for_the_next_in_its_state() {
        let probe = "return {type(redis.call), ('a'):upper(), string.upper('b'), math.pi > 3, #table,
                             (pcall(function() return left end)) or 0, type(cjson.encode), type(unpack)}";
        let clean = eval_at(Pace::Brief, probe).unwrap();
        for source in [
            "redis.call = 1 string.upper = string.lower math.pi = 0 cjson.encode = 1 unpack = 1",
            "rawset(_G, 'left', 1) table.insert(table, 1) rawset(string, 'upper', 1) error('x')",
            "rawset(_G, 'left', 1) while true do end",
            "rawset(_G, 'left', 1) local s = 'x' while true do s = s .. s end",
            "getmetatable('').__index.upper = string.lower",
            "getmetatable(string).__index.upper = string.lower",
            "setmetatable(_G, {__index = function() return 1 end})",
            "setmetatable(math, nil)",
            "server.call, _G.redis = 1, 1",
            "select(2, pairs(string)).upper = string.lower",
            "for name in pairs(_G) do if name == 'unpack' then _G[name] = 1 end end",
        ] {
            let _ = eval_at(Pace::Brief, source);
            assert_eq!(eval_at(Pace::Brief, probe).unwrap(), clean, "{source}");
        }
    }

    #[test]
    fn a_script_can_list_and_probe_its_libraries() {
        let source = "local function has(library, wanted)
                        for name in pairs(library) do if name == wanted then return 1 end end
                      end
                      return {has(redis, 'call'), has(_G, 'cjson'), type(rawget(_G, 'redis')),
                              type(next(math)), getmetatable('').__index.upper('a'),
                              type(rawget(_G, 'absent'))}";
        let [table, string, upper, nil] = ["table", "string", "A", "nil"].map(Reply::from);
        let expected = vec![Reply::Integer(1), Reply::Integer(1), table, string, upper, nil];
        assert_eq!(eval_at(Pace::Brief, source).unwrap(), Reply::Array(expected));
    }

    #[test]
    fn a_script_cannot_outlast_its_limits_or_catch_its_stop() {
        std::thread::scope(|scope| {
            for source in [
                "while true do pcall(function() while true do end end) end",
                "xpcall(function() while true do end end, function() while true do end end)",
                "return string.find(('a'):rep(200), ('a*'):rep(30) .. 'b')",
                "local t = {} while true do pcall(function() t[#t + 1] = ('x'):rep(1e6) .. #t end) end",
                "local s = 'x' while true do s = s .. s end",
                r"local s, t = ('\0'):rep(1e5), {} for i = 1, 3e3 do t[i] = s end table.sort(t)",
                "local t = {1, 2, 3, 4, [5] = 1, [10] = 1, [20] = 1, [40] = 1, [80] = 1, [160] = 1,
                   [320] = 1, [640] = 1, [1280] = 1, [2560] = 1, [5120] = 1, [10240] = 1, [20480] = 1,
                   [40960] = 1, [81920] = 1, [163840] = 1, [327680] = 1, [655360] = 1, [1310720] = 1,
                   [2621440] = 1, [5242880] = 1} table.remove(t, 1)",
                "return (('x'):rep(1e5):gsub('.', ('y'):rep(1e5)))",
                "local t = {'x'} for i = 1, 60 do t = {t, t} end return t",
                "local t = {'x'} for i = 1, 60 do t = {t, t} end return cjson.encode(t)",
                r"return cmsgpack.unpack('\221\0\160\0\0' .. ('\144'):rep(10485760))",
                "local t = {} for i = 1, 1e5 do t[i] = i end while true do cmsgpack.pack(t) end",
            ] {
                scope.spawn(move || {
                    assert!(matches!(eval_at(Pace::Brief, source), Err(Stop::TooLong)), "{source}");
                    assert!(matches!(eval(source), Err(Stop::Failed(_))), "{source}")
                });
            }
        });
    }

    #[test]
    fn a_script_reaches_nothing_outside_and_cannot_crash_its_host() {
        let absent = "os io require dofile loadfile load loadstring getfenv setfenv newproxy coroutine debug print";
        for source in absent.split(' ').map(|name| format!("return {name}")).chain(
            [
                "return string.dump(pcall)",
                "return unpack({}, 0, 2^31 - 1)",
                "table.insert({}, -2^31, 1)",
                "return ('a'):rep(1e5):find(('a?'):rep(1e5))",
                "local function f() return 1 + f() end return f()",
                "local function f() return (('a'):gsub('a', f)) end return f()",
                "local t = {} t[1] = t return cjson.encode(t)",
                "return cjson.decode(('['):rep(1e5))",
                "x = 1",
                "\x1bLua",
            ]
            .map(String::from),
        ) {
            assert!(
                matches!(eval(&source), Ok(Reply::Error(_)) | Err(Stop::Refused(_))),
                "{source}"
            );
        }
        let many =
            "local t = {} for i = 1, 7998 do t[i] = 'k' .. i end return #redis.call(unpack(t))";
        assert_eq!(eval(many).unwrap(), Reply::Integer(7_998));
        assert_eq!(eval("return (''):rep(2^31 - 1)").unwrap(), "".into());
        assert!(eval("local t = {} t[1] = t return t").is_ok());
    }
}
