//! Each command's right, name, arity, keys, function and syntax.

use bytes::Bytes;
use ringkeep_proto::v1::Level;

use super::Run::{self, Draft, Script};
use super::{Command, Keys};
use crate::families::expiry::Form;
use crate::families::list::End::{Left, Right};
use crate::families::sets::Combination::{Difference, Intersection, Union};
use crate::families::*;

const NO_KEYS: Keys = Keys::None;
const ONE: Keys = Keys::ONE;
const TWO: Keys = Keys::Range { last: 2, step: 1 };
const ALL: Keys = Keys::ALL;
const PAIRS: Keys = Keys::Range { last: -1, step: 2 };

const fn counted(at: usize, step: usize) -> Keys {
    Keys::Counted { at, step }
}

const fn any(name: &'static str, arity: i32, run: Run, syntax: &'static str) -> Command {
    Command::new(Level::None, name, arity, NO_KEYS, run, syntax)
}

const fn read(
    name: &'static str,
    arity: i32,
    keys: Keys,
    run: Run,
    syntax: &'static str,
) -> Command {
    Command::new(Level::Read, name, arity, keys, run, syntax)
}

const fn write(
    name: &'static str,
    arity: i32,
    keys: Keys,
    run: Run,
    syntax: &'static str,
) -> Command {
    Command::new(Level::Write, name, arity, keys, run, syntax)
}

impl Command {
    const fn plain_if(self, is_plain: fn(&[Bytes]) -> bool) -> Self {
        Self { is_plain, ..self }
    }

    const fn writing_no_key(self) -> Self {
        Self { writes_no_key: true, ..self }
    }
}

