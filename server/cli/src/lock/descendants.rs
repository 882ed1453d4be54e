//! The processes below this one. Only Linux tells of them.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use rustix::process::{Pid, RawPid};

/// Makes orphans among them children of this process, so that none gets away.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
}

/// Parents come before their children. `None` if there is no way to find them.
pub fn list() -> Option<Vec<Pid>> {
    let own = std::process::id();
    // The `/proc` of another PID namespace has other processes under our numbers.
    fs::read_link("/proc/self").ok().filter(|link| link == Path::new(&own.to_string()))?;
    let mut children: HashMap<RawPid, Vec<RawPid>> = HashMap::new();
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Some((parent, _)) = parent_and_group(pid)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut found, mut next) = (children.remove(&(own as RawPid)).unwrap_or_default(), 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    Some(found.into_iter().filter_map(Pid::from_raw).collect())
}

/// Whether a signal to our process group is known to reach none of them.
pub fn all_left_our_group() -> bool {
    let group = |pid| parent_and_group(pid).map(|(_, group)| group);
    let own = group(std::process::id() as RawPid);
    list().is_some_and(|pids| pids.iter().all(|pid| group(pid.as_raw_pid()) != own))
}

fn parent_and_group(pid: RawPid) -> Option<(RawPid, RawPid)> {
    parse_stat(&fs::read(format!("/proc/{pid}/stat")).ok()?)
}

/// Reads `PID (NAME) STATE PARENT GROUP ...`, where the name may be any bytes.
fn parse_stat(stat: &[u8]) -> Option<(RawPid, RawPid)> {
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    let mut numbers = str::from_utf8(fields).ok()?.split_whitespace().skip(1).map(str::parse);
    numbers.next()?.ok().zip(numbers.next()?.ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_a_parent() {
        assert_eq!(parse_stat(b"7 (a) S 1 \xff) R 42 7 7 0"), Some((42, 7)));
    }
}
