//! What a leader makes of units, on a shard that is a plain map.

use std::collections::BTreeMap;

use bytes::Bytes;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{GetResponse, Level, Operation, Record};

use crate::Unit;
use crate::call::Call;
use crate::leader::{Effects, Forwarded, Setting};
use crate::reply::Reply;
use crate::table::{Command, Keys, Run};
use crate::wire::{decode_replies, encode_units};

const SHARDS: u32 = 16;

/// Panics halfway, when it has read its key and changed it.
pub static FAULTY: Command = Command::new(
    Level::Write,
    "bug",
    2,
    Keys::ONE,
    Run::Draft(|draft, call| {
        draft.string(&call.key(1))?;
        draft.update(&call.key(1), "half".into());
        std::panic::resume_unwind(Box::new(()))
    }),
    "key",
);

/// The leader of `n`, which holds 41.
fn lead(args: &[&'static str]) -> Effects {
    let mut call =
        Call::new(args.iter().copied().map(Bytes::from).collect(), "".into(), None).unwrap();
    call.script = matches!(call.command.run, Run::Script(_)).then(|| call.args[1].clone());
    let key = crate::draft::Key { namespace: "".into(), name: "n".into() };
    let request = encode_units(&[Unit::Single(call)], key, false);
    let records = BTreeMap::from([(
        &b"n"[..],
        Record { value: "41".into(), version: 7, ..Default::default() },
    )]);
    let mut read = |read: &Operation| {
        Some(GetResponse { record: records.get(&read.key()?.1[..]).cloned() }.into())
    };
    let setting = Setting { shard: shard_of(b"n", SHARDS), shards: SHARDS, now_us: 0, seed: 0 };
    Forwarded::decode(&request).run(setting, &mut read).0
}

#[test]
fn effects_guard_what_was_read_and_carry_the_reply() {
    for args in [&["incr", "n"][..], &["eval", "return redis.call('incr', KEYS[1])", "1", "n"]] {
        let Effects { transaction, reply, .. } = lead(args);
        assert_eq!(decode_replies(reply).unwrap(), [Reply::Encoded(":42\r\n".into())]);
        assert_eq!((transaction.guards.len(), transaction.success.len()), (1, 1));
    }
}

#[test]
fn a_leader_declines_what_is_long_reaches_further_or_fails() {
    assert_ne!(shard_of(b"n", SHARDS), shard_of(b"other", SHARDS));
    let scripts = [
        "redis.call('incr', 'n') return redis.call('get', 'other')",
        "redis.call('incr', 'n') return redis.call('set', 'other', 1)",
        "redis.call('incr', 'n') return redis.call('rk.fence', 'other', 1)",
        "redis.call('incr', 'n') return redis.call('flushdb')",
        "redis.call('incr', 'n') return redis.call('keys', '*')",
        "redis.call('incr', 'n') return redis.call('publish', 'a', 'b')",
        "redis.call('incr', 'n') return redis.call('copy', 'n', 'n', 'db', 1)",
        "while true do redis.call('incr', 'n') end",
        "redis.call('incr', 'n') while true do end",
        "pcall(redis.pcall, 'bug', 'n') return 1",
    ];
    let others = [vec!["bug", "n"], vec!["setrange", "n", "8000000", "x"], vec!["lcs", "n", "n"]];
    for args in scripts.map(|script| vec!["eval", script, "1", "n"]).iter().chain(&others) {
        let Effects { transaction, reply, .. } = lead(args);
        assert_eq!((transaction, reply), Default::default(), "{args:?}");
    }
}

#[test]
fn a_garbled_request_is_declined_or_run_and_never_panics() {
    let call = Call::new(vec!["incrby".into(), "n".into(), "2".into()], "".into(), None).unwrap();
    let sound = encode_units(
        &[Unit::Single(call)],
        crate::draft::Key { namespace: "".into(), name: "n".into() },
        true,
    );
    for seed in crate::seeds(20_000) {
        let (mut rng, mut request) = (fastrand::Rng::with_seed(seed), sound.clone());
        let mut body = request.body.to_vec();
        for _ in 0..rng.u8(1..4) {
            let at = rng.usize(..body.len());
            body[at] = rng.u8(..32);
        }
        request.body = body.into();
        let setting = Setting { shard: 0, shards: 1, now_us: 0, seed };
        let units = Forwarded::decode(&request);
        let (effects, _) = units.run(setting, &mut |_| Some(GetResponse::default().into()));
        assert!(effects.transaction.success.len() <= units.keys().count(), "seed {seed}");
    }
}
