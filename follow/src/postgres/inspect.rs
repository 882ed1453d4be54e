//! Finds what keeps the follower from seeing every change that its rules concern. It does no I/O.

use std::collections::BTreeMap;

use super::catalog::{Table, quoted, table_name};
use super::publication::{Plan, Publisher};
use super::settings::Settings;
use crate::Problem;
use crate::database::Inspection;
use crate::rules::{Rule, Rules};

/// `tables` has each rule's table. `name` is that of the follower's slot and publication.
pub fn inspect(
    rules: &Rules,
    name: &str,
    settings: &Settings,
    tables: Vec<Option<Table>>,
) -> Inspection {
    let mut problems = settings.problems(name);
    let publication = settings.publication.as_ref();
    let publisher = Publisher { version: settings.version, name, publication };
    problems.extend(table_problems(publisher, rules, &tables));
    let shapes = tables.into_iter().map(|table| table.unwrap_or_default().shape).collect();
    Inspection { problems, shapes }
}

fn table_problems(publisher: Publisher, rules: &Rules, tables: &[Option<Table>]) -> Vec<Problem> {
    let mut named = BTreeMap::new();
    for (rule, table) in rules.all.iter().zip(tables) {
        if let Some(table) = table.as_ref().filter(|table| table.is_table) {
            named.entry(table.id).or_insert((table, Vec::new())).1.extend(&rule.columns);
        }
    }
    let plans = BTreeMap::from_iter(
        named.iter().map(|(id, (table, columns))| (*id, Plan::new(publisher, table, columns))),
    );
    // A table's statements cannot be run twice, so only one of its problems gets them.
    let mut fixes = BTreeMap::from_iter(plans.iter().map(|(id, plan)| (*id, plan.steps())));

    let mut problems = Vec::new();
    for (index, (rule, table)) in rules.all.iter().zip(tables).enumerate() {
        let name = table_name(rule);
        let own = match table.as_ref().map(|table| (table, plans.get(&table.id))) {
            None => vec![Problem::error(format!("there is no table {name}; case counts in names"))],
            Some((_, None)) => vec![Problem::error(format!(
                "{name} is not a logged table; follow the tables behind it"
            ))],
            Some((table, Some(plan))) => {
                let mut own = plan.problems(&rule.columns);
                if let Some(last) = own.last_mut() {
                    let steps = fixes.remove(&table.id).filter(|steps| !steps.is_empty());
                    last.fix = steps.map(|steps| steps.join("\n"));
                }
                own.extend(rule_problems(table, rule, rules));
                own
            }
        };
        problems.extend(own.into_iter().map(|problem| problem.of(index, rule)));
    }
    let name = publisher.name;
    let message = match publisher.publication {
        None => format!("there is no publication {name}"),
        Some(own) if own.has_all_kinds => return problems,
        Some(_) => format!("the publication {name} leaves out some kinds of change"),
    };
    problems.push(Problem::error(message).fix(publisher.create(plans.values())));
    problems
}

/// Those that no publication can mend.
fn rule_problems(table: &Table, rule: &Rule, rules: &Rules) -> Vec<Problem> {
    let columns = table.columns.iter().map(|c| (&c.name[..], &c.type_name[..], c.spelling()));
    let mut problems = Problem::of_columns(rule, &Vec::from_iter(columns), str::eq);
    if rule.filter.is_some() && !table.may_select {
        let (name, schema, user) =
            (table_name(rule), quoted(&rule.schema), quoted(&rules.server.user));
        let fix =
            format!("GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {name} TO {user};");
        let message = format!("the role may not read {name} to build its filter");
        problems.push(Problem::warning(message).fix(fix));
    }
    // A query of a table also gives its heirs' rows, which the log has under their own names.
    for (schema, heir) in &table.heirs {
        if !rules.all.iter().any(|rule| (&rule.schema, &rule.table) == (schema, heir)) {
            problems.push(Problem::error(format!(
                "{schema}.{heir} inherits from the table; give it a rule of its own"
            )));
        }
    }
    problems
}
