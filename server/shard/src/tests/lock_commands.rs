//! The scripts' commands for leases, locks and watches. A script names its leases.
//!
//! | Command | Meaning |
//! |---|---|
//! | `grant LEASE`, `renew LEASE`, `revoke LEASE` | The operation |
//! | `claim LOCK LEASE CLAIM`, `release LEASE CLAIM`, `break LOCK` | The same |
//! | `describe LOCK`, `grants LEASE`, `changes PREFIX` | The reads |
//! | `expire LEASE` | Logs that a timer ran out, after so many `renewals` |

use ringkeep_proto::v1::{outcome::Kind, *};

use super::scenarios::{Args, Result};

impl Args<'_> {
    /// `None` if the command is about keys.
    pub fn coordination(&mut self, name: &str) -> Result<Option<Operation>> {
        let namespace = String::new();
        Ok(Some(match name {
            "grant" => GrantLeaseRequest {
                label: self.next()?.into(),
                ttl_ms: self.named("ttl")?.unwrap_or(1_000),
                for_one_claim: self.or_default("for_one_claim")?,
                ..Default::default()
            }
            .into(),
            "renew" => RenewLeaseRequest { lease_id: self.lease()? }.into(),
            "revoke" => RevokeLeaseRequest { lease_id: self.lease()? }.into(),
            "claim" => ClaimRequest {
                namespace,
                name: self.bytes()?,
                lease_id: self.lease()?,
                claim_id: self.next()?.parse()?,
                wait: self.named("wait")?.unwrap_or(true),
                terms: Some(Terms {
                    shared: self.or_default("shared")?,
                    size: self.or_default("size")?,
                    permits: self.or_default("permits")?,
                    owner: self.or_default::<String>("owner")?.into(),
                    ..Default::default()
                }),
            }
            .into(),
            "release" => {
                ReleaseRequest { lease_id: self.lease()?, claim_id: self.next()?.parse()? }.into()
            }
            "break" => BreakLockRequest { namespace, name: self.bytes()?, token: 0 }.into(),
            "describe" => {
                DescribeLockRequest { namespace, name: self.bytes()?, wait_while_token: None }
                    .into()
            }
            "grants" => AwaitGrantsRequest { lease_id: self.lease()?, after_revision: 0 }.into(),
            "changes" => ReadChangesRequest {
                for_near_cache: false,
                filters: vec![Filter { namespace, key: self.bytes()?, prefix: true }],
                after_position: Some(self.or_default("after")?),
            }
            .into(),
            _ => return Ok(None),
        }))
    }

    pub fn fence(&mut self) -> Result<Option<Box<Fence>>> {
        let (name, token) = (self.named::<String>("lock")?, self.or_default("token")?);
        Ok(name.map(|name| Fence { namespace: String::new(), name: name.into(), token }.into()))
    }
}

pub fn show(kind: &Kind) -> String {
    let list = |items: Vec<String>| format!("[{}]", items.join(", "));
    match kind {
        Kind::GrantLease(lease) => format!("valid for {}ms", lease.valid_ms),
        Kind::RenewLease(lease) => {
            format!("valid for {}ms, broken {:?}", lease.valid_ms, lease.broken_claim_ids)
        }
        Kind::Claim(ClaimResponse { token: 0, queued_revision: 0 }) => "not granted".into(),
        Kind::Claim(ClaimResponse { token: 0, .. }) => "queued".into(),
        Kind::Claim(claim) => format!("token {}", claim.token),
        Kind::BreakLock(broken) => format!("{} broken", broken.holders),
        Kind::AwaitGrants(AwaitGrantsResponse { grants }) => {
            list(grants.iter().map(|g| format!("claim {} token {}", g.claim_id, g.token)).collect())
        }
        Kind::DescribeLock(DescribeLockResponse { lock: None }) => "free".into(),
        Kind::DescribeLock(DescribeLockResponse { lock: Some(lock) }) => {
            let holder = |h: &Holder| {
                let broken = if h.broken { " broken" } else { "" };
                format!("{} token {} x{}{broken}", h.label, h.token, h.hold_count)
            };
            format!(
                "{}, {} waiting",
                list(lock.holders.iter().map(holder).collect()),
                lock.waiter_count
            )
        }
        Kind::ReadChanges(read) => {
            let changes = read.changes.iter().flat_map(|found| &found.change).map(|c| {
                let value = if c.value_omitted { "?".into() } else { c.value.clone() };
                format!("{:?} {} {value:?}", c.kind(), c.key.escape_ascii())
            });
            format!("{} to {}", list(changes.collect()), read.position)
        }
        _ => "done".into(),
    }
}
