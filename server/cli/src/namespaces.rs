//! `namespace`: what each holds, its budget, and emptying one.

use bytes::Bytes;
use bytesize::ByteSize;
use ringkeep_client::{Client, NamespaceInfo, Policy};
use ringkeep_proto::v1;
use serde_json::{Value, json};

use crate::args::{self, Caution, NamespaceSettings, Namespaces};
use crate::confirm::{confirm, dry_run};
use crate::deletion::review_delete;
use crate::failure::{Exit, Result};
use crate::output::{Output, counted, json_line, print, table};
use crate::target::Target;

pub async fn run(command: Namespaces, target: &Target, out: Output) -> Result<Exit> {
    let client = target.connect().await?;
    match command {
        Namespaces::List => list(&client.list_namespaces().await?, out).map(|()| Exit::Done),
        Namespaces::Set { name, settings, caution } => {
            set(&client, &name, settings, caution, out).await
        }
        Namespaces::Flush { name, caution } => {
            flush(&client.with_namespace(&name), caution, out).await
        }
    }
}

async fn flush(client: &Client, caution: Caution, out: Output) -> Result<Exit> {
    if let Some(exit) = review_delete(client, &Bytes::new(), caution, out).await? {
        return Ok(exit);
    }
    let name = client.namespace();
    // It is flushed all the same, which voids the loads in progress.
    if client.list_namespaces().await.is_ok_and(|all| all.iter().all(|known| known.name != name)) {
        out.note(format_args!("namespace {name} had no keys; see `ringkeep namespace list`"));
    }
    client.clear_namespace().await?;
    let json = json!({ "name": name, "flushed": true });
    out.result(&json, format_args!("Namespace {name} is empty.")).map(|()| Exit::Done)
}

fn policy_name(policy: Policy) -> &'static str {
    if policy == Policy::Cache { "cache" } else { "store" }
}

/// With no space, so that it is one column.
fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string().replace(' ', "")
}

fn settings_json(name: &str, policy: Policy, max_bytes: Option<u64>) -> Value {
    json!({ "name": name, "policy": policy_name(policy), "max_bytes": max_bytes })
}

fn list(all: &[NamespaceInfo], out: Output) -> Result<()> {
    if out.json {
        let line = |namespace: &NamespaceInfo| {
            let mut json = settings_json(&namespace.name, namespace.policy, namespace.max_bytes);
            (json["keys"], json["bytes"]) = (namespace.keys.into(), namespace.bytes.into());
            json_line(&json)
        };
        return print(&all.iter().flat_map(line).collect::<Vec<_>>());
    }
    let row = |NamespaceInfo { name, policy, max_bytes, keys, bytes, .. }: &NamespaceInfo| {
        vec![
            name.clone(),
            policy_name(*policy).into(),
            keys.to_string(),
            size(*bytes),
            max_bytes.map_or("none".into(), size),
        ]
    };
    print(
        format!("{}\n", table(&["NAME", "POLICY", "KEYS", "USED", "BUDGET"], all.iter().map(row)))
            .as_bytes(),
    )
}

#[derive(Clone, Copy)]
struct Settings {
    policy: Policy,
    max_bytes: Option<u64>,
}

impl Settings {
    fn describe(self) -> String {
        let budget = |most| format!("a budget of {}", size(most));
        let budget = self.max_bytes.map_or("no budget".into(), budget);
        format!("a {} with {budget}", policy_name(self.policy))
    }
}

/// What `namespace set` does to a namespace, and what that holds now.
struct Change {
    old: Settings,
    new: Settings,
    keys: u64,
    bytes: u64,
}

impl Change {
    fn new(name: &str, known: Option<NamespaceInfo>, asked: NamespaceSettings) -> Self {
        let is_cache = v1::NamespaceSettings::initial(name).policy() == v1::Policy::Cache;
        let initial = if is_cache { Policy::Cache } else { Policy::Store };
        let (policy, max_bytes, keys, bytes) =
            known.map_or((initial, None, 0, 0), |n| (n.policy, n.max_bytes, n.keys, n.bytes));
        let new = Settings {
            policy: match asked.policy {
                Some(args::Policy::Store) => Policy::Store,
                Some(args::Policy::Cache) => Policy::Cache,
                None => policy,
            },
            max_bytes: asked.max_bytes.map_or(max_bytes, |budget| budget.0),
        };
        Self { old: Settings { policy, max_bytes }, new, keys, bytes }
    }

    fn excess_bytes(&self) -> u64 {
        self.new.max_bytes.map_or(0, |most| self.bytes.saturating_sub(most))
    }

    fn bytes_to_evict(&self) -> u64 {
        if self.new.policy == Policy::Cache { self.excess_bytes() } else { 0 }
    }

    /// Keys that were safe in a store come to be in a cache.
    fn exposes_keys(&self) -> bool {
        (self.old.policy, self.new.policy) == (Policy::Store, Policy::Cache) && self.keys > 0
    }

    /// A busy cache is often a little over the budget that it has, which is no news.
    fn is_risky(&self) -> bool {
        let is_lowered = self.old.max_bytes.is_none_or(|old| self.new.max_bytes < Some(old));
        self.exposes_keys() || (is_lowered && self.bytes_to_evict() > 0)
    }

    fn plan(&self, name: &str) -> String {
        let mut plan = format!(
            "Plan: make namespace {name} {}.\n  It is {}, and holds {} in {}.",
            self.new.describe(),
            self.old.describe(),
            counted(self.keys, "key"),
            size(self.bytes)
        );
        if self.bytes_to_evict() > 0 {
            plan +=
                &format!("\n  Keys of about {} are DELETED at once.", size(self.excess_bytes()));
        } else if self.excess_bytes() > 0 {
            plan += "\n  It keeps them, and refuses writes until keys are deleted.";
        }
        if self.exposes_keys() {
            plan += "\n  Its keys stop being durable: a cache may evict any of them.";
        }
        plan
    }
}

async fn set(
    client: &Client,
    name: &str,
    asked: NamespaceSettings,
    caution: Caution,
    out: Output,
) -> Result<Exit> {
    let known = client.list_namespaces().await?.into_iter().find(|known| known.name == name);
    let change = Change::new(name, known, asked);
    let Settings { policy, max_bytes } = change.new;
    let mut json = settings_json(name, policy, max_bytes);
    if caution.dry_run {
        json["plan"] = json!({
            "keys": change.keys,
            "bytes": change.bytes,
            "bytes_to_evict": change.bytes_to_evict(),
        });
        return dry_run(json, &change.plan(name), out);
    }
    if change.is_risky() {
        confirm(caution, &change.plan(name), "Change it?", out)?;
    }
    client.set_namespace(name, policy, max_bytes).await?;
    if policy == Policy::Store && change.excess_bytes() > 0 {
        let used = size(change.bytes);
        out.note(format_args!(
            "namespace {name} holds {used}, so it refuses writes until keys are deleted"
        ));
    }
    out.result(&json, format_args!("Namespace {name} is {}.", change.new.describe()))?;
    Ok(Exit::Done)
}
