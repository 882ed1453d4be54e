//! Sends the same seeded commands to Ringkeep and to a real Valkey, and compares every reply.
//! Errors must have the same prefix. `FAULTS_SEED` repeats a run.

mod events;
mod templates;

use std::collections::BTreeMap;
use std::thread;

use fastrand::Rng;

use self::templates::Scope;
use super::valkey::Valkey;
use super::wire::{Value, Wire, encode};
use super::{connect, start};
use crate::harness::{run, settings};

const CONNECTIONS: usize = 4;
const GROUP_WRITES: [&str; 6] = ["xack", "xautoclaim", "xclaim", "xgroup", "xreadgroup", "xsetid"];
/// How far two servers' TTLs may be apart, since each runs a pipeline in its turn.
const TTL_SLACK_MS: i64 = 60_000;

/// Only a large sorted set of Valkey's keeps the sign.
fn unsign_zeros(reply: &mut Value) {
    if reply.text == b"-0" {
        reply.text.remove(0);
    }
    reply.items.iter_mut().for_each(unsign_zeros);
}

/// Takes out of a reply what the command leaves open.
fn settle(name: &str, reply: &mut Value) {
    if name.contains('z') {
        unsign_zeros(reply);
    }
    match (name, reply.marker) {
        (_, b'-') => reply
            .text
            .truncate(reply.text.iter().position(|&b| b == b' ').unwrap_or(reply.text.len())),
        ("hgetall", _) => reply.items.as_chunks_mut::<2>().0.sort(),
        ("hkeys" | "hvals" | "keys" | "smembers" | "sinter" | "sunion" | "sdiff" | "spop", _) => {
            reply.items.sort()
        }
        ("object", b':') => reply.text.clear(),
        ("unordered", _) => reply.items.sort(),
        ("scan" | "sscan" | "hscan" | "zscan", b'*') => {
            // Valkey spells a score in one of two ways, by the set's encoding.
            for item in reply.items[1].items.iter_mut().filter(|_| name == "zscan") {
                item.text().parse().into_iter().for_each(|n: f64| item.text = n.to_string().into());
            }
            reply.items[1].items.sort();
        }
        ("randomkey" | "srandmember" | "hrandfield" | "zrandmember", b'$' | b',') => {
            reply.text.clear()
        }
        ("srandmember" | "hrandfield" | "zrandmember", _) => {
            reply.items.iter_mut().for_each(|item| settle(name, item))
        }
        // Times, of which it only matters that there is one, and the sizes of Valkey's tree.
        ("xinfo", b':') if reply.text.len() > 10 => reply.text.clear(),
        ("xinfo", _) => {
            for at in 1..reply.items.len() {
                let name = reply.items[at - 1].text();
                let is_open = name.starts_with("radix") || name == "idle" || name == "inactive";
                if is_open && reply.items[at].text != b"-1" {
                    reply.items[at].text.clear();
                }
            }
            reply.items.iter_mut().for_each(|item| settle(name, item));
        }
        ("xpending", _) => {
            let deliveries = reply.items.iter_mut().filter_map(|one| one.items.get_mut(2));
            deliveries.filter(|idle| idle.marker == b':').for_each(|idle| idle.text.clear());
        }
        _ => {}
    }
}

fn agree(name: &str, mut ours: Value, mut theirs: Value) -> bool {
    if name.contains("ttl") || name.ends_with("expiretime") {
        if !ours.items.is_empty() && ours.items.len() == theirs.items.len() {
            let mut fields = ours.items.into_iter().zip(theirs.items);
            return fields.all(|(ours, theirs)| agree(&name[1..], ours, theirs));
        }
        let slack = if name.starts_with('p') { TTL_SLACK_MS } else { TTL_SLACK_MS / 1_000 };
        // Those that were given as a moment are past the year 2096, and must be exact.
        let is_relative =
            |n: i64| name.contains("ttl") || n < 4_000_000_000 * (slack * 1_000 / TTL_SLACK_MS);
        if let ([b':', b':'], [Ok(a @ 1..), Ok(b @ 1..)]) =
            ([ours.marker, theirs.marker], [&ours, &theirs].map(|v| v.text().parse()))
        {
            return a == b || (is_relative(a) && (a - b).abs() <= slack);
        }
    }
    settle(name, &mut ours);
    settle(name, &mut theirs);
    ours == theirs
}

/// Both from a little before where they first differ.
fn contrast(ours: &Value, theirs: &Value) -> String {
    let [ours, theirs] = [ours, theirs].map(|reply| format!("{reply:?}"));
    let from = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
    let [ours, theirs] = [ours, theirs]
        .map(|text| String::from_iter(text.chars().skip(from.saturating_sub(80)).take(400)));
    format!("{ours}, and Valkey {theirs}")
}

