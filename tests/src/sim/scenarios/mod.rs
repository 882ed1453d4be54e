//! Failures that users of similar systems have met, each staged step by step. The features'
//! invariants hold throughout. Those that need real sockets or files are in `tests/processes`.

mod disks;
mod healing;
mod keys;
mod locks;
mod membership;
mod time;
mod watches;

use std::time::Duration;

use ringkeep_proto::v1::{Error, Operation, Outcome};

use super::{Checked, Plan, Sim};

const LONG: Duration = Duration::from_secs(30);

fn response<T: TryFrom<Outcome, Error = Error>>(outcome: Outcome) -> Checked<T> {
    outcome.try_into().map_err(|error: Error| error.message)
}

/// Runs `story` on a serving cluster with one client, under several seeds.
fn stage(adjust: impl Fn(&mut Plan), story: impl Fn(&mut Sim) -> Checked) {
    for seed in 0..5 {
        let mut plan = Plan::calm(seed);
        adjust(&mut plan);
        let mut sim = Sim::new(plan, false);
        sim.add_client(0, false);
        let told = sim
            .run_until("it serves", LONG, |sim| sim.all_groups_serve())
            .and_then(|()| story(&mut sim))
            .and_then(|()| sim.features.iter_mut().try_for_each(|feature| feature.finish()));
        assert_eq!(told, Ok(()), "seed {seed}");
    }
}

impl Sim {
    fn await_outcome(&mut self, client: usize) -> Checked<Outcome> {
        self.run_until("the call ends", 2 * LONG, |sim| sim.clients[client].is_idle())?;
        Ok(self.clients[client].outcomes.pop().expect("a call was made"))
    }

    fn call(&mut self, operation: impl Into<Operation>) -> Checked<Outcome> {
        self.submit(0, operation.into(), LONG, None);
        self.await_outcome(0)
    }

    fn shard_leader(&self) -> usize {
        self.leader(0).expect("the shard has a leader")
    }

    /// The leader, and then the two followers.
    fn roles(&self) -> [usize; 3] {
        let leader = self.shard_leader();
        [leader, (leader + 1) % 3, (leader + 2) % 3]
    }
}
