//! Every command: its right, name, arity, keys, function and syntax. A negative arity is a least.

use ringkeep_proto::v1::Level;

use super::Place::{self, After, Control, Solo, Within};
use super::Run::{self, Draft, Later, LaterOrDraft, Now, NowOrDraft, Passing, Waiting};
use super::{Command, Keys};
use crate::commands::*;
use crate::script;

const NO_KEYS: Keys = Keys::None;
const ONE: Keys = Keys::Range { last: 1, step: 1 };
const TWO: Keys = Keys::Range { last: 2, step: 1 };
const ALL: Keys = Keys::Range { last: -1, step: 1 };
const PAIRS: Keys = Keys::Range { last: -1, step: 2 };

const fn counted(at: usize, step: usize) -> Keys {
    Keys::Counted { at, step }
}

const fn any(
    name: &'static str,
    arity: i32,
    keys: Keys,
    run: Run,
    syntax: &'static str,
) -> Command {
    let place = if matches!(run, Now(_) | Later(_)) { After } else { Within };
    Command {
        name,
        arity,
        level: Level::None,
        keys,
        run,
        syntax,
        place,
        is_slow: false,
        needs_shards: false,
        ends_waits: false,
    }
}

const fn read(
    name: &'static str,
    arity: i32,
    keys: Keys,
    run: Run,
    syntax: &'static str,
) -> Command {
    let needs_shards = !matches!(run, Now(_));
    Command { level: Level::Read, needs_shards, ..any(name, arity, keys, run, syntax) }
}

const fn write(
    name: &'static str,
    arity: i32,
    keys: Keys,
    run: Run,
    syntax: &'static str,
) -> Command {
    Command { level: Level::Write, ..read(name, arity, keys, run, syntax) }
}

impl Command {
    const fn slow(self) -> Self {
        Self { is_slow: true, ..self }
    }

    const fn on_shards(self) -> Self {
        Self { needs_shards: true, ..self }
    }

    const fn ending_waits(self) -> Self {
        Self { ends_waits: true, ..self }
    }

    const fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }
}

