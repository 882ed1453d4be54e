//! A Lua state for one run of one script, so none can leave anything behind for another.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use mlua::chunk::ChunkMode;
use mlua::{Function, HookTriggers, Lua, LuaOptions, StdLib, Table, Value, VmState};

use super::{cjson, convert, library, sha1};
use crate::call::{Answer, Stop, error, past_limit};
use crate::reply::Reply;

/// Waiting for keys does not count.
const TIME_LIMIT: Duration = Duration::from_secs(2);
const MEMORY_LIMIT_BYTES: usize = 64 << 20;
/// Few, since one of them may work on all of that memory.
const INSTRUCTIONS_PER_CHECK: u32 = 200;

/// Compiled once, since that takes longer than most scripts.
static PRELUDE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let lua = Lua::new();
    let prelude = lua.load(include_str!("prelude.lua")).set_name("=ringkeep").into_function();
    prelude.expect("the prelude is valid Lua").dump(false)
});

pub struct Sandbox {
    lua: Lua,
    warden: Rc<Warden>,
}

/// Decides when a script must stop. From then on it cannot catch its errors.
pub struct Warden {
    deadline: Cell<Instant>,
    stop: RefCell<Option<Stop>>,
}

impl Warden {
    pub fn check(&self) -> mlua::Result<()> {
        if Instant::now() >= self.deadline.get() {
            self.stop(past_limit(
                "the script ran past the limit of 2 s, so it was stopped and has changed nothing",
            ));
        }
        if self.stop.borrow().is_some() { Err(mlua::Error::runtime("stopped")) } else { Ok(()) }
    }

    fn stop(&self, stop: Stop) {
        self.stop.borrow_mut().get_or_insert(stop);
    }

    /// Looks at an error that was caught.
    fn examine(&self, error: &Value) -> mlua::Result<()> {
        let is_out_of_memory = match error {
            Value::String(text) => *text == "not enough memory",
            Value::Error(error) => matches!(cause_of(error), mlua::Error::MemoryError(_)),
            _ => false,
        };
        if is_out_of_memory {
            self.stop(out_of_memory());
        }
        self.check()
    }
}

fn out_of_memory() -> Stop {
    past_limit(
        "the script used more than the limit of 64 MiB, so it was stopped and has changed nothing",
    )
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

fn stop_of(failure: mlua::Error) -> Stop {
    match cause_of(&failure) {
        mlua::Error::MemoryError(_) => out_of_memory(),
        mlua::Error::SyntaxError { message, .. } => {
            error(format_args!("Error compiling script (new function): {message}"))
        }
        _ => error(message_of(&failure)),
    }
}

impl Sandbox {
    pub fn new() -> Answer<Self> {
        // A script that caught a panic would go on to commit half of a command.
        let options = LuaOptions::new().catch_rust_panics(false);
        let lua = Lua::new_with(StdLib::TABLE | StdLib::STRING | StdLib::MATH, options)
            .map_err(stop_of)?;
        lua.set_memory_limit(MEMORY_LIMIT_BYTES).map_err(stop_of)?;
        let warden = Warden { deadline: (Instant::now() + TIME_LIMIT).into(), stop: None.into() };
        Ok(Self { lua, warden: warden.into() })
    }

    /// Never bytecode, which Lua 5.1 does not check.
    pub fn compile(&self, source: &[u8]) -> Answer<Function> {
        self.lua
            .load(source)
            .set_name("@user_script")
            .set_mode(ChunkMode::Text)
            .into_function()
            .map_err(stop_of)
    }

    /// `command` runs one, and also says how long it waited for keys.
    pub fn run(
        &self,
        script: Function,
        keys: &[Bytes],
        argv: &[Bytes],
        mut command: impl FnMut(Vec<Bytes>) -> (Answer, Duration),
    ) -> Answer {
        let (lua, warden) = (&self.lua, &self.warden);
        let ran = lua.scope(|scope| {
            let call = scope.create_function_mut(|lua, (args, count): (Table, usize)| {
                let (answer, waited) = match convert::arguments(&args, count)? {
                    Ok(args) => command(args),
                    Err(refusal) => (Err(refusal), Duration::ZERO),
                };
                warden.deadline.set(warden.deadline.get() + waited);
                let reply = answer.unwrap_or_else(|stop| match stop {
                    Stop::Refused(text) => Reply::Error(text),
                    fatal => {
                        warden.stop(fatal);
                        Reply::Nil
                    }
                });
                warden.check().and_then(|()| convert::to_lua(lua, reply))
            })?;
            let own = self.natives()?;
            own.raw_set("call", call)?;
            for (name, values) in [("KEYS", keys), ("ARGV", argv)] {
                lua.globals()
                    .raw_set(name, convert::to_lua(lua, Reply::bulks(values.iter().cloned()))?)?;
            }
            let guarded: Function = lua.load(&PRELUDE[..]).set_mode(ChunkMode::Binary).call(own)?;
            let (for_hook, every) =
                (warden.clone(), HookTriggers::new().every_nth_instruction(INSTRUCTIONS_PER_CHECK));
            lua.set_hook(every, move |_, _| for_hook.check().map(|()| VmState::Continue))?;
            match guarded.call(script)? {
                (true, result) => convert::to_reply(result),
                (false, failure) => convert::to_error(lua, failure),
            }
        });
        warden.stop.take().map_or_else(|| ran.map_err(stop_of), Err)
    }

    /// What the prelude builds the libraries from.
    fn natives(&self) -> mlua::Result<Table> {
        let (lua, warden) = (&self.lua, self.warden.clone());
        let own = lua.create_table()?;
        let examine = move |lua: &Lua, error: Value| {
            warden.examine(&error)?;
            match error {
                Value::Error(error) => lua.create_string(message_of(&error)).map(Value::String),
                other => Ok(other),
            }
        };
        own.raw_set("examine", lua.create_function(examine)?)?;
        own.raw_set(
            "sha1hex",
            lua.create_function(|_, text: mlua::LuaString| Ok(sha1(&text.as_bytes())))?,
        )?;
        own.raw_set("cjson", cjson::library(lua, self.warden.clone())?)?;
        library::install(lua, &own, self.warden.clone())?;
        Ok(own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn eval(source: &str) -> Answer {
        let sandbox = Sandbox::new()?;
        sandbox.run(sandbox.compile(source.as_bytes())?, &[], &[], |args| {
            (Ok(Reply::bulks(args)), Duration::ZERO)
        })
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
                "return (('x'):rep(1e5):gsub('.', ('y'):rep(1e5)))",
                "local t = {'x'} for i = 1, 60 do t = {t, t} end return t",
                "local t = {'x'} for i = 1, 60 do t = {t, t} end return cjson.encode(t)",
            ] {
                scope.spawn(move || {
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
            "local t = {} for i = 1, 7900 do t[i] = 'k' .. i end return #redis.call(unpack(t))";
        assert_eq!(eval(many).unwrap(), Reply::Integer(7_900));
        assert_eq!(eval("return (''):rep(2^31 - 1)").unwrap(), "".into());
        assert!(eval("local t = {} t[1] = t return t").is_ok());
    }
}
