//! Calls and peer messages that are well addressed and otherwise wrong must not stop a node.
//! An entry that passes its checksum is trusted, so those are only ever empty here.

use fastrand::Rng;
use prost::Message;
use ringkeep_proto::META_GROUP;
use ringkeep_proto::v1::{put_request::Expiry, *};

use super::cluster::{CLUSTER_ID, Cluster, SHARDS};
use super::{boundary, checksummed, mutate, seeds};
use crate::core::config::MAX_PENDING_CALLS;
use crate::wire::{
    Checkpoint, Chunk, ConfigChange, Entry, FinishedMove, Hello, Offer, PeerBatch, Pong, Pull,
    Pulled, RaftMessage, ReplicaRef, Roster,
};

fn odd_call(rng: &mut Rng, mut call: Call) -> Call {
    let (n, id) = (boundary(rng, 5), call.write_id.as_mut().unwrap());
    let key = call.operation.as_ref().unwrap().key().unwrap().1.clone();
    let operation: Operation = match rng.u8(..6) {
        0 => PutRequest { key, expiry: Some(Expiry::TtlMs(n)), ..Default::default() }.into(),
        1 => IncrementRequest { key, delta: n as i64, ..Default::default() }.into(),
        2 => SetTtlRequest { key, ttl_ms: Some(n), ..Default::default() }.into(),
        3 => GetRequest { key, consistency: rng.i32(-1..3), ..Default::default() }.into(),
        4 => DeletePrefixRequest { prefix: key, ..Default::default() }.into(),
        _ => {
            let (limit, max_bytes) = (n as u32, boundary(rng, 5) as u32);
            ScanShardRequest { start_key: key, limit, max_bytes, ..Default::default() }.into()
        }
    };
    let txn = TxnRequest { success: vec![operation.clone(); rng.usize(..3)], ..Default::default() };
    call.operation = Some(if rng.u8(..4) == 0 { txn.into() } else { operation });
    let fields = [
        &mut id.client,
        &mut id.sequence,
        &mut id.floor,
        &mut id.expires_at_us,
        &mut id.predecessor,
    ];
    for field in fields {
        *field = if rng.u8(..6) == 0 { boundary(rng, *field) } else { *field };
    }
    match rng.u8(..8) {
        0 => Call { shard: [SHARDS, META_GROUP, u32::MAX][rng.usize(..3)], ..call },
        1 | 2 => Call::decode(&mutate(rng, &call.encode_to_vec())[..]).unwrap_or_default(),
        _ => call,
    }
}

#[test]
fn every_odd_call_gets_one_reply() {
    for seed in seeds(20) {
        println!("seed {seed}");
        let (mut cluster, mut rng) = (Cluster::start(), Rng::with_seed(seed));
        cluster.nodes[0].replies.clear();
        for id in 0..1_000 {
            let call = Call { id, ..odd_call(&mut rng, cluster.call()) };
            cluster.submit(1, vec![call]);
            if id % 20 == 19 {
                cluster.tick();
            }
        }
        cluster.tick();
        let replies = &mut cluster.nodes[0].replies;
        replies.sort_by_key(|reply| reply.id);
        assert!(replies.iter().map(|reply| reply.id).eq(0..1_000));
        assert!(replies.iter().any(|reply| reply.outcome.as_ref().unwrap().error().is_none()));
    }
}

#[test]
fn a_node_that_is_full_of_calls_still_takes_a_renewal() {
    let mut cluster = Cluster::start();
    let (put, renewal) = (cluster.call(), cluster.call());
    let key = put.operation.as_ref().unwrap().key().unwrap().1.clone();
    let get = GetRequest { key, consistency: Consistency::Local.into(), ..Default::default() };
    let get = Call { id: 0, operation: Some(get.into()), ..put.clone() };
    let renew = RenewLeaseRequest { lease_id: ringkeep_proto::lease::id(1, renewal.shard) };
    let ids = [put.id, renewal.id];
    cluster.submit(1, vec![get; MAX_PENDING_CALLS]);
    cluster.submit(1, vec![put, Call { operation: Some(renew.into()), ..renewal }]);
    cluster.tick();
    let is_busy = ids.map(|id| {
        let reply = cluster.nodes[0].replies.iter().find(|reply| reply.id == id).unwrap();
        reply.outcome.as_ref().unwrap().error().unwrap().code() == ErrorCode::Busy
    });
    assert_eq!(is_busy, [true, false]);
}

