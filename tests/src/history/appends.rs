//! Checks Redis clients that append to *logs*: keys that only grow, each time by the number of the
//! unit that appends. The reply to an append is the log's length, so it names the place that the
//! unit must have in the end, and a reply from a run that did not take effect shows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::ledger::{self, Account, Entry, Fate};

#[derive(Default)]
pub struct Appends {
    /// By number.
    units: Vec<Unit>,
    pipelines: Vec<Range<usize>>,
}

/// What a command, an `EXEC` or a script does.
#[derive(Clone, Debug)]
pub struct Access {
    /// No two are the same.
    pub logs: Vec<usize>,
    /// It appends to all of them, or else reads them.
    pub appends: bool,
}

/// A log, before the unit's own append.
#[derive(Debug)]
pub enum Seen {
    Length(usize),
    Items(Vec<u16>),
}

#[derive(Debug)]
struct Unit {
    access: Access,
    began: Duration,
    fate: Fate,
    seen: Vec<(usize, Seen)>,
}

impl Appends {
    /// Returns the numbers of the pipeline's units. Their fates are unknown until they end.
    pub fn begin(&mut self, began: Duration, pipeline: &[Access]) -> Range<usize> {
        let numbers = self.units.len()..self.units.len() + pipeline.len();
        assert!(u16::try_from(numbers.end).is_ok(), "a unit's number fits an item");
        let unit = |access| Unit { access, began, fate: Fate::Unknown, seen: Vec::new() };
        self.units.extend(pipeline.iter().cloned().map(unit));
        self.pipelines.push(numbers.clone());
        numbers
    }

    /// It must be true if the unit takes effect.
    pub fn saw(&mut self, number: usize, log: usize, seen: Seen) {
        self.units[number].seen.push((log, seen));
    }

    pub fn end(&mut self, number: usize, fate: Fate) {
        self.units[number].fate = fate;
    }

    pub fn begun(&self) -> usize {
        self.units.len()
    }

    pub fn acknowledged(&self) -> usize {
        self.units.iter().filter(|unit| matches!(unit.fate, Fate::Committed { .. })).count()
    }

    /// The units must be strictly serializable, and each pipeline's in their order. `last` is every
    /// log after all have ended.
    pub fn check(&self, last: &[Vec<u16>]) -> Result<(), String> {
        let mut places = BTreeMap::new();
        for (log, items) in last.iter().enumerate() {
            for (place, number) in items.iter().map(|&item| usize::from(item)).enumerate() {
                let access = self.units.get(number).map(|unit| &unit.access);
                if !access.is_some_and(|access| access.appends && access.logs.contains(&log)) {
                    return Err(format!("log {log} has {number}, which no one appended to it"));
                }
                if places.insert((number, log), place).is_some() {
                    return Err(format!("unit {number} took effect twice: log {log} is {items:?}"));
                }
            }
        }
        let entry = |(number, unit): (usize, &Unit)| {
            unit.entry(last, |log| places.get(&(number, log)).copied())
                .map_err(|fault| format!("unit {number} {fault}: {unit:?}"))
        };
        let entries = self.units.iter().enumerate().map(entry).collect::<Result<Vec<_>, _>>()?;
        let accounts = last.iter().map(|items| account(items)).enumerate().collect();
        ledger::check(&entries, &accounts, &self.pipelines).map(drop)
    }
}

fn account(items: &[u16]) -> Account {
    Account { balance: 0, transfers: items.into() }
}

impl Unit {
    fn entry(
        &self,
        last: &[Vec<u16>],
        place_in: impl Fn(usize) -> Option<usize>,
    ) -> Result<Entry, String> {
        let Access { logs, appends } = &self.access;
        let mut lengths: BTreeMap<_, _> =
            logs.iter().filter_map(|&log| Some((log, place_in(log)?))).collect();
        if !lengths.is_empty() && lengths.len() < logs.len() {
            return Err("took effect in part".into());
        }
        let took_effect = !appends || !lengths.is_empty();
        for (log, seen) in self.seen.iter().filter(|_| took_effect) {
            let (length, is_prefix) = match seen {
                Seen::Length(length) => (*length, *length <= last[*log].len()),
                Seen::Items(items) => (items.len(), last[*log].starts_with(items)),
            };
            if !is_prefix || *lengths.entry(*log).or_insert(length) != length {
                return Err(format!("saw what does not fit log {log}, {:?}", last[*log]));
            }
        }
        let reads = lengths.into_iter().map(|(log, length)| (log, account(&last[log][..length])));
        Ok(Entry { began: self.began, fate: self.fate, reads: reads.collect(), writes: *appends })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pipeline appends to log 0 and then to log 1, while a reader finds these lengths.
    fn verdict(reply: usize, lengths: [usize; 2], last: [&[u16]; 2]) -> Result<(), String> {
        let mut history = Appends::default();
        let append = |log| Access { logs: vec![log], appends: true };
        history.begin(Duration::ZERO, &[append(0), append(1)]);
        history.begin(Duration::ZERO, &[Access { logs: vec![0, 1], appends: false }]);
        history.saw(0, 0, Seen::Length(reply));
        (0..2).for_each(|log| history.saw(2, log, Seen::Length(lengths[log])));
        (0..3).for_each(|number| history.end(number, Fate::Committed { by: Duration::MAX }));
        history.check(&last.map(Vec::from))
    }

    #[test]
    fn a_pipeline_out_of_order_a_wrong_reply_a_repeat_and_a_loss_are_found() {
        assert_eq!(verdict(0, [1, 0], [&[0], &[1]]), Ok(()));
        assert!(verdict(0, [0, 1], [&[0], &[1]]).is_err());
        assert!(verdict(1, [1, 0], [&[0], &[1]]).is_err());
        assert!(verdict(0, [1, 0], [&[0], &[1, 1]]).is_err());
        assert!(verdict(0, [1, 0], [&[0], &[]]).is_err());
    }
}
