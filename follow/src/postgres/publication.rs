//! Decides how the follower's publication should have a table, and how to get there. It does no I/O.
//!
//! Once any publication has a table, PostgreSQL refuses its updates and deletes unless it has a
//! replica identity, all of which that publication sends. So careless advice stops the application.
//! These hold for every list of statements made here:
//!
//! - No statement makes a write fail that worked before it, so the list may be cut short anywhere.
//! - The list needs no other advice to be taken first.
//! - No other publication is changed, since its subscribers are unknown.

use serde::Deserialize;

use super::catalog::{Column, Generated, Identity, Kind, Listing, Part, Table};
use crate::Problem;
use crate::value::Spelling;

/// From this version on, stored generated columns can be published, and must be if an identity has them.
const GENERATED_SINCE: u32 = 180_000;

/// The options of the follower's publication.
#[derive(Deserialize)]
pub struct Publication {
    pub has_all_kinds: bool,
    is_via_root: bool,
    has_generated: bool,
}

#[derive(Clone, Copy)]
pub struct Publisher<'a> {
    pub version: u32,
    pub name: &'a str,
    /// Unset until it has been created.
    pub publication: Option<&'a Publication>,
}

/// A table, with the replica identities that it should have.
pub struct Plan<'a> {
    publisher: Publisher<'a>,
    table: &'a Table,
    /// The columns that the table's rules need, and that a publication can send.
    needed: Vec<&'a Column>,
    /// Why some part cannot have `REPLICA IDENTITY FULL`.
    against_full: Option<String>,
}

impl Publisher<'_> {
    /// Makes the publication afresh, with each table that can be published. Changing what an
    /// existing one publishes could break writes to tables that no rule names.
    pub fn create<'p>(&self, plans: impl Iterator<Item = &'p Plan<'p>>) -> String {
        let name = self.name;
        let mut steps =
            Vec::from_iter(self.publication.map(|_| format!("DROP PUBLICATION {name};")));
        let mut tables = Vec::new();
        for plan in plans.filter(|plan| plan.can_be_published()) {
            let unfit = plan.parts().filter(|part| !plan.is_fit(part, &part.identity));
            steps.extend(unfit.filter_map(|part| plan.identity_step(part)));
            tables.push(format!("ONLY {}", plan.root().name));
        }
        let tables = if tables.is_empty() {
            String::new()
        } else {
            format!(" FOR TABLE {}", tables.join(", "))
        };
        let generated = if self.version >= GENERATED_SINCE {
            ", publish_generated_columns = stored"
        } else {
            ""
        };
        steps.push(format!(
            "CREATE PUBLICATION {name}{tables} WITH (publish_via_partition_root = true{generated});"
        ));
        steps.join("\n")
    }

    fn can_send(&self, column: &Column) -> bool {
        match column.generated {
            None => true,
            Some(Generated::Stored) => self.version >= GENERATED_SINCE,
            Some(Generated::Virtual) => false,
        }
    }

    fn sends(&self, listing: &Listing, column: &Column) -> bool {
        self.can_send(column)
            && match &listing.columns {
                Some(names) => names.contains(&column.name),
                None => column.generated.is_none() || listing.has_generated,
            }
    }
}

impl<'a> Plan<'a> {
    /// `named` has the columns of all the table's rules, so that they agree on one plan.
    pub fn new(publisher: Publisher<'a>, table: &'a Table, named: &[&String]) -> Self {
        let is_needed = |column: &&Column| {
            named.contains(&&column.name)
                && column.spelling() != Spelling::None
                && publisher.can_send(column)
        };
        let needed = table.columns.iter().filter(is_needed).collect();
        let plan = Self { publisher, table, needed, against_full: None };
        let against_full =
            plan.parts().find_map(|part| plan.lasting_conflict(part, &Identity::Full));
        Self { against_full, ..plan }
    }

