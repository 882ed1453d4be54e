//! Whether the rules, the database and the cluster fit together.

use std::sync::Arc;

use anyhow::Result;
use ringkeep_client::{Client, ErrorCode, Policy};
use ringkeep_proto::{follower, v1};
use serde::Serialize;

use crate::batch::{Target, cover};
use crate::database::{connect, promptly};
use crate::invalidate::cache_of;
use crate::rules::{Rule, Rules};

/// No application's key, so that invalidating it only tests a right.
const PROBE: &str = "\0ringkeep follow --check";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Changes would be missed, or stored keys lost.
    Error,
    /// It works, but not as well as it could.
    Warning,
}

/// Its fields are its JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Problem {
    pub severity: Severity,
    /// Of its rule. Unset if it concerns them all.
    pub line: Option<usize>,
    pub message: String,
    /// The statements or the command that mend it, if any can.
    pub fix: Option<String>,
    #[serde(skip)]
    pub(crate) rule: Option<usize>,
}

impl Problem {
    pub(crate) fn error(message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            line: None,
            message: message.into(),
            fix: None,
            rule: None,
        }
    }

    pub(crate) fn warning(message: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(message) }
    }

    pub(crate) fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub(crate) fn of(self, index: usize, rule: &Rule) -> Self {
        Self { rule: Some(index), line: Some(rule.line), ..self }
    }

    pub(crate) fn no_column<'a>(
        rule: &Rule,
        name: &str,
        columns: impl Iterator<Item = &'a str>,
    ) -> Self {
        let columns = Vec::from_iter(columns).join(", ");
        Self::error(format!("the table {} has no column {name:?}; it has {columns}", rule.table))
    }

    pub(crate) fn no_spelling(name: &str, type_name: &str) -> Self {
        Self::warning(format!(
            "the column {name:?} is of type {type_name}, which has no one spelling, so each change \
             invalidates all that its templates cover; use another column"
        ))
    }
}

/// Changes nothing in the database. It fails if that, or the cluster, cannot be reached.
pub async fn check(rules: &Arc<Rules>, client: &Client) -> Result<Vec<Problem>> {
    let mut problems = promptly(connect(rules).await?.inspect()).await?.problems;
    let (cache, own) = (cache_of(rules, client).await?, client.with_namespace(follower::NAMESPACE));
    let mut probes = vec![
        (cache.namespace(), cache.invalidate(PROBE).await),
        (own.namespace(), own.delete(PROBE).await.map(drop)),
    ];
    if rules.all.iter().any(|rule| rule.filter.is_some()) {
        probes.push((client.namespace(), client.bloom_filter(PROBE).delete().await.map(drop)));
    }
    for (namespace, probe) in probes {
        match probe {
            Err(error) if error.code() == ErrorCode::PermissionDenied => problems.push(
                Problem::error(error.to_string())
                    .fix(format!("ringkeep user set USER --right write:{namespace}")),
            ),
            probe => probe?,
        }
    }

    // A user who may not list namespaces is taken at its word.
    let namespaces = match client.list_namespaces().await {
        Err(error) if error.code() == ErrorCode::PermissionDenied => return Ok(problems),
        namespaces => namespaces?,
    };
    let name = cache.namespace();
    let listed = namespaces.iter().find(|namespace| namespace.name == name);
    let starts_as_store = v1::NamespaceSettings::initial(name).policy() == v1::Policy::Store;
    if listed.map_or(starts_as_store, |namespace| namespace.policy == Policy::Store) {
        for (index, rule) in rules.all.iter().enumerate() {
            if let Some(harm) = harm_to_a_store(rule, rules.allows_store) {
                let message = format!(
                    "the namespace {name} is a store, and the first start would delete {harm}"
                );
                let fix = format!("ringkeep namespace set {name} --policy cache");
                problems.push(Problem::error(message).fix(fix).of(index, rule));
            }
        }
    }
    Ok(problems)
}

/// What a gap would delete from a store, unless the rules allow that.
fn harm_to_a_store(rule: &Rule, allows_store: bool) -> Option<String> {
    let everything =
        "all keys, since the rule has a tag with a column, or a template that starts with one";
    rule.templates.iter().find_map(|(scope, template)| match cover(*scope, template) {
        Target::Everything => Some(everything.into()),
        Target::Prefix(prefix) if !allows_store => Some(format!(
            "all keys that start with \"{}\"; if those are only cached copies, set allow_store = true",
            prefix.escape_ascii()
        )),
        _ => None,
    })
}
