//! Freezes a replica's state for a backup.

use ringkeep_proto::v1::{Error, ErrorCode, ExportShardRequest};
use ringkeep_shard::Command;

use super::Replica;
use crate::core::apply::state::Unsaved;
use crate::core::env::Env;
use crate::core::jobs::Work;

pub enum Export {
    /// Waits for the leader's entry at this index and term, which follows all that was acknowledged.
    Asked {
        id: u64,
        cut: u64,
        after: Option<(u64, u64)>,
    },
    Writing {
        id: u64,
    },
}

impl Replica {
    pub fn start_export(
        &mut self,
        id: u64,
        request: ExportShardRequest,
        env: &mut Env,
    ) -> Result<(), Error> {
        if self.export.is_some() {
            return Err(Error::new(ErrorCode::Busy, "another backup is reading the shard"));
        }
        let after = match request.salvage {
            true => None,
            false if self.raw.raft.lead_transferee.is_some() => return Err(self.not_leader()),
            false => {
                let index =
                    self.propose(Command::default(), env).ok_or_else(|| self.not_leader())?;
                Some((index, self.raw.raft.term))
            }
        };
        self.export = Some(Export::Asked { id, cut: request.cut, after });
        Ok(())
    }

    pub(super) fn wants_export(&mut self, env: &mut Env) -> bool {
        let Some(Export::Asked { after, .. }) = self.export else { return false };
        let Some((index, term)) = after else { return true };
        if self.lead.is_none() || self.raw.raft.term != term {
            self.abandon_export(env);
            return false;
        }
        self.applier.seen.index >= index
    }

    pub(super) fn write_export(&mut self, unsaved: Unsaved, env: &mut Env) {
        let Some(Export::Asked { id, cut, after }) = self.export else { return };
        let index = unsaved.checkpoint.index;
        let unapplied = self.log().entries_after(index).take_while(|_| after.is_none());
        let entries = unapplied.map(|entry| entry.data.clone()).collect();
        self.export = Some(Export::Writing { id });
        let min_free_bytes = env.space.free_beside_spools_bytes();
        env.start_job(Work::Export { unsaved, entries, id, cut, min_free_bytes });
    }

    pub(super) fn exported(&mut self, result: Result<u64, Error>, env: &mut Env) {
        if let Some(Export::Writing { id }) = self.export.take() {
            env.exports.insert(id, result);
        }
    }

    pub(super) fn is_exporting(&self) -> bool {
        matches!(self.export, Some(Export::Writing { .. }))
    }

    pub(super) fn abandon_export(&mut self, env: &mut Env) {
        if let Some(Export::Asked { id, .. }) = self.export {
            self.export = None;
            env.exports.insert(id, Err(self.not_leader()));
        }
    }
}