    fn root(&self) -> &'a Part {
        &self.table.parts[0]
    }

    /// Those that can have a replica identity.
    fn parts(&self) -> impl DoubleEndedIterator<Item = &'a Part> + use<'a> {
        self.table.parts.iter().filter(|part| part.kind != Kind::Foreign)
    }

    fn own_listing(&self, part: &'a Part) -> Option<&'a Listing> {
        part.listings.iter().find(|listing| listing.publication == self.publisher.name)
    }

    /// Why the listing makes updates and deletes fail under this identity. It follows
    /// `pub_contains_invalid_column` in PostgreSQL's source.
    fn conflict(&self, identity: &Identity, listing: &Listing) -> Option<String> {
        let name = &listing.publication;
        if *identity == Identity::Full && listing.columns.is_some() {
            return Some(format!("the publication {name} has a column list"));
        }
        let is_checked = |column: &Column| {
            column.generated.is_none()
                || listing.columns.is_some()
                || self.publisher.version >= GENERATED_SINCE
        };
        let column = self.table.columns.iter().find(|column| {
            identity.has(column) && is_checked(column) && !self.publisher.sends(listing, column)
        })?;
        Some(match column.generated {
            Some(Generated::Virtual) => {
                format!("the virtual column {:?} cannot be published", column.name)
            }
            _ => format!("the publication {name} leaves out the column {:?}", column.name),
        })
    }

    /// A conflict that remains when the follower's publication sends all that it can.
    fn lasting_conflict(&self, part: &Part, identity: &Identity) -> Option<String> {
        let publication = self.publisher.name.into();
        let widest =
            Listing { publication, checks_writes: true, has_generated: true, columns: None };
        let others = part.listings.iter().filter(|other| other.publication != widest.publication);
        let mut listings = others.filter(|other| other.checks_writes).chain([&widest]);
        listings.find_map(|listing| self.conflict(identity, listing))
    }

    fn is_fit(&self, part: &Part, identity: &Identity) -> bool {
        match (part.kind, identity) {
            // The log says of each partition's rows what holds for the root's.
            (Kind::Partitioned, Identity::Full) => self.against_full.is_none(),
            _ => !identity.is_none() && self.lasting_conflict(part, identity).is_none(),
        }
    }

    /// `None` if no identity lets the part be both published and written.
    fn identity_for(&self, part: &Part) -> Option<Identity> {
        let is_enough = self.needed.iter().all(|column| part.identity.has(column));
        let (present, key) = (part.identity.clone(), Identity::Columns(part.primary_key.clone()));
        let choices = match self.against_full {
            None if is_enough => vec![present, Identity::Full],
            None => vec![Identity::Full],
            Some(_) => vec![present, key, Identity::Full],
        };
        choices.into_iter().find(|identity| self.is_fit(part, identity))
    }

    fn can_be_published(&self) -> bool {
        self.parts().all(|part| self.identity_for(part).is_some())
    }

    fn identity_step(&self, part: &Part) -> Option<String> {
        let identity = self.identity_for(part).filter(|identity| *identity != part.identity)?;
        let word = if identity == Identity::Full { "FULL" } else { "DEFAULT" };
        Some(format!("ALTER TABLE {} REPLICA IDENTITY {word};", part.name))
    }

    /// The statements that mend what `problems` finds, as far as any can. They first loosen the
    /// publication, then set identities, and only then publish more.
    pub fn steps(&self) -> Vec<String> {
        let Publisher { version, name, publication } = self.publisher;
        let (root, mut steps) = (self.root(), Vec::new());
        let alter = |change: &str| format!("ALTER PUBLICATION {name} {change};");
        let named = self.parts().filter(|part| part.is_named);
        let named = Vec::from_iter(named.map(|part| format!("ONLY {}", part.name)));
        let withdraw =
            (!named.is_empty()).then(|| alter(&format!("DROP TABLE {}", named.join(", "))));
        if !self.can_be_published() {
            return withdraw.into_iter().collect();
        }
        if self.is_sent_as_its_parent() {
            return steps;
        }

        let is_withdrawn =
            self.table.is_filtered || self.parts().any(|part| self.is_too_narrow(part));
        steps.extend(withdraw.filter(|_| is_withdrawn));
        // Set with any FULL identity, so that a generated column can be added later.
        let wants_generated = self.needed.iter().any(|column| column.generated.is_some())
            || self.parts().filter_map(|part| self.identity_for(part)).any(|identity| {
                let is_stored =
                    |column: &Column| column.generated.is_some() && identity.has(column);
                identity == Identity::Full || self.table.columns.iter().any(is_stored)
            });
        if version >= GENERATED_SINCE
            && wants_generated
            && publication.is_some_and(|own| !own.has_generated)
        {
            steps.push(alter("SET (publish_generated_columns = stored)"));
        }
        // The root comes last, since it must not claim more than its partitions have.
        steps.extend(self.parts().rev().filter_map(|part| self.identity_step(part)));
        let unlogged = self.parts().filter(|part| part.kind == Kind::Unlogged);
        steps.extend(unlogged.map(|part| format!("ALTER TABLE {} SET LOGGED;", part.name)));
        if let Some(own) = publication {
            if root.kind == Kind::Partitioned && !own.is_via_root {
                steps.push(alter("SET (publish_via_partition_root = true)"));
            }
            if self.own_listing(root).is_none() || (is_withdrawn && root.is_named) {
                steps.push(alter(&format!("ADD TABLE ONLY {}", root.name)));
            }
        }
        steps
    }

    fn is_sent_as_its_parent(&self) -> bool {
        self.table.is_partition
            && !self.table.is_published
            && self.own_listing(self.root()).is_some()
            && self.publisher.publication.is_some_and(|own| own.is_via_root)
    }

    /// Whether the follower's publication has a column list on the part that must go.
    fn is_too_narrow(&self, part: &'a Part) -> bool {
        self.own_listing(part).filter(|own| own.columns.is_some()).is_some_and(|own| {
            self.needed.iter().any(|column| !self.publisher.sends(own, column))
                || self.identity_for(part).is_some_and(|new| self.conflict(&new, own).is_some())
        })
    }

    /// For the rule that names these columns. None of them has a fix: `steps` is for all.
    pub fn problems(&self, columns: &[String]) -> Vec<Problem> {
        let (name, table) = (self.publisher.name, &self.root().name);
        let mut problems = Vec::from_iter(self.table.parts.iter().filter_map(|part| {
            let kind = match part.kind {
                Kind::Unlogged => "unlogged",
                Kind::Foreign => "a foreign table",
                Kind::Logged | Kind::Partitioned => return None,
            };
            let part = &part.name;
            Some(Problem::error(format!(
                "the partition {part} is {kind}, so the log lacks its changes"
            )))
        }));
        problems.extend(self.write_problem());
        if self.publisher.publication.is_some()
            && (!self.table.is_published || self.table.is_filtered)
        {
            let hint = match self.is_sent_as_its_parent() {
                true => "; it has the parent, and so must the rule",
                false => "",
            };
            problems.push(Problem::error(format!(
                "the publication {name} lacks rows of {table}{hint}"
            )));
        }
        let own = self.own_listing(self.root());
        let is_named = |column: &&Column| columns.contains(&column.name);
        for column in self.table.columns.iter().filter(is_named) {
            let is_sent = self.publisher.can_send(column)
                && own.is_none_or(|own| self.publisher.sends(own, column));
            if !is_sent && column.spelling() != Spelling::None {
                problems.push(Problem::warning(format!(
                    "the column {:?} is generated or unpublished, so each change invalidates all that its \
                     templates cover",
                    column.name
                )));
            }
        }
        problems.extend(self.old_value_problem(self.needed.iter().copied().filter(is_named)));
        problems
    }

    /// Why updates and deletes fail, or would once the table is published.
    fn write_problem(&self) -> Option<Problem> {
        let table = &self.root().name;
        let failing = self.parts().filter(|part| part.kind == Kind::Logged).find_map(|part| {
            let mut listings = part.listings.iter().filter(|listing| listing.checks_writes);
            let cause = listings.find_map(|listing| self.conflict(&part.identity, listing))?;
            let part = &part.name;
            Some(format!(
                "updates and deletes of {part} fail under its replica identity, since {cause}"
            ))
        });
        let message = if let Some(cause) =
            self.against_full.as_ref().filter(|_| !self.can_be_published())
        {
            format!(
                "{table} needs a primary key that every publication has, or its updates and deletes \
                 fail once it is published; REPLICA IDENTITY FULL is no remedy, since {cause}"
            )
        } else if self.parts().any(|part| part.identity.is_none()) {
            format!(
                "{table} has no replica identity, so once it is published, its updates and deletes fail"
            )
        } else {
            failing?
        };
        Some(Problem::error(message))
    }

    fn old_value_problem<'c>(&self, columns: impl Iterator<Item = &'c Column>) -> Option<Problem> {
        let is_lacking = |column: &&Column| {
            self.parts().any(|part| !part.identity.is_none() && !part.identity.has(column))
        };
        let lacking = Vec::from_iter(columns.filter(is_lacking));
        let message =
            format!("the log lacks old values that the rule needs of {}", self.root().name);
        if lacking.iter().any(|column| self.root().identity.has(column)) {
            // The log would pass a partition's missing values off as NULL.
            return Some(Problem::error(message));
        }
        let limit = self
            .against_full
            .as_ref()
            .map(|cause| format!("; with REPLICA IDENTITY FULL they would fail, since {cause}"));
        (!lacking.is_empty()).then(|| {
            Problem::warning(format!(
                "{message}, so its updates and deletes invalidate all that their templates cover{}",
                limit.unwrap_or_default()
            ))
        })
    }
}
