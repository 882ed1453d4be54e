-- Makes a fresh Lua state fit for scripts. Returns their globals, the function that runs one, and the
-- one that cleans up after it.
--
-- luacheck: globals coroutine dofile getfenv load loadfile loadstring newproxy print setfenv
-- luacheck: globals bit cjson cmsgpack struct redis server string table pcall unpack xpcall collectgarbage
local own = ...
local examine = own.examine
-- Runs a command for the present script.
local call
local ipairs = ipairs
local error, raw_pcall, rawget, select, tostring, type = error, pcall, rawget, select, tostring, type

-- These load code, reach outside, or run code where the time limit cannot.
coroutine, dofile, getfenv, load, loadfile = nil, nil, nil, nil, nil
loadstring, newproxy, print, setfenv = nil, nil, nil, nil
string.dump, string.gfind = nil, nil

local function error_text(value)
  return type(value) == "table" and rawget(value, "err")
end

local function caught(ok, ...)
  if ok then
    return true, ...
  end
  local failure = examine((...))
  return false, error_text(failure) or failure
end

function pcall(...)
  return caught(raw_pcall(...))
end

-- A real handler would run with the time limit off.
function xpcall(work, handler)
  local function handled(ok, ...)
    if ok then
      return true, ...
    end
    return false, (handler((...)))
  end
  return handled(caught(raw_pcall(work)))
end

-- Stands in for the function `name`, which takes a table, and calls `prepare` on that first.
local function prepared(name, prepare, work)
  return function(list, ...)
    if type(list) ~= "table" then
      error("bad argument #1 to '" .. name .. "' (table expected, got " .. type(list) .. ")", 2)
    end
    prepare(list, ...)
    return work(list, ...)
  end
end

-- In C, these loop or overflow on a huge argument, where the time limit cannot stop them.
local rep, sort, raw_unpack = string.rep, table.sort, unpack

-- A table with holes can claim a length that its memory could never hold.
local function check_length(list)
  if #list > own.max_length then
    error("not enough memory", 0)
  end
end

table.insert = prepared("insert", function(list, ...)
  if select("#", ...) > 1 then
    if not (... + 0 >= 0 and ... + 0 < 2 ^ 31) then
      error("bad argument #2 to 'insert' (position out of bounds)", 3)
    end
    check_length(list)
  end
end, table.insert)
table.remove = prepared("remove", check_length, table.remove)
table.foreachi = prepared("foreachi", check_length, table.foreachi)

table.sort = prepared("sort", check_length, function(list, is_less)
  return sort(list, function(a, b)
    if is_less then
      return (is_less(a, b))
    end
    return a < b
  end)
end)

function string.rep(text, count)
  return rep(text, text == "" and 0 or count)
end

function unpack(list, first, last)
  -- Its arguments count toward the 8,000 values that a call may hold.
  if first == nil and last == nil and #list < 8000 then
    return raw_unpack(list)
  end
  first, last = first or 1, last or #list
  if not (last - first < 8000 and first + 0 > -2 ^ 30 and last + 0 < 2 ^ 30) then
    error("too many results to unpack", 2)
  end
  return raw_unpack(list, first, last)
end

-- So do patterns, which are therefore matched outside.
local next_match = own.next_match
string.find, string.match, string.gsub = own.find, own.match, own.gsub

function string.gmatch(text, pattern)
  local from = 0
  local function advance(after, ...)
    from = after or #tostring(text) + 1
    return ...
  end
  return function()
    return advance(next_match(text, pattern, from))
  end
end

local function reply_of(field)
  return function(text)
    if type(text) ~= "string" then
      return { err = "ERR wrong number or type of arguments" }
    end
    if field == "err" then
      text = string.gsub(text, "^%-", "")
      text = string.find(text, " ", 1, true) and text or "ERR " .. text
    end
    return { [field] = text }
  end
end

local function call_with(...)
  if not call then
    error("a library cannot run commands while it is loaded", 3)
  end
  local count = select("#", ...)
  if count > 100 then
    return call(true, { ... }, count)
  end
  return call(...)
end

-- The functions of a library, by name in lower case. It is set only while that is loaded.
local registered
local known_flags = {
  ["no-writes"] = true,
  ["allow-oom"] = true,
  ["allow-stale"] = true,
  ["no-cluster"] = true,
  ["allow-cross-slot-keys"] = true,
}

