//! The stored formats: their exact bytes, and their decoders on damaged input.

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use ringkeep_proto::FEATURE_LEVEL;
use ringkeep_proto::v1::{put_request::Expiry, *};

use super::random::Workload;
use super::{Replica, seeds};
use crate::cache::tags::Tags;
use crate::format::layout::{Cached, Life, Record, SUMMARY_KEY, Summary};
use crate::{Command, Fault, Limits, Shard, Write};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Flips, inserts, cuts or overwrites a few bytes.
fn mutate(rng: &mut Rng, bytes: &[u8]) -> Bytes {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.usize(1..3) {
        let at = rng.usize(..=bytes.len());
        let end = bytes.len().min(at + rng.usize(1..10));
        match rng.u8(..6) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, rng.u8(..)),
            2 => bytes[at..end].fill([0, 0xFF][rng.usize(..2)]),
            _ => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        }
    }
    bytes.into()
}

/// If this fails, data that is already on disks has become unreadable.
#[test]
fn stored_bytes_are_stable() {
    let id =
        |sequence| WriteId { client: 7, sequence, floor: 2, expires_at_us: 99, predecessor: 1 };
    let write = |sequence, operation| Write {
        id: Some(id(sequence)),
        operation: Some(operation),
        unit: None,
    };
    let (namespace, expiry) = (String::from("n"), Some(Expiry::TtlMs(1)));
    let put = PutRequest { key: "k".into(), value: "v".into(), expiry, ..Default::default() };
    let put = PutRequest { namespace: namespace.clone(), ..put };
    let delete = DeletePrefixRequest { namespace, prefix: "k".into(), whole_namespace: false };
    let limits =
        Some(Limits { retry_entries: 9, retry_bytes: 8, tombstones: 7, ..Default::default() });
    let writes = vec![write(2, put.into()), write(3, delete.into())];
    let command =
        Command { time_us: 16, writes, limits, sweep_keys: 0, digest: true, ..Default::default() };
    let limits = Some(Limits {
        history_bytes: 1,
        leases: 2,
        claim_bytes: 3,
        lock_waiters: 4,
        ..Default::default()
    });
    let expiries = vec![crate::Expiry { lease_id: 1, claim_id: 2, renewals: 3 }];
    let sweep = Command { limits, sweep_keys: 5, expiries, shard: 6, ..Default::default() };

    let entry = [
        "5571e45a",
        "09 1000000000000000",
        "1229 0a18 090700000000000000 1002 1802 216300000000000000 2801",
        "120d 120b 0a016e 12016b 1a0176 2001",
        "1224 0a18 090700000000000000 1003 1802 216300000000000000 2801",
        "1208 4206 0a016e 12016b",
        "1a06 0809 1008 1807",
        "2801",
    ];
    assert_eq!(hex(&command.to_entry()), entry.concat().replace(' ', ""));
    let entry = "c387bc45 1a08 2801 3002 3803 4004 2005 3206 0801 1002 1803 3806";
    assert_eq!(hex(&sweep.to_entry()), entry.replace(' ', ""));

    let mut replica = Replica::default();
    replica.apply(&command);
    let stored = replica.save().iter().map(|(key, value)| format!("{}={}", hex(key), hex(value)));
    let wanted = [
        // The summary, with a tombstone.
        "00 = 0801 1010 1811 2001 2802 30f807 3a0e 0a04026e006b 1011 1a04026e006b 4802 \
         5209 0a016e 1204 0801 1002",
        // A client's floor, expiry and two outcomes.
        "01 0000000000000007 = 0802 1063 1a0e 0802 120a 0863 1206 1204 0801 1010 \
         1a0a 0803 1206 0863 1202 4200",
        // A record's kind, version, deadline and value.
        "02 6e 00 6b = 01 1000000000000000 f803000000000000 76",
        // Its entry in the expiry index.
        "03 00000000000003f8 026e006b =",
        // Chunks of history: a put whose value was not kept, a prefix delete, and the open one.
        "07 0000000000000000 = 81 1000000000000000 04000000 00000000 026e006b",
        "07 0000000000000001 = 04 1100000000000000 04000000 00000000 026e006b",
        "07 0000000000000002 =",
    ];
    assert_eq!(Vec::from_iter(stored), wanted.map(|pair| pair.replace(' ', "")));
}

