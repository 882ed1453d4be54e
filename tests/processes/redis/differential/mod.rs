//! Sends the same seeded commands to Ringkeep and to a real Valkey, and compares every reply.
//! Errors must have the same prefix. `FAULTS_SEED` repeats a run.

mod templates;

use std::collections::BTreeMap;
use std::thread;

use fastrand::Rng;

use super::valkey::Valkey;
use super::wire::{Value, Wire, encode};
use super::{connect, start};
use crate::harness::{run, settings};

const CONNECTIONS: usize = 4;
/// How far two servers' TTLs may be apart, since each runs a pipeline in its turn.
const TTL_SLACK_MS: i64 = 60_000;

/// Takes out of a reply what the command leaves open.
fn settle(name: &str, reply: &mut Value) {
    match (name, reply.marker) {
        (_, b'-') => reply
            .text
            .truncate(reply.text.iter().position(|&b| b == b' ').unwrap_or(reply.text.len())),
        ("hgetall", _) => reply.items.as_chunks_mut::<2>().0.sort(),
        ("hkeys" | "hvals" | "keys" | "smembers" | "sinter" | "sunion" | "sdiff" | "spop", _) => {
            reply.items.sort()
        }
        ("scan" | "sscan" | "hscan", b'*') => reply.items[1].items.sort(),
        ("randomkey" | "srandmember" | "hrandfield", b'$') => reply.text.clear(),
        ("srandmember" | "hrandfield", _) => {
            reply.items.iter_mut().for_each(|item| settle(name, item))
        }
        _ => {}
    }
}

fn agree(name: &str, mut ours: Value, mut theirs: Value) -> bool {
    if name.contains("ttl") || name.ends_with("expiretime") {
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

/// Returns each command's first difference. After one, the data may differ, so both start afresh.
fn compare(
    mut wires: [Wire; 2],
    database: usize,
    seed: u64,
    commands: usize,
) -> BTreeMap<String, String> {
    let (mut rng, mut sent, mut differences, mut queued) =
        (Rng::with_seed(seed), 0, BTreeMap::new(), Vec::new());
    let reset = |wire: &mut Wire| {
        wire.say("RESET");
        wire.say(&format!("HELLO {}", 2 + database % 2));
        [database + CONNECTIONS, database]
            .iter()
            .for_each(|n| wire.expect(&format!("SELECT {n} => +OK\nFLUSHDB => +OK")));
    };
    wires.iter_mut().for_each(reset);
    while sent < commands {
        let most = *rng.choice(&[1, 8, 64]).unwrap();
        let draw = |_| {
            let mut args = templates::draw(&mut rng, database + CONNECTIONS);
            let name = String::from_utf8(args[0].clone()).unwrap();
            if rng.u8(..25) == 0 {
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
            for ((name, shown), ours, theirs) in replies {
                if !has_differed && !agree(&name, ours.clone(), theirs.clone()) {
                    has_differed = true;
                    differences
                        .entry(name)
                        .or_insert(format!("{shown} gave {ours:?}, and Valkey {theirs:?}"));
                }
            }
        }
        wires.iter_mut().filter(|_| has_differed).for_each(reset);
        sent += most;
    }
    differences
}

async fn compare_all(commands: usize) {
    let (cluster, valkey, seed) =
        (start().await, Valkey::start("--port {port}").await, settings::seed());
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
    run(compare_all(60_000));
}

#[test]
#[ignore = "takes minutes; run `tests/faults redis`"]
fn a_million_commands() {
    run(compare_all(1_000_000));
}
