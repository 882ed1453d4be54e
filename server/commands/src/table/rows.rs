//! Each command's right, name, arity, keys, function and syntax.

use bytes::Bytes;
use ringkeep_proto::v1::CollectionKind::{List, SortedSet};
use ringkeep_proto::v1::Level;

use super::Run::{self, Draft, Script};
use super::{Blocks, Command, Keys, Named};
use crate::events::Announces::{self, Chosen, Edit, Whole};
use crate::families::expiry::Form;
use crate::families::geo::search::Form::{Radius, RadiusByMember, Search, SearchAndStore};
use crate::families::list::End::{Left, Right};
use crate::families::sets::Combination::{Difference, Intersection, Union};
use crate::families::sorted::combine::{Use, combine};
use crate::families::sorted::ranges::{self, By};
use crate::{events, families::*};

const NO_KEYS: Keys = Keys::None;
const ONE: Keys = Keys::ONE;
const TWO: Keys = Keys::Range { first: 1, last: 2, step: 1 };
const SECOND: Keys = Keys::Range { first: 2, last: 2, step: 1 };
const ALL_BUT_LAST: Keys = Keys::Range { first: 1, last: -2, step: 1 };
const FROM_SECOND: Keys = Keys::Range { first: 2, last: -1, step: 1 };
const ALL: Keys = Keys::ALL;
const PAIRS: Keys = Keys::Range { first: 1, last: -1, step: 2 };
const EVERY: usize = usize::MAX;
const LAST: usize = 0;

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

    const fn blocking(self, blocks: Blocks) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    const fn announcing(self, announces: Announces) -> Self {
        Self { announces, ..self }
    }

    const fn writing_no_key(self) -> Self {
        Self { writes_no_key: true, ..self }
    }
}

