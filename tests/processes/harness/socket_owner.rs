//! Tells which of our child processes opened a loopback connection.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

/// The kernel's table can skip a row when it changes while it is being read.
const MAX_TABLE_READS: usize = 5;

/// A socket, as the links in `/proc/PID/fd` name it.
pub struct Socket(PathBuf);

impl Socket {
    /// The connecting end of a connection, unless its process has closed it already.
    pub fn find(from_port: u16, to_port: u16) -> Option<Self> {
        let (from, to) = (format!(":{from_port:04X}"), format!(":{to_port:04X}"));
        let inode = (0..MAX_TABLE_READS).find_map(|_| {
            let table = BufReader::new(File::open("/proc/net/tcp").expect("/proc is mounted"));
            table.lines().map_while(Result::ok).find_map(|row| {
                let fields: Vec<_> = row.split_whitespace().collect();
                let open =
                    fields[1].ends_with(&from) && fields[2].ends_with(&to) && fields[9] != "0";
                open.then(|| fields[9].to_owned())
            })
        })?;
        Some(Self(format!("socket:[{inode}]").into()))
    }

    pub fn is_held_by(&self, pid: u32) -> bool {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).any(|link| link == self.0)
    }
}