#[test]
fn stored_leases_and_claims_are_stable() {
    let (namespace, name, lease_id) = (String::from("n"), Bytes::from("l"), 0x4003);
    let terms = Some(Terms { owner: "o".into(), value: "v".into(), ..Default::default() });
    let claim = ClaimRequest { namespace, name, lease_id, claim_id: 1, terms, wait: true };
    let (namespace, expiry) = (String::from("n"), Some(Expiry::LeaseId(lease_id)));
    let operations: [Operation; _] = [
        GrantLeaseRequest {
            ttl_ms: 100,
            label: "h".into(),
            end_on_disconnect: true,
            ..Default::default()
        }
        .into(),
        RenewLeaseRequest { lease_id }.into(),
        claim.clone().into(),
        ClaimRequest { claim_id: 2, terms: None, ..claim.clone() }.into(),
        BreakLockRequest { namespace: claim.namespace, name: claim.name, token: 0 }.into(),
        PutRequest { namespace, key: "k".into(), value: "v".into(), expiry, ..Default::default() }
            .into(),
    ];
    let (writes, limits, mut replica) =
        (writes(operations), Some(Limits::STANDARD), Replica::default());
    replica.apply(&Command { time_us: 16, writes, limits, shard: 3, ..Default::default() });
    let stored = replica.save().iter().filter(|(key, _)| key[0] > 1);
    let wanted = [
        // An ephemeral record has its lease in place of a deadline.
        "02 6e 00 6b = 02 1300000000000000 0340000000000000 76",
        "04 0000000000004003 = 0864 1001 1810 220168 2801 3801",
        // A broken holder, and a waiter.
        "05 0000000000004003 0000000000000001 = 0a036e006c 1206 22016f 2a0176 2011 28ffffffff0f \
         3011 3810 4010",
        "05 0000000000004003 0000000000000002 = 0a036e006c 1200 1812 28ffffffff0f",
        "06 0000000000004003 026e006b =",
        "07 0000000000000000 = 01 1300000000000000 04000000 01000000 026e006b 76",
    ];
    let stored = stored.map(|(key, value)| format!("{}={}", hex(key), hex(value)));
    assert_eq!(Vec::from_iter(stored), wanted.map(|pair| pair.replace(' ', "")));
}

#[test]
fn stored_entries_tickets_holds_filters_and_budgets_are_stable() {
    let (namespace, tags) = (|| String::from("n"), vec![Bytes::from("t")]);
    let take = |key: &'static str| TakeTicketRequest {
        namespace: namespace(),
        key: key.into(),
        ttl_ms: 1,
        tags: tags.clone(),
        replace_version: 0,
    };
    let entry = Some(NewEntry { value: "v".into(), not_found: false, ttl_ms: 1, stale_ms: 2 });
    let settings = Some(NamespaceSettings { policy: Policy::Cache.into(), max_bytes: 9 });
    let operations: [Operation; _] = [
        take("k").into(),
        FillRequest { namespace: namespace(), key: "k".into(), ticket: 16, entry }.into(),
        HoldRequest {
            namespace: namespace(),
            key: "h".into(),
            ttl_ms: 1,
            tags: tags.clone(),
            repeat_after_ms: 3,
        }
        .into(),
        StartBloomBuildRequest {
            namespace: namespace(),
            name: "f".into(),
            capacity: 1,
            error_rate: 0.25,
            needs_vouching: false,
        }
        .into(),
        AddToBloomRequest {
            namespace: namespace(),
            name: "f".into(),
            items: vec!["item".into()],
            build: 0,
            ..Default::default()
        }
        .into(),
        SetNamespaceRequest { namespace: namespace(), settings, version: 0 }.into(),
    ];
    let mut replica = Replica::default();
    replica.apply(&Command {
        time_us: 16,
        writes: writes(operations),
        limits: Some(Limits::STANDARD),
        ..Default::default()
    });
    let mut stored = replica.save().clone();
    stored.retain(|key, _| ![1, 7].contains(&key[0]));
    let (page_key, page) = stored.pop_last().unwrap();
    let bits: Vec<_> = page.iter().enumerate().filter(|(_, byte)| **byte != 0).collect();
    assert_eq!(
        (hex(&page_key), page.len(), bits),
        ("0c00000000000000130000000000000000".into(), 4_096, vec![(1_611, &64), (3_673, &16)])
    );
    let wanted = [
        // The summary, with the namespace's size and budget, and the time of the last add.
        "00 = 0801 1010 1814 2001 2802 30c817 4080 8040 4801 5209 0a016e 1204 0801 1002 \
         5a0f 0a016e 120a 0a04 0801 1009 1014 1809 6810",
        // A cache entry has a flag, its stale period and its tags before its value.
        "02 6e 00 6b = 03 1100000000000000 c80b000000000000 00 0200000000000000 0200 0174 76",
        "03 0000000000000bc8 026e006b =",
        "08 6e 00 0174 6b =",
        // The hold's ticket, and the hold.
        "09 0000000000000012 = 0a04026e0068 10f807 1a020174",
        "0a 0000000000000012 = 0a04026e0068 20f807 2801 3003",
        "0b 6e 00 66 = 1213 0813 1001 1802 2001 29000000000000d03f 3001",
    ];
    let stored = stored.iter().map(|(key, value)| format!("{}={}", hex(key), hex(value)));
    assert_eq!(Vec::from_iter(stored), wanted.map(|pair| pair.replace(' ', "")));
}

