//! What can be amiss with a node that is up: its disk, engine, certificates, clock and release.

use std::collections::BTreeSet;

use bytesize::ByteSize;
use ringkeep_proto::v1::{ClusterMap, DiskStatus};
use serde::Serialize;

use super::{LiveNode, Node};

/// Past this, a wall clock earns a warning. Cluster time does not follow one wrong clock.
const MAX_CLOCK_OFFSET_MS: u64 = 1_000;
const DISK_WARNING_PERCENT: u64 = 80;
const CERTIFICATE_WARNING_DAYS: u64 = 30;
const DAY_S: u64 = 24 * 3_600;

/// As in [`DiskStatus`].
#[derive(Serialize)]
pub struct Disk {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub used_bytes: u64,
    pub store_bytes: u64,
    pub store_limit_bytes: u64,
    pub cache_bytes: u64,
    pub cache_limit_bytes: u64,
    /// Of the limit for stores. Writes are refused at 100.
    pub percent_full: u64,
    pub full: bool,
}

impl From<DiskStatus> for Disk {
    fn from(status: DiskStatus) -> Self {
        let store_bytes = status.data_bytes.saturating_sub(status.cache_bytes);
        let percent = store_bytes.saturating_mul(100).checked_div(status.store_limit_bytes);
        Self {
            total_bytes: status.total_bytes,
            free_bytes: status.free_bytes,
            used_bytes: status.used_bytes,
            store_bytes,
            store_limit_bytes: status.store_limit_bytes,
            cache_bytes: status.cache_bytes,
            cache_limit_bytes: status.cache_limit_bytes,
            percent_full: percent.unwrap_or(100).min(100),
            full: status.full,
        }
    }
}

/// Says when a certificate runs out, if that is soon or past. Both are Unix times.
pub fn running_out(expires_at_s: u64, now_us: u64) -> Option<String> {
    match expires_at_s.checked_sub(now_us / 1_000_000).map(|left_s| left_s / DAY_S) {
        None => Some("has expired".into()),
        Some(0) => Some("expires within a day".into()),
        Some(days) => {
            (days < CERTIFICATE_WARNING_DAYS).then(|| format!("expires within {} days", days + 1))
        }
    }
}

#[derive(Default)]
pub struct Findings {
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
    pub next_steps: Vec<String>,
}

impl Findings {
    pub fn of(map: &ClusterMap, nodes: &[Node]) -> Self {
        let mut findings = Self::default();
        let live = || nodes.iter().filter_map(|node| Some((&node.address, node.live.as_ref()?)));
        live().for_each(|(address, live)| findings.check(address, live));

        let versions: BTreeSet<_> = live().map(|(_, live)| live.version.as_str()).collect();
        let level = map.feature_level;
        if versions.len() > 1 {
            let versions = Vec::from_iter(versions).join(" and ");
            findings
                .warnings
                .push(format!("the nodes run releases {versions}; finish the upgrade"));
        } else if live().any(|(_, live)| live.feature_level > level) {
            let holding = live().filter(|(_, live)| live.held_feature_level == Some(level));
            let holding = Vec::from_iter(holding.map(|(address, _)| address.as_str())).join(", ");
            findings.warnings.push(match holding.is_empty() {
                true => format!(
                    "the feature level stays at {level} until every member is up, or removed"
                ),
                false => format!(
                    "the feature level is held at {level} by {holding}; to finish the upgrade, \
                     restart without --feature-level"
                ),
            });
        }
        findings
    }

    fn check(&mut self, address: &str, live: &LiveNode) {
        let offset = live.wall_clock_offset_ms;
        if offset.unsigned_abs() > MAX_CLOCK_OFFSET_MS {
            let warning =
                format!("the clock of {address} is {offset:+} ms from cluster time; check NTP");
            self.warnings.push(warning);
        }
        if let Some(disk) =
            live.disk.as_ref().filter(|disk| disk.percent_full >= DISK_WARNING_PERCENT)
        {
            let [held, limit] = [disk.store_bytes, disk.store_limit_bytes].map(ByteSize);
            let figures = format!("it holds {held}, and has room for {limit} beside its reserves");
            match disk.full {
                true => self.problems.push(format!(
                    "the disk of {address} is full, so writes that add data are refused: {figures}"
                )),
                false => self.warnings.push(format!("the disk of {address} is filling: {figures}")),
            }
            self.next_steps.push(format!(
                "Delete keys (see `ringkeep namespace list`), free space on {address}, or add nodes."
            ));
        }
        if live.set_aside > 0 {
            self.warnings.push(format!("{address} has found damage, and mended itself"));
            self.next_steps.push(format!(
                "Check the disk of {address}. Its log names the damaged files, which it keeps for a week."
            ));
        }
        if live.engine_stalled {
            self.problems.push(format!("the engine of {address} does not answer"));
            self.next_steps.push(format!("Check the disk of {address}, and restart the node."));
        }
        let wall_us = live.cluster_time_us.saturating_add_signed(offset.saturating_mul(1_000));
        if let Some(at_s) = live.certificate_expires_at_s
            && let Some(when) = running_out(at_s, wall_us)
        {
            let list =
                if at_s < wall_us / 1_000_000 { &mut self.problems } else { &mut self.warnings };
            list.push(format!("a certificate of {address} {when}"));
            self.next_steps
                .push(format!("Renew the certificates of {address} with `ringkeep certs`."));
        }
    }
}
