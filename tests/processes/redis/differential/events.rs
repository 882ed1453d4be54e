//! The same commands give each key the same keyspace events as in Valkey.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::templates::{self, Scope};
use crate::harness::run;
use crate::redis::valkey::Valkey;
use crate::redis::wire::Wire;
use crate::redis::{connect, start};

const MARKER_CHANNEL: &str = "__keyspace@9__:";

/// Valkey tells of each step of a command, where Ringkeep tells of its result: a key that one `MSET`
/// names twice, a key that is deleted to be replaced, and a field that is set with a TTL that is over.
fn settle(events: &mut String) {
    let mut words = Vec::from_iter(events.split_whitespace());
    words.dedup_by(|a, b| [*a, *b] == ["set"; 2]);
    let is_a_step = |pair: &[&str]| match pair {
        ["new", next] => next.ends_with("_to") || *next == "sortstore",
        pair => pair == ["hexpire", "hexpired"],
    };
    let kept = (0..words.len()).filter(|&at| !words.get(at..at + 2).is_some_and(is_a_step));
    *events = Vec::from_iter(kept.map(|at| words[at])).join(" ").replace("hset hexpired", "");
}

struct Side {
    writer: Wire,
    subscriber: Wire,
}

impl Side {
    fn new([mut writer, mut subscriber]: [Wire; 2]) -> Self {
        writer.expect("CONFIG SET notify-keyspace-events KAn => +OK");
        writer.call(&["FUNCTION", "LOAD", templates::LIBRARY]);
        subscriber.say("PSUBSCRIBE __keyspace@*");
        Self { writer, subscriber }
    }

    /// By channel. Each shard's events are in order, so a write to each marks the end.
    fn events_of(
        &mut self,
        commands: &[Vec<Vec<u8>>],
        markers: &[String],
    ) -> BTreeMap<String, String> {
        commands.iter().for_each(|args| drop(self.writer.call(args)));
        let sets = String::from_iter(markers.iter().map(|key| format!("SET {key} 1\n")));
        self.writer.post(&format!("RESET\nSELECT 9\n{sets}SELECT 0"));
        self.writer.replies(markers.len() + 3);
        let (mut events, mut left) = (BTreeMap::<_, String>::new(), markers.len());
        while left > 0 {
            let message = self.subscriber.read().items;
            match (message[2].text(), message[3].text()) {
                (channel, event) if channel.starts_with(MARKER_CHANNEL) => {
                    left -= usize::from(event == "set")
                }
                (channel, event) => events.entry(channel).or_default().extend([&event, " "]),
            }
        }
        events.values_mut().for_each(settle);
        events.retain(|_, names| !names.is_empty());
        events
    }
}

async fn compare(rounds: usize, seed: u64) {
    let (cluster, valkey) = (start().await, Valkey::start("--port {port} --hz 500").await);
    let wires =
        [[0, 1].map(|n| connect(&cluster, n)), [(); 2].map(|()| Wire::connect(&valkey.address))];
    let (mut sides, markers) = (wires.map(Side::new), cluster.key_per_shard("marker"));
    let (mut rng, mut heard, mut differences) = (Rng::with_seed(seed), 0, BTreeMap::new());
    for _ in 0..rounds {
        let draw =
            |_| templates::draw(&mut rng, Scope { other_database: 1, has_large_keys: false });
        let commands = Vec::from_iter((0..8).map(draw));
        let [ours, theirs] = sides.each_mut().map(|side| side.events_of(&commands, &markers));
        heard += theirs.len();
        for channel in ours.keys().chain(theirs.keys()).filter(|&c| ours.get(c) != theirs.get(c)) {
            let key = channel.split_once(':').unwrap().1.as_bytes();
            let naming =
                Vec::from_iter(commands.iter().filter(|args| args.iter().any(|arg| arg == key)));
            let shown = Vec::from_iter(
                naming.iter().map(|args| args.join(&b' ').escape_ascii().to_string()),
            );
            let difference = format!(
                "{channel} had {:?}, and in Valkey {:?}: {shown:?}",
                ours.get(channel),
                theirs.get(channel)
            );
            differences
                .insert(Vec::from_iter(naming.iter().map(|args| args[0].clone())), difference);
        }
    }
    differences.values().for_each(|difference| println!("  {difference:.400}"));
    println!("seed {seed}: of {heard} keys' events, {} kinds differed", differences.len());
    assert!(differences.is_empty() && heard > rounds);
}

#[test]
#[ignore = "needs Valkey; run `tests/faults tools`"]
fn with_tools_events_are_valkeys() {
    run(compare(1_000, 1));
}
