//! The scripts' commands for collections, transactions across shards, and a backup's cut.
//!
//! | Command | Meaning |
//! |---|---|
//! | `hset KEY NAME VALUE`, `hdel KEY NAME`, `hgetall KEY` | On a hash's elements |
//! | `prepare ATTEMPT`, `decide ATTEMPT` | With the transaction that was built, as this shard's part |
//! | `finish ATTEMPT`, `inquire ATTEMPT`, `overdue` | The operation |
//! | `cut ID STEP`, `export ID` | The same; what a backup would get |

use ringkeep_proto::v1::{outcome::Kind, *};

use super::Replica;
use super::scenarios::{Args, Result};

impl Args<'_> {
    pub fn on_elements(&mut self, name: &str) -> Result<Option<Operation>> {
        Ok(Some(match name {
            "hset" | "hdel" => {
                let (key, field) = (self.bytes()?, self.bytes()?);
                let value = (name == "hset").then(|| self.bytes()).transpose()?;
                let (kind, elements) =
                    (CollectionKind::Hash.into(), vec![Element::new(field, value)]);
                PutElementsRequest { key, kind, elements, ..Default::default() }.into()
            }
            "hgetall" => {
                GetElementsRequest { key: self.bytes()?, limit: 100, ..Default::default() }.into()
            }
            _ => return Ok(None),
        }))
    }

    pub fn committing(&mut self, name: &str, built: &mut TxnRequest) -> Result<Option<Operation>> {
        Ok(Some(match name {
            "prepare" => PrepareRequest {
                attempt: self.next()?.parse()?,
                primary: 1,
                part: Some(std::mem::take(built)),
                pins: Vec::new(),
                ttl_ms: 100,
                wait: self.or_default("wait")?,
            }
            .into(),
            "decide" => DecideRequest {
                attempt: self.next()?.parse()?,
                part: Some(std::mem::take(built)),
                participants: vec![1],
                deadline_us: self.or_default::<u64>("deadline")? * 1_000,
                guards_hold: true,
                success_room: Some(999),
                forget: self.named("forget")?.into_iter().collect(),
                ..Default::default()
            }
            .into(),
            "finish" => {
                let (attempt, name) = (self.next()?.parse()?, format!("VERDICT_{}", self.next()?));
                let verdict = Verdict::from_str_name(&name.to_uppercase()).ok_or(name)?;
                FinishRequest { attempt, verdict: verdict.into() }.into()
            }
            "inquire" => {
                let attempt = self.next()?.parse()?;
                InquireRequest { attempt, deadline_us: self.or_default::<u64>("deadline")? * 1_000 }
                    .into()
            }
            "overdue" => ListOverdueRequest {}.into(),
            "cut" => {
                let (cut, name) = (self.next()?.parse()?, format!("CUT_STEP_{}", self.next()?));
                let step = CutStep::from_str_name(&name.to_uppercase()).ok_or(name)?;
                CutRequest { cut, step: step.into(), pause_ms: 50 }.into()
            }
            _ => return Ok(None),
        }))
    }
}

fn show_elements(elements: &[Element]) -> String {
    let pair = |Element { name, value, .. }: &Element| {
        format!("{}={}", name.escape_ascii(), value.as_deref().unwrap_or_default().escape_ascii())
    };
    format!("{{{}}}", Vec::from_iter(elements.iter().map(pair)).join(" "))
}

pub fn export(replica: &Replica, cut: u64) -> Result<String> {
    let mut keys = Vec::new();
    let exported = replica.shard.export(&replica.table, cut, |entry| {
        if let backup_entry::Kind::Key(BackupKey { key, value, elements, .. }) = entry {
            let value = if elements.is_empty() {
                value.escape_ascii().to_string()
            } else {
                show_elements(&elements)
            };
            keys.push(format!("{}={value}", key.escape_ascii()));
        }
        true
    })?;
    Ok(exported.map_or_else(|error| error.to_string(), |()| format!("[{}]", keys.join(", "))))
}

pub fn show(kind: &Kind) -> Option<String> {
    let vote = |vote: &Option<Vote>| {
        if vote.as_ref().unwrap().guards_hold { "guards hold" } else { "a guard fails" }
    };
    Some(match kind {
        Kind::PutElements(put) => format!("v{}", put.version),
        Kind::GetElements(got) => show_elements(&got.elements),
        Kind::Prepare(prepared) => {
            format!("{}, until {}ms", vote(&prepared.vote), prepared.deadline_us / 1_000)
        }
        Kind::Decide(decided) => vote(&decided.vote).into(),
        Kind::Inquire(answer) => format!("{:?}", answer.verdict()),
        Kind::ListOverdue(listed) => {
            format!(
                "{:?}",
                Vec::from_iter(listed.attempts.iter().map(|one| (one.attempt, one.verdict())))
            )
        }
        Kind::Finish(_) | Kind::Cut(_) => "done".into(),
        _ => return None,
    })
}
