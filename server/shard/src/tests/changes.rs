//! A reader that replays a shard's changes must end with its keys.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use ringkeep_proto::v1::*;

use super::random::Workload;
use super::{Replica, seeds};
use crate::format::layout::split_record_key;
use crate::{Command, Limits, Purpose, Shard, Watchers};

fn read(replica: &Replica, filters: &[Filter], after: u64) -> ReadChangesResponse {
    let request = ReadChangesRequest {
        for_near_cache: false,
        filters: filters.to_vec(),
        after_position: Some(after),
    };
    replica.shard.read(&replica.table, &request.into(), 0).unwrap().outcome.try_into().unwrap()
}

fn everything() -> Vec<Filter> {
    let all = |name: &str| Filter { namespace: name.into(), key: Bytes::new(), prefix: true };
    vec![all(""), all("defaulta")]
}

#[test]
fn the_changes_rebuild_the_keys_and_each_filter_gets_its_own() {
    let mut kinds = BTreeSet::new();
    for seed in seeds(100) {
        println!("seed {seed}");
        let (mut workload, mut replica) = (Workload::new(seed), Replica::default());
        let (mut mirror, mut position) = (BTreeMap::new(), 0);
        let mut follow = |replica: &Replica, workload: &mut Workload| {
            let all = read(replica, &everything(), position);
            assert_eq!(all.changes.len() as u64, all.latest_position - position);

            let filters = [workload.filter(), workload.filter(), workload.filter()];
            let concerns = |filter: &Filter, found: &ShardChange| {
                filter.matches(&found.namespace, found.change.as_ref().unwrap())
            };
            let wanted = all.changes.iter().filter(|c| filters.iter().any(|f| concerns(f, c)));
            assert!(wanted.eq(&read(replica, &filters, position).changes), "{filters:?}");
            let mut watchers = Watchers::default();
            (0..3).for_each(|n| watchers.insert(n, &filters[n as usize..][..1]));
            watchers.remove(0, &filters[..1]);
            let woken =
                (1..3).filter(|&n| all.changes.iter().any(|c| concerns(&filters[n as usize], c)));
            assert_eq!(replica.shard.watchers_of(&watchers, position), woken.collect());

            position = all.position;
            for ShardChange { namespace, change, .. } in all.changes {
                let change = change.unwrap();
                let name = (namespace, change.key.clone());
                kinds.insert(change.kind());
                match change.kind() {
                    ChangeKind::Put => drop(mirror.insert(name, (change.value, change.revision))),
                    ChangeKind::DeletePrefix => {
                        mirror.retain(|(own, key), _| *own != name.0 || !key.starts_with(&name.1));
                    }
                    _ => assert!(mirror.remove(&name).is_some(), "{change:?} of an absent key"),
                }
            }
        };
        for _ in 0..200 {
            let mut command = workload.with_locks().command();
            command.limits = command.limits.map(|l| Limits { history_bytes: 2_000, ..l });
            replica.apply(&command).iter().for_each(|outcome| workload.observe(outcome));
            if workload.rng.u8(..10) == 0 {
                replica.restart();
            }
            follow(&replica, &mut workload);
        }
        while let Some(time_us) = replica.shard.sweep_due_us() {
            replica.apply(&Command { time_us, sweep_keys: 3, ..Default::default() });
            follow(&replica, &mut workload);
        }
        let keys = replica.records().map(|(key, record)| {
            let (namespace, key) = split_record_key(key).unwrap();
            ((namespace.to_owned(), Bytes::copy_from_slice(key)), (record.value, record.version))
        });
        assert_eq!(mirror, keys.collect());
    }
    assert_eq!(kinds.len(), 4, "{kinds:?}");
}

#[test]
fn a_position_just_before_the_oldest_change_resumes_and_an_older_one_does_not() {
    let (mut workload, mut replica) = (Workload::new(1), Replica::default());
    (0..200).for_each(|_| drop(replica.apply(&workload.command())));
    let ReadChangesResponse { dropped_position: dropped, latest_position: latest, .. } =
        read(&replica, &[], 0);
    assert!(0 < dropped && dropped + 1 < latest);
    for after in [dropped - 1, dropped, dropped + 1] {
        let response = read(&replica, &everything(), after);
        let positions = response.changes.iter().map(|change| change.position);
        let end = if after < dropped { after } else { latest };
        assert!(positions.eq(after + 1..=end) && response.position == end, "{after}: {response:?}");
    }
}

#[test]
fn a_checkpoint_keeps_the_history_unless_the_shard_is_busy() {
    let (mut workload, mut replica, mut kept) = (Workload::new(2), Replica::default(), [0; 2]);
    for _ in 0..300 {
        for _ in 0..if workload.rng.u8(..20) == 0 { 60 } else { 1 } {
            replica.apply(&workload.command());
        }
        let is_snapshot = workload.rng.u8(..10) == 0;
        let purpose = if is_snapshot { Purpose::Snapshot } else { Purpose::Checkpoint };
        replica.shard.save(&mut replica.table, purpose);
        let (shard, table) = (Shard::open(&replica.table).unwrap(), replica.table.clone());
        let restarted = Replica { shard, table, ..Default::default() };
        let from = read(&restarted, &[], 0).dropped_position;
        let [own, other] = [&replica, &restarted].map(|r| read(r, &everything(), from));
        assert_eq!((&own.changes, own.position), (&other.changes, other.position));
        assert!(!is_snapshot || own == other);
        kept[usize::from(own == other)] += u32::from(!is_snapshot);
    }
    assert!(kept.iter().all(|&count| count > 10), "{kept:?}");
}