/// A hash, the elements of a deleted one, a prepared attempt, a decision, and a cut with a copy.
fn with_transactions() -> Replica {
    let elements = |key: &'static str| {
        let elements = vec![Element::new("f".into(), Some("v".into()))];
        let kind = CollectionKind::Hash.into();
        Operation::from(PutElementsRequest {
            key: key.into(),
            kind,
            elements,
            ..Default::default()
        })
    };
    let cut = |step: CutStep| CutRequest { cut: 5, step: step.into(), pause_ms: 1 }.into();
    let part = Some(TxnRequest { success: vec![elements("h")], ..Default::default() });
    let operations = [
        elements("h"),
        elements("gone"),
        cut(CutStep::Pause),
        cut(CutStep::Resume),
        DeleteRequest { key: "gone".into(), ..Default::default() }.into(),
        PrepareRequest { attempt: 1, primary: 2, part, ttl_ms: 1, ..Default::default() }.into(),
        DecideRequest {
            attempt: 3,
            participants: vec![4],
            deadline_us: 99,
            guards_hold: true,
            success_room: Some(9),
            ..Default::default()
        }
        .into(),
    ];
    let (writes, limits, mut replica) =
        (writes(operations), Some(Limits::STANDARD), Replica::default());
    let outcomes = replica.apply(&Command { time_us: 16, writes, limits, ..Default::default() });
    assert_eq!(outcomes.iter().find_map(Outcome::error), None);
    replica
}

#[test]
fn stored_collections_transactions_and_cuts_are_stable() {
    let mut replica = with_transactions();
    let stored = replica.save().iter().filter(|(key, _)| ![1, 7].contains(&key[0]));
    let stored = stored.map(|(key, value)| format!("{}={}", hex(key), hex(value)));
    let wanted = [
        // The summary, with the last collection's id and the cut.
        "00 = 0801 1010 1814 2001 2803 40808040 4803 520f 0a0764656661756c74 1204 0801 1003 7002 7801 \
         8a0112 090500000000000000 1012 1810 30908ece1c",
        // A collection's record has its header in place of a value.
        "02 64656661756c74 00 68 = 04 1000000000000000 0000000000000000 0a0408011001 1001 1802",
        "0d 0000000000000001 000020544b23b823 66 = 76",
        "0d 0000000000000002 000020544b23b823 66 = 76",
        "0e 0000000000000002 =",
        "0f 0000000000000012 0264656661756c7400676f6e65 = 01 04 1100000000000000 0000000000000000 \
         0a0408011001 1002 1802",
        // The prepared attempt, with its pin and its write; and the decision.
        "10 0000000000000000 0000000000000001 = 0802 10f807 1a0e 0a0a0264656661756c740068 1802 2814 \
         3233 1231 0a0a0264656661756c740068 121b 04 1400000000000000 0000000000000000 \
         0a0408011001 1001 1802 1a06 0a0166 120176 3a00 4209 0a0764656661756c74",
        "11 0000000000000000 0000000000000003 = 0802 1063 1a0104",
    ];
    assert_eq!(Vec::from_iter(stored), wanted.map(|pair| pair.replace(' ', "")));
}

