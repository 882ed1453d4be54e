//! The port's own commands: each one's right, name, arity, keys, function and syntax.

use ringkeep_commands::families::keyspace::database;
use ringkeep_commands::table::{self, Command, Keys};
use ringkeep_proto::v1::Level;

use super::InMulti::{self, After, Control, Solo, Within};
use super::Run::{self, Later, Now, Passing, Waiting};
use super::{OnCall, Row, Selects};
use crate::call::namespace_named;
use crate::commands::*;
use crate::hub::By;

const NO_KEYS: Keys = Keys::None;
const ONE: Keys = Keys::ONE;
const SECOND: Keys = Keys::Range { first: 2, last: 2, step: 1 };
const ALL: Keys = Keys::ALL;

/// A row of the port's takes the place of one with its name.
pub fn all() -> Vec<Row> {
    let in_family =
        |(family, rows): (_, Vec<Row>)| rows.into_iter().map(move |row| Row { family, ..row });
    let own: Vec<_> = families().into_iter().flat_map(in_family).collect();
    let mut rows: Vec<_> = table::all()
        .filter(|(_, command)| own.iter().all(|row| row.command.name != command.name))
        .map(|(family, command)| Row { family, ..row(*command, Run::Draft) })
        .collect();
    rows.extend(own);
    let place = |row: &Row| FAMILIES.iter().position(|&family| family == row.family);
    rows.sort_by_key(|row| (place(row).expect("each family is listed"), row.command.name));
    rows.iter_mut().enumerate().for_each(|(number, row)| row.number = number);
    rows
}

/// In the manual's order.
const FAMILIES: [&str; 18] = [
    "Strings",
    "Bitmaps",
    "HyperLogLogs",
    "Keys",
    "Hashes",
    "Sets",
    "Lists",
    "Sorted sets",
    "Places",
    "Streams",
    "Transactions",
    "Scripts",
    "Pub/sub",
    "Filters",
    "Locks",
    "Caching",
    "Connection",
    "Server",
];

fn row(command: Command, run: Run) -> Row {
    let is_on_draft = !matches!(command.run, table::Run::Port);
    Row {
        number: 0,
        family: "",
        command,
        run,
        in_multi: if is_on_draft { Within } else { After },
        in_batch: None,
        needs_shards: command.level > Level::None && !matches!(run, Now(_)),
        ends_waits: false,
        needs_login: true,
        is_for_listeners: false,
        selects: None,
        has_secrets: false,
    }
}

fn any(name: &'static str, arity: i32, keys: Keys, run: Run, syntax: &'static str) -> Row {
    row(Command::new(Level::None, name, arity, keys, table::Run::Port, syntax), run)
}

fn read(name: &'static str, arity: i32, keys: Keys, run: Run, syntax: &'static str) -> Row {
    row(Command::new(Level::Read, name, arity, keys, table::Run::Port, syntax), run)
}

fn write(name: &'static str, arity: i32, keys: Keys, run: Run, syntax: &'static str) -> Row {
    row(Command::new(Level::Write, name, arity, keys, table::Run::Port, syntax), run)
}

/// A command that runs on a draft only in `MULTI` and scripts.
fn by_itself(name: &str, run: Run) -> Row {
    row(*table::find(name.as_bytes()).expect("it is in the table"), run)
}

impl Row {
    fn batching(self, run: OnCall) -> Self {
        Self { in_batch: Some(run), ..self.at(Solo) }
    }

    fn on_shards(self) -> Self {
        Self { needs_shards: true, ..self }
    }

    fn off_shards(self) -> Self {
        Self { needs_shards: false, ..self }
    }

    fn with_secrets(self) -> Self {
        Self { has_secrets: true, ..self }
    }

    fn ending_waits(self) -> Self {
        Self { ends_waits: true, ..self }
    }

    fn without_login(self) -> Self {
        Self { needs_login: false, ..self }
    }

    fn for_listeners(self) -> Self {
        Self { is_for_listeners: true, ..self }
    }

    fn selecting(self, selects: Selects) -> Self {
        Self { selects: Some(selects), ..self }
    }

    fn with_subcommands(self, all: &'static [(&'static str, i32)]) -> Self {
        Self { command: self.command.with_subcommands(all), ..self }
    }

    fn at(self, in_multi: InMulti) -> Self {
        Self { in_multi, ..self }
    }
}