#[rustfmt::skip]
pub static FAMILIES: &[(&str, &[Command])] = &[
    ("Strings", &[
        write("append", 3, ONE, Draft(strings::append), "key value"),
        write("decr", 2, ONE, Draft(strings::decr), "key").announcing(Edit("incrby")),
        write("decrby", 3, ONE, Draft(strings::decr), "key decrement").announcing(Edit("incrby")),
        write("delifeq", 3, ONE, Draft(strings::delifeq), "key value").announcing(Edit("")),
        read("get", 2, ONE, Draft(strings::get), "key").plain_if(|_| true),
        write("getdel", 2, ONE, Draft(strings::getdel), "key").announcing(Edit("")),
        write("getex", -2, ONE, Draft(strings::getex), "key [EX s|PX ms|EXAT s|PXAT ms|PERSIST]").announcing(Chosen(events::new_ttl)),
        read("getrange", 4, ONE, Draft(strings::getrange), "key start end"),
        write("getset", 3, ONE, Draft(strings::getset), "key value").announcing(Chosen(events::set)),
        write("incr", 2, ONE, Draft(strings::incr), "key").announcing(Edit("incrby")),
        write("incrby", 3, ONE, Draft(strings::incr), "key increment").announcing(Edit("incrby")),
        write("incrbyfloat", 3, ONE, Draft(strings::incrbyfloat), "key increment"),
        read("lcs", -3, TWO, Draft(lcs::lcs), "key key [LEN] [IDX] [MINMATCHLEN n] [WITHMATCHLEN]"),
        read("mget", -2, ALL, Draft(strings::mget), "key ...").plain_if(|_| true),
        write("mset", -3, PAIRS, Draft(strings::mset), "key value ...").plain_if(|_| true).announcing(Chosen(events::set)),
        write("msetex", -4, counted(1, 2), Draft(strings::msetex), "numkeys key value ... [NX|XX] [EX s|PX ms|EXAT s|PXAT ms|KEEPTTL]").announcing(Chosen(events::set)),
        write("msetnx", -3, PAIRS, Draft(strings::msetnx), "key value ...").announcing(Chosen(events::set)),
        write("psetex", 4, ONE, Draft(|d, c| strings::setex(d, c, Form::PX)), "key ms value").plain_if(|_| true).announcing(Chosen(events::set)),
        write("set", -3, ONE, Draft(strings::set), "key value [NX|XX|IFEQ old] [GET] [EX s|PX ms|EXAT s|PXAT ms|KEEPTTL]").plain_if(strings::only_overwrites).announcing(Chosen(events::set)),
        write("setex", 4, ONE, Draft(|d, c| strings::setex(d, c, Form::EX)), "key seconds value").plain_if(|_| true).announcing(Chosen(events::set)),
        write("setnx", 3, ONE, Draft(strings::setnx), "key value").announcing(Chosen(events::set)),
        write("setrange", 4, ONE, Draft(strings::setrange), "key offset value"),
        read("strlen", 2, ONE, Draft(strings::strlen), "key"),
        read("substr", 4, ONE, Draft(strings::getrange), "key start end"),
    ]),
    ("Bitmaps", &[
        read("bitcount", -2, ONE, Draft(bits::bitcount), "key [start [end [BYTE|BIT]]]"),
        write("bitfield", -2, ONE, Draft(|d, c| bits::bitfield(d, c, true)), "key [GET type offset|SET type offset value|INCRBY type offset increment|OVERFLOW WRAP|SAT|FAIL] ...").announcing(Edit("setbit")),
        read("bitfield_ro", -2, ONE, Draft(|d, c| bits::bitfield(d, c, false)), "key [GET type offset] ..."),
        write("bitop", -4, FROM_SECOND, Draft(bits::bitop), "AND|OR|XOR|NOT target key ...").announcing(Whole("set")),
        read("bitpos", -3, ONE, Draft(bits::bitpos), "key bit [start [end [BYTE|BIT]]]"),
        read("getbit", 3, ONE, Draft(bits::getbit), "key offset"),
        write("setbit", 4, ONE, Draft(bits::setbit), "key offset bit"),
    ]),
    ("HyperLogLogs", &[
        write("pfadd", -2, ONE, Draft(hyperloglog::pfadd), "key [item ...]"),
        read("pfcount", -2, ALL, Draft(hyperloglog::pfcount), "key ..."),
        write("pfmerge", -2, ALL, Draft(hyperloglog::pfmerge), "target [key ...]").announcing(Edit("pfadd")),
    ]),
    ("Keys", &[
        write("copy", -3, TWO, Draft(keys::copy), "source target [DB n] [REPLACE]").announcing(Whole("copy_to")),
        read("dbsize", 1, NO_KEYS, Draft(keyspace::dbsize), ""),
        write("del", -2, ALL, Draft(keys::del), "key ...").announcing(Edit("")),
        read("exists", -2, ALL, Draft(keys::exists), "key ..."),
        write("expire", -3, ONE, Draft(|d, c| expiry::expire(d, c, Form::EX)), "key seconds [NX|XX|GT|LT]").announcing(Chosen(events::new_ttl)),
        write("expireat", -3, ONE, Draft(|d, c| expiry::expire(d, c, Form::EXAT)), "key unix-seconds [NX|XX|GT|LT]").announcing(Chosen(events::new_ttl)),
        read("expiretime", 2, ONE, Draft(|d, c| expiry::ttl(d, c, Form::EXAT)), "key"),
        write("flushall", -1, NO_KEYS, Draft(keyspace::flushall), "[ASYNC|SYNC]"),
        write("flushdb", -1, NO_KEYS, Draft(keyspace::flushdb), "[ASYNC|SYNC]"),
        read("keys", 2, NO_KEYS, Draft(keyspace::keys), "pattern"),
        write("move", 3, ONE, Draft(keys::move_to_database), "key db").announcing(Chosen(events::move_to_database)),
        read("object", -2, SECOND, Draft(keys::object), "ENCODING|REFCOUNT key").with_subcommands(&[("encoding", 3), ("freq", 3), ("idletime", 3), ("refcount", 3)]),
        write("persist", 2, ONE, Draft(expiry::persist), "key"),
        write("pexpire", -3, ONE, Draft(|d, c| expiry::expire(d, c, Form::PX)), "key ms [NX|XX|GT|LT]").announcing(Chosen(events::new_ttl)),
        write("pexpireat", -3, ONE, Draft(|d, c| expiry::expire(d, c, Form::PXAT)), "key unix-ms [NX|XX|GT|LT]").announcing(Chosen(events::new_ttl)),
        read("pexpiretime", 2, ONE, Draft(|d, c| expiry::ttl(d, c, Form::PXAT)), "key"),
        read("pttl", 2, ONE, Draft(|d, c| expiry::ttl(d, c, Form::PX)), "key"),
        read("randomkey", 1, NO_KEYS, Draft(keyspace::randomkey), ""),
        write("rename", 3, TWO, Draft(keys::rename), "key newkey").announcing(Chosen(events::rename)),
        write("renamenx", 3, TWO, Draft(keys::renamenx), "key newkey").announcing(Chosen(events::rename)),
        read("scan", -2, NO_KEYS, Draft(keyspace::scan), "cursor [MATCH pattern] [COUNT n] [TYPE type]"),
        write("sort", -2, ONE, Draft(|d, c| sort::sort(d, c, true)), "key [BY pattern] [LIMIT offset count] [GET pattern ...] [ASC|DESC] [ALPHA] [STORE target]").announcing(Whole("sortstore")),
        read("sort_ro", -2, ONE, Draft(|d, c| sort::sort(d, c, false)), "key [BY pattern] [LIMIT offset count] [GET pattern ...] [ASC|DESC] [ALPHA]"),
        read("touch", -2, ALL, Draft(keys::exists), "key ..."),
        read("ttl", 2, ONE, Draft(|d, c| expiry::ttl(d, c, Form::EX)), "key"),
        read("type", 2, ONE, Draft(keys::kind), "key"),
        write("unlink", -2, ALL, Draft(keys::del), "key ...").announcing(Edit("")),
    ]),
    ("Hashes", &[
        write("hdel", -3, ONE, Draft(hashes::hdel), "key field ..."),
        read("hexists", 3, ONE, Draft(hashes::hexists), "key field"),
        write("hexpire", -6, ONE, Draft(|d, c| field_expiry::expire(d, c, Form::EX)), "key seconds [NX|XX|GT|LT] FIELDS numfields field ...").announcing(Edit("")),
        write("hexpireat", -6, ONE, Draft(|d, c| field_expiry::expire(d, c, Form::EXAT)), "key unix-seconds [NX|XX|GT|LT] FIELDS numfields field ...").announcing(Edit("")),
        read("hexpiretime", -5, ONE, Draft(|d, c| field_expiry::ttl(d, c, Form::EXAT)), "key FIELDS numfields field ..."),
        read("hget", 3, ONE, Draft(hashes::hget), "key field"),
        read("hgetall", 2, ONE, Draft(hashes::hgetall), "key"),
        write("hgetdel", -5, ONE, Draft(hashes::hgetdel), "key FIELDS numfields field ...").announcing(Edit("hdel")),
        write("hgetex", -5, ONE, Draft(field_expiry::hgetex), "key [EX s|PX ms|EXAT s|PXAT ms|PERSIST] FIELDS numfields field ...").announcing(Edit("")),
        write("hincrby", 4, ONE, Draft(hashes::hincrby), "key field increment"),
        write("hincrbyfloat", 4, ONE, Draft(hashes::hincrbyfloat), "key field increment"),
        read("hkeys", 2, ONE, Draft(hashes::hkeys), "key"),
        read("hlen", 2, ONE, Draft(hashes::hlen), "key"),
        read("hmget", -3, ONE, Draft(hashes::hmget), "key field ..."),
        write("hmset", -4, ONE, Draft(hashes::hmset), "key field value ...").announcing(Edit("hset")),
        write("hpersist", -5, ONE, Draft(field_expiry::hpersist), "key FIELDS numfields field ...").announcing(Edit("")),
        write("hpexpire", -6, ONE, Draft(|d, c| field_expiry::expire(d, c, Form::PX)), "key ms [NX|XX|GT|LT] FIELDS numfields field ...").announcing(Edit("")),
        write("hpexpireat", -6, ONE, Draft(|d, c| field_expiry::expire(d, c, Form::PXAT)), "key unix-ms [NX|XX|GT|LT] FIELDS numfields field ...").announcing(Edit("")),
        read("hpexpiretime", -5, ONE, Draft(|d, c| field_expiry::ttl(d, c, Form::PXAT)), "key FIELDS numfields field ..."),
        read("hpttl", -5, ONE, Draft(|d, c| field_expiry::ttl(d, c, Form::PX)), "key FIELDS numfields field ..."),
        read("hrandfield", -2, ONE, Draft(hashes::hrandfield), "key [count [WITHVALUES]]"),
        read("hscan", -3, ONE, Draft(hashes::hscan), "key cursor [MATCH pattern] [COUNT n] [NOVALUES]"),
        write("hset", -4, ONE, Draft(hashes::hset), "key field value ..."),
        write("hsetex", -6, ONE, Draft(field_expiry::hsetex), "key [NX|XX] [FNX|FXX] [EX s|PX ms|EXAT s|PXAT ms|KEEPTTL] FIELDS numfields field value ...").announcing(Edit("hset")),
        write("hsetnx", 4, ONE, Draft(hashes::hsetnx), "key field value").announcing(Edit("hset")),
        read("hstrlen", 3, ONE, Draft(hashes::hstrlen), "key field"),
        read("httl", -5, ONE, Draft(|d, c| field_expiry::ttl(d, c, Form::EX)), "key FIELDS numfields field ..."),
        read("hvals", 2, ONE, Draft(hashes::hvals), "key"),
    ]),
    ("Sets", &[
        write("sadd", -3, ONE, Draft(sets::sadd), "key member ..."),
        read("scard", 2, ONE, Draft(sets::scard), "key"),
        read("sdiff", -2, ALL, Draft(|d, c| sets::combined(d, c, Difference)), "key ..."),
        write("sdiffstore", -3, ALL, Draft(|d, c| sets::store_combined(d, c, Difference)), "target key ...").announcing(Whole("sdiffstore")),
        read("sinter", -2, ALL, Draft(|d, c| sets::combined(d, c, Intersection)), "key ..."),
        read("sintercard", -3, counted(1, 1), Draft(sets::sintercard), "numkeys key ... [LIMIT n]"),
        write("sinterstore", -3, ALL, Draft(|d, c| sets::store_combined(d, c, Intersection)), "target key ...").announcing(Whole("sinterstore")),
        read("sismember", 3, ONE, Draft(sets::sismember), "key member"),
        read("smembers", 2, ONE, Draft(sets::smembers), "key"),
        read("smismember", -3, ONE, Draft(sets::smismember), "key member ..."),
        write("smove", 4, TWO, Draft(sets::smove), "source target member").announcing(Chosen(events::smove)),
        write("spop", -2, ONE, Draft(sets::spop), "key [count]"),
        read("srandmember", -2, ONE, Draft(sets::srandmember), "key [count]"),
        write("srem", -3, ONE, Draft(sets::srem), "key member ..."),
        read("sscan", -3, ONE, Draft(sets::sscan), "key cursor [MATCH pattern] [COUNT n]"),
        read("sunion", -2, ALL, Draft(|d, c| sets::combined(d, c, Union)), "key ..."),
        write("sunionstore", -3, ALL, Draft(|d, c| sets::store_combined(d, c, Union)), "target key ...").announcing(Whole("sunionstore")),
    ]),
    ("Lists", &[
        write("blmove", 6, TWO, Draft(lists::lmove), "source target LEFT|RIGHT LEFT|RIGHT timeout").blocking(|c| blocking::on(c, List, 1, LAST)).announcing(Chosen(events::lmove)),
        write("blmpop", -5, counted(2, 1), Draft(|d, c| lists::pop_many(d, c, 2)), "timeout numkeys key ... LEFT|RIGHT [COUNT n]").blocking(|c| blocking::on(c, List, EVERY, 1)).announcing(Chosen(events::pop_many)),
        write("blpop", -3, ALL_BUT_LAST, Draft(|d, c| lists::blocking_pop(d, c, Left)), "key ... timeout").blocking(|c| blocking::on(c, List, EVERY, LAST)).announcing(Edit("lpop")),
        write("brpop", -3, ALL_BUT_LAST, Draft(|d, c| lists::blocking_pop(d, c, Right)), "key ... timeout").blocking(|c| blocking::on(c, List, EVERY, LAST)).announcing(Edit("rpop")),
        write("brpoplpush", 4, TWO, Draft(lists::rpoplpush), "source target timeout").blocking(|c| blocking::on(c, List, 1, LAST)).announcing(Chosen(events::lmove)),
        read("lindex", 3, ONE, Draft(lists::lindex), "key index"),
        write("linsert", 5, ONE, Draft(lists::linsert), "key BEFORE|AFTER pivot item"),
        read("llen", 2, ONE, Draft(lists::llen), "key"),
        write("lmove", 5, TWO, Draft(lists::lmove), "source target LEFT|RIGHT LEFT|RIGHT").announcing(Chosen(events::lmove)),
        write("lmpop", -4, counted(1, 1), Draft(|d, c| lists::pop_many(d, c, 1)), "numkeys key ... LEFT|RIGHT [COUNT n]").announcing(Chosen(events::pop_many)),
        write("lpop", -2, ONE, Draft(|d, c| lists::pop(d, c, Left)), "key [count]"),
        read("lpos", -3, ONE, Draft(lists::lpos), "key item [RANK n] [COUNT n] [MAXLEN n]"),
        write("lpush", -3, ONE, Draft(|d, c| lists::push(d, c, Left)), "key item ..."),
        write("lpushx", -3, ONE, Draft(|d, c| lists::push_if_present(d, c, Left)), "key item ...").announcing(Edit("lpush")),
        read("lrange", 4, ONE, Draft(lists::lrange), "key start stop"),
        write("lrem", 4, ONE, Draft(lists::lrem), "key count item"),
        write("lset", 4, ONE, Draft(lists::lset), "key index item"),
        write("ltrim", 4, ONE, Draft(lists::ltrim), "key start stop"),
        write("rpop", -2, ONE, Draft(|d, c| lists::pop(d, c, Right)), "key [count]"),
        write("rpoplpush", 3, TWO, Draft(lists::rpoplpush), "source target").announcing(Chosen(events::lmove)),
        write("rpush", -3, ONE, Draft(|d, c| lists::push(d, c, Right)), "key item ..."),
        write("rpushx", -3, ONE, Draft(|d, c| lists::push_if_present(d, c, Right)), "key item ...").announcing(Edit("rpush")),
    ]),
    ("Sorted sets", &[
        write("bzmpop", -5, counted(2, 1), Draft(|d, c| sorted::pop_many(d, c, 2)), "timeout numkeys key ... MIN|MAX [COUNT n]").blocking(|c| blocking::on(c, SortedSet, EVERY, 1)).announcing(Chosen(events::pop_many)),
        write("bzpopmax", -3, ALL_BUT_LAST, Draft(|d, c| sorted::blocking_pop(d, c, Right)), "key ... timeout").blocking(|c| blocking::on(c, SortedSet, EVERY, LAST)).announcing(Edit("zpopmax")),
        write("bzpopmin", -3, ALL_BUT_LAST, Draft(|d, c| sorted::blocking_pop(d, c, Left)), "key ... timeout").blocking(|c| blocking::on(c, SortedSet, EVERY, LAST)).announcing(Edit("zpopmin")),
        write("zadd", -4, ONE, Draft(sorted::zadd), "key [NX|XX] [GT|LT] [CH] [INCR] score member ...").announcing(Chosen(events::zadd)),
        read("zcard", 2, ONE, Draft(sorted::zcard), "key"),
        read("zcount", 4, ONE, Draft(|d, c| ranges::count(d, c, By::Score)), "key min max"),
        read("zdiff", -3, counted(1, 1), Draft(|d, c| combine(d, c, Difference, Use::Reply)), "numkeys key ... [WITHSCORES]"),
        write("zdiffstore", -4, Keys::TargetAndCounted, Draft(|d, c| combine(d, c, Difference, Use::Store)), "target numkeys key ...").announcing(Whole("zdiffstore")),
        write("zincrby", 4, ONE, Draft(sorted::zincrby), "key increment member").announcing(Edit("zincr")),
        read("zinter", -3, counted(1, 1), Draft(|d, c| combine(d, c, Intersection, Use::Reply)), "numkeys key ... [WEIGHTS weight ...] [AGGREGATE SUM|MIN|MAX] [WITHSCORES]"),
        read("zintercard", -3, counted(1, 1), Draft(|d, c| combine(d, c, Intersection, Use::Count)), "numkeys key ... [LIMIT n]"),
        write("zinterstore", -4, Keys::TargetAndCounted, Draft(|d, c| combine(d, c, Intersection, Use::Store)), "target numkeys key ... [WEIGHTS weight ...] [AGGREGATE SUM|MIN|MAX]").announcing(Whole("zinterstore")),
        read("zlexcount", 4, ONE, Draft(|d, c| ranges::count(d, c, By::Lex)), "key min max"),
        write("zmpop", -4, counted(1, 1), Draft(|d, c| sorted::pop_many(d, c, 1)), "numkeys key ... MIN|MAX [COUNT n]").announcing(Chosen(events::pop_many)),
        read("zmscore", -3, ONE, Draft(sorted::zmscore), "key member ..."),
        write("zpopmax", -2, ONE, Draft(|d, c| sorted::pop(d, c, Right)), "key [count]"),
        write("zpopmin", -2, ONE, Draft(|d, c| sorted::pop(d, c, Left)), "key [count]"),
        read("zrandmember", -2, ONE, Draft(sorted::zrandmember), "key [count [WITHSCORES]]"),
        read("zrange", -4, ONE, Draft(ranges::zrange), "key start stop [BYSCORE|BYLEX] [REV] [LIMIT offset count] [WITHSCORES]"),
        read("zrangebylex", -4, ONE, Draft(|d, c| ranges::range(d, c, By::Lex, Left)), "key min max [LIMIT offset count]"),
        read("zrangebyscore", -4, ONE, Draft(|d, c| ranges::range(d, c, By::Score, Left)), "key min max [WITHSCORES] [LIMIT offset count]"),
        write("zrangestore", -5, TWO, Draft(ranges::zrangestore), "target key start stop [BYSCORE|BYLEX] [REV] [LIMIT offset count]").announcing(Whole("zrangestore")),
        read("zrank", -3, ONE, Draft(|d, c| sorted::rank(d, c, Left)), "key member [WITHSCORE]"),
        write("zrem", -3, ONE, Draft(sorted::zrem), "key member ..."),
        write("zremrangebylex", 4, ONE, Draft(|d, c| ranges::remove(d, c, By::Lex)), "key min max"),
        write("zremrangebyrank", 4, ONE, Draft(|d, c| ranges::remove(d, c, By::Rank)), "key start stop"),
        write("zremrangebyscore", 4, ONE, Draft(|d, c| ranges::remove(d, c, By::Score)), "key min max"),
        read("zrevrange", -4, ONE, Draft(|d, c| ranges::range(d, c, By::Rank, Right)), "key start stop [WITHSCORES]"),
        read("zrevrangebylex", -4, ONE, Draft(|d, c| ranges::range(d, c, By::Lex, Right)), "key max min [LIMIT offset count]"),
        read("zrevrangebyscore", -4, ONE, Draft(|d, c| ranges::range(d, c, By::Score, Right)), "key max min [WITHSCORES] [LIMIT offset count]"),
        read("zrevrank", -3, ONE, Draft(|d, c| sorted::rank(d, c, Right)), "key member [WITHSCORE]"),
        read("zscan", -3, ONE, Draft(sorted::zscan), "key cursor [MATCH pattern] [COUNT n] [NOSCORES]"),
        read("zscore", 3, ONE, Draft(sorted::zscore), "key member"),
        read("zunion", -3, counted(1, 1), Draft(|d, c| combine(d, c, Union, Use::Reply)), "numkeys key ... [WEIGHTS weight ...] [AGGREGATE SUM|MIN|MAX] [WITHSCORES]"),
        write("zunionstore", -4, Keys::TargetAndCounted, Draft(|d, c| combine(d, c, Union, Use::Store)), "target numkeys key ... [WEIGHTS weight ...] [AGGREGATE SUM|MIN|MAX]").announcing(Whole("zunionstore")),
    ]),
    ("Places", &[
        write("geoadd", -5, ONE, Draft(geo::geoadd), "key [NX|XX] [CH] longitude latitude member ...").announcing(Edit("zadd")),
        read("geodist", -4, ONE, Draft(geo::geodist), "key member member [M|KM|FT|MI]"),
        read("geohash", -2, ONE, Draft(geo::geohash), "key [member ...]"),
        read("geopos", -2, ONE, Draft(geo::geopos), "key [member ...]"),
        write("georadius", -6, ONE, Draft(|d, c| geo::search::search(d, c, Radius { may_store: true })), "key longitude latitude radius unit [WITHCOORD] [WITHDIST] [WITHHASH] [ASC|DESC] [COUNT n [ANY]] [STORE key|STOREDIST key]").announcing(Whole("georadiusstore")),
        read("georadius_ro", -6, ONE, Draft(|d, c| geo::search::search(d, c, Radius { may_store: false })), "key longitude latitude radius unit [WITHCOORD] [WITHDIST] [WITHHASH] [ASC|DESC] [COUNT n [ANY]]"),
        write("georadiusbymember", -5, ONE, Draft(|d, c| geo::search::search(d, c, RadiusByMember { may_store: true })), "key member radius unit [WITHCOORD] [WITHDIST] [WITHHASH] [ASC|DESC] [COUNT n [ANY]] [STORE key|STOREDIST key]").announcing(Whole("georadiusstore")),
        read("georadiusbymember_ro", -5, ONE, Draft(|d, c| geo::search::search(d, c, RadiusByMember { may_store: false })), "key member radius unit [WITHCOORD] [WITHDIST] [WITHHASH] [ASC|DESC] [COUNT n [ANY]]"),
        read("geosearch", -7, ONE, Draft(|d, c| geo::search::search(d, c, Search)), "key FROMMEMBER member|FROMLONLAT longitude latitude BYRADIUS radius unit|BYBOX width height unit [ASC|DESC] [COUNT n [ANY]] [WITHCOORD] [WITHDIST] [WITHHASH]"),
        write("geosearchstore", -8, TWO, Draft(|d, c| geo::search::search(d, c, SearchAndStore)), "target key FROMMEMBER member|FROMLONLAT longitude latitude BYRADIUS radius unit|BYBOX width height unit [ASC|DESC] [COUNT n [ANY]] [STOREDIST]").announcing(Whole("geosearchstore")),
    ]),
    ("Streams", &[
        write("xack", -4, ONE, Draft(streams::pending::xack), "key group id ...").announcing(Edit("")),
        write("xadd", -5, ONE, Draft(streams::xadd), "key [NOMKSTREAM] [MAXLEN|MINID [=|~] threshold [LIMIT n]] *|id field value ..."),
        write("xautoclaim", -6, ONE, Draft(streams::pending::xautoclaim), "key group consumer min-idle-ms start [COUNT n] [JUSTID]").announcing(Edit("")),
        write("xclaim", -6, ONE, Draft(streams::pending::xclaim), "key group consumer min-idle-ms id ... [IDLE ms] [TIME unix-ms] [RETRYCOUNT n] [FORCE] [JUSTID] [LASTID id]").announcing(Edit("")),
        write("xdel", -3, ONE, Draft(streams::xdel), "key id ..."),
        write("xgroup", -2, SECOND, Draft(streams::groups::xgroup), "CREATE key group id [MKSTREAM] [ENTRIESREAD n]|SETID key group id [ENTRIESREAD n]|DESTROY key group|CREATECONSUMER key group consumer|DELCONSUMER key group consumer").with_subcommands(&[("create", -5), ("createconsumer", 5), ("delconsumer", 5), ("destroy", 4), ("setid", -5)]).announcing(Chosen(events::xgroup)),
        read("xinfo", -2, SECOND, Draft(streams::info::xinfo), "STREAM key [FULL [COUNT n]]|GROUPS key|CONSUMERS key group").with_subcommands(&[("consumers", 4), ("groups", 3), ("stream", -3)]),
        read("xlen", 2, ONE, Draft(streams::xlen), "key"),
        read("xpending", -3, ONE, Draft(streams::pending::xpending), "key group [[IDLE ms] start end count [consumer]]"),
        read("xrange", -4, ONE, Draft(|d, c| streams::range(d, c, Left)), "key start end [COUNT n]"),
        read("xread", -4, Keys::Streams, Draft(|d, c| streams::read::read(d, c, false)), "[COUNT n] [BLOCK ms] STREAMS key ... id ...").blocking(streams::read::blocks),
        write("xreadgroup", -7, Keys::Streams, Draft(|d, c| streams::read::read(d, c, true)), "GROUP group consumer [COUNT n] [BLOCK ms] [NOACK] STREAMS key ... id ...").blocking(streams::read::blocks).announcing(Edit("")),
        read("xrevrange", -4, ONE, Draft(|d, c| streams::range(d, c, Right)), "key end start [COUNT n]"),
        write("xsetid", -3, ONE, Draft(streams::xsetid), "key id [ENTRIESADDED n] [MAXDELETEDID id]"),
        write("xtrim", -4, ONE, Draft(streams::xtrim), "key MAXLEN|MINID [=|~] threshold [LIMIT n]"),
    ]),
    ("Scripts", &[
        write("eval", -3, counted(2, 1), Script(Named::Source), "script numkeys [key ...] [arg ...]"),
        read("eval_ro", -3, counted(2, 1), Script(Named::Source), "script numkeys [key ...] [arg ...]"),
        write("evalsha", -3, counted(2, 1), Script(Named::Sha1), "sha1 numkeys [key ...] [arg ...]"),
        read("evalsha_ro", -3, counted(2, 1), Script(Named::Sha1), "sha1 numkeys [key ...] [arg ...]"),
        write("fcall", -3, counted(2, 1), Script(Named::Function), "function numkeys [key ...] [arg ...]"),
        read("fcall_ro", -3, counted(2, 1), Script(Named::Function), "function numkeys [key ...] [arg ...]"),
    ]),
    ("Pub/sub", &[
        write("publish", 3, NO_KEYS, Draft(|d, c| others::publish(d, c, false)), "channel message").writing_no_key(),
        write("spublish", 3, NO_KEYS, Draft(|d, c| others::publish(d, c, true)), "channel message").writing_no_key(),
    ]),
    ("Filters", &[
        write("bf.add", 3, ONE, Draft(filters::add), "key item").announcing(Edit("bloom.add")),
        read("bf.card", 2, ONE, Draft(filters::card), "key"),
        read("bf.exists", 3, ONE, Draft(filters::exists), "key item"),
        read("bf.info", -2, ONE, Draft(filters::info), "key [CAPACITY|SIZE|FILTERS|ITEMS|ERROR|EXPANSION]"),
        write("bf.insert", -2, ONE, Draft(filters::insert), "key [CAPACITY n] [ERROR rate] [EXPANSION n] [NOCREATE] [NONSCALING] [ITEMS item ...]").announcing(Edit("bloom.add")),
        write("bf.madd", -3, ONE, Draft(filters::madd), "key item ...").announcing(Edit("bloom.add")),
        read("bf.mexists", -3, ONE, Draft(filters::mexists), "key item ..."),
        write("bf.reserve", -4, ONE, Draft(filters::reserve), "key error-rate capacity [EXPANSION n|NONSCALING]").announcing(Edit("bloom.reserve")),
        write("rk.bfdel", 2, ONE, Draft(filters::delete), "name").announcing(Edit("")),
    ]),
    ("Locks", &[
        read("rk.fence", 3, ONE, Draft(others::fence), "name token"),
    ]),
    ("Connection", &[
        any("echo", 2, Draft(|_, c| others::pong(c)), "message"),
        any("info", -1, Draft(others::info), "[section ...]"),
        any("ping", -1, Draft(|_, c| others::pong(c)), "[message]"),
        any("time", 1, Draft(others::time), ""),
    ]),
];