#[test]
fn damaged_collections_transactions_and_cuts_give_faults_and_never_a_panic() {
    let (intact, mut faults) = (with_transactions().save().clone(), 0);
    let operations: [Operation; _] = [
        FinishRequest { attempt: 1, verdict: Verdict::Success.into() }.into(),
        DeleteRequest { key: "h".into(), ..Default::default() }.into(),
    ];
    let mut writes = writes(operations);
    writes.iter_mut().for_each(|write| write.id.as_mut().unwrap().client = 8);
    let limits = Some(Limits::STANDARD);
    let command = Command { time_us: 17, writes, limits, sweep_keys: 9, ..Default::default() };
    let page = GetElementsRequest { key: "h".into(), limit: 9, ..Default::default() }.into();
    for (seed, (key, value)) in seeds(5_000).zip(intact.iter().cycle()) {
        let (mut table, rng) = (intact.clone(), &mut Rng::with_seed(seed));
        match rng.bool() {
            true => table.insert(mutate(rng, key), value.clone()),
            false => table.insert(key.clone(), mutate(rng, value)),
        };
        let used = Shard::open(&table).and_then(|mut shard| {
            shard.read(&table, &page, 17)?;
            shard.apply(&mut table, &command, &mut Vec::new())?;
            shard.export(&table, 5, |_| true).map(drop)
        });
        faults += u32::from(used.is_err());
    }
    assert!(faults > 500, "{faults}");
}

fn writes(operations: impl IntoIterator<Item = Operation>) -> Vec<Write> {
    let write = |(sequence, operation)| {
        let id = WriteId { client: 7, sequence, expires_at_us: 99, ..Default::default() };
        Write { id: Some(id), operation: Some(operation), unit: None }
    };
    (1..).zip(operations).map(write).collect()
}

#[test]
fn a_table_that_is_not_of_this_format_is_refused() {
    let open = |feature_level| {
        let summary = Summary { feature_level, ..Summary::default() }.encode_to_vec();
        Shard::open(&super::Map::from([(SUMMARY_KEY.into(), summary.into())])).err()
    };
    assert!((1..=FEATURE_LEVEL).all(|level| open(level).is_none()));
    assert!(matches!(open(FEATURE_LEVEL + 1), Some(Fault::NewerLevel(_))));
    assert!(matches!(open(0), Some(Fault::Malformed(_))));
    assert!(matches!(Shard::open(&super::Map::new()), Err(Fault::Malformed(_))));
}

#[test]
fn a_damaged_entry_is_refused_and_a_resealed_one_never_panics() {
    let mut applied = 0;
    for seed in seeds(100) {
        println!("seed {seed}");
        let (mut workload, mut replica) = (Workload::new(seed), Replica::default());
        for _ in 0..50 {
            let command = workload.with_locks().with_caches().command();
            let entry = command.to_entry();
            for _ in 0..5 {
                let damaged = mutate(&mut workload.rng, &entry);
                // Raft's own entries are empty, and four zeros are the checksum of nothing.
                let valid = damaged == entry || damaged.is_empty() || damaged == [0; 4][..];
                assert_eq!(Command::from_entry(damaged).is_ok(), valid);

                let body = mutate(&mut workload.rng, &entry[4..]);
                let mut resealed = [&crc32fast::hash(&body).to_le_bytes(), &body[..]].concat();
                if Command::level_of(&resealed) > 1 {
                    resealed[..4].iter_mut().for_each(|byte| *byte = !*byte);
                }
                if let Ok(command) = Command::from_entry(resealed.into()) {
                    let mut table = replica.save().clone();
                    let mut shard = Shard::open(&table).unwrap();
                    applied += u32::from(shard.apply(&mut table, &command, &mut vec![]).is_ok());
                }
            }
            replica.apply(&command).iter().for_each(|outcome| workload.observe(outcome));
        }
    }
    assert!(applied > 1_000, "only {applied} mutations got past the decoder");
}

