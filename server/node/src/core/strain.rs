//! Has followers wait longer for their leaders after a write of about a million elements.
//!
//! All of its replicas save and free that much at the same time, which can keep a busy machine from
//! its heartbeats. An election would only add to the work. A leader whose process dies is still
//! noticed at once, by its connection.

/// Of the write-behind layer. The largest value, or an entry of small writes, adds less.
const MIN_EXCESS_BYTES: usize = 32 << 20;
/// Others may take this much longer over it than we did.
const LASTS_TICKS: u32 = 200;
const EXTRA_ELECTION_TICKS: usize = 40;

#[derive(Default)]
pub struct Strain {
    ticks_left: u32,
}

impl Strain {
    pub fn tick(&mut self, excess_bytes: usize) {
        self.ticks_left = match excess_bytes {
            MIN_EXCESS_BYTES.. => LASTS_TICKS,
            _ => self.ticks_left.saturating_sub(1),
        };
    }

    pub fn extra_election_ticks(&self) -> usize {
        if self.ticks_left > 0 { EXTRA_ELECTION_TICKS } else { 0 }
    }
}

#[test]
fn only_a_very_large_write_delays_elections_and_only_for_a_while() {
    let mut strain = Strain::default();
    strain.tick(ringkeep_proto::limits::MAX_VALUE_BYTES);
    assert_eq!(strain.extra_election_ticks(), 0);
    strain.tick(MIN_EXCESS_BYTES);
    for _ in 0..LASTS_TICKS {
        assert_eq!(strain.extra_election_ticks(), EXTRA_ELECTION_TICKS);
        strain.tick(0);
    }
    assert_eq!(strain.extra_election_ticks(), 0);
}
