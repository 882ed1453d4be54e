//! What a command that stalled, because a shard had no quorum, means for those after it.
//!
//! **Each is answered in time.** A command's [`Patience`] counts from when it arrived. One that
//! has spent all of it behind a command that stalled is refused, and never runs.
//!
//! **None overtakes a write whose outcome is unknown.** Such a write may still be on its way, in the
//! socket of a paused node for one. Its id expires when its patience ends, and a shard refuses it in
//! any entry of that time or later. So the connection's next command, on any shard, waits for one of
//! two things:
//!
//! - The write's shard commits an entry of that time. The write is then applied or void for good.
//! - The shard is out of reach, and the time has passed on every leader's clock. The write is then
//!   in a log already or void for good, and a new leader commits or drops it before it serves a read.
//!   Without this, one dead shard would keep the connection from all the others.

use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_node::Host;
use ringkeep_node::core::MAX_SKEW_US;
use ringkeep_proto::v1::{self, Error, ErrorCode, Verdict};
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::Shards;
use ringkeep_routing::router::{MIN_STALL, PATIENCE, Patience, UnknownWrite};
use tokio::time::{Instant, sleep};

/// How often those who wait behind a stall look at their patience.
pub const STALL_POLL: Duration = Duration::from_millis(50);
/// Two leaders of a shard are each within the skew of a majority, and those overlap.
const MAX_CLOCK_GAP_US: u64 = 2 * MAX_SKEW_US as u64;
/// A shard that answers no read for this long is out of reach.
const REACH_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Stalls {
    /// When a command last ended because it was stalled.
    gave_up_at: Option<Instant>,
    unknown_writes: Vec<UnknownWrite>,
}

pub fn behind_stall() -> Error {
    let message = "the command did not run, since it was queued behind one that stalled; a shard \
                   has no quorum, so see `ringkeep cluster status`";
    Error::new(ErrorCode::Busy, message)
}

impl Stalls {
    fn was_behind_stall(&self, arrived_at: Instant) -> bool {
        self.gave_up_at.is_some_and(|at| at >= arrived_at)
    }

    pub fn refuses(&self, arrived_at: Instant, has_hung_up: bool) -> bool {
        self.was_behind_stall(arrived_at) && (has_hung_up || arrived_at.elapsed() >= PATIENCE)
    }

    pub fn patience_for(&self, host: &Host, arrived_at: Instant) -> Result<Patience, Error> {
        // One that is late only because a long pipeline is being served still rides out a failover.
        let left = PATIENCE.checked_sub(arrived_at.elapsed());
        let follows_stall = self.was_behind_stall(arrived_at);
        let left = left.unwrap_or(if follows_stall { Duration::ZERO } else { PATIENCE });
        let patience = Patience::until(host.client()?.now() + left);
        if follows_stall {
            patience.note_stall_ahead();
        }
        Ok(patience)
    }

    /// Notes how a command has ended.
    pub fn learn_from(&mut self, patience: &Patience) {
        if patience.has_given_up() {
            self.give_up();
        }
        self.unknown_writes.extend(patience.take_unknown_writes());
    }

    /// All that has arrived so far is behind a stall.
    pub fn give_up(&mut self) {
        self.gave_up_at = Some(Instant::now());
    }

    pub fn has_unknown_writes(&self) -> bool {
        !self.unknown_writes.is_empty()
    }

    /// Waits until no earlier write can take effect after the command that `patience` is for.
    pub async fn shut_out_unknown_writes(
        &mut self,
        host: &Host,
        patience: &Patience,
    ) -> Result<(), Error> {
        let client = host.client()?;
        let patience_ends = async {
            sleep(MIN_STALL).await;
            while !patience.is_over(client.now()) {
                sleep(STALL_POLL).await;
            }
        };
        let writes = self.unknown_writes.clone();
        let all = join_all(writes.into_iter().map(|write| async move {
            tokio::select! {
                () = log_passes_expiry(host, client, write) => {}
                () = expires_out_of_reach(host, client, write) => {}
            }
        }));
        tokio::select! {
            biased;
            _ = all => {
                self.unknown_writes.clear();
                Ok(())
            }
            () = patience_ends => {
                self.give_up();
                Err(behind_stall())
            }
        }
    }
}

async fn sleep_until_cluster_time(host: &Host, time_us: u64) {
    while let Some(left_us @ 1..) = time_us.checked_sub(host.cluster_time_us()) {
        sleep(Duration::from_micros(left_us)).await;
    }
}

async fn log_passes_expiry(host: &Host, client: &WireClient, write: UnknownWrite) {
    sleep_until_cluster_time(host, write.expires_at_us).await;
    // It goes through the log, changes nothing, and calls an attempt that no one has made aborted
    // exactly if the log's time has reached the deadline.
    let attempt = client.random().max(1);
    let inquire = v1::InquireRequest { attempt, deadline_us: write.expires_at_us };
    loop {
        let answer = client.call_shard::<v1::InquireResponse>(write.shard, inquire.into()).await;
        if answer.is_ok_and(|answer| answer.verdict() == Verdict::Aborted) {
            return;
        }
        sleep(STALL_POLL).await;
    }
}

async fn expires_out_of_reach(host: &Host, client: &WireClient, write: UnknownWrite) {
    sleep_until_cluster_time(host, write.expires_at_us + MAX_CLOCK_GAP_US).await;
    // A leader that serves reads may hold the write in an entry that it has yet to commit.
    let client = client.with_timeout(REACH_TIMEOUT);
    let read = v1::ReadUsageRequest { only_with_settings: true };
    loop {
        let answer = client.call_shard::<v1::ReadUsageResponse>(write.shard, read.into()).await;
        if answer.is_err_and(|error| error.code() == ErrorCode::Unavailable) {
            return;
        }
        sleep(STALL_POLL).await;
    }
}
