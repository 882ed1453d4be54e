//! Reads what PostgreSQL's catalog says of a table. `table.sql` is the query.

use anyhow::Result;
use serde::Deserialize;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};

use crate::rules::Rule;
use crate::value::Spelling;

/// The query for a [`Table`], prepared on one connection. Planning it takes longer than running it.
pub struct TableQuery(Statement);

#[derive(Default, Deserialize)]
pub struct Table {
    pub id: u32,
    /// False for a view, and for a foreign or unlogged table.
    pub is_table: bool,
    pub is_partition: bool,
    /// The schema and name of each table that inherits from it.
    pub heirs: Vec<(String, String)>,
    pub may_select: bool,
    /// The follower's publication sends its changes under its name.
    pub is_published: bool,
    /// That publication has a row filter on it.
    pub is_filtered: bool,
    pub shape: String,
    /// Itself, and then its partitions.
    pub parts: Vec<Part>,
    pub columns: Vec<Column>,
}

#[derive(Deserialize)]
pub struct Part {
    /// Quoted.
    pub name: String,
    pub kind: Kind,
    pub identity: Identity,
    /// Empty if it has none that can be an identity.
    pub primary_key: Vec<String>,
    /// The follower's publication has it by name, and not only through a parent or a schema.
    pub is_named: bool,
    pub listings: Vec<Listing>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Logged,
    Unlogged,
    Foreign,
    /// It has no rows of its own.
    Partitioned,
}

/// A replica identity: the columns whose old values are logged.
#[derive(Clone, Deserialize, PartialEq)]
#[serde(untagged)]
pub enum Identity {
    Full,
    /// Empty if the table has no identity.
    Columns(Vec<String>),
}

/// How one publication, the follower's or any other, has a part.
#[derive(Deserialize)]
pub struct Listing {
    pub publication: String,
    /// It publishes updates or deletes, so the server refuses those that it could not publish.
    pub checks_writes: bool,
    /// It has `publish_generated_columns = stored`.
    pub has_generated: bool,
    /// Its column list, if it has one.
    pub columns: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    pub type_name: String,
    pub generated: Option<Generated>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Generated {
    Stored,
    Virtual,
}

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn table_name(rule: &Rule) -> String {
    format!("{}.{}", quoted(&rule.schema), quoted(&rule.table))
}

impl TableQuery {
    pub async fn prepare(client: &Client) -> Result<Self> {
        // The planner overrates the query's cost, and would compile it on every run.
        client.batch_execute("SET jit = off; SET plan_cache_mode = force_generic_plan").await?;
        let types = [Type::NAME, Type::NAME, Type::NAME];
        Ok(Self(client.prepare_typed(include_str!("table.sql"), &types).await?))
    }

    pub async fn run(
        &self,
        client: &Client,
        rule: &Rule,
        publication: &str,
    ) -> Result<Option<Table>> {
        let rows = client.query(&self.0, &[&rule.schema, &rule.table, &publication]).await?;
        rows.first().map(|row| Ok(serde_json::from_str(row.try_get(0)?)?)).transpose()
    }
}

impl Identity {
    pub fn is_none(&self) -> bool {
        matches!(self, Self::Columns(names) if names.is_empty())
    }

    pub fn has(&self, column: &Column) -> bool {
        match self {
            Self::Full => true,
            Self::Columns(names) => names.contains(&column.name),
        }
    }
}

impl Column {
    pub fn spelling(&self) -> Spelling {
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
    fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn spellings(&self, rule: &Rule) -> Vec<Spelling> {
        rule.columns
            .iter()
            .map(|name| self.column(name).map_or(Spelling::None, Column::spelling))
            .collect()
    }
}
