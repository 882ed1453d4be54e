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
use crate::value::Spelling;

/// No application's key, so that invalidating it only tests a right.
const PROBE: &str = "\0ringkeep follow --check";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Changes would be missed, the database's writes refused, or stored keys lost.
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

    /// Compares a rule with its table's columns, which each have a name, a type and a spelling.
    pub(crate) fn of_columns(
        rule: &Rule,
        columns: &[(&str, &str, Spelling)],
        is_same: fn(&str, &str) -> bool,
    ) -> Vec<Self> {
        let find = |wanted: &str| columns.iter().find(|(name, ..)| is_same(name, wanted));
        let named = rule.columns.iter().filter_map(|name| match find(name) {
            None => {
                let all = Vec::from_iter(columns.iter().map(|(name, ..)| *name)).join(", ");
                let table = &rule.table;
                Some(Self::error(format!("the table {table} has no column {name:?}; it has {all}")))
            }
            Some((_, type_name, Spelling::None)) => Some(Self::warning(format!(
                "the column {name:?} is of type {type_name}, which has no one spelling, so each \
                 change invalidates all that its templates cover; use another column"
            ))),
            Some(_) => None,
        });
        let doubled = rule.templates.iter().filter_map(|(_, template)| {
            let (name, ..) = find(template.braced_text()?.trim())?;
            Some(Self::warning(format!(
                "\"{template}\" names no column, since doubled braces are text; write {{{name}}}"
            )))
        });
        named.chain(doubled).collect()
    }
}

/// Changes nothing in the database. It fails if that, or the cluster, cannot be reached.
pub async fn check(rules: &Arc<Rules>, client: &Client) -> Result<Vec<Problem>> {
    let database = connect(rules).await?;
    let mut problems = Vec::from_iter(promptly(database.try_replicating()).await?);
    problems.extend(promptly(database.inspect()).await?.problems);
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

    let name = cache.namespace();
    let policy = match client.list_namespaces().await {
        Err(error) if error.code() == ErrorCode::PermissionDenied => None,
        namespaces => {
            let listed = namespaces?.into_iter().find(|namespace| namespace.name == name);
            Some(listed.map_or(initial_policy(name), |namespace| namespace.policy))
        }
    };
    problems.extend(store_problems(rules, name, policy));
    Ok(problems)
}

fn initial_policy(namespace: &str) -> Policy {
    match v1::NamespaceSettings::initial(namespace).policy() {
        v1::Policy::Store => Policy::Store,
        v1::Policy::Cache => Policy::Cache,
    }
}

/// The rules whose gaps could delete stored keys. `policy` is unset if the user may not see it.
fn store_problems(rules: &Rules, name: &str, policy: Option<Policy>) -> Vec<Problem> {
    let is_vouched_for = policy.is_none() && rules.allows_store;
    if policy.unwrap_or(initial_policy(name)) == Policy::Cache || is_vouched_for {
        return Vec::new();
    }
    let problem = |(index, rule)| {
        let harm = harm_to_a_store(rule, rules.allows_store)?;
        let problem = match policy {
            Some(_) => Problem::error(format!(
                "the namespace {name} is a store, and the first start would delete {harm}"
            ))
            .fix(format!("ringkeep namespace set {name} --policy cache")),
            None => Problem::error(format!(
                "the user may not see whether the namespace {name} is a cache; if it is, set \
                 allow_store = true. The first start would delete {harm}"
            )),
        };
        Some(problem.of(index, rule))
    };
    rules.all.iter().enumerate().filter_map(problem).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(head: &str, templates: &str) -> Rules {
        let text = format!(
            "name = 'a'\ndatabase = 'mysql://a@a/a'\n{head}\n[[rule]]\ntable = 't'\n{templates}"
        );
        Rules::parse(&text, "".as_ref()).unwrap()
    }

    #[test]
    fn a_namespace_that_may_be_a_store_is_not_emptied_unasked() {
        for (head, name, policy, is_refused) in [
            ("", "default", None, true),
            ("", "shop.cache", None, false),
            ("allow_store = true", "db1", None, false),
            ("allow_store = true", "db1", Some(Policy::Store), true),
            ("", "db1", Some(Policy::Cache), false),
        ] {
            let problems = store_problems(&rules(head, "tags = ['t:{id}']"), name, policy);
            assert_eq!(!problems.is_empty(), is_refused, "{head} {name} {policy:?}");
        }
    }

    #[test]
    fn a_column_in_doubled_braces_is_reported_and_a_hash_tag_is_not() {
        let rules = rules("", "keys = ['t:{{ id }}', '{{cart}}:all', '{{id}}:{id}']");
        let problems =
            Problem::of_columns(&rules.all[0], &[("id", "int", Spelling::AsIs)], str::eq);
        let messages = Vec::from_iter(problems.into_iter().map(|problem| problem.message));
        assert_eq!(
            messages,
            ["\"t:{{ id }}\" names no column, since doubled braces are text; write {id}"]
        );
    }
}
