//! Checks strict serializability. An account's value lists every transfer that has changed it, so
//! each read shows the order of the writes before it. The order of all transactions exists exactly if
//! those orders, and that of real time, have no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    pub balance: i16,
    /// Their places in the ledger.
    pub transfers: Vec<u16>,
}

impl Account {
    pub fn parse(mut value: &[u8]) -> Self {
        let balance = value.try_get_i16().unwrap_or(0);
        Self { balance, transfers: std::iter::from_fn(|| value.try_get_u16().ok()).collect() }
    }

    pub fn to_bytes(&self) -> Bytes {
        let mut value = self.balance.to_be_bytes().to_vec();
        self.transfers.iter().for_each(|&transfer| value.put_u16(transfer));
        value.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Unknown,
    Refused,
    Committed { by: Duration },
}

#[derive(Debug)]
pub struct Entry {
    pub began: Duration,
    pub fate: Fate,
    /// By account.
    pub reads: BTreeMap<usize, Account>,
    /// It writes every account that it reads, or none.
    pub writes: bool,
}

/// `last` is every account after all transactions have ended. In each of `sequences`, those that
/// took effect must have done so in turn. Returns those that took effect.
pub fn check(
    entries: &[Entry],
    last: &BTreeMap<usize, Account>,
    sequences: &[Range<usize>],
) -> Result<BTreeSet<usize>, String> {
    let applied: BTreeSet<usize> =
        last.values().flat_map(|a| &a.transfers).map(|&t| t.into()).collect();
    let mut later: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    for (id, entry) in entries.iter().enumerate() {
        let is_applied =
            if entry.writes { applied.contains(&id) } else { entry.fate != Fate::Refused };
        match (entry.fate, is_applied) {
            (Fate::Refused, true) => {
                return Err(format!("transfer {id} was refused, and took effect"));
            }
            (Fate::Committed { .. }, false) => return Err(format!("transfer {id} is lost")),
            (_, false) => continue,
            (_, true) => later.entry(id).or_default(),
        };
        for (account, seen) in &entry.reads {
            let order = &last[account].transfers;
            let next = order.get(seen.transfers.len()).map(|&next| usize::from(next));
            if !order.starts_with(&seen.transfers) || (entry.writes && next != Some(id)) {
                return Err(format!(
                    "transaction {id} saw {seen:?} in account {account}, which ends as {order:?}"
                ));
            }
            if let Some(&writer) = seen.transfers.last() {
                later.entry(writer.into()).or_default().insert(id);
            }
            later.entry(id).or_default().extend(next.filter(|&next| next != id));
        }
    }
    for sequence in sequences {
        let ids: Vec<usize> = sequence.clone().filter(|id| later.contains_key(id)).collect();
        ids.windows(2).for_each(|pair| _ = later.entry(pair[0]).or_default().insert(pair[1]));
    }
    match first_unplaced(entries, &later) {
        Some(id) => {
            Err(format!("no serial order has a place for transaction {id}: {:?}", entries[id]))
        }
        None => Ok(applied),
    }
}

/// Sorts the transactions, each before its `later` ones and before those that began after its end.
fn first_unplaced(entries: &[Entry], later: &BTreeMap<usize, BTreeSet<usize>>) -> Option<usize> {
    let end = |id: usize| match entries[id].fate {
        Fate::Committed { by } => (by, id),
        _ => (Duration::MAX, id),
    };
    let mut earlier = vec![0; entries.len()];
    later.values().flatten().for_each(|&id| earlier[id] += 1);
    let mut unplaced: BTreeSet<_> = later.keys().map(|&id| end(id)).collect();
    let mut ready: BTreeSet<_> =
        later.keys().filter(|&&id| earlier[id] == 0).map(|&id| (entries[id].began, id)).collect();
    while let Some(&(first_end, first)) = unplaced.first() {
        let Some((_, id)) = ready.pop_first().filter(|&(began, _)| began <= first_end) else {
            return Some(first);
        };
        unplaced.remove(&end(id));
        for &next in &later[&id] {
            earlier[next] -= 1;
            ready.extend((earlier[next] == 0).then_some((entries[next].began, next)));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_read_a_stale_read_and_half_a_transfer_are_found() {
        let (old, new) = (Account::default(), Account { balance: 0, transfers: vec![0] });
        let entry = |began, by, reads: [&Account; 2], writes| Entry {
            began: Duration::from_secs(began),
            fate: Fate::Committed { by: Duration::from_secs(by) },
            reads: reads.into_iter().cloned().enumerate().collect(),
            writes,
        };
        let verdict = |read, last: [&Account; 2]| {
            check(
                &[entry(0, 5, [&old, &old], true), read],
                &last.into_iter().cloned().enumerate().collect(),
                &[],
            )
        };
        assert!(verdict(entry(4, 9, [&old, &old], false), [&new, &new]).is_ok());
        assert!(verdict(entry(4, 9, [&new, &old], false), [&new, &new]).is_err());
        assert!(verdict(entry(6, 9, [&old, &old], false), [&new, &new]).is_err());
        assert!(verdict(entry(1, 2, [&old, &old], false), [&new, &old]).is_err());
    }
}
