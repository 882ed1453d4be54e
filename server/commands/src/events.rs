//! Keyspace notifications: Valkey's classes, and the events that a command's changes come to.
//!
//! Events are logged with the change that they describe, so they happen exactly if it does, and any
//! node can follow them through a failover. Nothing is noted while no class is on.

use std::fmt;

use bytes::Bytes;

use crate::call::{Answer, Call};
use crate::draft::{Draft, Key, Namespace, Publication};
use crate::families::keyspace::number_of;

/// Each bit's letter in `notify-keyspace-events`, in the order that Valkey shows them.
const LETTERS: &str = "g$lshzxetdnKEm";
const ALL_OF_A: &str = "g$lshzxetd";

/// A value of `notify-keyspace-events`.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Classes(pub u32);

/// What one command has done to one key.
pub struct Changed {
    pub key: Key,
    /// `None` if the command has not looked.
    pub was_present: Option<bool>,
    pub is_present: bool,
    pub has_new_ttl: bool,
    /// Those that the command has named itself.
    pub named: Vec<&'static str>,
}

/// A command's events for a key that it changes, with spaces between. `new` and `del` are added.
#[derive(Clone, Copy)]
pub enum Announces {
    /// Even if that empties the key.
    Edit(&'static str),
    /// Only if the key is then present.
    Whole(&'static str),
    Chosen(fn(&Call, &Changed) -> &'static str),
}

impl Classes {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?.replace('A', ALL_OF_A);
        text.chars().try_fold(0, |bits, letter| Some(bits | 1 << LETTERS.find(letter)?)).map(Self)
    }

    pub fn has(self, letter: char) -> bool {
        LETTERS.find(letter).is_some_and(|at| self.0 >> at & 1 == 1)
    }

    /// Whether any event is sent.
    pub fn are_on(self) -> bool {
        (self.has('K') || self.has('E'))
            && LETTERS.chars().any(|l| self.has(l) && !"KE".contains(l))
    }

    /// Whether a command must learn if each of its keys is there.
    pub(crate) fn need_presence(self, writes: bool) -> bool {
        self.0 != 0 && self.has(if writes { 'n' } else { 'm' })
    }

    /// The channel and payload of each message for an event, with `database` in the channels' names.
    pub fn messages(
        self,
        database: &str,
        key: &Bytes,
        event: &str,
    ) -> impl Iterator<Item = (Bytes, Bytes)> {
        let channel = |kind: &str, rest: &[u8]| {
            Bytes::from([b"__", kind.as_bytes(), b"@", database.as_bytes(), b"__:", rest].concat())
        };
        let is_sent = |letter| self.has(letter) && self.has(class_of(event));
        let by_key = is_sent('K').then(|| (channel("keyspace", key), event.to_owned().into()));
        let by_event = is_sent('E').then(|| (channel("keyevent", event.as_bytes()), key.clone()));
        by_key.into_iter().chain(by_event)
    }
}

impl fmt::Display for Classes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letters: String = LETTERS.chars().filter(|&letter| self.has(letter)).collect();
        f.write_str(&letters.replace(ALL_OF_A, "A"))
    }
}

fn class_of(event: &str) -> char {
    match event {
        "del" | "expire" | "persist" | "copy_to" | "move_from" | "move_to" | "rename_from"
        | "rename_to" => 'g',
        "set" | "setrange" | "setbit" | "append" | "incrby" | "decrby" | "incrbyfloat"
        | "pfadd" => '$',
        "lpush" | "rpush" | "lpop" | "rpop" | "linsert" | "lset" | "lrem" | "ltrim"
        | "sortstore" => 'l',
        "sadd" | "srem" | "spop" | "sinterstore" | "sunionstore" | "sdiffstore" => 's',
        "georadiusstore" | "geosearchstore" => 'z',
        "expired" => 'x',
        "evicted" => 'e',
        "new" => 'n',
        "keymiss" => 'm',
        _ => match event.as_bytes().first() {
            Some(b'h') => 'h',
            Some(b'z') => 'z',
            Some(b'x') => 't',
            _ => 'd',
        },
    }
}

/// What stands for a namespace in a channel's name, to a connection whose database 0 is `home`.
pub fn database_label(namespace: &Namespace, home: &Namespace) -> String {
    number_of(namespace, home)
        .map_or_else(|| ringkeep_proto::namespace_or_default(namespace).into(), |n| n.to_string())
}

/// A read writes nothing to carry `keymiss`, so its node publishes that.
pub(crate) fn publish_misses(draft: &mut Draft, call: &Call) -> Answer<()> {
    for key in call.command.keys(&call.args).map(|at| call.key(at)) {
        if draft.head(&key)?.is_none() {
            let database = database_label(&key.namespace, &call.connection()?.home());
            for (channel, payload) in call.classes.messages(&database, &key.name, "keymiss") {
                let namespace = call.namespace();
                draft.publish(Publication { namespace, channel, payload, is_sharded: false });
            }
        }
    }
    Ok(())
}