/// Returns each command's first difference. After one, the data may differ, so both start afresh.
fn compare(
    mut wires: [Wire; 2],
    database: usize,
    seed: u64,
    commands: usize,
) -> BTreeMap<String, String> {
    let (mut rng, mut sent, mut differences, mut queued) =
        (Rng::with_seed(seed), 0, BTreeMap::new(), Vec::new());
    let scope = Scope { other_database: database + CONNECTIONS, has_large_keys: database >= 2 };
    let mut has_changed_group = false;
    let reset = |wire: &mut Wire| {
        wire.say("RESET");
        wire.call(&["FUNCTION", "LOAD", "REPLACE", templates::LIBRARY]);
        wire.say(&format!("HELLO {}", 2 + database % 2));
        [database + CONNECTIONS, database]
            .iter()
            .for_each(|n| wire.expect(&format!("SELECT {n} => +OK\nFLUSHDB => +OK")));
    };
    wires.iter_mut().for_each(reset);
    while sent < commands {
        let most = *rng.choice(&[1, 8, 64]).unwrap();
        let draw = |_| {
            let mut args = templates::draw(&mut rng, scope);
            let mut name = String::from_utf8(args[0].clone()).unwrap();
            let is_ordered = args.iter().any(|arg| matches!(&arg[..], b"asc" | b"desc" | b"count"));
            if (name == "geosearch" || name.starts_with("georadius")) && !is_ordered {
                name = "unordered".into();
            }
            if rng.u8(..25) == 0 && name != "pubsub" {
                args.splice(..0, ["eval", "return redis.pcall(unpack(ARGV))", "0"].map(Vec::from));
            }
            (name, args)
        };
        let pipeline: Vec<_> = (0..most).map(draw).collect();
        let bytes: Vec<u8> = pipeline.iter().flat_map(|(_, args)| encode(args)).collect();
        wires.iter_mut().for_each(|wire| wire.send(&bytes).unwrap());
        let mut has_differed = false;
        for (name, args) in pipeline {
            let ([ours, theirs], shown) = (
                wires.each_mut().map(Wire::read),
                format!("{:?}", Vec::from_iter(args.iter().map(|a| a.escape_ascii().to_string()))),
            );
            let mut replies = vec![((name.clone(), shown), ours, theirs)];
            match (&name[..], &replies[0]) {
                (_, (command, _, theirs)) if theirs.text == b"QUEUED" => {
                    queued.push(command.clone())
                }
                ("multi", (.., theirs)) if theirs.marker == b'+' => queued.clear(),
                ("exec", (_, ours, theirs))
                    if [ours.marker, theirs.marker] == *b"**" && ours.text == theirs.text =>
                {
                    let pairs = ours.items.clone().into_iter().zip(theirs.items.clone());
                    replies = queued
                        .drain(..)
                        .zip(pairs)
                        .map(|(command, (a, b))| (command, a, b))
                        .collect();
                }
                _ => {}
            }
            // A change of a stream's groups spoils a `WATCH` here, and not in Valkey.
            has_changed_group |= GROUP_WRITES.contains(&&name[..]);
            if let ("exec", [(_, ours, theirs)]) = (&name[..], &replies[..]) {
                has_differed |= has_changed_group && ours.marker == b'_' && theirs.marker == b'*';
            }
            has_changed_group &= name != "exec"
                || replies.iter().any(|(_, _, one)| one.text.starts_with(b"ERR EXEC"));
            for ((name, shown), ours, theirs) in replies {
                if !has_differed && !agree(&name, ours.clone(), theirs.clone()) {
                    has_differed = true;
                    differences
                        .entry(name)
                        .or_insert(format!("{shown:.400} gave {}", contrast(&ours, &theirs)));
                }
            }
        }
        wires.iter_mut().filter(|_| has_differed).for_each(reset);
        sent += most;
    }
    differences
}

async fn compare_all(commands: usize, seed: u64) {
    let (cluster, valkey) = (start().await, Valkey::start("--port {port} --hz 500").await);
    let spawn = |n| {
        let wires = [connect(&cluster, n), Wire::connect(&valkey.address)];
        thread::spawn(move || {
            compare(wires, n, seed.wrapping_add(n as u64), commands / CONNECTIONS)
        })
    };
    let threads: Vec<_> = (0..CONNECTIONS).map(spawn).collect();
    let differences: BTreeMap<_, _> =
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect();
    println!("seed {seed}: {commands} commands, of which {} kinds differed", differences.len());
    differences.values().for_each(|difference| println!("  {difference}"));
    assert!(differences.is_empty());
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_replies_are_valkeys() {
    run(compare_all(60_000, 1));
}

#[test]
#[ignore = "takes minutes; run `tests/faults redis`"]
fn a_million_commands() {
    run(compare_all(1_000_000, settings::seed()));
}