#[rustfmt::skip]
fn families() -> Vec<(&'static str, Vec<Row>)> { vec![
    ("Keys", vec![
        by_itself("dbsize", Later(keyspace::dbsize)),
        by_itself("keys", Later(keyspace::keys)),
        by_itself("randomkey", Later(keyspace::randomkey)),
        by_itself("scan", Later(keyspace::scan)),
    ]),
    ("Transactions", vec![
        any("discard", 1, NO_KEYS, Now(multi::discard), "").at(Control),
        any("exec", 1, NO_KEYS, Later(multi::exec), "").at(Control).on_shards(),
        any("multi", 1, NO_KEYS, Now(multi::multi), "").at(Solo),
        any("unwatch", 1, NO_KEYS, Now(multi::unwatch), ""),
        read("watch", -2, ALL, Later(multi::watch), "key ...").at(Solo),
    ]),
    ("Scripts", vec![
        read("function", -2, NO_KEYS, Later(functions::function), "LOAD [REPLACE] code|DELETE library|LIST [LIBRARYNAME pattern] [WITHCODE]|FLUSH|DUMP|RESTORE payload [FLUSH|APPEND|REPLACE]|STATS|KILL"),
        read("script", -2, NO_KEYS, Later(scripts::script), "LOAD script|EXISTS sha1 ...|FLUSH|KILL"),
    ]),
    ("Pub/sub", vec![
        read("psubscribe", -2, NO_KEYS, Later(|s, c| pubsub::subscribe(s, c, By::Pattern)), "pattern ...").at(Solo).for_listeners().off_shards(),
        by_itself("publish", Later(|_, c| pubsub::publish(c, false))).at(After),
        read("pubsub", -2, NO_KEYS, Later(pubsub::pubsub), "CHANNELS [pattern]|NUMSUB [channel ...]|NUMPAT|SHARDCHANNELS [pattern]|SHARDNUMSUB [channel ...]").with_subcommands(&[("channels", -2), ("numpat", 2), ("numsub", -2), ("shardchannels", -2), ("shardnumsub", -2)]),
        by_itself("spublish", Later(|_, c| pubsub::publish(c, true))).at(After),
        read("ssubscribe", -2, ALL, Later(|s, c| pubsub::subscribe(s, c, By::Shard)), "channel ...").at(Solo).for_listeners().off_shards(),
        any("sunsubscribe", -1, NO_KEYS, Now(|s, c| pubsub::unsubscribe(s, c, By::Shard)), "[channel ...]").at(Solo).for_listeners(),
        any("punsubscribe", -1, NO_KEYS, Now(|s, c| pubsub::unsubscribe(s, c, By::Pattern)), "[pattern ...]").at(Solo).for_listeners(),
        read("subscribe", -2, NO_KEYS, Later(|s, c| pubsub::subscribe(s, c, By::Channel)), "channel ...").at(Solo).for_listeners().off_shards(),
        any("unsubscribe", -1, NO_KEYS, Now(|s, c| pubsub::unsubscribe(s, c, By::Channel)), "[channel ...]").at(Solo).for_listeners(),
    ]),
    ("Filters", vec![
        by_itself("bf.add", Later(filters::add)),
        by_itself("bf.card", Later(filters::card)),
        by_itself("bf.exists", Later(filters::exists)),
        by_itself("bf.info", Later(filters::info)),
        by_itself("bf.madd", Later(filters::madd)),
        by_itself("bf.mexists", Later(filters::mexists)),
        by_itself("bf.reserve", Later(filters::reserve)),
        by_itself("rk.bfdel", Later(filters::delete)),
    ]),
    ("Locks", vec![
        by_itself("rk.fence", Now(locks::fence_alone)),
        write("rk.claim", -3, ONE, Later(|_, c| locks::claim(c)), "name lease [QUEUE] [SHARED] [SIZE n [PERMITS n]] [VALUE value]").batching(locks::claim),
        write("rk.granted", 3, ONE, Waiting(locks::granted), "lease wait-ms").at(Solo),
        write("rk.lease", -3, ONE, Later(|_, c| locks::lease(c)), "name ttl-ms [LABEL label]").batching(locks::lease),
        write("rk.lock", -3, ONE, Waiting(locks::lock), "name ttl-ms [WAIT ms] [SHARED] [SIZE n [PERMITS n]] [VALUE value]").at(Solo),
        read("rk.lockinfo", -2, ONE, Waiting(|_, c, _| locks::describe(c)), "name [WHILE token]").batching(locks::describe),
        write("rk.renew", 2, ONE, Later(|_, c| locks::renew(c)), "lease").batching(locks::renew).ending_waits(),
        write("rk.revoke", 2, ONE, Later(|_, c| locks::revoke(c)), "lease").batching(locks::revoke).ending_waits(),
        write("rk.unlock", 2, ONE, Later(|_, c| locks::unlock(c)), "lease").batching(locks::unlock).ending_waits(),
    ]),
    ("Caching", vec![
        read("rk.await", 2, ONE, Waiting(tickets::await_load), "key").at(Solo),
        any("rk.batch", -2, NO_KEYS, Later(batch::batch), "timeout-ms [count word ...] ...").at(Solo),
        write("rk.extend", 4, ONE, Passing(tickets::extend), "key ticket-or-hold ttl-ms").batching(tickets::extend),
        write("rk.fill", -3, ONE, Passing(tickets::fill), "key ticket [ttl-ms [value [STALE ms]]]").batching(tickets::fill),
        write("rk.filter", -4, SECOND, Later(|_, c| filters::guard(c)), "START name capacity error-rate|ADD name build item ...|FINISH name build|TEST name item").batching(filters::guard),
        write("rk.get", -3, ONE, Waiting(tickets::get), "key ticket-ttl-ms [WAIT ms] [TAG tag] ... [STALE ms] [AHEAD ms] [FILTER namespace name] [REPLACE]").batching(tickets::get_without_waiting),
        write("rk.hold", -3, ONE, Later(|_, c| tickets::hold(c)), "key ttl-ms [TAG tag] ... [REPEAT ms]").batching(tickets::hold),
        write("rk.invalidate", -2, NO_KEYS, Later(|_, c| tickets::invalidate(c)), "KEY key|TAG tag|PREFIX prefix|ALL [REPEAT ms]").batching(tickets::invalidate),
        write("rk.release", -3, ONE, Later(|_, c| tickets::release(c)), "key hold [REPEAT ms] [FILL ttl-ms [value [STALE ms]]]").batching(tickets::release),
    ]),
    ("Connection", vec![
        any("asking", 1, NO_KEYS, Now(connection::ok), ""),
        any("auth", -2, NO_KEYS, Later(connection::auth), "[user] password").at(Solo).without_login().with_secrets(),
        any("client", -2, NO_KEYS, Later(client::client), "ID|INFO|GETNAME|SETNAME name|SETINFO field value|LIST [filter ...]|KILL filter ...|UNBLOCK id [TIMEOUT|ERROR]|REPLY mode|TRACKING mode [option ...]|CACHING choice|TRACKINGINFO|GETREDIR|NO-EVICT mode|CAPA name"),
        any("cluster", -2, NO_KEYS, Later(cluster::cluster), "SLOTS|SHARDS|NODES|INFO|MYID|KEYSLOT key"),
        any("hello", -1, NO_KEYS, Later(connection::hello), "[2|3 [AUTH user password] [SETNAME name]]").at(Solo).without_login().with_secrets(),
        by_itself("ping", Now(connection::ping)).at(After).for_listeners(),
        any("quit", -1, NO_KEYS, Now(connection::quit), "").at(Control).without_login().for_listeners(),
        any("readonly", 1, NO_KEYS, Now(connection::ok), ""),
        any("readwrite", 1, NO_KEYS, Now(connection::ok), ""),
        any("reset", 1, NO_KEYS, Later(connection::reset), "").at(Control).without_login().for_listeners(),
        any("rk.select", 2, NO_KEYS, Now(connection::select), "namespace").selecting(|name, _| namespace_named(name)),
        any("select", 2, NO_KEYS, Now(connection::select), "database").selecting(database),
    ]),
    ("Server", vec![
        any("command", -1, NO_KEYS, Now(command::command), "[COUNT|LIST|INFO name ...|DOCS name ...|GETKEYS command ...]"),
        any("config", -2, NO_KEYS, Later(config::config), "GET pattern ...|SET notify-keyspace-events classes").with_secrets(),
        by_itself("info", Later(info::info)).at(After),
        any("latency", -2, NO_KEYS, Now(slowlog::latency), "LATEST|HISTORY event"),
        read("memory", -2, SECOND, Later(keyspace::memory), "USAGE key [SAMPLES count]").with_subcommands(&[("usage", -3)]),
        row(Command::new(Level::Admin, "monitor", 1, NO_KEYS, table::Run::Port, ""), Now(monitor::monitor)).at(Solo),
        any("role", 1, NO_KEYS, Now(sentinel::role), ""),
        any("sentinel", -2, NO_KEYS, Later(sentinel::sentinel), "GET-MASTER-ADDR-BY-NAME name|MASTER name|MASTERS|REPLICAS name|SLAVES name|SENTINELS name|MYID|MONITOR name|REMOVE name").with_secrets(),
        any("slowlog", -2, NO_KEYS, Now(slowlog::slowlog), "GET [count]|LEN|RESET"),
        any("wait", 3, NO_KEYS, Waiting(replication::wait), "replicas timeout-ms").at(Solo),
        any("waitaof", 4, NO_KEYS, Waiting(replication::waitaof), "local replicas timeout-ms").at(Solo),
    ]),
]}
