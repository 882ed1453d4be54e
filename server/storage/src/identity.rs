//! The identity file: what makes a directory a node's, as checksummed TOML that people can read.

use std::path::Path;

use serde::Deserialize;

use crate::{EngineKind, Error, Result, error::IoContext};

/// Covers the directory's layout, this file, and the engines' bookkeeping records.
pub(crate) const FORMAT: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Identity {
    pub format: u32,
    pub node_id: u64,
    pub engine: EngineKind,
}

impl Identity {
    pub fn encode(&self) -> String {
        let Self { format, node_id, engine } = self;
        let body = format!(
            "# A Ringkeep node's identity. Do not edit it or copy it to another node.\n\
             format = {format}\nnode_id = \"{node_id:016x}\"\nengine = \"{engine}\"\n"
        );
        format!("{body}checksum = \"{:08x}\"\n", crc32fast::hash(body.as_bytes()))
    }

    /// Whether it ends in a checksum that does not hold. One flipped bit can raise the format.
    fn is_damaged(bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes);
        text.rsplit_once("checksum = ").is_some_and(|(body, checksum)| {
            checksum != format!("\"{:08x}\"\n", crc32fast::hash(body.as_bytes()))
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::decode(path, &std::fs::read(path).context("read", path)?)
    }

    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Self> {
        /// All that a later format is bound to keep, beside the meaning of a `checksum` line.
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        #[derive(Deserialize)]
        struct Fields {
            format: u32,
            node_id: String,
            engine: String,
        }

        if let Ok(Version { format: found }) = toml::from_slice(bytes)
            && found > FORMAT
            && !Self::is_damaged(bytes)
        {
            let path = path.display().to_string();
            return Err(Error::NewerFormat { path, found, supported: FORMAT });
        }
        if let Ok(Fields { format, node_id, engine }) = toml::from_slice(bytes)
            && let (Ok(node_id), Ok(engine)) = (u64::from_str_radix(&node_id, 16), engine.parse())
            && let identity = (Self { format, node_id, engine })
            && identity.encode().as_bytes() == bytes
        {
            return Ok(identity);
        }
        Err(Error::damaged(path.display(), "the identity file is corrupt"))
    }
}
