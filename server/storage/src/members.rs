//! The `members` file: whom a node can ask when the rest of its directory cannot be read.
//!
//! It is only a hint. Node ids are random, so a wrong one or a wrong address leads to no cluster
//! that knows the node.

use std::fs;
use std::path::Path;

use crate::{Disk, RealDisk, Result};

pub(crate) const MEMBERS: &str = "members";
pub(crate) const MEMBERS_DRAFT: &str = "members.new";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LastKnown {
    pub node_id: u64,
    pub addresses: Vec<String>,
}

impl LastKnown {
    pub fn read(dir: &Path) -> Option<Self> {
        let text = fs::read_to_string(dir.join(MEMBERS)).ok()?;
        let mut lines = text.lines().filter(|line| !line.starts_with('#'));
        let node_id = u64::from_str_radix(lines.next()?, 16).ok()?;
        Some(Self { node_id, addresses: lines.map(String::from).collect() })
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        let text = format!(
            "# This node's id, and the members' addresses as it last knew them.\n{:016x}\n{}\n",
            self.node_id,
            self.addresses.join("\n")
        );
        let root = RealDisk::existing(dir);
        let file = root.create(MEMBERS_DRAFT)?;
        file.write_at(0, text.as_bytes())?;
        file.sync()?;
        root.rename(MEMBERS_DRAFT, MEMBERS)?;
        root.sync_dir()
    }
}
