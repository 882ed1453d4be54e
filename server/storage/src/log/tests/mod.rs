//! The log in ordinary use. `crash` and `damage` hold the faults.

mod crash;
mod damage;

use fastrand::Rng;

use super::*;
use crate::{
    RealDisk,
    sim::{Fault, Power, SimDisk},
    tests::random_bytes,
};

const SEGMENT_BYTES: u64 = 512;

type Frames = Vec<(u64, Bytes)>;

fn open(disk: Arc<dyn Disk>) -> Result<(Log, Frames)> {
    let mut frames = Frames::new();
    let log = Log::open(disk, SEGMENT_BYTES, &mut |frame, payload| {
        frames.push((frame, payload));
        Ok(())
    })?;
    Ok((log, frames))
}

fn new_log(seed: u64) -> (Arc<Power>, Arc<SimDisk>, Log) {
    let power = Power::new(seed);
    let disk = SimDisk::new(&power);
    Log::create(disk.clone(), SEGMENT_BYTES).unwrap();
    let (log, _) = open(disk.clone()).unwrap();
    (power, disk, log)
}

#[test]
fn replays_frames_of_any_size_from_a_real_disk() {
    let dir = tempfile::tempdir().unwrap();
    let disk = Arc::new(RealDisk::open(dir.path()).unwrap());
    let (mut rng, mut written) = (Rng::with_seed(1), Frames::new());
    for len in [0, 1, 100, 448, 449, 3 << 20, 7, 0] {
        Log::create(disk.clone(), SEGMENT_BYTES).unwrap();
        let (mut log, frames) = open(disk.clone()).unwrap();
        assert!(frames == written);
        let payload = random_bytes(&mut rng, len);
        log.append(&payload).unwrap();
        log.sync().unwrap();
        written.push((written.len() as u64 + 1, payload));
        assert_eq!(log.next_frame(), written.len() as u64 + 1);
    }
}

#[test]
fn a_cycle_is_one_write_and_one_sync_and_idling_is_free() {
    let (power, disk, mut log) = new_log(1);
    let before = power.mutating_calls();
    log.append(b"payload").unwrap();
    log.sync().unwrap();
    log.sync().unwrap();
    assert_eq!(power.mutating_calls() - before, 2);
    log.seal().unwrap();
    log.seal().unwrap();
    assert_eq!(power.mutating_calls() - before, 4);
    assert_eq!(open(disk).unwrap().0.next_frame(), 2);
}

#[test]
fn released_segments_are_recycled_and_spares_are_bounded() {
    let (_power, disk, mut log) = new_log(1);
    (0..100).for_each(|_| log.append(&[1; 200]).unwrap());
    log.sync().unwrap();
    log.release_before(96).unwrap();
    let (mut log, frames) = open(disk.clone()).unwrap();
    assert_eq!(frames[0].0, 95, "frame 96 shares its segment with frame 95");
    assert_eq!(disk.files().len(), 1 + 3 + MAX_SPARE_SEGMENTS);

    (0..3).for_each(|_| log.append(&[2; 200]).unwrap());
    log.release_before(u64::MAX).unwrap();
    assert_eq!(log.stats(), LogStats { segments_recycled: 2, torn_tails_cut: 0 });
    assert_eq!(open(disk).unwrap().1, [(103, vec![2; 200].into())]);
}

#[test]
fn the_segment_size_may_change_between_runs() {
    let (_power, disk, _) = new_log(1);
    for (run, segment_bytes) in [128, 4096, 200, 512].into_iter().enumerate() {
        let mut log = Log::open(disk.clone(), segment_bytes, &mut |_, _| Ok(())).unwrap();
        assert_eq!(log.next_frame(), run as u64 * 50 + 1);
        for _ in 0..50 {
            log.append(&[3; 60]).unwrap();
            log.release_before(log.next_frame() - 1).unwrap();
        }
    }
}

#[test]
fn a_failed_log_stays_failed() {
    let (power, _disk, mut log) = new_log(1);
    log.append(b"payload").unwrap();
    power.fail_after(0, Fault::IoError);
    log.sync().unwrap_err();
    power.restore();
    assert!(log.sync().is_err() && log.append(b"more").is_err() && log.seal().is_err());
}
