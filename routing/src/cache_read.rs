//! Every decision on the way from a key to its value, as a synchronous state machine. The Rust
//! client and the Redis port's `RK.GET` both carry it out.
//!
//! A caller takes only what the cluster holds after its call began, or what it loads itself. It
//! never shares a load that began earlier, since an update may have returned in between.

use bytes::Bytes;
use ringkeep_proto::v1::{
    LookupRequest, LookupResponse, Operation, TakeTicketRequest, TakeTicketResponse,
};

/// After this many of others' loads have left it nothing, a caller loads for itself. Otherwise a
/// value that cannot be stored would be loaded by all who want it, one after another.
const MAX_FRUITLESS_LOADS: u8 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ReadStage {
    #[default]
    Look,
    Wait {
        loading: u64,
    },
    Take {
        replace_version: u64,
    },
    /// The entry just looked up is the answer.
    Hit,
    Load {
        ticket: u64,
    },
    LoadUnstored,
}

#[derive(Debug, Default)]
pub struct ReadProgress {
    pub stage: ReadStage,
    fruitless_loads: u8,
}

impl ReadProgress {
    /// Starts at taking the ticket, to refresh the entry that has this version.
    pub fn replacing(replace_version: u64) -> Self {
        Self { stage: ReadStage::Take { replace_version }, ..Self::default() }
    }

    /// The call to make for the present step. `None` once there is no more to ask.
    pub fn request(
        &self,
        namespace: String,
        key: Bytes,
        tags: &[Bytes],
        ttl_ms: u64,
    ) -> Option<Operation> {
        Some(match self.stage {
            ReadStage::Look => LookupRequest { namespace, key, wait_while_loading: 0 }.into(),
            ReadStage::Wait { loading } => {
                LookupRequest { namespace, key, wait_while_loading: loading }.into()
            }
            ReadStage::Take { replace_version } => {
                TakeTicketRequest { namespace, key, ttl_ms, tags: tags.to_vec(), replace_version }
                    .into()
            }
            ReadStage::Hit | ReadStage::Load { .. } | ReadStage::LoadUnstored => return None,
        })
    }

    pub fn looked_up(&mut self, response: &LookupResponse, is_usable: bool) {
        if matches!(self.stage, ReadStage::Wait { loading } if loading != response.loading) {
            self.fruitless_loads += 1;
        }
        let replace_version = response.entry.as_ref().map_or(0, |entry| entry.version);
        self.stage = match response.loading {
            _ if is_usable => ReadStage::Hit,
            _ if response.held => ReadStage::LoadUnstored,
            0 => ReadStage::Take { replace_version },
            loading => self.if_patient(ReadStage::Wait { loading }),
        };
    }

    pub fn took(&mut self, response: &TakeTicketResponse) {
        self.stage = match *response {
            TakeTicketResponse { ticket: ticket @ 1.., .. } => ReadStage::Load { ticket },
            TakeTicketResponse { held: true, .. } => ReadStage::LoadUnstored,
            TakeTicketResponse { loading: loading @ 1.., .. } => {
                self.if_patient(ReadStage::Wait { loading })
            }
            _ => {
                let stage = self.if_patient(ReadStage::Look);
                self.fruitless_loads += 1;
                stage
            }
        };
    }

    fn if_patient(&self, stage: ReadStage) -> ReadStage {
        if self.fruitless_loads < MAX_FRUITLESS_LOADS { stage } else { ReadStage::LoadUnstored }
    }
}
