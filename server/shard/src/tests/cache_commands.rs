//! The scripts' commands for caches, filters and namespaces. A ticket, hold or build is given by
//! its number. `-` stands for the value of a row that was not found.
//!
//! | Command | Meaning |
//! |---|---|
//! | `lookup KEY`, `take KEY`, `fill KEY TICKET [VALUE]`, `extend KEY ID` | The operation |
//! | `hold KEY`, `unhold KEY HOLD [VALUE]` | The same |
//! | `invalidate key=…`, `prefix=…` or `tag=…` | The same |
//! | `bloom_start`, `bloom_add ITEMS`, `bloom_finish BUILD`, `bloom_test ITEMS`, `bloom_delete` | On one filter |
//! | `namespace POLICY BYTES`, `share VERSION BYTES`, `usage` | On the default namespace |
//! | `evict KEY VERSION` | Logs a leader's choice |

use bytes::Bytes;
use ringkeep_proto::v1::{invalidate_request::Target, outcome::Kind, *};

use super::scenarios::{Args, Result};

fn list(text: &str) -> Vec<Bytes> {
    text.split_terminator(',').map(|item| item.to_owned().into()).collect()
}

impl Args<'_> {
    fn number(&mut self) -> Result<u64> {
        Ok(self.next()?.parse()?)
    }

    fn entry(&mut self) -> Result<Option<NewEntry>> {
        let Ok(value) = self.bytes() else { return Ok(None) };
        let (not_found, ttl_ms) = (value == "-", self.named("ttl")?.unwrap_or(60_000));
        let value = if not_found { Bytes::new() } else { value };
        Ok(Some(NewEntry { value, not_found, ttl_ms, stale_ms: self.or_default("stale")? }))
    }

    /// `None` if the command is about something else.
    pub fn caching(&mut self, command: &str) -> Result<Option<Operation>> {
        let (namespace, name, ttl_ms) = (String::new(), Bytes::from("filter"), 1_000);
        let tags = list(&self.or_default::<String>("tags")?);
        let repeat_after_ms = self.or_default("repeat")?;
        Ok(Some(match command {
            "lookup" => {
                LookupRequest { namespace, key: self.bytes()?, wait_while_loading: 0 }.into()
            }
            "take" => TakeTicketRequest {
                namespace,
                key: self.bytes()?,
                ttl_ms,
                tags,
                replace_version: self.or_default("replace")?,
            }
            .into(),
            "fill" => FillRequest {
                namespace,
                key: self.bytes()?,
                ticket: self.number()?,
                entry: self.entry()?,
            }
            .into(),
            "extend" => {
                ExtendRequest { namespace, key: self.bytes()?, id: self.number()?, ttl_ms }.into()
            }
            "hold" => {
                HoldRequest { namespace, key: self.bytes()?, ttl_ms, tags, repeat_after_ms }.into()
            }
            "unhold" => ReleaseHoldRequest {
                namespace,
                key: self.bytes()?,
                hold: self.number()?,
                entry: self.entry()?,
                repeat_after_ms,
            }
            .into(),
            "invalidate" => {
                let mut named = |name| self.named::<String>(name).map(|text| text.map(Bytes::from));
                let target = (named("key")?.map(Target::Key))
                    .or(named("prefix")?.map(Target::Prefix))
                    .or(named("tag")?.map(Target::Tag));
                InvalidateRequest { namespace, target, repeat_after_ms }.into()
            }
            "bloom_start" => {
                let needs_vouching = self.or_default("needs_vouching")?;
                StartBloomBuildRequest {
                    namespace,
                    name,
                    capacity: 10,
                    error_rate: 0.01,
                    needs_vouching,
                }
                .into()
            }
            "bloom_add" => AddToBloomRequest {
                namespace,
                name,
                items: list(self.next()?),
                build: self.or_default("build")?,
                ..Default::default()
            }
            .into(),
            "bloom_finish" => {
                FinishBloomBuildRequest { namespace, name, build: self.number()? }.into()
            }
            "bloom_test" => TestBloomRequest { namespace, name, items: list(self.next()?) }.into(),
            "bloom_vouch" => {
                VouchForBloomRequest { namespace, name, ttl_ms: self.next()?.parse()? }.into()
            }
            "bloom_delete" => DeleteBloomRequest { namespace, name }.into(),
            "namespace" => {
                let policy = if self.next()? == "cache" { Policy::Cache } else { Policy::Store };
                let settings =
                    Some(NamespaceSettings { policy: policy.into(), max_bytes: self.number()? });
                SetNamespaceRequest { namespace, settings, version: self.or_default("version")? }
                    .into()
            }
            "share" => SetShareRequest {
                namespace,
                version: self.number()?,
                share_bytes: self.number()?,
                denied_asks: self.or_default("denied")?,
            }
            .into(),
            "usage" => ReadUsageRequest::default().into(),
            _ => return Ok(None),
        }))
    }
}

/// `None` for an outcome of something else.
pub fn show(outcome: &Kind) -> Option<String> {
    let others = |loading, held| match (loading, held) {
        (_, true) => ", held".into(),
        (0, _) => String::new(),
        _ => format!(", loading {loading}"),
    };
    Some(match outcome {
        Kind::Lookup(LookupResponse { entry, loading, held }) => {
            let show = |CacheEntry { value, not_found, version, fresh_ms, .. }: &CacheEntry| {
                let value = if *not_found {
                    "not found".into()
                } else {
                    format!("\"{}\"", value.escape_ascii())
                };
                format!(
                    "{value} v{version}{}",
                    fresh_ms.map_or(String::new(), |ms| format!(" fresh={ms}"))
                )
            };
            entry.as_ref().map_or("miss".into(), show) + &others(*loading, *held)
        }
        &Kind::TakeTicket(TakeTicketResponse { ticket: 0, loading, held }) => {
            format!("no ticket{}", others(loading, held))
        }
        Kind::TakeTicket(taken) => format!("ticket {}", taken.ticket),
        Kind::Fill(FillResponse { stored }) | Kind::ReleaseHold(ReleaseHoldResponse { stored }) => {
            format!("stored={stored}")
        }
        Kind::Extend(done) => format!("extended={}", done.extended),
        Kind::Hold(held) => format!("hold {}", held.hold),
        Kind::StartBloomBuild(started) => {
            format!("build {}, quiet for {}ms", started.build, started.quiet_ms)
        }
        Kind::TestBloom(tested) => {
            format!("absent={:?} items={:?}", tested.absent, tested.info.map(|info| info.items))
        }
        Kind::DeleteBloom(done) => format!("deleted={}", done.deleted),
        Kind::SetNamespace(set) => format!("version {}", set.version),
        Kind::ReadUsage(report) => {
            let show = |usage: &Usage| {
                let Namespace { name, keys, bytes, .. } = usage.namespace.as_ref().unwrap();
                format!(
                    "{name}: keys={keys} bytes={bytes} share={} asks={} wanted={}",
                    usage.share_bytes, usage.asks, usage.wanted_bytes
                )
            };
            report.namespaces.iter().map(show).collect::<Vec<_>>().join("; ")
        }
        Kind::Invalidate(_)
        | Kind::AddToBloom(_)
        | Kind::FinishBloomBuild(_)
        | Kind::VouchForBloom(_)
        | Kind::SetShare(_) => "done".into(),
        _ => return None,
    })
}
