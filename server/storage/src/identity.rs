//! The identity file: what makes a directory a node's, as checksummed TOML that people can read.

use std::path::Path;

use serde::Deserialize;

use crate::{EngineKind, Error, Result};

/// Covers the directory's layout, this file, and the engines' bookkeeping records.
const FORMAT: u32 = 1;

pub(crate) struct Identity {
    pub node_id: u64,
    pub engine: EngineKind,
}

impl Identity {
    pub fn encode(&self) -> String {
        let Self { node_id, engine } = self;
        let body = format!(
            "# A Ringkeep node's identity. Do not edit it or copy it to another node.\n\
             format = {FORMAT}\nnode_id = \"{node_id:016x}\"\nengine = \"{engine}\"\n"
        );
        format!("{body}checksum = \"{:08x}\"\n", crc32fast::hash(body.as_bytes()))
    }

    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Self> {
        /// All that a later format is bound to keep.
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        #[derive(Deserialize)]
        struct Fields {
            node_id: String,
            engine: String,
        }

        if let Ok(Version { format: found }) = toml::from_slice(bytes)
            && found > FORMAT
        {
            let path = path.display().to_string();
            return Err(Error::NewerFormat { path, found, supported: FORMAT });
        }
        if let Ok(Fields { node_id, engine }) = toml::from_slice(bytes)
            && let (Ok(node_id), Ok(engine)) = (u64::from_str_radix(&node_id, 16), engine.parse())
            && let identity = (Self { node_id, engine })
            && identity.encode().as_bytes() == bytes
        {
            return Ok(identity);
        }
        Err(Error::damaged(path.display(), "the identity file is corrupt"))
    }
}
