//! Snapshot chunks and log frames that are damaged, with and without a valid checksum.

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use ringkeep_storage::sim::{MemoryEngine, Power, SimDisk};
use ringkeep_storage::{Cache, Disk, Generation, Store};

use super::cluster::{Cluster, config, later, log_of};
use super::{boundary, checksummed, mutate, seeds};
use crate::core::Core;
use crate::core::apply::state::Unsaved;
use crate::core::snapshot::spool;
use crate::wire::{Frame, Pull};

#[test]
fn a_damaged_chunk_is_refused_and_an_accepted_one_fits_the_engine() {
    let power = Power::new(0);
    let (disk, generation) = (SimDisk::new(&power), Generation::new(MemoryEngine::new(&power), 1));
    let mut store = Store::new(generation.clone(), Cache::new(1 << 16, 0));
    (0..30).for_each(|n| store.set(vec![n * 8, n].into(), Some(vec![n; 3].into()), true));
    let state = store.freeze();
    let (checkpoint, size) = Default::default();
    let unsaved = Unsaved { group: 0, checkpoint, feature_level: 1, size, state, spool: None };
    let start = spool::End { snapshot_id: 5, offset: 0, chunk_bytes: 20, min_free_bytes: 0 };
    spool::write(&*disk, start, &unsaved).unwrap().unwrap();

    let (mut pull, mut chunks, mut pairs) =
        (Pull { group: 0, snapshot_id: 5, offset: 0 }, vec![], vec![]);
    while let Some(data) = spool::read(&*disk, &pull) {
        let chunk = spool::open(data.clone(), &pull).unwrap();
        pairs.extend(chunk.pairs.into_iter().map(|pair| (pair.key, pair.value.unwrap())));
        assert_eq!(chunk.checkpoint.is_some(), pairs.len() == 30);
        chunks.push((pull, data.clone()));
        pull.offset = spool::next_offset(pull.offset, &data);
    }
    assert_eq!(pairs, Vec::from_iter(unsaved.state.all().map(Result::unwrap)));
    assert!(spool::open(chunks[0].1.clone(), &chunks[1].0).is_none());

    let mut accepted = 0;
    for seed in seeds(20_000) {
        let mut rng = Rng::with_seed(seed);
        let (pull, data) = rng.choice(&chunks).unwrap();
        let damaged = Bytes::from(mutate(&mut rng, data));
        assert_eq!(spool::open(damaged.clone(), pull).is_some(), damaged == data);

        if let Some(chunk) = spool::open(checksummed(&mutate(&mut rng, &data[4..])).into(), pull) {
            assert!(chunk.pairs.is_sorted_by(|a, b| a.key < b.key));
            assert!(chunk.pairs.iter().all(|pair| pair.key.first() != Some(&0xFF)));
            generation.write(chunk.pairs.iter().map(|p| (&p.key[..], None)), Bytes::new()).unwrap();
            accepted += 1;
        }

        let file = mutate(&mut rng, &[&(data.len() as u32).to_le_bytes(), &data[..]].concat());
        disk.create(&spool::file_name(6)).unwrap().write_at(0, &file).unwrap();
        let pull = Pull { group: 0, snapshot_id: 6, offset: boundary(&mut rng, 0) };
        let read = spool::read(&*disk, &pull).and_then(|read| spool::open(read, &pull));
        assert!(read.is_none(), "seed {seed}: the chunk is of another snapshot");
    }
    assert!(accepted > 1_000);
}

fn damage(rng: &mut Rng, frames: &[Frame]) -> Vec<Vec<u8>> {
    let mut frames = frames.to_vec();
    // The last records weigh most.
    let at = rng.usize([0, frames.len() - 6][rng.clone().usize(..2)]..frames.len());
    let how = rng.u8(..8);
    match (how, frames[at].groups.last_mut()) {
        (0, _) => drop(frames.remove(at)),
        (1, _) => frames.truncate(at),
        (2, _) => {
            frames[at].cluster_time_us = boundary(rng, 0);
            frames[at].clock_offset_us = boundary(rng, 0) as i64;
        }
        (3..=6, Some(r)) => {
            let mut fields = vec![&mut r.term, &mut r.vote, &mut r.commit_index, &mut r.generation];
            fields.extend([&mut r.checkpoint_index, &mut r.first_index]);
            fields.extend(r.entries.iter_mut().map(|entry| &mut entry.term));
            let field = fields.swap_remove(rng.usize(..fields.len()));
            *field = boundary(rng, *field);
        }
        _ => {}
    }
    let mut payloads: Vec<_> = frames.iter().map(Frame::encode_to_vec).collect();
    if how == 7 {
        payloads[at] = mutate(rng, &payloads[at]);
    }
    payloads
}

/// The log's own checksums are valid, so this is what a bug or a misplaced file would leave.
#[test]
fn a_log_with_wrong_contents_is_refused_or_runs_but_never_panics() {
    let cluster = Cluster::start();
    let node = &cluster.nodes[0];
    let run = |payloads: &[Vec<u8>]| -> Result<(), crate::Error> {
        let mut now = cluster.now;
        let (mut core, _) = Core::open(config(1), node.storage.clone(), log_of(payloads), now)?;
        for _ in 0..30 {
            now = later(now);
            cluster.sent.iter().for_each(|batch| core.peer_batch(batch.clone(), now));
            core.tick(now);
            core.flush(now)?.log.inspect(|write| core.log_synced(write.number));
        }
        Ok(())
    };
    run(&Vec::from_iter(node.frames.iter().map(Frame::encode_to_vec))).unwrap();

    let (mut refused, mut panicked) = (0, Vec::new());
    for seed in seeds(2_000) {
        let payloads = damage(&mut Rng::with_seed(seed), &node.frames);
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(&payloads))) {
            Ok(result) => refused += u32::from(result.is_err()),
            Err(_) => panicked.push(seed),
        }
    }
    assert!(panicked.is_empty(), "these seeds panicked: {panicked:?}");
    assert!(refused > 100, "only {refused} logs were refused");
}
