//! What PostgreSQL's catalog says of the server and the rules' tables, and what is amiss there.

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::Problem;
use crate::database::Inspection;
use crate::rules::{Rule, Rules};
use crate::value::Spelling;

const SETTINGS: &str = "
    SELECT json_build_object(
        'version', current_setting('server_version_num')::int,
        'wal_level', current_setting('wal_level'),
        'is_standby', pg_is_in_recovery(),
        'standbys', current_setting('synchronous_standby_names'),
        'may_replicate', (SELECT rolreplication OR rolsuper FROM pg_roles WHERE rolname = current_user),
        'slots', current_setting('max_replication_slots')::int,
        'other_slots', (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> $1),
        'is_slot_foreign', EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1
            AND (database, plugin) IS DISTINCT FROM (current_database(), 'pgoutput')),
        'publishes_all', (SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate
            FROM pg_publication WHERE pubname = $1)
    )::text";

/// The log tells of no change to a schema. A row's `xmin` changes with every change of that row. A
/// table's type changes with its name, and a partition's file when it is truncated.
const TABLE: &str = "
    SELECT json_build_object(
        'id', c.oid::int8,
        'is_table', c.relkind IN ('r', 'p') AND c.relpersistence = 'p',
        'is_partitioned', c.relkind = 'p',
        'is_partition', c.relispartition,
        'heirs', ARRAY(SELECT json_build_array(hn.nspname, h.relname)
            FROM pg_inherits JOIN pg_class h ON h.oid = inhrelid JOIN pg_namespace hn ON hn.oid = h.relnamespace
            WHERE inhparent = c.oid AND c.relkind = 'r'),
        'may_select', has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'),
        'is_published', published.tablename IS NOT NULL,
        'is_filtered', to_jsonb(published) ->> 'rowfilter' IS NOT NULL,
        'shape', md5(concat(c.oid, ' ', (SELECT xmin FROM pg_type WHERE oid = c.reltype), ' ',
            (SELECT string_agg(xmin::text, ' ' ORDER BY inhrelid) FROM pg_inherits WHERE inhparent = ANY (tree.parts)), ' ',
            (SELECT string_agg(concat(e.oid, ':', e.xmin), ' ' ORDER BY e.oid) FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
                JOIN pg_enum e ON e.enumtypid IN (t.oid, t.typbasetype) WHERE a.attrelid = c.oid), ' ',
            (SELECT string_agg(concat(attnum, ':', xmin), ' ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0), ' ',
            (SELECT string_agg(concat(relid::oid, ':', pg_relation_filenode(relid)), ' ' ORDER BY relid::oid) FROM unnest(tree.parts) relid WHERE relid <> c.oid), ' ',
            (SELECT concat(p.xmin, ':', r.oid) FROM pg_publication p
                LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid WHERE p.pubname = $3))),
        'parts', (SELECT json_agg(json_build_object(
                'name', format('%I.%I', ln.nspname, l.relname),
                'identity', CASE WHEN l.relreplident <> 'f' THEN ARRAY(
                    SELECT a.attname FROM pg_index i JOIN pg_attribute a ON a.attrelid = l.oid
                        AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
                    WHERE i.indrelid = l.oid AND i.indimmediate
                        AND CASE l.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END) END))
            FROM pg_class l JOIN pg_namespace ln ON ln.oid = l.relnamespace WHERE l.oid = ANY (tree.parts)),
        'columns', ARRAY(SELECT json_build_object(
                'name', a.attname,
                'type_name', CASE WHEN b.typtype = 'e' THEN 'enum' ELSE b.typname END,
                'is_sent', a.attgenerated = '' AND coalesce(to_jsonb(published) -> 'attnames' ? a.attname, true))
            FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
                JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
            WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum)
    )::text
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        LEFT JOIN pg_publication_tables published ON (pubname, schemaname, tablename) = ($3, $1, $2),
        LATERAL (WITH RECURSIVE part(oid) AS (SELECT c.oid UNION
                SELECT inhrelid FROM pg_inherits JOIN part ON inhparent = part.oid WHERE c.relkind = 'p')
            SELECT array_agg(oid) AS parts FROM part) tree
    WHERE (n.nspname, c.relname) = ($1, $2)";

#[derive(Deserialize)]
struct Settings {
    version: u32,
    wal_level: String,
    is_standby: bool,
    standbys: String,
    may_replicate: bool,
    slots: u32,
    other_slots: u32,
    is_slot_foreign: bool,
    /// Unset if there is no publication.
    publishes_all: Option<bool>,
}

#[derive(Default, Deserialize)]
pub struct Table {
    pub id: u32,
    is_table: bool,
    is_partitioned: bool,
    is_partition: bool,
    /// The schema and name of each table that inherits from it.
    heirs: Vec<(String, String)>,
    may_select: bool,
    is_published: bool,
    is_filtered: bool,
    shape: String,
    /// Itself and its partitions.
    parts: Vec<Part>,
    columns: Vec<Column>,
}

#[derive(Deserialize)]
struct Part {
    /// Quoted.
    name: String,
    /// The columns whose old values are logged. Unset if all are.
    identity: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Column {
    name: String,
    type_name: String,
    is_sent: bool,
}

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn table_name(rule: &Rule) -> String {
    format!("{}.{}", quoted(&rule.schema), quoted(&rule.table))
}

async fn read<T: DeserializeOwned>(
    client: &Client,
    query: &str,
    names: &[&str],
) -> Result<Option<T>> {
    let parameters: Vec<_> = names.iter().map(|name| (name as _, Type::NAME)).collect();
    let rows = client.query_typed(query, &parameters).await?;
    rows.first().map(|row| Ok(serde_json::from_str(row.try_get(0)?)?)).transpose()
}

pub async fn inspect(client: &Client, rules: &Rules, name: &str) -> Result<Inspection> {
    let settings: Settings = read(client, SETTINGS, &[name]).await?.expect("the query has one row");
    let (user, mut tables) = (quoted(&rules.server.user), Vec::new());
    let mut problems = settings.problems(&user, name);
    for (index, rule) in rules.all.iter().enumerate() {
        let table = Table::read(client, rule, name).await?;
        let own = match &table {
            Some(table) => {
                let mut own = table.problems(rule, &user, settings.publishes_all.map(|_| name));
                own.extend(table.unfollowed_heirs(rules));
                own
            }
            None => vec![Problem::error(format!(
                "there is no table {}; case counts in names",
                table_name(rule)
            ))],
        };
        problems.extend(own.into_iter().map(|problem| problem.of(index, rule)));
        tables.push(table.unwrap_or_default());
    }
    if settings.publishes_all.is_none() {
        let names = std::collections::BTreeSet::from_iter(
            rules.all.iter().map(|rule| format!("ONLY {}", table_name(rule))),
        );
        let names = Vec::from_iter(names).join(", ");
        let fix = format!(
            "CREATE PUBLICATION {name} FOR TABLE {names} WITH (publish_via_partition_root = true);"
        );
        problems.push(Problem::error(format!("there is no publication {name}")).fix(fix));
    }
    Ok(Inspection { problems, shapes: tables.into_iter().map(|table| table.shape).collect() })
}

impl Settings {
    fn problems(&self, user: &str, name: &str) -> Vec<Problem> {
        let restart = "-- and restart PostgreSQL";
        let found = [
            (self.version < 140_000).then(|| Problem::error("PostgreSQL is older than version 14")),
            self.is_standby.then(|| Problem::error("the server is a standby; follow its primary")),
            (self.wal_level != "logical").then(|| {
                Problem::error(format!("wal_level is {}", self.wal_level))
                    .fix(format!("ALTER SYSTEM SET wal_level = logical; {restart}"))
            }),
            (!self.may_replicate).then(|| {
                Problem::error(format!("the role {user} may not replicate")).fix(format!("ALTER ROLE {user} REPLICATION;"))
            }),
            (self.other_slots >= self.slots).then(|| {
                Problem::error("no replication slot is free")
                    .fix(format!("ALTER SYSTEM SET max_replication_slots = {}; {restart}", self.slots + 4))
            }),
            self.is_slot_foreign.then(|| {
                Problem::error(format!("the slot {name} is of another database or program; give the follower another name"))
            }),
            self.standbys.contains('*').then(|| {
                Problem::error(
                    "synchronous_standby_names has *, so commits could wait for the follower while it \
                     waits for them; name the standbys",
                )
            }),
            (self.publishes_all == Some(false)).then(|| {
                Problem::error(format!("the publication {name} leaves out some kinds of change"))
                    .fix(format!("ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate');"))
            }),
        ];
        found.into_iter().flatten().collect()
    }
}

impl Column {
    fn spelling(&self) -> Spelling {
        match &self.type_name[..] {
            "int2" | "int4" | "int8" | "oid" | "numeric" | "text" | "varchar" | "citext"
            | "name" | "uuid" | "date" | "enum" | "inet" | "cidr" => Spelling::AsIs,
            "bool" => Spelling::Boolean,
            "bpchar" => Spelling::Padded,
            "bytea" => Spelling::HexEscaped,
            "timestamp" | "timestamptz" => Spelling::Timestamp,
            _ => Spelling::None,
        }
    }
}

impl Table {
    pub async fn read(client: &Client, rule: &Rule, publication: &str) -> Result<Option<Self>> {
        read(client, TABLE, &[&rule.schema, &rule.table, publication]).await
    }

    fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn spellings(&self, rule: &Rule) -> Vec<Spelling> {
        rule.columns
            .iter()
            .map(|name| self.column(name).map_or(Spelling::None, Column::spelling))
            .collect()
    }

    /// A query of a table also gives its heirs' rows, which the log has under their own names.
    fn unfollowed_heirs(&self, rules: &Rules) -> Vec<Problem> {
        let has_rule = |(schema, table): &&(String, String)| {
            rules.all.iter().any(|rule| (&rule.schema, &rule.table) == (schema, table))
        };
        let problem = |(schema, table): &(String, String)| {
            Problem::error(format!(
                "{schema}.{table} inherits from the table; give it a rule of its own"
            ))
        };
        self.heirs.iter().filter(|heir| !has_rule(heir)).map(problem).collect()
    }

    fn problems(&self, rule: &Rule, user: &str, publication: Option<&str>) -> Vec<Problem> {
        let (table, mut problems) = (table_name(rule), Vec::new());
        if !self.is_table {
            return vec![Problem::error(format!(
                "{table} is not a logged table; follow the tables behind it"
            ))];
        }
        if let Some(name) = publication.filter(|_| !self.is_published || self.is_filtered) {
            let fix = [
                self.is_filtered
                    .then(|| format!("ALTER PUBLICATION {name} DROP TABLE ONLY {table};")),
                self.is_partitioned.then(|| {
                    format!("ALTER PUBLICATION {name} SET (publish_via_partition_root = true);")
                }),
                Some(format!("ALTER PUBLICATION {name} ADD TABLE ONLY {table};")),
            ];
            let fix = Vec::from_iter(fix.into_iter().flatten()).join("\n");
            let hint =
                if self.is_partition { "; if it has the parent, so must the rule" } else { "" };
            let message = format!("the publication {name} lacks rows of {table}{hint}");
            problems.push(Problem::error(message).fix(fix));
        }
        if rule.filter.is_some() && !self.may_select {
            let fix = format!(
                "GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {table} TO {user};",
                quoted(&rule.schema)
            );
            problems.push(
                Problem::warning(format!("the role may not read {table} to build its filter"))
                    .fix(fix),
            );
        }
        let mut sent = Vec::new();
        for name in &rule.columns {
            match self.column(name) {
                None => problems.push(Problem::no_column(rule, name, self.columns.iter().map(|c| &c.name[..]))),
                Some(column) if column.spelling() == Spelling::None => problems.push(Problem::no_spelling(name, &column.type_name)),
                Some(column) if !column.is_sent => problems.push(Problem::warning(format!(
                    "the column {name:?} is generated or unpublished, so each change invalidates all that its templates cover"
                ))),
                Some(_) => sent.push(name),
            }
        }
        let lacks = |part: &&Part| {
            part.identity
                .as_ref()
                .is_some_and(|has| has.is_empty() || sent.iter().any(|name| !has.contains(name)))
        };
        let fixes = self
            .parts
            .iter()
            .filter(lacks)
            .map(|part| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", part.name));
        let fix = Vec::from_iter(fixes).join("\n");
        let has_none = |part: &Part| part.identity.as_ref().is_some_and(Vec::is_empty);
        let problem = if self.parts.iter().any(has_none) {
            Problem::error(format!(
                "{table} has no replica identity, so once it is published, its updates and deletes fail"
            ))
        } else if self.is_partitioned {
            // The log would say of each partition's rows what holds only for the root's.
            Problem::error(format!("the log lacks old values that the rule needs of {table}"))
        } else {
            Problem::warning(format!(
                "the log lacks old values that the rule needs of {table}, so each update or delete invalidates all that their templates cover"
            ))
        };
        problems.extend((!fix.is_empty()).then(|| problem.fix(fix)));
        problems
    }
}