impl Changed {
    pub(crate) fn events(&self, call: &Call) -> impl Iterator<Item = &'static str> {
        let Self { was_present, is_present, .. } = *self;
        let own = match call.command.announces {
            Announces::Whole(_) if !is_present => "",
            Announces::Edit(names) | Announces::Whole(names) => names,
            Announces::Chosen(names) => names(call, self),
        };
        let new = (is_present && was_present == Some(false)).then_some("new");
        let all = new.into_iter().chain(own.split_whitespace()).chain(self.named.iter().copied());
        let says_it_is_gone = own == "expired" || own.ends_with("_from");
        all.chain((!is_present && !says_it_is_gone).then_some("del"))
            .filter(move |_| is_present || was_present != Some(false))
    }
}

fn has_word(args: &[Bytes], word: &str) -> bool {
    args.iter().any(|arg| arg.eq_ignore_ascii_case(word.as_bytes()))
}

pub(crate) fn set(_: &Call, changed: &Changed) -> &'static str {
    match changed {
        Changed { is_present: false, .. } => "expired",
        Changed { has_new_ttl: true, .. } => "set expire",
        _ => "set",
    }
}

/// Of `GETEX`, `EXPIRE` and their like. A moment in the past ends the key.
pub(crate) fn new_ttl(_: &Call, changed: &Changed) -> &'static str {
    match changed {
        Changed { is_present: false, .. } => "expired",
        Changed { has_new_ttl: true, .. } => "expire",
        _ => "persist",
    }
}

pub(crate) fn rename(_: &Call, changed: &Changed) -> &'static str {
    if changed.is_present { "rename_to" } else { "rename_from" }
}

pub(crate) fn move_to_database(_: &Call, changed: &Changed) -> &'static str {
    if changed.is_present { "move_to" } else { "move_from" }
}

pub(crate) fn smove(call: &Call, changed: &Changed) -> &'static str {
    if changed.key.name == call.args[1] { "srem" } else { "sadd" }
}

/// Of `LMOVE`, and of `RPOPLPUSH`, which names no ends.
pub(crate) fn lmove(call: &Call, changed: &Changed) -> &'static str {
    let ends = call.args.get(3..5).map(|ends| [0, 1].map(|at| has_word(&ends[at..=at], "left")));
    let [pops, pushes] = [1, 2].map(|at| changed.key.name == call.args[at]);
    let [pops_left, pushes_left] = ends.unwrap_or([false, true]);
    match (pushes.then_some(pushes_left), pops.then_some(pops_left)) {
        (Some(true), Some(true)) => "lpush lpop",
        (Some(true), Some(false)) => "lpush rpop",
        (Some(false), Some(true)) => "rpush lpop",
        (Some(false), Some(false)) => "rpush rpop",
        (Some(true), None) => "lpush",
        (Some(false), None) => "rpush",
        (None, Some(true)) => "lpop",
        (None, _) => "rpop",
    }
}

/// Of `LMPOP` and its like, whose end follows their keys.
pub(crate) fn pop_many(call: &Call, _: &Changed) -> &'static str {
    let options = &call.args[call.command.keys(&call.args).last().unwrap_or(0) + 1..];
    let ends = [("left", "lpop"), ("right", "rpop"), ("min", "zpopmin"), ("max", "zpopmax")];
    ends.into_iter().find(|(end, _)| has_word(options, end)).map_or("", |(_, event)| event)
}

/// The options of `ZADD` end at its first score.
pub(crate) fn zadd(call: &Call, _: &Changed) -> &'static str {
    let is_option = |arg: &&Bytes| arg.iter().all(u8::is_ascii_alphabetic) && !arg.is_empty();
    let count = call.args[2..].iter().take_while(is_option).count();
    let is_infinite = |arg: &Bytes| arg.get(..3).is_some_and(|a| a.eq_ignore_ascii_case(b"inf"));
    let count = call.args[2..2 + count].iter().position(is_infinite).unwrap_or(count);
    if has_word(&call.args[2..2 + count], "incr") { "zincr" } else { "zadd" }
}

pub(crate) fn xgroup(call: &Call, _: &Changed) -> &'static str {
    let all = ["xgroup-create", "xgroup-delconsumer", "xgroup-destroy", "xgroup-setid"];
    let is_meant = |event: &&str| has_word(&call.args[1..2], &event["xgroup-".len()..]);
    all.into_iter().find(is_meant).unwrap_or_default()
}

#[test]
fn classes_are_shown_as_valkey_shows_them() {
    for (given, shown) in [("", ""), ("Ex", "xE"), ("KEA", "AKE"), ("mEgx$n", "g$xnEm")] {
        assert_eq!(Classes::parse(given.as_bytes()).unwrap().to_string(), shown);
    }
    assert!(Classes::parse(b"Q").is_none());
    let are_on = |text: &str| Classes::parse(text.as_bytes()).unwrap().are_on();
    assert_eq!(["KE", "A", "Kg"].map(are_on), [false, false, true]);
}
