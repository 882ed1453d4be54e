//! Runs forwarded Redis commands on a leader's shard state. It only reads: what they would write goes
//! back to the replica, which proposes it.

use bytes::Bytes;
use prost::Message;
use ringkeep_commands::leader::{Effects, Forwarded, Setting};
use ringkeep_proto::internal::{UnitRequest, UnitResponse};
use ringkeep_proto::v1::{Operation, Outcome, TxnRequest, WriteId};
use ringkeep_shard::{Doubts, Fault, Read, Shard, Speculation, Table, UnitEffects};

use crate::core::env::Caller;

/// A request that may write, from its arrival until its reply.
pub struct Unit {
    pub caller: Caller,
    pub id: WriteId,
    pub request: UnitRequest,
    pub commands: Forwarded,
    /// How often its effects were stale, or it went from waiting for one key to another.
    pub setbacks: u32,
    /// The key that it last waited for.
    pub awaited: Option<u32>,
}

/// Of the scripts that a batch runs, each counted as often as it does.
const MAX_INLINE_SCRIPT_BYTES: usize = 256 << 10;

/// Units that run back to back. Each sees the writes of those before it.
pub struct Batch {
    /// Of the leader that began it.
    pub term: u64,
    pub units: Vec<Unit>,
    pub time_us: u64,
    /// The leader holds its lease, so a unit that writes nothing needs no log entry.
    pub may_read: bool,
    /// Effects that follow others hold only in the same entry.
    pub max_bytes: usize,
    /// Filled by the run, for the first of the units.
    pub decisions: Vec<Decision>,
}

pub enum Decision {
    Reply(Bytes),
    Log(TxnRequest, UnitEffects),
    /// It reaches another shard, and is for the node to run.
    HandOver,
}

impl Batch {
    /// It would likely prove too heavy for the core's thread, and be run twice.
    pub fn has_large_script(&self) -> bool {
        self.units.iter().map(|unit| unit.commands.script_bytes()).sum::<usize>()
            > MAX_INLINE_SCRIPT_BYTES
    }

    /// Decides at least one unit. Returns the work, which passes `max_work_bytes` by at most one's.
    pub fn run(
        &mut self,
        shard: &Shard,
        table: &impl Table,
        setting: Setting,
        max_work_bytes: usize,
    ) -> Result<usize, Fault> {
        self.decisions.clear();
        let mut speculation = shard.speculate(table, self.time_us);
        let (mut work_bytes, mut bytes, mut logged) = (0, 0, 0);
        for (at, unit) in self.units.iter().enumerate() {
            if work_bytes > max_work_bytes {
                break;
            }
            let seed = setting.seed.wrapping_add((at as u64) << 32);
            let setting = Setting { seed, ..setting };
            let (Effects { transaction, reply, spans_shards }, doubts, work) =
                run(&unit.commands, &mut speculation, setting)?;
            work_bytes += work;
            if spans_shards && !unit.request.is_repeat {
                self.decisions.push(Decision::HandOver);
                continue;
            }
            let is_read = self.may_read && doubts == Doubts::default();
            let is_declined = reply.is_empty();
            if transaction.success.is_empty() && (is_read || is_declined) && !unit.request.is_repeat
            {
                self.decisions.push(Decision::Reply(reply));
                continue;
            }
            bytes += transaction.encoded_len() + reply.len();
            if logged > 0 && bytes > self.max_bytes {
                break;
            }
            let goes_on = at + 1 < self.units.len() && speculation.write(&transaction)?;
            let follows = if doubts.follows { logged } else { 0 };
            self.decisions.push(Decision::Log(transaction, UnitEffects { reply, follows }));
            logged += 1;
            if !goes_on {
                break;
            }
        }
        Ok(work_bytes)
    }
}

/// Answers a request that only reads, and returns the work.
pub fn read(
    request: &UnitRequest,
    shard: &Shard,
    table: &impl Table,
    setting: Setting,
) -> Result<(Read, usize), Fault> {
    let mut speculation = shard.speculate(table, setting.now_us);
    let (Effects { transaction, reply, .. }, doubts, work_bytes) =
        run(&Forwarded::decode(request), &mut speculation, setting)?;
    // A fence is checked in the log.
    let body = if transaction.success.is_empty() { reply } else { Bytes::new() };
    let read = match doubts.is_pinned {
        true => Read::pinned(),
        false => Read::plain(UnitResponse { body, is_logged: false }.into(), doubts.ahead_of_log),
    };
    Ok((read, work_bytes))
}

fn run<T: Table>(
    commands: &Forwarded,
    speculation: &mut Speculation<T>,
    setting: Setting,
) -> Result<(Effects, Doubts, usize), Fault> {
    let mut fault = None;
    let mut read = |read: &Operation| -> Option<Outcome> {
        speculation.read(read).map_err(|cause| fault = Some(cause)).ok()
    };
    let (mut effects, work_bytes) = commands.run(setting, &mut read);
    let doubts = speculation.conclude(&mut effects.transaction);
    fault.map_or(Ok((effects, doubts, work_bytes)), Err)
}
