//! Crashes, power cuts and failing disks never lose a synced frame or revive a cut one.

use super::*;

const FAULTS: [Fault; 4] = [Fault::PowerCut, Fault::Crash, Fault::IoError, Fault::DiskFull];

/// What the log's user knows.
#[derive(Default)]
struct Model {
    /// Every payload that may be in the log, from frame 1.
    payloads: Vec<Bytes>,
    durable_frames: usize,
    released_before: u64,
    created: bool,
    totals: LogStats,
}

impl Model {
    /// Recovers, checks what was replayed, and uses the log until `steps` are done or it fails.
    fn run(&mut self, disk: &Arc<SimDisk>, rng: &mut Rng, steps: usize) -> Result<()> {
        if !self.created {
            Log::create(disk.clone(), SEGMENT_BYTES)?;
            self.created = true;
        }
        let (mut log, frames) = open(disk.clone())?;
        let kept = log.next_frame() as usize - 1;
        assert!((self.durable_frames..=self.payloads.len()).contains(&kept), "lost or made up");
        self.payloads.truncate(kept);
        self.durable_frames = kept;
        let first = kept - frames.len();
        assert!((first as u64) < self.released_before.max(1), "released too much");
        assert_eq!(frames, (1..).zip(self.payloads.clone()).skip(first).collect::<Frames>());
        self.totals.torn_tails_cut += log.stats().torn_tails_cut;

        for _ in 0..steps {
            match rng.u8(..10) {
                0..6 => {
                    // Equal lengths line new frames up with stale ones.
                    let len = [40, 40, 40, 40, 0, 131, 131, 700][rng.usize(..8)];
                    self.payloads.push(random_bytes(rng, len));
                    log.append(self.payloads.last().unwrap())?;
                    continue;
                }
                6 => log.seal()?,
                _ => log.sync()?,
            }
            self.durable_frames = self.payloads.len();
            if rng.bool() {
                self.released_before = self.released_before.max(rng.u64(..=log.next_frame()));
                log.release_before(self.released_before)?;
            }
        }
        self.totals.segments_recycled += log.stats().segments_recycled;
        Ok(())
    }

    /// Runs with a fault armed, and returns whether it tripped.
    fn run_to_fault(&mut self, power: &Power, disk: &Arc<SimDisk>, rng: &mut Rng) -> bool {
        let outcome = self.run(disk, rng, 40);
        let tripped = power.tripped();
        assert!(
            matches!((&outcome, tripped), (Ok(()), false) | (Err(Error::Io { .. }), true)),
            "{outcome:?}"
        );
        power.restore();
        tripped
    }
}

#[test]
fn survives_a_fault_at_every_call_and_again_at_every_call_of_recovery() {
    let mut totals = LogStats::default();
    for (seed, fault) in (0..12).zip(FAULTS.into_iter().cycle()) {
        'calls: for call in 0.. {
            for recovery_call in 0..20 {
                let power = Power::new(seed << 32 | call << 8 | recovery_call);
                let (disk, mut model) = (SimDisk::new(&power), Model::default());
                let mut rng = Rng::with_seed(seed);
                power.fail_after(call, fault);
                if !model.run_to_fault(&power, &disk, &mut rng) {
                    break 'calls;
                }
                power.fail_after(recovery_call, Fault::PowerCut);
                model.run_to_fault(&power, &disk, &mut rng);
                model.run(&disk, &mut rng, 10).unwrap();
                power.cut();
                model.run(&disk, &mut rng, 0).unwrap();
                totals.segments_recycled += model.totals.segments_recycled;
                totals.torn_tails_cut += model.totals.torn_tails_cut;
            }
        }
    }
    assert!(totals.segments_recycled > 100 && totals.torn_tails_cut > 100, "{totals:?}");
}

#[test]
fn survives_long_runs_of_mixed_faults() {
    for seed in 0..500 {
        println!("seed {seed}");
        let (power, mut rng) = (Power::new(seed), Rng::with_seed(!seed));
        let (disk, mut model) = (SimDisk::new(&power), Model::default());
        for _ in 0..60 {
            power.fail_after(rng.u64(..30), FAULTS[rng.usize(..4)]);
            model.run_to_fault(&power, &disk, &mut rng);
            if rng.u8(..4) == 0 {
                power.cut();
            }
        }
        model.run(&disk, &mut rng, 0).unwrap();
    }
}

#[test]
fn an_unsynced_tail_is_cut_wherever_it_tore_and_stays_cut() {
    let frame = frame_bytes(40);
    for (at, hole_bytes) in (frame..4 * frame).flat_map(|at| [(at, 1), (at, 4 * frame - at)]) {
        let (_power, disk, mut log) = new_log(1);
        log.append(&[1; 40]).unwrap();
        log.sync().unwrap();
        (2..=4).for_each(|fill| log.append(&[fill; 40]).unwrap());
        let file = disk.open(&segment_name(1)).unwrap();
        let lost: Vec<u8> =
            file.read_all().unwrap()[at..][..hole_bytes].iter().map(|b| !b).collect();
        file.write_at(at as u64, &lost).unwrap();

        let (mut log, mut frames) = open(disk.clone()).unwrap();
        assert_eq!(frames.len(), at / frame);
        // With the seal before it, this ends where the next stale frame begins.
        frames.push((log.next_frame(), vec![9; 8].into()));
        log.append(&[9; 8]).unwrap();
        log.sync().unwrap();
        assert_eq!(open(disk).unwrap().1, frames);
    }
}
