//! Decides what a run of events invalidates. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::limits::{MAX_KEY_BYTES, MAX_TAG_BYTES};

use crate::database::{Event, Image, Position};
use crate::rules::{Rule, Scope};
use crate::template::{Missing, Template};

/// A batch takes no more events past these. They bound the memory that a transaction takes.
const MAX_ITEMS: usize = 4_096;
const MAX_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Key(Bytes),
    Tag(Bytes),
    Prefix(Bytes),
    Everything,
}

#[derive(Debug, Default)]
pub struct Batch {
    /// By the delay of their repeat.
    pub targets: BTreeMap<Duration, BTreeSet<Target>>,
    /// To add to each rule's filter.
    pub items: BTreeMap<usize, BTreeSet<Bytes>>,
    /// The rules whose filters may now lack a row.
    pub spoiled_filters: BTreeSet<usize>,
    /// The rules that had a gap, each with its first cause.
    pub gaps: BTreeMap<usize, String>,
    /// These must be visible first.
    pub commits: Vec<String>,
    pub position: Option<Position>,
    pub rows: u64,
    /// Of the events that come next.
    commit: Option<String>,
    size: (usize, usize),
}

/// What takes in all that a template can give.
pub fn cover(scope: Scope, template: &Template) -> Target {
    let head = Bytes::from(template.head.clone());
    match scope {
        Scope::Key if !template.has_columns() => Target::Key(head),
        Scope::Tag if !template.has_columns() => Target::Tag(head),
        Scope::Key | Scope::Prefix if !head.is_empty() => Target::Prefix(head),
        _ => Target::Everything,
    }
}

/// `None` if nothing can be cached under it.
fn target(scope: Scope, text: Vec<u8>) -> Option<Target> {
    match (scope, text.len()) {
        (Scope::Key, ..=MAX_KEY_BYTES) => Some(Target::Key(text.into())),
        (Scope::Tag, 1..=MAX_TAG_BYTES) => Some(Target::Tag(text.into())),
        (Scope::Prefix, 0) => Some(Target::Everything),
        (Scope::Prefix, ..=MAX_KEY_BYTES) => Some(Target::Prefix(text.into())),
        _ => None,
    }
}

impl Batch {
    /// A gap for each of these rules.
    pub fn of_gaps(rules: &[Rule], gaps: impl IntoIterator<Item = (usize, String)>) -> Self {
        let mut batch = Self::default();
        gaps.into_iter().for_each(|(rule, cause)| batch.push(rules, Event::Gap { rule, cause }));
        batch
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0 && self.gaps.is_empty() && self.position.is_none()
    }

    pub fn is_full(&self) -> bool {
        self.size.0 + self.commits.len() >= MAX_ITEMS || self.size.1 >= MAX_BYTES
    }

    /// Leaves an empty batch that goes on where this one ends.
    pub fn take(&mut self) -> Self {
        let commit = self.commit.clone();
        std::mem::replace(self, Self { commit, ..Self::default() })
    }

    pub fn push(&mut self, rules: &[Rule], event: Event) {
        match event {
            Event::Commit(commit) => return self.commit = Some(commit),
            Event::Reached(position) => return self.position = Some(position),
            Event::Row { rule, old, new } => self.push_row(rule, &rules[rule], old, new),
            Event::Gap { rule: index, cause } => {
                let rule = &rules[index];
                rule.templates.iter().for_each(|(scope, text)| self.aim(rule, cover(*scope, text)));
                self.spoiled_filters.extend(rule.filter.is_some().then_some(index));
                self.gaps.entry(index).or_insert(cause);
            }
        }
        if self.commit.as_ref() != self.commits.last() {
            self.commits.extend(self.commit.clone());
        }
    }