fn odd_batch(rng: &mut Rng, cluster: &Cluster) -> PeerBatch {
    let (core, from_node_id) = (&cluster.nodes[0].core, rng.u64(2..=3));
    let status = core.replicas().nth(rng.usize(..=SHARDS as usize)).unwrap();
    let ReplicaStatus { group, term, commit_index: commit, .. } = status;
    let (_, placement) = core.map().unwrap().groups().find(|(own, _)| *own == group).unwrap();
    let mut voters: Vec<_> = placement.replicas.iter().map(ReplicaRef::from).collect();
    let replica_on = |id| voters.iter().find(|voter| voter.node_id == id).unwrap().replica_id;
    let (from, to) = (replica_on(from_node_id), replica_on(1));
    let (kind, reject, entries) = (rng.i32(0..12), rng.bool(), rng.usize(..3));
    let context = [&[][..], raft::CAMPAIGN_TRANSFER, &[1, 0, 0, 0, 0, 0, 0, 0], &[0; 99]];
    let context = context[rng.usize(..4)].to_vec().into();
    let data = if rng.u8(..8) == 0 { &b"damaged"[..] } else { &[] };
    let (snapshot_id, last, running) = (rng.u64(..2), rng.bool(), rng.bool());
    voters.extend(
        rng.bool().then(|| ReplicaRef { replica_id: boundary(rng, 4), node_id: rng.u64(..5) }),
    );
    rng.shuffle(&mut voters);
    let learners = voters.split_off(rng.usize(..=voters.len()));
    let roster = Some(Roster { voters, learners, version: rng.u64(..3) });
    let meta: bytes::Bytes = mutate(rng, &core.meta().unwrap().to_bytes()).into();
    let config_change = ConfigChange { roster: roster.clone(), meta: meta.clone() };
    let config_change: bytes::Bytes =
        if rng.bool() { checksummed(&config_change.encode_to_vec()) } else { Vec::new() }.into();
    let mut near = |near| if rng.bool() { near } else { boundary(rng, near) };

    let checkpoint =
        Some(Checkpoint { index: near(commit + 3), term: near(term), roster, meta: meta.clone() });
    let message = RaftMessage {
        group,
        kind,
        from,
        to,
        term: near(term),
        index: near(commit),
        log_term: near(term),
        entries: (0..entries)
            .map(|_| Entry {
                term: near(term),
                data: data.into(),
                config_change: config_change.clone(),
            })
            .collect(),
        commit: near(commit),
        commit_term: near(term),
        reject,
        reject_hint: near(commit),
        context,
        offer: Some(Offer { snapshot_id, checkpoint: checkpoint.clone() }),
    };
    let pull = Pull { group, snapshot_id, offset: near(0) };
    // An empty table, or one with only a summary.
    let summary = crate::wire::Pair { key: vec![0].into(), value: Some(vec![8, 1].into()) };
    let pairs = vec![summary; entries];
    let chunk = Chunk { format_version: 1, snapshot_id, offset: pull.offset, checkpoint, pairs };
    let pulled =
        Pulled { pull: Some(pull), data: checksummed(&chunk.encode_to_vec()).into(), last };
    let ping = cluster.sent.iter().filter(|b| b.from_node_id == 1).find_map(|batch| batch.ping);
    let ping = ping.map(|ping| crate::wire::Ping { sent_at_us: near(ping.sent_at_us), ..ping });
    let [time_us, wall_us, logged_us, committed_us] = [cluster.now.wall_us; 4].map(&mut near);
    PeerBatch {
        cluster_id: CLUSTER_ID,
        from_node_id,
        to_node_id: 1,
        raft: vec![message],
        pulls: vec![pull],
        pulled: vec![pulled],
        ping,
        pong: Some(Pong {
            ping,
            running,
            time_us,
            wall_us,
            logged_us,
            committed_us,
            stepped_to_us: 0,
        }),
        hello: Some(Hello { map_version: near(1), ..Default::default() }),
        meta,
        finished_moves: vec![FinishedMove { group, move_version: near(0) }],
        hints: vec![checksummed(&Pull { group, ..pull }.encode_to_vec()).into()],
        scrubbed: vec![crate::wire::Scrubbed { group, index: near(40), hash: near(0) }],
    }
}

#[test]
fn odd_peer_messages_never_stop_a_node() {
    let (mut refused, mut sent) = (0, 0);
    let malformed = |cluster: &Cluster| {
        cluster.nodes[0].core.counters().get("malformed_messages").copied().unwrap_or(0)
    };
    for seed in seeds(200) {
        println!("seed {seed}");
        let (mut cluster, mut rng) = (Cluster::start(), Rng::with_seed(seed));
        for _ in 0..40 {
            cluster.write();
            for _ in 0..rng.usize(..8) {
                // Apart, since an odd map is counted like an odd message.
                let mut rest = odd_batch(&mut rng, &cluster);
                let (raft, before) = (std::mem::take(&mut rest.raft), malformed(&cluster));
                let PeerBatch { cluster_id, from_node_id, to_node_id, .. } = rest;
                cluster.deliver(PeerBatch {
                    cluster_id,
                    from_node_id,
                    to_node_id,
                    raft,
                    ..Default::default()
                });
                (refused, sent) = (refused + malformed(&cluster) - before, sent + 1);
                cluster.deliver(rest);
            }
            cluster.tick();
        }
    }
    assert!((sent / 10..sent * 9 / 10).contains(&refused), "{refused} of {sent} were refused");
}
