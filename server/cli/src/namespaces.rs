//! `namespace`: what each holds, its budget, and emptying one.

use bytesize::ByteSize;
use ringkeep_client::{Client, NamespaceInfo, Policy};
use ringkeep_proto::v1;
use serde_json::{Value, json};

use crate::args::{self, NamespaceSettings, Namespaces};
use crate::failure::{Exit, Result};
use crate::output::{Output, json_line, print, table};
use crate::target::Target;

pub async fn run(command: Namespaces, target: &Target, out: Output) -> Result<Exit> {
    let client = target.connect().await?;
    match command {
        Namespaces::List => list(&client.list_namespaces().await?, out)?,
        Namespaces::Set { name, settings } => set(&client, &name, settings, out).await?,
        Namespaces::Flush { name } => {
            // It is flushed all the same, which voids the loads in progress.
            if client
                .list_namespaces()
                .await
                .is_ok_and(|all| all.iter().all(|known| known.name != name))
            {
                out.note(format_args!(
                    "namespace {name} had no keys; see `ringkeep namespace list`"
                ));
            }
            client.with_namespace(&name).clear_namespace().await?;
            out.result(
                &json!({ "name": name, "flushed": true }),
                format_args!("Namespace {name} is empty."),
            )?;
        }
    }
    Ok(Exit::Done)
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

async fn set(client: &Client, name: &str, settings: NamespaceSettings, out: Output) -> Result<()> {
    let old = client.list_namespaces().await?.into_iter().find(|namespace| namespace.name == name);
    let policy = match settings.policy {
        Some(args::Policy::Store) => Policy::Store,
        Some(args::Policy::Cache) => Policy::Cache,
        None if let Some(old) = &old => old.policy,
        None if v1::NamespaceSettings::initial(name).policy() == v1::Policy::Cache => Policy::Cache,
        None => Policy::Store,
    };
    let max_bytes =
        settings.max_bytes.map_or(old.as_ref().and_then(|old| old.max_bytes), |budget| budget.0);
    client.set_namespace(name, policy, max_bytes).await?;
    let used = old.map_or(0, |old| old.bytes);
    if max_bytes.is_some_and(|most| used > most) {
        let consequence = if policy == Policy::Cache {
            "it evicts the excess now"
        } else {
            "it refuses writes until keys are deleted"
        };
        out.note(format_args!("namespace {name} holds {}, so {consequence}", size(used)));
    }
    let budget = max_bytes.map_or("no budget".into(), |most| format!("a budget of {}", size(most)));
    out.result(
        &settings_json(name, policy, max_bytes),
        format_args!("Namespace {name} is a {} with {budget}.", policy_name(policy)),
    )
}