#[test]
fn a_damaged_table_gives_faults_and_never_a_panic() {
    // How often each kind of key was damaged so that it showed.
    let mut faults = [0; 13];
    for seed in seeds(100) {
        println!("seed {seed}");
        let (mut workload, mut replica) = (Workload::new(seed), Replica::default());
        for _ in 0..80 {
            let outcomes = replica.apply(&workload.with_locks().with_caches().command());
            outcomes.iter().for_each(|outcome| workload.observe(outcome));
        }
        let mut commands: Vec<_> = (0..10).map(|_| workload.command()).collect();
        // Only an invalidation reads the index of tags, and few random entries live to be in it.
        let time_us = replica.shard.time_us();
        let command = |sequence, operation| {
            let id =
                WriteId { client: 9, sequence, expires_at_us: time_us + 999, ..Default::default() };
            let writes = vec![Write { id: Some(id), operation: Some(operation), unit: None }];
            Command { time_us, writes, limits: Some(Limits::STANDARD), ..Default::default() }
        };
        let (key, tag) = (Bytes::from("a tagged key"), Bytes::from("tag"));
        let hold = HoldRequest { key: key.clone(), tags: vec![tag.clone()], ..Default::default() };
        let HoldResponse { hold } =
            replica.apply(&command(1, hold.into())).remove(0).try_into().unwrap();
        let entry = Some(NewEntry { ttl_ms: 999, ..Default::default() });
        replica.apply(&command(
            2,
            ReleaseHoldRequest { key, hold, entry, ..Default::default() }.into(),
        ));
        let target = Some(invalidate_request::Target::Tag(tag));
        commands.insert(0, command(3, InvalidateRequest { target, ..Default::default() }.into()));
        let intact = replica.save();
        for (key, value) in intact.iter().cycle().take(200) {
            let (mut table, rng) = (intact.clone(), &mut workload.rng);
            if rng.u8(..4) == 0 {
                table.remove(key);
                table.insert(mutate(rng, key), value.clone());
            } else {
                table.insert(key.clone(), mutate(rng, value));
            }
            let used = Shard::open(&table).and_then(|mut shard| {
                for command in &commands {
                    shard.read(&table, &workload.get().into(), command.time_us)?;
                    shard.read(&table, &workload.scan().into(), command.time_us)?;
                    let filters = vec![workload.filter()];
                    let after_position = Some(shard.latest_position().saturating_sub(5));
                    shard.read(
                        &table,
                        &ReadChangesRequest { filters, after_position, for_near_cache: false }
                            .into(),
                        0,
                    )?;
                    shard.read(
                        &table,
                        &TestBloomRequest { items: vec!["a".into()], ..Default::default() }.into(),
                        0,
                    )?;
                    shard.read(&table, &ReadUsageRequest::default().into(), 0)?;
                    shard.read(&table, &ListLocksRequest::default().into(), command.time_us)?;
                    shard.apply(&mut table, command, &mut Vec::new())?;
                }
                let expiries = super::end_all(&shard);
                shard.apply(&mut table, &expiries, &mut Vec::new())?;
                shard.save(&mut table, crate::Purpose::Checkpoint);
                Ok(())
            });
            faults[usize::from(key[0])] += u32::from(used.is_err());
        }
    }
    assert!(faults.iter().all(|&count| count > 0), "{faults:?}");
}

#[test]
fn a_record_that_parses_is_written_back_the_same() {
    let cached = Some(Cached { not_found: false, stale_ms: 2, tags: Tags::pack(&["t".into()]) });
    let stored = [None, cached].map(|cached| {
        Record {
            version: 9,
            life: Life::Until { deadline_us: 1 },
            value: "value".into(),
            cached,
            header: None,
        }
        .to_bytes()
    });
    for seed in seeds(20_000) {
        let bytes = mutate(&mut Rng::with_seed(seed), &stored[seed as usize % 2]);
        match Record::parse(bytes.clone()) {
            Ok(record) => assert_eq!(record.to_bytes(), bytes),
            Err(_) => assert!(bytes.len() < 17 || ![1, 2].contains(&bytes[0])),
        }
    }
}