#[rustfmt::skip]
pub static FAMILIES: &[(&str, &[Command])] = &[
    ("Strings", &[
        write("append", 3, ONE, Draft(strings::append), "key value").slow(),
        write("decr", 2, ONE, Draft(strings::incr), "key"),
        write("decrby", 3, ONE, Draft(strings::incr), "key decrement"),
        write("delifeq", 3, ONE, Draft(strings::delifeq), "key value"),
        read("get", 2, ONE, Draft(strings::get), "key"),
        write("getdel", 2, ONE, Draft(strings::getdel), "key"),
        write("getex", -2, ONE, Draft(strings::getex), "key [EX s|PX ms|EXAT s|PXAT ms|PERSIST]"),
        read("getrange", 4, ONE, Draft(strings::getrange), "key start end"),
        write("getset", 3, ONE, Draft(strings::getset), "key value"),
        write("incr", 2, ONE, Draft(strings::incr), "key"),
        write("incrby", 3, ONE, Draft(strings::incr), "key increment"),
        write("incrbyfloat", 3, ONE, Draft(strings::incrbyfloat), "key increment"),
        read("lcs", -3, TWO, Draft(lcs::lcs), "key key [LEN] [IDX] [MINMATCHLEN n] [WITHMATCHLEN]").slow(),
        read("mget", -2, ALL, Draft(strings::mget), "key ..."),
        write("mset", -3, PAIRS, Draft(strings::mset), "key value ..."),
        write("msetex", -4, counted(1, 2), Draft(strings::msetex), "numkeys key value ... [NX|XX] [EX s|PX ms|EXAT s|PXAT ms|KEEPTTL]"),
        write("msetnx", -3, PAIRS, Draft(strings::msetnx), "key value ..."),
        write("psetex", 4, ONE, Draft(strings::setex), "key ms value"),
        write("set", -3, ONE, Draft(strings::set), "key value [NX|XX|IFEQ old] [GET] [EX s|PX ms|EXAT s|PXAT ms|KEEPTTL]"),
        write("setex", 4, ONE, Draft(strings::setex), "key seconds value"),
        write("setnx", 3, ONE, Draft(strings::setnx), "key value"),
        write("setrange", 4, ONE, Draft(strings::setrange), "key offset value").slow(),
        read("strlen", 2, ONE, Draft(strings::strlen), "key"),
        read("substr", 4, ONE, Draft(strings::getrange), "key start end"),
    ]),
    ("Keys", &[
        write("copy", -3, TWO, Draft(keys::copy), "source target [DB n] [REPLACE]"),
        read("dbsize", 1, NO_KEYS, LaterOrDraft(keyspace::dbsize, keyspace::dbsize_guarded), ""),
        write("del", -2, ALL, Draft(keys::del), "key ..."),
        read("exists", -2, ALL, Draft(keys::exists), "key ..."),
        write("expire", -3, ONE, Draft(expiry::expire), "key seconds [NX|XX|GT|LT]"),
        write("expireat", -3, ONE, Draft(expiry::expire), "key unix-seconds [NX|XX|GT|LT]"),
        read("expiretime", 2, ONE, Draft(expiry::ttl), "key"),
        write("flushall", -1, NO_KEYS, Draft(keyspace::flush), "[ASYNC|SYNC]"),
        write("flushdb", -1, NO_KEYS, Draft(keyspace::flush), "[ASYNC|SYNC]"),
        read("keys", 2, NO_KEYS, LaterOrDraft(keyspace::keys, keyspace::keys_guarded), "pattern"),
        write("persist", 2, ONE, Draft(expiry::persist), "key"),
        write("pexpire", -3, ONE, Draft(expiry::expire), "key ms [NX|XX|GT|LT]"),
        write("pexpireat", -3, ONE, Draft(expiry::expire), "key unix-ms [NX|XX|GT|LT]"),
        read("pexpiretime", 2, ONE, Draft(expiry::ttl), "key"),
        read("pttl", 2, ONE, Draft(expiry::ttl), "key"),
        read("randomkey", 1, NO_KEYS, LaterOrDraft(keyspace::randomkey, keyspace::randomkey_guarded), ""),
        write("rename", 3, TWO, Draft(keys::rename), "key newkey"),
        write("renamenx", 3, TWO, Draft(keys::rename), "key newkey"),
        read("scan", -2, NO_KEYS, LaterOrDraft(keyspace::scan, keyspace::scan_guarded), "cursor [MATCH pattern] [COUNT n] [TYPE type]"),
        read("touch", -2, ALL, Draft(keys::exists), "key ..."),
        read("ttl", 2, ONE, Draft(expiry::ttl), "key"),
        read("type", 2, ONE, Draft(keys::kind), "key"),
        write("unlink", -2, ALL, Draft(keys::del), "key ..."),
    ]),
    ("Hashes", &[
        write("hdel", -3, ONE, Draft(hashes::hdel), "key field ..."),
        read("hexists", 3, ONE, Draft(hashes::hexists), "key field"),
        read("hget", 3, ONE, Draft(hashes::hget), "key field"),
        read("hgetall", 2, ONE, Draft(hashes::hgetall), "key"),
        write("hgetdel", -5, ONE, Draft(hashes::hgetdel), "key FIELDS numfields field ..."),
        write("hincrby", 4, ONE, Draft(hashes::hincrby), "key field increment"),
        write("hincrbyfloat", 4, ONE, Draft(hashes::hincrbyfloat), "key field increment"),
        read("hkeys", 2, ONE, Draft(hashes::hgetall), "key"),
        read("hlen", 2, ONE, Draft(hashes::hlen), "key"),
        read("hmget", -3, ONE, Draft(hashes::hmget), "key field ..."),
        write("hmset", -4, ONE, Draft(hashes::hset), "key field value ..."),
        read("hrandfield", -2, ONE, Draft(hashes::hrandfield), "key [count [WITHVALUES]]"),
        read("hscan", -3, ONE, Draft(hashes::hscan), "key cursor [MATCH pattern] [COUNT n] [NOVALUES]"),
        write("hset", -4, ONE, Draft(hashes::hset), "key field value ..."),
        write("hsetnx", 4, ONE, Draft(hashes::hsetnx), "key field value"),
        read("hstrlen", 3, ONE, Draft(hashes::hstrlen), "key field"),
        read("hvals", 2, ONE, Draft(hashes::hgetall), "key"),
    ]),
    ("Sets", &[
        write("sadd", -3, ONE, Draft(sets::sadd), "key member ..."),
        read("scard", 2, ONE, Draft(sets::scard), "key"),
        read("sdiff", -2, ALL, Draft(sets::combined), "key ..."),
        write("sdiffstore", -3, ALL, Draft(sets::store_combined), "target key ..."),
        read("sinter", -2, ALL, Draft(sets::combined), "key ..."),
        read("sintercard", -3, counted(1, 1), Draft(sets::sintercard), "numkeys key ... [LIMIT n]"),
        write("sinterstore", -3, ALL, Draft(sets::store_combined), "target key ..."),
        read("sismember", 3, ONE, Draft(sets::sismember), "key member"),
        read("smembers", 2, ONE, Draft(sets::smembers), "key"),
        read("smismember", -3, ONE, Draft(sets::smismember), "key member ..."),
        write("smove", 4, TWO, Draft(sets::smove), "source target member"),
        write("spop", -2, ONE, Draft(sets::spop), "key [count]"),
        read("srandmember", -2, ONE, Draft(sets::srandmember), "key [count]"),
        write("srem", -3, ONE, Draft(sets::srem), "key member ..."),
        read("sscan", -3, ONE, Draft(sets::sscan), "key cursor [MATCH pattern] [COUNT n]"),
        read("sunion", -2, ALL, Draft(sets::combined), "key ..."),
        write("sunionstore", -3, ALL, Draft(sets::store_combined), "target key ..."),
    ]),
    ("Lists", &[
        read("lindex", 3, ONE, Draft(lists::lindex), "key index"),
        write("linsert", 5, ONE, Draft(lists::linsert), "key BEFORE|AFTER pivot item"),
        read("llen", 2, ONE, Draft(lists::llen), "key"),
        write("lmove", 5, TWO, Draft(lists::lmove), "source target LEFT|RIGHT LEFT|RIGHT"),
        write("lmpop", -4, counted(1, 1), Draft(lists::lmpop), "numkeys key ... LEFT|RIGHT [COUNT n]"),
        write("lpop", -2, ONE, Draft(lists::pop), "key [count]"),
        read("lpos", -3, ONE, Draft(lists::lpos), "key item [RANK n] [COUNT n] [MAXLEN n]"),
        write("lpush", -3, ONE, Draft(lists::push), "key item ..."),
        write("lpushx", -3, ONE, Draft(lists::push), "key item ..."),
        read("lrange", 4, ONE, Draft(lists::lrange), "key start stop"),
        write("lrem", 4, ONE, Draft(lists::lrem), "key count item"),
        write("lset", 4, ONE, Draft(lists::lset), "key index item"),
        write("ltrim", 4, ONE, Draft(lists::ltrim), "key start stop"),
        write("rpop", -2, ONE, Draft(lists::pop), "key [count]"),
        write("rpoplpush", 3, TWO, Draft(lists::rpoplpush), "source target"),
        write("rpush", -3, ONE, Draft(lists::push), "key item ..."),
        write("rpushx", -3, ONE, Draft(lists::push), "key item ..."),
    ]),
    ("Transactions", &[
        any("discard", 1, NO_KEYS, Now(multi::discard), "").at(Control),
        any("exec", 1, NO_KEYS, Later(multi::exec), "").at(Control).on_shards(),
        any("multi", 1, NO_KEYS, Now(multi::multi), "").at(Solo),
        any("unwatch", 1, NO_KEYS, Now(multi::unwatch), ""),
        read("watch", -2, ALL, Later(multi::watch), "key ...").at(Solo),
    ]),
    ("Scripts", &[
        write("eval", -3, counted(2, 1), Draft(script::eval), "script numkeys [key ...] [arg ...]").slow(),
        read("eval_ro", -3, counted(2, 1), Draft(script::eval), "script numkeys [key ...] [arg ...]").slow(),
        write("evalsha", -3, counted(2, 1), Draft(script::eval), "sha1 numkeys [key ...] [arg ...]").slow(),
        read("evalsha_ro", -3, counted(2, 1), Draft(script::eval), "sha1 numkeys [key ...] [arg ...]").slow(),
        any("function", -2, NO_KEYS, Now(server::function), "FLUSH|LIST"),
        read("script", -2, NO_KEYS, Later(script::script), "LOAD script|EXISTS sha1 ...|FLUSH|KILL"),
    ]),
    ("Pub/sub", &[
        read("psubscribe", -2, NO_KEYS, Now(pubsub::subscribe), "pattern ...").at(Solo),
        write("publish", 3, NO_KEYS, LaterOrDraft(pubsub::publish, pubsub::publish_in_script), "channel message").at(After),
        any("punsubscribe", -1, NO_KEYS, Now(pubsub::unsubscribe), "[pattern ...]").at(Solo),
        read("subscribe", -2, NO_KEYS, Now(pubsub::subscribe), "channel ...").at(Solo),
        any("unsubscribe", -1, NO_KEYS, Now(pubsub::unsubscribe), "[channel ...]").at(Solo),
    ]),
    ("Filters", &[
        write("bf.add", 3, ONE, Later(filters::add_or_test), "name item").at(Solo),
        read("bf.exists", 3, ONE, Later(filters::add_or_test), "name item").at(Solo),
        read("bf.info", -2, ONE, Later(filters::info), "name [CAPACITY|SIZE|FILTERS|ITEMS|ERROR|EXPANSION]").at(Solo),
        write("bf.madd", -3, ONE, Later(filters::add_or_test), "name item ...").at(Solo),
        read("bf.mexists", -3, ONE, Later(filters::add_or_test), "name item ...").at(Solo),
        write("bf.reserve", -4, ONE, Later(filters::reserve), "name error-rate capacity [NONSCALING]").at(Solo),
        write("rk.bfdel", 2, ONE, Later(filters::delete), "name").at(Solo),
    ]),
    ("Locks", &[
        read("rk.fence", 3, ONE, NowOrDraft(locks::fence_alone, locks::fence), "name token"),
        write("rk.lock", -3, ONE, Waiting(locks::lock), "name ttl-ms [WAIT ms] [SHARED] [SIZE n [PERMITS n]] [VALUE value]").at(Solo),
        read("rk.lockinfo", 2, ONE, Later(locks::describe), "name").at(Solo),
        write("rk.renew", 2, NO_KEYS, Later(locks::renew), "lease").at(Solo).ending_waits(),
        write("rk.unlock", 2, NO_KEYS, Later(locks::unlock), "lease").at(Solo).ending_waits(),
    ]),
    ("Caching", &[
        write("rk.extend", 4, ONE, Passing(tickets::extend), "key ticket-or-hold ttl-ms").at(Solo),
        write("rk.fill", -3, ONE, Passing(tickets::fill), "key ticket [ttl-ms [value]]").at(Solo),
        write("rk.get", -3, ONE, Waiting(tickets::get), "key ticket-ttl-ms [WAIT ms] [TAG tag] ...").at(Solo),
        write("rk.hold", 3, ONE, Later(tickets::hold), "key ttl-ms").at(Solo),
        write("rk.invalidate", 3, NO_KEYS, Later(tickets::invalidate), "TAG tag|PREFIX prefix").at(Solo),
        write("rk.release", 3, ONE, Later(tickets::release), "key hold").at(Solo),
    ]),
    ("Connection", &[
        any("asking", 1, NO_KEYS, Now(connection::ok), ""),
        any("auth", -2, NO_KEYS, Later(connection::auth), "[user] password").at(Solo),
        any("client", -2, NO_KEYS, Now(connection::client), "ID|INFO|GETNAME|SETNAME name|SETINFO field value|NO-EVICT mode|CAPA name"),
        any("cluster", -2, NO_KEYS, Later(cluster::cluster), "SLOTS|SHARDS|NODES|INFO|MYID|KEYSLOT key"),
        any("command", -1, NO_KEYS, Now(server::command), "[COUNT|LIST|INFO name ...|DOCS name ...|GETKEYS command ...]"),
        any("config", -2, NO_KEYS, Now(server::config), "GET pattern ..."),
        any("echo", 2, NO_KEYS, Draft(connection::echo), "message"),
        any("hello", -1, NO_KEYS, Later(connection::hello), "[2|3 [AUTH user password] [SETNAME name]]").at(Solo),
        any("info", -1, NO_KEYS, Later(server::info), "[section ...]"),
        any("ping", -1, NO_KEYS, NowOrDraft(connection::ping, connection::echo), "[message]").at(After),
        any("quit", -1, NO_KEYS, Now(connection::quit), "").at(Control),
        any("readonly", 1, NO_KEYS, Now(connection::ok), ""),
        any("readwrite", 1, NO_KEYS, Now(connection::ok), ""),
        any("reset", 1, NO_KEYS, Later(connection::reset), "").at(Control),
        any("rk.select", 2, NO_KEYS, Now(connection::select), "namespace"),
        any("select", 2, NO_KEYS, Now(connection::select), "database"),
        any("time", 1, NO_KEYS, Draft(server::time), ""),
    ]),
];
