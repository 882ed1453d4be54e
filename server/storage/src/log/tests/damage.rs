//! Damage to a sealed log is reported or is harmless.

use super::{frame::Framing, *};
use crate::tests::mutate;

/// A sealed log with spare, closed, oversized and recycled segments, and the frames it retains.
fn sealed_log() -> (Arc<SimDisk>, Frames) {
    let (_power, disk, mut log) = new_log(1);
    let mut rng = Rng::with_seed(1);
    for frame in 1..=31 {
        log.append(&random_bytes(&mut rng, if frame == 25 { 600 } else { 75 })).unwrap();
        if frame == 22 {
            log.release_before(21).unwrap();
        }
    }
    log.seal().unwrap();
    assert!(log.stats().segments_recycled > 0 && !log.spares.is_empty());
    let (_, frames) = open(disk.clone()).unwrap();
    (disk, frames)
}

/// Whether `damage` is reported. If it is not, it must have changed no frame.
fn is_reported(damage: impl FnOnce(&SimDisk)) -> bool {
    let (disk, frames) = sealed_log();
    damage(&disk);
    let before = disk.files();
    match open(disk.clone()) {
        Ok((log, found)) => {
            assert_eq!((found, log.next_frame()), (frames, 32));
            false
        }
        Err(error) => {
            assert!(matches!(error, Error::Damaged(_)), "{error}");
            assert_eq!(disk.files(), before);
            true
        }
    }
}

fn is_needed(name: &str) -> bool {
    segment_number(name).is_none_or(|number| number >= 6)
}

#[test]
fn every_flipped_byte_is_reported_or_harmless() {
    let (disk, frames) = sealed_log();
    let mut reported = 0;
    for (name, len) in disk.files() {
        let flip = |&at: &u64| is_reported(|disk| assert!(disk.flip_byte(&name, at)));
        reported += (0..len).filter(flip).count();
    }
    let frame_bytes: usize = frames.iter().map(|(_, payload)| HEADER_BYTES + payload.len()).sum();
    assert!(reported >= frame_bytes);
}

#[test]
fn every_truncated_or_missing_file_is_reported_unless_it_is_a_spare() {
    for (name, len) in sealed_log().0.files() {
        for at in 0..len {
            assert_eq!(is_reported(|disk| assert!(disk.truncate(&name, at))), is_needed(&name));
        }
        assert_eq!(is_reported(|disk| disk.remove(&name).unwrap()), is_needed(&name));
    }
    assert!(is_reported(|disk| disk.list().unwrap().iter().for_each(|n| disk.remove(n).unwrap())));
}

#[test]
fn a_lost_or_stale_manifest_is_reported() {
    let (disk, _) = sealed_log();
    let stale = disk.open(MANIFEST).unwrap().read_all().unwrap();
    open(disk.clone()).unwrap().0.append(&[1; 400]).unwrap();
    disk.create(MANIFEST).unwrap().write_at(0, &stale).unwrap();
    assert!(matches!(open(disk.clone()), Err(Error::Damaged(_))));
    disk.remove(MANIFEST).unwrap();
    assert!(matches!(Log::create(disk, SEGMENT_BYTES), Err(Error::Damaged(_))));
}

#[test]
fn a_newer_format_is_refused() {
    let (disk, _) = sealed_log();
    let mut bytes = b"RKEEPLOG\x02\0\0\0anything".to_vec();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    disk.create(MANIFEST).unwrap().write_at(0, &bytes).unwrap();
    assert!(matches!(open(disk), Err(Error::NewerFormat { found: 2, .. })));
}

#[test]
fn a_payload_cannot_pass_for_a_frame() {
    let (_power, disk, mut log) = new_log(1);
    // Each claims that the torn frame around it was synced: one is from another log, and one is
    // from this log but another place.
    let foreign = Framing { salt: 1 << 63, segment: 1 }.encode_header(32, 2, 32, None);
    let misplaced = log.manifest.framing(1).encode_header(128, 2, 128, None);
    log.append(&[foreign, misplaced].concat()).unwrap();
    disk.flip_byte(&segment_name(1), 20);
    assert_eq!(open(disk).unwrap().1, []);
}

#[test]
fn mutated_files_replay_only_a_prefix_of_the_true_frames() {
    let mut rng = Rng::with_seed(4);
    let (mut reported, mut opened) = (0, 0);
    for _ in 0..5_000 {
        let (disk, frames) = sealed_log();
        let name = rng.choice(disk.list().unwrap()).unwrap();
        let mut bytes = disk.open(&name).unwrap().read_all().unwrap();
        mutate(&mut rng, &mut bytes);
        disk.create(&name).unwrap().write_at(0, &bytes).unwrap();
        match open(disk) {
            // Wiping the last frames together with their seal looks like a torn tail.
            Ok((_, found)) if frames.starts_with(&found) => opened += 1,
            Err(Error::Damaged(_)) => reported += 1,
            other => panic!("{:?}", other.map(|(_, found)| found)),
        }
    }
    assert!(reported > 1_000 && opened > 100);
}