    fn push_row(&mut self, index: usize, rule: &Rule, old: Option<Image>, new: Option<Image>) {
        self.rows += 1;
        let lacks = |Missing(column)| {
            format!("a row in the log lacks the column {:?}", rule.columns[column])
        };
        for image in old.iter().chain(new.iter().filter(|&new| Some(new) != old.as_ref())) {
            for (scope, template) in &rule.templates {
                let aimed = template.render(image).map(|text| target(*scope, text?));
                let aimed = aimed.unwrap_or_else(|missing| {
                    self.gaps.entry(index).or_insert_with(|| lacks(missing));
                    Some(cover(*scope, template))
                });
                aimed.into_iter().for_each(|target| self.aim(rule, target));
            }
        }
        let Some((filter, new)) = rule.filter.as_ref().zip(new) else { return };
        match filter.item.render(&new) {
            Ok(Some(item)) if item.len() <= MAX_KEY_BYTES => {
                if old.is_none_or(|old| filter.item.render(&old) != Ok(Some(item.clone()))) {
                    self.size = (self.size.0 + 1, self.size.1 + item.len());
                    self.items.entry(index).or_default().insert(item.into());
                }
            }
            Ok(_) => {}
            Err(missing) => {
                self.spoiled_filters.insert(index);
                self.gaps.entry(index).or_insert_with(|| lacks(missing));
            }
        }
    }

    fn aim(&mut self, rule: &Rule, target: Target) {
        let (weight, bytes) = match &target {
            Target::Key(key) => (1, key.len()),
            // It goes to every shard.
            Target::Tag(text) | Target::Prefix(text) => (16, text.len()),
            Target::Everything => (16, 0),
        };
        if self.targets.entry(rule.repeat_after).or_default().insert(target) {
            self.size = (self.size.0 + weight, self.size.1 + bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Target::*;
    use super::*;
    use crate::Rules;
    use crate::value::Cell;

    fn rules() -> Vec<Rule> {
        let text = "name = 'a'\ndatabase = 'mysql://a@a/a'\n[[rule]]\ntable = 't'\n\
                    keys = ['t:{id}', 'all']\ntags = ['c:{c}']\nfilter = { name = 'f', item = 't:{id}' }";
        Rules::parse(text, "".as_ref()).unwrap().all
    }

    fn row(old: &str, new: &str) -> Event {
        let cell = |text: &str| match text {
            "?" => Cell::Unknown,
            "null" => Cell::Null,
            text => Cell::Value(text.to_owned().into()),
        };
        let image = |text: &str| (!text.is_empty()).then(|| text.split(' ').map(cell).collect());
        Event::Row { rule: 0, old: image(old), new: image(new) }
    }

    fn outcome(event: Event) -> (Vec<Target>, Vec<Bytes>, bool) {
        let mut batch = Batch::default();
        batch.push(&rules(), event);
        let targets = batch.targets.into_values().flatten().collect();
        (targets, batch.items.into_values().flatten().collect(), !batch.spoiled_filters.is_empty())
    }

    #[test]
    fn a_change_invalidates_for_both_rows_or_all_that_it_may_have() {
        let [all, one, two] = ["all", "t:1", "t:2"].map(|key| Key(key.into()));
        let tag = Tag("c:x".into());
        let moved = vec![all.clone(), one.clone(), two, tag.clone()];
        assert_eq!(outcome(row("1 x", "2 null")), (moved, vec!["t:2".into()], false));
        assert_eq!(
            outcome(row("1 ?", "1 x")),
            (vec![all.clone(), one, tag, Everything], vec![], false)
        );
        assert_eq!(
            outcome(row("", "? null")),
            (vec![all.clone(), Prefix("t:".into())], vec![], true)
        );
        let gap = Event::Gap { rule: 0, cause: String::new() };
        assert_eq!(outcome(gap), (vec![all, Prefix("t:".into()), Everything], vec![], true));
    }

    #[test]
    fn every_batch_of_a_large_commit_waits_for_it() {
        let (rules, mut batch) = (rules(), Batch::default());
        batch.push(&rules, Event::Commit("unseen".into()));
        batch.push(&rules, Event::Commit("large".into()));
        for _ in 0..2 {
            let count = (0..).take_while(|id| {
                batch.push(&rules, row(&format!("{id} x"), ""));
                !batch.is_full()
            });
            assert!(count.count() < MAX_ITEMS);
            assert_eq!(batch.take().commits, ["large"]);
        }
    }
}
