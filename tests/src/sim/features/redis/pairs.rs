//! Writers that share a round each commit whole, or not at all. A *pair* is two keys that are only ever
//! overwritten together, with a number that no other write has.

use std::time::Duration;

use ringkeep_commands::dispatch::overwrites::{Overwrites, Writers};
use ringkeep_routing::commit::Shards;

use super::connection::{Connection, Form, unit};
use super::value::Value;
use crate::history::ledger::Fate;

const PAIRS: usize = 8;

/// By number.
#[derive(Default)]
pub struct Pairs(Vec<Write>);

struct Write {
    pair: usize,
    began: Duration,
    fate: Fate,
}

pub async fn work(connection: Connection) {
    match connection.process.below(2) {
        0 => read(&connection, connection.process.below(PAIRS)).await,
        _ => write(&connection).await,
    }
}

/// Plays one node's writers, of which some want the same pair.
async fn write(connection: &Connection) {
    let (process, mut writers) = (&connection.process, Writers::default());
    let set_fate = |number: usize, fate| connection.shared.borrow_mut().pairs.0[number].fate = fate;
    for _ in 0..4 {
        let (pair, number) = (process.below(PAIRS), connection.shared.borrow().pairs.0.len());
        let write = Write { pair, began: process.now(), fate: Fate::Refused };
        connection.shared.borrow_mut().pairs.0.push(write);
        let set = format!("MSET left/{pair} {number} {pair}/right {number}");
        if let Some((overwrites, _)) = Overwrites::of(connection, &[unit(Form::Single, &[set])]) {
            writers.join(overwrites, number, process.now());
        }
    }
    while let Some(mut round) = writers.start_round() {
        round.writers.iter().for_each(|&number| set_fate(number, Fate::Unknown));
        let ended = round.commit(connection).await;
        writers.end_round(&round, &ended, process.now());
        let fate = match ended {
            Ok(()) => Fate::Committed { by: process.now() },
            Err(error) if error.code().is_ambiguous() => Fate::Unknown,
            Err(_) => Fate::Refused,
        };
        round.writers.iter().for_each(|&number| set_fate(number, fate));
        if round.writers.len() > 1 && matches!(fate, Fate::Committed { .. }) {
            process.count_path("writes_in_a_shared_round");
        }
    }
}

async fn read(connection: &Connection, pair: usize) {
    let (began, get) = (connection.process.now(), format!("MGET left/{pair} {pair}/right"));
    let (_, replies) = connection.run_one(Form::Single, vec![get]).await;
    let Some(Value::Array(both)) = replies.first() else { return };
    let [left, right] =
        [&both[0], &both[1]].map(|value| (!matches!(value, Value::Nil)).then(|| value.number()));
    let is_sound = left == right && connection.shared.borrow().pairs.may_hold(pair, left, began);
    if !is_sound {
        connection.fail(format!("pair {pair} was read as {left:?} and {right:?}"));
    }
}

impl Pairs {
    /// Not if the write was refused, or another had replaced it before the read began.
    fn may_hold(&self, pair: usize, number: Option<usize>, read_at: Duration) -> bool {
        let replaced_after = match number.map(|number| self.0[number].fate) {
            None => None,
            Some(Fate::Committed { by }) => Some(by),
            Some(Fate::Unknown) => return true,
            Some(Fate::Refused) => return false,
        };
        !self.0.iter().any(|other| {
            other.pair == pair
                && Some(other.began) > replaced_after
                && matches!(other.fate, Fate::Committed { by } if by < read_at)
        })
    }
}