local function register_function(name, callback)
  local given = type(name) == "table" and name or { function_name = name, callback = callback }
  name, callback = given.function_name, given.callback
  if not registered then
    error("redis.register_function can only be called on FUNCTION LOAD command", 2)
  elseif type(name) ~= "string" or type(callback) ~= "function" or not own.find(name, "^[%w_]+$") then
    error("a function needs a callback, and a name of letters, digits and underscores", 2)
  elseif registered[name:lower()] then
    error("Function already exists in the library", 2)
  end
  for _, flag in ipairs(given.flags or {}) do
    if not known_flags[flag] then
      error("unknown flag given", 2)
    end
  end
  local description = type(given.description) == "string" and given.description
  registered[name:lower()] = { name, description, given.flags or {}, callback = callback }
end

redis = {
  pcall = call_with,
  call = function(...)
    local reply = call_with(...)
    if error_text(reply) then
      error(reply)
    end
    return reply
  end,
  error_reply = reply_of("err"),
  status_reply = reply_of("ok"),
  sha1hex = own.sha1hex,
  setresp = function(version)
    if version ~= 2 and version ~= 3 then
      error("RESP version must be 2 or 3.", 2)
    end
    own.set_resp3(version == 3)
  end,
  register_function = register_function,
  REDIS_VERSION = own.redis_version,
  -- Only effects are ever replicated, and a script's text stays out of the node's log.
  replicate_commands = function()
    return true
  end,
  log = function() end,
  LOG_DEBUG = 0,
  LOG_VERBOSE = 1,
  LOG_NOTICE = 2,
  LOG_WARNING = 3,
}
server, bit, cjson, cmsgpack, struct = redis, own.bit, own.cjson, own.cmsgpack, own.struct

-- A script must not change how the next one's memory is collected.
local collect = collectgarbage

function collectgarbage(option, size)
  local is_setting = option == "stop" or option == "setpause" or option == "setstepmul"
  return is_setting and 0 or collect(option, size)
end

-- A script reaches the globals and each library only through an empty table in front of it. What it
-- writes lands there, and is cleared when it ends.
local globals, fronts, behinds, next, rawset = {}, {}, {}, next, rawset

local function front(behind, on_write)
  local empty = setmetatable({}, { __index = behind, __newindex = on_write, __metatable = false })
  fronts[#fronts + 1], behinds[empty] = empty, behind
  return empty
end

-- For the functions that do not look behind.
local function fill(list)
  if behinds[list] then
    for name, value in next, behinds[list] do
      if rawget(list, name) == nil then
        rawset(list, name, value)
      end
    end
  end
end

for name, value in next, _G do
  globals[name] = value
end
for _, name in next, { "bit", "cjson", "cmsgpack", "math", "redis", "string", "struct", "table" } do
  globals[name] = front(_G[name])
end
for _, name in next, { "next", "pairs", "rawget" } do
  globals[name] = prepared(name, fill, _G[name])
end
globals.server = globals.redis
local string_metatable = getmetatable("")
string_metatable.__index = globals.string
string_metatable.__metatable = front({ __index = globals.string })

setmetatable(globals, {
  __index = function(_, name)
    error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
  end,
})
local environment = front(globals, function(self, name, value)
  if rawget(globals, name) == nil then
    error("Attempt to modify a readonly table", 2)
  end
  rawset(self, name, value)
end)
globals._G = environment

-- Loads a library afresh, so that its functions keep nothing between calls. `entry` is the name of the
-- one to run, or true to list them.
local function run_library(library, command, keys, argv, entry, may_write)
  local functions, listing = {}, {}
  registered = functions
  library()
  registered = nil
  if entry ~= true then
    for _, flag in next, functions[entry][3] do
      may_write = may_write or flag == "no-writes"
    end
    if not may_write then
      return { err = "ERR Can not execute a script with write flag using *_ro command." }
    end
    call = command
    return functions[entry].callback(keys, argv)
  end
  for _, one in next, functions do
    listing[#listing + 1] = one
  end
  return listing
end

local function clean_up()
  call, registered, globals.KEYS, globals.ARGV = nil, nil, nil, nil
  for at = 1, #fronts do
    local written = fronts[at]
    for name in next, written do
      written[name] = nil
    end
  end
end

local function run(script, command, keys, argv, entry, may_write)
  local ok, result
  if entry then
    ok, result = raw_pcall(run_library, script, command, keys, argv, entry, may_write)
  else
    call, globals.KEYS, globals.ARGV = command, keys, argv
    ok, result = raw_pcall(script)
  end
  clean_up()
  return ok, result
end

return environment, run, clean_up