#[rustfmt::skip]
pub static FAMILIES: &[(&str, &[Command])] = &[
    ("Strings", &[
        write("append", 3, ONE, Draft(strings::append), "key value"),
        write("decr", 2, ONE, Draft(strings::decr), "key"),
        write("decrby", 3, ONE, Draft(strings::decr), "key decrement"),
        write("delifeq", 3, ONE, Draft(strings::delifeq), "key value"),
        read("get", 2, ONE, Draft(strings::get), "key").plain_if(|_| true),
        write("getdel", 2, ONE, Draft(strings::getdel), "key"),
        write("getex", -2, ONE, Draft(strings::getex), "key [EX s|PX ms|EXAT s|PXAT ms|PERSIST]"),
        read("getrange", 4, ONE, Draft(strings::getrange), "key start end"),
        write("getset", 3, ONE, Draft(strings::getset), "key value"),
        write("incr", 2, ONE, Draft(strings::incr), "key"),
        write("incrby", 3, ONE, Draft(strings::incr), "key increment"),
        write("incrbyfloat", 3, ONE, Draft(strings::incrbyfloat), "key increment"),
        read("lcs", -3, TWO, Draft(lcs::lcs), "key key [LEN] [IDX] [MINMATCHLEN n] [WITHMATCHLEN]"),
        read("mget", -2, ALL, Draft(strings::mget), "key ...").plain_if(|_| true),
        write("mset", -3, PAIRS, Draft(strings::mset), "key value ...").plain_if(|_| true),
        write("msetex", -4, counted(1, 2), Draft(strings::msetex), "numkeys key value ... [NX|XX] [EX s|PX ms|EXAT s|PXAT ms|KEEPTTL]"),
        write("msetnx", -3, PAIRS, Draft(strings::msetnx), "key value ..."),
        write("psetex", 4, ONE, Draft(|d, c| strings::setex(d, c, Form::PX)), "key ms value").plain_if(|_| true),
        write("set", -3, ONE, Draft(strings::set), "key value [NX|XX|IFEQ old] [GET] [EX s|PX ms|EXAT s|PXAT ms|KEEPTTL]").plain_if(strings::only_overwrites),
        write("setex", 4, ONE, Draft(|d, c| strings::setex(d, c, Form::EX)), "key seconds value").plain_if(|_| true),
        write("setnx", 3, ONE, Draft(strings::setnx), "key value"),
        write("setrange", 4, ONE, Draft(strings::setrange), "key offset value"),
        read("strlen", 2, ONE, Draft(strings::strlen), "key"),
        read("substr", 4, ONE, Draft(strings::getrange), "key start end"),
    ]),
    ("Keys", &[
        write("copy", -3, TWO, Draft(keys::copy), "source target [DB n] [REPLACE]"),
        read("dbsize", 1, NO_KEYS, Draft(keyspace::dbsize), ""),
        write("del", -2, ALL, Draft(keys::del), "key ..."),
        read("exists", -2, ALL, Draft(keys::exists), "key ..."),
        write("expire", -3, ONE, Draft(|d, c| expiry::expire(d, c, Form::EX)), "key seconds [NX|XX|GT|LT]"),
        write("expireat", -3, ONE, Draft(|d, c| expiry::expire(d, c, Form::EXAT)), "key unix-seconds [NX|XX|GT|LT]"),
        read("expiretime", 2, ONE, Draft(|d, c| expiry::ttl(d, c, Form::EXAT)), "key"),
        write("flushall", -1, NO_KEYS, Draft(keyspace::flushall), "[ASYNC|SYNC]"),
        write("flushdb", -1, NO_KEYS, Draft(keyspace::flushdb), "[ASYNC|SYNC]"),
        read("keys", 2, NO_KEYS, Draft(keyspace::keys), "pattern"),
        write("persist", 2, ONE, Draft(expiry::persist), "key"),
        write("pexpire", -3, ONE, Draft(|d, c| expiry::expire(d, c, Form::PX)), "key ms [NX|XX|GT|LT]"),
        write("pexpireat", -3, ONE, Draft(|d, c| expiry::expire(d, c, Form::PXAT)), "key unix-ms [NX|XX|GT|LT]"),
        read("pexpiretime", 2, ONE, Draft(|d, c| expiry::ttl(d, c, Form::PXAT)), "key"),
        read("pttl", 2, ONE, Draft(|d, c| expiry::ttl(d, c, Form::PX)), "key"),
        read("randomkey", 1, NO_KEYS, Draft(keyspace::randomkey), ""),
        write("rename", 3, TWO, Draft(keys::rename), "key newkey"),
        write("renamenx", 3, TWO, Draft(keys::renamenx), "key newkey"),
        read("scan", -2, NO_KEYS, Draft(keyspace::scan), "cursor [MATCH pattern] [COUNT n] [TYPE type]"),
        read("touch", -2, ALL, Draft(keys::exists), "key ..."),
        read("ttl", 2, ONE, Draft(|d, c| expiry::ttl(d, c, Form::EX)), "key"),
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
        read("hkeys", 2, ONE, Draft(hashes::hkeys), "key"),
        read("hlen", 2, ONE, Draft(hashes::hlen), "key"),
        read("hmget", -3, ONE, Draft(hashes::hmget), "key field ..."),
        write("hmset", -4, ONE, Draft(hashes::hmset), "key field value ..."),
        read("hrandfield", -2, ONE, Draft(hashes::hrandfield), "key [count [WITHVALUES]]"),
        read("hscan", -3, ONE, Draft(hashes::hscan), "key cursor [MATCH pattern] [COUNT n] [NOVALUES]"),
        write("hset", -4, ONE, Draft(hashes::hset), "key field value ..."),
        write("hsetnx", 4, ONE, Draft(hashes::hsetnx), "key field value"),
        read("hstrlen", 3, ONE, Draft(hashes::hstrlen), "key field"),
        read("hvals", 2, ONE, Draft(hashes::hvals), "key"),
    ]),
    ("Sets", &[
        write("sadd", -3, ONE, Draft(sets::sadd), "key member ..."),
        read("scard", 2, ONE, Draft(sets::scard), "key"),
        read("sdiff", -2, ALL, Draft(|d, c| sets::combined(d, c, Difference)), "key ..."),
        write("sdiffstore", -3, ALL, Draft(|d, c| sets::store_combined(d, c, Difference)), "target key ..."),
        read("sinter", -2, ALL, Draft(|d, c| sets::combined(d, c, Intersection)), "key ..."),
        read("sintercard", -3, counted(1, 1), Draft(sets::sintercard), "numkeys key ... [LIMIT n]"),
        write("sinterstore", -3, ALL, Draft(|d, c| sets::store_combined(d, c, Intersection)), "target key ..."),
        read("sismember", 3, ONE, Draft(sets::sismember), "key member"),
        read("smembers", 2, ONE, Draft(sets::smembers), "key"),
        read("smismember", -3, ONE, Draft(sets::smismember), "key member ..."),
        write("smove", 4, TWO, Draft(sets::smove), "source target member"),
        write("spop", -2, ONE, Draft(sets::spop), "key [count]"),
        read("srandmember", -2, ONE, Draft(sets::srandmember), "key [count]"),
        write("srem", -3, ONE, Draft(sets::srem), "key member ..."),
        read("sscan", -3, ONE, Draft(sets::sscan), "key cursor [MATCH pattern] [COUNT n]"),
        read("sunion", -2, ALL, Draft(|d, c| sets::combined(d, c, Union)), "key ..."),
        write("sunionstore", -3, ALL, Draft(|d, c| sets::store_combined(d, c, Union)), "target key ..."),
    ]),
    ("Lists", &[
        read("lindex", 3, ONE, Draft(lists::lindex), "key index"),
        write("linsert", 5, ONE, Draft(lists::linsert), "key BEFORE|AFTER pivot item"),
        read("llen", 2, ONE, Draft(lists::llen), "key"),
        write("lmove", 5, TWO, Draft(lists::lmove), "source target LEFT|RIGHT LEFT|RIGHT"),
        write("lmpop", -4, counted(1, 1), Draft(lists::lmpop), "numkeys key ... LEFT|RIGHT [COUNT n]"),
        write("lpop", -2, ONE, Draft(|d, c| lists::pop(d, c, Left)), "key [count]"),
        read("lpos", -3, ONE, Draft(lists::lpos), "key item [RANK n] [COUNT n] [MAXLEN n]"),
        write("lpush", -3, ONE, Draft(|d, c| lists::push(d, c, Left)), "key item ..."),
        write("lpushx", -3, ONE, Draft(|d, c| lists::push_if_present(d, c, Left)), "key item ..."),
        read("lrange", 4, ONE, Draft(lists::lrange), "key start stop"),
        write("lrem", 4, ONE, Draft(lists::lrem), "key count item"),
        write("lset", 4, ONE, Draft(lists::lset), "key index item"),
        write("ltrim", 4, ONE, Draft(lists::ltrim), "key start stop"),
        write("rpop", -2, ONE, Draft(|d, c| lists::pop(d, c, Right)), "key [count]"),
        write("rpoplpush", 3, TWO, Draft(lists::rpoplpush), "source target"),
        write("rpush", -3, ONE, Draft(|d, c| lists::push(d, c, Right)), "key item ..."),
        write("rpushx", -3, ONE, Draft(|d, c| lists::push_if_present(d, c, Right)), "key item ..."),
    ]),
    ("Scripts", &[
        write("eval", -3, counted(2, 1), Script { is_by_sha: false }, "script numkeys [key ...] [arg ...]"),
        read("eval_ro", -3, counted(2, 1), Script { is_by_sha: false }, "script numkeys [key ...] [arg ...]"),
        write("evalsha", -3, counted(2, 1), Script { is_by_sha: true }, "sha1 numkeys [key ...] [arg ...]"),
        read("evalsha_ro", -3, counted(2, 1), Script { is_by_sha: true }, "sha1 numkeys [key ...] [arg ...]"),
    ]),
    ("Pub/sub", &[
        write("publish", 3, NO_KEYS, Draft(others::publish), "channel message").writing_no_key(),
    ]),
    ("Locks", &[
        read("rk.fence", 3, ONE, Draft(others::fence), "name token"),
    ]),
    ("Connection", &[
        any("echo", 2, Draft(|_, c| others::pong(c)), "message"),
        any("ping", -1, Draft(|_, c| others::pong(c)), "[message]"),
        any("time", 1, Draft(others::time), ""),
    ]),
];
