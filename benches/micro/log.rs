//! The write-ahead log on a real disk: what a sync costs, and how batching spreads it.

use std::sync::Arc;

use criterion::{Criterion, Throughput};
use ringkeep_storage::{Log, RealDisk};

const SEGMENT_BYTES: u64 = 8 << 20;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("log");
    for (frames, frame_bytes) in [(1, 128), (256, 128), (16, 16 << 10)] {
        // Not the system's temporary directory, which may be in memory.
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let disk = Arc::new(RealDisk::open(dir.path()).unwrap());
        Log::create(disk.clone(), SEGMENT_BYTES).unwrap();
        let mut log = Log::open(disk, SEGMENT_BYTES, &mut |_, _| Ok(())).unwrap();
        let payload = vec![7; frame_bytes];

        group.throughput(Throughput::Bytes((frames * frame_bytes) as u64));
        group.bench_function(format!("sync {frames} x {frame_bytes} bytes"), |b| {
            b.iter(|| {
                (0..frames).try_for_each(|_| log.append(&payload)).unwrap();
                log.sync().unwrap();
                // As after a checkpoint, so that segments are recycled and the disk does not fill.
                log.release_before(log.next_frame()).unwrap();
            });
        });
    }
}
